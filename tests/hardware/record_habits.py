"""Records what each function of a module does on "cuda": `python record_habits.py MODULE.py OUT.json [WORKERS]`.

Each function gets a forked process of its own. It runs on a real card and under the simulation alike.
"""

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

TIMEOUT = 60


def observe(function, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            found = {"gives": json.loads(json.dumps(function(), default=str))}
        except BaseException as error:
            found = {"raises": type(error).__name__, "message": str(error).strip().partition("\n")[0][:200]}
    pipe.send(found)
    os._exit(0)


def main(module, path, workers="1"):
    waiting = [
        (name, value)
        for name, value in runpy.run_path(module, run_name="habits").items()
        if inspect.isfunction(value) and value.__module__ == "habits" and not name.startswith("_")
    ]
    results, running, fork = dict.fromkeys(name for name, _ in waiting), {}, multiprocessing.get_context("fork")
    while waiting or running:
        while waiting and len(running) < int(workers):
            (name, function), (ours, theirs) = waiting.pop(0), fork.Pipe(duplex=False)
            process = fork.Process(target=observe, args=(function, theirs))
            process.start()
            theirs.close()
            running[ours] = (name, process, time.monotonic() + TIMEOUT)
        ready = multiprocessing.connection.wait(list(running), timeout=1)
        for pipe, (name, process, deadline) in list(running.items()):
            if pipe in ready or time.monotonic() > deadline:
                try:
                    results[name] = pipe.recv() if pipe in ready else {"raises": "timeout", "message": ""}
                except EOFError:
                    results[name] = {"raises": "crash", "message": ""}
                process.kill()
                process.join()
                del running[pipe]
        lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in results.items() if found]
        Path(path).write_text(
            "{\n" + ",\n".join(lines) + "\n}\n"
        )  # each time, so that a run that is cut off keeps its results
    print(len(results), "recorded,", sum("raises" in found for found in results.values()), "raise")


if __name__ == "__main__":
    main(*sys.argv[1:])
