"""The fused op compiled ahead of time: what the interpreter cannot show of the code that a GPU would run."""

import re

import pytest
import torch
from paths.gpu.ahead_of_time import compiling_for

pytestmark = pytest.mark.cuda_build

PASSES = ("bn_sum_moments", "bn_normalise_add_relu", "bn_sum_gradients", "bn_input_gradient")
MERGES = ("bn_merge_moments", "bn_merge_gradients")


def compile_step(dtype, shape, channels_last, capability=90, offset=0):
    from bnaudit.paths.builtin.triton_fused.function import batch_norm_add_relu

    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(shape, dtype=dtype, memory_format=layout)
    x = x.new_empty(x.numel() + offset).as_strided(shape, x.stride(), offset).detach()
    with compiling_for(capability) as kernels:
        batch_norm_add_relu(x.requires_grad_(), None, None, training=True, z=x).backward(x.detach())
    assert sorted(kernel.name for kernel in kernels) == sorted(PASSES + MERGES)
    return {kernel.name: kernel for kernel in kernels}


# Between them: each dtype, layout and tile, wide and single loads, and each size of merge.
@pytest.mark.parametrize(
    ("dtype", "shape", "channels_last", "wide"),
    [
        (torch.float16, (32, 64, 56, 56), True, True),
        (torch.bfloat16, (32, 64, 56, 56), False, True),
        (torch.float32, (2, 256, 14, 14), True, True),
        (torch.bfloat16, (2, 3, 5, 5), True, False),
        (torch.float16, (2, 65, 7, 7), False, False),
    ],
)
def test_it_compiles_for_sm_90(dtype, shape, channels_last, wide):
    kernels = compile_step(dtype, shape, channels_last)
    for kernel in kernels.values():
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert ".target sm_90" in kernel.asm["ptx"]
        assert not re.search(
            r"\b(atom|red)\.|\.ftz\b", kernel.asm["ptx"]
        )  # same bits each run; subnormals kept
    for name in PASSES:
        ptx = kernels[name].asm["ptx"]
        assert ("ld.global.v4" in ptx) == wide
        assert ".f64" not in ptx  # slow on most cards
    roundings = set(re.findall(r"cvt\.(r\w+)\.b?f16", kernels["bn_normalise_add_relu"].asm["ptx"]))
    assert roundings == (set() if dtype == torch.float32 else {"rn"})
    assert "sqrt.rn.f64" in kernels["bn_merge_moments"].asm["ptx"]


def test_new_sizes_and_offsets_compile_nothing_new():
    first = compile_step(torch.bfloat16, (2, 3, 5, 5), True)
    for shape, offset in (((16, 1, 4, 4), 0), ((7, 9, 1, 1), 0), ((2, 3, 5, 5), 1)):
        again = compile_step(torch.bfloat16, shape, True, offset=offset)
        assert {name: k.hash for name, k in again.items()} == {name: k.hash for name, k in first.items()}


def test_a_cpu_tensor_is_refused():
    from bnaudit.paths.builtin.triton_fused.function import batch_norm_add_relu

    with pytest.raises(ValueError, match="must be on a CUDA device"):
        batch_norm_add_relu(torch.ones(2, 2), None, None, training=True, z=torch.ones(2, 2))
