"""The tensors of a right call, made without bnaudit."""

import numpy as np
import torch
import torch.nn.functional as F
from bnaudit_reference import float64

from bnaudit.cli import run
from bnaudit.floats.arrays import decode, encode, format_of

SHAPE = (4, 3, 5, 6)
ALL_OUTPUTS = ["y", "save_mean", "save_invstd", "running_mean", "running_var", "dx", "dweight", "dbias"]
SHAPED_LIKE = {"y": "x", "dx": "x", "dz": "x", "dweight": "weight", "dbias": "bias"}


def torch_call(shape=SHAPE, dtype=torch.float32, training=True, eps=1e-5, momentum=0.1, fused=False):
    """torch's float64 batch norm, rounded once. Per-channel tensors of 16-bit data are fp32."""
    generator = torch.Generator().manual_seed(0)
    wide = torch.promote_types(dtype, torch.float32)

    def drawn(size, to):
        return torch.randn(size, generator=generator, dtype=torch.float64).to(to).double()

    x, dy, z = (drawn(shape, dtype) for _ in range(3))
    weight, bias, mean, var = (drawn(shape[1], wide) for _ in range(4))
    inputs = {"x": x, "weight": weight, "bias": bias, **({"z": z} if fused else {})}
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    new_mean, new_var = mean.clone(), var.abs()
    y = F.batch_norm(x, new_mean, new_var, weight, bias, training, momentum, eps)
    y = F.relu(y + z) if fused else y
    axes = (0, *range(2, x.ndim))
    saved = {"save_mean": x.mean(axes), "save_invstd": (x.var(axes, correction=0) + eps).rsqrt()}
    tensors = {
        **inputs,
        "running_mean": mean,
        "running_var": var.abs(),
        "dy": dy,
        "y": y,
        "new_running_mean": new_mean,
        "new_running_var": new_var,
        **{f"d{name}": grad for name, grad in zip(inputs, torch.autograd.grad(y, leaves, dy), strict=True)},
        **(saved if training else {}),
    }
    return {name: t.detach().to(dtype if t.ndim > 1 else wide) for name, t in tensors.items()}


def numpy_call(*arguments, **options):
    return {name: tensor.numpy() for name, tensor in torch_call(*arguments, **options).items()}


def answer_to(given, **conventions):
    """A right batch norm that knows nothing but what a case's files say."""
    axis = int(given["channel_axis"])
    arrays = {name: decode(array) for name, array in given.items() if array.ndim}
    arrays = {name: np.moveaxis(a, axis, 1) if a.ndim > 1 else a for name, a in arrays.items()}
    settings = {name: given[name].item() for name in ("training", "relu", "eps", "momentum")}
    for name, values in float64.batch_norm(**arrays, **settings, **conventions).items():
        if not name.startswith("save"):
            stored = encode(values, format_of(given[SHAPED_LIKE.get(name, name)]))
            name = f"new_{name}" if name.startswith("running") else name
            yield name, np.moveaxis(stored, 1, axis) if stored.ndim > 1 else stored


def only(tensors, *names):
    return {name: tensors[name] for name in names}


def each(tensors, change, vectors=False):
    """With a change to the full-size tensors, or to the per-channel ones."""
    return {name: change(t) if (t.ndim == 1) == vectors else t for name, t in tensors.items()}


def channels_last(tensors):
    return each(tensors, lambda array: np.ascontiguousarray(np.moveaxis(array, 1, -1)))


def command(*arguments):
    return run([str(argument) for argument in arguments])
