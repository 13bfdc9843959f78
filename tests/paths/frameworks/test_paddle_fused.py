"""Paddle's fused operator needs a GPU. Without one, its arguments and the adapter can still be checked."""

import pytest
from paths.frameworks.cases import measured, ratios

from bnaudit.paths import resolve
from bnaudit.paths.builtin.paddle_functional import import_paddle

FUSED = resolve("paddle.fused_add_relu")
OUTPUT_NAMES = {
    "y",
    "save_mean",
    "save_invstd",
    "running_mean",
    "running_var",
    "dx",
    "dweight",
    "dbias",
    "dz",
}


@pytest.fixture
def paddle(monkeypatch):
    """Paddle, with the CPU in the GPU's place."""
    paddle = import_paddle()
    paddle.set_device("cpu")
    monkeypatch.setattr(paddle, "CUDAPlace", lambda index: paddle.CPUPlace())
    monkeypatch.setattr(paddle, "set_device", lambda name: None)
    monkeypatch.setattr(paddle.device, "synchronize", lambda: None)
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", lambda index: "none")
    return paddle


@pytest.mark.frameworks
def test_the_real_operator_takes_the_arguments_and_lacks_only_a_kernel(paddle):
    measurement = measured(FUSED, "fp16")
    assert measurement.verdict == "crashed"
    assert "fused_bn_add_activation" in measurement.message
    assert "not registered" in measurement.message


@pytest.mark.frameworks
def test_the_adapter_is_sound_around_a_stand_in(paddle, monkeypatch):
    def stand_in(x, z, scale, bias, mean, variance, momentum, epsilon, act_type):
        assert act_type == "relu"
        wide, axes, n = x.astype("float32"), [0, 1, 2], x.size // x.shape[-1]
        batch_mean = wide.mean(axes)
        batch_var = (wide - batch_mean).square().mean(axes)
        invstd = paddle.rsqrt(batch_var + epsilon)
        y = paddle.nn.functional.relu((wide - batch_mean) * invstd * scale + bias + z.astype("float32"))
        mean = mean * momentum + batch_mean * (1 - momentum)
        variance = variance * momentum + batch_var * (n / (n - 1) * (1 - momentum))
        return y.astype("float16"), mean, variance, batch_mean, invstd, None

    monkeypatch.setattr(paddle._C_ops, "fused_bn_add_activation", stand_in)
    measurement = measured(FUSED, "fp16")
    assert ratios(measurement).keys() == OUTPUT_NAMES
    assert measurement.verdict == "sound", ratios(measurement)


@pytest.mark.frameworks
@pytest.mark.parametrize("changes", [{"training": False}, {"weights": "absent"}, {"shape": (2, 6, 3, 3)}])
def test_it_declines_what_cudnn_does_not_take(paddle, changes):
    assert measured(FUSED, "fp16", **changes).verdict == "unsupported"


@pytest.mark.gpu
def test_on_a_gpu():
    if reason := FUSED.why_unavailable("fp16"):
        pytest.skip(reason)
    measurement = measured(FUSED, "fp16", shape=(8, 32, 7, 7))
    assert ratios(measurement).keys() == OUTPUT_NAMES
    assert measurement.verdict == "sound", ratios(measurement)
