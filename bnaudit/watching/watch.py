"""`bnaudit.watch`."""

import io
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import nn

from bnaudit.errors import EXIT_GATE_FAILED, InputError
from bnaudit.executor.environment import this_machine
from bnaudit.norms.ops import OPS, parse_ops
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.store.files import REPORT, write_atomically
from bnaudit.store.watches import (
    SUMMARY,
    WATCH_FOLDER,
    WORST_CALL,
    claim_folder,
    folder_of_rank,
    launched_rank,
)
from bnaudit.tracing.intercept_calls import listening
from bnaudit.tracing.modules import unwrapped
from bnaudit.watching.abrupt_exit import before_abrupt_exit
from bnaudit.watching.conclusion import WITHOUT_COMPILING, eager_command
from bnaudit.watching.problems import with_conclusions
from bnaudit.watching.records import WatchedLayer
from bnaudit.watching.replay.references import References
from bnaudit.watching.result import WatchResult
from bnaudit.watching.watcher import Watcher, WorstCall, distributed_rank
from bnaudit.wording import one_line, printable

_CHANNELS_LISTED = 64
_FILES = (SUMMARY, REPORT, WORST_CALL)
_SAVING_SHARE, _FREE_SECONDS = 0.002, 0.2  # of a run, for saving in case it is killed outright


def _stamp(file: Path) -> tuple[int, ...]:
    """What changes when a file is written. Empty if it is not there."""
    if not file.exists():
        return ()
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _whereabouts(worst: WorstCall) -> dict[str, Any]:
    return {
        "layer": worst.layer,
        "step": worst.taken.moment.step,
        "channels": list(worst.taken.channels)[:_CHANNELS_LISTED],
    }


def _dump(worst: WorstCall) -> bytes:
    """The call as `bnaudit check` reads it."""
    call, stream = worst.judged.call, io.BytesIO()
    outputs = {f"new_{n}" if n in RUNNING_STATISTICS else n: tensor for n, tensor in call.outputs.items()}
    tensors = {"x": call.x, **call.vectors, **({} if call.dy is None else {"dy": call.dy}), **outputs}
    settings = call.settings()
    flat = {name: tensor.flatten(4) if tensor.ndim > 5 else tensor for name, tensor in tensors.items()}
    if worst.judged.rounds_before_weight:
        settings["rounds_before_weight"] = True
    torch.save({**flat, **settings, "channel_axis": OPS[call.op].axis}, stream)
    return stream.getvalue()


class Watch:
    """What `bnaudit.watch` returns. Its members may be read during the run, and after it."""

    def __init__(
        self,
        model: nn.Module | None,
        out: Path | None,
        *,
        ops: Sequence[str],
        references: References,
        overwrite: bool = False,
        strict: bool = False,
        quiet: bool = False,
        every: int | None = None,
        channels: int | None = None,
        command: str = "",
    ) -> None:
        self._model, self._out, self._overwrite, self._command = model, out, overwrite, command
        self._strict, self._quiet, self._references = strict, quiet, references
        self._watcher = Watcher(ops, every, channels, references, self._on_news)
        self._listening, self._stack, self._process = ExitStack(), ExitStack(), os.getpid()
        self._saving_seconds = self._ended_at = 0.0
        self._ended, self._is_cut_off, self._has_told_of_compiling = "", False, False
        self._saved_worst: tuple[Path, WorstCall | None] | None = None
        self._machine: dict[str, str] = {}
        self._folders_taken: set[Path] = set()
        self._written: dict[Path, tuple[int, ...]] = {}  # our files, each with its stamp

    @property
    def layers(self) -> tuple[WatchedLayer, ...]:
        """One for each layer that was seen, in the order of their first calls."""
        return self._result().layers

    @property
    def failures(self) -> tuple[str, ...]:
        """A line for each problem, and for whatever ran without being judged."""
        return self._result().failures

    @property
    def outcome(self) -> str:
        """`pass`, `fail` or `inconclusive`."""
        return self._result().outcome

    @property
    def passed(self) -> bool:
        return not self.failures

    def summary(self) -> dict[str, Any]:
        """The object in `watch.json`."""
        return self._result().summary()

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `watch.json`, `worst_call.pt` and `index.html` into `folder`."""
        place = Path(folder).expanduser()
        WATCH_FOLDER.check(place, overwrite=overwrite)
        self._write(self._result(), place, with_page=True)

    def __repr__(self) -> str:
        return repr(self._result())

    def __enter__(self) -> "Watch":
        if self._ended:
            raise InputError("a watch is for one `with` block; call bnaudit.watch again")
        self._watcher.rank = launched_rank() if distributed_rank() is None else distributed_rank()
        if self._out:
            self._folder()
        self._ended, self._machine = "running", this_machine()
        self._listening.enter_context(listening(self._watcher))
        self._watcher.start(self._model)
        if self._out or self._strict:
            self._stack.enter_context(before_abrupt_exit(self._end_abruptly))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        with self._stack:
            self._end("finished" if is_clean or error is None else one_line(error).removesuffix(": "))
        if self._strict and is_clean and os.getpid() == self._process and (failures := self.failures):
            raise AssertionError(printable("\n".join(failures)))

    def _end_abruptly(self, status: int, cut_off_by: str) -> int:
        self._is_cut_off = bool(cut_off_by)
        self._end(cut_off_by or (f"os._exit({status})" if status else "finished"))
        return EXIT_GATE_FAILED if self._strict and not status and self.failures else status

    def _end(self, how: str) -> None:
        self._listening.close()
        if os.getpid() != self._process:
            return
        self._watcher.finish()
        self._ended, self._ended_at, lines = how, time.perf_counter(), []
        if not self._is_cut_off and self._result().outcome == "fail":
            self._diagnose()
        try:
            if self._out:
                self._write(self._result(), folder := self._folder(), with_page=True)
                lines.append(f"Report: {folder / REPORT}")
        except Exception as error:  # which must not hide the run's own
            lines.append(f"bnaudit watch could not write its results: {error}")
            self._quiet = False
        self._say("", repr(self), *lines)

    def _diagnose(self) -> None:
        from bnaudit.watching.diagnosis import diagnose

        self._save_so_far(is_urgent=True)
        self._say("bnaudit watch: the run has ended. Finding causes and trying fixes; Ctrl-C skips this.")
        try:
            diagnose(self._watcher)
        except KeyboardInterrupt:
            self._say("bnaudit watch: skipped.")

    def _say(self, *lines: str) -> None:
        if not self._quiet:
            with suppress(OSError, ValueError):  # the terminal has gone, or the script has closed the stream
                print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)

    def _on_news(self, is_urgent: bool) -> None:
        if self._watcher.is_compiled and not self._has_told_of_compiling:
            self._has_told_of_compiling = True
            self._say(f"bnaudit watch: {WITHOUT_COMPILING}", f"  {eager_command(self._command)}")
        self._save_so_far(is_urgent)

    def _folder(self) -> Path:
        assert self._out
        folder = folder_of_rank(self._out, self._watcher.rank)
        if folder not in self._folders_taken:
            claim_folder(self._out, self._watcher.rank, overwrite=self._overwrite)
            self._folders_taken.add(folder)
        # The script may write a file of its own under one of our names. Ours then move out of its way.
        while any(_stamp(folder / name) not in ((), self._written.get(folder / name)) for name in _FILES):
            for file in (folder / name for name in _FILES):
                if _stamp(file) == self._written.pop(file, None):
                    file.unlink(missing_ok=True)
            folder = folder / "bnaudit"
        return folder

    def _save_so_far(self, is_urgent: bool) -> None:
        started = time.perf_counter()
        allowed = _FREE_SECONDS + _SAVING_SHARE * (started - self._watcher.started)
        if self._out and (is_urgent or self._saving_seconds <= allowed):
            with suppress(InputError):  # if it lasts, it is reported at the end
                self._write(replace(self._result(), is_cut_off=True), self._folder(), with_page=False)
            self._saving_seconds += time.perf_counter() - started

    def _write(self, result: WatchResult, folder: Path, *, with_page: bool) -> None:
        worst, summary = self._watcher.worst, result.summary()
        try:
            write_atomically(
                folder / SUMMARY, json.dumps(summary, separators=(",", ":"), allow_nan=False) + "\n"
            )
            (folder / REPORT).unlink(missing_ok=True)
            if not worst:
                (folder / WORST_CALL).unlink(missing_ok=True)
            elif with_page or self._saved_worst != (folder, worst):
                write_atomically(folder / WORST_CALL, _dump(worst))
            self._saved_worst = folder, worst
            if with_page:
                result.to_html(folder / REPORT, overwrite=True)
        finally:
            self._written |= {folder / name: _stamp(folder / name) for name in _FILES}

    def _result(self) -> WatchResult:
        watcher = self._watcher
        if self._ended == "running":
            with watcher.quietly():
                watcher.non_finite.read()
        with watcher.unnoticed():
            layers = list(watcher.layers.values())
            steps = {"train": True, "eval": False}
            return WatchResult(
                layers=with_conclusions([layer.result() for layer in layers], watcher.non_finite.events),
                unseen=(
                    *watcher.coverage.unseen(watcher.layers),
                    *self._references.unused(layer.kind for layer in layers),
                ),
                non_finite=watcher.non_finite.with_extents(),
                skipped_steps=watcher.non_finite.skipped_steps,
                steps={
                    mode: max((each.steps[key] for each in layers), default=0) for mode, key in steps.items()
                },
                troubles=tuple(watcher.troubles),
                worst_call=_whereabouts(watcher.worst) if watcher.worst else None,
                ended=self._ended or "running",
                seconds=(self._ended_at or time.perf_counter()) - watcher.started,
                own_seconds=watcher.seconds,
                ops=tuple(watcher.ops),
                is_cut_off=self._is_cut_off,
                is_compiled=watcher.is_compiled,
                rank=watcher.rank,
                command=self._command,
                environment=self._machine | watcher.devices,
            )


def watch(
    model: nn.Module | None = None,
    *,
    op: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    strict: bool = False,
    quiet: bool = False,
    every: int | None = None,
    channels: int | None = None,
    reference: Mapping[type | str, Callable[..., Any]] | None = None,
) -> Watch:
    """Judge the norms' calls made inside `with bnaudit.watch(model) as watched:`, and change none.

    model: whose calls to judge; by default, those of every model.
    op: the norms to judge, such as "batch_norm" or "layer_norm,rms_norm". By default, all.
    out: a folder for the JSON, the report and the worst call, which are written however the block ends.
    strict: raise AssertionError as the block ends, unless `watched.passed`. Nothing else is ever raised.
    quiet: print no summary on stderr.
    every: judge each layer once in so many steps. By default, as often as 1% of the time allows.
    channels: how many to take in turn from a call. The one furthest from zero is added.
    reference: for a class of layer, or its name, a function that does in plain PyTorch what its forward
        should. It takes the layer, and then the layer's own arguments.
    """
    for name, count in (("every", every), ("channels", channels)):
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise InputError(f"{name} must be a whole number of at least 1, not {count!r}")
    return Watch(
        None if model is None else unwrapped(model),
        None if out is None else Path(out).expanduser().absolute(),  # the run may change folder
        ops=parse_ops(op),
        references=References(reference),
        overwrite=overwrite,
        strict=strict,
        quiet=quiet,
        every=every,
        channels=channels,
    )
