"""MLX's BatchNorm, forward and backward. It needs `pip install 'mlx[cpu]'`.

bnaudit sweep --kernel examples/mlx_layer.py:batch_norm --dtype fp16 --preset quick
"""

import mlx.core as mx
import numpy as np
from mlx import nn

import bnaudit


def layer_of(x, running_mean, running_var, weight, bias, training, momentum, eps):
    layer = nn.BatchNorm(x.shape[-1], eps, momentum, weight is not None, running_mean is not None)
    vectors = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    return layer.update({name: mx.array(v) for name, v in vectors.items() if v is not None}).train(training)


def to_numpy(array, like):  # by way of fp32, since MLX cannot hand bf16 to NumPy
    return np.asarray(array.astype(mx.float32)).astype(like.dtype)


def backward(dy, x, *others):
    layer = layer_of(x, *others)
    _, (of_layer, dx) = mx.value_and_grad(lambda p, x: (layer.update(p)(x) * mx.array(dy)).sum(), (0, 1))(
        layer.trainable_parameters(), mx.array(x)
    )
    return to_numpy(dx, x), *(
        to_numpy(of_layer[k], others[2]) if of_layer else None for k in ("weight", "bias")
    )


@bnaudit.kernel(arrays="numpy", backward=backward, channel_axis=-1, ranks=(2, 3, 4), dtypes="fp32,fp16,bf16")
def batch_norm(x, running_mean, running_var, *others):
    layer = layer_of(x, running_mean, running_var, *others)
    y = layer(mx.array(x))
    if running_mean is not None:
        running_mean[:], running_var[:] = (
            to_numpy(layer[k], running_mean) for k in ("running_mean", "running_var")
        )
    return to_numpy(y, x)  # with fp32 parameters, MLX's own y is fp32
