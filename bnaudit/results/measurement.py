"""One path's errors on one case."""

import math
from collections.abc import Collection, Container, Sequence
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from bnaudit.cases.recipe import MOST_THREADS, Recipe
from bnaudit.floats.formats import Format
from bnaudit.norms.outputs import EVERY, SAVED_STATISTICS
from bnaudit.results.severity import LIMIT, VERDICT_RANKS, WRONG_SHARE, Severity, is_visible, worst_verdict
from bnaudit.system.records import Record
from bnaudit.wording import gist, joined, number

MEASURE_VERSION = 2
Threads = Annotated[int, Meta(ge=1, le=MOST_THREADS)]

# Bin i of a histogram counts errors up to ULP_BIN_EDGES[i], and above the edge before it.
ULP_BIN_EDGES = (*(2.0**k for k in range(-1, 25)), math.inf)

CEILING = 1e140  # figures stop here, so that they and the sums of their squares stay finite
_LARGE_OFFSET = 100
_FEW_ULPS = 4  # which in bf16 are already over WRONG_SHARE

DEVICE_FULL = "the case does not fit in the GPU's memory"  # a reason for declining
OF_ANOTHER_CALL = "it fails in another size or mode, which this case needs"  # another
REFUSED = "the reference itself refuses this case"  # another
# What can widen the bound from a user's reference. A measurement has these as notes.
OWN_ROUNDINGS, CANCELLATION = "the reference's own roundings to 16 bits", "cancellation or the like"
FOR_A_TIGHTER_BOUND = {
    OWN_ROUNDINGS: "compute the reference in fp32, and cast only its result",
    CANCELLATION: "try milder inputs, or a formula that subtracts no large and nearly equal values",
}

# What a kernel may declare as a requirement: the field of a measurement that says if it held, and the fault.
PROMISES = {
    "deterministic": ("repeatable", "other_bits"),
    "batch_invariant": ("batch_invariant", "batch_dependence"),
}
FAULTS = {
    "non_finite": "NaN or inf where the answer is finite",
    "shape": "the wrong shape",
    "dtype": "the wrong dtype",
    "missing": "no value",
    "changed_in_eval": "changed in eval mode",
    "single_value": "turned NaN or inf",
    "changed_input": "the call changed its input",
    "second_call": "a second identical call is off",
    "overrun": "the call wrote outside a tensor",
    "spread": "changed by a NaN or inf that it does not depend on",
    "vanished": "stays finite where its input is NaN or inf",
    "empty_batch": "is wrong for an empty batch",
    "other_bits": "identical calls give different bits",
    "batch_dependence": "a sample's bits depend on its batch",
}


def figures(*values: float) -> list[float]:
    """Round to four digits, which are all that anyone reads, and keep stored runs small."""
    if not sum(map(abs, values)) < CEILING:
        values = tuple(value if value < CEILING else CEILING for value in values)
    return list(map(float, ("%.4g " * len(values) % values).split()))


class Target(NamedTuple):
    """What a verdict is about."""

    path: str
    dtype: str
    params: str

    @property
    def chosen_params(self) -> str:
        """`params`, or nothing for fp32 and fp64 data, where there is no choice."""
        return "" if self.dtype in ("fp32", "fp64") else self.params

    @property
    def kind(self) -> "Target":
        """The dtype and params, under an empty path."""
        return self._replace(path="")

    def describe_kind(self) -> str:
        return f"{self.dtype} with {self.describe_params()}" if self.chosen_params else self.dtype

    def describe_params(self) -> str:
        return self.chosen_params and f"{self.dtype if self.params == 'cast' else self.params} parameters"

    def __str__(self) -> str:
        return f"{self.path} {self.dtype}{' (cast parameters)' if self.chosen_params == 'cast' else ''}"


class OutputError(Record, frozen=True, gc=False):
    """How far one output is from exact. Every figure is finite, and is taken over the finite elements."""

    verdict: str
    ratio: Annotated[float, Meta(ge=0)] = 0.0
    fault: str = ""  # a key of FAULTS
    size_ulps: float = 0.0  # the largest error, in ULPs of the data's format at the output's size
    share: float = 0.0  # the same as a share of that size, where it is over the limit
    elements: int = 0
    non_finite: int = 0  # NaN or inf where the answer is finite
    overflowed: int = 0  # inf, and rightly so
    ill_conditioned: int = 0
    too_wide: bool = False  # it is within the bound from a user's reference, but so would garbage be
    relative: float = 0.0  # the error's L2 norm over the answer's; a version 1 run lacks it
    rounding: float = 0.0  # the same for y's exact answer, once rounded to its format; from the sample
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: float = 0.0
    # Large tensors give these five from an even sample, whose size is the histogram's total.
    rms_abs: float = 0.0
    rms_rel: float = 0.0
    rms_ulp: float = 0.0
    bias_ulp: float = 0.0  # the mean signed error; negative is toward zero
    histogram: tuple[int, ...] = ()  # over ULP_BIN_EDGES, without trailing zeros
    # The worst element. `got` is None where it is NaN or inf.
    index: tuple[int, ...] = ()
    got: float | None = None
    exact: float | None = None

    @property
    def correctly_rounded(self) -> float:
        return self.histogram[0] / sum(self.histogram) if self.histogram else 0.0

    @property
    def has_finite(self) -> bool:
        """Whether any element is finite. If none is, the figures are 0 and mean nothing."""
        return self.elements > self.non_finite + self.overflowed

    @property
    def severity(self) -> Severity:
        return Severity.of(self.verdict, self.fault, self.ratio)

    @property
    def is_visible(self) -> bool:
        return is_visible(self.verdict, self.size_ulps)

    def is_inconclusive(self, data: Format) -> bool:
        """Whether it is far off, and sound only because on this input even garbage would be."""
        is_far = self.size_ulps > max(_FEW_ULPS, WRONG_SHARE / (2 * data.unit_roundoff))
        return self.verdict == "sound" and is_far and self.relative > WRONG_SHARE

    def exceeds(self, limit: float = LIMIT) -> bool:
        return bool(self.fault) or self.ratio > limit


def why_inconclusive(outputs: Sequence[str], offset: float, n: int) -> str:
    """`offset` is the largest |mean|/std, over n values."""
    cause = "each value is normalised on its own" if n == 1 else f"|mean|/std reaches {number(offset)}"
    if n > 1 and offset < _LARGE_OFFSET:
        cause = "the exact answer is a small difference of large terms"
    return (
        f"the input is too ill-conditioned to tell a right {joined(outputs, 'or')} from garbage: {cause}, "
        "so even a sound kernel may be this far off"
    )


class Measurement(Record, frozen=True, dict=True):
    path: str
    recipe: Recipe
    verdict: str  # one of MEASURED_VERDICTS, or `unsupported`
    outputs: dict[str, OutputError] = {}
    fault: str = ""  # of the call as a whole: a key of FAULTS
    message: str = ""  # a traceback, the reason for declining, or the detail of a fault
    digest: str = ""  # of the input bits
    threads: Threads = 1
    stage: str = "grid"  # grid, search, diagnosis, or timing, which is that of the workloads
    series: str = ""  # the part of the grid (see bnaudit.inputs.grid), or the workload
    implementation: str = ""
    notes: tuple[str, ...] = ()
    repeatable: bool = True  # a second call gave the same bits
    batch_invariant: bool = True  # any smaller batches gave each sample the same bits
    skipped_follow_up: bool = False  # since it could have told nothing after such a first call
    fatal: bool = False  # the call cost a worker its life
    at_our_limit: bool = False  # it is `unsupported` by bnaudit or an interpreter, and not by the kernel
    seconds: float | None = None  # timing stage only
    environment: str = ""  # a key of RunData.environments

    @cached_property
    def target(self) -> Target:
        return Target(self.path, self.recipe.dtype, self.recipe.params)

    @property
    def ratio(self) -> float | None:
        """The worst output's, or None where nothing finite was measured."""
        return max((e.ratio for e in self.outputs.values() if e.has_finite), default=None)

    @property
    def is_declined(self) -> bool:
        return self.verdict == "unsupported"

    @property
    def is_too_wide(self) -> bool:
        """Whether it passes, but a user's reference gave a bound that could not have failed some output."""
        return not self.exceeds() and any(error.too_wide for error in self.outputs.values())

    @property
    def output_names(self) -> Collection[str]:
        return self.outputs.keys()

    @property
    def worst_output(self) -> str | None:
        return max(self.outputs, key=lambda name: self.outputs[name].severity, default=None)

    @property
    def reason(self) -> str:
        """The line of the message that says most."""
        # A worker that dies takes the digest with it, and how it died follows whatever it printed.
        return self.message.rpartition("\n")[2] if self.fatal and not self.digest else gist(self.message)

    def with_fault(self, fault: str, message: str) -> "Measurement":
        return self.but(verdict="wrong", fault=fault, message=message)

    def with_errors(self, errors: dict[str, OutputError]) -> "Measurement":
        """In place of its own for those outputs."""
        outputs = self.outputs | errors
        return self.but(outputs=outputs, verdict=worst_verdict(error.verdict for error in outputs.values()))

    def index_in(self, output: str) -> tuple[int, ...]:
        """That of an output's worst element, in the shape that the kernel gave it."""
        index = self.outputs[output].index
        is_split = self.recipe.normalized_axes > 1 and index and output not in SAVED_STATISTICS
        return self.recipe.as_called(index) if is_split else index

    def share_in(self, output: str) -> float:
        """The largest error as a share of the output's size. If that is not stored, half of it or more."""
        error = self.outputs[output]
        return error.share or error.size_ulps * self.recipe.format.unit_roundoff

    @cached_property
    def _severity(self) -> Severity:
        return self.severity_in(self.outputs)

    def severity_in(self, outputs: Container[str] = EVERY) -> Severity:
        """The worst verdict, fault and ratio among these outputs. Trouble with the whole call is in each."""
        if outputs is EVERY:
            return self._severity
        rank, fault, ratio = -1, bool(self.fault), 0.0
        for name, error in self.outputs.items():
            if name in outputs:
                rank, ratio = max(rank, VERDICT_RANKS[error.verdict]), max(ratio, error.ratio)
                fault = fault or bool(error.fault)
        if self.fault or not self.outputs:
            return Severity.of(self.verdict, fault, ratio)
        return Severity(rank, fault, ratio)

    def exceeds(self, limit: float = LIMIT, outputs: Container[str] = EVERY) -> bool:
        """Whether this fails a check with the user's own limit, on the outputs they chose."""
        severity = self.severity_in(outputs)
        return self.verdict == "crashed" or severity.fault or severity.ratio > limit

    def to_json(self) -> dict[str, Any]:
        outputs = {name: error.changed_fields() for name, error in self.outputs.items()}
        return {**self.changed_fields(), "recipe": self.recipe.to_json(), "outputs": outputs}
