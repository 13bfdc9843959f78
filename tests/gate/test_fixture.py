"""The bn_audit fixture, through real pytest runs."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from gate.project import PLUGIN, command_after

SOUND = 'bn_audit(SOUND["two_pass"], **SMALL)'
FILE = "bnaudit_baselines/test_bn/test_bn.fp32.json"


@pytest.fixture
def gated(project):
    project.gate(SOUND)
    project.update()
    return project


def test_a_missing_baseline_fails_with_a_command_that_fixes_it(project):
    project.gate(SOUND)
    _, *arguments = command_after("write it with: ", project.fails())
    assert not project.baselines()
    project.passes(*arguments)
    written = project.baselines()
    assert list(written) == [FILE]
    assert re.search(r"same +kernel.two_pass fp32: \d+ cases compared", project.passes("-W", "error"))
    project.update()
    assert project.baselines() == written


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_baseline_still_replays(project, version):
    project.gate('bn_audit(SOUND["two_pass"], "fp16", shape=(3, 4, 5, 7))')
    (project.path / FILE).parent.mkdir(parents=True)
    sample = Path(__file__).with_name(f"baseline_v{version}.json")
    shutil.copy(sample, project.path / FILE.replace("fp32", "fp16"))
    text = project.passes()
    assert f"{sample.read_text().count('digest')} cases compared" in text
    assert ("not tested: storage offsets" in text) == (version == 1)


def test_a_loss_fails_with_all_that_is_needed_to_act(gated):
    before = gated.baselines()
    gated.gate("bn_audit(off_by(1e-3), **SMALL)")
    text = gated.fails()
    assert re.search(r"kernel.kernel fp32: \d+ cases compared, \d+ worse", text)
    assert re.search(r"worse: fp32 x of shape \(3, 4, 5, 7\)", text)
    assert re.search(
        r"y: accurate \(ratio \d\) -> off by 1.0e-3 \(ratio [\d,]{4,}\) \(\[.*\] is .*, and should be ", text
    )
    assert "kernel.two_pass was replaced by kernel.kernel" in text and "environment changed" not in text
    assert gated.baselines() == before
    _, *replay = command_after("replay: ", text)
    assert "1 case compared, 1 worse" in gated.fails(*replay)
    gated.gate(SOUND)
    gated.run(*replay).assert_outcomes(skipped=1)  # one case alone is never a pass


def test_a_failure_names_the_cause_the_new_nans_and_the_next_step(project):
    project.gate("bn_audit(SOUND['two_pass'], 'fp32', shape=(3, 4, 5, 7), layout='contiguous')")
    project.update()
    project.gate("bn_audit(FAULTY['one_pass_variance'], 'fp32', shape=(3, 4, 5, 7), layout='contiguous')")
    text = project.fails("--bnaudit-report=gate.html")
    for shown in (text, (project.path / "gate.html").read_text()):
        assert re.search(r"new NaN or inf in \d+ case", shown)
        assert "computed in one pass" in shown and "Subtract the mean before squaring" in shown
        assert "Make the fix above, and run: pytest test_bn.py::test_bn" in shown


@pytest.mark.usefixtures("in_this_process")
def test_the_replay_command_of_an_importable_kernel_runs(gated, capsys):
    from bnaudit import cli

    gated.tests(
        "def mine(*a):\n    return off_by(1e-3)(*a)\ndef test_bn(bn_audit):\n    bn_audit(mine, **SMALL)"
    )
    program, *arguments = command_after("replay: ", gated.fails())
    capsys.readouterr()
    assert program == "bnaudit"
    assert cli.run(arguments) in (0, 1)
    assert "lossy" in capsys.readouterr().out


def test_a_known_loss_passes_and_hides_no_new_one(project):
    project.gate("bn_audit(off_by(1e-2, lambda x, training: training), **SMALL)")
    assert "inaccurate already" in project.update()
    assert "inaccurate as before" in project.passes()
    project.gate(
        """
        large, small = off_by(1e-2), off_by(1e-4)
        bn_audit(lambda x, *rest: (large if rest[4] else small)(x, *rest), **SMALL)
        """
    )
    assert re.search(r"Against the baseline:\n.*worse: .*eval", project.fails())


def test_an_improvement_passes_and_suggests_an_update(project):
    project.gate("bn_audit(off_by(1e-3), **SMALL)")
    project.update()
    project.gate(SOUND)
    _, *arguments = command_after("keep the gain with: ", project.passes())
    project.passes(*arguments)
    assert "better" not in project.passes()


def test_an_update_lists_every_entry_that_it_makes_worse(gated):
    gated.gate("bn_audit(off_by(1e-3), **SMALL)")
    text = gated.update()
    assert text.count("made worse: ") == gated.baseline.read_text().count('"digest"') > 3
    gated.passes()


def test_an_update_also_lists_growth_that_the_gate_lets_pass(project):
    project.gate("bn_audit(off_by(1e-3), **SMALL)")
    project.update()
    project.gate("bn_audit(off_by(1.5e-3), **SMALL)")
    project.passes()
    assert project.update().count("made worse: ") == project.baseline.read_text().count('"digest"')
    assert "made worse" not in project.update()


def test_an_update_checks_the_cases_that_it_drops(gated):
    gated.gate("bn_audit(off_by(1e-3), **SMALL | dict(shape=(2, 3, 4)))")
    assert "other options (shapes was ((3, 4, 5, 7),), and is ((2, 3, 4),))" in gated.fails()
    text = gated.update()
    assert re.search(r"made worse: .*\(3, 4, 5, 7\)", text)
    assert "no longer holds" in text


@pytest.mark.parametrize(
    ("kernel", "shown"),
    [
        ("lambda *a: batch_norm(*a) / 0", r"y: accurate \(ratio \d\) -> 420 NaN or inf"),
        ("lambda *a: batch_norm(*a).double()", "-> the wrong dtype"),
        ("lambda *a: 1 / 0", r"-> crashed \(ZeroDivisionError: division by zero\)"),
        ("lambda *a: exec('raise NotImplementedError(\"soon\")')", r"-> declined \(soon\)"),
        ("bnaudit.kernel(batch_norm, layouts='strided')", r"declined \(it does not take contiguous"),
        ("bnaudit.kernel(batch_norm, dtypes='fp16')", r"declined \(it does not take fp32"),
        ("bnaudit.kernel(batch_norm, forward_only=True)", r"dx: accurate \(ratio \d\) -> not computed"),
        ("FAULTY['overwrites_gradient']", "the call changed its input"),
    ],
)
def test_doing_less_or_going_wrong_fails(gated, kernel, shown):
    gated.gate(f"bn_audit({kernel}, **SMALL)")
    assert re.search(shown, gated.fails())


def test_other_inputs_are_not_comparable_and_the_environment_is_named(gated):
    text = re.sub(r'"digest":"\w+"', '"digest":"0000"', gated.baseline.read_text(), count=1)
    gated.baseline.write_text(text.replace(torch.__version__, "1.0"))
    message = gated.fails()
    assert "1 not comparable" in message
    assert f"The environment changed: torch 1.0 -> {torch.__version__}" in message


def test_a_failure_of_a_cuda_kernel_names_the_cudnn_upgrade(project, monkeypatch):
    from bnaudit.paths.torch_bridge import run_callable

    monkeypatch.setattr("bnaudit.paths.user._why_no_device", lambda device: None)
    monkeypatch.setattr("bnaudit.paths.user.calling.run_callable", lambda f, case, **_: run_callable(f, case))
    monkeypatch.setattr("bnaudit.paths.user.device_versions", lambda device: {"cudnn": "9.1.0"})
    project.gate("bn_audit(bnaudit.kernel(off_by(0), device='cuda'), **SMALL)")
    project.update()
    monkeypatch.setattr("bnaudit.paths.user.device_versions", lambda device: {"cudnn": "9.24.0"})
    project.gate("bn_audit(bnaudit.kernel(off_by(1e-3), device='cuda'), **SMALL)")
    assert "The environment changed: cudnn 9.1.0 -> 9.24.0" in project.fails()


def test_a_baseline_without_cases_fails(gated):
    gated.baseline.write_text(re.sub(r'\{"case".*\n', "", gated.baseline.read_text()))
    assert "nothing was compared" in gated.fails()


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("lambda *a: exec('raise NotImplementedError(\"soon\")')", "it declined every case (soon)"),
        ("lambda *a: 1 / 0", "it keeps crashing (ZeroDivisionError"),
        ("bnaudit.kernel(batch_norm, dtypes='fp16')", "it does not take fp32 data"),
    ],
)
def test_an_update_that_measured_nothing_fails_and_keeps_the_baseline(gated, kernel, cause):
    before = gated.baselines()
    gated.gate(f"bn_audit({kernel}, **SMALL)")
    assert cause in gated.fails("--bnaudit-update")
    assert gated.baselines() == before


def test_an_update_fixes_a_conflict_but_spares_a_newer_file(gated):
    good = gated.baseline.read_text()
    gated.baseline.write_text(f"<<<<<<< HEAD\r\n{good}=======\r\n>>>>>>> theirs\r\n")
    assert "merge-conflict markers" in gated.fails()
    assert "not compared with the old baseline" in gated.update()
    assert gated.baseline.read_text() == good
    newer = good.replace('"version": 2', '"version": 3')
    gated.baseline.write_text(newer)
    assert "newer bnaudit" in gated.fails("--bnaudit-update")
    assert gated.baseline.read_text() == newer


def test_a_failed_write_keeps_the_baseline(gated, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = gated.baselines()
    gated.gate("bn_audit(off_by(1e-3), **SMALL)")
    monkeypatch.setattr("os.fsync", full)
    assert "No space left" in gated.fails("--bnaudit-update")
    assert gated.baselines() == before
    assert list(gated.baseline.parent.iterdir()) == [gated.baseline]


def test_an_unavailable_path_is_a_skip_that_hides_no_later_gate(project):
    missing = "bn_audit(bnaudit.kernel(batch_norm, device='cuda:99'), **SMALL)\n"
    project.gate(missing + SOUND)
    project.update()
    result = project.run("-rs", status=0)
    result.assert_outcomes(skipped=1)
    assert re.search(r"SKIPPED.*test_bn.py.*unavailable: torch cannot use the device 'cuda:99'", result.text)
    assert "required, but unavailable" in project.fails("--bnaudit-require")
    project.gate(missing + "bn_audit(off_by(1e-3), **SMALL)")
    assert "worse" in project.fails()


@pytest.mark.parametrize(("started", "pinned"), [(1, 2), (2, 1)])
def test_the_kernel_gets_the_baselines_threads_whatever_the_process_has(project, started, pinned):
    project.gate(
        f"bn_audit(off_by(1, lambda *_: torch.get_num_threads() != {pinned}), threads={pinned}, **SMALL)"
    )
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(pinned)
        assert "known loss" not in project.update()
        torch.set_num_threads(started)
        project.passes()
        assert torch.get_num_threads() == started
    finally:
        torch.set_num_threads(before)


def test_each_gate_has_its_own_file_beside_the_tests(project):
    project.tests(
        """
        @pytest.mark.parametrize("label", ["a/b", "a:b"])
        def test_one(bn_audit, label):
            bn_audit(batch_norm, **SMALL)

        def test_two(bn_audit, monkeypatch, tmp_path):
            monkeypatch.chdir(tmp_path)
            bn_audit(batch_norm, **SMALL)
            bn_audit("torch.cpu.contiguous", **SMALL)
            bn_audit("torch.cpu.c*", **SMALL)
            bn_audit(bnaudit.kernel(batch_norm, dtypes="bf16"), name="mine", **SMALL | dict(dtype=None))
        """,
        "sub/test_bn.py",
    )
    project.update()
    before = project.baselines()
    assert [
        re.sub(r"-\w{6}\.", "-HASH.", name).removeprefix("sub/bnaudit_baselines/") for name in before
    ] == [
        "mine.bf16.json",
        *["test_bn/test_one[a_b]-HASH.fp32.json"] * 2,
        "test_bn/test_two.2.fp32.json",
        "test_bn/test_two.fp32.json",
        "test_bn/test_two.torch.cpu.contiguous.fp32.json",
    ]
    file = project.path / "sub/test_bn.py"
    file.write_text(file.read_text().replace("bn_audit(batch_norm", "bn_audit(off_by(1e-3)"))
    project.update("--rootdir=sub", "-k", "test_one")
    assert [name for name, now in project.baselines().items() if now != before[name]] == list(before)[1:3]


def test_two_tests_may_read_one_name_but_not_write_it(project):
    call = 'bn_audit(batch_norm, name="bn", **SMALL)'
    project.tests(f"def test_a(bn_audit):\n    {call}\ndef test_b(bn_audit):\n    {call}")
    assert "test_a also writes" in project.fails("--bnaudit-update")
    project.passes()


def test_each_kind_of_machine_has_its_own_baseline(gated, monkeypatch):
    gated.gate("bn_audit(off_by(1e-3), **SMALL)")
    _, *arguments = command_after("write it with: ", gated.fails("--bnaudit-machine=a100"))
    gated.passes(*arguments)
    assert list(gated.baselines()) == [FILE, FILE.replace(".json", "@a100.json")]
    gated.fails()
    monkeypatch.setenv("BNAUDIT_MACHINE", "a100")
    gated.passes()


def test_bad_options_get_one_line(project):
    cases = {
        "batch_norm, 'fp8'": "unknown dtype 'fp8'",
        "'torch.cpu.contigous'": "did you mean torch.cpu.contiguous?",
        "'nowhere.py:f'": "no such file: nowhere.py",
        "42": "a kernel must be callable",
        "batch_norm, factor=0.5": "factor must be a finite number, 1 or more",
        "batch_norm, threads=0": "threads must be a whole number",
        "batch_norm, shape=(9999, 9999, 9999)": "past the limit",
        "batch_norm, name=''": "name must be text",
        "'torch.cpu.onednn*', 'fp64'": "nothing was compared",
    }
    project.tests("".join(f"def test_{i}(bn_audit):\n    bn_audit({call})\n" for i, call in enumerate(cases)))
    result = project.run("--bnaudit-update")
    result.assert_outcomes(failed=len(cases))
    assert [cause for cause in cases.values() if cause not in result.text] == []
    assert "Traceback" not in result.text and ".py:1" not in result.text
    assert "cannot go with" in project.run("--bnaudit-update", "--bnaudit-case=ab", status=4).text


def test_the_figures_reach_junit_and_the_page(gated):
    gated.gate("bn_audit(bnaudit.kernel(off_by(1e-3), name='<b>&'), **SMALL)")
    gated.fails("--junitxml=j.xml", "--bnaudit-report=out/gate.html")
    figures = {
        p.get("name"): p.get("value") for p in ElementTree.parse(gated.path / "j.xml").iter("property")
    }
    prefix = "bnaudit.kernel.<b>&.fp32."
    assert figures[prefix + "status"] == "worse"
    assert int(figures[prefix + "worse"]) == int(figures[prefix + "compared"]) > 3
    assert float(figures[prefix + "baseline_worst_ratio"]) <= 32 < float(figures[prefix + "worst_ratio"])
    page = (gated.path / "out/gate.html").read_text()
    assert "kernel.&lt;b&gt;&amp; fp32" in page and "<b>&" not in page
    assert page.count("--bnaudit-case=") == int(figures[prefix + "worse"])


def test_the_page_replaces_no_other_file_and_is_never_lost_in_silence(gated):
    assert "would replace test_bn.py" in gated.run("--bnaudit-report=test_bn.py", status=4).text
    assert "cannot write" in gated.fails("--bnaudit-report=test_bn.py/gate.html")


def test_the_summary_tells_when_no_gate_ran(project):
    project.gate("pass")
    assert "the test never called it" in project.passes()
    project.tests("def test_other():\n    pass")
    assert "No gate ran" in project.update()
    assert "No gate ran" in project.passes("--bnaudit-require")


def test_a_project_that_does_not_use_it_sees_nothing(pytester):
    pytester.makepyprojecttoml("[tool.bnaudit]\nnonsense = 1")
    pytester.makeconftest(
        """
        import sys
        def pytest_unconfigure():
            heavy = ("torch", "numpy", "numba", "matplotlib", "jinja2", "bnaudit")
            print("loaded:", *sorted(name for name in sys.modules if name.partition(".")[0] in heavy))
        """
    )
    pytester.makepyfile("def test_other():\n    pass")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        result = pytester.runpytest_subprocess("-q", *PLUGIN)
    assert result.ret == 0
    assert result.outlines[2:] == [
        "loaded: bnaudit bnaudit.pytest_plugin bnaudit.system bnaudit.system.version"
    ]


DECLINING = """
def kernel(x, *rest):
    if rest[4] or not x.is_contiguous():
        raise NotImplementedError("only for inference")
    return SOUND["two_pass"](x, *rest)
"""


def test_an_update_and_a_pass_say_how_little_was_measured(project):
    project.gate(f"{DECLINING}\nbn_audit(kernel, **SMALL)")
    (measured,) = re.findall(
        r"cases written to \S+, (\d+) of them measured; not tested: training", project.update()
    )
    assert f"{measured} cases compared; not tested: training" in project.passes("--junitxml=j.xml")
    assert "training (declined)" in (project.path / "j.xml").read_text()
    assert "every case is required" in project.fails("--bnaudit-require-all")
    (project.path / "pyproject.toml").write_text("[tool.bnaudit]\nrequire_all = true\n")
    assert "every case is required" in project.fails()


@pytest.mark.parametrize(
    ("named", "what"),
    [
        ({"output": ["y", "running_var"]}, "the output running_var"),
        ({"layout": ["contiguous", "channels_last"]}, "the layout channels_last"),
    ],
)
def test_no_baseline_is_written_without_what_was_named(project, named, what):
    project.gate(f"{DECLINING}\nbn_audit(kernel, **SMALL | {named})")
    assert f"{what} was named but not measured" in project.fails("--bnaudit-update")
    assert not project.baselines()


def test_a_named_output_must_be_in_a_gate_that_has_its_baseline(project):
    project.gate(f"{DECLINING}\nbn_audit(kernel, **SMALL)")
    project.update()
    project.gate(f"{DECLINING}\nbn_audit(kernel, **SMALL, output='y,running_var')")
    assert "the output running_var was named but not measured" in project.fails()


def test_a_known_crash_is_said_and_is_no_coverage(project):
    project.gate("bn_audit(lambda x, *rest: SOUND['two_pass'](x, *rest) if rest[4] else 1 / 0, **SMALL)")
    project.update()
    assert re.search(r"same .*\d+ cases \(it crashes\)", project.passes())
    assert "every case is required, and it crashes" in project.fails("--bnaudit-require-all")


STRIDED = """
def kernel(x, *rest):
    if x.is_contiguous():
        return SOUND["two_pass"](x, *rest)
    {otherwise}
bn_audit(kernel, **SMALL | dict(layout=None))
"""


@pytest.mark.parametrize("before", ["assert False", "raise NotImplementedError", "return x * torch.nan"])
def test_a_silent_wrong_answer_is_worse_than_a_loud_failure(project, before):
    project.gate(STRIDED.format(otherwise=before))
    project.update()
    project.gate(STRIDED.format(otherwise='return SOUND["two_pass"](x, *rest).flip(1)'))
    assert " worse" in project.fails()


def test_a_first_baseline_says_that_its_kernel_is_wrong(project):
    project.gate("bn_audit(off_by(-0.5), **SMALL)")
    assert "it is wrong on ordinary inputs" in project.update()
    assert "it is wrong on ordinary inputs" in project.passes()
    project.gate("bn_audit(off_by(1e-4), **SMALL)")
    assert "wrong on ordinary" not in project.update()


@pytest.mark.parametrize("source", ["def test_other(bn_audit):\n    assert False", "import no_such_module"])
def test_the_page_passes_only_if_pytest_does(gated, source):
    gated.passes("--bnaudit-report=gate.html")
    assert "Passed." in (gated.path / "gate.html").read_text()
    gated.tests(source, "test_other.py")
    assert gated.run("--bnaudit-report=gate.html").ret != 0
    page = (gated.path / "gate.html").read_text()
    assert "Passed." not in page and "test_other.py" in page
