"""Batch norm written twice, to be read: `float64.batch_norm` in NumPy and `exact.batch_norm` in mpmath.

Both take (N, C, ...) arrays of rank 2 to 5 and the same arguments, and return a dict with `y`; in training
`save_mean`, `save_invstd` and the updated `running_mean` and `running_var`; and given `dy`, the gradients
`dx`, `dweight`, `dbias` and `dz` of those inputs that were passed.

With `relu`, y = max(BN(x) + z, 0). `mask` overrides where that ReLU lets the gradient through.

`normalise`, in each, is layer, RMS, group and instance norm. It takes x in the `view` (N, G, K, S): the
statistics are over (K, S), and the parameters span (G, K). RMS norm is not `centred`. With `z` it normalises
`x_plus_z`, which it returns too, and whose own gradient is `dsum`.
"""

from bnaudit_reference import exact, float64

__all__ = ["exact", "float64"]
