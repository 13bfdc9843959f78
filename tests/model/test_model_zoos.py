"""timm and torchvision, which are installed only beside torch's CUDA build."""

import os

import pytest
import torch

import bnaudit
from bnaudit.errors import InputError
from bnaudit.model.loading import load_model

pytestmark = pytest.mark.cuda_build
QUICK = {"path": "torch.cpu.contiguous"}


@pytest.fixture
def folder(tmp_path):
    from PIL import Image

    for name in ("goldfish", "tabby_cat"):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.radial_gradient("L").save(tmp_path / "images" / name / "a.png")
    return tmp_path / "images"


@pytest.fixture
def cached_checkpoint(tmp_path, monkeypatch):
    """Where torchvision looks for ResNet-18 before it downloads anything."""
    from torchvision.models import ResNet18_Weights

    monkeypatch.setattr(torch.hub, "_hub_dir", str(tmp_path))
    (tmp_path / "checkpoints").mkdir()
    return tmp_path / "checkpoints" / ResNet18_Weights.DEFAULT.url.rpartition("/")[2]


def test_timm_and_torchvision_agree_on_the_same_weights(folder, cached_checkpoint):
    timm = load_model("timm:resnet18.a1_in1k")
    assert timm.class_names[1].startswith("n01443537, goldfish")
    torch.save(timm.model.state_dict(), cached_checkpoint)
    first, second = (
        bnaudit.audit_model(spec, folder, **QUICK).result()
        for spec in ("timm:resnet18.a1_in1k", "torchvision:resnet18")
    )
    assert (first.labelled, len(first.layers), first.fragile) == (2, 20, ())
    assert 1e-4 < first.policy("bn_fp32").error < 3e-3
    assert second.layers[0].shape == (2, 64, 112, 112) and second.labelled
    assert [(each.name, each.largest_running_var) for each in first.layers] == [
        (each.name, each.largest_running_var) for each in second.layers
    ]


def test_torchvision_loads_no_pickled_object(cached_checkpoint, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesFolder(), cached_checkpoint)
    with pytest.raises(InputError, match="cannot load torchvision:resnet18"):
        load_model("torchvision:resnet18")
    assert not (tmp_path / "ran").exists() and "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ


@pytest.mark.parametrize("spec", ["timm:resnet19", "torchvision:resnet19", "torchvision:resnet18.v9"])
def test_an_unknown_name_is_refused(spec):
    with pytest.raises(InputError, match=r"resnet19|IMAGENET1K_V1"):
        load_model(spec)


def test_timms_fused_activation_and_torchvisions_frozen_layer():
    from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d
    from torchvision.ops import FrozenBatchNorm2d

    x = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), BatchNormAct2d(3), FrozenBatchNormAct2d(3))
    audit = bnaudit.audit_model(model, x, policy="folded", **QUICK)
    assert [layer.kind for layer in audit.result().layers] == ["BatchNormAct2d", "FrozenBatchNormAct2d"]
    assert not audit.unaudited and audit.result().policy("folded").error < 2e-3
    (frozen,) = bnaudit.audit_model(FrozenBatchNorm2d(3), x, **QUICK).result().layers
    assert (frozen.kind, frozen.kernel) == ("FrozenBatchNorm2d", "its own code")


def test_detr_gets_advice_on_its_frozen_layers(folder):
    """Its backbone is timm's."""
    result = bnaudit.audit_model(
        "hf:facebook/detr-resnet-50", str(folder), samples=1, op="batch_norm", train=False, **QUICK
    ).result()
    assert [layer.kernel for layer in result.layers] == ["its own code"] * 53
    assert result.advice.checked.error < 0.05 and result.advice.text
