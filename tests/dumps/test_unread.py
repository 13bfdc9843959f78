"""`check` drops no data in silence, and reads what people really save."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dumps.calls import command, numpy_call, only, torch_call

from bnaudit import check, strategies
from bnaudit.cases.recipe import Recipe

CALL = numpy_call()
FORWARD = only(CALL, "x", "weight", "bias", "y")


@pytest.mark.parametrize("key", ["gx", "x_bar", "dLdx", "grad_wrt_input", "my_dx"])
def test_a_key_that_looks_like_a_gradient_is_a_question(key, refusal, checked):
    np.savez("d.npz", **FORWARD, dy=CALL["dy"], dbias=CALL["dbias"], **{key: 2 * CALL["dx"]})
    assert f"--key dx={key}" in refusal("check", "d.npz")
    assert checked("d.npz", "--key", f"dx={key}")[0] == 1
    status, judged = checked("d.npz", "--key", "dx=")
    assert (status, judged["ignored"]) == (0, [key])
    assert "not tested: dx and dweight" in judged["coverage"]["text"]


def test_a_backward_pass_under_other_names_is_a_question(refusal):
    np.savez("d.npz", **FORWARD, go=CALL["dy"], gi=2 * CALL["dx"])
    assert "--key" in refusal("check", "d.npz")


def test_a_file_that_looks_like_a_gradient_is_a_question(refusal):
    Path("d").mkdir()
    for name, array in (FORWARD | only(CALL, "dy", "dbias")).items():
        np.save(f"d/{name}", array)
    CALL["dx"].tofile("d/dx.bin")
    assert "dx.bin in d was not read" in refusal("check", "d")


def test_other_keys_are_only_listed(checked):
    np.savez("d.npz", **CALL, y_ref=CALL["y"], mean_loss=0.5, grad_norm=2.0, conv_bias=CALL["bias"])
    assert checked("d.npz")[1]["ignored"] == ["y_ref", "mean_loss", "grad_norm", "conv_bias"]


@pytest.mark.parametrize("gradient", [{}, {"dx": None}])
def test_dy_with_no_gradient_is_a_question(gradient, refusal, checked):
    np.savez("d.npz", **FORWARD, dy=CALL["dy"], **gradient)
    assert "dy is there, but no gradient is" in refusal("check", "d.npz")
    assert checked("d.npz", "--output", "y")[0] == checked("d.npz", "--key", "dy=")[0] == 0


def test_dy_alone_is_a_forward_call_in_python_and_the_coverage_says_so():
    assert "gradients" in check(**FORWARD, dy=CALL["dy"]).coverage.text


def test_a_gradient_of_none_is_refused_for_a_tensor_that_requires_one():
    call = torch_call()
    with pytest.raises(ValueError, match="dweight is None"):
        check(**call | {"weight": call["weight"].requires_grad_(), "dweight": None})


def test_a_gradient_that_went_missing_is_a_question_even_for_drawn_inputs():
    drawn = strategies.tensors(Recipe())
    with pytest.raises(ValueError, match="no gradient"):
        check(**drawn, y=drawn["x"], dx=drawn["x"].grad)


def test_an_output_in_a_coarser_format_is_remarked_on():
    tensors = torch_call()
    judgement = check(**tensors | {"y": tensors["y"].bfloat16()})
    assert judgement and "y (it is bf16, though x is fp32" in str(judgement)
    assert not check(**tensors).coverage.shortfall


def test_parameters_under_a_prefix_are_read_or_asked_about(checked, refusal):
    np.savez("d.npz", **only(CALL, "x", "y"), bn_weight=CALL["weight"], bn1_bias=CALL["bias"])
    assert checked("d.npz")[0] == 0
    np.savez("d.npz", **only(CALL, "x", "y", "bias"), layer_weight=CALL["weight"])
    assert "--key weight=layer_weight" in refusal("check", "d.npz")


def test_what_a_hook_is_given_is_read(checked):
    given = only(torch_call(), "x", "y", "weight", "bias")
    x = given.pop("x")
    torch.save({**given, "input": (x,), "grad_input": (None,)}, "d.pt")
    np.savez("d.npz", **given, input=(x.numpy(),))
    assert checked("d.pt")[0] == checked("d.npz")[0] == 0
    assert check(**given, input=(x,))
    with pytest.raises(ValueError, match="x is a tuple of 2"):
        check(**given, input=(x, x))


def test_none_in_an_npz_is_an_absent_tensor_and_no_other_object_is_read(checked, refusal):
    y = F.batch_norm(torch.from_numpy(CALL["x"]), None, None, training=True)
    np.savez("d.npz", x=CALL["x"], y=y, weight=None, momentum=None)
    assert checked("d.npz")[0] == 0
    np.savez("d.npz", x=CALL["x"], y=y, weight=np.array([None, None]))
    assert "pickled object" in refusal("check", "d.npz")


def test_an_instance_norm_is_named():
    given = only(torch_call(), "x", "weight", "bias")
    y = F.instance_norm(given["x"], weight=given["weight"], bias=given["bias"])
    assert "sound as an instance norm" in check(**given, y=y).hints[0]
    assert not check(**given, y=2 * y).hints


@pytest.mark.parametrize("marks", [lambda kept: kept, lambda kept: ~kept[:, 0]], ids=["kept", "padding"])
def test_a_masked_batch_norm_is_named(marks, checked):
    x, kept = CALL["x"], CALL["dy"][:, :1] > 0
    over = {"axis": (0, 2, 3), "keepdims": True, "where": kept}
    np.savez("d.npz", x=x, y=kept * (x - x.mean(**over)) / np.sqrt(x.var(**over) + 1e-5), mask=marks(kept))
    assert "sound as a batch norm masked by mask" in checked("d.npz")[1]["hints"][0]
    assert command("check", "d.npz") == 1


def test_a_gradient_in_a_subfolder_is_a_question(refusal):
    Path("d/bwd").mkdir(parents=True)
    for name, array in (FORWARD | {"bwd/dx": CALL["dx"]}).items():
        np.save(f"d/{name}", array)
    assert "bwd/dx.npy in d was not read" in refusal("check", "d")


@pytest.mark.parametrize("key", ["y_kernel", "actual", "y2"])
def test_a_rival_to_an_output_is_a_question(key, refusal, checked):
    np.savez("d.npz", **FORWARD, **{key: 2 * CALL["y"]}, dweight_ref=CALL["dweight"])
    assert f"--key y={key} or --key y=y" in refusal("check", "d.npz")
    assert [checked("d.npz", "--key", f"y={choice}")[0] for choice in (key, "y")] == [1, 0]


def test_the_tensors_of_a_longer_tuple_have_keys(refusal, checked):
    given = torch_call()
    torch.save({**only(given, *FORWARD, "dy"), "grad_input": (given["dx"], None, None)}, "d.pt")
    assert "--key dx=grad_input.0" in refusal("check", "d.pt")
    assert "dx" in checked("d.pt", "--key", "dx=grad_input.0")[1]["outputs"]


def test_outputs_that_were_left_unjudged_are_named():
    assert (
        "not tested: dx, dweight and dbias"
        in check(**only(CALL, *FORWARD, "dy", "dx", "dweight", "dbias"), output="y").coverage.text
    )


@pytest.mark.parametrize(
    ("name", "key"), [("dx", "dgrad"), ("dx", "bottom_diff"), ("dx", "t7"), ("dbias", "t8")]
)
def test_no_pass_while_a_gradient_is_missing_and_an_array_of_its_size_lies_unread(
    name, key, refusal, checked
):
    np.savez("d.npz", **FORWARD, **only(CALL, "dy", "dweight"), **{key: 2 * CALL[name]})
    assert f"--key {name}={key}" in refusal("check", "d.npz")
    assert checked("d.npz", "--key", f"{name}={key}")[0] == 1


def test_keys_that_cannot_be_this_calls_are_only_listed(checked):
    others = {"grad_scale": 65536.0, "conv": {"weight": torch.ones(3, 2, 3, 3), "bias": torch.ones(3)}}
    torch.save(only(torch_call(), "x", "y", "weight", "bias") | others, "d.pt")
    status, judged = checked("d.pt")
    assert (status, judged["ignored"]) == (0, ["grad_scale", "conv.weight", "conv.bias"])


def test_settings_that_may_be_an_optimisers_are_a_question_if_they_decide(refusal, checked):
    config = {"config": {"momentum": 0.9, "eps": 1e-8}}
    torch.save(torch_call() | config, "d.pt")
    assert "config.eps and config.momentum in d.pt may belong to something else" in refusal("check", "d.pt")
    assert checked("d.pt", "--key", "eps=", "--key", "momentum=")[0] == 0
    assert checked("d.pt", "--key", "eps=config.eps", "--key", "momentum=config.momentum")[0] == 1
    torch.save(torch_call(momentum=0.9, eps=1e-8) | config, "own.pt")
    torch.save(torch_call() | config | {"eps": 1e-5, "bn": {"momentum": 0.1}}, "both.pt")
    torch.save(torch_call() | config | {"y": 2 * torch_call()["y"]}, "wrong.pt")
    assert [checked(name)[0] for name in ("own.pt", "both.pt", "wrong.pt")] == [0, 0, 1]


def test_a_key_that_was_taken_for_another_is_named(refusal):
    np.savez("d.npz", **only(CALL, "x", "y"), scale=np.ones(7, "f"))
    assert "It read scale as weight" in refusal("check", "d.npz")
