"""Simulated devices: their speed, and how much of torch's operator database matches the CPU."""

import json
import os
from pathlib import Path

from benchmarks.measure import Row, Workspace, medians, ratio
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._simulate.activate import activated

SCRIPT = str(Path(__file__).with_name("on_simulated_device.py"))
SMALL_TEST = """
import torch
def test_it():
    assert torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu").sum() == 2
"""
RANKS = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
for _ in range(20):
    dist.all_reduce(torch.ones(4, device="cuda"))
dist.destroy_process_group()
"""
LAUNCH = """
import os, statistics, subprocess, sys, time
from pytest_hwmatrix._model.variables import FOLLOWED_VARIABLE
from pytest_hwmatrix._process.environment import spare_port

def launch(**variables):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={spare_port()}"]
    start = time.perf_counter()
    command = [sys.executable, "-m", "torch.distributed.run", *options, "ranks.py"]
    subprocess.run(command, env=os.environ | variables, check=True)
    return time.perf_counter() - start

def test_it():
    pairs = [(launch(), launch(**{FOLLOWED_VARIABLE: ""})) for _ in range(7)]
    print("seconds", *map(statistics.median, zip(*pairs)))
"""


def measure(space: Workspace) -> list[Row]:
    space.write("test_small.py", SMALL_TEST)
    start = medians(9, space.pytest("test_small.py", "--hw-simulate=cuda:2"), space.pytest("test_small.py"))
    rows = [ratio("cuda: a run of one small test / CPU", *start, at_most=1.3)]
    rows.append(_following(space))
    for name, slowest, share in (("cuda", 2, 99), ("sim", None, 95)):
        with activated(Settings(simulate=f"{name}:2", cache_dir=str(space.folder / "cache")), space.folder, print):
            space.environment = dict(os.environ)
            seconds, outcomes = json.loads(space.python(SCRIPT, "time")()), _outcomes(space)
        print(*(f"  {name}, {operator}: {said}" for operator, said in outcomes.items() if said != "match"), sep="\n")
        matched, crashed = (sum(outcome == wanted for outcome in outcomes.values()) for wanted in ("match", "crash"))
        total = len(outcomes)
        rows += [
            ratio(f"{name}: adding two tiny tensors, 1,000 times / CPU", *seconds["operator"], at_most=slowest),
            ratio(f"{name}: a two-layer Llama's generate / CPU", *seconds["generate"], at_most=slowest and 1.2),
            ratio(f"{name}: a training step / CPU", *seconds["step"], at_most=slowest or 5),
            Row(
                f"{name}: operators that match the CPU",
                100 * matched / total,
                "%",
                f"{matched} of {total}",
                None,
                share,
            ),
            Row(f"{name}: operators that crash the interpreter", crashed, "", f"of {total}", at_most=0),
        ]
    return rows


def _following(space: Workspace) -> Row:
    space.write("ranks.py", RANKS)
    space.write("test_launch.py", LAUNCH)
    output = space.pytest("test_launch.py", "-s", "--hw-simulate=cuda:2")()
    followed, alone = (float(word) for word in output.partition("seconds ")[2].split()[:2])
    return ratio("cuda: a test's torchrun of two ranks, followed / not", followed, alone, at_most=1.1)


def _outcomes(space: Workspace) -> dict[str, str]:
    outcomes: dict[str, str] = {}
    # One line before each operator and one after, so that a crash shows, and the run goes on behind it.
    while "end" not in outcomes:
        space.write("outcomes", "")
        try:
            space.python(SCRIPT, "operators", str(len(outcomes)))()
        except RuntimeError:
            if not (space.folder / "outcomes").read_text():
                raise
        outcomes |= dict(line.split("\t") for line in (space.folder / "outcomes").read_text().splitlines())
    del outcomes["end"]
    return outcomes
