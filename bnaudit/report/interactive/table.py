"""Measurements as a tidy table: one row for each path, case and output."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bnaudit.results import Measurement, OutputError, bits_lost
from bnaudit.store.files import FileKind, writing
from bnaudit.wording import dimensions

_OF_RECIPE = (
    "dtype", "params", "range", "layout", "n", "channels", "values", "scale", "offset", "spread", "period",
    "weights", "running", "gradient", "gradient_scale", "training", "eps", "momentum", "seed",
)  # fmt: skip
_OF_MEASUREMENT = ("stage", "series", "threads", "seconds", "implementation", "digest", "message")
_OF_ERROR = (
    "ratio", "size_ulps", "max_abs", "rms_abs", "max_rel", "rms_rel", "max_ulp", "rms_ulp", "bias_ulp",
    "correctly_rounded", "got", "exact",
)  # fmt: skip
_COUNTS = ("elements", "non_finite", "overflowed", "ill_conditioned")
COLUMNS = (
    "measurement", "path", *_OF_RECIPE[:4], "output", "verdict", "bits_lost", "fault", *_OF_ERROR, *_COUNTS,
    "shape", "strides", *_OF_RECIPE[4:], *_OF_MEASUREMENT,
    "storage", "frozen", "autograd", "relative", "op", "groups", "terms",
)  # fmt: skip
_TABLE = FileKind("a table", ",".join(COLUMNS[:4]), within=100)
_FORMULA_STARTS = ("=", "+", "-", "@")


def rows(measurements: Sequence[Measurement]) -> Iterator[dict[str, Any]]:
    """The table's rows. A call that crashed, was declined or is faulty as a whole has one with no output."""
    for index, m in enumerate(measurements):
        case = {
            "measurement": index,
            "path": m.path,
            "shape": dimensions(m.recipe.shape),
            "strides": " ".join(f"{tensor}:{name}" for tensor, name in m.recipe.strides.fields().items()),
            "storage": " ".join(
                f"{tensor}:{offset}" for tensor, offset in m.recipe.storage.nonzero().items()
            ),
            "frozen": " ".join(m.recipe.frozen),
            "autograd": m.recipe.autograd,
            **{name: getattr(m.recipe, name) for name in (*_OF_RECIPE, "op", "groups", "terms")},
            **{name: getattr(m, name) for name in _OF_MEASUREMENT},
        }
        if m.fault or not m.outputs:
            yield {**case, "output": "", "verdict": m.verdict, "fault": m.fault}
        for output, error in m.outputs.items():
            yield {**case, "output": output, **_figures(error)}


def _figures(error: OutputError) -> dict[str, Any]:
    figures = {name: getattr(error, name) for name in ("verdict", "fault", *_COUNTS)}
    if error.has_finite:
        figures |= {name: getattr(error, name) for name in _OF_ERROR} | {"bits_lost": bits_lost(error.ratio)}
        figures["relative"] = error.relative if error.relative or not error.max_abs else None  # version 1
    return figures


def write_csv(measurements: Sequence[Measurement], file: Path, *, overwrite: bool) -> None:
    _TABLE.check(file, overwrite=overwrite, option="overwrite=True")
    with (
        writing(file),
        file.open("w", newline="", encoding="utf-8", errors="backslashreplace") as stream,
    ):
        writer = csv.DictWriter(stream, COLUMNS)
        writer.writeheader()
        writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows(measurements))


def _inert(value: object) -> object:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
