"""The shapes that the grid uses."""

from bnaudit.cases.recipe import PLAIN_SHAPE

Shape = tuple[int, ...]

UNIT_TEST: tuple[Shape, ...] = (
    PLAIN_SHAPE,
    (2, 3, 4, 4),
    (8, 16, 4, 4),
    (16, 8),
    (4, 6, 10),
    (2, 4, 3, 4, 4),
)

# n = 2, 12, 105, 784, 6,272, 50,176 and 401,408. Four channels are the fewest that cuDNN's fused op takes.
MAP: tuple[Shape, ...] = (
    (2, 4, 1, 1), (3, 4, 2, 2), PLAIN_SHAPE, (16, 4, 7, 7),
    (32, 4, 14, 14), (16, 4, 56, 56), (32, 4, 112, 112),
)  # fmt: skip
QUICK_MAP: tuple[Shape, ...] = (MAP[0], PLAIN_SHAPE, MAP[4], (32, 4, 56, 56))
MAGNITUDE: tuple[Shape, ...] = (PLAIN_SHAPE, MAP[1], MAP[4])
LONGEST: Shape = (256, 2, 112, 112)
RAGGED_LONG: Shape = (11, 2, 97, 101)  # n = 107,767, which no block size divides
RAGGED_LONGER: Shape = (43, 2, 113, 109)
QUICK_RESNET: Shape = (32, 16, 14, 14)

ODD: tuple[Shape, ...] = (
    # Ranks, and axes of size 1
    (2, 1), (3, 5), (2, 3, 1), (5, 2, 9), (2, 3, 2, 3, 5), (1, 2, 3, 1, 4),
    (1, 3, 4, 5), (4, 1, 3, 5), (4, 3, 1, 5), (4, 3, 5, 1), (7, 3, 1, 1), (1, 1, 1, 3),
    # Channels on, below and above vector and block sizes
    *((2, channels, 2, 3) for channels in (7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129)),
    (3, 257, 1, 2), (2, 1024, 1, 2), (3, 1025, 2, 1), (5, 2049),
    # And likewise n, in the batch and in the image
    *((n, 2) for n in (8, 31, 256, 1025, 4096)),
    *((1, 2, n) for n in (7, 16, 17, 33, 127, 257, 1023, 1024, 2051)),
    (2, 3, 8, 8), (3, 2, 5, 13), (33, 3, 3, 3), (5, 2, 29, 29), (9, 3, 43, 43),
)  # fmt: skip
ONE_VALUE: tuple[Shape, ...] = ((1, 2, 1, 1), (1, 3))
STRIDED: tuple[Shape, ...] = (
    (6, 5),
    (3, 4, 5),
    (2, 3, 2, 3, 4),
    (2, 17, 3, 3),
    (1, 3, 4, 5),
    (3, 4, 1, 1),
    (4, 3, 16, 16),
)
SIZE_ONE_AXIS: tuple[Shape, ...] = (
    (1, 3, 4, 5),
    (3, 1, 4, 5),
    (1, 3, 4, 1),
    (2, 3, 1, 4),
    (4, 3, 1, 1),
    (1, 3, 2, 1, 2),
)

_RESNET50_LAYERS = {112: (64,), 56: (64, 128, 256), 28: (128, 256, 512), 14: (256, 512, 1024), 7: (512, 2048)}


def resnet50(batch: int = 32) -> tuple[Shape, ...]:
    """Every shape that a batch norm of ResNet-50 sees on 224x224 images."""
    return tuple(
        (batch, channels, side, side) for side, widths in _RESNET50_LAYERS.items() for channels in widths
    )


# Sizes on and beside each vector and block size, and those of real networks. Channels favour the even ones.
_BLOCKS = (8, 16, 32, 64, 128, 256)
_BESIDE_BLOCKS = tuple(block + step for block in _BLOCKS for step in (-1, 1))
WIDTHS = (
    1, 2, 3, 4, 12, 20, 36, *_BESIDE_BLOCKS, *_BLOCKS, *_BLOCKS,
    24, 40, 48, 72, 96, 160, 192, 320, 384, 512, 768, 1024,
)  # fmt: skip
EXTENTS = (1, 2, 3, 4, 7, 14, 28, 56, 112, 224, *_BESIDE_BLOCKS, *_BLOCKS, *_BLOCKS, 24, 96, 512, 1024, 4096)

# From narrow and long to wide and short, each as large as a sweep can afford, and in every rank.
# Every size is a power of two, so that any condition of the form "a multiple of" holds.
EVEN_LARGE: tuple[Shape, ...] = (
    (4, 8, 256, 256),
    (64, 64, 32, 32),
    (32, 256, 16, 16),
    (64, 1024, 8, 8),
    (512, 4096),
    (16, 32, 2048),
    (2, 16, 16, 32, 64),
    (1024, 128, 1, 1),
)
# The same, with real layers' sizes and others that leave a remainder after any block.
RAGGED_LARGE: tuple[Shape, ...] = (
    (17, 2, 251, 257),
    (1, 24, 225, 301),
    (6, 96, 56, 56),
    (32, 48, 56, 56),
    (33, 260, 14, 14),
    (24, 2048, 7, 7),
    (300, 17, 9, 11),
    (140_001, 8),
    (4100, 200),
    (3, 5, 48_001),
    (3, 4, 15, 56, 56),
)


def _with_long_axis(rank: int, long: int) -> Shape:
    sizes = [2, 2, *[1] * (rank - 2)]
    sizes[long] = (1 << 16) + 5
    return tuple(sizes)


# Each axis of each rank in turn, and then N * C, is past what a launch grid or a 16-bit index can hold.
PAST_16_BITS = (
    *(_with_long_axis(rank, axis) for rank in (2, 3, 4, 5) for axis in range(rank)),
    (260, 256, 1, 2),
)
HUGE: tuple[Shape, ...] = ((256, 64, 32, 33), (260, 1, 256, 256))  # past 2^24 elements, and then n
# A network's first layer, inference on one image, fine-tuning, an MLP, a sequence and a video.
LAYERS: tuple[Shape, ...] = (
    (2, 3, 64, 64),
    (1, 64, 14, 14),
    (2, 256, 7, 7),
    (128, 128),
    (4, 64, 64),
    (2, 16, 4, 8, 8),
)
STRIDED_WIDE: Shape = (4, 64, 16, 16)
VECTORISED: Shape = (4, 16, 8, 8)
CALLED_LARGE: Shape = (16, 64, 16, 16)
THREADED: tuple[Shape, ...] = ((9, 67, 31, 33), (32, 8, 56, 56), (1, 3, 299, 299), (1030, 250))
