"""OpenVINO's BatchNormInference on the CPU, with constant weights. It needs `pip install openvino`.

bnaudit sweep --kernel examples/openvino_op.py:batch_norm --preset quick
"""

import os

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # it reports each import

import numpy as np
import openvino as ov
from openvino import opset15 as ops

import bnaudit

core = ov.Core()
dtypes = ["fp32", *["bf16"] * ("BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"))]


def tensor_of(array):
    tensor = ov.Tensor(ov.Type.f32 if array.dtype == np.float32 else ov.Type.bf16, array.shape)
    tensor.data.view(array.dtype)[:] = array
    return tensor


@bnaudit.kernel(arrays="numpy", modes="eval", requires="parameters", dtypes=dtypes, params="cast")
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    given, *vectors = map(tensor_of, (x, weight, bias, running_mean, running_var))
    data = ops.parameter(x.shape, given.element_type)
    model = ov.Model(ops.batch_norm_inference(data, *map(ops.constant, vectors), eps), [data])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": given.element_type})
    return compiled(given)[0].view(x.dtype)
