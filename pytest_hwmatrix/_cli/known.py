"""`hwmatrix known`."""

import codecs
from argparse import Namespace

from pytest_hwmatrix._model.documents import read_bytes, read_text
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report.known_update import Sighting, sightings_in, update
from pytest_hwmatrix._report.output import check_writable, write_text
from pytest_hwmatrix._report.reading import read_reports
from pytest_hwmatrix._report.terminal import section
from pytest_hwmatrix._select.known import KnownFile
from pytest_hwmatrix._settings import Settings

_MORE = "the file has all"


def run(options: Namespace, settings: Settings) -> int:
    path, exists = options.file, options.file.exists()
    if path.suffix.lower() == ".json" or (exists and not path.is_file()):
        raise InputError(f"{path} can't be the known-failures file. The form is `hwmatrix known FILE REPORT...`.")
    text = read_text(path) if exists else ""
    # The reports need not cover every backend that the file names. pytest refuses a name that is a typo.
    file = KnownFile(text, str(path), known_backends=None)
    sightings: list[Sighting] = []
    read_reports(options.reports, lambda document: sightings.extend(sightings_in(document)))
    result = update(file, sightings)
    changes = bool(result.added or result.removed or not exists)
    if changes and not options.check:
        check_writable(path, "known")
        mark = "\ufeff" if exists and read_bytes(path).startswith(codecs.BOM_UTF8) else ""
        write_text(path, mark + "".join(line + ("\r\n" if "\r\n" in text else "\n") for line in result.lines), "known")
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
