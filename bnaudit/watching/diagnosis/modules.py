"""Trying, on a snapshot, which modules must compute in fp32."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from bnaudit.casting.keeping import REPLACE_THE_CAST, keep_fp32
from bnaudit.casting.search import MOST_RUNS, as_patterns, fewest_modules, numbers_as_wildcards
from bnaudit.floats.formats import parse_format
from bnaudit.watching.diagnosis.names import as_code
from bnaudit.watching.snapshot import Snapshot
from bnaudit.wording import quoted_names

Change = Callable[[nn.Module], object]
_SECONDS = 30  # for the search


class ModelChange(NamedTuple):
    words: str
    code: str
    change: Change
    low: torch.dtype | None = None  # in place of the run's own


def fp32_modules(
    snapshot: Snapshot, is_fixed: Callable[[Change], bool], *, in_every_block: bool = False
) -> ModelChange | None:
    rest = parse_format(snapshot.low).name if snapshot.low and not snapshot.autocast else None

    def keeping(names: list[str]) -> Change:
        return lambda model: keep_fp32(model.float(), names, rest)

    def is_enough(names: list[str]) -> bool:
        try:
            return is_fixed(keeping(names))
        except RuntimeError:  # the model's own code cannot mix these dtypes
            return False

    started = time.perf_counter()
    is_enough([])
    runs = min(MOST_RUNS, int(_SECONDS / (time.perf_counter() - started)))
    if (names := fewest_modules(snapshot.model, is_enough, runs)) is None:
        return None
    patterns = list(map(numbers_as_wildcards, names))
    alike = [name for name, _ in snapshot.model.named_modules() if numbers_as_wildcards(name) in patterns]
    names = as_patterns(alike if in_every_block and is_enough(alike) else names, snapshot.model)
    when = REPLACE_THE_CAST if rest else "Run this once the model is built:"
    arguments = f', rest="{rest}"' if rest else ""
    code = f"import bnaudit\nbnaudit.keep_fp32(model, {as_code(names)}{arguments})"
    return ModelChange(f"Compute {quoted_names(names) or 'the norms'} in fp32. {when}", code, keeping(names))
