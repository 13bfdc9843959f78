"""What a model's audit finds, as plain data. A figure is inf where the result held NaN or inf."""

import math
from dataclasses import dataclass, field

from bnaudit.floats.formats import FORMATS
from bnaudit.model.request import AuditRequest
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.results import worst_verdict
from bnaudit.results.severity import Severity, is_visible
from bnaudit.results.workloads import BROKEN_ABOVE
from bnaudit.tracing.drift import FRAGILE_ROUNDOFFS
from bnaudit.wording import counted, number, percentage

POLICIES = {
    "fp32": "fp32 throughout",
    "cast": "all cast",
    "bn_fp32": "norms kept in fp32",
    "autocast": "autocast",
    "ops": "chosen operators only",
    "folded": "norms folded, then cast",
    "chosen": "chosen norms kept in fp32",
    "modules": "chosen modules kept in fp32",
}
_OUTPUTS = {
    "y": "the output",
    "dx": "the input's gradient",
    "dweight": "the weight's gradient",
    "dbias": "the bias's gradient",
}


@dataclass(frozen=True)
class KernelError:
    """One path's worst result on one layer's tensors, by the sweep's measure."""

    path: str
    layout: str
    params: str
    verdict: str
    ratio: float | None = None
    output: str = ""  # the worst, to which `max_abs` and `size_ulps` refer
    max_abs: float = 0.0
    size_ulps: float = 0.0
    y_max_abs: float = 0.0
    non_finite: bool = False
    message: str = ""  # why it declined, crashed or is wrong

    @property
    def column(self) -> tuple[str, str, str]:
        return self.path, self.layout, self.params

    @property
    def is_visible(self) -> bool:
        return is_visible(self.verdict, self.size_ulps)

    @property
    def harm(self) -> tuple[bool, int, bool, float, float]:
        """A sort key, where larger is worse. What shows in the format leads, as only that harms a model."""
        rank, is_fault, ratio = Severity.of(self.verdict, self.non_finite, self.ratio)
        return self.is_visible, rank, is_fault, self.size_ulps, ratio


@dataclass(frozen=True)
class Layer:
    """One norm's call in one format. Each figure is the worst over channels and batches."""

    name: str  # a module's later calls end in #2, #3, ...
    kind: str
    keep: tuple[str, ...]  # what to give keep_batchnorm_fp32 for it
    dtype: str
    training: bool
    eps: float
    momentum: float
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dy_strides: tuple[int, ...] | None
    layout: str
    n: int
    offset: float  # |mean| / sqrt(var + eps), of the batch
    largest: float  # |x|
    smallest_std: float
    largest_std: float
    smallest_running_var: float | None
    largest_running_var: float | None
    overflowing_inputs: int  # elements of x
    overflowing: int  # channels with a parameter or statistic that the format cannot hold
    underflowing: int  # channels whose variance is subnormal or zero in the format, and was not zero
    underflow_shift: float  # what that does to 1 / sqrt(var + eps), relatively
    stalling: int  # channels whose running statistics can stop more than STALL_LIMIT from their target
    stall_shift: float  # in standard deviations
    cast_error: float  # relative L2 error of y, with x and the layer's own tensors rounded
    kept_error: float  # the same with only x rounded
    kernels: tuple[KernelError, ...] = field(default=(), repr=False)
    kernel: str = ""  # the one that the model itself uses here
    op: str = BATCH_NORM

    @property
    def limit(self) -> float:
        """The largest error of a layer that is not fragile. Nothing is cast in fp32, so there is none."""
        return math.inf if self.dtype == "fp32" else FRAGILE_ROUNDOFFS * FORMATS[self.dtype].unit_roundoff

    @property
    def underflow_matters(self) -> bool:
        return self.underflow_shift > self.limit

    @property
    def stalls(self) -> bool:
        return self.dtype != "fp32" and self.training and self.stalling > 0

    @property
    def own_kernel_error(self) -> KernelError | None:
        """That of the kernel which the cast layer runs, if it is large and keeping the layer avoids it."""
        most_ulps = max(FRAGILE_ROUNDOFFS, BROKEN_ABOVE / FORMATS[self.dtype].unit_roundoff)
        large = {
            error.params: error
            for error in self.kernels
            if error.path == self.kernel and error.verdict == "wrong" and error.size_ulps > most_ulps
        }
        # Any other norm computes in fp32 once it is kept.
        return None if self.op == BATCH_NORM and "fp32" in large else large.get("cast")

    @property
    def is_ruined_on_arrival(self) -> bool:
        """Whether rounding x is the harm, which fp32 parameters cannot undo."""
        return self.overflowing_inputs > 0 or self.limit < self.kept_error < math.inf

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why the layer is fragile in this format; empty if it is not."""
        if self.dtype == "fp32":
            return ()
        dtype, limit = self.dtype, self.limit
        statistics = (
            (
                self.overflowing,
                f"a statistic or parameter overflows {dtype} in {counted(self.overflowing, 'channel')}",
            ),
            (
                self.underflow_matters,
                f"a variance underflows {dtype}, and eps = {self.eps:g} is too small to hide that",
            ),
            (
                self.stalls,
                f"its running statistics can stall in {dtype}, "
                f"up to {number(self.stall_shift)} std from the true ones",
            ),
        )
        reasons = [text for found, text in statistics if found]
        if self.overflowing_inputs:
            reasons.append(f"its input reaches {self.largest:.3g}, which overflows {dtype}")
        elif math.isinf(self.kept_error):
            reasons.append(f"its output overflows {dtype}")
        elif self.kept_error > limit:
            reasons.append(
                f"rounding its input to {dtype} changes y by {percentage(self.kept_error)}, "
                f"even with fp32 parameters (|mean|/std reaches {self.offset:,.0f})"
            )
        elif self.cast_error > limit:
            reasons.append(
                f"casting it changes y by {percentage(self.cast_error)}, "
                f"against {percentage(self.kept_error)} if kept"
            )
        if not reasons and (error := self.own_kernel_error):
            reasons.append(
                f"PyTorch's {dtype} CPU kernel gets {_OUTPUTS.get(error.output, error.output)} wrong, by "
                f"{percentage(error.size_ulps * FORMATS[dtype].unit_roundoff)} or more of its peak"
            )
        return tuple(reasons)

    @property
    def fragile(self) -> bool:
        return bool(self.reasons)

    @property
    def kernel_verdict(self) -> str:
        return worst_verdict(kernel.verdict for kernel in self.kernels)


@dataclass(frozen=True)
class PolicyResult:
    """One way of casting the whole model, against the float64 model."""

    policy: str  # a key of POLICIES
    detail: str = ""
    failure: str = ""  # why it did not run; it then has no figures
    error: float | None = None  # relative L2, over all batches, of the worst output tensor
    max_abs: float | None = None
    non_finite: int = 0
    agreement: float | None = None  # the share of samples with the float64 model's top class
    accuracy: float | None = None
    accuracy_drop: float | None = None  # percentage points below the float64 model
    gradient_error: float | None = None  # relative L2 over all parameters
    drift: tuple[float, ...] = ()  # of the worst running statistic after each step, in standard deviations
    drift_layer: str = ""
    kept: tuple[str, ...] = ()  # the names that keep_batchnorm_fp32 got, or for `modules` keep_fp32
    classified: int = 0  # the samples that have a top class; for a language model, the tokens
    kl_divergence: float | None = None  # of a language model, from the float64 one, in nats for each token
    perplexity: float | None = None
    kept_share: float = 0.0  # of the parameters, that stay in fp32

    @property
    def unit(self) -> str:
        return "sample" if self.kl_divergence is None else "token"

    @property
    def top(self) -> str:
        return "top class" if self.kl_divergence is None else "top token"

    @property
    def changed(self) -> int:
        """The samples whose top class is not the float64 model's."""
        return round((1 - (1.0 if self.agreement is None else self.agreement)) * self.classified)

    @property
    def same_class(self) -> str:
        return f"{self.classified - self.changed:,} of {self.classified:,}"

    @property
    def title(self) -> str:
        return POLICIES[self.policy]


@dataclass(frozen=True)
class Advice:
    """How to cast the model. `checked` is what `code` gave on the data."""

    verdict: str  # on the norms: `all_safe`, `keep`, or `not_enough` where keeping them all misses a bound
    layers: tuple[str, ...]
    bound: float  # on the output's relative error
    text: str
    code: str
    checked: PolicyResult = field(repr=False)
    outcome: str = ""  # of casting everything: `pass`, `fail` or `inconclusive`
    modules: tuple[str, ...] = ()  # that are no norms, and must stay in fp32
    samples_needed: int = 0  # for a verdict on `checked`, if there were too few; for a language model, tokens


@dataclass(frozen=True)
class Assessment:
    """A model in one format and one mode."""

    dtype: str
    mode: str  # `eval` or `train`
    layers: tuple[Layer, ...] = field(repr=False)
    policies: tuple[PolicyResult, ...] = field(repr=False)
    advice: Advice | None  # None for fp32, where nothing is cast
    samples: int
    labelled: int
    reference_accuracy: float | None
    unavailable: dict[str, str] = field(default_factory=dict, repr=False)  # paths, with the reason
    reference_perplexity: float | None = None

    @property
    def fragile(self) -> tuple[str, ...]:
        """The names of the layers that do not survive the format on their own."""
        return tuple(layer.name for layer in self.layers if layer.fragile)

    def uses(self, path: str) -> bool:
        return any(layer.kernel == path for layer in self.layers)

    @property
    def title(self) -> str:
        return f"{self.dtype} {'training' if self.mode == 'train' else 'inference'}"

    def policy(self, name: str) -> PolicyResult:
        return {result.policy: result for result in self.policies}[name]


@dataclass(frozen=True)
class Unaudited:
    name: str
    kind: str
    reason: str


@dataclass(frozen=True)
class DataSummary:
    description: str
    random: bool
    samples: int
    batches: int
    labels: str  # where they came from; empty if there are none
    unreadable: dict[str, str]  # images, with the reason
    other_files: int


@dataclass(frozen=True, repr=False)
class AuditRecord:
    """One assessment for each mode and dtype."""

    model: str
    data: DataSummary
    results: tuple[Assessment, ...]
    unaudited: tuple[Unaudited, ...]
    warnings: tuple[str, ...]
    request: AuditRequest
    environment: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    command: str = ""

    @property
    def asked_for(self) -> tuple[Assessment, ...]:
        """The results, less those of a look at training that the user did not ask for."""
        return tuple(result for result in self.results if result.mode == "eval" or self.request.train)
