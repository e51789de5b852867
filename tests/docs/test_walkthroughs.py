"""The README and the tutorial, followed block by block.

A `python` block that starts with a file's name is written to that file, a `diff` block is applied to the file that it
names, and each command in a `console` block is run. The lines under a command must all be printed, in that order, and
`...` in them stands for any text.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from harness import REPOSITORY, Project, linux_only, needs

pytestmark = [needs("torch"), linux_only]


@pytest.fixture(scope="module")
def laptop(new_machine):
    """The shim is already in its cache."""
    machine = new_machine()
    cache = Path(machine.environment["HWMATRIX_CACHE_DIR"])
    built = machine.shim().parent
    shutil.copytree(built, cache / built.name)
    return machine


@pytest.fixture
def project(laptop, tmp_path):
    return Project(tmp_path, dict(laptop.environment))


def test_the_readme(project):
    shutil.copytree(REPOSITORY / "conftest_examples", project.folder / "conftest_examples")
    assert follow("README.md", project) == [0, 1, 1]
    (excerpt,) = [text for language, text in blocks("README.md") if language == "python"]
    assert first_missing(excerpt, project.read("conftest_examples/quickstart/test_model.py")) is None


def test_the_tutorial(project):
    assert follow("docs/tutorial.md", project) == [0, 1, 0, 0, 0, 1, 1]
    assert "test_move_between_cards" in project.read("fleet.html")
    assert project.hwmatrix("merge", "before.json", "--strict").status == 1


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (REPOSITORY / page).read_text(encoding="utf-8"), re.S | re.M)


def follow(page, project):
    """Returns the exit status of each command."""
    statuses = []
    for language, text in blocks(page):
        if language == "python" and (name := re.match(r"# (\S+\.py)\n", text)):
            project.write(name[1], text)
        elif language == "diff":
            apply(text, project)
        elif language == "console":
            for command, shown in re.findall(r"^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", text, re.S | re.M):
                run = execute(command, project)
                assert first_missing(shown, run.stdout) is None, f"{command}: {run}"
                statuses.append(run.status)
    return statuses


def apply(diff, project):
    heading, *lines = diff.splitlines(keepends=True)
    name = heading.removeprefix("---").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] in signs) for signs in (" -", " +"))
    assert project.read(name).count(old) == 1
    project.write(name, project.read(name).replace(old, new))


def execute(command, project):
    program, *arguments = shlex.split(command.removeprefix(".venv/bin/"))
    return {"pytest": project.pytest, "hwmatrix": project.hwmatrix}[program](*arguments)


def first_missing(shown, printed):
    remaining = iter(printed.splitlines())
    for line in filter(None, shown.splitlines()):
        # The pages are true of any torch that can simulate CUDA.
        pattern = ".*".join(map(re.escape, re.sub(r"torch \d[\w.+]*", "torch ...", line).split("...")))
        if not any(re.fullmatch(pattern, candidate) for candidate in remaining):
            return line
    return None
