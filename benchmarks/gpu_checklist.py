"""Check on a GPU what bnaudit's GPU paths assume of cuDNN and PyTorch, having only read it.

    python benchmarks/gpu_checklist.py [QUESTION]...

Each line is `seen` (there was no expectation), `confirmed` or `SURPRISE`. A surprise is something learnt, so
only a question that crashes makes the exit status 1. Each question runs in a process of its own.
"""

import argparse
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from bnaudit.errors import EXIT_NOTHING_MEASURED
from bnaudit.paths import profiler, resolve
from bnaudit.paths.builtin.cudnn.call import BatchNormCall
from bnaudit.paths.builtin.cudnn.library import (
    BATCHNORM_SPATIAL,
    BATCHNORM_SPATIAL_PERSISTENT,
    Cudnn,
    CudnnError,
    torchs_cudnn,
)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
MODES = {"spatial": BATCHNORM_SPATIAL, "persistent": BATCHNORM_SPATIAL_PERSISTENT}
EPS = 1e-3

Line = tuple[str, object, bool | None]  # the case, what was seen, and whether that was expected


@dataclass(frozen=True)
class Bench:
    cudnn: Cudnn
    device: str
    dtypes: tuple[str, ...] = tuple(DTYPES)
    sizes: tuple[tuple[int, int], ...] = ((4, 7), (32, 56))  # batch and side: a small n and a large one

    def tensor(self, dtype: str, layout: str, size: tuple[int, int], channels: int = 64) -> torch.Tensor:
        values = torch.randn(size[0], channels, size[1], size[1], device=self.device)
        return values.to(DTYPES[dtype], memory_format=LAYOUTS[layout])

    def vectors(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Running mean and variance, weight and bias."""
        return [torch.full(x.shape[1:2], value, device=self.device) for value in (0.25, 2.0, 1.5, -0.5)]

    def call(
        self, mode: str, x: torch.Tensor, z: torch.Tensor | None = None, momentum: float = 0.1
    ) -> BatchNormCall:
        return BatchNormCall(self.cudnn, MODES[mode], x, *self.vectors(x), True, momentum, EPS, z)


def _results(call: BatchNormCall) -> list[torch.Tensor]:
    return [call.y, call.save_mean, call.save_invstd, call.dx, call.dweight, call.dbias]


def _step(call: BatchNormCall, dy: torch.Tensor) -> list[torch.Tensor]:
    call.forward()
    call.backward(dy)
    return _results(call)


def _kernels(launch: Callable[[], object]) -> str:
    """Launch once, and give the kernels' whole names."""
    launched = []
    try:
        (names,) = profiler.this_process().kernels(
            object(), [lambda: launched.append(launch())], is_workload=True
        )
    except profiler.NoProfileError as why:
        names = (f"no names, since {why}",)
    if not launched:
        launch()
    return "; ".join(names)


def _same(left: list[torch.Tensor], right: list[torch.Tensor]) -> bool:
    return all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in zip(left, right, strict=True))


def _or_refusal(
    look: Callable[[], tuple[object, bool | None]], expected: bool | None
) -> tuple[object, bool | None]:
    try:
        return look()
    except CudnnError as error:
        if not error.is_refusal:
            raise
        return f"status {error.status}: {error}", expected


def survey(bench: Bench) -> Iterator[Line]:
    """Status, buffer sizes and kernels for every mode, op, dtype and layout"""

    def look(mode: str, x: torch.Tensor, fused: bool) -> tuple[str, None]:
        call, dy = bench.call(mode, x, torch.randn_like(x) if fused else None), torch.randn_like(x)
        sizes = [buffer.numel() for buffer in (call.forward_workspace, call.backward_workspace, call.reserve)]
        return f"workspaces and reserve {sizes}; {_kernels(partial(_step, call, dy))}", None

    # The fused op comes last, since what it is not documented to take might end the process.
    ops = [(False, mode, layout) for mode, layout in product(MODES, LAYOUTS)]
    ops += [(True, mode, layout) for mode, layout in product(reversed(MODES), reversed(LAYOUTS))]
    for (fused, mode, layout), dtype, channels, size in product(
        ops, bench.dtypes, (64, 4, 6, 3), bench.sizes
    ):
        x = bench.tensor(dtype, layout, size, channels)
        case = f"{mode}{' add+relu' if fused else ''} {dtype} {layout} {tuple(x.shape)}"
        yield case, *_or_refusal(partial(look, mode, x, fused), None)


def same_as_torch(bench: Bench) -> Iterator[Line]:
    """Direct calls give the bits of PyTorch's own cuDNN calls, where the two overlap"""
    overlap = (("NCHW", "spatial"), ("NHWC", "persistent"))
    for (layout, mode), dtype, size in product(overlap, ("fp32", "fp16"), bench.sizes):
        x, dy = (bench.tensor(dtype, layout, size) for _ in range(2))
        call, (mean, var, weight, bias) = bench.call(mode, x), bench.vectors(x)
        ours = [*_step(call, dy), call.running_mean, call.running_var]
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
        *forward, _, backend = torch._batch_norm_impl_index(*leaves, mean, var, True, 0.1, EPS, True)
        same = _same(ours, [*forward, *torch.autograd.grad(forward[0], leaves, dy), mean, var])
        yield f"{mode} {dtype} {layout} {tuple(x.shape)}", f"backend {backend}, same bits: {same}", same


def dispatch(bench: Bench) -> Iterator[Line]:
    """PyTorch picks cuDNN (backend 1) for fp32 data and for fp16 with fp32 parameters, never for bf16"""
    for dtype, layout, cast, training in product(bench.dtypes, LAYOUTS, (False, True), (True, False)):
        x = bench.tensor(dtype, layout, bench.sizes[0])
        mean, var, weight, bias = (vector.to(x.dtype) if cast else vector for vector in bench.vectors(x))
        backend = torch._batch_norm_impl_index(x, weight, bias, mean, var, training, 0.1, EPS, True)[-1]
        expected = int(dtype == "fp32" or (dtype == "fp16" and not cast))
        case = (
            f"{dtype} {layout} {'cast' if cast else 'fp32'} parameters, {'training' if training else 'eval'}"
        )
        yield case, f"backend {backend}", backend == expected


def persistent_nchw(bench: Bench) -> Iterator[Line]:
    """Whether persistent mode ever differs from spatial mode on NCHW, and huge inputs raise its flag"""
    for dtype, size in product(bench.dtypes, bench.sizes):
        for exponent in (0, 8, 13) if dtype == "fp16" else (0, 16, 32, 48, 62, 100):
            x, dy = bench.tensor(dtype, "NCHW", size) * 2.0**exponent, bench.tensor(dtype, "NCHW", size)
            plain, call, flags = _step(bench.call("spatial", x), dy), bench.call("persistent", x), []
            for launch in (call.forward, partial(call.backward, dy)):
                launch()
                flags.append(bench.cudnn.overflow_flag())
            own = _results(call)
            finite = [all(bool(tensor.isfinite().all()) for tensor in outputs) for outputs in (plain, own)]
            seen = f"same bits: {_same(plain, own)}; finite (spatial, persistent): {finite}"
            yield f"{dtype} {tuple(x.shape)} scale 2^{exponent}", f"{seen}; flags: {', '.join(flags)}", None


def conventions(bench: Bench) -> Iterator[Line]:
    """With momentum 1 the running variance is unbiased, and 1 / sqrt(biased variance + eps) is saved"""

    def look(mode: str, x: torch.Tensor, fused: bool) -> tuple[str, bool]:
        call = bench.call(mode, x, torch.zeros_like(x) if fused else None, momentum=1.0)
        kernels, n = _kernels(call.forward), x.numel() // x.shape[1]
        var = x.double().var((0, 2, 3), correction=0)
        # The mean over channels, since at large n one channel's rounding is as large as the correction.
        bessel = float((call.running_var / var - 1).mean()) * (n - 1)
        error = float((call.save_invstd * (var + EPS).sqrt() - 1).abs().max())
        seen = f"{kernels}: Bessel's correction x {bessel:.2f}, saved invstd off by {error:.1e}"
        return seen, abs(bessel - 1) < 0.5 and error < EPS / 10

    families = [(mode, layout, False) for mode, layout in product(MODES, LAYOUTS)] + [
        ("persistent", "NHWC", True)
    ]
    for (mode, layout, fused), dtype, size in product(families, bench.dtypes, bench.sizes):
        x = bench.tensor(dtype, layout, size)
        case = f"{mode}{' add+relu' if fused else ''} {dtype} {layout} {tuple(x.shape)}"
        yield case, *_or_refusal(partial(look, mode, x, fused), False)


def strided_running(bench: Bench) -> Iterator[Line]:
    """PyTorch's cuDNN route never writes back running statistics that are not contiguous (its issue 33867)"""
    x = bench.tensor("fp32", "NCHW", bench.sizes[0])
    mean, var, weight, bias = bench.vectors(x)
    mean, var = (vector.repeat_interleave(2)[::2] for vector in (mean, var))
    before = mean.clone()
    backend = torch._batch_norm_impl_index(x, weight, bias, mean, var, True, 0.1, EPS, True)[-1]
    is_lost = torch.equal(mean, before)
    yield "fp32 NCHW", f"backend {backend}, running mean untouched: {is_lost}", is_lost


def fused_limits(bench: Bench) -> Iterator[Line]:
    """What the fused op's ReLU does with NaN, and that it refuses NCHW, spatial mode and a short workspace"""

    def with_nan() -> tuple[str, None]:
        x = bench.tensor("fp16", "NHWC", bench.sizes[0])
        call = bench.call("persistent", x, torch.full_like(x, math.nan))
        call.forward()
        return f"y = {float(call.y.flatten()[0])}", None

    def accepted(mode: str, layout: str, workspace_share: float) -> tuple[str, bool]:
        x = bench.tensor("fp16", layout, bench.sizes[0])
        call = bench.call(mode, x, torch.randn_like(x))
        # A view, so that a kernel that ignores the size still stays inside the buffer.
        call.forward_workspace = call.forward_workspace[
            : int(call.forward_workspace.numel() * workspace_share)
        ]
        kernels = _kernels(call.forward)
        return f"accepted, and ran {kernels}; ReLU applied: {bool((call.y >= 0).all())}", False

    yield "z = NaN", *_or_refusal(with_nan, False)
    for case, *arguments in (
        ("NCHW", "persistent", "NCHW", 1),
        ("spatial mode", "spatial", "NHWC", 1),
        ("half the workspace", "persistent", "NHWC", 0.5),
        ("no workspace", "persistent", "NHWC", 0),
    ):
        yield case, *_or_refusal(partial(accepted, *arguments), True)


def native_products(bench: Bench) -> Iterator[Line]:
    """PyTorch's own backward pass rounds each dy * (x - mean) to the data's dtype, on NCHW only"""
    # 300^2 overflows fp16, and 17^2 needs one more bit than bf16 has.
    for (dtype, value, rounded), layout in product((("fp16", 300, math.inf), ("bf16", 17, 288)), LAYOUTS):
        x = torch.full((2, 4, 2, 2), value, dtype=DTYPES[dtype], device=bench.device)
        x[0] *= -1
        # Without dx PyTorch would run another kernel than it does in training.
        x = x.to(memory_format=LAYOUTS[layout]).requires_grad_()
        weight = torch.ones(4, device=bench.device, requires_grad=True)
        y = torch.native_batch_norm(x, weight, torch.zeros_like(weight), None, None, True, 0.1, 1e-5)[0]
        term = float(torch.autograd.grad(y, (weight, x), x.detach())[0][0]) * value / 8
        expected = rounded if layout == "NCHW" else value**2
        yield (
            f"{dtype} {layout}",
            f"{value}^2 was summed as {term:.6g}",
            math.isclose(term, expected, rel_tol=1e-4),
        )


QUESTIONS = {
    question.__name__: question
    for question in (
        survey,
        same_as_torch,
        dispatch,
        persistent_nchw,
        conventions,
        strided_running,
        fused_limits,
        native_products,
    )
}


def ask(name: str, bench: Bench) -> None:
    torch.manual_seed(0)
    print(f"\n## {name}: {QUESTIONS[name].__doc__}\n", flush=True)
    for case, seen, expected in QUESTIONS[name](bench):
        print(
            f"{'seen' if expected is None else 'confirmed' if expected else 'SURPRISE':<9}  {case}: {seen}",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("questions", nargs="*", metavar="QUESTION", help=", ".join(QUESTIONS))
    names = parser.parse_args().questions or list(QUESTIONS)
    if unknown := [name for name in names if name not in QUESTIONS]:
        parser.error(f"unknown question {unknown[0]!r}: choose from {', '.join(QUESTIONS)}")
    path = resolve("cudnn.spatial").info()
    if "fp32" in path.unavailable:
        print(f"Nothing checked: {path.unavailable['fp32']}", file=sys.stderr)
        return EXIT_NOTHING_MEASURED
    if len(names) == 1:
        ask(names[0], Bench(torchs_cudnn(), "cuda", tuple(d for d in DTYPES if d not in path.unavailable)))
        return 0
    print({**path.libraries, "torch": torch.__version__}, flush=True)
    crashed = [name for name in names if subprocess.run([sys.executable, __file__, name]).returncode]
    print(f"\nCrashed: {', '.join(crashed) or 'none'}")
    return 1 if crashed else 0


if __name__ == "__main__":
    sys.exit(main())
