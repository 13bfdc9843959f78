"""Layers that compute the formula themselves are neither accused nor let through."""

from functools import partial

import pytest
import torch
from model.watching.runs import ByHand, Frozen, network, train
from torch import nn

import bnaudit

watch = partial(bnaudit.watch, quiet=True, every=1)


def test_one_that_gives_nan_from_its_first_call_fails_the_run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(16), ByHand(16))
    model[0].bias.data.fill_(1e4)
    with watch(model) as watched:
        assert model(torch.randn(4, 16, 4, 4)).isnan().any()
    assert not watched.passed and "'1' made NaN or inf" in watched.failures[0]


def test_a_weight_of_zero_does_not_make_training_look_like_eval():
    model = network(ByHand)
    nn.init.zeros_(model.bn1.gamma)
    with watch(model) as watched:
        train(model, 2)
    assert watched.passed and "dweight" in watched.layers[1].errors


@pytest.mark.parametrize("norm", [ByHand, nn.BatchNorm2d])
def test_a_gradient_penalty_is_no_fault(norm):
    model, x = network(norm), torch.randn(4, 3, 8, 8, requires_grad=True)
    with watch(model) as watched:
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (gradient.norm() - 1).square().backward()
    assert watched.passed and all("dx" in layer.errors for layer in watched.layers)


def test_a_skipped_step_is_not_held_against_it():
    model = network(ByHand)
    with watch(model) as watched:
        train(model, 3, autocast=torch.float16, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**24))
    assert watched.summary()["skipped_steps"] and "broken" not in {layer.grade for layer in watched.layers}


def test_one_whose_hook_changes_its_output_is_named_and_not_accused():
    model = network(Frozen)
    model.bn0.register_forward_hook(lambda module, inputs, y: 1.01 * y)
    with watch(model) as watched:
        train(model, 1)
    assert watched.passed and [entry["name"] for entry in watched.summary()["unseen"]] == ["bn0"]
