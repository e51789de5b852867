"""Lets one text serve the repository and the site. Links are written as the repository needs them."""

import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
REPOSITORY = DOCS.parent
#: The site's pages whose text is kept outside this folder.
BORROWED = {
    "index.md": REPOSITORY / "README.md",
    "contributing.md": REPOSITORY / "CONTRIBUTING.md",
    "changelog.md": REPOSITORY / "CHANGELOG.md",
}
#: Code comes first, so that what only looks like a link in it is passed over.
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`]*`|\[(?P<label>[^\[\]]*)\]\((?P<path>[^()#:\s]+)(?P<anchor>#[^()\s]*)?\)", re.S | re.M
)

log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    for name, source in BORROWED.items():
        files.append(File.generated(config, name, abs_src_path=str(source)))
    return files


def on_page_markdown(markdown, page, config, files):
    source = Path(page.file.abs_src_path).resolve()
    return CODE_OR_LINK.sub(lambda match: _for_the_site(match, source) if match["path"] else match[0], markdown)


def _for_the_site(link, source):
    """A link to a page stays a link, which MkDocs checks. One to any other file is checked here, and becomes text."""
    label, target = link["label"], (source.parent / link["path"]).resolve()
    page = next((name for name, path in BORROWED.items() if path == target), None)
    if page or target.parent == DOCS:
        return f"[{label}]({page or target.name}{link['anchor'] or ''})"
    if not target.exists() or not target.is_relative_to(REPOSITORY):
        log.warning("%s links to %s, which is not in the repository.", source.name, link["path"])
        return label
    path = target.relative_to(REPOSITORY).as_posix()
    return label if path in label else f"{label} (`{path}`)"
