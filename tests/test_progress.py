from bnaudit.system import progress


def test_a_log_gets_a_line_for_each_stage_and_more_for_a_slow_one(capsys, monkeypatch):
    with progress.progress_bar() as bar:
        bar.start("starting")
        assert list(bar.track("grid", "abc", 3)) == ["a", "b", "c"]
        monkeypatch.setattr(progress, "_LOG_SECONDS", -1)
        bar.prefix = "[red]"
        list(bar.track("search", "ab", 2))
    lines = ["grid: 3", "[red] search: 2", "[red] search: 1 of 2", "[red] search: 2 of 2"]
    assert capsys.readouterr() == ("", "".join(f"{line} steps\n" for line in lines))


def test_a_terminal_gets_a_bar_and_stdout_stays_clear(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress_bar() as bar:
        bar.start("eval", 2)
        bar.detail("[/bn1]")
        bar.advance()
    out, err = capsys.readouterr()
    assert not out and "1/2" in err and "[/bn1]" in err and "steps" not in err
