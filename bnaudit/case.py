"""What goes into a batch-norm call, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bnaudit.arrays import Array, format_of, round_to
from bnaudit.formats import FP32, Format
from bnaudit.outputs import GRADIENT_OF, RUNNING_STATISTICS

VECTORS = ("weight", "bias", *RUNNING_STATISTICS)  # the inputs with one value for each channel
DRAWN = "_drawn_by_bnaudit"  # an attribute of a dy that is no sign of a backward pass
INPUTS = ("x", *VECTORS, "dy", "z")


@dataclass(frozen=True, eq=False)
class Case:
    """The inputs of one call. Tensors are (N, C, ...) with any strides; bfloat16 is held as uint16 bits."""

    x: Array
    weight: Array | None = None
    bias: Array | None = None
    running_mean: Array | None = None
    running_var: Array | None = None
    dy: Array | None = None  # None asks for the forward pass alone
    z: Array | None = None
    relu: bool = False  # y = relu(BN(x) + z)
    training: bool = True
    eps: float = 1e-5
    momentum: float = 0.1  # the weight of the new statistic, whatever the kernel's own convention
    storage_offsets: Mapping[str, int] = field(
        default_factory=dict
    )  # of the tensors that have one, in elements
    frozen: tuple[str, ...] = ()  # the tensors whose gradient is not asked for
    autograd: str = "enabled"  # under no_grad or inference_mode, the caller wants y alone

    @property
    def format(self) -> Format:
        return format_of(self.x)

    @property
    def channels(self) -> int:
        return int(self.x.shape[1])

    @property
    def n(self) -> int:
        return int(self.x.size // self.channels)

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


@dataclass(frozen=True)
class Conventions:
    """Where a kernel differs from PyTorch on purpose."""

    biased_running_var: bool = False
    # The kernel's own momentum argument weights the old value, so its path passes it 1 - case.momentum.
    momentum_weights_old: bool = False
    saves_variance: bool = False  # `save_invstd` holds the biased variance
    fp32_scalars: bool = False  # its interface holds eps and momentum as C floats

    def declared(self) -> dict[str, bool]:
        """Those that are set, as a run stores them."""
        return {name: True for name, chosen in vars(self).items() if chosen}

    def as_received(self, case: Case) -> Case:
        """The case with eps and momentum as the kernel gets them.

        Like any input, they are judged as rounded.
        """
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

    `arrays` is keyed by `bnaudit.outputs.OUTPUTS`, and holds only what the path offers. `running_mean` and
    `running_var` are the values after the call. None marks an output that was owed but did not come.
    """

    arrays: dict[str, Array | None]
    implementation: str = ""  # what really ran
    seconds: float | None = None  # forward and backward, without conversions and transfers
    notes: tuple[str, ...] = ()  # what else a reader should know, such as a flag that was raised


class NoBackwardError(NotImplementedError):
    """The backward pass raised NotImplementedError, which is the cause. The forward outputs are kept."""

    def __init__(self, forward: Outputs) -> None:
        super().__init__("the backward pass is not implemented")
        self.forward = forward
