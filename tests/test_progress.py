from bnaudit.system import progress


def test_a_log_gets_nothing_but_a_line_now_and_then_on_what_is_left(capsys, monkeypatch):
    with progress.progress_bar() as bar:
        bar.stages = ["grid", "[red]"]
        assert list(bar.track("grid", "abc", 3)) == ["a", "b", "c"]
        assert capsys.readouterr() == ("", "")
        monkeypatch.setattr(progress, "_LOG_SECONDS", -1)
        list(bar.track("[red]", "ab", 2))
    assert capsys.readouterr() == (
        "",
        "Still running: stage 2 of 2: [red], 50% done\nStill running: stage 2 of 2: [red], 100% done\n",
    )


def test_a_terminal_gets_a_bar_and_stdout_stays_clear(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress_bar() as bar:
        bar.start("eval", 2)
        bar.detail("[/bn1]")
        bar.advance()
    out, err = capsys.readouterr()
    assert not out and "1/2" in err and "[/bn1]" in err and "left" in err
