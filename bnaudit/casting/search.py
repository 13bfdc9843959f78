"""Finding the modules that cannot take a cast, by keeping them in fp32 in turn."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from bnaudit.results.tally import grouped
from bnaudit.tracing.norm_layers import possible_ops

MOST_RUNS = 96
_MOST_SHARE = 0.75  # of the parameters. With more in fp32, there is little point in casting the rest


def numbers_as_wildcards(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def as_patterns(names: Sequence[str], model: nn.Module) -> list[str]:
    """With one pattern, such as `blocks.*.mlp`, wherever it matches several of them and nothing else."""
    every, shorter = [name for name, _ in model.named_modules()], list[str]()
    for pattern, own in grouped(names, numbers_as_wildcards).items():
        is_exact = len(own) > 1 and set(own) == {name for name in every if fnmatchcase(name, pattern)}
        shorter += [pattern] if is_exact else own
    return shorter


def fewest_modules(
    model: nn.Module, is_enough: Callable[[list[str]], bool], most_runs: int = MOST_RUNS
) -> list[str] | None:
    """Names for `keep_fp32` that were found to be enough. None if no small part of the model is.

    It starts from the whole model and releases what it can, so it finds modules that only help together.
    """
    kept, runs = [""], 0

    def takes(names: list[str]) -> bool:
        nonlocal kept, runs
        runs += 1
        if is_taken := runs <= most_runs and is_enough(names):
            kept = names
        return is_taken

    def release(names: list[str]) -> None:
        if not takes([name for name in kept if name not in names]) and len(names) > 1:
            release(names[: len(names) // 2])
            release(names[len(names) // 2 :])

    if not takes(kept):
        return None
    waiting = [""]
    while waiting:
        whole = waiting.pop(0)
        children = model.get_submodule(whole).named_children()
        parts = [f"{whole}.{name}".lstrip(".") for name, child in children if not possible_ops(child)]
        if parts and takes([*(name for name in kept if name != whole), *parts]):
            release(parts)
            waiting += [name for name in parts if name in kept]
    held = {parameter for name in kept for parameter in model.get_submodule(name).parameters()}
    share = sum(each.numel() for each in held) / max(sum(each.numel() for each in model.parameters()), 1)
    if "" in kept or (len(kept) > 1 and share > _MOST_SHARE):
        return None
    return [name for name, _ in model.named_modules() if name in kept]
