"""Learning what the arguments of an example are, by calling the reference on variations of it."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path

from bnaudit.bounds.calls import Call, Function, Tensors, argument_names, check_callable
from bnaudit.bounds.judge import Judge
from bnaudit.bounds.kernel_call import results_of
from bnaudit.bounds.module_state import ModuleState
from bnaudit.cases.recipe import RANKS
from bnaudit.errors import InputError
from bnaudit.floats.formats import parse_format
from bnaudit.norms.tensor_names import recognise
from bnaudit.paths.user.declaration import Declaration
from bnaudit.paths.user.reference.arguments import Arguments, is_float, resized
from bnaudit.paths.user.reference.axes import Axis, Shape, axes_of
from bnaudit.results.example import Example
from bnaudit.wording import one_line

_NO_WEIGHTS = ("scale", "s")  # which a quantiser divides by, so they must not be drawn as 0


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
    return tuple(tuple(each) if isinstance(each, torch.Size) else each for each in example)


def _first(slot: str, names: Iterable[str]) -> dict[str, str]:
    name = next(iter(names), None)
    return {} if name is None else {slot: name}


def _signs_of_channels(arguments: Arguments, axis: int) -> tuple[bool, ...]:
    """That an axis of x is the one that parameters lie along, the surest first."""
    own, size = arguments.axes[axis], arguments.x.shape[axis]
    tensors = [arguments.values[each.name] for each in own.followers if each.axis is not None]
    return any(tensor.numel() == size for tensor in tensors), own.step != 1, bool(tensors)


class Probe:
    """A reference with its example."""

    def __init__(self, kernel: Function, declared: Declaration) -> None:
        assert declared.reference is not None
        check_callable(kernel=kernel, reference=declared.reference)
        self.reference, self.state = declared.reference, ModuleState(kernel, declared.reference)
        example, self._is_forward_only = _example_of(declared), declared.forward_only
        self._call = Call(argument_names(self.reference, len(example)), example, {}, self.state.tensors)
        with torch.set_grad_enabled(not declared.forward_only):
            self.interface = Judge(self.reference, self.state, self._call).interface
        self.arguments = self._with_parameters(self._with_axes(self._with_inputs()))

    def forward(self, call: Call) -> Tensors:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # about sizes that we chose
            interface = replace(self.interface, differentiated=())
            return results_of(self.reference, self.state, call, interface, in_kernel=False).tensors

    def takes(self, call: Call) -> bool:
        try:
            self.forward(call.copy())
        except Exception:
            return False
        return True

    def _is_only_written(self, name: str) -> bool:
        """As an `out` buffer is."""
        results = []
        for fill in (0, 1):
            call = self._call.copy()
            call.tensors[name].detach().fill_(fill)
            results.append([tensor.float().nan_to_num() for tensor in self.forward(call).values()])
        return all(map(torch.equal, *results))

    def _with_inputs(self) -> Arguments:
        call = self._call
        leaves = {
            name + keystr(path): leaf
            for name, argument in zip(call.names, call.args, strict=True)
            for path, leaf in tree_flatten_with_path(argument)[0]
        }
        buffers = [name for name in self.interface.written if name in leaves and self._is_only_written(name)]
        inputs = [name for name, leaf in leaves.items() if is_float(leaf) and name not in buffers]
        if not inputs or (x := leaves[inputs[0]]).ndim not in RANKS or not x.numel():
            raise InputError(
                "the example's first floating-point input is x, and needs 2 to 5 axes, none empty"
            )
        if x.dtype == torch.float64:
            raise InputError("a reference is analysed in float64, so its example must be fp32, fp16 or bf16")
        alike = (name for name in inputs[1:] if leaves[name].shape == x.shape)
        # One with positive values and no negative one may be a mask.
        like_x = [name for name in alike if (leaves[name] < 0).any() or not leaves[name].any()]
        slots = {"x": inputs[0]} | _first("z", (name for name in like_x if leaves[name].dtype == x.dtype))
        slots |= _first("eps", (n for n in leaves if recognise(n) == "eps" and isinstance(leaves[n], float)))
        return Arguments(
            names=call.names,
            structure=tree_flatten(call.args)[1],
            leaves=leaves,
            state=self.state.tensors,
            is_state_shared=self.state.is_shared,
            slots=slots,
            like_x=like_x,
            buffers=buffers,
        )

    def _with_axes(self, arguments: Arguments) -> Arguments:
        own = arguments.x.detach()

        def runs(shape: Shape, axes: list[Axis]) -> bool:
            x = own
            for axis in sorted(range(own.ndim), key=lambda axis: shape[axis] / own.shape[axis]):
                x = resized(x, axis, shape[axis])
            return self.takes(replace(arguments, axes=axes).around({"x": x}))

        drawn = (arguments.slots["x"], *arguments.like_x)
        others = {name: leaf for name, leaf in arguments.leaves.items() if name not in drawn}
        found = replace(arguments, axes=axes_of(tuple(own.shape), others, runs))
        has_images = own.ndim > 2 and _signs_of_channels(found, 1) > _signs_of_channels(found, -1)
        return replace(found, channel_axis=1) if has_images else found

    def _with_parameters(self, arguments: Arguments) -> Arguments:
        """With the weight and the bias, which are drawn as a norm's are."""
        x, values, axis = arguments.x, arguments.values, arguments.axes[arguments.channel_axis]
        following = {each.name for each in axis.followers} if axis.step else set(arguments.leaves)
        following |= set(arguments.state if self.state.is_shared and not axis.step else ())
        vectors = [
            name
            for name, value in values.items()
            if name in following and is_float(value) and value.shape == (x.shape[arguments.channel_axis],)
            if value.dtype in (x.dtype, torch.float32)
            if name not in self.interface.written and name.rpartition(".")[2] not in _NO_WEIGHTS
        ]
        if found := _first("weight", (name for name in vectors if recognise(name) == "weight")):
            alike = (name for name in vectors if values[name].dtype == values[found["weight"]].dtype)
            found |= _first("bias", (name for name in alike if recognise(name) == "bias"))
        return replace(arguments, slots=arguments.slots | found)

    def _is_per_sample(self) -> bool:
        arguments, batch = self.arguments, self.arguments.axes[0]
        if batch.step != 1 or any(each.name not in arguments.buffers for each in batch.followers):
            return False
        x = resized(arguments.x.detach(), 0, 3).clone()
        x[1:] *= 3
        calls = [arguments.around({"x": part}) for part in (x, x[:1])]
        if not all(map(self.takes, calls)):
            return False
        three, one = (next(iter(self.forward(call.copy()).values())).float() for call in calls)
        return three.shape == (3, *one.shape[1:]) and torch.allclose(one, three[:1], 0.02, 1e-3)

    def example(self) -> Example:
        """What the other processes need to know of it."""
        arguments, why = self.arguments, ""
        tensors: dict[str, Tensor] = {
            s: arguments.values[n] for s, n in arguments.slots.items() if s != "eps"
        }
        if not (self.interface.differentiated and any(t.requires_grad for t in self._call.tensors.values())):
            why = "it is forward only" if self._is_forward_only else "the example asks for none"
        return Example(
            shape=tuple(arguments.x.shape),
            steps=tuple(axis.step for axis in arguments.axes),
            dtype=parse_format(arguments.x.dtype).name,
            params="cast" if tensors.get("weight", arguments.x).dtype == arguments.x.dtype else "fp32",
            names=arguments.slots,
            differentiated=tuple(slot for slot, tensor in tensors.items() if tensor.requires_grad),
            written=tuple(slot for slot, name in arguments.slots.items() if name in self.interface.written),
            is_per_sample=self._is_per_sample(),
            why_no_gradients=why,
        )
