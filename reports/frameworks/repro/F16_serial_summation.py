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


def onnx_model(call: SimpleNamespace, after_conv: bool) -> Any:
    from onnx import helper, numpy_helper

    def declare(name: str, like: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)

    ones = np.ones_like(call.running_mean)
    ones = ones.reshape(call.normalized_shape) if call.normalized_shape[1:] else ones
    weight = ones if call.weight is None else call.weight  # ONNX requires both, but in a layer norm
    bias = 0 * ones if call.bias is None else call.bias
    constants = {"weight": weight, "bias": bias, "mean": call.running_mean, "var": call.running_var}
    outputs = {"y": call.x} | ({"running_mean": ones, "running_var": ones} if call.training else {})
    attributes = {
        "epsilon": float(call.eps),
        "momentum": 1.0 - call.momentum,
        "training_mode": int(call.training),
    }
    operator, opset, own = {
        "batch_norm": ("BatchNormalization", 15, attributes),
        "layer_norm": ("LayerNormalization", 17, {"axis": -len(call.normalized_shape)}),
        "rms_norm": ("RMSNormalization", 23, {"axis": -len(call.normalized_shape)}),
        "group_norm": ("GroupNormalization", 21, {"num_groups": call.groups}),
        "instance_norm": ("InstanceNormalization", 15, {}),
    }[call.op]
    if call.op != "batch_norm":
        has_no_bias = call.op in ("layer_norm", "rms_norm") and call.bias is None
        constants = {"weight": weight} | ({} if has_no_bias else {"bias": bias})
        outputs, attributes = {"y": call.x}, {"epsilon": float(call.eps), **own}
    inputs = ["convolved" if after_conv else "x", *constants]
    nodes = [helper.make_node(operator, inputs, list(outputs), **attributes)]
    if after_conv:  # each channel times 1 is exact, so any error comes from folding the batch norm into it
        constants["identity"] = np.ones((ones.size, *[1] * (call.x.ndim - 1)), call.dtype)
        nodes.insert(0, helper.make_node("Conv", ["x", "identity"], ["convolved"], group=ones.size))
    graph = helper.make_graph(
        nodes,
        call.op,
        [declare("x", call.x)],
        [declare(name, like) for name, like in outputs.items() if name == "y" or not call.only_y],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    # onnx's own default IR version is often newer than ONNX Runtime reads.
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8 if opset < 21 else 10
    )


def prepare_onnxruntime(call: SimpleNamespace, optimized: bool, after_conv: bool = False) -> Prepared:
    import tempfile

    import onnx
    import onnxruntime

    if after_conv and (call.training or call.x.ndim == 2):
        raise NotImplementedError("a batch norm is folded into a convolution only in eval mode, from rank 3")
    if call.dtype == "float64" != call.parameter_dtype:
        raise NotImplementedError("ONNX Runtime has no kernel for float64 data with float32 parameters")
    onnxruntime.disable_telemetry_events()
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = call.threads
    options.log_severity_level = 3  # it warns that the graph saved below suits only this CPU
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/ran.onnx"
        model = onnx_model(call, after_conv).SerializeToString()
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        ran = onnx.load(options.optimized_model_filepath).graph.node
    names = [output.name for output in session.get_outputs()]
    implementation = f"ONNX Runtime CPU: {', '.join(dict.fromkeys(node.op_type for node in ran))}"
    return (
        lambda: dict(zip(names, session.run(names, {"x": call.x}), strict=True)),
        implementation,
        call.threads,
    )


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
    return call_library(partial(prepare_onnxruntime, optimized=True, after_conv=False), call, channel_axis=1)[0]

THREADS, ONLY_Y = 1, False
x = numpy.tile(numpy.float64([[4.14426326751709], [-4.553812026977539]]), 6464)[:, :6464].reshape(2, 1, 64, 101).swapaxes(0, 1).copy()
weight, bias = numpy.ones(2), numpy.zeros(2)
running_mean, running_var = numpy.zeros(2), numpy.zeros(2)
dy = z = None
dtype, parameter_dtype = 'float32', 'float32'
if "--workaround" in sys.argv:
    dtype = parameter_dtype = "float64"
outputs = run(x, weight, bias, running_mean, running_var, dy, z, True, 0.1, 1e-05, dtype, parameter_dtype)
got, expected = outputs["y"][0, 1, 0, 0].item(), 0.0
print(f"y[0, 1, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00549 else 1)  # the most that rounding can explain
