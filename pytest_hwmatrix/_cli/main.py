"""Parses the command line. Exit status 0: fine. 1: a check failed. 2: bad usage or input."""

import argparse
import contextlib
import importlib
import importlib.metadata
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._settings import from_environment, output_paths, positive_count, seconds


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        settings = from_environment()
        with contextlib.ExitStack() as stack:
            if settings.simulate is not None and options.command in ("show", "smoke", "doctor"):
                from pytest_hwmatrix._simulate.activate import activated

                stack.enter_context(
                    activated(settings, Path.cwd(), lambda text: print(f"hwmatrix: {text}", file=sys.stderr))
                )
            module = "reports" if options.command in ("merge", "diff", "known") else "machine"
            command = getattr(importlib.import_module(f"pytest_hwmatrix._cli.{module}"), options.command)
            status = int(command(options, settings))
        sys.stdout.flush()
        return status
    except InputError as error:
        print(f"hwmatrix: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hwmatrix", description="Hardware checks and test reports for PyTorch.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("pytest-hwmatrix"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, job: str, *, json: bool = False) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=job, description=job.capitalize() + ".")
        if json:
            added.add_argument("--json", action="store_true", help="print a JSON document, and nothing else")
        return added

    def outputs(of: argparse.ArgumentParser) -> None:
        of.add_argument(
            "--out", metavar="PATH", action="extend", default=[], type=_paths, help="write .json, .md or .html"
        )

    show = command("show", "list the backends, devices, links and versions", json=True)
    show.add_argument("--refresh", action="store_true", help="probe again instead of using the cache")

    smoke = command("smoke", "run collectives on one process per device", json=True)
    smoke.add_argument("--backend", metavar="B", help="only this backend, which then has to pass")
    smoke.add_argument("--ranks", metavar="N", type=_checked(positive_count), help="default: every device; 2 on cpu")
    smoke.add_argument("--timeout", metavar="SECONDS", type=_checked(seconds), help="default: 120")

    doctor = command("doctor", "check every layer, and give a remedy for each fault", json=True)
    doctor.add_argument(
        "--expect", metavar="TERMS", action="append", help="also check a contract, such as 'cuda>=2,nvlink'"
    )

    merge = command("merge", "build the fleet's matrix from run reports")
    merge.add_argument("reports", metavar="REPORT", nargs="+", type=Path, help="a JSON report, or a folder of them")
    outputs(merge)
    merge.add_argument("--strict", action="store_true", help="also fail on a never-run test, a failure or a cut report")
    merge.add_argument("--allow", metavar="FILE", type=Path, help="accept the never-run tests and gaps listed here")
    merge.add_argument("--write-allow", metavar="FILE", type=Path, help="write or update such a list")
    for name, job in (("runners", "one has no report"), ("backends", "a test could run on one, and never did")):
        flag = f"--require-{name}"
        merge.add_argument(flag, metavar="a,b", type=_names, action="extend", default=[], help=f"fail if {job}")

    diff = command("diff", "show what newly fails, and what has stopped running", json=True)
    diff.add_argument("old", metavar="OLD", type=Path, help="a JSON report, or a folder of them")
    diff.add_argument("new", metavar="NEW", type=Path, help="likewise")
    diff.add_argument(
        "--known", metavar="FILE", type=Path, help="leave out the failures and skips that are listed here"
    )
    outputs(diff)

    known = command("known", "bring a known-failures file up to date with run reports")
    known.add_argument("file", metavar="FILE", type=Path, help="it is made if need be")
    known.add_argument("reports", metavar="REPORT", nargs="+", type=Path, help="a JSON report, or a folder of them")
    known.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if it would have")

    command("machines", "list the machine descriptions for --hw-plan")
    return parser


def _paths(text: str) -> list[Path]:
    return list(map(Path, output_paths(text)))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(f"{error}; got {text!r}") from None

    return convert
