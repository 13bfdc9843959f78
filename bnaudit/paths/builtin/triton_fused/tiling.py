"""How the fused op divides a tensor among programs. It depends on the shape alone, so the bits do too."""

import math
from dataclasses import dataclass

_TILE = 2048  # elements; 16 for each thread of 4 warps
_MERGE_TILE = 1024
_PROGRAMS = 2048  # enough to fill a large GPU; past that, programs take more steps
_FEWEST_STEPS = 4  # or the tree at the end of each part would take most of the time
_MOST_STEPS = 16  # the longest serial fp32 sum


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


@dataclass(frozen=True)
class Tiling:
    n: int
    channels: int
    image: int  # H * W
    channels_last: bool
    block_channels: int
    steps: int

    @classmethod
    def of(cls, shape: tuple[int, ...], channels_last: bool) -> "Tiling":
        channels, image = shape[1], math.prod(shape[2:])
        n = shape[0] * image
        # Only two shapes of tile, since each one is compiled anew.
        block_channels = 64 if channels > 16 and (channels_last or n < 256) else 4
        tiles = _blocks(channels, block_channels) * _blocks(n, _TILE // block_channels)
        steps = min(max(tiles // _PROGRAMS, _FEWEST_STEPS), _MOST_STEPS)
        return cls(n, channels, image, channels_last, block_channels, steps)

    @property
    def part_size(self) -> int:
        return self.steps * _TILE // self.block_channels

    @property
    def parts(self) -> int:
        return _blocks(self.n, self.part_size)

    @property
    def grid(self) -> tuple[int]:
        return (self.parts * _blocks(self.channels, self.block_channels),)

    @property
    def arguments(self) -> dict[str, int]:
        """The arguments of the kernels that pass over the tensors."""
        innermost = self.channels if self.channels_last else self.image
        return {
            **{name: getattr(self, name) for name in ("n", "channels", "image", "steps")},
            "BLOCK_C": self.block_channels,
            "BLOCK_N": _TILE // self.block_channels,
            "CHANNELS_LAST": self.channels_last,
            "VECTOR": 8 if innermost % 8 == 0 else 1,
        }

    @property
    def merge_arguments(self) -> dict[str, int]:
        """The arguments of the kernels that merge the parts' sums."""
        block = next((size for size in (16, 128) if self.parts <= size), _MERGE_TILE)
        return {
            "channels": self.channels,
            "parts": self.parts,
            "BLOCK_C": _MERGE_TILE // block,
            "BLOCK_P": block,
        }

    @property
    def merge_grid(self) -> tuple[int]:
        return (_blocks(self.channels, self.merge_arguments["BLOCK_C"]),)
