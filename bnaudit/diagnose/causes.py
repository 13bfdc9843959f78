"""The causes that a root cause can name. In their words, {unit} is the op's channel, row or group."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from bnaudit.norms.ops import Op

Kind = Literal["logic", "precision"]


class Cause(NamedTuple):
    kind: Kind
    title: str
    remedy: str
    # It is named only for the ops in which a seeded fault tests it: see tests/other_norms/test_causes.py.
    is_named_for: Callable[[Op], bool] = lambda op: True


CAUSES = {
    "one_pass_variance": Cause(
        "precision",
        "Cancellation: the variance is a difference of large sums",
        "Subtract the mean before squaring, or merge counts, means and squared deviations (Welford, Chan).",
        lambda op: op.centred,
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
        lambda op: op.centred,
    ),
    "wrong_count": Cause(
        "logic",
        "The count of a {unit}'s values is wrong",
        "Count the {unit}'s values as an integer, without padding, and convert that to fp32 or wider.",
    ),
    "eps_handling": Cause(
        "logic",
        "eps is not applied as given",
        "Compute 1/sqrt(var + eps) with the caller's eps, in fp32 or wider, and use eps nowhere else.",
    ),
    "variance_convention": Cause(
        "logic",
        "The biased and the unbiased variance are confused",
        "Normalise with the sum of squares over n. Only a running variance takes it over n - 1.",
    ),
    "momentum_convention": Cause(
        "logic",
        "The running statistics move by the wrong step",
        "Use (1 - momentum) * old + momentum * batch.",
        lambda op: op.has_running,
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
        "With g = weight * dy, dx = (g - mean(g) - xh * mean(g * xh)) / std. In eval mode dx = g / std, and "
        "an RMS norm has no mean(g). dbias = sum(dy) and dweight = sum(dy * xh).",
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
        lambda op: op.spans_batch,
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
        "any running statistics are updated under no_grad too.",
    ),
    "state_corruption": Cause(
        "logic",
        "The call changes what it should not, or depends on earlier calls",
        "Leave inputs alone, update any running statistics once, in training, and clear workspaces.",
    ),
    "mode_handling": Cause(
        "logic",
        "The wrong mode's statistics are used",
        "Normalise with the batch's statistics in training, and with the running ones in eval.",
        lambda op: op.spans_batch,
    ),
    "single_value": Cause(
        "logic",
        "One value per channel gives a wrong answer",
        "With n = 1 in training, return the bias or raise an error.",
        lambda op: op.spans_batch,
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
