"""Keras's BatchNormalization layer on TensorFlow, on the CPU."""

import os
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from bnaudit.cases.case import Conventions
from bnaudit.paths.library_bridge import Library, Prepared, library_path
from bnaudit.system.extras import install_hint

KERAS = Library("keras", {"keras": "keras", "tensorflow": "tensorflow"})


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


def _why_unavailable(dtype: str) -> str | None:
    if reason := KERAS.why_missing():
        return reason
    if (version := KERAS.versions()["keras"]).startswith("2."):  # its layer is another program altogether
        return f"needs Keras 3, not {version}; {install_hint(KERAS.extra)}"
    return None


PATHS = tuple(
    library_path(
        name,
        summary,
        KERAS,
        partial(prepare_keras, xla=xla),
        layout="channels_last",
        helpers=(keras_step,),
        conventions=Conventions(biased_running_var=True, momentum_weights_old=True),
        why_unavailable=_why_unavailable,
        title="Keras XLA" if xla else "Keras eager",
        compiles=xla,
    )
    for name, xla, summary in (
        ("keras.eager", False, "Keras's BatchNormalization on TensorFlow, one operator at a time"),
        ("keras.xla", True, "Keras's BatchNormalization on TensorFlow, compiled by XLA"),
    )
)
