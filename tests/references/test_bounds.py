"""The rules: the value is float64's, PyTorch's own result is within the bound, and the bound is tight."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from references.kernels import normal, rms

from bnaudit.bounds.calls import Call, seeded_gradient
from bnaudit.bounds.comparing import allowance_of
from bnaudit.bounds.judge import Judge
from bnaudit.bounds.kernel_call import results_of
from bnaudit.bounds.module_state import ModuleState
from bnaudit.cases.case import Conventions
from bnaudit.cases.recipe import Recipe
from bnaudit.floats.formats import FP32
from bnaudit.inputs import expand
from bnaudit.inputs.other_ops import carried_over
from bnaudit.measure.plain import PlainMeasure
from bnaudit.norms.ops import NORMS
from bnaudit.paths.torch_tensors import tensors_of

MASK = torch.arange(8) % 3 > 0
INDEX = torch.tensor([2, 0, 2, 5])


def in_place(x, w):
    y = torch.zeros_like(x)
    y[:, ::2] = x[:, ::2].exp()
    y[1].mul_(3).add_(w, alpha=-2)
    return y.clamp_(max=2.5)


def rope(x, w):
    turn = torch.polar(torch.ones_like(w[:4].detach()), w[:4].detach())
    return torch.view_as_real(torch.view_as_complex((x * w).unflatten(-1, (4, 2))) * turn).flatten(-2)


FUNCTIONS = {
    **{
        name: lambda x, w, name=name: getattr(F, name)(x * w)
        for name in [
            "silu",
            "gelu",
            "relu",
            "leaky_relu",
            "elu",
            "softplus",
            "mish",
            "hardswish",
            "hardtanh",
            "glu",
            "tanh",
            "sigmoid",
        ]
    },
    "tanh gelu": lambda x, w: F.gelu(x + w, approximate="tanh"),
    "powers": lambda x, w: x**2 + (w.abs() + 1) ** -1.5 + (x.abs() + 1).sqrt() / (2 + w.cos()),
    "rsub": lambda x, w: torch.rsub(x, w, alpha=3) - (1 - x),
    "where": lambda x, w: torch.where(x > w, x * 2, w).masked_fill(MASK, 0.25),
    "softmax": lambda x, w: (x * w).masked_fill(~MASK, -torch.inf).softmax(-1),
    "log softmax": lambda x, w: (x * w).log_softmax(-1),
    "statistics": lambda x, w: (x - x.mean(0)) / x.std(1, keepdim=True) * w + x.var(),
    "normalize": lambda x, w: F.normalize(x * w),
    "max": lambda x, w: (x * w - (x * w).amax(1, keepdim=True)).exp() + (x * w).max(0).values,
    "finite": lambda x, w: torch.where((x * w).isfinite(), x * w, 0).nan_to_num(),
    "index add": lambda x, w: (x * w).index_add(0, INDEX, x[:4], alpha=-2),
    "cumsum": lambda x, w: (x * w).cumsum(1),
    "gathers": lambda x, w: torch.cat(
        [(x * w)[INDEX], F.pad(x.flip(0).roll(1, 1)[:, 1:], (0, 1), value=2.0)]
    ),
    "linear": lambda x, w: F.linear(x, x[:4] * w, w[:4]),
    "einsum": lambda x, w: torch.einsum("ij,j,kj->ik", x, w, x),
    "convolution": lambda x, w: F.conv1d(x.view(2, 3, 8), (x * w)[:2, :6].reshape(2, 3, 2), w[:2], padding=1),
    "layer norm": lambda x, w: F.layer_norm(x, (8,), w, w * 2),
    "rms norm": lambda x, w: F.rms_norm(x, (8,), w, 1e-6),
    "group norm": lambda x, w: F.group_norm(x, 2, w, w * 2),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w, w * 2, True),
    "instance norm": lambda x, w: F.instance_norm(x.view(2, 3, 8), weight=w[:3]),
    "in place": in_place,
    "complex": rope,
}


def judged(reference, *args):
    state = ModuleState(reference, reference)
    return Judge(reference, state, Call(("x", "w")[: len(args)], args, {}, {}))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_rule_is_exact_sound_and_tight(name):
    function, args = (
        FUNCTIONS[name],
        (normal(6, 8, dtype=torch.float32), normal(8, dtype=torch.float32, seed=1)),
    )
    judge, doubles = judged(function, *args), [arg.detach().double().requires_grad_() for arg in args]
    y = function(*doubles)
    exact = y, *torch.autograd.grad(y, doubles, seeded_gradient(0, y.float()).double())
    errors = judge.errors(results_of(function, judge.state, judge.call.copy(), judge.interface), judge.exact)
    assert list(errors) == ["output", "x.grad", "w.grad"]
    for (key, own), expected in zip(judge.exact.items(), exact, strict=True):
        torch.testing.assert_close(own.bounded.value.double(), expected.detach(), rtol=1e-11, atol=1e-13)
        assert errors[key][0].ratio <= 32, key
        assert allowance_of(own.bounded, torch.float32).median() < 2e-4 * expected.abs().max(), key


def test_blocks_give_the_same_bounds_as_one_piece(monkeypatch):
    def reference(x, w):
        return w * rms(F.silu(x.float()), 1e-6).to(x.dtype)

    args = normal(3, 7, 40), normal(40, seed=1)
    whole = judged(reference, *args)
    for elements in (16, 100, 300):
        monkeypatch.setattr("bnaudit.bounds.bounded._BLOCK", {"cpu": elements})
        for name, own in judged(reference, *args).exact.items():
            torch.testing.assert_close(own.bounded[:3], whole.exact[name].bounded[:3], rtol=1e-4, atol=0)


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("offset", [0, 200])
def test_the_bound_is_near_the_measure_by_hand(op, offset):
    case = expand(carried_over(Recipe(shape=(3, 4, 5, 7), offset=offset, running="absent"), op))
    tensors = {name: t.requires_grad_(name != "dy") for name, t in tensors_of(case).items()}
    args = tuple((tensors | case.options()).get(name) for name in NORMS[op].arguments)
    call = Call(NORMS[op].arguments, args, {}, {}, lambda at, output: tensors["dy"])
    function = NORMS[op].function
    derived, by_hand = (
        Judge(function, ModuleState(function, function), call).exact,
        PlainMeasure(case, Conventions()),
    )
    for ours, theirs in (("output", "y"), ("x.grad", "dx"), ("weight.grad", "dweight")):
        allowance = by_hand.allowance(theirs, FP32)
        assert (abs(derived[ours].bounded.value.numpy() - by_hand.exact[theirs]) < 1e-3 * allowance).all()
        assert 1 / 4 < np.median(allowance_of(derived[ours].bounded, torch.float32).numpy() / allowance) < 4
