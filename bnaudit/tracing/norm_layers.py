"""Which of a model's modules may be normalisations. Only running a hand-written one tells its op."""

import re
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from bnaudit.cases.case import VECTORS
from bnaudit.norms.ops import BATCH_NORM, NORMS, OPS
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.norms.tensor_names import recognise

_EPS_NAMES = ("eps", "epsilon", "variance_epsilon")
# Many an RMS norm is called a layer norm, so a name is a sign of either.
_NAMES = {
    "layer_norm": "(?i:(layer|rms)_?norm)|AdaLN",
    "rms_norm": "(?i)(layer|rms)_?norm",
    "batch_norm": "(?i)batch_?norm",
    "group_norm": "(?i)group_?norm",
    "instance_norm": "(?i)instance_?norm",
}


@cache
def role_of(name: str) -> str | None:
    return recognise(name)


def class_name(module: nn.Module) -> str:
    """Also of a TorchScript module."""
    return str(getattr(module, "original_name", type(module).__name__))


def vector_names(module: nn.Module) -> dict[str, str]:
    """What it calls its own weight, bias and running statistics."""
    own = {name: t for name, t in {**module._parameters, **module._buffers}.items() if t is not None}
    named = {role: name for name in own if (role := role_of(name)) in VECTORS}
    if "weight" in named or held_eps(module) is None:
        return named
    # Beside an eps, one or two vectors are the weight and the bias, whatever they are called.
    learned = [name for name in module._parameters if name in own]
    is_affine = len(learned) <= 2 and all(is_vector(own[name]) for name in learned)
    unnamed = [name for name in learned if is_affine and name not in named.values()]
    return dict(zip(("weight", "bias"), unnamed, strict=False)) | named


def held_vectors(module: nn.Module) -> dict[str, Tensor]:
    own: dict[str, Any] = {**module._parameters, **module._buffers}
    return {role: own[name] for role, name in vector_names(module).items()}


def eps_name(module: nn.Module) -> str:
    return next((name for name in _EPS_NAMES if hasattr(module, name)), "")


def held_eps(module: nn.Module) -> object:
    return getattr(module, eps_name(module), None)


def is_vector(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and sum(size != 1 for size in tensor.shape) == 1


def is_batch_norm(module: nn.Module) -> bool:
    """Whether it is one of torch's, or keeps running statistics as hand-written and frozen ones do."""
    if isinstance(module, _BatchNorm | _InstanceNorm):
        return isinstance(module, _BatchNorm)
    return held_vectors(module).keys() >= set(RUNNING_STATISTICS)


def possible_ops(module: nn.Module) -> tuple[str, ...]:
    """The ops that it may compute, by its class, its tensors and its name. Other modules have none."""
    if is_batch_norm(module):
        return (BATCH_NORM,)
    for op in NORMS.values():
        if isinstance(module, tuple(getattr(nn, name) for name in op.modules)):
            return (op.name,)
    name, weight = class_name(module), held_vectors(module).get("weight")
    named = tuple(op for op, pattern in _NAMES.items() if re.search(pattern, name))
    if named and (weight is not None or next(module.children(), None) is None):
        return named
    if weight is not None and is_vector(weight) and ("norm" in name.lower() or held_eps(module) is not None):
        return tuple(op for op in NORMS if not OPS[op].spans_batch)
    return ()
