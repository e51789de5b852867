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
    if len(old) == len(new) == 1 and old[0].evidence == new[0].evidence:
        return {old[0]: new[0]}
    for kind in set(map(_kind, gone)):
        before, after = (sorted((each for each in side if _kind(each) == kind), key=_order) for side in (gone, fresh))
        if len(before) == len(after):
            pairs.update(zip(before, after, strict=True))
    return pairs


def _kind(runner: Runner) -> tuple[str, ...]:
    inventory = runner.headings[0].inventory
    return runner.evidence, *(inventory.present() if inventory else ())


def _order(runner: Runner) -> tuple[list[str], str]:
    return [value for what, value in _facts(runner).items() if what.endswith(" cards")], runner.name


def environment_changes(old: Runner, new: Runner) -> list[Json]:
    before, after = _facts(old), _facts(new)
    changes = []
    for what in before | after:
        # Cards that have come or gone show in the count.
        is_in_count = what.endswith(" cards") and not (what in before and what in after)
        if before.get(what) != after.get(what) and not is_in_count:
            absent = "0" if what.endswith(" devices") else None
            was, now = before.get(what, absent), after.get(what, absent)
            changes.append({"runner": new.name, "what": what, "old": was, "new": now})
    return changes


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
