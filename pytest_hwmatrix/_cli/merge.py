"""`hwmatrix merge`."""

from argparse import Namespace

from pytest_hwmatrix._cli.console import WHERE_ALL_ARE
from pytest_hwmatrix._model.backends import check_name, normalise
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report import findings
from pytest_hwmatrix._report.allow import AllowList
from pytest_hwmatrix._report.fleet import build_fleet, problems
from pytest_hwmatrix._report.merge import merge_files
from pytest_hwmatrix._report.output import check_writable, write_fleet, write_text
from pytest_hwmatrix._report.terminal import counts, grid, section
from pytest_hwmatrix._settings import Settings

_LIST_LIMIT = 30


def run(options: Namespace, settings: Settings) -> int:
    for path in options.out:
        check_writable(path, "fleet")
    if options.write_allow:
        check_writable(options.write_allow, "allow")
    allow = AllowList.read(options.allow) if options.allow else None
    merged = merge_files(options.reports, options.out)
    backends = list(dict.fromkeys(map(normalise, options.require_backends)))
    for name in backends:
        check_name(name, [*(backend for backend, _ in merged.columns if backend), *settings.extra_backends])
    fleet = build_fleet(merged, require_runners=options.require_runners, require_backends=backends, allow=allow)
    for path in options.out:
        write_fleet(fleet, merged, path)
    if options.write_allow:
        earlier = AllowList.read(options.write_allow) if options.write_allow.is_file() else AllowList()
        write_text(options.write_allow, earlier.updated(fleet, merged.scopes), "allow")
    found = problems(fleet, strict=options.strict)
    written = section("Written", [str(path) for path in (*options.out, options.write_allow) if path])
    print(*_summary(fleet), *written, *section("The merge fails", found), sep="\n")
    return int(bool(found))


def _summary(fleet: Json) -> list[str]:
    runner_headings, runners = findings.runner_table(fleet)
    backend_headings, backends = findings.backend_table(fleet)
    lines = [
        findings.headline(fleet),
        *filter(None, [printable(findings.origin(fleet))]),
        "",
        *grid(runners, runner_headings),
        "",
        *counts(backend_headings, backends),
    ]
    lines += section("Warnings", list(findings.warnings(fleet)), None)
    for title, entries in findings.sections(fleet):
        lines += section(title, entries, _LIST_LIMIT, WHERE_ALL_ARE)
    advice = findings.advice(fleet)
    return lines + (["", printable(advice)] if advice else [])
