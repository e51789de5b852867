"""How much of torch's operator database gives the CPU's results on a simulated device."""

from benchmarks.measure import Row, Workspace
from benchmarks.simulation import SCRIPT, simulating

#: By simulated backend, in percent.
LEAST_SHARE = {"cuda": 99, "sim": 95}


def measure(space: Workspace) -> list[Row]:
    rows = []
    for backend, least_share in LEAST_SHARE.items():
        with simulating(space, f"{backend}:2"):
            outcomes = _outcomes(space)
        for operator, outcome in outcomes.items():
            if outcome != "match":
                print(f"  {backend}, {operator}: {outcome}")
        total = len(outcomes)
        matched = list(outcomes.values()).count("match")
        crashed = list(outcomes.values()).count("crash")
        share = 100 * matched / total
        rows += [
            Row(f"{backend}: operators that match the CPU", share, "%", f"{matched} of {total}", at_least=least_share),
            Row(f"{backend}: operators that crash the interpreter", crashed, "", f"of {total}", at_most=0),
        ]
    return rows


def _outcomes(space: Workspace) -> dict[str, str]:
    """Return each operator's outcome: "match", "crash", or the error.

    The script writes one line before each operator and one after. So a crash shows, and the next run goes on after it.
    """
    outcomes: dict[str, str] = {}
    log = space.folder / "outcomes"
    while "end" not in outcomes:
        log.write_text("")
        try:
            space.python(SCRIPT, "operators", str(len(outcomes)))()
        except RuntimeError:
            if not log.read_text():
                raise
        outcomes |= dict(line.split("\t") for line in log.read_text().splitlines())
    del outcomes["end"]
    return outcomes
