"""Each library called as its own documentation shows, with none of the paths' code.

A finding that these reproduce is the library's, and not the adapter's. They use the layer classes and a loss
where the paths use functions and vector-Jacobian products, so the two are unlikely to share a mistake.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from bnaudit.cases.case import Outputs
from bnaudit.floats.arrays import decode, format_of
from bnaudit.paths import resolve


def _typed(array):

    return np.array(array, order="C")


def _last(array):
    return _typed(np.moveaxis(array, 1, -1))


def _first(tensor):
    return np.moveaxis(np.array(tensor), -1, 1)


def _parameter_dtype(case):
    vectors = [t for t in (case.weight, case.running_mean, case.x) if t is not None]
    return format_of(vectors[0]).long_name


def flax(case, **options):
    import flax.linen as nn
    import jax

    jax.config.update("jax_enable_x64", case.format.name == "fp64")
    x, dy = _last(case.x), _last(case.dy)
    parameters = {k: _typed(t) for k, t in (("scale", case.weight), ("bias", case.bias)) if t is not None}
    layer = nn.BatchNorm(
        not case.training, momentum=1 - case.momentum, epsilon=case.eps, dtype=x.dtype,
        param_dtype=_parameter_dtype(case), use_scale="scale" in parameters, use_bias="bias" in parameters,
        **options,
    )  # fmt: skip
    statistics = layer.init(jax.random.key(0), x)["batch_stats"]
    if case.running_mean is not None:
        kept_as = np.promote_types(statistics["mean"].dtype, "float64" if x.itemsize == 8 else "float32")
        statistics = {k: decode(getattr(case, f"running_{k}")).astype(kept_as) for k in ("mean", "var")}

    def loss(x, parameters, statistics, dy):
        y, state = layer.apply({"params": parameters, "batch_stats": statistics}, x, mutable=["batch_stats"])
        return (y * dy).sum(), (y, state["batch_stats"])

    step = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    (dx, gradients), (y, statistics) = step(x, parameters, statistics, dy)
    running = {f"running_{k}": np.array(v).astype(layer.param_dtype) for k, v in statistics.items()}
    vectors = {
        {"scale": "dweight", "bias": "dbias"}[k]: gradient for k, gradient in gradients.items()
    } | running
    return {"y": _first(y), "dx": _first(dx), **vectors}


def keras(case, xla):
    import keras
    import tensorflow as tf

    x, dy = tf.constant(_last(case.x)), tf.constant(_last(case.dy))
    center, scale = case.bias is not None, case.weight is not None
    policy = ("" if _parameter_dtype(case) == x.dtype.name else "mixed_") + x.dtype.name
    layer = keras.layers.BatchNormalization(-1, 1 - case.momentum, case.eps, center, scale, dtype=policy)
    layer(x)
    names = {
        "gamma": "weight",
        "beta": "bias",
        "moving_mean": "running_mean",
        "moving_variance": "running_var",
    }
    for variable in layer.weights:
        if (given := getattr(case, names[variable.name])) is not None:
            variable.assign(_typed(given))

    def step(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=case.training)
            loss = tf.reduce_sum(y * dy)
        return y, tape.gradient(loss, [x, *layer.trainable_weights])

    y, (dx, *others) = (tf.function(step, jit_compile=True) if xla else step)(x, dy)
    running = {"running_mean": layer.moving_mean, "running_var": layer.moving_variance}
    return {
        "y": _first(y),
        "dx": _first(dx),
        **dict(zip((f"d{names[each.name]}" for each in layer.trainable_weights), others, strict=True)),
        **running,
    }


def onnx_runtime(case, optimized=True, after_conv=False, disabled=()):
    import onnx
    import onnx.parser
    import onnxruntime

    x, channels, kept_as = _typed(case.x), case.channels, _parameter_dtype(case)
    spelled = {"float16": "float16", "float32": "float", "float64": "double"}
    tensor, vector = f"{spelled[x.dtype.name]}{list(x.shape)}", f"{spelled[kept_as]}[{channels}]"
    declared, results = ("", "") if not case.training else (f", {vector} rm, {vector} rv", ", rm, rv")
    declared = declared if case.autograd == "enabled" else ""  # a caller who wants only y
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 15]>
        bn ({tensor} x) => ({tensor} y{declared}) {{
            {f"c = Conv <group = {channels}> (x, k)" if after_conv else ""}
            y{results} = BatchNormalization <epsilon = {case.eps:.17e}, momentum = {1 - case.momentum:.17e},
                training_mode = {case.training:d}> ({"c" if after_conv else "x"}, w, b, m, v)
        }}""")
    given = (case.weight, case.bias, case.running_mean, case.running_var)
    for name, value, default in zip("wbmv", given, (1, 0, 0, 1), strict=True):
        value = np.full(channels, default, kept_as) if value is None else _typed(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    if after_conv:
        ones = np.ones((channels, 1) + (1,) * (x.ndim - 2), x.dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(ones, "k"))
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, disabled_optimizers=disabled)
    return dict(zip(("y", "running_mean", "running_var"), session.run(None, {"x": x}), strict=False))


def paddle(case, channels_last):
    import paddle

    there, back = (_last, _first) if channels_last else (_typed, np.array)
    image = {2: "L", 3: "L", 4: "HW", 5: "DHW"}[case.x.ndim]
    kind = getattr(paddle.nn, f"BatchNorm{len(image)}D")
    paddle.set_default_dtype(case.format.long_name)
    layer = kind(
        case.channels,
        1 - case.momentum,
        case.eps,
        *(False if vector is None else None for vector in (case.weight, case.bias)),
        f"N{image}C" if channels_last else f"NC{image}",
    )
    paddle.set_default_dtype("float32")
    names = {"weight": "weight", "bias": "bias", "_mean": "running_mean", "_variance": "running_var"}
    for own, name in names.items():
        if (given := getattr(case, name)) is not None:
            getattr(layer, own).set_value(_typed(given))
    layer.train() if case.training else layer.eval()
    x = paddle.to_tensor(there(case.x), stop_gradient=False)
    y = layer(x)
    (y * paddle.to_tensor(there(case.dy))).sum().backward()
    outputs = {"y": back(y), "dx": back(x.grad), "running_mean": layer._mean, "running_var": layer._variance}
    return outputs | {f"d{n}": getattr(layer, n).grad for n in ("weight", "bias") if n in case.tensors()}


def torch_compile(case):
    import ml_dtypes
    import torch

    def there(array):  # with the same strides, since Inductor compiles for them
        dtype = getattr(torch, format_of(array).long_name)
        strides = [stride // array.itemsize for stride in array.strides]
        return torch.empty_strided(array.shape, strides, dtype=dtype).copy_(torch.tensor(decode(array)))

    def back(tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        return tensor.detach().double().numpy().astype(getattr(ml_dtypes, name, name))

    kind = getattr(torch.nn, f"BatchNorm{max(case.x.ndim - 2, 1)}d")
    layer = kind(
        case.channels, case.eps, case.momentum, case.weight is not None, case.running_mean is not None
    )
    layer.to(getattr(torch, _parameter_dtype(case))).train(case.training)
    layer.load_state_dict({k: there(t) for k, t in case.tensors().items() if t.ndim == 1}, strict=False)
    x = there(case.x).requires_grad_()
    torch.compiler.reset()
    y = torch.compile(layer, fullgraph=True)(x)
    assert "Compiled" in type(y.grad_fn).__name__
    y.backward(there(case.dy))
    outputs = {"y": y, "dx": x.grad, **{f"d{name}": p.grad for name, p in layer.named_parameters()}}
    return {name: back(t) for name, t in (outputs | dict(layer.named_buffers())).items() if t.ndim}


DIRECT = {
    "flax.fast_variance": flax,
    "flax.two_pass": partial(flax, use_fast_variance=False),
    "keras.eager": partial(keras, xla=False),
    "keras.xla": partial(keras, xla=True),
    "onnxruntime.optimized": onnx_runtime,
    "onnxruntime.unoptimized": partial(onnx_runtime, optimized=False),
    "onnxruntime.after_conv": partial(onnx_runtime, after_conv=True),
    "paddle.nchw": partial(paddle, channels_last=False),
    "paddle.nhwc": partial(paddle, channels_last=True),
    "torch.compile.cpu": torch_compile,
}


def direct_path(name, **options):
    """The path of that name, but calling its library through this module."""

    def run(case):
        arrays = {key: t if t is None else np.array(t) for key, t in DIRECT[name](case, **options).items()}
        if case.running_mean is None:
            arrays = {key: array for key, array in arrays.items() if not key.startswith("running")}
        return Outputs(arrays)

    return replace(resolve(name), name=f"direct.{name}", run=run)
