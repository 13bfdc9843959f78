"""The analytic gradients are held to mpmath's numerical derivatives of the forward pass."""

import numpy as np
import pytest
from bnaudit_reference import exact
from bnaudit_reference.exact import mp

STEP = mp.mpf(2) ** -100  # a central difference is then off by about 2^-200, in 400-bit arithmetic


@pytest.mark.parametrize("shape", [(3, 2), (2, 1, 3), (1, 2, 2, 2), (2, 1, 1, 2, 1)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_each_gradient_is_the_derivative_of_the_loss(shape, training, fused, affine):
    rng = np.random.default_rng(len(shape))
    channels = shape[1]
    leaves = {"x": 3 + rng.normal(size=shape)}
    if affine:
        leaves |= {"weight": rng.normal(size=channels), "bias": rng.normal(size=channels)}
    if fused:
        leaves["z"] = rng.normal(size=shape)
    fixed = {"running_mean": 3 + rng.normal(size=channels), "running_var": rng.uniform(0.5, 2, channels)}
    fixed |= {"training": training, "relu": fused, "eps": 1e-3}
    dy = rng.normal(size=shape)
    analytic = exact.batch_norm(**leaves, **fixed, dy=dy)
    assert {name for name in analytic if name.startswith("d")} == {f"d{name}" for name in leaves}

    for name, values in leaves.items():
        for index in np.ndindex(values.shape):

            def loss(value, name=name, values=values, index=index):
                moved = values.astype(object)
                moved[index] = value
                return mp.fdot(
                    exact.batch_norm(**{**leaves, name: moved}, **fixed)["y"].ravel(), dy.ravel().tolist()
                )

            numerical = mp.diff(loss, mp.mpf(float(values[index])), h=STEP)
            assert abs(numerical - analytic[f"d{name}"][index]) < 1e-45, (name, index)
