"""What meets a required name, and what is imported for it, for each way in which packages get installed."""

import importlib.util
import json
import os
import sys
import types
import warnings
from importlib.machinery import PathFinder

import pytest

from pytest_hwmatrix._select.packages import import_error, lack_of

#: By distribution: its version, and the files that its RECORD lists.
WHEELS = {
    "hx-learn": ("1.5", ["hxlearn/__init__.py", "hxlearn/svm.py"]),
    "hx-pillow": ("11.0", ["HXPIL/__init__.py"]),
    "hx-flash-rocm": ("3.5", ["hx_flash/__init__.py"]),
    "hx-cv": ("4.8", ["hxcv/__init__.py"]),
    "hx-cv-headless": ("4.10", ["hxcv/__init__.py"]),
    "hx-proto": ("5.0", ["hxspace/proto/__init__.py", "hxspace/_fast/core.py"]),
    "hx-storage": ("2.0", ["hxspace/cloud/storage/__init__.py"]),
    "hx-ml-py": ("12.0", ["example.py", "hxnvml.py"]),
    "hx-yaml": ("6.0", ["hxyaml/__init__.py"]),
    "hx-tools": ("1.0", ["hx_tools.py", "hxextra/__init__.py", "hxextra/more.py"]),
    "hx-cublas": ("13.0", ["hxvendor/cu13/lib/libcublas.so"]),
    "hx-dsl": ("4.2", ["hx_dsl.pth", "hx_dsl/python/hxcutlass/__init__.py"]),
    "hxlearn-stubs": ("9.0", ["hxstubs/__init__.pyi"]),
    "hx-extra": ("0.0", []),
    "hx-nightly": ("2.6.0a0+git1", []),
    "hx-editable": ("0.3", ["hx_editable.pth"]),
    "hx-hooked": ("0.4", ["hx_hooked.pth"]),
    "hx-meson": ("0.5", ["hx_meson.pth"]),
    "hx-protos": ("1.7", ["hxspace/api/http.py", "hxspace/api/needs_grpc.py"]),
    "hx-hollow": ("1.0", ["hxhollow/__init__.py"]),
}
#: Each of these notes its own import.
MODULES = [
    *("site/hxdebian/__init__.py", "site/hx_conda.py", "site/hxbare.py", "site/hx_extra.py", "site/hxlazr/uri.py"),
    *("checkout/hx_editable/__init__.py", "checkout/hxsibling.py", "elsewhere/hxmapped.py", "exported/hxbuilt.py"),
    *("linked/hxlinked.py", "system/hxlearn/__init__.py", "site/hxleftover/__pycache__/gone.py"),
    *("project/example.py", "project/hxyaml.py", "project/hxspeed/__init__.py", "project/hxruns/log.py"),
    *("project/setup.py", "site/setup.py", "elsewhere/hxnested.py", "meson/hxfromsource.py"),
    *("elsewhere/hxpackage/__init__.py", "elsewhere/hxpackage/data/table.py"),
]
HOOKED = {
    "hxmapped": "elsewhere/hxmapped.py",
    "hxspace.nested": "elsewhere/hxnested.py",
    "hxpackage": "elsewhere/hxpackage/__init__.py",
    "hxfromsource": "meson/hxfromsource.py",
}
OTHER_FILES = {
    "site/hx_dsl.pth": "hx_dsl/python\n",
    "site/hx_editable.pth": "# a comment\n../checkout\n",
    "site/hx_hooked.pth": "import hx_finder\n",
    "site/hx_hooked-0.4.dist-info/top_level.txt": "hxmapped\n",
    "site/hx_meson.pth": "import hx_loader\n",
    "site/by_hand.pth": "../linked\n",
    "site/hx_debian-0.23.egg-info/PKG-INFO": "Name: hx-debian\nVersion: 0.23ubuntu1\n",
    "site/hx_debian-0.23.egg-info/top_level.txt": "hxdebian\nhxnever_packaged\n",
    "site/hx_debian-0.23.egg-info/SOURCES.txt": "setup.py\n",
    "site/hx_conda-2.0.egg-info": "Name: hx-conda\nVersion: 2.0\n",
    "site/hxlazr.uri-1.0.egg-info/PKG-INFO": "Name: hxlazr.uri\nVersion: 1.0\n",
    "site/hxlazr.uri-1.0.egg-info/top_level.txt": "hxlazr\n",
    "site/hx_removed-1.0.dist-info/REQUESTED": "",
    "system/hx_old_learn-0.9.dist-info/METADATA": "Name: hx-old-learn\nVersion: 0.9\n",
    "system/hx_old_learn-0.9.dist-info/RECORD": "hxlearn/__init__.py,,\n",
    "site/hxnoisy.py": "import warnings\nwarnings.warn('old', DeprecationWarning)\n",
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("environment")
    modules = list(MODULES)
    for name, (version, files) in WHEELS.items():
        folder = root / f"site/{name.replace('-', '_')}-{version}.dist-info"
        write(folder / "METADATA", f"Name: {name}\nVersion: {version}\n")
        write(folder / "RECORD", "".join(f"{file},,\n" for file in [*files, f"{folder.name}/RECORD"]))
        modules += [f"site/{file}" for file in files if name != "hx-hollow"]
    for module in modules:
        write(root / module, f"import hxlog\nhxlog.imported.append({module!r})\n")
    for name, text in OTHER_FILES.items():
        write(root / name, text)
    write(root / "site/hx_meson-0.5.dist-info/direct_url.json", json.dumps({"url": (root / "meson").as_uri()}))
    return root


@pytest.fixture(autouse=True)
def imported(root, monkeypatch):
    """Puts the environment in force, behind the project's own folder. Lists the files that have run since."""

    def find_spec(name, path=None, target=None):
        """As the hooks of editable installs do."""
        if name in HOOKED and (path is None or "." in name):
            return importlib.util.spec_from_file_location(name, root / HOOKED[name])
        if name.startswith("hxpackage."):
            return PathFinder.find_spec(name, [str(root / "elsewhere/hxpackage")])
        return None

    folders = ["project", "exported", "site", "site/hx_dsl/python", "checkout", "linked", "system"]
    log = types.SimpleNamespace(imported=[])
    monkeypatch.setattr(sys, "path", [*(str(root / folder) for folder in folders), *sys.path])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, types.SimpleNamespace(find_spec=find_spec)])
    monkeypatch.setattr("site.getsitepackages", lambda: [str(root / "site")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["", str(root / "exported")]))
    monkeypatch.setitem(sys.modules, "hxlog", log)
    import_error.cache_clear()
    yield log.imported
    for name in list(sys.modules):
        if name.lower().startswith("hx") and name != "hxlog":
            del sys.modules[name]


MET = {
    "a distribution": ("Hx.Learn>=1.5", ["site/hxlearn/__init__.py"]),
    "its module": ("hxlearn>=1.5", ["site/hxlearn/__init__.py"]),
    "a module in capitals": ("HXPIL>=11", ["site/HXPIL/__init__.py"]),
    "another build of a distribution": ("Hx-Flash>=3", ["site/hx_flash/__init__.py"]),
    "the older of two providers": ("hxcv<4.9", ["site/hxcv/__init__.py"]),
    "the newer of two providers": ("hxcv>=4.9", ["site/hxcv/__init__.py"]),
    "a submodule": ("hxlearn.svm", ["site/hxlearn/__init__.py", "site/hxlearn/svm.py"]),
    "a namespace": ("hxspace", []),
    "a package in a namespace": ("hxspace.proto>=5", ["site/hxspace/proto/__init__.py"]),
    "a package in two namespaces": ("hxspace.cloud.storage==2.0", ["site/hxspace/cloud/storage/__init__.py"]),
    "a distribution in a namespace": ("hx-proto", ["site/hxspace/proto/__init__.py"]),
    "a distribution that ships an example": ("hx-ml-py", ["site/hxnvml.py"]),
    "a distribution that the project shadows": ("hx-yaml", []),
    "a module that the project shadows": ("hxyaml>=6", []),
    "a distribution with a module of its name": ("hx-tools", ["site/hx_tools.py"]),
    "a distribution of C libraries": ("hx-cublas", []),
    "a distribution without modules, beside a stranger of its name": ("hx-extra", []),
    "a distribution that extends the path": ("hx-dsl", ["site/hx_dsl/python/hxcutlass/__init__.py"]),
    "a module on that path": ("hxcutlass>=4", ["site/hx_dsl/python/hxcutlass/__init__.py"]),
    "a nightly": ("hx-nightly>=2.6", []),
    "an editable install": ("hx-editable", ["checkout/hx_editable/__init__.py"]),
    "a module of an editable install": ("hxsibling==0.3", ["checkout/hxsibling.py"]),
    "an editable install with an import hook": ("hx-hooked", ["elsewhere/hxmapped.py"]),
    "a module behind that hook": ("hxmapped==0.4", ["elsewhere/hxmapped.py"]),
    "a module behind a hook that lists none": ("hxfromsource==0.5", ["meson/hxfromsource.py"]),
    "a hook's module in a namespace": ("hxspace.nested", ["elsewhere/hxnested.py"]),
    "a namespace in a hook's package": (
        "hxpackage.data.table",
        ["elsewhere/hxpackage/__init__.py", "elsewhere/hxpackage/data/table.py"],
    ),
    "a distribution of several modules, none of its name": ("hx-protos", []),
    "a distribution without RECORD": ("hx-debian>=0.23", ["site/hxdebian/__init__.py"]),
    "its module without RECORD": ("hxdebian>=0.23", ["site/hxdebian/__init__.py"]),
    "a distribution without any list": ("hx-conda>=2", ["site/hx_conda.py"]),
    "a dotted distribution without RECORD": ("hxlazr.uri", ["site/hxlazr/uri.py"]),
    "a module without a distribution": ("hxbare", ["site/hxbare.py"]),
    "a module on PYTHONPATH": ("hxbuilt", ["exported/hxbuilt.py"]),
    "a module that a .pth file adds": ("hxlinked", ["linked/hxlinked.py"]),
    "a module of Python's": ("json", []),
    "one that is built in": ("sys", []),
    "one that is no file": ("os.path", []),
    "a requirement for another Python": ("hxnothing; python_version < '3'", []),
}


@pytest.mark.parametrize("requirement", [requirement for requirement, _ in MET.values()], ids=MET)
def test_it_is_met_without_an_import(imported, requirement):
    lack_of.cache_clear()
    assert lack_of(requirement) is None
    assert imported == []


@pytest.mark.parametrize(("requirement", "files"), MET.values(), ids=MET)
def test_only_its_own_modules_are_imported(imported, requirement, files):
    assert import_error(requirement) is None
    assert imported == files


UNMET = {
    "nothing of that name": ("hxnothing", "absent", "hxnothing is not installed"),
    "a package of the project's tests": ("hxspeed", "absent", "hxspeed is not installed"),
    "a folder of the project": ("hxruns", "absent", "hxruns is not installed"),
    "a folder that an uninstall has left": ("hxleftover", "absent", "hxleftover is not installed"),
    "metadata that an uninstall has left": ("hx-removed>=1", "absent", "hx-removed is not installed"),
    "only stubs": ("hxstubs", "absent", "hxstubs is not installed"),
    "a module that a list names in vain": ("hxnever_packaged", "absent", "hxnever_packaged is not installed"),
    "another package of a namespace": ("hxspace.auth", "absent", "hxspace.auth is not installed"),
    "a submodule that it lacks": ("hxlearn.tree", "absent", "hxlearn is installed, but has no file for hxlearn.tree"),
    "an old distribution": ("hx-learn>=2", "insufficient", "found hx-learn 1.5"),
    "an old provider": ("hx_flash>=4", "insufficient", "found hx-flash-rocm 3.5"),
    "two old providers": ("hxcv>=5", "insufficient", "found hx-cv 4.8 and hx-cv-headless 4.10"),
    "a provider that another hides": ("hxlearn<1", "insufficient", "found hx-learn 1.5"),
    "a module without a version": ("hxbare>=1", "insufficient", "found hxbare, but no metadata with its version"),
}


@pytest.mark.parametrize(("requirement", "category", "found"), UNMET.values(), ids=UNMET)
def test_it_is_not_met(imported, requirement, category, found):
    assert lack_of(requirement) == (category, found)
    assert imported == []


@pytest.mark.parametrize("name", ["hx-hollow", "hxhollow"])
def test_a_distribution_that_has_lost_its_files_is_broken(name):
    assert lack_of(name) is None
    assert isinstance(import_error(name), ModuleNotFoundError)


def test_a_warning_on_import_is_no_fault():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert import_error("hxnoisy") is None
    assert "hxnoisy" in sys.modules
