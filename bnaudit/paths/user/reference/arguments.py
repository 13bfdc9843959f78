"""A case as the arguments of a user's kernel. Each follows by what it is in the example."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from bnaudit.bounds.bounded import is_discrete
from bnaudit.bounds.calls import Call, Function, ModuleState, Tensors, argument_names, check_callable
from bnaudit.bounds.judge import Judge, results_of
from bnaudit.cases.case import GAP_VALUE, Case
from bnaudit.cases.recipe import RANKS
from bnaudit.errors import InputError
from bnaudit.floats.formats import parse_format
from bnaudit.norms.ops import ON_IMAGES, ON_ROWS
from bnaudit.norms.tensor_names import recognise
from bnaudit.paths.user.declaration import Declaration
from bnaudit.paths.user.reference.axes import Axis, Shape, axes_of
from bnaudit.results.example import Example
from bnaudit.wording import one_line

_NO_WEIGHTS = ("scale", "s")  # which a quantiser divides by, so they must not be drawn as 0
_JITTER = 0.2


def _example_of(declared: Declaration) -> tuple[Any, ...]:
    example = declared.example
    if callable(example):
        try:
            with torch.random.fork_rng(()):
                torch.manual_seed(0)
                example = example()
        except Exception as error:
            raise InputError(f"the example's function raises {one_line(error)}") from error
    if not isinstance(example, tuple | list):
        raise InputError(
            "the example must be a tuple of arguments, such as (x, weight), or a function that returns one; "
            f"it is a {type(example).__name__}"
        )
    return tuple(example)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and not is_discrete(value.dtype)


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Floats are picked at random, since a period could hide an index that slips. Others keep their order."""
    own = tensor.shape[axis]
    if size == own:
        return tensor
    places = torch.randint(own, (size,), generator=torch.Generator().manual_seed(axis))
    return tensor.index_select(
        axis, (places if _is_float(tensor) else torch.arange(size) % own).to(tensor.device)
    )


class Arguments:
    """`values` has each leaf of the example, and each tensor of a module, by name."""

    def __init__(self, kernel: Function, declared: Declaration) -> None:
        assert declared.reference
        check_callable(kernel=kernel, reference=declared.reference)
        self.reference, self.state = declared.reference, ModuleState(kernel, declared.reference)
        example = _example_of(declared)
        self._names = argument_names(self.reference, len(example))
        leaves, self._structure = tree_flatten_with_path(
            tuple(list(a) if isinstance(a, torch.Size) else a for a in example)
        )
        self._leaves = [self._names[path[0].idx] + keystr(path[1:]) for path, _ in leaves]  # type: ignore[attr-defined]
        self.values = dict(zip(self._leaves, (leaf for _, leaf in leaves), strict=True)) | self.state.tensors
        call = Call(self._names, example, {}, self.state.tensors)
        with torch.set_grad_enabled(not declared.forward_only):
            self.interface = Judge(self.reference, self.state, call).interface
        self._buffers = [name for name in self.interface.written if self._is_only_written(call, name)]
        inputs = [
            name for name in call.arguments if _is_float(self.values[name]) and name not in self._buffers
        ]
        if not inputs or (x := self.values[inputs[0]]).ndim not in RANKS or not x.numel():
            raise InputError(
                "the example's first floating-point input is x, which needs 2 to 5 axes, none empty"
            )
        if x.dtype == torch.float64:
            raise InputError(
                "the example is in float64, which a float64 analysis cannot judge; use fp32, fp16 or bf16"
            )
        self._x, self.device = x, str(x.device) if declared.device == "cpu" else declared.device
        alike = (name for name in inputs[1:] if self.values[name].shape == x.shape)
        # One with no negative value may be a mask.
        self.like_x = [name for name in alike if (self.values[name] < 0).any() or not self.values[name].any()]
        self.slots = {"x": inputs[0]} | self._first(
            "z", [n for n in self.like_x if self.values[n].dtype == x.dtype]
        )
        others = {name: self.values[name] for name in self._leaves if name not in (inputs[0], *self.like_x)}
        self.op = ON_ROWS
        self._axes = axes_of(tuple(x.shape), others, self._runs)
        self.op = (
            ON_IMAGES if x.ndim > 2 and self._is_channel_axis(1) > self._is_channel_axis(-1) else ON_ROWS
        )
        self.slots |= self._vectors() | self._first(
            "eps", [n for n in others if recognise(n) == "eps" and type(others[n]) is float]
        )
        self.described = self._described(declared)

    @staticmethod
    def _first(slot: str, names: Sequence[str]) -> dict[str, str]:
        return {slot: names[0]} if names else {}

    def forward(self, call: Call) -> Tensors:
        with torch.no_grad():
            interface = replace(self.interface, differentiated=())
            return results_of(self.reference, self.state, call, interface, in_kernel=False).tensors

    def _is_only_written(self, call: Call, name: str) -> bool:
        """As an `out` buffer is."""
        results = []
        for fill in (0, 1):
            copy = call.copy()
            copy.tensors[name].detach().fill_(fill)
            results.append(self.forward(copy))
        return all(
            torch.equal(t.float().nan_to_num(), results[1][key].float().nan_to_num())
            for key, t in results[0].items()
        )

    def _is_channel_axis(self, axis: int) -> tuple[bool, bool]:
        """The signs of that, the surest first."""
        own, size = self._axes[axis], self._x.shape[axis]
        has_vector = any(f.axis is not None and self.values[f.name].numel() == size for f in own.followers)
        return has_vector, own.step != 1

    def _vectors(self) -> dict[str, str]:
        """The weight and the bias, which are drawn as a norm's are."""
        axis, size = self._axes[self.op.axis], self._x.shape[self.op.axis]
        following = {each.name for each in axis.followers}
        vectors = [
            name
            for name, value in self.values.items()
            if _is_float(value) and value.shape == (size,) and (name in following or not axis.step)
            if name not in self.interface.written and name.rpartition(".")[2] not in _NO_WEIGHTS
            if value.dtype in (self._x.dtype, torch.float32)
        ]
        found = self._first("weight", [name for name in vectors if recognise(name) == "weight"])
        dtypes = [self.values[name].dtype for name in found.values()]
        return found | self._first(
            "bias", [n for n in vectors if recognise(n) == "bias" and self.values[n].dtype in dtypes]
        )

    def _described(self, declared: Declaration) -> Example:
        weight = self.values[self.slots.get("weight", self.slots["x"])]
        why = "" if self.interface.differentiated else "no tensor of the example requires one"
        if not why and not any(
            torch.is_tensor(value) and value.requires_grad for value in self.values.values()
        ):
            why = "no tensor of the example requires one"
        return Example(
            shape=tuple(self._x.shape),
            steps=tuple(axis.step for axis in self._axes),
            dtype=parse_format(self._x.dtype).name,
            params="cast" if weight.dtype == self._x.dtype else "fp32",
            names=self.slots,
            differentiated=tuple(
                slot for slot, n in self.slots.items() if getattr(self.values[n], "requires_grad", False)
            ),
            written=tuple(slot for slot in ("x", "z") if self.slots.get(slot) in self.interface.written),
            why_no_gradients="it is forward only" if declared.forward_only else why,
        )

    @property
    def is_per_sample(self) -> bool:
        """Whether the first output of a sample depends on that sample's x, and what is like x, alone."""
        if self._axes[0].step != 1 or any(each.name not in self._buffers for each in self._axes[0].followers):
            return False
        x = _resized(self._x.detach(), 0, 3)
        x[1:] *= 3
        three, one = (
            next(iter(self.forward(self._around(t.clone(), self._axes)).values())) for t in (x, x[:1])
        )
        return one.shape == three[:1].shape != three.shape and torch.allclose(
            one.float(), three[:1].float(), 0.02, 1e-3
        )

    def _runs(self, shape: Shape, axes: list[Axis]) -> bool:
        x = self._x.detach()
        for axis, size in sorted(enumerate(shape), key=lambda pair: pair[1] / x.shape[pair[0]]):
            x = _resized(x, axis, size)
        return self.takes(self._around(x.clone(), axes))

    def takes(self, call: Call) -> bool:
        """Whether the reference does."""
        try:
            self.forward(call.copy())
        except Exception:
            return False
        return True

    def _following(self, name: str, x: Tensor, axes: list[Axis]) -> Any:
        """An argument as the example has it, but for the sizes that follow x, and the dtype."""
        value = self.values[name]
        for size, axis in zip(x.shape, axes, strict=True):
            for each in (each for each in axis.followers if each.name == name):
                value = size if each.axis is None else _resized(value, each.axis, size // each.divisor)
        if not isinstance(value, Tensor):
            return value
        value = value.detach().to(x.device, copy=True)
        if name in self._buffers:  # so that what is not written shows
            value.fill_(GAP_VALUE if is_discrete(value.dtype) else math.nan)
        elif (
            _is_float(value)
            and value.shape == (x.shape[self.op.axis],)
            and len(value.unique()) == 1 < len(value)
        ):
            noise = torch.rand(
                len(value), generator=torch.Generator().manual_seed(list(self.values).index(name))
            )
            value += (
                (noise.to(value) - 0.5) * 2 * _JITTER * (value + (value == 0))
            )  # a new layer's would hide faults
        return (
            value.to(x.dtype)
            if value.dtype == self._x.dtype
            and (value.ndim or x.itemsize > 2)
            and (value.numel() > 1 or self._x.itemsize == 2)
            else value
        )

    def _around(self, x: Tensor, axes: list[Axis], slots: dict[str, Any] | None = None) -> Call:
        given = {
            self.slots[slot]: value
            for slot, value in ({"x": x} | (slots or {})).items()
            if slot in self.slots
        }
        z = (slots or {}).get("z", x).detach()
        for at, name in enumerate(name for name in self.like_x if name not in given):
            dtype = x.dtype if self.values[name].dtype == self._x.dtype else self.values[name].dtype
            given[name] = z.flip(-1).roll(at + 1, -1).to(dtype, memory_format=torch.contiguous_format)
        every = {
            name: given[name] if name in given else self._following(name, x, axes) for name in self.values
        }
        args = tree_unflatten([every[name] for name in self._leaves], self._structure)
        return Call(self._names, args, {}, {name: every[name] for name in self.state.tensors})

    def call(self, case: Case, tensors: Tensors) -> Call:
        """`tensors` are the case's own, or another batch."""
        call = self._around(tensors["x"], self._axes, tensors | {"eps": case.eps})
        frozen = [self.slots[slot] for slot in case.frozen if slot in self.slots]
        for name, tensor in call.tensors.items():
            is_wanted = case.dy is not None and case.autograd == "enabled" and name not in frozen
            tensor.requires_grad_(is_wanted and self.values[name].requires_grad)

        def gradient(at: int, output: Tensor) -> Tensor:
            dy = tensors["dsum" if at and "dsum" in tensors else "dy"]
            if at < 1 + ("dsum" in tensors) and (output.shape, output.dtype) == (dy.shape, dy.dtype):
                return dy
            dy = tensors["dy"].flatten() if output.shape != dy.shape else dy.flatten()
            places = (torch.arange(output.numel(), device=dy.device) + at) % max(len(dy), 1)
            return (
                (dy[places] if len(dy) else dy.new_ones(output.numel())).view(output.shape).to(output.dtype)
            )

        return replace(call, gradient=gradient)
