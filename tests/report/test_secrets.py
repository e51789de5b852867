import pytest

from pytest_hwmatrix._model.secrets import Secrets

TOKEN = "ghp_4fQ9zLw81KxTn02VbRr7yUcM5sDe3HaJ6oPi"
ENVIRONMENT = {
    "GITHUB_TOKEN": TOKEN,
    "db_password": "hunter2",
    "INDEX": "https://me:s3cr3t-pw@host/simple",
    "SSH_KEY_FILE": "/home/runner/.ssh/id",
    "TOKENIZERS_PARALLELISM": "false",
    "MAX_TOKENS": "1024",
}


@pytest.mark.parametrize(
    ("text", "concealed"),
    [
        (f"401 for {TOKEN}.", "401 for ***."),
        ("assert 'ghp_4fQ9z...3HaJ6oPi' == 'x'", "assert '***...***' == 'x'"),
        (f"- {TOKEN[10:]}", "- ***"),
        ("login as me:hunter2 failed", "login as me:*** failed"),
        ("can't reach https://me:s3cr3t-pw@host", "can't reach https://me:***@host"),
        ("where get = environ({'HOME': '/root', 'A': '})'}).get", "where get = environ(...).get"),
        ("in environ({'HOME': '/ro...", "in environ(...)"),
        ("false for 1024 in /home/runner/work", "false for 1024 in /home/runner/work"),
    ],
)
def test_what_is_concealed(text, concealed):
    assert Secrets(ENVIRONMENT).conceal(text) == concealed


def test_no_file_of_ours_holds_a_secret(project):
    source = """
        import os, pathlib, pytest

        def test_environ(): assert os.environ.get("X") == "1"
        def test_value(): raise OSError(os.environ["A_TOKEN"])
        def test_skips(): pytest.skip(os.environ["A_TOKEN"])

        @pytest.mark.hw_isolated
        def test_set_by_a_fixture(monkeypatch):
            monkeypatch.setenv("LATE_KEY", "ghp_" + "only-in-the-rank")
            raise OSError(os.environ["LATE_KEY"])

        @pytest.mark.hw_exclusive
        @pytest.mark.parametrize("password", [os.environ["A_TOKEN"]])
        def test_parameter(hw_device, password):
            claims = [path.read_text() for path in pathlib.Path(os.environ["HWMATRIX_LOCK_DIR"]).glob("*.claim")]
            pathlib.Path("shown.txt").write_text(str(claims) + open("run.json.journal").read())
            assert claims
        """
    project.write("test_it.py", source).environment["HWMATRIX_LOCK_DIR"] = str(project.folder / "locks")
    run = project.pytest("-vv", "--hw-report=run.json,run.md,run.html", A_TOKEN=TOKEN)
    assert sorted(run.outcomes.values()) == ["failed", "failed", "failed", "passed", "skipped"], run
    for text in map(project.read, ("run.json", "run.md", "run.html", "shown.txt")):
        assert [leak for leak in ("ghp_", "environ({", "HWMATRIX_LOCK_DIR") if leak in text] == []
