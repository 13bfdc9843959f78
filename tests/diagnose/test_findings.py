import pytest

import bnaudit
from bnaudit.selftest import catalogue

SMALL = {"dtype": "fp16", "params": "fp32", "preset": "quick", "shape": (3, 4, 5, 7), "layout": "contiguous"}


@pytest.mark.parametrize(
    "name",
    [
        *("clamped_one_pass", "squares_in_storage_format", "mean_in_storage_format", "truncated_output"),
        *("flushed_subnormal_inputs", "eps_outside_root", "normalises_unbiased", "momentum_weights_old"),
        *("dropped_tail", "backward_lacks_variance_term", "updates_in_eval", "overwrites_gradient"),
    ],
)
def test_one_fault_gives_one_finding_whose_script_fails_until_it_is_fixed(name, tmp_path, run_script):
    run = bnaudit.sweep(f"{catalogue.__name__}:{name}", **SMALL, out=tmp_path)
    (finding,) = run.findings
    assert finding.cause == catalogue.FAULTY[name].cause
    assert finding.evidence and finding.remedy and finding.smallest.exceeds()
    script = tmp_path / finding.repro
    assert len(script.read_text().splitlines()) <= 25
    assert run_script(script) == 1
    assert run_script(script, "--workaround") == int(run.root_causes[0].workaround is None)
    script.write_text(script.read_text().replace(repr(name), "'two_pass'"))
    assert run_script(script) == 0


@pytest.mark.usefixtures("in_this_process")
def test_a_name_stays_text_in_the_script(tmp_path, run_script):
    (file := tmp_path / 'it\'s "odd".py').write_text(
        "import bnaudit\nfrom bnaudit.selftest.catalogue import eps_outside_root\n"
        'f = bnaudit.kernel(eps_outside_root, name=\'a\\nraise SystemExit(7) # """\')\n'
    )
    (finding,) = bnaudit.sweep(f"{file}:f", **SMALL, out=tmp_path / "run").findings
    assert run_script(tmp_path / "run" / finding.repro) == 1
