"""What goes into a batch-norm call, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bnaudit.floats.arrays import Array, format_of, round_to
from bnaudit.floats.formats import FP32, Format
from bnaudit.norms.ops import BATCH_NORM, OPS, Grouping, grouping, split
from bnaudit.norms.outputs import GRADIENT_OF, OUTPUTS, RUNNING_STATISTICS, SAVED_STATISTICS

VECTORS = ("weight", "bias", *RUNNING_STATISTICS)  # the inputs with one value for each channel
INPUTS = ("x", *VECTORS, "dy", "z", "dsum")
GUARD = 1024  # elements in the guard zone before a tensor, and at least in the one after it
GAP_VALUE = 77.0  # around a tensor and between the elements of a sliced one, so that reading there shows
Tensor = TypeVar("Tensor", bound=Any)


@dataclass(frozen=True, eq=False, kw_only=True)
class CallSpec:
    """All of a call but its tensors."""

    op: str = BATCH_NORM
    groups: int = 0  # of a group norm
    training: bool = True
    eps: float = 1e-5
    momentum: float = 0.1  # the weight of the new statistic, whatever the kernel's own convention
    relu: bool = False  # y = relu(BN(x) + z). In the other ops, y = norm(x + z)

    def spec(self) -> dict[str, Any]:
        """These fields alone, to make another kind of call from."""
        return {each.name: getattr(self, each.name) for each in fields(CallSpec)}

    def settings(self) -> dict[str, Any]:
        """Those that the op has, under the names that `bnaudit.check` takes."""
        op, every = OPS[self.op], self.spec() | {"num_groups": self.groups}
        names = ("op", "relu", *op.arguments) if op.fuses_relu else ("op", *op.arguments)
        return {name: every[name] for name in names if name in every}


@dataclass(frozen=True, eq=False)
class Case(CallSpec):
    """The inputs of one call. Tensors are (N, C, ...) with any strides."""

    x: Array
    weight: Array | None = None
    bias: Array | None = None
    running_mean: Array | None = None
    running_var: Array | None = None
    dy: Array | None = None  # None asks for the forward pass alone
    z: Array | None = None
    storage_offsets: Mapping[str, int] = field(default_factory=dict)  # in elements, where there is one
    guards: Mapping[str, int] = field(default_factory=dict)  # the length of the guard zone after each tensor
    normalized_axes: int = 1  # the kernel is to get the last axis as so many
    sequence: str = ""  # of other calls to make on the same layer
    frozen: tuple[str, ...] = ()  # the tensors whose gradient is not asked for
    autograd: str = "enabled"  # under no_grad or inference_mode, the caller wants y alone
    layout: str = ""  # that the case is filed under. A tensor with size-1 axes can lie in two at once
    timed: bool = False  # the caller wants the time, which costs an accelerator further calls
    width: int = 0  # if set, the tensors are one copy of channels or samples that repeat up to so many
    dsum: Array | None = None  # the gradient that reaches x + z, where the kernel returns that too

    @property
    def grouping(self) -> Grouping:
        return grouping(self.op, self.x.shape, self.groups, self.training)

    @property
    def format(self) -> Format:
        return format_of(self.x)

    @property
    def channels(self) -> int:
        """The length of the weight."""
        return int(self.x.shape[OPS[self.op].axis])

    @property
    def rows(self) -> int:
        return self.grouping.rows

    @property
    def n(self) -> int:
        return self.grouping.n

    def shape_of(self, output: str) -> tuple[int, ...]:
        if not OUTPUTS[output].per_channel:
            return self.x.shape
        return (self.rows if output in SAVED_STATISTICS else self.channels,)

    def options(self) -> dict[str, Any]:
        """The op's arguments that are no tensors."""
        every = self.settings() | {"normalized_shape": split(self.channels, self.normalized_axes)}
        return {name: every[name] for name in OPS[self.op].arguments if name in every}

    def wanted_gradients(self) -> dict[str, str]:
        """The gradients that the call asks for, each with its tensor."""
        if self.dy is None or self.autograd != "enabled":
            return {}
        return {
            g: name for g, name in GRADIENT_OF.items() if name in self.tensors() and name not in self.frozen
        }

    def with_tensors(self, tensors: Mapping[str, Any]) -> "Case":
        return replace(self, **tensors)

    def tensors(self) -> dict[str, Array]:
        return {name: tensor for name in INPUTS if (tensor := getattr(self, name)) is not None}

    def samples(self, start: int, stop: int) -> "Case":
        """The same call on a part of the batch."""
        return self.with_tensors({name: t[start:stop] for name, t in self.tensors().items() if t.ndim > 1})

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """That of x in the case that this is one copy of."""
        axis, shape = self.grouping.independent_axis, self.x.shape
        return (*shape[:axis], self.width or shape[axis], *shape[axis + 1 :])

    def whole(self) -> "Case":
        """The case that this is one copy of."""
        if not self.width:
            return self
        axis = self.grouping.independent_axis
        tensors = {
            name: repeated(tensor, self.width, axis if tensor.ndim > 1 else 0)
            for name, tensor in self.tensors().items()
            if tensor.ndim > 1 or self.grouping.spans_batch
        }
        return replace(self.with_tensors(tensors), width=0)


def repeated(tensor: Array, size: int, axis: int) -> Array:
    """The tensor over and over along an axis, up to `size`."""
    whole = np.empty((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]), tensor.dtype)
    along, done = np.moveaxis(whole, axis, 0), min(tensor.shape[axis], size)
    along[:done] = np.moveaxis(tensor, axis, 0)[:done]
    while done < size:
        along[done : 2 * done] = along[: min(done, size - done)]
        done *= 2
    return whole


def first_channels(tensor: Tensor, count: int) -> Tensor:
    """Of a NumPy array or a torch tensor: (N, C, ...), or one value for each channel."""
    return tensor[:, :count] if tensor.ndim > 1 else tensor[:count]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Conventions:
    """Where a kernel differs from PyTorch on purpose."""

    biased_running_var: bool = False
    # The kernel's own momentum argument weights the old value, so its path passes it 1 - case.momentum.
    momentum_weights_old: bool = False
    saves_variance: bool = False  # `save_invstd` holds the biased variance
    fp32_scalars: bool = False  # its interface holds eps and momentum as C floats
    rounds_before_weight: bool = False  # the normalised value goes to the data's format first, as in Llama
    one_plus_weight: bool = False  # as in Gemma
    rounds_sum: bool = False  # x + z goes to the data's format, and that is normalised
    no_bias: bool = False
    overwrites_x: bool = False
    overwrites_z: bool = False
    overwrites_dy: bool = False

    def overwrites(self, tensor: str) -> bool:
        return bool(getattr(self, f"overwrites_{'dy' if tensor == 'dsum' else tensor}", False))

    def declared(self) -> dict[str, bool]:
        """Those that are set, as a run stores them."""
        return {name: True for name, chosen in vars(self).items() if chosen}

    def as_received(self, case: Case) -> Case:
        """The case with eps and momentum as the kernel gets them.

        Like any input, they are judged as rounded.
        """
        case = replace(case, bias=None) if self.no_bias else case
        if not self.fp32_scalars:
            return case
        old = self.momentum_weights_old
        momentum = 1 - _single(1 - case.momentum) if old else _single(case.momentum)
        return replace(case, eps=_single(case.eps), momentum=momentum)


def _single(value: float) -> float:
    return float(round_to(value, FP32))


@dataclass(frozen=True, eq=False)
class Outputs:
    """What a path computed.

    `arrays` is keyed by `OUTPUTS`, and holds only what the path offers. `running_mean` and `running_var`
    are the values after the call. None marks an output that was owed but did not come.
    """

    arrays: dict[str, Array | None]
    implementation: str = ""  # what really ran
    seconds: float | None = None  # forward and backward, without conversions and transfers
    notes: tuple[str, ...] = ()  # what else a reader should know, such as a flag that was raised
    one_copy: bool = False  # of a case with a `width`: every copy had the same bits, and these are the first
    changed: tuple[str, ...] = ()  # the inputs that the call changed on its device
    overrun: tuple[str, ...] = ()  # and where it wrote outside them, as in "next to x"
    # The lesser outputs that a reference differentiates and the kernel does not, if the call shows that.
    constant: frozenset[str] | None = None


class Expected(NamedTuple):
    """What a user's reference gives for an output that is off."""

    exact: Array
    allowance: Array
    pattern: str
    kind: str  # of that pattern


class CallSource(NamedTuple):
    """Python that leaves the arguments of a kernel with a reference in `example`."""

    lines: list[str]
    variables: dict[str, str]  # that hold the tensors, by their names
    gradients: dict[str, str]  # likewise for what reaches each differentiable output
    data: bytes | None  # an .npz that the lines read


class RejectedCallError(RuntimeError):
    """A library rejected a call that it documents as valid. Nothing ran, so the process is unharmed."""


class SignatureError(TypeError):
    """A kernel cannot be called, or its result read, as it is declared. The message gives the fix."""


class AuditLimitError(NotImplementedError):
    """bnaudit, or Triton's interpreter, cannot run or read this call. That says nothing of the kernel."""


class NoBackwardError(NotImplementedError):
    """The backward pass raised NotImplementedError, which is the cause. The forward outputs are kept."""

    def __init__(self, forward: Outputs) -> None:
        super().__init__("the backward pass is not implemented")
        self.forward = forward
