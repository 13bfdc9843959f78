# An empty batch gives a wrong result. This script exits 1 while the defect is there.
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
def keras_step(shape: tuple[int, ...], training: bool, xla: bool, **options: Any) -> tuple[Any, Any]:
    import keras
    import tensorflow as tf

    layer = keras.layers.BatchNormalization(**options)
    layer.build(shape)

    def step(x: Any, dy: Any) -> dict[str, Any]:
        parameters = {"dweight": layer.gamma, "dbias": layer.beta}
        leaves = {"dx": x} | {name: each.value for name, each in parameters.items() if each is not None}
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=training)
        outputs = {
            "y": y,
            "running_mean": layer.moving_mean.value,
            "running_var": layer.moving_variance.value,
        }
        return outputs if dy is None else outputs | tape.gradient(y, leaves, dy)

    return layer, tf.function(step, jit_compile=True, autograph=False) if xla else step


def prepare_keras(call: SimpleNamespace, xla: bool) -> Prepared:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import keras
    import tensorflow as tf

    if keras.backend.backend() != "tensorflow":
        raise NotImplementedError(f"this process has already loaded Keras on {keras.backend.backend()}")
    if call.dtype == "float64" != call.parameter_dtype:
        raise NotImplementedError("Keras has no policy for float64 data with float32 parameters")
    tf.get_logger().setLevel("ERROR")  # or it warns that each shape is traced anew
    try:
        tf.config.threading.set_intra_op_parallelism_threads(call.threads)
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        pass  # TensorFlow has started, and keeps its first settings
    layer, step = keras_step(
        call.x.shape,
        call.training,
        xla,
        momentum=1 - call.momentum,
        epsilon=call.eps,
        scale=call.weight is not None,
        center=call.bias is not None,
        dtype=call.dtype if call.dtype == call.parameter_dtype else f"mixed_{call.dtype}",
    )
    layer.set_weights(
        [v for v in (call.weight, call.bias, call.running_mean, call.running_var) if v is not None]
    )
    x, dy = tf.constant(call.x), None if call.dy is None else tf.constant(call.dy)
    implementation = f"keras.layers.BatchNormalization on TensorFlow, {'XLA' if xla else 'eager'}"
    return lambda: step(x, dy), implementation, tf.config.threading.get_intra_op_parallelism_threads()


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
    return call_library(partial(prepare_keras, xla=True), call, channel_axis=-1)[0]

THREADS, ONLY_Y = 1, False
x = numpy.float64([[[[-0.2366773784160614]], [[-0.1941821426153183]], [[0.13279426097869873]], [[2.097506046295166]]], [[[-0.8029303550720215]], [[-2.420438051223755]], [[-0.4996609091758728]], [[-0.16090266406536102]]]])
weight, bias = numpy.ones(4), numpy.zeros(4)
running_mean, running_var = numpy.zeros(4), numpy.zeros(4)
x = x[:0]
dy = z = None
dtype, parameter_dtype = 'float32', 'float32'
outputs = run(x, weight, bias, running_mean, running_var, dy, z, True, 0.1, 1e-05, dtype, parameter_dtype)
got, expected = outputs["running_mean"][0].item(), 0.0
print(f"running_mean[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0 else 1)  # the most that rounding can explain
