"""A kernel with a reference, through every front end of the one pipeline."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from references import kernels as k
from references.kernels import normal, rms
from torch.nn.utils.fusion import fuse_conv_bn_eval

import bnaudit
from bnaudit.cases.recipe import Recipe
from bnaudit.paths.user import given_kernel

pytestmark = pytest.mark.filterwarnings("ignore:.*passes (on|in)")
SMALL = {"preset": "quick", "shape": (6, 70)}
GATED = {"reference": k.gated, "example": k.gated_example}
QUANTISED = {"reference": k.int8_rows, "example": k.quantised_example}


def example_of(reference, *args):
    return given_kernel(reference, reference=reference, example=args).info(())


def test_the_axes_follow_by_what_the_reference_takes():
    def rope(x, weight, cos, positions):
        first, second = (rms(x.float()) * weight).chunk(2, -1)
        return torch.cat([first * cos, second * cos * positions[:, None]], -1)

    def grouped(x, scale, groups):
        return torch.nn.functional.group_norm(x, groups) * scale[:, None, None]

    def with_width(x, width):
        return rms(x)

    assert example_of(rope, normal(8, 8, 8), normal(8), normal(8, 4), torch.arange(8)).example.steps == (
        1,
        1,
        2,
    )
    on_images = example_of(grouped, normal(2, 12, 12, 12), normal(12), 3)
    assert (on_images.op, on_images.example.steps) == ("reference_on_images", (1, 3, 1, 1))
    assert example_of(with_width, normal(4, 9), 9).example.steps == (1, 0)
    assert example_of(k.norm_relu, *k.image_example()).example.steps == (1, 0, 1, 1)
    in_place = example_of(k.add_norm_into, *k.add_norm_example()).example
    assert (in_place.names, in_place.written) == ({"x": "x", "z": "residual", "weight": "weight"}, ("z",))


@pytest.mark.parametrize("shape", [(3, 4, 5, 7), (1, 1), (70000, 3), (9, 2, 65521), (300, 300, 300)])
def test_a_case_is_fitted_to_the_example_once_and_for_all(shape):
    example = example_of(k.gated, *k.gated_example()).example.but(shape=(2, 6, 96), steps=(1, 0, 32))
    fitted = example.fit(Recipe(shape=shape, op="reference", running="absent"))
    assert example.allows(fitted) and example.fit(fitted) == fitted and fitted.elements <= 1 << 19


def test_a_sound_kernel_passes_and_its_run_is_stored(tmp_path):
    run = bnaudit.sweep(k.gated_sound, **GATED, **SMALL, out=tmp_path)
    (result,) = run.results
    assert (run.outcome, result.dtype) == ("pass", "bf16")
    assert result.coverage.outputs == ("output", "x.grad", "gate.grad", "weight.grad")
    assert {m.recipe.sequence for m in run.measurements} > {"", "updated", "first_of_two"}
    assert bnaudit.load(tmp_path).measurements == run.measurements
    assert "gate.grad" in (tmp_path / "index.html").read_text()
    with pytest.raises(ValueError, match="made from its example"):
        run.tensors(run.worst("gate.grad"))


def test_an_overflow_in_the_last_elements_is_not_taken_for_an_unwritten_tail():
    def reference(x, weight):
        return (rms(x.float()) * weight).to(x.dtype)

    def kernel(x, weight):
        y = reference(x, weight)
        y[:, -8:] += 0 * (x * x).amax(-1, keepdim=True)
        return y

    example = (normal(6, 70, dtype=torch.float16, grad=False), normal(70, dtype=torch.float16, grad=False))
    run = bnaudit.sweep(kernel, reference=reference, example=example, **SMALL)
    assert [root.cause for root in run.root_causes] == ["range_overflow"]


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        (k.gated_eps, GATED, "eps_handling"),
        (k.gated_tail, GATED, "dropped_elements"),
        (k.gated_rounding, GATED, "output_rounding"),
        (k.gated_strides, GATED, "stride_handling"),
        (k.gated_dgate, GATED, "unknown"),
        (k.int8_truncating, QUANTISED, "output_rounding"),
        (
            k.add_norm_wrapping,
            {"reference": k.add_norm_reference, "example": k.add_norm_example},
            "range_overflow",
        ),
        (
            k.norm_gelu_one_pass,
            {"reference": k.norm_gelu, "example": k.norm_gelu_example, "shape": (2, 3, 70)},
            "one_pass_variance",
        ),
        (
            k.shifted_serially,
            {
                "reference": k.shifted,
                "example": k.shifted_example,
                "shape": (30000, 4),
                "layout": "contiguous",
            },
            "serial_summation",
        ),
    ],
)
def test_a_fault_gets_its_cause(kernel, options, cause):
    run = bnaudit.sweep(kernel, **SMALL | options)
    assert [root.cause for root in run.root_causes] == [cause]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty", "sound", "reference", "example"),
    [
        ("gated_dgate", "gated_sound", "gated", "gated_example"),
        ("gated_overlapping", "gated_sound", "gated", "gated_example"),
        ("add_norm_wrapping", "add_norm_into", "add_norm_reference", "add_norm_example"),
        ("stalled_norm_relu", "fused_norm_relu", "norm_relu", "image_example"),
    ],
)
def test_the_command_writes_a_script_that_fails_until_the_fix(
    bnaudit_command, tmp_path, faulty, sound, reference, example
):
    file = tmp_path / "mine.py"
    file.write_text(f"{Path(k.__file__).read_text()}\nkernel = {faulty}\n")
    sources = [
        f"--{role}=mine.py:{name}"
        for role, name in (("kernel", "kernel"), ("reference", reference), ("example", example))
    ]
    shape = "3,6,4,5" if example == "image_example" else "6,70"
    done = bnaudit_command("sweep", *sources, "--preset=quick", "--shape", shape, "--out=run", "--json")
    script = tmp_path / "run" / done.json["root_causes"][0]["repro"]
    assert (done.status, subprocess.run([sys.executable, script]).returncode) == (1, 1)
    assert bnaudit_command("replay", "run", "R1").status == 1
    file.write_text(f"{Path(k.__file__).read_text()}\nkernel = {sound}\n")
    assert subprocess.run([sys.executable, script]).returncode == 0


@pytest.mark.slow
def test_a_whole_sweep_varies_sizes_and_finds_the_conditions():
    (root,) = bnaudit.sweep(k.gated_tail, **GATED, preset="quick").root_causes
    assert root.when == "only when the number of values per row > 32 and is not a multiple of 32"
    bnaudit.assert_accurate(k.gated_sound, **GATED)


def test_assert_accurate_takes_a_declared_kernel_and_named_outputs():
    declared = bnaudit.kernel(k.gated_dgate, **GATED)
    bnaudit.assert_accurate(declared, shape=(4, 8), output=["output", "x.grad"])
    with pytest.raises(AssertionError, match=r"gate\.grad is off"):
        bnaudit.assert_accurate(declared, shape=(4, 8))


def test_a_reference_too_wide_on_ordinary_inputs_is_inconclusive():
    def cancelling(x):
        return (x.float() + 1e6 - 1e6).to(x.dtype)

    run = bnaudit.sweep(lambda x: x, reference=cancelling, example=(normal(4, 8, grad=False),), **SMALL)
    assert run.outcome == "inconclusive" and "too wide to tell a right output" in repr(run)


def test_a_modules_parameters_are_varied_only_if_the_kernel_gets_them():
    torch.manual_seed(0)
    conv, norm = torch.nn.Conv2d(4, 4, 1).eval(), torch.nn.BatchNorm2d(4).eval()
    folded = bnaudit.kernel(fuse_conv_bn_eval(conv, norm), forward_only=True)
    reference, example = torch.nn.Sequential(conv, norm), (torch.randn(2, 4, 3, 3),)
    bnaudit.assert_accurate(folded, reference=reference, example=example, shape=(2, 4, 3, 5))
    shared = given_kernel(k.fused_norm_relu, reference=k.norm_relu, example=k.image_example).info(())
    assert shared.example.names == {"x": "x", "weight": "norm.weight", "bias": "norm.bias"}


def test_a_case_that_the_reference_refuses_is_dropped():
    def dense_only(x):
        return rms(x.view(-1).float()).view(x.shape)

    run = bnaudit.sweep(dense_only, reference=dense_only, example=(normal(4, 8),), **SMALL)
    assert run.outcome == "pass" and any(m.is_declined for m in run.measurements)
    assert "declined" not in repr(run)


def test_the_gate_fails_on_a_regression(project):
    def write(name):
        project.pytester.makepyfile(
            test_gate="from references import kernels as k\n"
            "def test_gated(bn_audit):\n"
            f"    bn_audit(k.{name}, reference=k.gated, example=k.gated_example, shape=(4, 40))\n"
        )

    write("gated_sound")
    project.run("--bnaudit-update").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    write("gated_dgate")
    failed = project.run()
    failed.assert_outcomes(failed=1)
    failed.stdout.fnmatch_lines(["*gate.grad*"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": k.gated}, "give both"),
        ({"example": k.gated_example}, "give both"),
        (GATED | {"op": "layer_norm"}, "leave out the op"),
        (GATED | {"dtype": "fp64"}, "cannot judge fp64"),
        (GATED | {"shape": (2, 3, 4)}, r"whose x is \(any, any\)"),
        (GATED | {"path": "torch.cpu.contiguous"}, "and no path"),
        (GATED | {"example": torch.ones(3, 4)}, "must be a tuple"),
        (GATED | {"example": (torch.ones(3, 4),)}, "the reference itself raises TypeError"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        bnaudit.sweep(k.gated_sound, **options)
