"""What `assert_matches` costs, beside the float64 check that people write by hand.

python benchmarks/assert_matches.py [ROWS [WIDTH]]

Both run the kernel forward and backward in bf16, and compare every output and gradient. Each is measured in a
process of its own. The time is the least of three calls, and the memory is the peak above that of the inputs.
"""

import json
import resource
import subprocess
import sys
import time
import warnings

import torch
import torch.nn.functional as F

import bnaudit


def wide(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def gated_rms_norm(x, gate, weight):
    h = wide(x) * F.silu(wide(gate))
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def llama_add_rms_norm(x, residual, weight):
    h = wide(x + residual)
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_layer_norm_gelu(x, residual, weight):
    return F.gelu(F.layer_norm(wide(x) + wide(residual), weight.shape, wide(weight))).to(x.dtype)


def by_hand(function, args):
    dy = torch.randn_like(args[0])
    y = function(*args)
    got = y, *torch.autograd.grad(y, args, dy)
    doubles = [arg.detach().double().requires_grad_() for arg in args]
    y = function(*doubles)
    for own, exact in zip(got, (y, *torch.autograd.grad(y, doubles, dy.double())), strict=True):
        assert torch.allclose(own.double(), exact, rtol=0.05, atol=0.05 * exact.abs().max().item())


def by_bnaudit(function, args):
    bnaudit.assert_matches(function, function, args)


def inputs(rows, width):
    shapes = (rows, width), (rows, width), (width,)
    return tuple(torch.randn(shape, dtype=torch.bfloat16).requires_grad_() for shape in shapes)


def measure(check, function, rows, width):
    warnings.simplefilter("ignore")
    check(function, inputs(8, 64))
    args, times = inputs(rows, width), []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(3):
        start = time.perf_counter()
        check(function, args)
        times.append(time.perf_counter() - start)
    return min(times), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20


def main(rows="4096", width="4096"):
    print("reference              by hand           assert_matches    time  memory")
    for function in (gated_rms_norm, llama_add_rms_norm, add_layer_norm_gelu):
        commands = (
            [sys.executable, __file__, "--one", check.__name__, function.__name__, rows, width]
            for check in (by_hand, by_bnaudit)
        )
        theirs, ours = (json.loads(subprocess.check_output(command)) for command in commands)
        costs = "   ".join(f"{seconds:5.2f} s {memory:4.2f} GB" for seconds, memory in (theirs, ours))
        print(f"{function.__name__:<22}{costs}   {ours[0] / theirs[0]:4.1f}×  {ours[1] / theirs[1]:4.1f}×")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(*map(globals().get, sys.argv[2:4]), *map(int, sys.argv[4:]))))
    else:
        main(*sys.argv[1:])
