"""The options of a model's audit, checked before anything is loaded."""

import math
from dataclasses import dataclass

from bnaudit.errors import InputError, choose, listed
from bnaudit.floats.formats import parse_dtypes
from bnaudit.norms.ops import NORMS

CHOICES = ("cast", "bn_fp32", "autocast", "ops", "folded")
ALWAYS_RUN = CHOICES[:2]  # the advice rests on these
DEFAULT_OPERATORS = ("conv1d", "conv2d", "conv3d", "linear")
DEFAULT_BATCH = 16
LARGEST_BATCH = 1 << 28  # elements of input; the float64 activations of a larger one fit in no memory


@dataclass(frozen=True)
class AuditRequest:
    dtypes: tuple[str, ...]
    train: bool | None  # None: on the first batch, if the model can train
    policies: tuple[str, ...]  # those that the bounds apply to
    operators: tuple[str, ...]  # as the user named them; empty for the default
    advise: bool
    steps: int
    max_error: float | None
    max_accuracy_drop: float | None
    batch_size: int | None
    samples: int | None
    input_shape: tuple[int, ...]
    native: bool
    seed: int
    threads: int
    op: str = ""  # or else every norm that the model has

    def __post_init__(self) -> None:
        counts = {"steps": self.steps, "threads": self.threads}
        optional = {"batch size": self.batch_size, "samples": self.samples}
        for name, count in (counts | {n: each for n, each in optional.items() if each is not None}).items():
            if not isinstance(count, int) or count < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {count!r}")
        for name, bound in (("error", self.max_error), ("accuracy drop", self.max_accuracy_drop)):
            if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
                raise InputError(
                    f"the bound on the {name} must be a finite number of at least 0, not {bound!r}"
                )
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**62:
            raise InputError(f"the seed must be a whole number from 0 to 2^62, not {self.seed!r}")
        if (size := self.batch_size or DEFAULT_BATCH) * math.prod(self.input_shape) > LARGEST_BATCH:
            raise InputError(f"a batch of {size} x {self.input_shape} is over the limit of 2^28 elements")
        if "fp64" in self.dtypes:
            raise InputError("the float64 model is the reference; choose from fp16, bf16 and fp32")

    @property
    def is_bounded(self) -> bool:
        return self.max_error is not None or self.max_accuracy_drop is not None

    @property
    def ops(self) -> tuple[str, ...]:
        return (self.op,) if self.op else tuple(NORMS)


def parse_formats(given: object) -> tuple[str, ...]:
    return parse_dtypes(given) or ("fp16",)


def parse_operators(given: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.lower().rpartition(".")[2] for name in listed(given) if name))


def parse_policies(given: object, operators: tuple[str, ...]) -> tuple[str, ...]:
    names = [name.lower() for name in listed(given)] + (["ops"] if operators else [])
    chosen = choose("policy", names or list(ALWAYS_RUN), (*CHOICES, "all"))
    return CHOICES if "all" in chosen else chosen


def parse_shape(given: object) -> tuple[int, ...]:
    text = ",".join(listed(given)).lower().replace("x", ",").replace("×", ",").strip("()[] ,")
    sizes = text.replace(",", " ").split()
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise InputError(f"an input shape is one sample's sizes, such as 3,224,224; not {given!r}")
    return tuple(map(int, sizes))
