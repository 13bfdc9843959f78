"""The ways of calling a kernel that go beyond one call with the usual arguments."""

import math

# The other calls that a case's layer gets, in words. bnaudit.paths.sequences makes them.
EARLIER_CALLS = {
    "repeated": "after the same call",
    "updated": "after a call with other values and parameters",
    "after_longer": "after a call with a larger batch",
    "after_shorter": "after a call with a smaller batch",
    "after_other_size": "after a call with a wider image, or more tokens",
    "after_other_mode": "after a call in this mode and then one in the other",
}
OVERLAPPING_CALLS = {
    "first_of_two": "with a second forward call before its backward pass",
    "first_of_unequal": "with a second forward call, on a larger batch, before its backward pass",
    "second_of_two": "between the forward and the backward pass of another call",
}
SEQUENCES = EARLIER_CALLS | OVERLAPPING_CALLS
# The calls that are made from a case, and compared with it. bnaudit.executor.follow_ups makes them.
NON_FINITE = {
    "nan_in_x": ("x", math.nan),
    "inf_in_x": ("x", math.inf),
    "nan_in_dy": ("dy", math.nan),
    "inf_in_dy": ("dy", math.inf),
    "nan_in_z": ("z", math.nan),
    "inf_in_dsum": ("dsum", math.inf),
}
EMPTY_BATCH, SAME_CALL, SMALLER_BATCHES = "empty_batch", "same_call", "smaller_batches"
FOLLOW_UPS = (*NON_FINITE, EMPTY_BATCH, SAME_CALL, SMALLER_BATCHES)
SMALLER_SIZES = (1, 2, 7, 32, 200)  # samples

# What a path may be unable to take, and what a verdict must say if it never tried. They follow "not tested:".
CALL_KINDS = {
    "weight_alone": "a weight without a bias",
    "bias_alone": "a bias without a weight",
    "several_axes": "several normalised axes",
    "sequence": "sequences of calls",
    "other_shape": "a change of shape between calls",
    "empty_batch": "empty batches",
    "non_finite": "NaN or inf in the input",
    "nan_around": "NaN next to a tensor",
    "smaller_batches": "batch invariance",
}
# The sequences whose other call has another shape.
RESIZING = ("after_longer", "after_shorter", "after_other_size", "first_of_unequal")
