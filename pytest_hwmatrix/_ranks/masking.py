"""Ranks see their leased devices as 0 to n-1, since most code takes LOCAL_RANK for a device's index."""

import dataclasses
from collections.abc import Mapping, Sequence

from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.codec import FrozenDict
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.masks import MANY, left_by_masks, masks_in_force
from pytest_hwmatrix._vendors.base import vendor_of


def mask_for(
    inventory: Inventory, backend: str, indices: Sequence[int], environment: Mapping[str, str]
) -> dict[str, str]:
    """Empty where the vendor has no mask for that. An inherited mask is only ever narrowed."""
    spec = spec_of(backend)
    if not spec.masks_ranks:
        return {}
    devices = {device.index: device for device in inventory.backend(backend).devices}
    names = [vendor_of(backend).name_in_masks(inventory, devices[index]) for index in indices]
    variable, inherited = next(iter(masks_in_force(backend, environment).items()), (spec.masks[0], None))
    if None not in names:
        return {variable: ",".join(map(str, names))}
    if inherited is None:
        return {variable: ",".join(map(str, indices))}
    entries = left_by_masks(backend, {variable: inherited}, MANY)
    return {variable: ",".join(str(entries[index]) for index in indices)} if max(indices) < len(entries) else {}


def seen_through(inventory: Inventory, backend: str, indices: Sequence[int], mask: Mapping[str, str]) -> Inventory:
    """Cards and links stay, as a mask does not hide those."""
    found, new_index = inventory.backend(backend), {index: position for position, index in enumerate(indices)}
    devices = {device.index: device for device in found.devices}
    peers = [sorted(map(new_index.__getitem__, pair)) for pair in found.peers or () if set(pair) <= new_index.keys()]
    narrowed = dataclasses.replace(
        found,
        devices=tuple(dataclasses.replace(devices[index], index=new_index[index]) for index in indices),
        faulty=(),
        unused=(),
        peers=None if found.peers is None else tuple((one, other) for one, other in peers),
    )
    return dataclasses.replace(
        inventory,
        backends=FrozenDict({**inventory.backends, backend: narrowed}),
        masks=FrozenDict({**inventory.masks, **mask}),
    )
