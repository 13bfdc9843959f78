"""`check` and `model` open files by one rule."""

import zipfile

import numpy as np
import pytest
import torch
from model import networks
from torch.torch_version import TorchVersion

from bnaudit.store.tensor_files import read_whole

MODEL = ("model", f"{networks.__file__}:plain", "--path", "torch.cpu.contiguous", "--samples", 2)


def save_old(content):
    torch.save(content, "old.pt", _use_new_zipfile_serialization=False)
    return "old.pt"


def old_dump():
    x = networks.inputs()
    return "check", save_old({"x": x, "y": torch.nn.functional.batch_norm(x, None, None, training=True)})


def old_data():
    return *MODEL, "--data", save_old(networks.inputs())


def old_weights():
    return *MODEL, "--input-shape", "3,8,8", "--weights", save_old(networks.plain().state_dict())


@pytest.mark.parametrize("arguments", [old_dump, old_data, old_weights])
def test_the_format_from_before_torch_1_6_is_read_only_where_that_is_safe(
    arguments, bnaudit_command, monkeypatch
):
    given = arguments()
    assert bnaudit_command(*given).status == (0 if torch.__version__ >= "2.6" else 2)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1+cpu"))
    monkeypatch.setattr(torch, "load", pytest.fail)
    refused = bnaudit_command(*given)
    assert refused.status == 2 and "upgrade to torch 2.6" in refused.err


def test_a_pt_that_was_zipped_again_is_not_mapped_as_it_lies(tmp_path):
    torch.save({"x": torch.arange(4096.0)}, tmp_path / "plain.pt")
    with (
        zipfile.ZipFile(tmp_path / "plain.pt") as plain,
        zipfile.ZipFile(tmp_path / "small.ckpt", "w", zipfile.ZIP_DEFLATED) as small,
    ):
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
    assert torch.equal(read_whole(tmp_path / "small.ckpt")["x"], torch.arange(4096.0))


def test_weights_come_from_any_kind_of_file(bnaudit_command):
    weights = networks.plain().state_dict()
    np.savez("w.npz", **weights)
    torch.save(weights, "misnamed.safetensors")
    for name in ("w.npz", "misnamed.safetensors"):
        assert bnaudit_command(*MODEL, "--input-shape", "3,8,8", "--weights", name).status == 0


def test_samples_stay_on_disk(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 3)))
    assert isinstance(read_whole(tmp_path / "x.npy"), np.memmap)
