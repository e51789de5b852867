"""What differs between systems is decided in `_system.py`."""

import ast
import re

from harness import REPOSITORY

PACKAGE = REPOSITORY / "pytest_hwmatrix"
ASKS_FOR_THE_SYSTEM = re.compile(
    r"sys\.platform|os\.name|platform\.(system|mac_ver|win32_ver)|psutil\.(WINDOWS|MACOS|LINUX|POSIX)"
    r"|(has|get)attr\((os|signal|_?socket|faulthandler), '.*"
)


def questions(source):
    """The lines that ask, except for `if sys.platform ...: raise OSError`, which tells mypy what exists below it."""
    nodes = list(ast.walk(ast.parse(source)))
    narrowing = {
        node.lineno for node in nodes if isinstance(node, ast.If) and ast.unparse(node.body).startswith("raise OSError")
    }
    return [
        node.lineno
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Call)
        and isinstance(getattr(node, "func", None) or node.value, ast.Name)
        and ASKS_FOR_THE_SYSTEM.fullmatch(ast.unparse(node))
        and node.lineno not in narrowing
    ]


def test_no_other_module_asks_which_system_this_is():
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    found = {name: lines for name, source in sources.items() if (lines := questions(source))}
    assert found.pop("_system.py")
    assert found == {}


def test_a_supervisor_starts_without_slow_imports(project):
    project.with_new_interpreters()
    run = project.python("-c", "import sys, pytest_hwmatrix._process.supervisor; print(*sys.modules)")
    loaded = set(run.stdout.split())
    assert "pytest_hwmatrix._system" in loaded
    assert not loaded & {"ctypes", "psutil", "subprocess", "tempfile", "win32api", "win32job"}
