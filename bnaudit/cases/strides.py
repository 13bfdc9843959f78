"""What the name of a layout means, in strides."""

from functools import lru_cache

CHANNEL_SLICES = ("channel_slice", "channels_last_slice")  # some of a wider tensor's channels


def dense_strides(shape: tuple[int, ...], outermost_first: list[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(outermost_first):
        strides[axis], step = step, step * shape[axis]
    return strides


@lru_cache(maxsize=4096)
def element_strides(name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The strides and the storage offset, in elements, of one of bnaudit.cases.recipe.ALL_STRIDES."""
    axes = list(range(len(shape)))
    if name == "stepped":
        return tuple(2 * stride for stride in dense_strides(shape, axes)), 0
    if name == "cropped":  # a window into a tensor with more channels and a larger image
        strides = dense_strides((shape[0], *(size + 1 for size in shape[1:])), axes)
        return tuple(strides), sum(strides[1:])
    if name in CHANNEL_SLICES:  # 8 more channels keep the alignment that a fast path looks for
        order = axes if name == "channel_slice" else [0, *axes[2:], 1]
        return tuple(dense_strides((shape[0], shape[1] + 8, *shape[2:]), order)), 0
    if name in ("expanded", "pooled"):
        shared = axes[:1] if name == "expanded" else axes[2:]
        strides = dense_strides(tuple(1 if axis in shared else shape[axis] for axis in axes), axes)
        return tuple(0 if axis in shared else strides[axis] for axis in axes), 0
    if name == "contiguous":
        return tuple(dense_strides(shape, axes)), 0
    channels_last = dense_strides(shape, [0, *axes[2:], 1])
    if name == "unsqueezed":  # channels-last, but size-1 axes have the stride that unsqueeze() gives them
        for axis in reversed(axes):
            if shape[axis] == 1:
                channels_last[axis] = 1 if axis == axes[-1] else shape[axis + 1] * channels_last[axis + 1]
    if name == "ambiguous":  # contiguous, but size-1 axes have their channels-last stride
        return tuple(
            channels_last[a] if shape[a] == 1 else s for a, s in enumerate(dense_strides(shape, axes))
        ), 0
    orders = {
        "transposed": [*axes[:-2], *axes[:-3:-1]],
        "reversed": axes[::-1],
        "channels_first": [1, 0, *axes[2:]],
    }
    return tuple(dense_strides(shape, orders[name]) if name in orders else channels_last), 0


def lies_as(name: str, other: str, shape: tuple[int, ...]) -> bool:
    """Whether two layouts put the elements in one order. As in `is_contiguous`, size-1 axes do not count."""
    pairs = zip(shape, element_strides(name, shape)[0], element_strides(other, shape)[0], strict=True)
    return all(size == 1 or first == second for size, first, second in pairs)
