"""timm's and torchvision's layers as kernels."""

import subprocess
import sys
from pathlib import Path

import pytest

import bnaudit

pytestmark = pytest.mark.cuda_build
LAYERS = """
import functools, timm.layers, torchvision.ops, bnaudit
timm_layer = functools.partial(timm.layers.BatchNormAct2d, apply_act=False)
frozen = bnaudit.kernel(torchvision.ops.FrozenBatchNorm2d, params="cast")
"""


def swept(name, folder):
    Path(folder, "layers.py").write_text(LAYERS)
    options = {"dtype": "fp32,bf16", "params": "cast", "range": "typical", "layout": "contiguous"}
    run = bnaudit.sweep(
        f"{folder}/layers.py:{name}", **options, shape=(3, 4, 5, 7), preset="quick", out=folder / "run"
    )
    script = subprocess.run([sys.executable, folder / "run" / run.root_causes[0].repro], capture_output=True)
    assert script.returncode == 1 and b"expected" in script.stdout
    assert run.results[0].verdict == "sound"
    return run


def test_timms_layer_has_pytorchs_own_losses(tmp_path):
    run = swept("timm_layer", tmp_path)
    assert run.results[0].coverage.modes == ("train", "eval")
    assert all(root.same_as_torch for root in run.root_causes)


def test_torchvisions_frozen_layer_is_judged_in_eval(tmp_path):
    run = swept("frozen", tmp_path)
    assert (run.results[0].coverage.modes, run.results[0].coverage.outputs) == (("eval",), ("y", "dx"))
    assert run.root_causes[0].kind == "precision"


def test_timms_layer_norm_over_the_channels_is_told_its_declaration_and_then_passes():
    from timm.layers import LayerNorm2d

    options = {"op": "layer_norm", "dtype": "fp32", "range": "narrow", "shape": (3, 4, 5, 7)}
    with pytest.raises(AssertionError, match=r"not audited.*channel_axis=1"):
        bnaudit.assert_accurate(LayerNorm2d, **options)
    bnaudit.assert_accurate(bnaudit.kernel(LayerNorm2d, op="layer_norm", channel_axis=1), **options)
