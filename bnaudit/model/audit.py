"""`bnaudit.audit_model`."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bnaudit.casting.isolation import own_settings
from bnaudit.errors import InputError, NothingMeasuredError
from bnaudit.executor.environment import this_machine
from bnaudit.model.data.batches import Batch
from bnaudit.model.data_sources import DataSource, check_exists, open_data
from bnaudit.model.layers.kernels import Kernel, KernelJudge
from bnaudit.model.loading import LoadedModel, load_model
from bnaudit.model.mode_audit import ModeAudit
from bnaudit.model.records import Assessment, DataSummary, Unaudited
from bnaudit.model.request import AuditRequest, parse_formats, parse_operators, parse_policies, parse_shape
from bnaudit.model.result import ModelAudit
from bnaudit.norms.ops import parse_op
from bnaudit.paths.importing import forgetting_imports
from bnaudit.system.progress import Progress, progress_bar
from bnaudit.tracing.modules import HALVES, float_tensors, unwrapped
from bnaudit.wording import counted, quoted_names

_FEW_SAMPLES, _MOST_ELEMENTS = 4, 1 << 20  # of the batch that is trained on by default, in float64


def audit_model(
    model: nn.Module | str,
    data: Any = None,
    *,
    dtype: object = "fp16",
    train: bool | None = None,
    policy: str | Sequence[str] | None = None,
    low_precision_ops: str | Sequence[str] | None = None,
    advise: bool = False,
    steps: int = 5,
    max_error: float | None = None,
    max_accuracy_drop: float | None = None,
    path: str | Sequence[str] | None = None,
    kernel: Kernel | Sequence[Kernel] | None = None,
    weights: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    samples: int | None = None,
    input_shape: str | Sequence[int] | None = None,
    native: bool = False,
    seed: int = 0,
    threads: int | None = None,
    progress: bool = False,
    op: str | None = None,
) -> ModelAudit:
    """Find what of a model must stay in fp32 when it is cast to 16 bits. The model is left as it was.

    model: an fp32 module, or "hf:NAME", "timm:NAME", "torchvision:NAME" or "FILE.py:FACTORY".
    data: a tensor; an iterable of x, (x, labels) or dicts of keyword arguments, which is read once; the
        path of an image folder, a text file or a tensor file; a list of strings; or None for random input.
    dtype: one or several of "fp16", "bf16" and "fp32".
    train: True audits training on every batch, for at least `steps` steps, and False leaves it out.
        By default it is audited on the first batch, if the model can train.
    policy: those of "cast", "bn_fp32", "autocast", "ops" and "folded" that the bounds apply to, or "all".
        The first two are the default, and always run.
    low_precision_ops: the operators of the policy "ops", such as "conv2d,linear".
    advise: search for few layers to keep in fp32, beyond trying none, the fragile ones and all.
    max_error, max_accuracy_drop: bounds on the output's relative error and on the percentage points of
        accuracy lost. The advice aims for them, and `failures` lists the policies that miss them.
    path, kernel: what to judge on each layer's tensors, as in `bnaudit.sweep`. By default, the model's own.
    weights: a file with a state dict, for a model given by name.
    batch_size, samples, input_shape: for a path or random input. `samples` is the most to use.
    native: leave 16-bit convolutions to torch's CPU kernels, however slow, and do not go by way of fp32.
    progress: draw a progress bar on stderr.
    op: one norm to audit, such as "layer_norm". By default, every norm that the model has.
    """
    started, operators = time.monotonic(), parse_operators(low_precision_ops)
    request = AuditRequest(
        dtypes=parse_formats(dtype),
        train=train,
        policies=parse_policies(policy, operators),
        operators=operators,
        advise=advise,
        steps=steps,
        max_error=max_error,
        max_accuracy_drop=max_accuracy_drop,
        batch_size=batch_size,
        samples=samples,
        input_shape=parse_shape(input_shape),
        native=native,
        seed=seed,
        op=parse_op(op),
        threads=torch.get_num_threads() if threads is None else threads,
    )
    check_exists(data)
    with (
        own_settings(request.seed, request.threads),
        progress_bar(progress) as bar,
        forgetting_imports(),
        KernelJudge(path, kernel, request) as judge,
    ):
        bar.start("loading the model")
        loaded = _loaded(model, weights)
        source = open_data(data, loaded, request)
        start = partial(ModeAudit, loaded.model, request=request, kernels=judge, say=bar.detail, modules={})
        passes = [start("eval"), *([start("train")] if train else [])]
        bar.start("auditing", source.length and source.length + bool(train) * max(source.length, steps))
        left_out, first = _stream(source.batches(loaded), passes, request.steps, bar)
        results, untrained = [result for each in passes for result in each.assessments(source.is_random)], ""
        if train is None:
            try:
                _stream(iter([first]), [training := start("train")], 1, bar)
                results += training.assessments(source.is_random)
                passes.append(training)
            except (InputError, NothingMeasuredError) as error:
                untrained = f"Training was not audited, since {error}."
    if request.max_accuracy_drop is not None and not results[0].labelled:
        raise InputError(
            "a bound on the accuracy drop needs labels, and an output of shape (samples, classes)"
        )
    return ModelAudit(
        model=loaded.name,
        data=_data(source, passes[0], bool(results[0].labelled)),
        results=tuple(results),
        unaudited=_unaudited(passes),
        warnings=(
            *_warnings(loaded, source),
            *_training_warnings(results[-1], left_out),
            *filter(None, [untrained]),
        ),
        request=request,
        environment=this_machine(),
        seconds=round(time.monotonic() - started, 1),
    )


def _loaded(model: nn.Module | str, weights: str | os.PathLike[str] | None) -> LoadedModel:
    if isinstance(model, str):
        loaded = load_model(model, None if weights is None else Path(weights).expanduser())
        return replace(loaded, model=unwrapped(loaded.model))
    if weights is not None:
        raise InputError("weights are for a model given by name; load them into your own module yourself")
    return LoadedModel(type(inner := unwrapped(model)).__name__, inner)


def _stream(
    batches: Iterator[Batch], passes: Sequence[ModeAudit], steps: int, bar: Progress
) -> tuple[int, Batch]:
    """Give each batch to each mode. Returns how many training left out, and a copy of the first's start."""
    latest, first, left_out = None, None, 0
    for batch in batches:
        first = first or batch.first(_FEW_SAMPLES, _MOST_ELEMENTS)
        for each in passes:
            # As drop_last would: batch norm over features has no variance to estimate from one sample.
            if each.mode == "train" and latest is not None and batch.size == 1 < latest.size:
                left_out += 1
            else:
                each.take(batch)
                latest = batch if each.mode == "train" else latest
            bar.advance()
    if first is None:
        raise InputError("there are no batches; an iterator that has been read once is empty")
    while latest is not None and passes[-1].steps < steps:
        passes[-1].take(latest, repeated=True)
        bar.advance()
    return left_out, first


def _data(source: DataSource, evaluated: ModeAudit, labelled: bool) -> DataSummary:
    unreadable = dict(sorted(source.unreadable.items()))
    return DataSummary(
        source.description,
        source.is_random,
        evaluated.samples,
        evaluated.steps,
        source.labels if labelled else "",
        unreadable,
        source.other_files,
    )


def _unaudited(passes: Sequence[ModeAudit]) -> tuple[Unaudited, ...]:
    """What no mode could audit. An auxiliary head that is idle in eval counts as audited if training was."""
    audited = {name for each in passes for name in each.audited}
    found = {name: (entry, name in each.idle) for each in passes for name, entry in each.unaudited.items()}
    return tuple(entry for name, (entry, is_idle) in found.items() if not (is_idle and name in audited))


def _warnings(loaded: LoadedModel, source: DataSource) -> list[str]:
    warnings = [*source.warnings, *loaded.warnings]
    if any(tensor.dtype in HALVES for tensor in float_tensors(loaded.model).values()):
        warnings.append(
            "Part of the model is already in 16 bits. What that rounding cost cannot be seen, "
            "since the reference is rounded too; audit the fp32 model."
        )
    return warnings


def _training_warnings(result: Assessment, left_out: int) -> list[str]:
    """What an audit of training did not cover, though its figures would not show it."""
    if result.mode != "train":
        return []
    warnings = [f"Training left out {counted(left_out, 'single-sample step')}."] if left_out else []
    if frozen := [layer.name for layer in result.layers if not layer.training and layer.momentum]:
        warnings.append(
            f"In training, {quoted_names(frozen)} stayed in eval mode, so batch statistics were not audited "
            "there. Unless they are frozen on purpose, call model.train() first."
        )
    if cut_off := [layer.name for layer in result.layers if layer.dy_strides is None]:
        warnings.append(
            f"No gradient was seen at {quoted_names(cut_off)}, so only the forward pass was judged there."
        )
    return warnings
