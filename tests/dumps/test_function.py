"""`bnaudit.check`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from dumps.calls import ALL_OUTPUTS, SHAPE, channels_last, each, numpy_call, torch_call

import bnaudit
from bnaudit import check
from bnaudit.cases.recipe import Recipe

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def failing(judgement):
    return [name for name, error in judgement.outputs.items() if error.verdict != "sound"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9, 2), (4, 3, 7), SHAPE, (2, 3, 2, 4, 5)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_a_right_call_is_sound(dtype, shape, training, fused):
    options = {"training": training, "eps": 1e-3, "momentum": 0.25}
    judgement = check(**torch_call(shape, dtype, fused=fused, **options), relu=fused, **options)
    assert judgement
    assert (judgement.verdict, judgement.hints) == ("sound", ())
    assert judgement.worst_ratio < 8
    assert len(judgement.outputs) == 6 + 2 * training + fused


@pytest.mark.parametrize("name", ALL_OUTPUTS)
@pytest.mark.parametrize(("change", "verdict"), [(1e-3, "lossy"), (5.0, "wrong"), (np.nan, "wrong")])
def test_one_bad_element_fails_its_output_and_no_other(name, change, verdict):
    tensors = numpy_call()
    array = tensors[f"new_{name}" if name.startswith("running") else name]
    index = (3, 2, 4, 1) if array.ndim > 1 else (2,)
    array[index] += change * (0.1 if name == "running_mean" and change < 1 else 1)
    judgement = check(**tensors)
    assert not judgement
    assert (judgement.verdict, failing(judgement), judgement.outputs[name].index) == (verdict, [name], index)
    assert str(list(index)) in str(judgement)
    json.dumps(judgement.to_json(), allow_nan=False)


def test_the_worst_ratio_is_the_measures():
    x, u = np.float32([[1], [3]]), 2.0**-24  # worked by hand in docs/how-it-works.md
    judgement = check(x=x, y=np.float32([[-1], [1 + 274 * u]]), eps=0)
    assert (judgement.verdict, judgement.worst_ratio) == ("lossy", pytest.approx(273 / 8.5, rel=1e-3))
    assert check(x=x, y=np.full_like(x, np.nan)).worst_ratio is None


def test_a_limit_and_a_choice_of_outputs_decide_the_pass():
    tensors = numpy_call()
    tensors["dx"] += 1e-4
    assert not check(**tensors)
    lenient = check(**tensors, limit=1e5)
    assert (lenient.passed, lenient.verdict) == (True, "lossy")
    assert list(check(**tensors, output="y,new_running_var").outputs) == ["y", "running_var"]
    assert check(**tensors, output=["y"])
    tensors["dx"][0, 0, 0, 0] = np.inf
    assert not check(**tensors, limit=1e30)


def test_one_value_a_channel_must_give_the_bias():
    x = np.float32([5, 7]).reshape(1, 2, 1, 1)
    assert (check(x=x, y=x).verdict, check(x=x, y=0 * x).verdict) == ("wrong", "sound")


def test_running_statistics_must_stay_in_eval():
    tensors = numpy_call(training=False)
    tensors["new_running_mean"][0] += 1e-6
    assert check(**tensors, training=False).outputs["running_mean"].fault == "changed_in_eval"


def test_a_module_is_checked_from_its_own_parameters_and_views():
    module = torch.nn.BatchNorm2d(3).eval()
    x = torch.linspace(-2, 2, 144).reshape(4, 3, 4, 3).transpose(0, 2)[::2].requires_grad_()
    assert check(x=x, y=module(x), **module.state_dict(keep_vars=True), training=False, z=None)


def test_the_tensors_of_a_recipe_are_taken_as_they_come():
    given = bnaudit.strategies.tensors(Recipe("bf16", running="matching", training=False))
    arguments = (given[name] for name in ("x", "running_mean", "running_var", "weight", "bias"))
    assert check(**given, y=torch.nn.functional.batch_norm(*arguments)).call["training"] is False


def test_it_changes_no_argument_and_takes_read_only_ones():
    tensors = numpy_call()
    for array in tensors.values():
        array.flags.writeable = False
    assert check(**tensors, threads=2) == check(**numpy_call(), threads=1)


@pytest.mark.frameworks
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_jax_arrays(dtype, checked):
    import jax.numpy as jnp

    tensors = torch_call(dtype=getattr(torch, dtype))
    arrays = {
        name: jnp.asarray(t.float().numpy(), dtype if t.ndim > 1 else None) for name, t in tensors.items()
    }
    assert check(**arrays) == check(**tensors)
    np.savez("jax.npz", **arrays)  # which leaves bfloat16 as two-byte voids
    assert checked("jax.npz")[1]["worst_ratio"] == check(**tensors).worst_ratio


class TestChannelAxis:
    def test_the_last_is_found_and_errors_are_placed_in_the_callers_axes(self):
        tensors = channels_last(numpy_call())
        assert check(**tensors).call["channel_axis"] == 3
        tensors["y"][1, 4, 5, 2] += 1
        assert check(**tensors).outputs["y"].index == (1, 4, 5, 2)

    def test_any_other_can_be_named(self):
        tensors = each(numpy_call(), lambda array: array.swapaxes(0, 1))
        with pytest.raises(ValueError, match="pass channel_axis=0"):
            check(**tensors)
        assert check(**tensors, channel_axis=0)

    def test_two_that_fit_are_not_guessed_between(self):
        tensors = channels_last(numpy_call((4, 3, 3, 5)))
        with pytest.raises(ValueError, match=r"ambiguous.*C = 3 fits axes 1 and 3"):
            check(**tensors)
        assert check(**tensors, channel_axis=-1)
        assert not check(**tensors, channel_axis=1)

    def test_a_parameters_shape_settles_it(self):
        first = numpy_call((4, 3, 3, 3))
        assert check(**each(first, lambda vector: vector.reshape(3, 1, 1), vectors=True))
        assert check(**each(channels_last(first), lambda vector: vector.reshape(1, 1, 1, 3), vectors=True))

    def test_torch_tensors_settle_it(self):
        assert check(**torch_call((4, 3, 3, 3)))
        permuted = each(torch_call((4, 3, 3, 3)), lambda tensor: tensor.movedim(1, -1))
        assert check(**permuted).hints == ("y is sound with channel_axis=-1",)
        assert check(**each(permuted, lambda vector: vector.reshape(1, 1, 1, 3), vectors=True))


class TestFormats:
    @pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "half")])
    @pytest.mark.parametrize(
        "stored",
        [
            lambda t: t.view(torch.int16).numpy().view(np.uint16),
            lambda t: t.view(torch.int16),
            lambda t: t.float(),
            lambda t: t.double().numpy(),
        ],
    )
    def test_bits_and_widened_values_are_judged_in_their_true_format(self, dtype, name, stored):
        tensors = torch_call(dtype=dtype)
        assert check(**each(tensors, stored), dtype=name) == check(**tensors)

    def test_an_output_that_was_only_widened_is_judged_like_x(self):
        tensors = torch_call(dtype=torch.float16)
        assert check(**tensors | {"y": tensors["y"].float()}) == check(**tensors)

    def test_an_output_that_was_kept_wider_gets_no_allowance_for_rounding(self):
        tensors = torch_call(dtype=torch.float16)
        judgement = check(**tensors | {"y": tensors["y"].float() * (1 + 2**-20)})
        assert (judgement.call["formats"]["y"], failing(judgement)) == ("fp32", ["y"])


def flipped_variance(tensors):
    n = tensors["x"].size / 3
    kept = 0.9 * tensors["running_var"]
    return tensors | {"new_running_var": kept + (tensors["new_running_var"] - kept) * np.float32((n - 1) / n)}


def saved_variance(tensors):
    return tensors | {"save_invstd": tensors["x"].var((0, 2, 3), dtype=float).astype(np.float32)}


def without_vectors():
    x = torch_call()["x"]
    return {"x": x.numpy(), "y": torch.nn.functional.batch_norm(x, None, None, training=True).numpy()}


def rounded_gradient():
    tensors = torch_call(dtype=torch.bfloat16)
    return tensors | {"dweight": tensors["dweight"].bfloat16().float()}


@pytest.mark.parametrize(
    ("tensors", "given", "needed"),
    [
        (lambda: numpy_call(training=False), {}, {"training": False}),
        (lambda: numpy_call(eps=1e-3), {}, {"eps": 1e-3}),
        (lambda: numpy_call(fused=True), {}, {"relu": True}),
        (lambda: numpy_call(momentum=0.01), {}, {"momentum": 0.01}),
        (numpy_call, {"momentum": 0.9}, {"momentum_weights_old": True}),
        (lambda: flipped_variance(numpy_call()), {}, {"biased_running_var": True}),
        (lambda: saved_variance(numpy_call()), {}, {"saves_variance": True}),
        (lambda: each(torch_call(dtype=torch.bfloat16), torch.Tensor.float), {}, {"dtype": "bf16"}),
        (lambda: channels_last(without_vectors()), {}, {"channel_axis": -1}),
        (rounded_gradient, {}, {"params": "cast"}),
    ],
)
def test_a_forgotten_setting_fails_and_the_hint_names_it(tensors, given, needed):
    ((name, value),) = needed.items()
    judgement = check(**tensors(), **given)
    assert not judgement
    assert judgement.hints
    assert all(hint.endswith(f"is sound with {name}={value!r}") for hint in judgement.hints)
    assert check(**tensors(), **given, **needed)


def test_a_real_fault_gets_no_hint():
    tensors = numpy_call()
    assert check(**tensors | {"y": tensors["y"] * np.float32(1.01)}).hints == ()


def test_statistics_updated_in_place_get_a_hint():
    tensors = numpy_call()
    assert "copy it first" in check(**tensors | {"running_mean": tensors["new_running_mean"]}).hints[0]


X = np.zeros(SHAPE, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": None}, "y is missing"),
        ({"dy": None}, "cannot be judged without dy"),
        ({"running_var": None}, "new_running_var cannot be judged without running_var"),
        ({"running_var": None, "new_running_var": None, "training": False}, "eval mode needs running_var"),
        ({"wieght": X}, "did you mean weight"),
        ({"gamma": np.ones(3)}, "weight is ambiguous: weight and gamma differ"),
        ({"save_var": np.ones(3)}, "save_invstd or save_var, not both"),
        ({"y": X[1:]}, r"shape mismatch: y is \(3, 3, 5, 6\)"),
        ({"y": X.reshape(4, 5, 6, 3)}, "shape mismatch: y"),
        ({"bias": np.ones(4)}, r"shape mismatch: bias is \(4,\)"),
        ({"weight": np.ones(7)}, r"shape mismatch: weight is \(7,\)"),
        ({"x": X.ravel()}, "needs 2 to 5 axes"),
        ({"x": X[:0]}, "none of them empty"),
        ({"x": X + np.nan}, r"NaN or inf in the inputs \(x\)"),
        ({"x": X.astype(np.int32)}, "x has dtype int32"),
        ({"x": X.astype(np.uint16)}, "pass dtype='bf16'"),
        ({"y": X.astype(np.complex64)}, "y has dtype complex64"),
        ({"y": [[1.0], [1.0, 2.0]]}, "y cannot be read as an array"),
        ({"y": torch.empty(SHAPE, device="meta")}, "y cannot be read as an array"),
        ({"y": torch.zeros(SHAPE, dtype=torch.float8_e5m2)}, "y has dtype float8_e5m2"),
        ({"dtype": "fp16"}, "x is fp32, and was not widened from fp16"),
        ({"dtype": "fp64"}, "x is fp32, and was not widened from fp64"),
        ({"dtype": "fp8"}, "unknown dtype"),
        ({"eps": -1}, "eps must be a number, 0 or more"),
        ({"eps": np.array([1e-5, 1e-3])}, "eps must be one value"),
        ({"momentum": np.nan}, "momentum must be a number from 0 to 1"),
        ({"training": "maybe"}, "training must be true or false"),
        ({"channel_axis": 4}, "it has no axis 4"),
        ({"limit": np.nan}, "the limit must be a finite ratio"),
        ({"output": "dz"}, "dz was asked for, but is missing"),
        ({"output": "why"}, "unknown output"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        check(**numpy_call() | changes)


def test_the_manuals_example_runs(capsys):
    manual = (Path(__file__).parents[2] / "docs/check.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out.startswith("sound ")


def test_an_output_with_no_finite_element_shows_no_relative_error():
    x = np.float32([[-1], [1]])
    assert str(bnaudit.check(x=x, y=x * np.nan)).splitlines()[1] == "  y  wrong"


def ill_conditioned_calls():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 8, 4, 5, 5, generator=generator)
    yield {"x": x + 1e6, "y": 1000 * y}, "|mean|/std reaches"
    x, dy = torch.randn(2, 8192, 1, generator=generator)
    one = {"x": x + 10, "y": 0 * x, "weight": torch.ones(1), "dy": dy, "dweight": torch.full((1,), 20.0)}
    yield one | {"op": "layer_norm"}, "normalised on its own"


@pytest.mark.parametrize(("call", "why"), list(ill_conditioned_calls()))
def test_an_input_that_cannot_tell_right_from_garbage_is_inconclusive(call, why, bnaudit_command):
    judged = check(**call)
    assert (judged.verdict, judged.outcome, bool(judged)) == ("inconclusive", "inconclusive", False)
    torch.save(call, "d.pt")
    done = bnaudit_command("check", "d.pt")
    assert done.status == 3 and why in judged.reason and judged.reason in " ".join(done.out.split())


def test_an_answer_that_is_right_passes_even_on_such_an_input():
    x = torch.randn(8, 4, 5, 5, generator=torch.Generator().manual_seed(0)) + 1e6
    assert check(x=x, y=torch.nn.functional.batch_norm(x.double(), None, None, training=True).float())
