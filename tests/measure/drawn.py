"""Seeded recipes over every axis, and outputs with errors of a chosen size."""

import random

import numpy as np

from bnaudit.cases import recipe as axes
from bnaudit.cases.case import Case
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.floats.arrays import encode, format_of
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs.memory import StridedCase

SMALL_SHAPES = ((2, 1), (3, 2), (7, 3), (2, 2, 5), (1, 2, 3, 2), (3, 1, 2, 2), (2, 2, 1, 3, 2), (1, 2, 1, 1))
# Either side of the scorer's tile (256 values), group (64 channels), lanes and transposed square (8 by 8).
TILED_SHAPES = (
    (257, 9),
    (9, 65),
    (3, 8, 171),
    (2, 3, 16, 16),
    (5, 17, 7, 9),
    (2, 2, 3, 9, 11),
    (2, 130, 2, 4),
    (300, 35),
)
NARROW_DTYPES = ("fp32", "fp16", "bf16")


def wide_recipes(dtype, count, shapes=SMALL_SHAPES, largest_offset_exponent=None):
    rng = random.Random(f"{dtype} {count}")
    pick = rng.choice
    for seed in range(count):
        offset_exponent = rng.randint(0, largest_offset_exponent or FORMATS[dtype].precision + 2)
        training = seed % 4 != 3
        yield Recipe(
            dtype,
            "cast" if dtype == "fp64" else pick(axes.PARAMS),
            shapes[seed % len(shapes)],
            values=pick(axes.VALUES),
            scale=rng.randint(-24, 4) if dtype == "fp16" else rng.randint(-32, 32),
            offset=pick((0, 1)) << offset_exponent,
            spread=pick((0, 0, 8)),
            weights=pick(axes.WEIGHTS),
            running=pick(axes.RUNNING[: 4 if training else 3]),
            gradient=pick(axes.GRADIENTS),
            gradient_scale=pick((0, -20, 10)),
            training=training,
            eps=pick((1e-12, 1e-5, 0.1)),
            momentum=pick((0.0, 0.1, 0.9, 1.0)),
            strides=Strides(*(pick(axes.TENSOR_STRIDES) for _ in range(3)), pick(axes.PARAMETER_STRIDES)),
            seed=seed,
        )


def output_format(case, name):
    parameters = case.weight if case.weight is not None else case.running_mean
    if name in ("y", "dx", "dz"):
        return case.format
    return case.format.accumulator if name.startswith("save") else format_of(parameters)


def laid_out(array, strides):
    """The same values, in one of the layouts that keep elements apart."""
    if array.ndim == 1 or strides in axes.SHARING_STRIDES:
        return array
    return StridedCase(Case(np.ascontiguousarray(array)), Recipe(strides=Strides(strides))).copy()[0].x


def rounded_outputs(case, exact):
    return {name: encode(values, output_format(case, name)) for name, values in exact.items()}


def noisy_outputs(case, plain, allowances, seed):
    """The exact outputs, each element off by up to so many allowances, in assorted layouts."""
    rng = np.random.default_rng(seed)
    outputs = {}
    for name, exact in plain.exact.items():
        fmt = output_format(case, name)
        noise = rng.uniform(-1, 1, exact.shape) * allowances * plain.allowance(name, fmt)
        stored = encode(
            np.clip(exact + noise * (exact != 0 if name == "dz" else 1), -fmt.largest, fmt.largest), fmt
        )
        outputs[name] = laid_out(stored, str(rng.choice(axes.TENSOR_STRIDES)))
    return outputs
