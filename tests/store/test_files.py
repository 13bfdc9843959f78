"""Every command asks one rule whether it may write to a place."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import bnaudit
from bnaudit import store
from bnaudit.errors import InputError
from bnaudit.store.files import FileKind, FolderKind, write_atomically

RUN = Path(__file__).with_name("run_v1")
NOTE = FileKind("a note", "by us")
BOOK = FolderKind(NOTE, "main.txt", ("page*",))


@pytest.mark.parametrize(
    ("held", "plainly", "with_overwrite"),
    [
        ({}, False, False),
        ({"mine.txt": "x"}, False, False),
        ({"main.txt": "by us", "page1": ""}, "already holds a note", True),
        ({"main.txt": ""}, "already holds a note", True),
        ({"main.txt": "by them"}, "main.txt, which is not part", "main.txt, which is not part"),
        ({"page1": ""}, "page1, which is not part", "page1, which is not part"),
    ],
)
def test_a_folder(tmp_path, held, plainly, with_overwrite):
    for name, text in held.items():
        (tmp_path / name).write_text(text)
    for overwrite, expected in ((False, plainly), (True, with_overwrite)):
        if isinstance(expected, bool):
            assert BOOK.check(tmp_path, overwrite=overwrite) is expected
        else:
            with pytest.raises(InputError, match=expected):
                BOOK.check(tmp_path, overwrite=overwrite)


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for write in (lambda: NOTE.check(pipe, overwrite=True), lambda: write_atomically(pipe, "")):
        with pytest.raises(InputError, match="not a regular file"):
            write()
    assert pipe.is_fifo()


def test_notes_that_quote_a_comparison_are_the_users(bnaudit_command):
    assert bnaudit_command("compare", RUN, RUN, "--markdown", "ours.md").status == 0
    Path("notes.md").write_text("# Mine\n" + Path("ours.md").read_text())
    assert bnaudit_command("compare", RUN, RUN, "--markdown", "ours.md").status == 0
    assert bnaudit_command("compare", RUN, RUN, "--markdown", "notes.md").status == 2


def test_replacing_a_run_spares_the_users_scripts_and_page(tmp_path):
    run = store.read_run(RUN)
    store.write_run(tmp_path, run)
    (mine := tmp_path / "repro" / "F16_kernel.py").touch()
    store.write_run(tmp_path, replace(run, findings=()), overwrite=True)
    assert list(mine.parent.iterdir()) == [mine]
    (tmp_path / store.REPORT).write_text("mine")
    with pytest.raises(InputError, match=store.REPORT):
        store.write_run(tmp_path, run, overwrite=True)


def test_a_file(tmp_path):
    file = tmp_path / "note"
    for text in ("", "made by us"):
        file.write_text(text)
        NOTE.check(file, overwrite=False)
    file.write_text("mine")
    NOTE.check(file, overwrite=True)
    for place, words in ((file, "not a note"), (file / "below", "not a folder"), (tmp_path, "is a folder")):
        with pytest.raises(InputError, match=words):
            NOTE.check(place, overwrite=False)


@pytest.mark.parametrize(("command", "name"), [("sweep", "run.json"), ("export", "export.json")])
def test_another_programs_file_outlives_overwrite(bnaudit_command, command, name):
    Path(name).write_text('{"lr": 0.1}')
    done = bnaudit_command(command, "--out", ".", "--overwrite")
    assert done.status == 2 and name in done.err
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [(name, '{"lr": 0.1}')]


def test_to_html_replaces_only_our_own_page(tmp_path):
    run = bnaudit.load(Path(__file__).with_name("run_v2"))
    audit = bnaudit.audit_model(torch.nn.BatchNorm1d(2).eval(), [torch.randn(4, 2)], dtype="fp16")
    for result in (run, audit):
        (file := tmp_path / "notes.html").write_text("mine")
        with pytest.raises(ValueError, match="overwrite=True"):
            result.to_html(file)
        assert file.read_text() == "mine"
        result.to_html(file, overwrite=True)
        result.to_html(file)
        assert "bnaudit" in file.read_text()


def test_to_csv_replaces_only_our_own_table(tmp_path):
    run = bnaudit.load(Path(__file__).with_name("run_v2"))
    (file := tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(ValueError, match="overwrite=True"):
        run.to_csv(file)
    assert file.read_text() == "mine"
    run.to_csv(file, overwrite=True)
    run.to_csv(file)
