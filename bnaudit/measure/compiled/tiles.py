"""Reading tensors of any format and strides as lanes of float64, a strip at a time.

A tile is up to TILE positions of a group of channels, and a strip is what one inner loop takes of it. Where
every tensor has its channels innermost, a strip goes *across* as many channels as there are lanes. Otherwise
it goes along one channel, which `stage` gathers first unless it lies in one run.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from bnaudit.floats.arrays import Array, format_of
from bnaudit.measure.compiled import lanes
from bnaudit.measure.compiled.lanes import WIDTH, Lanes
from bnaudit.system import jit
from bnaudit.system.jit import Pointer

TILE = 256
PITCH = TILE + 16  # not a power of two, or the rows would compete for the same cache sets
GROUP = 64
ALONE = 4  # tiles that a channel takes at once if it is a group by itself, to spread the cost of a strip
_CACHE_LINE = 64

# A descriptor is these integers, then four sizes and four strides for the axes other than the channel.
ADDRESS, CODE, ITEMSIZE, CHANNEL_STRIDE, SIZES, STRIDES = 0, 1, 2, 3, 4, 8
# `stage` adds where the tile now is; the bytes to its next channel, to a strip's next step and to the next
# tile; and whether it is a copy.
START, CHANNEL_BYTES, STEP_BYTES, AHEAD, IS_COPY, DESCRIPTOR = range(12, 18)
ABSENT = (0,) * DESCRIPTOR

Reader = tuple[int, int, int, int]  # a strip's address, the bytes of a step and to the next tile, its format


def describe(tensor: Array | None) -> tuple[int, ...]:
    if tensor is None:
        return ABSENT
    return tensor.ctypes.data, *_describe_layout(tensor.dtype, tensor.shape, tensor.strides)


@lru_cache(maxsize=256)
def _describe_layout(
    dtype: np.dtype[Any], shape: tuple[int, ...], byte_strides: tuple[int, ...]
) -> tuple[int, ...]:
    strides = [stride // dtype.itemsize for stride in byte_strides]
    axes: list[tuple[int, int]] = []
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if axis == 1 or size == 1:
            continue
        if axes and axes[-1][1] == size * stride:  # merged axes make longer runs
            size *= axes.pop()[0]
        axes.append((size, stride))
    sizes, steps = zip(*[(1, 0)] * (4 - len(axes)), *axes, strict=True)
    code = jit.FORMAT_CODES[format_of(np.empty(0, dtype)).name]
    return code, dtype.itemsize, strides[1], *sizes, *steps, *ABSENT[START:]


def group_size(descriptors: list[tuple[int, ...]], channels: int, threads: int) -> int:
    """One channel at a time where each lies in long runs; otherwise enough to use whole cache lines."""
    if all(d[STRIDES + 3] == 1 and d[SIZES + 3] >= TILE for d in descriptors if d[ADDRESS]):
        return 1
    return min(channels, GROUP if channels >= GROUP * threads or threads == 1 else GROUP // 2)


def shared_code(descriptors: list[tuple[int, ...]]) -> int:
    """The format of all the tensors, if they have one and it needs no double-double."""
    codes = {d[CODE] for d in descriptors if d[ADDRESS]}
    return codes.pop() if len(codes) == 1 and jit.FP64_CODE not in codes else jit.ANY_CODE


def goes_across(descriptors: list[tuple[int, ...]], n: int) -> bool:
    return all(d[CHANNEL_STRIDE] == 1 and d[SIZES + 3] == n for d in descriptors if d[ADDRESS])


@jit.strict
def _gather(
    source: Pointer, target: Pointer, channels: int, channel_stride: int, count: int, stride: int
) -> None:
    square = jit.SQUARE
    whole_channels, whole = channels & -square if channel_stride == 1 else 0, count & -square
    for i in range(0, whole, square):
        for c in range(0, whole_channels, square):
            jit.transpose(source, stride, target, PITCH, (i * stride + c, c * PITCH + i))
    for c in range(whole_channels if whole == count else 0, channels):
        for i in range(whole if c < whole_channels else 0, count):
            target[c * PITCH + i] = source[c * channel_stride + i * stride]


@jit.strict
def _locate(tensor: Pointer, channel: int, start: int, count: int) -> tuple[int, int]:
    """The address of a channel's value, and how many of `count` from there on are evenly spaced."""
    rest = int((start + 0.5) / tensor[SIZES + 3])  # exact, and far quicker than dividing integers
    position = start - rest * tensor[SIZES + 3]
    offset = channel * tensor[CHANNEL_STRIDE] + position * tensor[STRIDES + 3]
    axis = 2
    while rest >= tensor[SIZES + axis]:
        offset += rest % tensor[SIZES + axis] * tensor[STRIDES + axis]
        rest //= tensor[SIZES + axis]
        axis -= 1
    offset += rest * tensor[STRIDES + axis]
    return tensor[ADDRESS] + offset * tensor[ITEMSIZE], min(tensor[SIZES + 3] - position, count)


@jit.strict
def span(tensor: Pointer, start: int) -> int:
    """The positions that a channel alone takes at once: whole tiles, as far as they need no copying."""
    return max(TILE, _locate(tensor, 0, start, ALONE * TILE)[1] & -TILE)


@jit.strict
def look_ahead(tensor: Pointer, first_channel: int, channels: int, start: int, end: int) -> None:
    """Ask for part of a tile that will be copied, so that memory works while the arithmetic does."""
    itemsize, channel_stride, stride = tensor[ITEMSIZE], tensor[CHANNEL_STRIDE], tensor[STRIDES + 3]
    while start < end and (stride == 1 or channel_stride == 1):
        source, run = _locate(tensor, first_channel, start, end - start)
        pieces, apart, length = (channels, channel_stride, run) if stride == 1 else (run, stride, channels)
        if apart == length:
            pieces, length = 1, pieces * length
        for piece in range(pieces):
            at = source + piece * apart * itemsize
            stop = at + length * itemsize
            while at < stop:
                jit.prefetch(at)
                at += _CACHE_LINE
        start += run


@jit.strict
def stage(tensor: Pointer, staging: int, tile: tuple[int, int, int, int], across: bool) -> None:
    """Make a tile ready to read. It is (first channel, channels, first position, positions)."""
    first_channel, channels, start, count = tile
    itemsize, channel_stride, stride = tensor[ITEMSIZE], tensor[CHANNEL_STRIDE], tensor[STRIDES + 3]
    source, run = _locate(tensor, first_channel, start, count)
    tensor[STEP_BYTES] = itemsize * (stride if across else WIDTH)
    tensor[IS_COPY] = not (across or (stride == 1 and run == count and count % WIDTH == 0))
    if not tensor[IS_COPY]:
        tensor[START], tensor[CHANNEL_BYTES] = source, channel_stride * itemsize
        tensor[AHEAD] = TILE * stride * itemsize
        return
    tensor[START], tensor[CHANNEL_BYTES], tensor[AHEAD] = staging, PITCH * itemsize, 0
    done = 0
    while done < count:
        source, run = _locate(tensor, first_channel, start + done, count - done)
        target = staging + done * itemsize
        if stride == 1:
            for c in range(channels):
                jit.copy_bytes(
                    target + c * PITCH * itemsize, source + c * channel_stride * itemsize, run * itemsize
                )
        elif itemsize == 2:
            _gather(jit.u16_at(source), jit.u16_at(target), channels, channel_stride, run, stride)
        elif itemsize == 4:
            _gather(jit.u32_at(source), jit.u32_at(target), channels, channel_stride, run, stride)
        else:
            _gather(jit.i64_at(source), jit.i64_at(target), channels, channel_stride, run, stride)
        done += run


@jit.strict
def reader(tensor: Pointer, row: int, zeros: int) -> Reader:
    """For the strip that starts at one of the tile's channels. An absent tensor reads as `zeros`."""
    if tensor[ADDRESS] == 0:
        return zeros, 0, 0, jit.FP32_CODE
    return tensor[START] + row * tensor[CHANNEL_BYTES], tensor[STEP_BYTES], tensor[AHEAD], tensor[CODE]


@jit.contracted
def read(source: Reader, step: int, shared_code: int) -> Lanes:
    start, step_bytes, ahead, own_code = source
    address, code = start + step * step_bytes, own_code if shared_code == jit.ANY_CODE else shared_code
    jit.prefetch(address + ahead)
    if code == jit.FP32_CODE:
        return lanes.read_fp32(address)
    if code == jit.FP16_CODE:
        return lanes.read_fp16(address)
    if code == jit.BF16_CODE:
        return lanes.read_bf16(address)
    return lanes.read_fp64(address)
