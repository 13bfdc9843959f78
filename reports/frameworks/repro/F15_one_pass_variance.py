# The variance is computed in one pass, like E[x²] − E[x]², which cancels. This script exits 1 while the defect is there.
import sys, numpy
import os
import time
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

Prepared = tuple  # what computes the outputs, its name, and the threads that it has
RUNNING_STATISTICS = ('running_mean', 'running_var')


@lru_cache(64)
def jitted_flax(kind: str, **options: Any) -> Any:
    import jax
    from flax import linen

    layer = getattr(linen, kind)(**options)

    def step(x: Any, parameters: Any, statistics: Any, dy: Any) -> dict[str, Any]:
        def forward(x: Any, parameters: Any) -> Any:
            return layer.apply({"params": parameters, "batch_stats": statistics}, x, mutable=["batch_stats"])

        y, backward, state = jax.vjp(forward, x, parameters, has_aux=True)
        outputs = {"y": y}
        for name, statistic in state.get("batch_stats", {}).items():
            outputs[f"running_{name}"] = statistic.astype(layer.param_dtype)
        if dy is not None:
            outputs["dx"], gradients = backward(dy)
            outputs |= {{"scale": "dweight", "bias": "dbias"}[name]: g for name, g in gradients.items()}
        return outputs

    return jax.jit(step)


def prepare_flax(call: SimpleNamespace, fast_variance: bool) -> Prepared:
    threads = int(os.environ.setdefault("PJRT_NPROC", str(call.threads)))  # XLA reads it once, when it starts
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", call.dtype == "float64")
    last = tuple(range(-len(call.normalized_shape), 0))
    axes = {"reduction_axes": last, "feature_axes": last}
    kind, own = {
        "batch_norm": (
            "BatchNorm",
            {"use_running_average": not call.training, "momentum": 1 - call.momentum},
        ),
        "layer_norm": ("LayerNorm", axes),
        "rms_norm": ("RMSNorm", axes),
        "group_norm": ("GroupNorm", {"num_groups": call.groups}),
        "instance_norm": ("InstanceNorm", {}),
    }[call.op]
    step = jitted_flax(
        kind,
        epsilon=call.eps,
        dtype=call.dtype,
        param_dtype=call.parameter_dtype,
        use_scale=call.weight is not None,
        use_fast_variance=fast_variance,
        **own | ({} if call.op == "rms_norm" else {"use_bias": call.bias is not None}),
    )
    parameters = {name: v for name, v in (("scale", call.weight), ("bias", call.bias)) if v is not None}
    # Flax keeps its statistics wide, whatever param_dtype is.
    wide = "float64" if call.dtype == "float64" else "float32"
    statistics = {"mean": call.running_mean.astype(wide), "var": call.running_var.astype(wide)}
    arguments = jax.device_put((call.x, parameters, statistics if kind == "BatchNorm" else {}, call.dy))
    implementation = f"flax.linen.{kind}(use_fast_variance={fast_variance}) under jax.jit"
    return lambda: jax.block_until_ready(step(*arguments)), implementation, threads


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
    return call_library(partial(prepare_flax, fast_variance=True), call, channel_axis=-1)[0]

THREADS, ONLY_Y = 1, False
x = numpy.float64([[[[217.72596740722656]], [[-202.86849975585938]], [[244.58238220214844]], [[-210.31729125976562]]], [[[217.1597137451172]], [[-205.09475708007812]], [[243.94992065429688]], [[-212.57569885253906]]]])
weight, bias = numpy.ones(4), numpy.zeros(4)
running_mean, running_var = numpy.zeros(4), numpy.zeros(4)
dy = z = None
dtype, parameter_dtype = 'float32', 'float32'
if "--workaround" in sys.argv:
    dtype = parameter_dtype = "float64"
outputs = run(x, weight, bias, running_mean, running_var, dy, z, True, 0.1, 1e-05, dtype, parameter_dtype)
got, expected = outputs["y"][1, 0, 0, 0].item(), -0.999937631210201
print(f"y[1, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.0044 else 1)  # the most that rounding can explain
