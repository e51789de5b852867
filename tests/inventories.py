"""Inventories for tests of pure decisions, as variations on the shipped machines."""

import dataclasses

from pytest_hwmatrix._model.inventory import Backend
from pytest_hwmatrix._select.machines import shipped_machines


def real(name, **changes):
    """A shipped machine, as if it had been measured."""
    inventory = shipped_machines()[name]
    source = "nvml" if inventory.torch_build == "CUDA" else "pci"
    cards = tuple(
        dataclasses.replace(
            card,
            source=source,
            nvlinks=_nvlinks(inventory, number),
            uuid=f"GPU-{number}",
            compute_mode="default",
            mig=False,
        )
        for number, card in enumerate(inventory.cards)
    )
    return dataclasses.replace(inventory, **{"evidence": "real", "description": None, "cards": cards, **changes})


def _nvlinks(inventory, card):
    links = [link for link in inventory.links if card in link.cards and link.kind == "nvlink"]
    return links[0].count if links and links[0].switched else sum(link.count for link in links)


def with_backend(inventory, name, **changes):
    backend = inventory.backends.get(name) or Backend(status="absent", device_string=name)
    return dataclasses.replace(
        inventory, backends={**inventory.backends, name: dataclasses.replace(backend, **changes)}
    )


def broken(inventory, name, reason="the probe crashed"):
    return with_backend(inventory, name, status="broken", reason=reason, devices=())


def with_device(inventory, name, index, /, **changes):
    """A device that is given a `problem` moves among the faulty ones."""
    backend = inventory.backends[name]
    devices = [dataclasses.replace(each, **changes) if each.index == index else each for each in backend.devices]
    return with_backend(
        inventory,
        name,
        devices=tuple(each for each in devices if not each.problem),
        faulty=(*backend.faulty, *(each for each in devices if each.problem)),
    )


def with_cards(inventory, numbers, **changes):
    cards = [dataclasses.replace(card, **changes) if at in numbers else card for at, card in enumerate(inventory.cards)]
    return dataclasses.replace(inventory, cards=tuple(cards))


def with_links(inventory, **changes):
    return dataclasses.replace(inventory, links=tuple(dataclasses.replace(link, **changes) for link in inventory.links))
