"""The causes that a finding can name."""

from typing import NamedTuple


class Explanation(NamedTuple):
    cause: str
    evidence: str


class Cause(NamedTuple):
    title: str
    remedy: str


CAUSES = {
    "one_pass_variance": Cause(
        "Cancellation: the variance is a difference of large sums",
        "Subtract the mean before squaring, or merge counts, means and squared deviations (Welford, Chan).",
    ),
    "serial_summation": Cause(
        "Long sums run through too few accumulators",
        "Sum in blocks and merge the blocks as a tree, or accumulate in a wider format.",
    ),
    "low_precision_statistics": Cause(
        "A statistic is rounded to too few digits before it is used",
        "Keep the mean, the variance and what is derived from them in the accumulator's format. "
        "In a model, keep batch norm's parameters in fp32.",
    ),
    "low_precision_accumulation": Cause(
        "A sum or its terms are held in too narrow a format",
        "Widen each value before multiplying or adding it, and keep partial sums wide too.",
    ),
    "eps_handling": Cause(
        "eps is not applied as given", "Compute 1/sqrt(var + eps) with the caller's eps, in fp32 or wider."
    ),
    "variance_convention": Cause(
        "The variance is divided by the wrong count",
        "Normalise with the sum over n, and update running_var with the sum over n - 1. "
        "If a biased running variance is meant, declare it with @bnaudit.kernel(biased_running_var=True).",
    ),
    "momentum_convention": Cause(
        "The running statistics move by the wrong step",
        "Use (1 - momentum) * old + momentum * batch. "
        'If momentum is meant to weight the old value, declare it with @bnaudit.kernel(momentum="old").',
    ),
    "output_rounding": Cause(
        "Elements are rounded more than once, or not to nearest",
        "Keep each element wide until it is stored, and round it once, to nearest. Fuse operators to do so.",
    ),
    "dropped_elements": Cause(
        "Some elements are left out",
        "Handle what remains after the last whole vector, block or launch, and divide by the true count.",
    ),
    "gradient_formula": Cause(
        "The backward pass computes another formula",
        "In training, dx = weight/std * (dy - mean(dy) - xh * mean(dy * xh)); in eval, weight/std * dy.",
    ),
    "stride_handling": Cause(
        "A tensor is read in the wrong memory order",
        "Index each tensor by its own strides, or make all of them dense in one layout first. "
        "A size-1 axis lets a tensor pass for both layouts.",
    ),
    "storage_offset": Cause(
        "A view that starts inside its storage is mishandled",
        "Address each tensor from data_ptr(), not from its storage's start, and check the alignment of every "
        "pointer before a vector load.",
    ),
    "thread_dependence": Cause(
        "The result is wrong on more than one thread",
        "Check how the work is split, the remainder included, and how the threads' partial sums are merged.",
    ),
    "partial_request": Cause(
        "The result is wrong when only some outputs or gradients are wanted",
        "Compute all that the wanted outputs depend on: dx needs both sums even with frozen parameters, and "
        "training updates the running statistics under no_grad too.",
    ),
    "range_overflow": Cause(
        "An intermediate overflows, underflows or is flushed to zero",
        "Hold intermediates in a format with the range for them, and keep subnormals.",
    ),
    "state_corruption": Cause(
        "The call changes what it should not, or depends on earlier calls",
        "Leave inputs alone, update running statistics once and only in training, and clear workspaces.",
    ),
    "mode_handling": Cause(
        "The wrong mode's statistics are used",
        "Normalise with the batch's statistics in training, and with the running ones in eval.",
    ),
    "single_value": Cause(
        "One value per channel gives a wrong answer",
        "With n = 1 in training, return the bias or raise an error.",
    ),
    "output_format": Cause(
        "An output has the wrong shape or dtype, or is missing",
        "Return y in the shape and dtype of x, and each gradient in those of its input.",
    ),
    "crash": Cause(
        "The call fails",
        "Fix the failure. To decline inputs that the kernel does not take, raise NotImplementedError in its "
        "own code, and declare a missing backward pass with @bnaudit.kernel(forward_only=True).",
    ),
    "unknown": Cause(
        "No experiment explains this error",
        "Start from the smallest input: what it needs in order to fail is the best clue.",
    ),
}
