"""Inputs on which real kernels have gone wrong, with the right answers."""

import numpy as np
import pytest
from bnaudit_reference import exact, float64

pytestmark = pytest.mark.parametrize("reference", [float64, exact])


def column(*values):
    return np.array(values, float).reshape(-1, 1)


def flat(values):
    return values.astype(float).ravel().tolist()


@pytest.mark.parametrize("pair", [(1024, 1025), (100, 100.5), (-2e19, 2e19), (4096, 4097)])
def test_two_values_normalise_to_minus_one_and_one(reference, pair):
    assert flat(reference.batch_norm(column(*pair))["y"]) == pytest.approx([-1, 1], abs=1e-4)


def test_a_constant_channel_is_zero(reference):
    assert set(flat(reference.batch_norm(np.full((4096, 1), np.float32(100.1)))["y"])) == {0}


def test_one_value_a_channel_is_zero_and_has_no_unbiased_variance(reference):
    out = reference.batch_norm(np.reshape([5.0, 7.0], (1, 2, 1, 1)), None, None, np.zeros(2), np.ones(2))
    assert flat(out["y"]) == [0, 0]
    assert "running_var" not in out


def test_dy_is_read_by_its_own_strides(reference):
    dy = np.lib.stride_tricks.as_strided(np.arange(1.0, 5.0), (1, 2, 2, 1), (32, 8, 16, 8))
    x = np.arange(4.0).reshape(1, 2, 2, 1)
    assert flat(reference.batch_norm(x, np.ones(2), np.zeros(2), dy=dy)["dbias"]) == [4, 6]


def test_a_permuted_image_gives_what_its_copy_gives(reference):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(size=(3, 4, 2)).transpose(2, 0, 1)[None], rng.normal(size=(1, 2, 3, 4))
    view, copy = (reference.batch_norm(t, np.ones(2), np.zeros(2), dy=dy) for t in (x, x.copy()))
    assert all(flat(view[name]) == flat(copy[name]) for name in ("dx", "dweight", "dbias"))


def test_a_backward_sum_past_fp16s_range(reference):
    dx = reference.batch_norm(column(-300, 0, 300), dy=column(-200, 100, 200))["dx"]
    assert flat(dx) == pytest.approx([-0.136, 0.272, -0.136], abs=5e-4)


def test_the_running_mean_reaches_the_batch_mean(reference):
    mean = np.zeros(1)
    for _ in range(1500):
        mean = reference.batch_norm(column(9, 11), None, None, mean, momentum=0.01)["running_mean"]
    assert flat(mean) == pytest.approx([10], abs=1e-5)


@pytest.mark.parametrize(("biased", "expected"), [(False, 0.9 * 3 + 0.1 * 2), (True, 0.9 * 3 + 0.1 * 1)])
def test_the_running_variance_is_unbiased_unless_asked(reference, biased, expected):
    out = reference.batch_norm(column(9, 11), running_var=np.array([3.0]), biased_running_var=biased)
    assert flat(out["running_var"]) == pytest.approx([expected])
