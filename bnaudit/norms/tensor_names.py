"""The names that people give a batch norm's tensors and settings."""

import re
from collections.abc import Iterable

_WEIGHT, _BIAS = ("weight", "gamma", "scale", "w", "s", "weights"), ("bias", "beta", "b", "offset", "shift")
_X, _Y, _Z = (
    ("x", "input", "in", "inputs", "src", "hiddenstates"),
    ("y", "output", "out", "outputs", "dst"),
    ("z", "residual"),
)
DIFFERENTIATED = (_X, _Y, _Z, _WEIGHT, _BIAS)  # the spellings of each tensor that has a gradient
SPELLINGS = {"mean": ("mean",), "var": ("var", "variance")}
_SETTINGS = ("momentum", "relu", "channel_axis", "dtype", "op", "num_groups", "normalized_shape")
CONVENTIONS = (
    "biased_running_var",
    "momentum_weights_old",
    "saves_variance",
    "rounds_before_weight",
    "one_plus_weight",
    "rounds_sum",
)
SETTINGS = ("eps", "training", *_SETTINGS, *CONVENTIONS)


def _gradient_of(names: Iterable[str]) -> list[str]:
    return [form.format(name) for name in names for form in ("d{}", "grad{}", "grads{}", "{}grad", "diff{}")]


def _statistic(forms: str, kind: str) -> list[str]:
    return [form.format(word) for form in forms.split() for word in SPELLINGS[kind]]


_RUNNING = "running{} moving{} estimated{}"
_OLD = "input{0} beforerunning{0} oldrunning{0} running{0}in running{0}before running{0}old"
_NEW = (
    "newrunning{0} newmoving{0} new{0} output{0} {0}out updatedrunning{0} updated{0} afterrunning{0} "
    "running{0}out running{0}after running{0}new outrunning{0} outputrunning{0} outputsrunning{0}"
)
_SAVED = "save{0} saved{0} batch{0}"
_INVSTD = ("invstd", "rstd", "invvariance", "invvar")  # cuDNN's "inverse variance" is 1 / sqrt(var + eps) too

# Keyed by our names, and by old_mean, old_var, mean and var, whose meaning depends on their company.
ALIASES: dict[str, Iterable[str]] = {
    "x": _X,
    "y": _Y,
    "z": _Z,
    "weight": _WEIGHT,
    "bias": _BIAS,
    **{f"d{names[0]}": _gradient_of(names) for names in DIFFERENTIATED},
    **{
        f"{prefix}{kind}": _statistic(forms, kind)
        for prefix, forms in (
            ("running_", _RUNNING),
            ("old_", _OLD),
            ("new_running_", _NEW),
            ("save_", _SAVED),
            ("", "{}"),
        )
        for kind in SPELLINGS
    },
    "save_invstd": [prefix + name for prefix in ("", "save", "saved") for name in _INVSTD],
    "eps": ("eps", "epsilon"),
    "training": ("training", "train", "istraining", "istrain", "trainingmode", "useinputstats"),
    "x_plus_z": ("xplusz", "residualout", "newresidual"),
    "dsum": ("dsum", "gradsum", "dresidualout", "gradresidualout"),
    **{name: (name.replace("_", ""),) for name in (*_SETTINGS, *CONVENTIONS)},
}
BY_ALIAS = {alias: name for name, aliases in ALIASES.items() for alias in aliases}


def recognise(key: str) -> str | None:
    """Our name for a key, or None.

    Letter case, punctuation and a prefix such as `bn1.` or `layer/` do not matter.
    """
    parts = re.split(r"[./\\]", key.lower().removesuffix(":0"))
    tails = (re.sub(r"[^a-z0-9]", "", "".join(parts[start:])) for start in range(len(parts)))
    return next((BY_ALIAS[tail] for tail in tails if tail in BY_ALIAS), None)
