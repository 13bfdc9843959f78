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

    def worded(self, op: Op, stage: str) -> tuple[str, str]:
        """Its title and remedy."""
        var, centre = ("var", " - mean(g)") if op.centred else ("mean(x²)", "")
        dx = f"dx = (g{centre} - x_hat * mean(g * x_hat)) / sqrt({var} + eps), averaging over each {op.unit}"
        dx += ". In eval mode, dx = g / sqrt(running_var + eps)" if op.has_running else ""
        sums = f"dweight = sum(dy * x_hat){', dbias = sum(dy)' if op.centred else ''} and "
        words = {"unit": op.unit, "var": var, "gradients": dx if stage == "dx" else sums + dx}
        return self.title.format(**words), self.remedy.format(**words)


CAUSES = {
    "one_pass_variance": Cause(
        "precision",
        "The variance is computed in one pass, like E[x²] − E[x]², which cancels",
        "Subtract the mean before squaring, or use Welford's algorithm.",
        lambda op: op.centred,
    ),
    "serial_summation": Cause(
        "precision",
        "Long sums lose digits, since they use too few accumulators",
        "Sum in blocks and add the blocks pairwise, or accumulate in fp64.",
    ),
    "low_precision_statistics": Cause(
        "precision",
        "A statistic is rounded to too few digits before it is used",
        "Keep the mean, the variance and all that is computed from them in fp32 or wider, until y is stored.",
    ),
    "low_precision_accumulation": Cause(
        "precision",
        "A sum or its terms have too few digits",
        "Cast the terms of each sum to fp32 before you multiply or add them, and keep the sum in fp32.",
    ),
    "degraded_saved_value": Cause(
        "precision",
        "The backward pass uses an imprecise copy of the normalised x",
        "Save x, and the mean and 1/std in fp32, and compute (x - mean) / std again in the backward pass.",
    ),
    "output_rounding": Cause(
        "precision",
        "Elements are rounded more than once, or not to nearest",
        "Compute every step in fp32, and cast only the result.",
    ),
    "range_overflow": Cause(
        "precision",
        "An intermediate overflows, underflows or is flushed to zero",
        "Keep intermediate values in fp32 or wider, and do not flush subnormals.",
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
        "Divide by n, the true number of values in each {unit}, without padding.",
    ),
    "eps_handling": Cause(
        "logic",
        "eps is not applied as given",
        "Divide by sqrt({var} + eps), with eps as it is passed in.",
    ),
    "variance_convention": Cause(
        "logic",
        "The biased and the unbiased variance are confused",
        "Normalise by the variance over n, not n - 1, in both passes. For torch.var, pass correction=0.",
    ),
    "momentum_convention": Cause(
        "logic",
        "The running statistics move by the wrong step",
        "Use running = (1 - momentum) * running + momentum * batch_statistic.",
        lambda op: op.has_running,
    ),
    "parameter_handling": Cause(
        "logic",
        "The weight or the bias is not applied as given",
        "Compute y = (x - mean) / std * weight + bias, for a weight of any sign and size.",
    ),
    "dropped_elements": Cause(
        "logic",
        "Some elements are left out",
        "Include the values that are left over after the last whole block.",
    ),
    "gradient_formula": Cause(
        "logic",
        "The backward pass computes another formula",
        "With g = weight * dy and x_hat = y before the weight and bias, use {gradients}.",
    ),
    "stride_handling": Cause(
        "logic",
        "A tensor is read in the wrong memory order",
        "Read each tensor by its own strides, or first make all of them contiguous.",
    ),
    "channel_mixup": Cause(
        "logic",
        "One channel's values reach another channel's output",
        "Check the channel index of each load and store, in the last block of channels too.",
        lambda op: op.spans_batch,
    ),
    "storage_offset": Cause(
        "logic",
        "It mishandles a tensor that has a storage offset",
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
    "normalized_axes": Cause(
        "logic",
        "It mishandles a normalized_shape of several axes",
        "Flatten all the axes of normalized_shape into one row, in the backward pass too.",
        lambda op: not op.has_channels,
    ),
    "out_of_bounds": Cause(
        "logic",
        "It reads or writes outside a tensor",
        "Mask each load and store of the last, partial block. Multiplying by 0 does not remove a NaN or inf.",
    ),
    "non_finite_handling": Cause(
        "logic",
        "A NaN or inf in one {unit} changes the results of others",
        "Keep each {unit}'s values out of the others' sums. Mask with a select, since 0 × inf is NaN.",
    ),
    "empty_batch": Cause(
        "logic",
        "An empty batch gives a wrong result",
        "Return an empty y and dx and a dweight and dbias of 0, and leave any running statistics alone.",
    ),
    "batch_dependence": Cause(
        "logic",
        "A sample's result depends on the batch that it is in",
        "Choose the block size and the order of each sum from the width alone, and not from the batch size.",
    ),
    "size_limit": Cause(
        "logic",
        "It goes wrong once a tensor is large enough",
        "Use 64-bit indices and offsets, and check that the launch grid covers every {unit}.",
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
        "With n = 1 in training, raise an error as PyTorch does, or give y = bias and a finite running_var.",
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
        "Handle this input; or if the kernel is not meant for it, raise NotImplementedError.",
    ),
    "nondeterminism": Cause(
        "logic",
        "Identical calls give different results",
        "Look for a race, uninitialised memory or a random number. Then sweep again, since this hides any "
        "other defect.",
    ),
    "unknown": Cause("logic", "An output is off, and the cause is not known", ""),
}
