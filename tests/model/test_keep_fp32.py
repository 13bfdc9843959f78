"""`bnaudit.keep_fp32`, and the search for what to give it."""

import copy
import pickle

import pytest
import torch
from model.networks import Custom, seeded
from torch import nn

import bnaudit
from bnaudit.casting.search import as_patterns, fewest_modules


def residual():
    def block():
        return Custom(lambda m, x: x + m.mlp(m.norm(x)), norm=nn.LayerNorm(8), mlp=nn.Linear(8, 8))

    model = nn.Sequential()
    model.blocks, model.norm, model.head = (
        nn.Sequential(block(), block(), block()),
        nn.LayerNorm(8),
        nn.Linear(8, 8),
    )
    model.blocks[1].mlp.weight.data *= 1e5
    return model


@pytest.mark.parametrize("names", ["blocks.1.mlp", ["blocks.*.mlp"], "blocks.1", "Linear"])
@pytest.mark.parametrize("rest", ["fp16", None])
def test_a_value_that_fp16_cannot_hold_survives_until_a_norm_shrinks_it(names, rest):
    model, x = seeded(residual), torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    exact, given = model(x), x.half() if rest else x
    with torch.autocast("cpu", torch.half, enabled=not rest):
        assert copy.deepcopy(model).to(given.dtype)(given).isnan().any()
        got = copy.deepcopy(bnaudit.keep_fp32(model, names, rest))(given)
    assert (got - exact).norm() / exact.norm() < 2e-3


def test_a_norm_returns_the_dtype_that_it_is_given_and_never_mixes_dtypes_inside():
    seen = []
    model = bnaudit.keep_batchnorm_fp32(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), "bf16", "LayerNorm")
    model = pickle.loads(pickle.dumps(model))

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.extend([args[0].dtype] if func is nn.functional.layer_norm else [])
            return func(*args, **(kwargs or {}))

    with Spy():  # CUDA's layer norm refuses 16-bit data with fp32 parameters
        assert model(torch.ones(2, 4).bfloat16()).dtype == torch.bfloat16
    assert seen == [torch.float32]


@pytest.mark.parametrize("needed", [set(), {"head"}, {"blocks.0.mlp", "blocks.2.mlp"}])
def test_the_search_finds_modules_that_only_help_together(needed):
    def is_enough(names):
        return all(any(f"{each}.".startswith(f"{name}.".lstrip(".")) for name in names) for each in needed)

    assert set(fewest_modules(residual(), is_enough)) == needed
    assert fewest_modules(residual(), lambda names: "" in names) is None


def test_a_pattern_stands_only_for_exactly_the_names_that_it_matches():
    every = [f"blocks.{at}.mlp" for at in range(3)]
    assert (as_patterns(every, residual()), as_patterns(every[1:], residual())) == (
        ["blocks.*.mlp"],
        every[1:],
    )


@pytest.mark.filterwarnings("ignore:.*nested tensor")
@pytest.mark.parametrize("name", ["linear2", "self_attn", "self_attn.out_proj", "norm1"])
@torch.no_grad()
def test_torchs_own_encoder_still_runs_in_inference_with_a_padding_mask(name):
    model = seeded(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    ).eval()
    x, padding = seeded(lambda: torch.randn(2, 5, 8)), torch.arange(5).expand(2, -1) > 3
    exact = model(x, src_key_padding_mask=padding)
    got = bnaudit.keep_fp32(model, f"layers.0.{name}", "fp16")(x.half(), src_key_padding_mask=padding)
    assert torch.allclose(got[:, :4].float(), exact[:, :4], atol=0.01)
