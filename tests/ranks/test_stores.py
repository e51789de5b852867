"""torch's stores, as its Windows builds have them."""

import codecs
import sys
import types

import pytest

from pytest_hwmatrix._system import path_for_narrow_open


@pytest.fixture
def narrow_path(monkeypatch):
    """On a Windows whose code page is Western, and whose drive gives that short name to any folder."""

    def search(name):
        return codecs.lookup("cp1252") if name == "mbcs" else None

    def call(path, short_name):
        win32api = types.SimpleNamespace(GetShortPathName=lambda folder: short_name or folder, error=LookupError)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "win32api", win32api)
            patch.setattr(sys, "platform", "win32")
            return path_for_narrow_open(path)

    codecs.register(search)
    yield call
    codecs.unregister(search)


@pytest.mark.skipif(sys.platform == "win32", reason="has a code page of its own")
def test_a_path_is_shortened_or_put_in_the_code_page_or_refused(narrow_path):
    assert narrow_path("/Ann/store", "/ANN~1") == "/Ann/store"
    assert narrow_path("/李明/store", "/5C0F~1") == b"/5C0F~1/store"
    assert narrow_path("/Zoë/store", None) == b"/Zo\xeb/store"
    with pytest.raises(OSError, match=r"can't open a file in /李明\. Set TEMP"):
        narrow_path("/李明/store", None)


def test_a_store_opens_in_a_folder_whose_name_is_not_ascii(tmp_path):
    torch = pytest.importorskip("torch")
    from pytest_hwmatrix._ranks.group import file_store

    path = tmp_path / "Zoë" / "store"
    path.parent.mkdir()
    store = file_store(str(path), 2)
    store.set("key", "value")
    as_bytes = bytes(path) if sys.platform != "win32" else path_for_narrow_open(str(path))
    assert torch.distributed.FileStore(as_bytes, 2).get("key") == b"value"


def test_a_client_asks_for_no_libuv(monkeypatch):
    distributed = pytest.importorskip("torch").distributed
    from pytest_hwmatrix._ranks.group import connect

    real = distributed.TCPStore

    def without_libuv(*arguments, use_libuv=True, **options):
        if use_libuv:
            raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")
        return real(*arguments, use_libuv=False, **options)

    # The server is of the usual kind wherever there is one.
    server = real("127.0.0.1", 0, is_master=True, use_libuv=sys.platform == "linux")
    server.set("ours/key", "value")
    monkeypatch.setattr(distributed, "TCPStore", without_libuv)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert connect("ours", server.port, 10).get("key") == b"value"
