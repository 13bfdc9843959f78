"""What each output of a batch norm is. Code asks this table, and never reads the spelling of a name."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Literal

from bnaudit.errors import choose, listed


@dataclass(frozen=True)
class Output:
    role: Literal["result", "saved", "running", "gradient"]
    step: int  # in the order of computing, so an error can spread only to a later step
    input: str = ""  # the input whose dtype it has, and without which it does not exist
    per_channel: bool = False  # one value for each channel; otherwise it has the shape of x
    statistic: Literal["mean", "variance", ""] = ""  # of the batch, that it is made from


OUTPUTS = {
    "y": Output("result", 4, "x"),
    "save_mean": Output("saved", 0, per_channel=True, statistic="mean"),
    "save_invstd": Output("saved", 2, per_channel=True, statistic="variance"),
    "running_mean": Output("running", 1, "running_mean", per_channel=True, statistic="mean"),
    "running_var": Output("running", 3, "running_var", per_channel=True, statistic="variance"),
    "dx": Output("gradient", 8, "x"),
    "dweight": Output("gradient", 7, "weight", per_channel=True),
    "dbias": Output("gradient", 6, "bias", per_channel=True),
    "dz": Output("gradient", 5, "z"),
    "x_plus_z": Output("result", -1, "z"),  # which a fused add may return beside y
}
OUTPUT_NAMES = tuple(OUTPUTS)  # in the order in which they are shown
# A user's reference names its own outputs, such as output[1], updated residual and gate.grad.
RETURNED, UPDATED, GRADIENT_SUFFIX = "output", "updated ", ".grad"


def _those(test: Callable[[Output], object]) -> tuple[str, ...]:
    return tuple(sorted((name for name in OUTPUTS if test(OUTPUTS[name])), key=lambda n: OUTPUTS[n].step))


# Each group is in the order of computing.
FULL_SIZE = _those(lambda output: not output.per_channel)
STATISTICS = _those(lambda output: output.statistic)
MEANS = _those(lambda output: output.statistic == "mean")
VARIANCES = _those(lambda output: output.statistic == "variance")
SAVED_STATISTICS = _those(lambda output: output.role == "saved")
RUNNING_STATISTICS = _those(lambda output: output.role == "running")  # these are inputs too
BACKWARD = _those(lambda output: output.role == "gradient")
GRADIENT_SUMS = _those(lambda output: output.role == "gradient" and output.per_channel)
GRADIENT_OF = {name: output.input for name, output in OUTPUTS.items() if output.role == "gradient"}


@dataclass(frozen=True)
class Matching:
    """The outputs that pass a test, whatever a reference calls them."""

    test: Callable[[str], bool]

    def __contains__(self, output: object) -> bool:
        return self.test(str(output))


EVERY = Matching(lambda output: True)
# The stages of a call, each with the outputs that an error in it can reach.
STAGES: dict[str, Container[str]] = {
    "call": EVERY,
    "statistics": tuple(name for name in OUTPUT_NAMES if name != "x_plus_z"),
    "normalisation": ("save_invstd", "y", *BACKWARD),
    "running_update": RUNNING_STATISTICS,
    "backward_sums": BACKWARD,
    "dx": Matching(lambda output: output in ("dz", "dx") or output.endswith(GRADIENT_SUFFIX)),
}


def is_of_a_reference(output: str) -> bool:
    return output.startswith((RETURNED, UPDATED)) or output.endswith(GRADIENT_SUFFIX)


def in_order(outputs: Iterable[str]) -> tuple[str, ...]:
    """Each once, as they are shown. A reference's keep their order."""
    seen = dict.fromkeys(outputs)
    return (*(name for name in OUTPUTS if name in seen), *(name for name in seen if name not in OUTPUTS))


def choose_outputs(given: object) -> tuple[str, ...]:
    """Those that a user names. Whether a reference has them shows only once it has run."""
    names = listed(given)
    return choose("output", names, in_order((*OUTPUTS, *filter(is_of_a_reference, names)))) if names else ()


def is_gradient(output: str) -> bool:
    return output in BACKWARD or output.endswith(GRADIENT_SUFFIX)


def channel_of(output: str, index: tuple[int, ...]) -> int:
    """The channel that an element of the output belongs to."""
    return index[0 if OUTPUTS[output].per_channel else 1]
