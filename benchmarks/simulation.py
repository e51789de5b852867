"""The simulated device: its speed, and how much of torch's operator database matches the CPU."""

import json
from pathlib import Path

from benchmarks.measure import Row, Workspace, ratio


def measure(space: Workspace) -> list[Row]:
    script = str(Path(__file__).with_name("on_simulated_device.py"))
    step = json.loads(space.python(script, "step")())
    outcomes: dict[str, str] = {}
    # One line before each operator and one after, so that a crash shows, and the run goes on behind it.
    while "end" not in outcomes:
        space.write("outcomes", "")
        try:
            space.python(script, "operators", str(len(outcomes)))()
        except RuntimeError:
            if not (space.folder / "outcomes").read_text():
                raise
        outcomes |= dict(line.split("\t") for line in (space.folder / "outcomes").read_text().splitlines())
    del outcomes["end"]
    matched, crashed = (sum(outcome == wanted for outcome in outcomes.values()) for wanted in ("match", "crash"))
    for name, outcome in outcomes.items():
        if outcome != "match":
            print(f"  {name}: {outcome}")
    return [
        ratio(
            f"training step, simulated / CPU, {step['parameters']:,} parameters",
            step["simulated"],
            step["cpu"],
            at_most=5,
        ),
        Row(
            "operators that match the CPU",
            100 * matched / len(outcomes),
            "%",
            f"{matched} of {len(outcomes)}",
            at_least=95,
        ),
        Row("operators that crash the interpreter", crashed, "", f"of {len(outcomes)}", at_most=0),
    ]
