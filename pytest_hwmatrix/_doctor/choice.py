"""Which device the libraries would pick."""

from pytest_hwmatrix._doctor.model import Choice, Finding, Observations, not_applicable, ok, worst_of

_NO_ACCELERATE = not_applicable("accelerate is not installed")


def training(seen: Observations) -> Finding:
    wanted = {seen.inventory.backend(name).device_string for name in seen.accelerators()} or {"cpu"}
    device = _first_device(seen)
    remedies = {
        "accelerate": f"Unset ACCELERATE_USE_CPU, or set ACCELERATE_TORCH_DEVICE={device}.",
        "transformers": f"Set ACCELERATE_TORCH_DEVICE={device}, or upgrade transformers.",
    }
    findings = []
    for library, remedy in remedies.items():
        if (choice := seen.choices.get(library)) is None:
            continue
        found = f"{library} would train on {choice.value}"
        if choice.value is None:
            findings.append(_unanswered(library, choice))
        elif choice.value.partition(":")[0] in wanted:
            findings.append(ok(found))
        else:
            findings.append(Finding("warning", f"{found}, though the best working device is {device}", remedy))
    return worst_of(findings, _NO_ACCELERATE)


def device_map(seen: Observations) -> Finding:
    choice = seen.choices.get("device_map")
    if choice is None:
        return _NO_ACCELERATE
    if not seen.accelerators():
        return not_applicable("there is no accelerator for it to cover")
    if choice.value is None:
        return _unanswered("accelerate", choice)
    name = seen.accelerators()[0]
    covered = choice.value.split(",")
    devices = seen.inventory.backend(name).devices
    left_out = [
        seen.inventory.device_string(name, each.index)
        for each in devices
        if str(each.index) not in covered and name not in covered
    ]
    if not left_out:
        return ok(f'device_map="auto" covers every {name} device')
    return Finding(
        "warning", f'device_map="auto" leaves out {", ".join(left_out)}', f'Pass device_map="{left_out[0]}".'
    )


def _first_device(seen: Observations) -> str:
    name = next(iter(seen.accelerators()), "cpu")
    return seen.inventory.device_string(
        name, next((device.index for device in seen.inventory.backend(name).devices), 0)
    )


def _unanswered(library: str, choice: Choice) -> Finding:
    return Finding(
        "warning", f"could not run: asking {library} {choice.error}", f'See what `python -c "import {library}"` says.'
    )
