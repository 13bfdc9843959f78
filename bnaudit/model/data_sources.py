"""Turning whatever was given as data into a stream of batches."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bnaudit.casting.isolation import OriginalGuard, private_copy, set_mode
from bnaudit.errors import InputError, NothingMeasuredError
from bnaudit.model.data import images, text
from bnaudit.model.data.batches import Batch, as_batch, each_batch, random_batches
from bnaudit.model.data.sample_files import file_batches, inputs_and_labels
from bnaudit.model.loading import LoadedModel
from bnaudit.model.request import DEFAULT_BATCH, AuditRequest
from bnaudit.model.running.runner import ModelError, Runner, class_scores
from bnaudit.norms.ops import subject_of
from bnaudit.tracing.norm_layers import possible_ops
from bnaudit.wording import counted

DEFAULT_SHAPE = (3, 224, 224)
_CHANNELS = ("in_channels", "in_features", "num_features")
_SIZES_AFTER_CHANNELS = (
    ((nn.Linear, nn.BatchNorm1d), ()),
    ((nn.Conv1d,), (224,)),
    ((nn.Conv2d, nn.BatchNorm2d), DEFAULT_SHAPE[1:]),
    ((nn.Conv3d, nn.BatchNorm3d), (16, 32, 32)),
)
RANDOM_WARNING = (
    "No data was given, so the input is RANDOM NOISE. Activations on real data differ, and so may every "
    "figure and the advice."
)


@dataclass(frozen=True, eq=False)
class DataSource:
    given: Iterable[Any]
    description: str
    length: int | None = None  # in batches, if known
    is_random: bool = False
    labels: str = ""  # where they came from
    warnings: tuple[str, ...] = ()
    other_files: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)  # filled as the batches are read

    def batches(self, loaded: LoadedModel) -> Iterator[Batch]:
        return (as_batch(batch, loaded.model, number) for number, batch in enumerate(self.given, 1))


def check_exists(data: object) -> None:
    """Refuse a mistyped path, before a model is downloaded."""
    if isinstance(data, str | os.PathLike) and not (os.fspath(data) and Path(data).expanduser().exists()):
        raise InputError(f"no such file or folder: {data}")


def open_data(data: Any, loaded: LoadedModel, request: AuditRequest) -> DataSource:
    size = request.batch_size or DEFAULT_BATCH
    if data is None:
        shape, samples = request.input_shape or _working_shape(loaded, request.ops), request.samples or size
        batches = random_batches(shape, size, samples, request.seed)
        description = f"random normal input of shape {shape}"
        return DataSource(
            batches, description, math.ceil(samples / size), is_random=True, warnings=(RANDOM_WARNING,)
        )
    if isinstance(data, list | tuple) and data and all(isinstance(each, str) for each in data):
        return _text_source("\n\n".join(data), "the text given", loaded, request)
    if not isinstance(data, str | os.PathLike):
        if request.samples or request.input_shape:
            raise InputError(
                "samples and input_shape apply to a path or to random input, not to ready batches"
            )
        given = each_batch(data)
        return DataSource(given, "the batches given", _length(given), labels="given with the batches")
    path = Path(data).expanduser()
    if path.is_dir() or path.suffix.lower() in images.IMAGE_SUFFIXES:
        return _image_source(path, size, loaded, request)
    if text.is_for(path, loaded.model):
        return _text_source(text.read(path, request.samples), f"text in {path}", loaded, request)
    x, labels = inputs_and_labels(path)
    if request.input_shape and request.input_shape != tuple(x.shape[1:]):
        raise InputError(f"the samples in {data} have shape {tuple(x.shape[1:])}, not {request.input_shape}")
    samples = min(len(x), request.samples or len(x))
    return DataSource(
        file_batches(x, labels, size, samples), str(data), math.ceil(samples / size), labels="in the file"
    )


def _length(given: Iterable[Any]) -> int | None:
    try:
        return len(given) if isinstance(given, Sized) else None
    except TypeError:  # a DataLoader over an iterable dataset
        return None


def _guessed_shape(model: nn.Module) -> tuple[int, ...]:
    """Guess a sample's shape from the first layer that says how many channels it takes."""
    for module in model.modules():
        for kinds, sizes in _SIZES_AFTER_CHANNELS:
            if isinstance(module, kinds):
                return next(getattr(module, name) for name in _CHANNELS if hasattr(module, name)), *sizes
    return DEFAULT_SHAPE


def _working_shape(loaded: LoadedModel, ops: Collection[str]) -> tuple[int, ...]:
    """A shape of random input that the model takes, when the user named none."""
    if getattr(loaded.model, "main_input_name", "") == "input_ids":
        raise InputError("this model takes text; give some with --data FILE.txt")
    if loaded.preprocess is not None:
        return tuple(images.prepared(loaded.preprocess, images.blank(DEFAULT_SHAPE[1:]), "an image").shape)
    shape = _guessed_shape(loaded.model)
    try:
        _probe(loaded, next(random_batches(shape, 2, 2, seed=0)))
    except ModelError as error:
        failure = f"fails on random input of shape {shape}; give --data or --input-shape ({error})"
        if any(op in ops for module in loaded.model.modules() for op in possible_ops(module)):
            raise InputError(f"the model {failure}") from error.__cause__
        raise NothingMeasuredError(
            f"the model has no {subject_of(ops)} module to audit. "
            f"Functional calls could not be looked for, since it {failure}"
        ) from error.__cause__
    return shape


def _text_source(words: str, description: str, loaded: LoadedModel, request: AuditRequest) -> DataSource:
    ids = text.token_ids(words, loaded.model, loaded.preprocess if loaded.from_factory else None)
    batches = text.text_batches(ids, loaded.model, request.batch_size, request.samples)
    if sum(batch.args[0].numel() for batch in batches) < len(ids) - 1:
        description = f"the start of the {description.removeprefix('the ')}"
    return DataSource(batches, description, len(batches))


def _image_source(path: Path, size: int, loaded: LoadedModel, request: AuditRequest) -> DataSource:
    listing = images.list_images(path, request.seed)
    preprocess, warnings = loaded.preprocess, []
    if preprocess is None or request.input_shape:
        is_grey = _guessed_shape(loaded.model) == (1, *DEFAULT_SHAPE[1:])
        shape = request.input_shape or ((1, *DEFAULT_SHAPE[1:]) if is_grey else DEFAULT_SHAPE)
        preprocess = images.imagenet_preprocess(shape)
        why = "in place of the model's own way" if loaded.preprocess else "since the model names no other way"
        warnings.append(f"Images were resized to {shape} and normalised as for ImageNet, {why}.")
    labels: dict[Path, int] = {}
    origin = ""
    if any(image.parent.parts for image in listing.images):
        probe = next(images.image_batches(listing, preprocess, {}, 2, 2, {}))
        if classes := _classes(loaded, probe):
            labels, origin = images.folder_labels(listing, loaded.class_names, classes)
        folders = {image.parent for image in listing.images if image.parent.parts}
        if classes and (unmatched := sorted(folder.as_posix() for folder in folders - labels.keys())):
            warnings.append(
                f"No class of the model matches {counted(len(unmatched), 'folder')}, "
                f"such as {unmatched[0]!r}; accuracy leaves those images out."
            )
    samples = min(len(listing.images), request.samples or len(listing.images))
    unreadable: dict[str, str] = {}
    return DataSource(
        images.image_batches(listing, preprocess, labels, size, samples, unreadable),
        f"images in {path}",
        math.ceil(samples / size),
        labels=origin,
        warnings=tuple(warnings),
        other_files=listing.other_files,
        unreadable=unreadable,
    )


def _probe(loaded: LoadedModel, batch: Batch) -> list[Tensor]:
    runner = Runner(set_mode(private_copy(loaded.model), "eval"))
    with OriginalGuard(loaded.model):
        return runner.run(batch, seed=0).outputs


def _classes(loaded: LoadedModel, probe: Batch) -> int:
    """How many classes the model tells apart; 0 if it is no classifier."""
    try:
        outputs = _probe(loaded, probe)
    except ModelError:  # the audit proper will report it
        return 0
    scores = class_scores(outputs, probe)
    return 0 if scores is None else scores.shape[1]
