"""`pytest --bnaudit`, which needs no test."""

import pytest
from gate.project import command_after

SMALL = 'dtypes = ["fp32"]\nshapes = [[3, 4, 5, 7]]\nranges = ["typical"]\n'


def configure(project, table):
    (project.path / "pyproject.toml").write_text(f"[tool.bnaudit]\n{table}")


def test_listed_paths_are_gated_with_no_test_written(project):
    configure(project, f'paths = ["torch.cpu.c*"]\nbaselines = "tests/bnaudit_baselines"\n{SMALL}')
    project.run(status=pytest.ExitCode.NO_TESTS_COLLECTED)
    _, *arguments = command_after("write it with: ", project.fails("--bnaudit"))
    project.run(*arguments).assert_outcomes(passed=1)
    project.run("--bnaudit").assert_outcomes(passed=1, failed=1)
    project.update("--bnaudit")
    assert list(project.baselines()) == [
        f"tests/bnaudit_baselines/torch.cpu.{layout}.fp32.json" for layout in ("channels_last", "contiguous")
    ]
    project.tests("def test_other():\n    pass", "tests/test_other.py")
    project.run("--bnaudit").assert_outcomes(passed=3)
    project.run("--bnaudit", "tests").assert_outcomes(passed=3)
    project.run("--bnaudit", "tests", "-k", "channels_last").assert_outcomes(passed=1, deselected=2)


def test_without_a_table_torchs_cpu_paths_are_gated(project):
    text = project.passes("--bnaudit", "--collect-only", "-q")
    assert all(f"::torch.cpu.{layout}\n" in text for layout in ("contiguous", "channels_last", "strided"))


def test_the_tables_thresholds_reach_the_fixture(project):
    project.gate("bn_audit(off_by(1e-3), **SMALL)")
    project.update()
    project.gate("bn_audit(off_by(3e-3), **SMALL)")
    project.fails()
    configure(project, "factor = 8")
    project.passes()
    project.gate("bn_audit(off_by(3e-3), factor=2, **SMALL)")
    project.fails()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('path = ["torch.cpu.*"]', "unknown key 'path': did you mean paths?"),
        ('paths = ["cudnn.persistant"]', "did you mean cudnn.persistent?"),
        ("paths = [1]", "paths must be a list of names"),
        ("paths = []", "it lists no path or kernel"),
        ('kernels = ["gone.py:f"]', "no such file"),
        ('kernels = ["f"]', "expected FILE.py:NAME"),
        ('kernels = ["a:f", "b:f"]', "two kernels are named f"),
        ('factor = "2"', "factor must be a finite number"),
        ("shapes = 3", "a shape is"),
        ('dtypes = ["int8"]', "unknown dtype 'int8'"),
    ],
)
def test_a_bad_table_stops_the_run_with_one_line(project, table, cause):
    configure(project, table)
    (line,) = filter(None, project.run("--bnaudit", status=pytest.ExitCode.USAGE_ERROR).errlines)
    assert "[tool.bnaudit]" in line and cause in line


@pytest.mark.slow
def test_a_listed_kernel_runs_in_a_worker_so_that_its_death_is_a_result(project, monkeypatch):
    configure(project, f'kernels = ["kernels.py:mine"]\n{SMALL}')
    source = "import os, torch\ndef mine(*a):\n    {}\n    return torch.nn.functional.batch_norm(*a)\n"
    (project.path / "kernels.py").write_text(source.format("pass"))
    monkeypatch.chdir(project.pytester.mkdir("elsewhere"))
    project.update("--bnaudit")
    assert list(project.baselines()) == ["bnaudit_baselines/kernel.mine.fp32.json"]
    (project.path / "kernels.py").write_text(source.format("a[5] or os.abort()"))
    assert "crashed (The worker was killed by SIGABRT)" in project.fails("--bnaudit")
