"""`hwmatrix doctor`."""

import platform
import textwrap
from argparse import Namespace
from collections import Counter

from pytest_hwmatrix._cli.console import print_json, progress
from pytest_hwmatrix._doctor.checks import run_checks
from pytest_hwmatrix._doctor.model import Finding
from pytest_hwmatrix._doctor.observe import observe
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._probe.detect import detect
from pytest_hwmatrix._report.hardware import header_lines
from pytest_hwmatrix._select.contract import check_names, parse_contract
from pytest_hwmatrix._settings import Settings

SCHEMA = 1
_LABELS = {"ok": "ok", "warning": "WARNING", "failed": "FAILED", "not-applicable": "n/a"}
_WIDTH, _MARGIN = 120, 36


def run(options: Namespace, settings: Settings) -> int:
    contract = ",".join(options.expect) if options.expect is not None else settings.expect
    terms = [] if contract is None else parse_contract(contract)
    with progress() as show:
        show("probing")
        inventory = detect(settings, refresh=True)
        check_names(terms, [*inventory.backends, *settings.extra_backends])
        findings = run_checks(observe(inventory, settings.probe_timeout, show), terms)
    if options.json:
        checks = [{"id": name, **finding._asdict()} for name, finding in findings.items()]
        print_json({"schema": SCHEMA, "evidence": inventory.evidence, "checks": checks, "inventory": inventory})
    else:
        print(*_text(inventory, findings), sep="\n")
    return int(any(finding.status == "failed" for finding in findings.values()))


def _text(inventory: Inventory, findings: dict[str, Finding]) -> list[str]:
    lines = [header_lines(inventory)[0], f"Python {platform.python_version()} on {platform.platform()}", ""]
    for name, finding in findings.items():
        lines += _wrapped(f"{_LABELS[finding.status]:8}{name}", finding.found)
        if finding.remedy:
            lines += _wrapped("", f"-> {finding.remedy}")
    counts: Counter[str] = Counter(finding.status for finding in findings.values())
    return [*lines, "", ", ".join(f"{counts[status]} {status}" for status in _LABELS)]


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=label.ljust(_MARGIN),
        subsequent_indent=" " * _MARGIN,
        break_long_words=False,
        break_on_hyphens=False,
    )
