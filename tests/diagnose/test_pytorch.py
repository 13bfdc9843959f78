import pytest
from diagnose.known_faults import KNOWN, accumulator_overflow

import bnaudit


@pytest.mark.parametrize("is_there", KNOWN)
def test_a_quick_sweep_explains_what_a_direct_calculation_shows(is_there, tmp_path, run_script):
    if not is_there():
        pytest.skip("this torch does not have the fault")
    layout, dtype, params, cause = KNOWN[is_there]
    run = bnaudit.sweep(path=f"torch.cpu.{layout}", dtype=dtype, params=params, preset="quick", out=tmp_path)
    (finding,) = (finding for finding in run.findings if finding.cause == cause)
    assert run.results[0].verdict == finding.verdict == "wrong"
    assert run_script(tmp_path / finding.repro) == 1
    assert finding.smallest.recipe.elements <= finding.worst.recipe.elements


def test_overflow_is_mapped_and_does_not_count(one_thread):
    options = {"preset": "quick", "range": "narrow,extreme", "dtype": "fp32"}
    run = bnaudit.sweep(path="torch.cpu.contiguous", **options)
    (result,) = run.results
    large = [m for m in run.measurements if 64 <= m.recipe.scale <= 96]
    assert large and any(m.outputs["y"].verdict == "wrong" for m in large) == accumulator_overflow()
    assert result.by_range["extreme"].cases >= len(large) and not run.findings
    assert result.verdict == "sound"
