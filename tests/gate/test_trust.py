"""No false failure and no silent pass, with the cases that users get by default."""

import re
from dataclasses import replace

import pytest

from bnaudit.gate.baseline.file import read_baseline, write_baseline

pytestmark = pytest.mark.slow


def test_sound_kernels_replace_each_other_and_every_seeded_fault_fails(project):
    from bnaudit.selftest.catalogue import FAULTY, SOUND

    project.tests(
        """
        @pytest.mark.parametrize("dtype", ["fp32", "fp16"])
        def test_first(bn_audit, dtype):
            bn_audit(SOUND["two_pass"], dtype, name="bn")

        @pytest.mark.parametrize(("turn", "name"), list(enumerate(SOUND))[1:])
        def test_sound(bn_audit, turn, name):
            bn_audit(SOUND[name], ["fp32", "fp16"][turn % 2], name="bn")

        @pytest.mark.parametrize("name", FAULTY)
        def test_faulty(bn_audit, name):
            dtype = "fp32" if "fp32" in FAULTY[name].dtypes else "fp16"
            bn_audit(FAULTY[name], dtype, name="part")
            bn_audit(FAULTY[name], dtype, name="bn")
        """
    )
    project.update("-k", "test_first")
    # What fails on a part of a baseline fails on all of it, and that saves most faults the large cases.
    for name in project.baselines():
        file = project.path / name
        whole = read_baseline(file, name)
        small = tuple(entry for entry in whole.entries if entry.recipe.elements < 10_000)
        write_baseline(file.with_name(file.name.replace("bn", "part")), replace(whole, entries=small[::3]))
    project.run("-k", "test_sound").assert_outcomes(passed=len(SOUND) - 1, deselected=len(FAULTY) + 2)
    text = project.fails("-k", "test_faulty")
    assert set(re.findall(r"worse +kernel\.(\w+) fp\d+: \d+ cases compared", text)) == set(FAULTY)


def test_reruns_of_a_lossy_kernel_pass_on_any_number_of_threads(project):
    import torch

    project.gate('bn_audit("torch.cpu.channels_last", "fp32")')
    before = torch.get_num_threads()
    try:
        project.update()
        for threads in (2, 1, 2):
            torch.set_num_threads(threads)
            assert "same " in project.passes()
    finally:
        torch.set_num_threads(before)


def test_xdist_writes_the_same_baselines_and_loses_no_failure(project):
    source = """
        @pytest.mark.parametrize("index", range(4))
        def test_bn(bn_audit, index):
            bn_audit(off_by({} * (index == 2)), **SMALL)
        """
    project.tests(source.format(0))
    (project.path / "pyproject.toml").write_text(
        '[tool.bnaudit]\npaths = ["torch.cpu.contiguous"]\ndtypes = ["fp32"]\nranges = ["narrow"]'
    )
    workers = ("-p", "xdist.plugin", "-n", "2", "--bnaudit")
    project.run(*workers, "--bnaudit-update", status=0, isolated=True)
    written = project.baselines()
    project.update("--bnaudit")
    assert project.baselines() == written and len(written) == 5
    project.tests(source.format(1e-3))
    result = project.run(*workers, "--junitxml=j.xml", "--bnaudit-report=r.html", status=1, isolated=True)
    result.assert_outcomes(passed=4, failed=1)
    assert len(re.findall(r"^  (same|worse) ", result.text, re.MULTILINE)) == 5
    assert (project.path / "j.xml").read_text().count('.fp32.status"') == 5
    assert "Failed. " in (project.path / "r.html").read_text()
