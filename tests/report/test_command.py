"""`bnaudit report`."""

from pathlib import Path

import pytest
from report.made_up import measured, parsed, run_of

from bnaudit.cli import run
from bnaudit.store import write_run


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(Path("old/run"), run_of([measured()]))
    write_run(Path("new/run"), run_of([measured(y=1000.0)]))


def report(*arguments):
    return run(["report", *arguments])


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        (["new/run"], "new/run/index.html"),
        (["new/run/run.json"], "new/run/index.html"),
        (["new/run", "--out", "a/b.HTML"], "a/b.HTML"),
        (["new/run", "--out", "site"], "site/index.html"),
    ],
)
def test_where_it_writes(arguments, written, capsys):
    assert report(*arguments) == report(*arguments) == 0
    assert parsed(Path(written).read_text("utf-8"))["verdict"].text.startswith("FAIL")
    assert written in capsys.readouterr().out


def test_several_runs_get_names_that_tell_them_apart():
    assert report("old/run", "new/run") == 0
    page = parsed(Path("bnaudit-runs.html").read_text("utf-8"))
    assert page["trend-table"].rows[0][2:] == ["Run 1 old/run", "Run 2 new/run"]
    assert not Path("new/run/index.html").exists()


def test_it_spares_a_file_that_is_not_its_own():
    mine = Path("index.html")
    mine.write_text("my home page")
    assert report("new/run", "--out", ".") == 2
    assert mine.read_text() == "my home page"
    assert report("new/run", "--out", ".", "--overwrite") == 0
    assert "Made by bnaudit" in mine.read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["new/run", "nowhere"], "nowhere is not a run"),
        (["new/run", "--out", "old/run/run.json"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, capsys):
    assert report(*arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
