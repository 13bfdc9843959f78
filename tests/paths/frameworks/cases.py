"""Cases for one path, in the layout that it takes."""

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.executor.measuring import measure_case


def recipe_for(path, dtype="fp32", params="fp32", **changes):
    # Few values, so that a biased variance shows; a momentum and an eps that are no library's default.
    plain = {"shape": (3, 4, 2, 5), "running": "matching", "offset": 2, "momentum": 0.3, "eps": 3e-4}
    plain |= {"training": path.name != "onnxruntime.after_conv", "strides": Strides.uniform(path.layouts[0])}
    return Recipe(dtype, params, **plain | changes)


def measured(path, *arguments, threads=1, **changes):
    return measure_case(recipe_for(path, *arguments, **changes), [path], threads)[0]


def ratios(measurement):
    assert measurement.outputs, measurement.message
    return {name: error.fault or error.ratio for name, error in measurement.outputs.items()}
