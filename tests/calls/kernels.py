"""Kernels that are right on one plain call, and wrong when they are called in some other way."""

import ctypes
import inspect
import math

import torch

import bnaudit
from bnaudit.norms.ops import NORMS


def exact(op, call):
    """PyTorch's own function in float64, on arguments by name."""
    wide = {name: t.double().contiguous() if torch.is_tensor(t) else t for name, t in call.items()}
    if not call["x"].numel():
        vectors = (wide[name].sum() for name in NORMS[op].parameters if call[name] is not None)
        return (wide["x"] * sum(vectors)).to(call["x"].dtype)
    running = [name for name in ("running_mean", "running_var") if call.get(name) is not None]
    wide |= {name: wide[name].clone() for name in running}
    # The affine step is apart, since torch's group norm has faults of its own in it.
    y = NORMS[op].function(*({**wide, "weight": None, "bias": None}[name] for name in NORMS[op].arguments))
    for name in running if call.get("training") else ():
        call[name].data.copy_(wide[name])
    along = (-1, *[1] * (y.ndim - 2)) if NORMS[op].has_channels else call["normalized_shape"]
    y = y if call["weight"] is None else y * wide["weight"].view(along)
    y = y if call.get("bias") is None else y + wide["bias"].view(along)
    if y.requires_grad:
        y.register_hook(torch.Tensor.contiguous)
    return y.to(call["x"].dtype)


def in_op(op, fault, **declared):
    """`fault` gets the op and the call's arguments by name."""

    def kernel(*arguments):
        return fault(op, dict(zip(NORMS[op].arguments, arguments, strict=True)))

    return bnaudit.kernel(kernel, op=op, name=fault.__name__, **declared)


def crashes_without_bias(op, call):
    if call["weight"] is not None:
        call["bias"].contiguous()
    return exact(op, call)


def bias_needs_weight(op, call):
    if call["weight"] is None and call["bias"] is not None:
        call["bias"] = call["bias"] * 0
    return exact(op, call)


def off_without_running_statistics(op, call):
    return exact(op, call) * (1.5 if call["x"].is_contiguous() and call["running_mean"] is None else 1)


def off_without_parameters(op, call):
    return exact(op, call) * (1.5 if call["weight"] is None and call.get("bias") is None else 1)


def merges_equal_constants(op, call):
    """As a graph optimiser does, where a new layer's bias equals the running mean that is then updated."""
    bias, mean = call["bias"], call["running_mean"]
    is_merged = not torch.is_grad_enabled() and bias is not None and mean is not None and bias.equal(mean)
    y = exact(op, call)
    return y + 0.25 if is_merged else y


def momentum_of_0_is_default(op, call):
    return exact(op, call | {"momentum": call["momentum"] or 0.1})


def backward_over_last_axis(op, call):
    y = exact(op, call)
    if len(call["normalized_shape"]) == 1:
        return y
    last = exact(op, call | {"normalized_shape": y.shape[-1:], "weight": None, "bias": None})
    return exact(op, call | {"x": call["x"].detach()}) + (last - last.detach())


def ignores_normalized_shape(op, call):
    return exact(op, call | {"normalized_shape": call["x"].shape[-1:]})


_SAVED = {}


def saves_in_one_buffer(op, call):
    """Its backward pass has the 1/std of the latest forward pass."""
    x = call["x"]
    own = _SAVED["invstd"] = 1 / x.detach().double().abs().mean().nan_to_num(1, 1).clamp(min=1e-30)
    if x.requires_grad:
        call["x"] = x.view_as(x)
        call["x"].register_hook(lambda dx: dx * (_SAVED["invstd"] / own).item())
    return exact(op, call)


class KeepsLongestBatch(torch.nn.LayerNorm):
    """It scales dweight by the share that it used of a workspace that only ever grows."""

    most = 0

    def forward(self, x):
        self.most, weight = max(self.most, x.numel()), self.weight
        if weight is not None and weight.requires_grad and x.numel():
            weight, share = weight.view_as(weight), x.numel() / self.most
            weight.register_hook(lambda dweight: dweight * share)
        call = {"x": x, "normalized_shape": self.normalized_shape, "weight": weight, "bias": self.bias}
        return exact("layer_norm", call | {"eps": self.eps})


_CASTS = {}


def caches_its_weight(op, call):
    """It keeps a copy by the tensor's identity, and so misses an optimiser's step."""
    if (weight := call["weight"]) is not None:
        if _CASTS.get("of") is not weight:
            _CASTS.update(of=weight, copy=weight.detach().clone())
        call["weight"] = _CASTS["copy"] + (weight - weight.detach())
    return exact(op, call)


class KeepsItsEvalStatistics(torch.nn.BatchNorm2d):
    """Loading a checkpoint refreshes them, and training does not."""

    kept = None

    def _load_from_state_dict(self, *arguments):
        self.kept = None
        super()._load_from_state_dict(*arguments)

    def forward(self, x):
        running = self.running_mean, self.running_var
        if not self.training:
            running = self.kept = self.kept or tuple(t.clone() for t in running)
        arguments = x, *running, self.weight, self.bias, self.training, self.momentum, self.eps
        return exact("batch_norm", dict(zip(NORMS["batch_norm"].arguments, arguments, strict=True)))


class RefreshesItsEvalStatistics(KeepsItsEvalStatistics):
    def forward(self, x):
        self.kept = None if self.training else self.kept
        return super().forward(x)


class CountsByBatchSize(torch.nn.GroupNorm):
    def forward(self, x):
        count = self.__dict__.setdefault("counts", {}).setdefault(len(x), x.numel())
        call = {"x": x, "num_groups": self.num_groups, "weight": self.weight, "bias": self.bias}
        return exact("group_norm", call | {"eps": self.eps}) * (1 if count == x.numel() else 2)


def _fused(clean_z, clean_dsum):
    def kernel(x, normalized_shape, weight, eps, *, z):
        total = x.double() + (z.nan_to_num(0, 0, 0) if clean_z else z).double()
        y = exact(
            "rms_norm", {"x": total, "normalized_shape": normalized_shape, "weight": weight, "eps": eps}
        )
        returned = total.to(x.dtype)
        if clean_dsum and returned.requires_grad:
            returned.register_hook(lambda dsum: dsum.nan_to_num(0, 0, 0))
        return y.to(x.dtype), returned

    return bnaudit.kernel(kernel, op="rms_norm", fused_add=True)


hides_nan_in_z, hides_inf_in_dsum = _fused(True, False), _fused(False, True)


class ChannelsFirst(torch.nn.Module):
    """As ConvNeXt has it."""

    def __init__(self, normalized_shape, eps=1e-6):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(normalized_shape))
        self.bias = torch.nn.Parameter(torch.zeros(normalized_shape))
        self.eps, self.normalized_shape = eps, (normalized_shape,)

    def forward(self, x):
        var, mean = torch.var_mean(wide := x.double(), 1, correction=0, keepdim=True)
        xh = (wide - mean) / torch.sqrt(var + self.eps)
        return (self.weight[:, None, None] * xh + self.bias[:, None, None]).to(x.dtype)


def _raw(tensor, start, count):
    """So many elements from a tensor's pointer on, as a kernel in C sees them."""
    address = tensor.data_ptr() + start * tensor.itemsize
    return torch.frombuffer(
        (ctypes.c_char * (count * tensor.itemsize)).from_address(address), dtype=tensor.dtype
    )


def stores_8_at_a_time(op, call):
    running = call["running_mean"]
    if call["training"] and running is not None and running.is_contiguous() and len(running) % 8:
        _raw(running, len(running), -len(running) % 8).mul_(0.9)
    return exact(op, call)


def writes_before_x(op, call):
    if call["x"].numel() % 2:
        _raw(call["x"], -1, 1).zero_()
    return exact(op, call)


def masks_by_multiplying(op, call):
    """Its last block runs on into the next row, or past the tensor."""
    x, y = call["x"], exact(op, call)
    if not x.is_contiguous() or not x.numel() or not (n := math.prod(call["normalized_shape"])) % 8:
        return y
    firsts = _raw(x, n, x.numel())[::n].detach()
    return y + (firsts * 0).view(
        *x.shape[: -len(call["normalized_shape"])], *[1] * len(call["normalized_shape"])
    )


def adds_what_follows_the_weight(op, call):
    weight = call["weight"]
    if weight is None or len(weight.flatten()) % 8 == 0 or not weight.is_contiguous():
        return exact(op, call)
    return exact(op, call) + (_raw(weight, weight.numel(), 1).item() / 100)


def spreads_nan(op, call):
    return exact(op, call) + (call["x"].detach() * 0).sum()


def hides_overflow(op, call):
    y = exact(op, call)
    if y.requires_grad:
        y.register_hook(lambda dy: dy.nan_to_num(0, 0, 0))
    return y


def stops_at_2_to_the_23_rows(op, call):
    x, y = call["x"], exact(op, call)
    rows = len(x) if NORMS[op].spans_batch else len(x) * x.shape[1]
    if rows <= 1 << 23:
        return y
    y = y.clone()
    y.data[-1] = 0
    return y


def lanes_by_batch(op, call):
    """Its 1/std is one fp32 ULP larger under 256 samples, as when those are summed in more lanes."""
    y = exact(op, call | {"x": call["x"].double()})
    return (y * (1 + 2**-23 * (len(y) < 256))).to(call["x"].dtype)


def last_bit_varies(op, call):
    _SAVED["calls"] = _SAVED.get("calls", 0) + 1
    y = exact(op, call | {"x": call["x"].double()})
    return (y * (1 + 2**-23 * (_SAVED["calls"] % 2))).to(call["x"].dtype)


def crashes_when_empty(op, call):
    call["x"].reshape(len(call["x"]), -1)
    return exact(op, call)


def garbage_when_empty(op, call):
    y = exact(op, call)
    if not y.numel() and call["weight"] is not None and call["weight"].requires_grad:
        call["weight"].register_hook(lambda dweight: dweight + 3)
    return y


# Under names such as layer_norm__spreads_nan, for a script to import.
_FAULTS = [name for name, value in globals().copy().items() if inspect.isfunction(value) and name[0] != "_"]
_PROMISES = {"lanes_by_batch": {"batch_invariant": True}, "last_bit_varies": {"deterministic": True}}
globals().update(
    {f"{op}__{n}": in_op(op, globals()[n], **_PROMISES.get(n, {})) for op in NORMS for n in _FAULTS}
)
