import pytest
from diagnose import faults
from diagnose.known_faults import (
    KNOWN,
    accumulator_overflow,
    layout_hidden_by_a_size_one_axis,
    strided_running_statistics,
)

import bnaudit


@pytest.mark.slow
@pytest.mark.parametrize("is_there", KNOWN)
def test_a_quick_sweep_explains_what_a_direct_calculation_shows(is_there, tmp_path, run_script):
    if not is_there():
        pytest.skip("this torch does not have the fault")
    layout, dtype, params, cause = KNOWN[is_there]
    options = {"dtype": dtype, "params": params, "preset": "quick", "workload": "none"}
    run = bnaudit.sweep(path=f"torch.cpu.{layout}", **options, out=tmp_path)
    assert run.results[0].verdict == "wrong"
    assert "wrong" in {finding.verdict for finding in run.findings if finding.cause == cause}
    for finding in run.findings:
        assert run_script(tmp_path / finding.repro) == 1
        assert finding.smallest.recipe.elements <= finding.worst.recipe.elements
        assert finding.cause != "serial_summation" or finding.smallest.recipe.n > 32
    for root in run.root_causes:
        assert run_script(tmp_path / root.repro, "--workaround") == 0
        assert "native_batch_norm" not in (tmp_path / root.repro).read_text()
    if strided_running_statistics() and (layout, dtype) == ("strided", "fp32"):
        whens = [root.when for root in run.root_causes if root.cause == cause]
        assert sum("running statistics are not contiguous" in when for when in whens) == 1
        assert sum("axis of size 1" in when and "running" not in when for when in whens) == 1


@pytest.mark.slow
def test_a_workaround_is_not_withheld_for_leaving_another_defect():
    """With cast parameters the mean is rounded, whatever the strides."""
    if not layout_hidden_by_a_size_one_axis():
        pytest.skip("this torch does not have the fault")
    run = bnaudit.sweep(
        path="torch.cpu.strided", dtype="fp16", preset="quick", workload="none", range="typical"
    )
    (root,) = (root for root in run.root_causes if root.cause == "stride_handling")
    assert ".contiguous() on x" in root.workaround


def test_the_scripts_of_the_three_operators_run(tmp_path, run_script):
    options = {
        "dtype": "bf16",
        "params": "cast",
        "shape": (3, 4, 5, 7),
        "range": "typical",
        "preset": "quick",
    }
    run = bnaudit.sweep(path="torch.cpu.add_relu", **options, out=tmp_path)
    assert {run_script(tmp_path / finding.repro) for finding in run.findings} == {1}
    assert {run_script(tmp_path / root.repro, "--workaround") for root in run.root_causes} == {0}


@pytest.mark.slow
@pytest.mark.parametrize("paths", [(), ("torch.cpu.strided",)])
def test_what_a_kernel_has_from_pytorch_is_said_to_be_pytorchs(paths):
    if not strided_running_statistics():
        pytest.skip("this torch does not have the fault")
    options = {
        "dtype": "fp32",
        "preset": "quick",
        "layout": "strided",
        "workload": "none",
        "range": "typical",
    }
    run = bnaudit.sweep(faults.torch_in_eval, path=paths or None, **options)
    own = [root for root in run.root_causes if "kernel.torch_in_eval" in root.paths]
    assert [r.cause for r in own if not r.same_as_torch and not r.paths[1:]] == ["variance_convention"]
    (shared,) = (root for root in run.root_causes if "running statistics are not contiguous" in root.when)
    # It fails in the same way, and what it calls is not known.
    assert (set(shared.paths), shared.inherited_by) == ({"kernel.torch_in_eval", *paths}, ())
    (finding,) = (f for f in run.findings if f.id in shared.findings and f.path == "kernel.torch_in_eval")
    assert "PyTorch's own kernel fails this case too" in finding.evidence
    # A script that rests on memory outside its tensors sets that memory.
    misreads = [f for f in run.findings if "when they are not contiguous" in f.title]
    assert misreads
    for misread in misreads:
        assert ("guarded(" in misread.script) == (misread.smallest.recipe.strides.parameters == "expanded")


def test_overflow_is_mapped_and_does_not_count(one_thread):
    options = {"preset": "quick", "range": "narrow,extreme", "dtype": "fp32"}
    run = bnaudit.sweep(path="torch.cpu.contiguous", **options)
    (result,) = run.results
    large = [m for m in run.measurements if 64 <= m.recipe.scale <= 96]
    assert large and any(m.outputs["y"].verdict == "wrong" for m in large) == accumulator_overflow()
    assert result.by_range["extreme"].cases >= len(large) and not run.findings
    assert result.verdict == "sound"
