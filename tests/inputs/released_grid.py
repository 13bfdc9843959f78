"""Digests of the grid's released series, whose cases and seeds never change. Run as a script, it prints them.

New cases go in series of their own, so that a stored run still compares with a new one.
"""

import hashlib
import json
from itertools import product

from bnaudit.cases.recipe import RANGES
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs.grid import grid
from bnaudit.results import Plan

SERIES = ("narrow", "map", "magnitude", "cover", "resnet")
PLANS = (
    *({"preset": preset, "dtypes": (dtype,)} for preset, dtype in product(("quick", "default"), FORMATS)),
    {"preset": "deep", "dtypes": ("fp16",), "params": ("fp32",)},
    {"preset": "quick", "dtypes": ("bf16",), "seed": 7},
    {"preset": "default", "dtypes": ("fp32", "fp16"), "shapes": ((4, 3, 5), (32, 64, 7, 7))},
)


def digest_of(choices):
    points = (point for point in grid(Plan(ranges=RANGES, **choices)) if point.series in SERIES)
    cases = sorted(json.dumps([p.series, r.to_json()], sort_keys=True) for p in points for r in p.recipes)
    return f"{len(cases)} cases, {hashlib.sha256(''.join(cases).encode()).hexdigest()[:16]}"


if __name__ == "__main__":
    print(json.dumps({str(choices): digest_of(choices) for choices in PLANS}, indent=1))
