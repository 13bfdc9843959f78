"""Modules, NumPy, pairs of functions and declared limits."""

import subprocess
import sys
import warnings
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from support import as_written
from support.as_written import Exact, Exact3d, Frozen, Textbook, exact, nhwc_gradients, nhwc_numpy
from torch import nn

import bnaudit
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.executor.measuring import measure_case
from bnaudit.paths.user import path_of

EVERYTHING = {"y", "running_mean", "running_var", "dx", "dweight", "dbias"}
PLAIN = Recipe(shape=(3, 4, 5, 7), running="matching", offset=2, eps=1e-3, momentum=0.3)
LAST = PLAIN.but(strides=Strides.uniform("channels_last"))
SMALL = {"dtype": "fp32", "preset": "quick", "shape": (3, 4, 5, 7), "workload": "none"}


def measured(kernel, recipe=PLAIN):
    return measure_case(recipe, [path_of(kernel)])[0]


@pytest.mark.parametrize(
    "kernel",
    [
        nn.BatchNorm2d,
        partial(nn.BatchNorm2d, eps=7.0),
        lambda n, **options: nn.Sequential(nn.Identity(), nn.BatchNorm2d(n, **options)),
        lambda *arguments, **options: torch.nn.BatchNorm2d(*arguments, **options),
        lambda n, eps, momentum: nn.BatchNorm2d(n, eps, momentum),
        Textbook,
    ],
)
def test_a_class_or_factory_is_built_loaded_and_read_back(kernel):
    training, evaluating = measured(kernel), measured(kernel, PLAIN.but(training=False))
    assert (training.verdict, evaluating.verdict) == ("sound", "sound")
    assert training.outputs.keys() == EVERYTHING


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": "absent"},
        {"running": "absent"},
        {"dtype": "bf16", "params": "cast"},
        {"dtype": "fp16"},
        {"autograd": "inference_mode"},
        {"frozen": ("x",)},
        {"strides": Strides(parameters="expanded", running="stepped")},
    ],
)
def test_a_module_gives_the_very_errors_of_the_function_that_it_calls(changes):
    assert measured(Exact, PLAIN.but(**changes)).outputs == measured(exact, PLAIN.but(**changes)).outputs


def test_a_module_that_changes_its_statistics_in_eval_is_caught():
    class Restless(nn.BatchNorm2d):
        def forward(self, x):
            self.running_mean = self.running_mean + 1
            return x

    assert measured(Restless, PLAIN.but(training=False)).outputs["running_mean"].fault == "changed_in_eval"


@pytest.mark.parametrize("kernel", [nn.BatchNorm2d, Frozen])
@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 5), (3, 4, 4, 5, 7)])
def test_a_rank_that_a_module_refuses_is_declined(kernel, shape):
    m = measured(kernel, PLAIN.but(shape=shape, training=False, eps=1e-5))
    assert m.is_declined and f"refuses tensors of rank {len(shape)}" in m.message


def test_a_module_that_fails_at_every_rank_or_on_some_sizes_crashes():
    class Picky(nn.BatchNorm2d):
        def forward(self, x):
            assert x.shape[1] >= self.least
            return super().forward(x)

    for Picky.least in (5, 100):
        assert measured(Picky).verdict == "crashed"


def test_a_frozen_layer_needs_no_declaration():
    run = bnaudit.sweep(Frozen, **SMALL)
    (result,) = run.results
    assert (result.verdict, result.coverage.modes, result.coverage.outputs) == (
        "sound",
        ("eval",),
        ("y", "dx"),
    )
    assert (
        "only eval calls" in result.coverage.text
        and "dweight and dbias (not returned)" in result.coverage.text
    )
    assert "takes no eps" in measured(Frozen, PLAIN.but(training=False)).message


def test_a_decorated_class_stays_a_class_and_one_declared_afterwards_is_left_alone():
    assert isinstance(Textbook(3), Textbook) and path_of(Textbook).ranks == (4,)
    assert path_of(bnaudit.kernel(Exact, modes="eval")).modes == ("eval",)
    assert path_of(Exact).modes == ("train", "eval")


def test_a_kernel_that_takes_any_arguments_is_never_called_to_see_what_it_is():
    calls = []
    path_of(lambda *arguments: calls.append(arguments))
    assert not calls


@pytest.mark.parametrize("kernel", [Exact3d, bnaudit.kernel(exact, ranks=2)])
def test_a_kernel_without_rank_4_gets_the_grid_in_its_own_rank(kernel):
    with pytest.warns(UserWarning, match=r"passes on \d\d+ cases.*rank") as caught:
        bnaudit.assert_accurate(kernel, "fp32", range="narrow")
    assert "declined all eval" not in str(caught[0].message)


@pytest.mark.parametrize(("dtype", "given"), [("fp32", "f4"), ("fp16", "f2"), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("training", [True, False])
def test_a_numpy_pair_gets_dense_arrays_with_the_channels_last(dtype, given, training):
    seen = []

    def forward(x, *others):
        seen.append((type(x), x.dtype, x.shape, x.flags.c_contiguous))
        return nhwc_numpy(x, *others)

    kernel = bnaudit.kernel(forward, arrays="numpy", backward=nhwc_gradients, channel_axis=-1)
    m = measured(kernel, LAST.but(dtype=dtype, params="cast", training=training))
    assert set(seen) == {(np.ndarray, np.dtype(given), (3, 5, 7, 4), True)}
    assert m.verdict == "sound" and m.outputs.keys() >= EVERYTHING - {"running_mean", "running_var"}
    assert path_of(kernel).layouts == ("channels_last",)


def test_numpy_without_a_backward_function_is_forward_only_and_may_return_any_view():
    def forward(x, *others):
        y = as_written.nchw_numpy(x, *others)[::-1].copy()[::-1]
        y.flags.writeable = False
        return y

    m = measured(bnaudit.kernel(forward, arrays="numpy"))
    assert m.verdict == "sound" and m.outputs.keys() == {"y", "running_mean", "running_var"}


def test_a_numpy_kernel_that_overwrites_its_input_is_caught():
    def forward(x, *others):
        x[:] = as_written.nchw_numpy(x, *others)
        return x

    assert measured(bnaudit.kernel(forward, arrays="numpy")).fault == "changed_input"


def test_a_backward_function_may_ask_for_what_the_forward_one_saved():
    def forward(x, running_mean, running_var, weight, bias, training, momentum, eps):
        return torch.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)

    def backward(dy, x, mean, rstd, weight):
        return torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, None, None, mean, rstd, True, 0, [True] * 3
        )

    m = measured(bnaudit.kernel(forward, backward=backward))
    assert m.verdict == "sound" and m.outputs.keys() == EVERYTHING | {"save_mean", "save_invstd"}


def test_a_fused_pair_gets_z_and_returns_dz():
    def forward(*arguments, z):
        return np.maximum(nhwc_numpy(*arguments) + z, 0)

    def backward(dy, x, weight, running_mean, running_var, training, eps, y):
        return *nhwc_gradients(dy * (y > 0), x, weight, running_mean, running_var, training, eps), dy * (
            y > 0
        )

    m = measured(
        bnaudit.kernel(forward, arrays="numpy", backward=backward, channel_axis=-1, fused_add_relu=True), LAST
    )
    assert m.verdict == "sound" and "dz" in m.outputs


def test_declared_limits_are_never_called_and_show_in_the_coverage():
    def forward(x, running_mean, running_var, weight, bias, training, *others):
        assert training and x.ndim == 2 and weight is not None and running_mean is not None
        return exact(x, running_mean, running_var, weight, bias, training, *others) * 1.001

    kernel = bnaudit.kernel(forward, modes="train", ranks=2, requires=["parameters", "running_statistics"])
    run = bnaudit.sweep(kernel, **SMALL | {"shape": [(105, 4), (3, 4, 5, 7)], "workload": None})
    (result,) = run.results
    assert result.verdict == "lossy" and not any(m.verdict == "crashed" for m in run.measurements)
    for words in ("only training calls", "only rank 2", "needs parameters and running statistics"):
        assert words in result.coverage.text
    assert "it takes only rank 2" in run.workloads[0].reason


def test_declared_limits_pass_require_all():
    with warnings.catch_warnings(action="ignore"):
        bnaudit.assert_accurate(bnaudit.kernel(Exact, ranks=4), "fp32", shape=(3, 4, 5, 7), require_all=True)
    with pytest.raises(AssertionError, match=r"the shape \(6, 4\) was named but not measured"):
        bnaudit.assert_accurate(bnaudit.kernel(Exact, ranks=4), "fp32", shape=[(3, 4, 5, 7), (6, 4)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arrays": "jax"}, "choose from torch, numpy"),
        ({"arrays": "numpy", "device": "cuda"}, "on the CPU"),
        ({"backward": True}, "takes a function"),
        ({"backward": print, "forward_only": True}, "not forward_only"),
        ({"channel_axis": 3}, "1 or -1"),
        ({"modes": "inference"}, "choose from train, eval"),
        ({"ranks": (4, 6)}, "choose from 2, 3, 4, 5"),
        ({"requires": "gamma"}, "choose from parameters, weight, bias, running_statistics"),
    ],
)
def test_a_bad_declaration_is_refused_where_it_is_made(options, message):
    with pytest.raises(ValueError, match=message):
        bnaudit.kernel(**options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "output"), [("faulty_pair", "dbias"), ("off_frozen", "y")])
def test_a_script_holds_its_adapters_and_shows_the_fault(name, output, tmp_path):
    run = bnaudit.sweep(f"{as_written.__file__}:{name}", **SMALL, out=tmp_path / "run")
    script = tmp_path / "run" / run.root_causes[0].repro
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "") and done.stdout.startswith(f"{output}[")
    assert "bnaudit" not in script.read_text().replace(str(as_written.__file__), "")


def test_a_slip_at_one_rank_is_a_crash_and_no_refusal():
    class Slip(nn.BatchNorm1d):
        def forward(self, x):
            return self.typo if x.ndim == 4 else super().forward(x)

    assert measured(Slip).verdict == "crashed"


def test_only_a_layer_that_cannot_train_counts_as_frozen():
    class Unscaled(Exact):
        def __init__(self, n, eps=1e-5, momentum=0.1):
            super().__init__(n, eps, momentum)
            del self.weight
            self.weight = torch.ones(n)

    class Stubborn(Exact):
        def train(self, mode=True):
            return super().train(False)

    assert measured(Unscaled).outputs.keys() == EVERYTHING - {"dweight"}
    assert (path_of(Unscaled).modes, path_of(Stubborn).modes) == (("train", "eval"), ("eval",))


def test_what_a_layer_derives_on_loading_is_derived():
    class Cached(Frozen):
        def _load_from_state_dict(self, *arguments):
            self.scale = (self.weight.double() * (self.running_var.double() + 1e-5).rsqrt()).view(-1, 1, 1)

        def forward(self, x):
            return (
                (x.double() - self.running_mean.view(-1, 1, 1)) * self.scale + self.bias.view(-1, 1, 1)
            ).float()

    assert measured(Cached, PLAIN.but(training=False, eps=1e-5)).verdict == "sound"
