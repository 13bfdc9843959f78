"""Which axes of x may have other sizes than in the example, and which arguments must then follow.

Only the reference can say, so it is called on other sizes.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_KINDS = 6  # of candidates for one axis. Every subset of them is tried

Shape = tuple[int, ...]


class Follower(NamedTuple):
    """An axis of a tensor among the arguments, or with no `axis`, a whole number."""

    name: str
    axis: int | None
    divisor: int = 1  # 2 for half of x's size, as a table for RoPE has


class Axis(NamedTuple):
    step: int  # that its size must be a multiple of; 0 if it is fixed
    followers: tuple[Follower, ...] = ()


def _has_pattern(tensor: Tensor, axis: int) -> bool:
    """Whether it repeats along the axis, as a RoPE table does. A kernel may count on that."""
    if not tensor.is_floating_point() or tensor.numel() == tensor.shape[axis]:
        return False
    distinct: int = torch.unique(tensor.detach().float(), dim=axis).shape[axis]
    return 1 < distinct <= tensor.shape[axis] // 2


def _candidates(size: int, others: Mapping[str, Any]) -> list[list[Follower]]:
    """Those of one shape follow together."""
    kinds: dict[object, list[Follower]] = {}
    for name, value in others.items():
        if type(value) is int and value == size:
            kinds.setdefault(name, []).append(Follower(name, None))
        for axis, own in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if own and size in (own, 2 * own) and not _has_pattern(value, axis):
                kinds.setdefault((value.shape, value.dtype, axis), []).append(
                    Follower(name, axis, size // own)
                )
    return sorted(kinds.values(), key=lambda kind: kind[0].divisor)[:_MOST_KINDS]


def _subsets(kinds: list[list[Follower]]) -> Iterator[tuple[Follower, ...]]:
    for count in range(len(kinds) + 1):
        yield from (tuple(each for kind in chosen for each in kind) for chosen in combinations(kinds, count))


def axes_of(shape: Shape, others: Mapping[str, Any], runs: Callable[[Shape, list[Axis]], bool]) -> list[Axis]:
    """`others` are the arguments that are not like x. `runs` tries the reference on a shape of x."""
    axes, small = [Axis(0)] * len(shape), list(shape)
    for at, size in enumerate(shape):

        def takes(own: int, followers: tuple[Follower, ...], at: int = at) -> bool:
            return runs(
                (*small[:at], own, *small[at + 1 :]), [*axes[:at], Axis(1, followers), *axes[at + 1 :]]
            )

        kinds = _candidates(size, others)
        followers = next((chosen for chosen in _subsets(kinds) if takes(2 * size, chosen)), None)
        # A kernel may need a number, such as the width, that its reference can do without.
        is_named = at and any(kind[0].axis is None and kind[0] not in (followers or ()) for kind in kinds)
        # A size of 1 broadcasts, so the reference cannot show whether it is meant to follow.
        if followers is None or is_named or (size == 1 and any(kind[0].axis is not None for kind in kinds)):
            continue
        least = max((each.divisor for each in followers), default=1)
        steps = (step for step in range(least, size + 1, least) if size % step == 0)
        axes[at] = Axis(next((step for step in steps if takes(size + step, followers)), size), followers)
        if size > 2 * axes[at].step and takes(
            2 * axes[at].step, followers
        ):  # which makes the next calls quick
            small[at] = 2 * axes[at].step
    return axes
