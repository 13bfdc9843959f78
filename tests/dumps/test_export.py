"""`bnaudit export`, and `bnaudit check` on a program's answers."""

import gzip
import json
import shutil
import subprocess
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from bnaudit_reference import float64
from dumps.calls import answer_to, command

import bnaudit
from bnaudit.cases.recipe import RANGES, Recipe
from bnaudit.cli import summary
from bnaudit.dumps import exporting
from bnaudit.floats.arrays import decode, same_bits
from bnaudit.inputs import expand

HERE = Path(__file__).parent
SMALL = ("--shape", "3,4,2,5")


def read(folder):
    arrays = {file.stem: np.load(file) for file in folder.glob("*.npy")}
    return {name: a.view(ml_dtypes.bfloat16) if a.dtype == np.uint16 else a for name, a in arrays.items()}


def answer(export, **conventions):
    for folder in export.glob("0*"):
        for name, array in answer_to(read(folder), **conventions):
            np.save(folder / name, array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)


def listed(export):
    return json.loads((export / "export.json").read_text())["cases"]


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    export = tmp_path_factory.mktemp("export")
    assert command("export", "--out", export, *SMALL) == 0
    return export


@pytest.fixture
def cases(blank):
    return Path(shutil.copytree(blank, "cases"))


@pytest.fixture
def answered(cases):
    answer(cases)
    return cases


@pytest.fixture
def first(cases):
    return cases / "00001"


@pytest.fixture
def judged(checked, monkeypatch):
    """The exit status, the one result and the findings. It spares the time of drawing a report."""
    monkeypatch.setattr(summary, "write_report", lambda *_: None)

    def judge(*arguments):
        status, run = checked(*arguments)
        return namedtuple("Judged", "status verdict findings")(
            status, run["results"][0]["verdict"], [(f["cause"], f["output"]) for f in run["findings"]]
        )

    return judge


def test_the_files_hold_their_recipes_bits(blank):
    for case in listed(blank):
        files, expanded = read(blank / case["folder"]), expand(Recipe.from_json(case["recipe"]))
        assert all(same_bits(files.pop(name), tensor) for name, tensor in expanded.tensors().items())
        settings = {name: getattr(expanded, name) for name in ("training", "relu", "eps", "momentum")}
        assert {name: a.item() for name, a in files.items()} == {
            **settings,
            "channel_axis": 1,
            "dtype": b"fp32",
        }


@pytest.mark.parametrize(
    "options",
    [
        ("--dtype", "fp16", "--layout", "channels_last"),
        ("--dtype", "bf16", "--params", "cast", "--fused-add-relu"),
    ],
)
def test_a_right_program_is_sound_as_a_whole_and_case_by_case(options, judged, checked):
    assert command("export", "--out", "cases", *SMALL, *options) == 0
    answer(Path("cases"))
    assert judged("cases") == (0, "sound", [])
    assert [checked(folder)[0] for folder in sorted(Path("cases").glob("0*"))[::5]].count(1) == 0


def test_a_fault_gives_a_run_and_a_report_that_point_at_its_case(answered, first, capsys):
    np.save(first / "dx.npy", np.load(first / "dx.npy") * np.float32(1.0001))
    assert command("check", answered, "--out", "run", "--name", "sim") == 1
    assert capsys.readouterr().out.startswith("FAIL  program.sim (batch norm, fp32): 1 defect; 1 of")
    (finding,) = bnaudit.load("run").findings
    assert (finding.path, finding.output, finding.verdict) == ("program.sim", "dx", "lossy")
    assert "case 00001" in finding.evidence
    assert "case 00001" in Path("run/index.html").read_text()


def test_a_limit_or_a_choice_of_outputs_or_ranges_lets_a_loss_pass(answered, first, judged):
    np.save(first / "dx.npy", np.load(first / "dx.npy") * np.float32(1.0001))
    own = Recipe.from_json(listed(answered)[0]["recipe"]).range
    others = ",".join(name for name in RANGES[:3] if name != own)
    for option in (("--limit", 1e4), ("--output", "y"), ("--range", others)):
        assert judged(answered, *option)[:2] == (0, "lossy")


def test_a_declared_convention_is_no_fault(cases, judged):
    answer(cases, biased_running_var=True)
    assert judged(cases) == (1, "wrong", [("undiagnosed", "running_var")])
    assert judged(cases, "--biased-running-var") == (0, "sound", [])


def test_answers_may_be_widened_files_in_another_folder(cases, judged):
    Path("answers").mkdir()
    for folder in cases.glob("0*"):
        np.savez(f"answers/{folder.name}.npz", Output=dict(answer_to(read(folder)))["y"].astype(float))
    assert judged("answers", "--inputs", cases) == (0, "sound", [])


@pytest.mark.parametrize(
    ("removed", "expected"),
    [
        ("dx", (1, "wrong", [("undiagnosed", "dx")])),
        ("y", (1, "wrong", [("undiagnosed", "y")])),
        ("y dx dweight dbias new_running_mean new_running_var", (1, "crashed", [("crash", "")])),
    ],
)
def test_a_program_that_stops_early_does_not_pass(answered, first, removed, expected, judged):
    for name in removed.split():
        (first / f"{name}.npy").unlink()
    assert judged(answered) == expected


def test_a_case_may_be_declined(answered, first, blank, judged):
    shutil.rmtree(first)
    shutil.copytree(blank / first.name, first)
    (first / "unsupported.txt").write_text("too small\r\n", encoding="utf-8-sig")
    assert judged(answered, "--out", "run") == (0, "sound", [])
    stored = json.loads(gzip.decompress(Path("run/measurements.jsonl.gz").read_bytes()).splitlines()[0])
    assert (stored["verdict"], stored["message"]) == ("unsupported", "too small")


@pytest.mark.parametrize("change", [lambda y: y[1:], lambda y: y.astype(np.float16)])
def test_an_answer_of_the_wrong_shape_or_dtype_is_wrong(answered, first, change, judged):
    np.save(first / "y.npy", change(np.load(first / "y.npy")))
    assert judged(answered)[:2] == (1, "wrong")


def test_no_answers_are_no_pass(cases, refusal):
    assert "holds no answers yet" in refusal("check", cases, status=3)
    assert not Path("bnaudit-runs").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda case: (case / "y.npy").write_bytes((case / "y.npy").read_bytes()[:200]),
            "00001 is truncated",
        ),
        (lambda case: shutil.copy(case / "dy.npy", case / "x.npy"), "is not the input that was exported"),
        (
            lambda case: (case / "new_running_var.npy").rename(case / "running_var.npy"),
            "goes in new_running_var",
        ),
        (lambda case: np.savez(f"{case}.npz", y=np.load(case / "y.npy")), "and so does another answer"),
    ],
)
def test_a_spoilt_case_is_refused(answered, first, spoil, message, refusal):
    spoil(first)
    assert message in refusal("check", answered)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "comes from a newer bnaudit"),
        ('"cases"', '"case"', "missing required field `cases`"),
        (
            '"series"',
            '"note": 1, "series"',
            "unknown field `note`",
        ),
        ('"00001"', '"../00001"', "numbered folders"),
        ('"digest": "', '"digest": "0', "does not match its digest"),
        ("{", "", "is damaged"),
    ],
)
def test_a_damaged_manifest_is_refused(cases, old, new, message, refusal):
    manifest = cases / "export.json"
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    assert message in refusal("check", cases)


def test_a_manifest_of_version_1_is_still_read(judged):
    Path("cases").mkdir()
    shutil.copy(HERE / "export_v1.json", "cases/export.json")
    for case in listed(Path("cases")):
        x = expand(Recipe.from_json(case["recipe"])).tensors()
        settings = {"training": case["recipe"].get("training", True)}
        exact = float64.batch_norm(**{name: decode(array) for name, array in x.items()}, **settings)
        np.savez(f"cases/{case['folder']}.npz", y=exact["y"].astype(np.float32))
    assert judged("cases") == (0, "sound", [])


def test_an_earlier_run_is_kept(answered, judged, refusal):
    judged(answered, "--out", "run")
    assert "already holds a run" in refusal("check", answered, "--out", "run")
    assert judged(answered, "--out", "run", "--overwrite").status == 0


def test_options_for_one_call_do_not_apply(cases, refusal):
    assert "--eps does not apply to an export" in refusal("check", cases, "--eps", 1e-3)


class TestExportFolder:
    def test_an_export_is_replaced_only_on_request_and_then_with_its_answers(self, answered, first, refusal):
        np.savez(answered / "00002.npz")
        (answered / "notes.txt").touch()
        assert "already holds an export" in refusal("export", "--out", answered, *SMALL)
        assert (first / "y.npy").exists()
        assert command("export", "--out", answered, *SMALL, "--seed", 1, "--overwrite") == 0
        assert sorted(file.name for file in answered.glob("*.*")) == ["export.json", "notes.txt"]
        assert not list(answered.glob("*/y.npy"))

    def test_other_files_are_never_replaced(self, refusal):
        Path("mine/00001").mkdir(parents=True)
        assert "not part of an export" in refusal("export", "--out", "mine", *SMALL, "--overwrite")
        assert Path("mine/00001").exists()

    def test_a_failed_export_leaves_nothing_in_the_way(self, monkeypatch, refusal):
        def full_disk(*_):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(exporting, "write_atomically", full_disk)
        assert "No space left" in refusal("export", "--out", "cases", *SMALL)
        assert not list(Path("cases").iterdir())

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            (("--layout", "strided"), "an export has one layout"),
            (("--dtype", "int8"), "unknown dtype"),
            (("--shape", "4096,4096,512,512"), "GiB"),
            (("--out", f"{__file__}/cases", *SMALL), "cannot write to"),
        ],
    )
    def test_bad_options_write_nothing(self, options, message, refusal):
        assert message in refusal("export", "--out", "cases", *options)
        assert not Path("cases").exists()


@pytest.mark.slow
def test_the_c_example_is_sound_and_loses_bits_once_it_sums_in_float(checked, judged):
    assert command("export", "--out", "cases", "--range", ",".join(RANGES)) == 0
    assert {Recipe.from_json(case["recipe"]).range for case in listed(Path("cases"))} == set(RANGES)

    def run_example(*flags):
        source = HERE.parents[1] / "examples/c/batch_norm.c"
        subprocess.run(
            ["cc", "-O2", "-Wall", "-Werror", *flags, "-o", "batch_norm", source, "-lm"], check=True
        )
        subprocess.run(["./batch_norm", *Path("cases").glob("0*")], check=True)
        status, run = checked("cases")
        return status, {name: tally["verdict"] for name, tally in run["results"][0]["by_range"].items()}

    assert run_example() == (0, dict.fromkeys(RANGES, "sound"))
    status, verdicts = run_example("-DSUM=float")
    assert (status, verdicts["narrow"]) == (1, "sound")
    assert verdicts["typical"] in ("lossy", "wrong")


def test_a_named_output_must_be_among_the_answers(answered, capsys):
    for file in answered.glob("*/dx.npy"):
        file.unlink()
    assert command("check", answered) == 0
    assert "; dx" in capsys.readouterr().out.partition("Not tested:")[2]
    assert command("check", answered, "--output", "y,dx") == 1
    assert "the output dx was named but not measured" in capsys.readouterr().out


def test_an_answer_that_cannot_be_read_is_a_question(answered, first, refusal):
    (first / "dx.npy").rename(first / "dx.bin")
    assert "dx.bin" in refusal("check", answered)
