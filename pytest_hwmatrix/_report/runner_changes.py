"""Which runner of an old fleet is which of a new one, and what has changed on it."""

from collections.abc import Sequence

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._report.merge import Runner
from pytest_hwmatrix._report.run import Heading


def successors(old: Sequence[Runner], new: Sequence[Runner]) -> dict[Runner, Runner]:
    """By name. Hosted runners have another each time, so those left over pair up if their backends are alike."""
    named = {(runner.name, runner.evidence): runner for runner in new}
    pairs = {runner: named[key] for runner in old if (key := (runner.name, runner.evidence)) in named}
    gone, fresh = [each for each in old if each not in pairs], [each for each in new if each not in pairs.values()]
    if len(gone) == len(fresh) == 1 == len(old) == len(new) and gone[0].evidence == fresh[0].evidence:
        return {gone[0]: fresh[0]}
    for kind in set(map(_kind, gone)):
        before, after = (sorted((each for each in side if _kind(each) == kind), key=_order) for side in (gone, fresh))
        pairs.update(zip(before, after, strict=True) if len(before) == len(after) else ())
    return pairs


def _kind(runner: Runner) -> tuple[str, ...]:
    inventory = runner.headings[0].inventory
    return runner.evidence, *(inventory.present() if inventory else ())


def _order(runner: Runner) -> tuple[list[str], str]:
    return [value for what, value in _facts(runner).items() if what.endswith(" cards")], runner.name


def environment_changes(old: Runner, new: Runner) -> list[Json]:
    before, after = _facts(old), _facts(new)
    return [
        {"runner": new.name, "what": what, "old": before.get(what, absent), "new": after.get(what, absent)}
        for what in {**before, **after}
        for absent in ["0" if what.endswith(" devices") else None]
        # Cards that have gone show in the count.
        if before.get(what) != after.get(what) and (not what.endswith(" cards") or (what in before and what in after))
    ]


def _facts(runner: Runner) -> dict[str, str]:
    values: dict[str, set[str]] = {}
    for heading in runner.headings:
        for what, value in _facts_of_report(heading).items():
            values.setdefault(what, set()).add(value)
    return {what: " / ".join(sorted(found)) for what, found in values.items()}


def _facts_of_report(heading: Heading) -> dict[str, str]:
    facts: dict[str, str | None] = {}
    if (inventory := heading.inventory) is not None:
        facts |= {name: version for name, version in inventory.versions.items() if name != "driver_cuda"}
        for name, backend in inventory.backends.items():
            if name != "cpu" and backend.devices:
                facts[f"{name} devices"] = str(len(backend.devices))
                facts[f"{name} cards"] = ", ".join(sorted({device.name or "unnamed" for device in backend.devices}))
            facts[f"{name} fault"] = backend.reason if backend.status == "broken" else None
        facts |= inventory.masks
    facts |= {**heading.collective_settings, "commit": heading.commit}
    return {what: value for what, value in facts.items() if value is not None}
