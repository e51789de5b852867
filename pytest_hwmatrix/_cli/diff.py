"""`hwmatrix diff`."""

import json
from argparse import Namespace
from pathlib import Path

from pytest_hwmatrix._cli.console import WHERE_ALL_ARE, print_json
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._report import changes
from pytest_hwmatrix._report.diff import build_diff, is_bad
from pytest_hwmatrix._report.html import changes_html
from pytest_hwmatrix._report.markdown import changes_markdown
from pytest_hwmatrix._report.merge import merge_files
from pytest_hwmatrix._report.output import check_writable, write_text
from pytest_hwmatrix._report.terminal import section
from pytest_hwmatrix._select.known import KnownFile
from pytest_hwmatrix._settings import Settings

_CAUSES, _EXAMPLES = 15, 3


def run(options: Namespace, settings: Settings) -> int:
    for path in options.out:
        check_writable(path, "diff")
    known = KnownFile.read(options.known, known_backends=None) if options.known else None
    old, new = (merge_files([side], options.out) for side in (options.old, options.new))
    diff = build_diff(old, new, known)
    for path in options.out:
        write_text(path, _rendered(diff, path), "diff")
    if options.json:
        print_json(diff)
    else:
        print(*_summary(diff), sep="\n")
    return int(is_bad(diff))


def _rendered(diff: Json, path: Path) -> str:
    render = {".html": changes_html, ".md": changes_markdown}.get(path.suffix.lower())
    return render(diff) if render else json.dumps(diff) + "\n"


def _summary(diff: Json) -> list[str]:
    lines = [changes.headline(diff)]
    for title, groups in changes.sections(diff):
        shown = [
            line
            for group in groups[:_CAUSES]
            for line in (group.cause, *(f"    {each}" for each in group.details(_EXAMPLES)))
        ]
        if len(groups) > _CAUSES:
            shown.append(f"... and {len(groups) - _CAUSES} more ({WHERE_ALL_ARE})")
        lines += section(title, shown, None)
    return lines
