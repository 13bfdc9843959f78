"""Folders of images, as people really keep them."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnaudit.errors import InputError
from bnaudit.model.data.batches import NO_LABEL, Batch
from bnaudit.system.extras import require
from bnaudit.wording import counted, one_line

Preprocess = Callable[[Any], Tensor]  # from a PIL image in RGB

# Pillow would go by the contents, and some formats (EPS) start another program.
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".avif", ".jp2", ".heic", ".heif",
)  # fmt: skip
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CROP_SHARE = 0.875


@dataclass(frozen=True)
class Listing:
    root: Path
    images: tuple[Path, ...]  # relative to `root`
    other_files: int


def list_images(root: Path, seed: int) -> Listing:
    """Every image beneath `root`, shuffled the same way on any machine so that batches mix the classes."""
    if root.is_file():
        return Listing(root.parent, (Path(root.name),), 0)
    images, other_files = [], 0

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename}: {error.strerror}")

    for folder, children, files in os.walk(root, onerror=refuse, followlinks=True):
        above = {parent.resolve() for parent in (Path(folder), *Path(folder).parents)}
        children[:] = [
            name
            for name in children
            if not name.startswith(".") and name != "__MACOSX" and Path(folder, name).resolve() not in above
        ]
        found = [name for name in files if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")]
        images += [Path(folder, name).relative_to(root) for name in found]
        other_files += len(files) - len(found)
    if not images:
        raise InputError(f"no images in {root}; it has {counted(other_files, 'other file')}")
    images.sort(key=lambda path: hashlib.sha256(os.fsencode(f"{seed}/{path.as_posix()}")).digest())
    return Listing(root, tuple(images), other_files)


def _pillow() -> Any:
    return require("PIL.Image", "images", "reading images")


def blank(size: tuple[int, int]) -> Any:
    return _pillow().new("RGB", size)


def prepared(preprocess: Preprocess, image: Any, name: object) -> Tensor:
    try:
        return torch.as_tensor(preprocess(image))
    except Exception as error:
        raise InputError(f"preprocessing {name} raised {one_line(error)}") from error


def read_image(file: Path) -> Any:
    """Read an image upright and in RGB. Alpha is dropped, as by torchvision's and timm's own loaders."""
    _pillow()
    from PIL import Image, ImageOps

    Image.init()
    if not file.is_file():
        raise OSError("not a regular file")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about odd metadata, which is of no use here
        with Image.open(file, formats=[name for name in _DECODERS if name in Image.OPEN]) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode[0] in "IF":  # convert() would clip 16 bits to white, and floats in [0, 1] to black
            values = np.asarray(image, np.float64)
            top = (1 if values.max() <= 1 else 255) if image.mode == "F" else 65535
            image = Image.fromarray(np.rint(values * (255 / max(top, values.max()))).clip(0).astype(np.uint8))
        return image.convert("RGB")


def imagenet_preprocess(shape: tuple[int, ...]) -> Preprocess:
    """For a model that brings none: resize, crop the centre and normalise, as for ImageNet."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(f"images need an input shape of 1 or 3 channels, a height and a width, not {shape}")
    channels, height, width = shape
    mean, std = (
        torch.tensor(values).view(channels, -1).mean(1) for values in (_IMAGENET_MEAN, _IMAGENET_STD)
    )

    def preprocess(image: Any) -> Tensor:
        from PIL import Image

        scale = _CROP_SHARE * min(image.width / width, image.height / height)
        left, top = (image.width - width * scale) / 2, (image.height - height * scale) / 2
        box = (left, top, image.width - left, image.height - top)
        resized = image.convert("RGB" if channels == 3 else "L").resize(
            (width, height), Image.Resampling.BILINEAR, box
        )
        pixels = torch.from_numpy(np.array(resized, np.float32).reshape(height, width, channels))
        return ((pixels / 255 - mean) / std).permute(2, 0, 1).contiguous()

    return preprocess


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def folder_labels(listing: Listing, names: Sequence[str], classes: int) -> tuple[dict[Path, int], str]:
    """The class of each folder that holds images, and how it was told, for a model with `classes` outputs."""
    meanings: dict[str, set[int]] = {}
    for index, name in enumerate(names):
        for synonym in {name, *name.split(",")}:
            meanings.setdefault(_plain(synonym), set()).add(index)
    by_name = {name: min(indices) for name, indices in meanings.items() if len(indices) == 1}
    folders = {image.parent for image in listing.images}
    tops = sorted({folder.parts[0] for folder in folders if folder.parts})
    named = {
        f: known[-1] for f in folders if (known := [by_name[p] for p in map(_plain, f.parts) if p in by_name])
    }
    if named:
        return named, "folder names matched to the model's class names"
    if tops and all(top.isdecimal() and int(top) < classes for top in tops):
        return {f: int(f.parts[0]) for f in folders if f.parts}, "folder names read as class indices"
    if len(tops) == classes > 1:
        order = {top: index for index, top in enumerate(tops)}
        return {f: order[f.parts[0]] for f in folders if f.parts}, "folders numbered in sorted order"
    return {}, ""


def image_batches(
    listing: Listing,
    preprocess: Preprocess,
    labels: dict[Path, int],
    size: int,
    samples: int,
    unreadable: dict[str, str],
) -> Iterator[Batch]:
    """Up to `samples` images. Those that cannot be read go into `unreadable`, with the reason."""
    pending: list[tuple[Tensor, int]] = []

    def flush() -> Batch:
        tensors, classes = zip(*pending, strict=True)
        pending.clear()
        return Batch((torch.stack(tensors),), {}, torch.tensor(classes) if labels else None)

    read = 0
    for name in listing.images:
        if read == samples:
            break
        try:
            image = read_image(listing.root / name)
        except InputError:
            raise
        except Exception as error:  # decoders raise all sorts
            is_unknown = type(error).__name__ == "UnidentifiedImageError"
            reason = "not an image that Pillow can decode" if is_unknown else getattr(error, "strerror", None)
            unreadable[name.as_posix()] = reason or one_line(error)
            continue
        tensor = prepared(preprocess, image, name)
        if pending and tensor.shape != pending[0][0].shape:  # some models keep each image's proportions
            yield flush()
        pending.append((tensor, labels.get(name.parent, NO_LABEL)))
        read += 1
        if len(pending) == size:
            yield flush()
    if pending:
        yield flush()
    if not read:
        first, reason = next(iter(unreadable.items()))
        raise InputError(
            f"none of the {len(unreadable)} images in {listing.root} can be read ({first}: {reason})"
        )
