"""Inputs on which sums are exact, for experiments that switch one rounding on or off."""

import numpy as np

from bnaudit.cases.recipe import SHARING_STRIDES, Recipe
from bnaudit.diagnose.lab import Lab, Trial, with_rows
from bnaudit.floats.arrays import Array

BLOCK = 4099  # longer rows repeat, which is cheaper to build
OPEN = 4.0  # a z that holds the ReLU open


def balanced_integers(
    recipe: Recipe, largest: int, share: float = 1.0, *, by_parameter: bool = False
) -> Array:
    """Rows of small integers that sum to zero, in no order. All but `share` of them are zero."""
    count, n = (recipe.channels, recipe.terms) if by_parameter else (recipe.rows, recipe.n)
    random, block = np.random.default_rng(recipe.seed), min(n, BLOCK)
    rows = np.zeros((count, block))
    pairs = max(1, int(block * share) // 2) if block > 1 else 0
    rows[:, :pairs] = random.integers(1, largest + 1, (count, pairs))
    rows[:, pairs : 2 * pairs] = -rows[:, :pairs]
    repeated = np.tile(random.permuted(rows, axis=1), n // block)
    return np.pad(repeated, ((0, 0), (0, n % block)))


def unshared(recipe: Recipe) -> Recipe:
    """The recipe with strides under which each element can have a value of its own."""
    shared = {name: "stepped" for name in ("x", "dy", "z") if recipe.strides.of(name) in SHARING_STRIDES}
    return recipe.but(strides=recipe.strides.but(**shared))


def on_rows(lab: Lab, recipe: Recipe, output: str, **rows: Array) -> Trial | None:
    """A call on values of our own, with any ReLU held open."""
    values = lab.values(recipe)
    z = {} if values.z is None else {"z": np.full((recipe.rows, recipe.n), OPEN * values.relu)}
    return lab.trial(recipe, output, with_rows(values, **z | rows))
