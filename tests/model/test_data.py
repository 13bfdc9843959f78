"""Image folders, tensor files and ready batches."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from model import networks
from model.networks import SHAPE, inputs
from torch import nn

import bnaudit
from bnaudit.errors import InputError, NothingMeasuredError
from bnaudit.model.data import images, sample_files
from bnaudit.model.data.batches import as_batch

QUICK = {"path": "torch.cpu.contiguous"}


def picture(mode="RGB", colour=(200, 100, 50), size=(12, 10)):
    from PIL import Image

    return Image.new(mode, size, colour)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "rgb"),
    [
        ("grey.png", "L", 90, (90, 90, 90)),
        ("grey_alpha.png", "LA", (90, 255), (90, 90, 90)),
        ("deep.png", "I;16", 90 * 257, (90, 90, 90)),
        ("float.tif", "F", 0.2, (51, 51, 51)),
        ("bits.bmp", "1", 1, (255, 255, 255)),
        ("alpha.png", "RGBA", (200, 100, 50, 128), (200, 100, 50)),
        ("palette.gif", "RGB", (200, 100, 50), (200, 100, 50)),
        ("print.jpg", "CMYK", (55, 155, 205, 0), (200, 100, 50)),
        ("new.webp", "RGB", (200, 100, 50), (200, 100, 50)),
    ],
)
def test_every_kind_of_pixel_is_read_as_its_colour(tmp_path, name, mode, colour, rgb):
    picture(mode, colour).save(tmp_path / name)
    assert images.read_image(tmp_path / name).getpixel((3, 3)) == pytest.approx(rgb, abs=3)


def test_exif_rotation_is_applied(tmp_path):
    image = picture(colour=(0, 0, 0), size=(32, 16))
    image.paste((255, 255, 255), (0, 0, 16, 16))
    exif = image.getexif()
    exif[0x0112] = 6  # to be turned clockwise, so the left half is the top
    image.save(tmp_path / "phone.jpg", exif=exif)
    upright = images.read_image(tmp_path / "phone.jpg")
    assert upright.size == (16, 32) and upright.getpixel((8, 4))[0] > 250 > 5 > upright.getpixel((8, 28))[0]


def test_a_real_folder_is_read_and_what_is_not_is_counted(tmp_path):
    for name in ("3/A.JPG", "3/deep/er/b.Png", "7/c é.jpeg", "loose.png", ".cache/hidden.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture().save(tmp_path / name)
    (tmp_path / "3/cut.jpg").write_bytes((tmp_path / "3/A.JPG").read_bytes()[:-20])
    for name in ("notes.txt", "Thumbs.db", "3/._A.JPG", "7/empty.png"):
        (tmp_path / name).touch()
    (tmp_path / "7/gone.png").symlink_to("nowhere")
    (tmp_path / "7/loop").symlink_to(tmp_path)
    audit = bnaudit.audit_model(networks.plain(1), tmp_path, input_shape=SHAPE, batch_size=3, **QUICK)
    data = audit.data
    assert (data.samples, data.batches, data.other_files, audit.result().labelled) == (4, 2, 3, 3)
    assert list(data.unreadable) == ["3/cut.jpg", "7/empty.png", "7/gone.png"]


def test_a_folder_with_nothing_readable_is_refused(tmp_path):
    with pytest.raises(InputError, match="no images"):
        bnaudit.audit_model(networks.plain(1), tmp_path, **QUICK)
    (tmp_path / "a.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"none of the 1 images.*a\.jpg"):
        bnaudit.audit_model(networks.plain(1), tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["val/Tabby_Cat", "val/dog/puppies", "val/car"], [1, 0, None]),
        (["crane"], [None]),  # two classes have that name
        (["3", "01"], [3, 1]),
        (["n04", "n01", "n03", "n02"], [3, 0, 2, 1]),
        (["n04", "n01"], [None, None]),  # too few to be every class, so their order means nothing
    ],
)
def test_folders_give_labels_only_where_the_class_is_clear(folders, expected):
    listing = images.Listing(Path(), tuple(Path(folder, "a.png") for folder in folders), 0)
    labels, _ = images.folder_labels(listing, ["dog", "tabby, tabby cat", "crane", "crane"], 4)
    assert [labels.get(Path(folder)) for folder in folders] == expected


def test_the_default_preprocessing_crops_the_centre_and_normalises():
    image = picture(colour=(0, 0, 0), size=(300, 100))
    image.paste((255, 255, 255), (90, 0, 210, 100))
    white = [(1 - 0.485) / 0.229, (1 - 0.456) / 0.224, (1 - 0.406) / 0.225]
    assert torch.allclose(images.imagenet_preprocess(SHAPE)(image), torch.tensor(white).view(3, 1, 1))
    assert images.imagenet_preprocess((1, 4, 6))(image).shape == (1, 4, 6)


def write(file, x, labels):
    from safetensors.torch import save_file

    writers = {
        "a.npy": lambda: np.save(file, np.asfortranarray(x.numpy().astype(">f8"))),
        "a.npz": lambda: np.savez(file, images=x.numpy(), y=labels.numpy()[:, None] * 1.0),
        "a.PT": lambda: torch.save((x, labels), file),
        "old.pth": lambda: torch.save(
            {"x": x, "labels": labels.tolist()}, file, _use_new_zipfile_serialization=False
        ),
        "a.safetensors": lambda: save_file({"anything": x, "labels": labels}, file),
    }
    writers[file.name]()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.PT", "old.pth", "a.safetensors"])
def test_tensor_files_give_their_values(tmp_path, name):
    write(tmp_path / name, inputs(), torch.arange(8))
    batches = list(
        sample_files.file_batches(*sample_files.inputs_and_labels(tmp_path / name), size=3, samples=7)
    )
    assert torch.equal(torch.cat([batch.args[0] for batch in batches]).float(), inputs()[:7])
    assert batches[-1].labels == (None if name == "a.npy" else torch.tensor([6]))


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz"])
def test_pickled_objects_are_not_loaded(tmp_path, suffix):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = tmp_path / f"data{suffix}"
    if suffix == ".pt":
        torch.save(MakesFolder(), file)
    else:
        (np.save if suffix == ".npy" else np.savez)(file, np.array([MakesFolder()]))
    with pytest.raises(InputError, match=r"[Oo]bject"):
        bnaudit.audit_model(networks.plain(1), file, **QUICK)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short"])
def test_a_damaged_file_is_named(tmp_path, suffix, content):
    (tmp_path / f"data{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=f"data{suffix}"):
        sample_files.inputs_and_labels(tmp_path / f"data{suffix}")


def test_a_pair_is_input_and_labels_unless_the_model_needs_both():
    x, indices, one, two = inputs(), torch.arange(8), nn.ReLU(), nn.Bilinear(1, 1, 1)
    shapes = [
        (len(batch.args), list(batch.kwargs), batch.labels is not None)
        for batch in (
            as_batch([x.numpy(), indices], one, 1),
            as_batch((x, x), one, 1),
            as_batch((x, indices), two, 1),
            as_batch((x, x, indices), two, 1),
            as_batch({"input": x, "labels": indices}, one, 1),
        )
    ]
    assert shapes == [(1, [], True), (1, [], False), (2, [], False), (2, [], True), (0, ["input"], True)]


def test_training_leaves_out_a_last_batch_of_one():
    audit = bnaudit.audit_model(
        nn.BatchNorm1d(3), inputs(5)[:, :, 0, 0].split(4), train=True, steps=1, **QUICK
    )
    assert [result.samples for result in audit.results] == [5, 4]
    assert "left out 1" in audit.warnings[0]


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batches"),
        (["text"], {}, "needs a tokenizer"),
        ([None], {}, "no tensor"),
        (3, {}, "not int"),
        (torch.utils.data.TensorDataset(inputs()), {}, "DataLoader"),
        (inputs(0), {}, "empty"),
        (inputs() / 0, {}, "NaN or inf"),
        (inputs()[:, :2], {}, r"fails in eval mode on input of shape \(8, 2, 8, 8\)"),
        ((inputs(), torch.arange(3)), {}, "8 samples but 3 labels"),
        ((inputs(), torch.arange(8) + 5), {}, "only 10 classes"),
        (inputs(), {"max_accuracy_drop": 1}, "needs labels"),
        (inputs(), {"max_error": float("nan")}, "finite number"),
        (inputs(), {"dtype": "fp64"}, "is the reference"),
        (inputs(), {"policy": "fold"}, "did you mean folded"),
        (inputs(), {"steps": 0}, "at least 1"),
        (None, {"input_shape": "3,-1"}, "input shape"),
        (None, {"input_shape": "3x99999x99999"}, "over the limit"),
    ],
)
def test_bad_input_names_its_cause(batches, options, message):
    with pytest.raises(InputError, match=message):
        bnaudit.audit_model(networks.plain(1), batches, **options, **QUICK)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ((nn.Linear(5, 2), nn.BatchNorm1d(2)), (2, 2)),
        ((nn.Conv1d(4, 2, 1, stride=32), nn.BatchNorm1d(2)), (2, 2, 7)),
        ((nn.Conv2d(1, 2, 1, stride=32), nn.BatchNorm2d(2)), (2, 2, 7, 7)),
    ],
)
def test_random_input_fits_the_first_layer(layers, shape):
    audit = bnaudit.audit_model(nn.Sequential(*layers), batch_size=2, **QUICK)
    assert audit.data.random and audit.result().layers[0].shape == shape


def test_a_wrong_guess_asks_for_a_shape_only_if_there_is_batch_norm():
    with pytest.raises(InputError, match="--input-shape"):
        bnaudit.audit_model(nn.Sequential(nn.BatchNorm2d(1), nn.Linear(3, 3)), **QUICK)
    with pytest.raises(NothingMeasuredError, match="no norm module"):
        bnaudit.audit_model(nn.Embedding(3, 3), **QUICK)
