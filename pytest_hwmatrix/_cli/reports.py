"""The commands that read run reports: `merge`, `diff` and `known`."""

import codecs
from argparse import Namespace

from pytest_hwmatrix._fleet.allow import HEADING, AllowList
from pytest_hwmatrix._fleet.changes import changes_summary
from pytest_hwmatrix._fleet.diff import build_diff, is_bad
from pytest_hwmatrix._fleet.findings import fleet_summary
from pytest_hwmatrix._fleet.fleet import build_fleet, problems
from pytest_hwmatrix._fleet.known_update import PREFACE, Observation, observations_in, update
from pytest_hwmatrix._fleet.merge import merge_files, read_reports
from pytest_hwmatrix._model.backends import check_name, normalise
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import read_bytes, read_list
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._output.kinds import is_list
from pytest_hwmatrix._output.writing import check_writable, write_report, write_text
from pytest_hwmatrix._report.layout import print_json, published, section
from pytest_hwmatrix._select.known_file import KnownFile
from pytest_hwmatrix._settings import Settings

_MORE = "the file has all"


def merge(options: Namespace, settings: Settings) -> int:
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
        write_report(fleet, path, "fleet", merged)
    if options.write_allow:
        earlier = AllowList.read(options.write_allow) if options.write_allow.is_file() else AllowList()
        text = earlier.updated(fleet, merged.scopes)
        if not is_list(text, options.write_allow, "allow"):  # what is left of it would be refused next time
            text = HEADING + text
        write_text(options.write_allow, text, "allow")
    found = problems(fleet, strict=options.strict)
    written = section("Written", [str(path) for path in (*options.out, options.write_allow) if path])
    print(*fleet_summary(fleet), *written, *section("The merge fails", found), sep="\n")
    return int(bool(found))


def diff(options: Namespace, settings: Settings) -> int:
    for path in options.out:
        check_writable(path, "diff")
    known = KnownFile.read(options.known, known_backends=None) if options.known else None
    old, new = (merge_files([side], options.out) for side in (options.old, options.new))
    diff = build_diff(old, new, known)
    for path in options.out:
        write_report(diff, path, "diff")
    if options.json:
        print_json(published(diff))
    else:
        print(*changes_summary(diff), sep="\n")
    return int(is_bad(diff))


def known(options: Namespace, settings: Settings) -> int:
    path, exists = options.file, options.file.exists()
    if path.suffix.lower() == ".json" or (exists and not path.is_file()):
        raise InputError(f"{path} can't be the known-failures file. The form is `hwmatrix known FILE REPORT...`.")
    text = read_list(path) if exists else ""
    # The reports need not cover every backend that the file names. pytest refuses a name that is a typo.
    file = KnownFile(text, str(path), known_backends=None)
    observations: list[Observation] = []
    read_reports(options.reports, lambda document: observations.extend(observations_in(document)))
    result = update(file, observations)
    changes = bool(result.added or result.removed or not exists)
    if changes and not options.check:
        mark = "\ufeff" if exists and read_bytes(path).startswith(codecs.BOM_UTF8) else ""
        ending = "\r\n" if "\r\n" in text else "\n"
        lines = result.lines
        if not is_list("\n".join(lines), path, "known"):  # what is left of it would be refused next time
            lines = [*PREFACE, *lines]
        write_text(path, mark + "".join(line + ending for line in lines), "known")
    added, removed = ("to add", "to remove") if options.check else ("added", "removed")
    removals, too_wide, unproven = (
        [f"line {entry.line}: {entry.kind} {entry.id.test}" for entry in entries]
        for entries in (result.removed, result.too_wide, result.unproven)
    )
    summary = f"{len(result.added)} {added}, {len(removals)} {removed}" if changes else "up to date"
    print(
        printable(f"{path}: {summary}"),
        *section(added, result.added, more=_MORE),
        *section(removed, removals, more=_MORE),
        *section("pass in some places and fail in others, so narrow them", too_wide, None),
        *section("kept, since some of their tests have no result in these reports", unproven, None),
        sep="\n",
    )
    return int(changes and options.check)
