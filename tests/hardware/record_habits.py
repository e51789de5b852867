"""Records what each function of a module does on "cuda": `python record_habits.py MODULE.py OUT.json [WORKERS]`.

Each function gets a forked process of its own. It runs on a real card and under the simulation alike.
"""

import gc
import importlib
import inspect
import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from outcomes import raised

TIMEOUT = 60
#: torch imports these on first use, which would take a second or two in each fork.
IMPORTED_AHEAD = ("torch._dynamo", "torch._inductor.config", "torch.distributed.tensor")


class Running(NamedTuple):
    """A habit whose process has not answered yet."""

    name: str
    process: multiprocessing.Process
    deadline: float


def outcome_of(habit):
    """Call a habit, and return what it gives or raises."""
    try:
        return {"gives": json.loads(json.dumps(habit(), default=str))}
    except BaseException as error:
        return raised(error)


def observe(habit, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    warnings.simplefilter("ignore")
    pipe.send(outcome_of(habit))
    os._exit(0)


def start(name, habit):
    """Fork a process for a habit. Return the pipe on which it will answer, and its `Running`."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe(duplex=False)
    process = forking.Process(target=observe, args=(habit, theirs))
    process.start()
    theirs.close()
    return ours, Running(name, process, time.monotonic() + TIMEOUT)


def receive(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return {"raises": "crash", "message": ""}


def as_text(outcomes):
    """Return JSON with one habit to a line."""
    lines = [f"{json.dumps(name)}: {json.dumps(outcome)}" for name, outcome in outcomes.items() if outcome]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main(module, path, workers="1"):
    # With this, an import that asks `torch.cuda.is_available()` leaves CUDA fit to be forked.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    waiting = [
        (name, value)
        for name, value in runpy.run_path(module, run_name="habits").items()
        if inspect.isfunction(value) and value.__module__ == "habits" and not name.startswith("_")
    ]
    for name in IMPORTED_AHEAD:
        importlib.import_module(name)
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()  # a fork that scanned these objects would copy all their pages

    outcomes = dict.fromkeys(name for name, _ in waiting)
    running = {}
    while waiting or running:
        while waiting and len(running) < int(workers):
            pipe, started = start(*waiting.pop(0))
            running[pipe] = started
        ready = multiprocessing.connection.wait(list(running), timeout=1)
        for pipe, (name, process, deadline) in list(running.items()):
            if pipe in ready:
                outcomes[name] = receive(pipe)
            elif time.monotonic() > deadline:
                outcomes[name] = {"raises": "timeout", "message": ""}
            else:
                continue
            process.kill()
            process.join()
            del running[pipe]
        Path(path).write_text(as_text(outcomes))  # each time, so that a run that is cut off keeps its results
    print(len(outcomes), "recorded,", sum("raises" in outcome for outcome in outcomes.values()), "raise")


if __name__ == "__main__":
    main(*sys.argv[1:])
