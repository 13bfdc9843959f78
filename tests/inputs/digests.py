"""Recipes that reach every branch of the expansion. Run as a script, it prints their digests."""

import json

from bnaudit.cases import recipe as axes
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs import expand
from bnaudit.inputs.expansion import digest

CHANGES = (
    *({"values": values, "offset": 100} for values in axes.BASIC_VALUES),
    *({"weights": weights} for weights in axes.WEIGHTS),
    *({"running": running} for running in axes.RUNNING),
    *({"gradient": gradient, "gradient_scale": 8} for gradient in axes.GRADIENTS),
    *({"scale": scale} for scale in (-130, -20, 15, 127)),
    *({"shape": shape} for shape in ((700, 3), (1, 2, 1, 1), (2, 2, 3, 4, 5))),
    *({"spread": 9}, {"period": 7}, {"values": "integers", "period": 6}, {"seed": 1}, {"training": False}),
    {"strides": Strides("expanded", "pooled", "pooled", "expanded")},
)


def digests():
    plain = Recipe(params="cast", shape=(2, 3, 23, 25))
    return {
        " ".join(f"{key}={value}" for key, value in change.items()): " ".join(
            digest(expand(plain.but(dtype=dtype, **change), fused=True)) for dtype in FORMATS
        )
        for change in CHANGES
    }


if __name__ == "__main__":
    print(json.dumps(digests(), indent=1))
