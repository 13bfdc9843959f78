"""A few channels or rows of a call of one of the five norms, by torch's operator or by hand."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.casting.isolation import private_copy
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import GRADIENT_OF, RUNNING_STATISTICS
from bnaudit.paths import resolve
from bnaudit.paths.base import KernelPath
from bnaudit.paths.builtin.torch_cpu import TORCH_CPU
from bnaudit.paths.user import path_of
from bnaudit.paths.user.declaration import kernel
from bnaudit.results.workloads import Grading
from bnaudit.tracing.boundary import Formula
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.norm_layers import eps_name, held_vectors, vector_names
from bnaudit.watching.judging import is_finite, judge
from bnaudit.watching.replay.base import Replay, changed


@dataclass(frozen=True, eq=False)
class Source:
    """What a copy of a few channels does not hold."""

    device: torch.device
    layout: str
    strides: dict[str, tuple[int, ...]]  # of x, and of dy once it has come
    rank: int
    width: int
    module: nn.Module | None  # with its formula, where it is hand-written
    formula: Formula | None

    @classmethod
    def of(cls, call: CapturedCall, formula: Formula | None) -> "Source":
        x = call.x
        return cls(
            x.device,
            call.layout,
            {"x": x.stride()},
            x.ndim,
            x.shape[OPS[call.op].axis],
            call.boundary,
            formula,
        )


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """With its axes in the order of `strides`, and gaps if the last of them has any."""
    if len(strides) != tensor.ndim:
        return tensor
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    inner = tensor.permute(order).contiguous()
    inner = inner.repeat_interleave(2, -1)[..., ::2] if min(filter(None, strides), default=1) > 1 else inner
    return inner.permute([order.index(axis) for axis in range(tensor.ndim)])


class _Operator(nn.Module):
    """As torch's own layer, in any rank."""

    def __init__(self, call: CapturedCall) -> None:
        super().__init__()
        self._call, self.eps = replace(call, vectors={}), call.eps
        for name in OPS[call.op].vectors:
            (self._buffers if name in RUNNING_STATISTICS else self._parameters)[name] = call.vectors.get(name)  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        op, own = OPS[self._call.op], self._call.settings() | {"x": x, "normalized_shape": x.shape[-1:]}
        y: Tensor = op.function(*(own[n] if n in own else getattr(self, n) for n in op.arguments))
        return y


class NormReplay(Replay):
    def __init__(self, call: CapturedCall, source: Source, rounds_before_weight: bool = False) -> None:
        self._call, self._source, self._rounds = call, source, rounds_before_weight
        self._formula = source.formula or Formula(call.op)
        self._template = source.module and private_copy(source.module, None, has_users_hooks=False)
        self.x, self.op, self.layout = call.x, call.op, source.layout
        self.plain_forward = self._plain_forward(self._template) if self._template else ""

    def _plain_forward(self, layer: nn.Module) -> str:
        op, formula, names = OPS[self.op], self._formula, vector_names(layer)
        if formula.last_axes > 1:
            return ""
        own = {role: f"self.{name}.flatten().float()" for role, name in names.items()}
        own["eps"] = f"self.{eps_name(layer)}" if eps_name(layer) else repr(self._call.eps)
        own |= {role: f"self.{names[role]}.view(-1)" for role in RUNNING_STATISTICS if role in names}
        own |= {"weight": f"1 + {own['weight']}"} if formula.one_plus_weight else {}
        uses_batch = (
            "self.training" if self._call.training and "running_mean" in names else str(self._call.training)
        )
        momentum = min(self._call.momentum, 1 - self._call.momentum) or 0.1
        own |= {
            "training": uses_batch,
            "momentum": f"{momentum:g}",
            "normalized_shape": "wide.shape[-1:]",
            "x": "wide",
        }
        own["num_groups"] = "self.num_groups" if hasattr(layer, "num_groups") else "self.groups"
        arguments = ", ".join(own.get(name, "None") for name in op.arguments)
        there, back = (".movedim(1, -1)", ".movedim(-1, 1)") if self._call.is_over_channels else ("", "")
        return (
            f"def forward(self, x):\n    wide = x.float(){there}\n"
            f"    y = torch.nn.functional.{op.name}({arguments})\n"
            f"    return y{back}{'.relu()' if formula.relu else ''}.to(x.dtype)"
        )

    def _layer(self, call: CapturedCall) -> nn.Module:
        """With the call's own vectors, and so its width."""
        if self._template is None:
            return _Operator(call)
        layer, old, new = deepcopy(self._template), self._source.width, call.x.shape[OPS[self.op].axis]
        sizes = {old: new, (old,): (new,)}
        for name, value in vars(layer).items():
            if name in ("num_groups", "groups") and call.groups:
                vars(layer)[name] = call.groups
            elif type(value) in (int, tuple, torch.Size) and value in list(sizes):
                vars(layer)[name] = sizes[value]
        if eps_name(layer):
            setattr(layer, eps_name(layer), call.eps)
        held = held_vectors(layer)
        for role, name in vector_names(layer).items():
            own = held[role]  # a training call that was judged without its running statistics needs some
            vector = call.vectors.get(role, torch.ones(new, dtype=own.dtype, device=call.x.device))
            vector = (
                (vector - 1).to(own.dtype) if role == "weight" and self._formula.one_plus_weight else vector
            )
            shape = own.shape if own.numel() == len(vector) else [-1 if size > 1 else 1 for size in own.shape]
            (layer._parameters if name in layer._parameters else layer._buffers)[name] = vector.view(shape)  # type: ignore[assignment]
        return layer.train(call.training)

    def _forward(self, layer: nn.Module, x: Tensor) -> Tensor:
        given, low = x, self._call.autocast
        if self._template is not None and x.ndim != self._source.rank:  # which its code may count on
            axis = 2 if OPS[self.op].has_channels else -1
            lead = x.shape[:2] if axis == 2 else (*[1] * (self._source.rank - 2), -1)
            given = (
                x.reshape(*lead, -1, *[1] * (self._source.rank - 3))
                if axis == 2
                else x.reshape(*lead, x.shape[-1])
            )
        if self._formula.last_axes > 1 and (weight := held_vectors(layer).get("weight")) is not None:
            given = given.unflatten(-1, weight.shape)
        with torch.autocast(x.device.type, low, enabled=bool(low)):
            y = layer(given.movedim(-1, 1)).movedim(1, -1) if self._call.is_over_channels else layer(given)
        return y.reshape(x.shape)  # type: ignore[no-any-return]

    def _fresh(self, code: str) -> tuple[nn.Module, Tensor]:
        device = self._source.device
        layer = self._layer(
            replace(self._call, vectors={n: t.clone() for n, t in self._call.vectors.items()})
        )
        layer._parameters.update({n: nn.Parameter(t) for n, t in layer._parameters.items() if t is not None})
        return changed(layer.to(device), code), _laid_out(
            self.x.to(device, copy=True), self._source.strides["x"]
        )

    def attempt(self, code: str = "") -> Grading:
        call, (layer, x) = self._call, self._fresh(code)
        y, held = self._forward(layer, x.requires_grad_()), held_vectors(layer) | {"x": x}
        outputs = {"y": y, **{name: held[name] for name in RUNNING_STATISTICS if name in call.outputs}}
        wanted = {name: held[own] for name, own in GRADIENT_OF.items() if name in call.outputs}
        if wanted and call.dy is not None:
            dy = _laid_out(call.dy.to(y, copy=True), self._source.strides.get("dy", ()))
            outputs |= zip(wanted, torch.autograd.grad(y, list(wanted.values()), dy), strict=True)
        outputs = {name: t.detach().cpu().reshape(call.outputs[name].shape) for name, t in outputs.items()}
        if bad := [name for name, tensor in outputs.items() if not is_finite(tensor)]:
            return Grading("broken", None, bad[0], trouble="NaN")
        judged = judge(replace(call, outputs=outputs, boundary=self._template))
        is_usable = y.dtype in (x.dtype, call.outputs["y"].dtype)
        return judged.grading if judged and is_usable else Grading("not_run")

    @torch.no_grad()
    def statistics_after(self, steps: int, code: str) -> Tensor:
        """The running mean and variance, once the call has been made so many times."""
        layer, x = self._fresh(code)
        x = x.double() if held_vectors(layer)["running_mean"].dtype == torch.float64 else x
        for _ in range(steps):
            self._forward(layer, x)
        return (
            torch.stack([held_vectors(layer)[name].flatten() for name in RUNNING_STATISTICS]).cpu().double()
        )

    def _as_function(self, *arguments: Any) -> Tensor:
        named = dict(zip(OPS[self.op].arguments, arguments, strict=True))
        needed = (
            name for name in self._call.vectors if not (self._call.training and name in RUNNING_STATISTICS)
        )
        vectors: dict[str, Any] = {name: named.get(name) for name in needed}
        assert self._template is not None
        is_fixed = not eps_name(self._template) and not math.isclose(named["eps"], self._call.eps)
        has_others = any(named.get(name) is not None for name in ("weight", "bias") if name not in vectors)
        if is_fixed or has_others or any(vector is None for vector in vectors.values()):
            raise NotImplementedError
        x, settings = named["x"], {"eps": named["eps"], "training": named.get("training", True)}
        layer = self._layer(
            replace(self._call, x=x, vectors=vectors, groups=named.get("num_groups", 0), **settings)
        )
        return self._forward(layer, x).to(x.dtype)

    def paths(self) -> Sequence[KernelPath]:
        device, op = self._source.device, OPS[self.op]
        if self._template is None and device.type == "cpu":
            return [resolve(f"{TORCH_CPU}.{layout}") for layout in ("contiguous", "channels_last", "strided")]
        if self._template is None:
            return [replace(path_of(kernel(op.function, device=device)), isolated=False)]
        # On the CPU, and only on dense tensors, since a crash would end the user's own process.
        options: dict[str, Any] = {
            "layouts": ("contiguous", "channels_last")[: 1 + op.has_channels],
            "bias": "bias" in self._call.vectors or not op.centred,
        }
        if op.has_running:  # its own rule for updating them is not the experiments' business
            options |= {"track_running_stats": False} if self._call.training else {"modes": "eval"}
        return [path_of(kernel(self._as_function, op=self.op, rounds_before_weight=self._rounds, **options))]

    def settings(self) -> dict[str, Any]:
        call = self._call
        vector = call.vectors.get("running_mean", call.vectors.get("weight", call.x))
        return {
            "params": "cast"
            if vector.itemsize == 2
            or (
                self._template
                and call.x.itemsize == 2
                and next(self._template.parameters(), vector).itemsize == 2
            )
            else "fp32",
            "groups": call.groups,
            "training": call.training,
            "eps": call.eps,
            "weights": "normal" if "weight" in call.vectors else "absent",
            "running": "absent"
            if "running_mean" not in call.vectors
            else "zero"
            if call.training
            else "matching",
            "gradient_scale": 0
            if call.dy is None or not call.dy.any()
            else round(math.log2(call.dy.double().square().mean()) / 2),
        }
