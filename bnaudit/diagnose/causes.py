"""The causes that a root cause can name, and the proof that each needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from bnaudit.ops import BATCH_NORM, OPS
from bnaudit.results.conditions import Clause

if TYPE_CHECKING:
    from bnaudit.diagnose.lab import Lab
    from bnaudit.diagnose.symptom import Symptom

Kind = Literal["logic", "precision"]


class Cause(NamedTuple):
    kind: Kind
    title: str
    remedy: str


@dataclass(frozen=True)
class Proof:
    """A prediction that came true."""

    cause: str
    evidence: str
    # The proof of this same defect in another symptom, if that has it. It may ask for less than the first.
    again: "Callable[[Lab, Symptom], Proof | None]"
    mechanism: str = ""  # tells apart two defects under one cause
    stage: str = ""  # where the proof itself shows it
    title: str = ""  # where it can say more than the cause's
    remedy: str = ""
    formula: str = ""  # the words of a variant that reproduces the defect
    scope: tuple[Clause, ...] = ()  # conditions by which the mechanism is defined
    kind: Kind | None = None  # where it is not the cause's usual one
    quotes: bool = False  # its title and evidence hold the kernel's own words

    def worded(self, text: str, op: str) -> str:
        return text if self.quotes else OPS[op].in_its_words(text)

    @property
    def key(self) -> tuple[str, str]:
        return self.cause, self.mechanism


class RuledOut(NamedTuple):
    """An experiment ran, and its prediction failed."""

    what: str


Outcome = Proof | RuledOut | None  # None where the experiment does not apply
Experiment = Callable[["Lab", "Symptom"], Outcome]


def repeating(experiment: Experiment, cause: str, mechanism: str = "") -> Callable[..., Proof | None]:
    """A `Proof.again` that runs the whole experiment again."""

    def again(lab: "Lab", symptom: "Symptom") -> Proof | None:
        found = experiment(lab, symptom)
        return found if isinstance(found, Proof) and found.key == (cause, mechanism) else None

    return again


def proved(experiment: Experiment, cause: str, evidence: str, mechanism: str = "", **more: Any) -> Proof:
    return Proof(cause, evidence, repeating(experiment, cause, mechanism), mechanism, **more)


CAUSES = {
    "one_pass_variance": Cause(
        "precision",
        "Cancellation: the variance is a difference of large sums",
        "Subtract the mean before squaring, or merge counts, means and squared deviations (Welford, Chan).",
    ),
    "serial_summation": Cause(
        "precision",
        "Long sums run through too few accumulators",
        "Sum in blocks and merge the blocks as a tree, or accumulate in a wider format.",
    ),
    "low_precision_statistics": Cause(
        "precision",
        "A statistic is rounded to too few digits before it is used",
        "Hold the mean, the variance and what is derived from them in the accumulator's format, whatever "
        "the dtype of x and the parameters.",
    ),
    "low_precision_accumulation": Cause(
        "precision",
        "A sum or its terms are held in too narrow a format",
        "Widen each value before multiplying or adding it, and keep partial sums wide too.",
    ),
    "degraded_saved_value": Cause(
        "precision",
        "The backward pass works from a degraded copy of what the forward pass computed",
        "Save x, and the mean and 1/std in the accumulator's format, and form the normalised value again.",
    ),
    "output_rounding": Cause(
        "precision",
        "Elements are rounded more than once, or not to nearest",
        "Keep each element wide until it is stored, and round it once, to nearest. Fuse operators to do so.",
    ),
    "range_overflow": Cause(
        "precision",
        "An intermediate overflows, underflows or is flushed to zero",
        "Hold intermediates in a format with the range for them, and keep subnormals.",
    ),
    "faulty_merge": Cause(
        "logic",
        "Partial statistics are merged wrongly",
        "Weight each part by its count, and add n_a * n_b / n * (mean_a - mean_b)^2 to the merged squares.",
    ),
    "wrong_count": Cause(
        "logic",
        "The count of a channel's values is wrong",
        "Take n = x.numel() // C as an integer, without padding, and convert it to fp32 or wider to divide.",
    ),
    "eps_handling": Cause(
        "logic",
        "eps is not applied as given",
        "Compute 1/sqrt(var + eps) with the caller's eps, in fp32 or wider, and use eps nowhere else.",
    ),
    "variance_convention": Cause(
        "logic",
        "The biased and the unbiased variance are confused",
        "Normalise with the sum over n, and update running_var with the sum over n - 1.",
    ),
    "momentum_convention": Cause(
        "logic",
        "The running statistics move by the wrong step",
        "Use (1 - momentum) * old + momentum * batch.",
    ),
    "parameter_handling": Cause(
        "logic",
        "The weight or the bias is not applied as given",
        "Compute xh * weight + bias, for a weight of any sign and size.",
    ),
    "dropped_elements": Cause(
        "logic",
        "Some elements are left out",
        "Handle what remains after the last whole vector, block or launch, and divide by the true count.",
    ),
    "gradient_formula": Cause(
        "logic",
        "The backward pass computes another formula",
        "dbias = sum(dy) and dweight = sum(dy * xh). In training, dx = weight/std * (dy - dbias/n - "
        "xh * dweight/n); in eval, weight/std * dy.",
    ),
    "stride_handling": Cause(
        "logic",
        "A tensor is read in the wrong memory order",
        "Index each tensor by its own strides, or make all of them dense in one layout first.",
    ),
    "channel_mixup": Cause(
        "logic",
        "One channel's values reach another channel's output",
        "Check the channel index of each load and store, in the last block of channels too.",
    ),
    "storage_offset": Cause(
        "logic",
        "A view that starts inside its storage is mishandled",
        "Address each tensor from data_ptr(), not from its storage's start, and check the alignment of every "
        "pointer before a vector load.",
    ),
    "thread_dependence": Cause(
        "logic",
        "The result is wrong on more than one thread",
        "Check how the work is split, the remainder included, and how the threads' partial sums are merged.",
    ),
    "partial_request": Cause(
        "logic",
        "The result is wrong when only some outputs or gradients are wanted",
        "Compute all that the wanted outputs depend on: dx needs both sums even with frozen parameters, and "
        "training updates the running statistics under no_grad too.",
    ),
    "state_corruption": Cause(
        "logic",
        "The call changes what it should not, or depends on earlier calls",
        "Leave inputs alone, update running statistics once and only in training, and clear workspaces.",
    ),
    "mode_handling": Cause(
        "logic",
        "The wrong mode's statistics are used",
        "Normalise with the batch's statistics in training, and with the running ones in eval.",
    ),
    "single_value": Cause(
        "logic",
        "One value per channel gives a wrong answer",
        "With n = 1 in training, return the bias or raise an error.",
    ),
    "output_format": Cause(
        "logic",
        "An output has the wrong shape or dtype, or is missing",
        "Return y in the shape and dtype of x, and each gradient in those of its input.",
    ),
    "crash": Cause(
        "logic",
        "The call fails",
        "Fix the failure. To decline inputs that the kernel does not take, raise NotImplementedError in its "
        "own code. If it has no backward pass, declare @bnaudit.kernel(forward_only=True).",
    ),
    "unknown": Cause(
        "logic",
        "An error that no experiment explains",
        "Start from the script, in the code for this stage that runs under these conditions.",
    ),
}
# Where batch norm's remedy speaks of what the other ops do not have.
OTHER_REMEDIES = {
    "wrong_count": "Divide by the number of values in the channel, without padding, as fp32 or wider.",
    "variance_convention": "Divide the sum of squares by n. Only RMS norm leaves the mean in.",
    "gradient_formula": "With g = weight * dy, dx = (g - mean(g) - xh * mean(g * xh)) / std; RMS norm has no "
    "mean(g). dbias = sum(dy) and dweight = sum(dy * xh), over all that share the parameter.",
    "partial_request": "Compute all that the wanted outputs depend on, whichever gradients are asked for.",
}


def is_named(cause: str, op: str) -> bool:
    """Only where a seeded fault of that op tests it. tests/family/test_causes.py holds this to that."""
    untested = {
        "channel_mixup": op != BATCH_NORM,
        "mode_handling": op != BATCH_NORM,
        "single_value": op != BATCH_NORM,
        "one_pass_variance": not OPS[op].centred,
        "faulty_merge": not OPS[op].centred,
        "momentum_convention": not OPS[op].has_running,
    }
    return not untested.get(cause)
