"""ONNX's normalisation operators in ONNX Runtime, on the CPU. They have no gradients."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from bnaudit.cases.case import Conventions
from bnaudit.paths.base import Alternative
from bnaudit.paths.library_bridge import Library, Prepared, library_path

ONNX_RUNTIME = Library("onnxruntime", {"onnx": "onnx", "onnxruntime": "onnxruntime"})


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


_UNOPTIMIZED = Alternative("onnxruntime.unoptimized", "Set graph_optimization_level to ORT_DISABLE_ALL")
PATHS = tuple(
    library_path(
        f"onnxruntime.{name}",
        summary,
        ONNX_RUNTIME,
        partial(prepare_onnxruntime, optimized=name != "unoptimized", after_conv=name == "after_conv"),
        layout="contiguous",
        helpers=(onnx_model,),
        # On the CPU it has no bf16 batch norm and no fp64 convolution.
        dtypes=("fp32", "fp16") if name == "after_conv" else ("fp32", "fp16", "fp64"),
        backward=False,
        title=f"ONNX Runtime {name.replace('_', ' ')}",
        alternative=_UNOPTIMIZED if name == "optimized" else None,
        in_other_ops=None if name == "after_conv" else {"params": ("cast",)},  # as those operators demand
        conventions=Conventions(biased_running_var=True, momentum_weights_old=True, fp32_scalars=True),
    )
    for name, summary in (
        ("optimized", "ONNX Runtime's operator with graph optimisation on, its default"),
        ("unoptimized", "ONNX Runtime's operator with graph optimisation off"),
        ("after_conv", "ONNX Runtime's inference, with the batch norm folded into the convolution before it"),
    )
)
