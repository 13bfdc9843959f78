# Long sums lose digits, since they use too few accumulators. This script exits 1 while the defect is there.
import sys, numpy
import os
import time
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

Prepared = tuple  # what computes the outputs, its name, and the threads that it has
RUNNING_STATISTICS = ('running_mean', 'running_var')


def import_paddle() -> Any:
    import warnings

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache")
        import paddle

    paddle.disable_signal_handler()  # or it reports every SIGTERM as a crash of its own
    return paddle


def paddle_tensors(paddle: Any, call: SimpleNamespace, gpu: bool) -> dict[str, Any]:
    tensors = {}
    for name in ("x", "weight", "bias", "running_mean", "running_var", "dy", "z"):
        if (array := getattr(call, name)) is not None:
            # Shared memory shows a kernel's writes to an input. But Paddle's sums depend on alignment, so it
            # must be aligned as Paddle's own is.
            shared = not gpu and array.ctypes.data % 64 == 0
            place = paddle.CUDAPlace(0) if gpu else paddle.CPUPlace()
            tensors[name] = paddle.Tensor(value=array, place=place, zero_copy=shared)
            tensors[name].stop_gradient = call.dy is None or name in ("running_mean", "running_var", "dy")
    return tensors


def with_gradients(paddle: Any, outputs: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    if "dy" not in tensors:
        return outputs
    names = [name for name in ("x", "weight", "bias", "z") if name in tensors]
    gradients = paddle.grad(outputs["y"], [tensors[name] for name in names], tensors["dy"])
    return outputs | {f"d{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


def prepare_paddle(call: SimpleNamespace, data_format: str) -> Prepared:
    paddle = import_paddle()
    if call.dtype != call.parameter_dtype:
        raise NotImplementedError("Paddle's CPU kernel wants its parameters in the data's dtype")
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(call.threads)
    tensors = paddle_tensors(paddle, call, gpu=False)
    running = {name: tensors[name] for name in ("running_mean", "running_var")}

    def compute() -> dict[str, Any]:
        y = paddle.nn.functional.batch_norm(
            tensors["x"],
            running["running_mean"],
            running["running_var"],
            tensors.get("weight"),
            tensors.get("bias"),
            training=call.training,
            momentum=1.0 - call.momentum,
            epsilon=call.eps,
            data_format=data_format,
        )
        return with_gradients(paddle, {"y": y, **running}, tensors)

    return compute, f"paddle.nn.functional.batch_norm, {data_format}", call.threads


def call_library(
    prepare: Any, call: SimpleNamespace, channel_axis: int
) -> tuple[dict[str, Any], str, int, float]:
    """Give a library the same values in its own layout, and bring its outputs back to (N, C, ...)."""
    if call.dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)
    for name in ("x", "dy", "z"):
        if (tensor := getattr(call, name)) is not None:
            setattr(call, name, np.ascontiguousarray(np.moveaxis(tensor, 1, channel_axis), call.dtype))
    call.weight, call.bias = (
        v if v is None else np.asarray(v, call.parameter_dtype) for v in (call.weight, call.bias)
    )
    axis = -1 if call.op in ("layer_norm", "rms_norm") else channel_axis
    tracked, ones = call.running_mean is not None, np.ones(call.x.shape[axis])
    if call.weight is None and call.bias is None and not tracked:
        call.parameter_dtype = call.dtype
    # Every one of these libraries requires running statistics.
    statistics = (call.running_mean, call.running_var) if tracked else (0 * ones, ones)
    call.running_mean, call.running_var = (np.array(v, call.parameter_dtype) for v in statistics)
    shape, sizes = call.x.shape, call.normalized_shape
    for name in ("x", "dy", "weight", "bias") if sizes[1:] else ():
        if (tensor := getattr(call, name)) is not None:
            setattr(call, name, tensor.reshape(*tensor.shape[:-1], *sizes))
    compute, implementation, threads = prepare(call)
    start = time.perf_counter()
    computed = compute()
    seconds = time.perf_counter() - start
    wanted = [name for name in computed if tracked or name not in RUNNING_STATISTICS]
    missing = {name: None for name in wanted if computed[name] is None}
    wanted = [name for name in wanted if name not in missing]
    outputs = {name: np.asarray(computed[name]).copy() for name in wanted}  # the library may reuse its memory
    if sizes[1:]:
        outputs = {name: t.reshape(shape if t.ndim > len(sizes) else -1) for name, t in outputs.items()}
    outputs = {name: np.moveaxis(t, channel_axis, 1) if t.ndim > 1 else t for name, t in outputs.items()}
    return outputs | missing, implementation, threads, seconds


def run(x, weight, bias, running_mean, running_var, dy, z, training, momentum, eps, dtype, parameter_dtype):
    call = SimpleNamespace(**locals(), threads=globals().get("THREADS", 1))
    call.only_y = globals().get("ONLY_Y", False)
    call.op, call.groups = globals().get("OP", ("batch_norm", 0))
    call.normalized_shape = globals().get("NORMALIZED_SHAPE", x.shape[-1:])
    return call_library(partial(prepare_paddle, data_format='NHWC'), call, channel_axis=-1)[0]

THREADS, ONLY_Y = 1, False
x = numpy.tile(numpy.float64([[446387.25]]), 1024)[:, :1024].reshape(1, 1024).swapaxes(0, 1).copy()
x[0, 0] = 447387.59375
weight, bias = numpy.ones(1), numpy.zeros(1)
running_mean, running_var = numpy.zeros(1), numpy.zeros(1)
dy = z = None
dtype, parameter_dtype = 'float32', 'float32'
if "--workaround" in sys.argv:
    dtype = parameter_dtype = "float64"
outputs = run(x, weight, bias, running_mean, running_var, dy, z, True, 0.1, 1e-05, dtype, parameter_dtype)
got, expected = outputs["y"][0, 0].item(), 31.98437101963153
print(f"y[0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.121 else 1)  # the most that rounding can explain
