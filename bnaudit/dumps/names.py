"""From the names that people give their tensors to ours."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from bnaudit.cases.case import INPUTS, VECTORS
from bnaudit.errors import InputError, listed, unknown
from bnaudit.norms.outputs import BACKWARD, FULL_SIZE, OUTPUTS, RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.norms.tensor_names import ALIASES, BY_ALIAS, DIFFERENTIATED, SPELLINGS, recognise

# A file holds a running statistic from before the call too, so there the output is called new_running_mean.
KEY_OF_OUTPUT = {name: f"new_{name}" if name in RUNNING_STATISTICS else name for name in OUTPUTS}
# `save_var` stands for `save_invstd` in kernels that save the variance.
OUTPUT_OF_KEY = {key: name for name, key in KEY_OF_OUTPUT.items()} | {"save_var": "save_invstd"}
FULL_SIZE_KEYS = (*(name for name in INPUTS if name not in VECTORS), *FULL_SIZE)
SAVED_KEYS = tuple(key for key, name in OUTPUT_OF_KEY.items() if name in SAVED_STATISTICS)

_UNSETTLED = ("mean", "var", "old_mean", "old_var")
_NORM_PREFIX = re.compile(r"^(sync)?(bn|batchnorm|norm)")
_OF_A_GRADIENT = re.compile("grad|^backward|^bwd|^diff$")
_LOOSE_GRADIENTS = {  # too short or too odd to be read without asking
    form.format(alias): f"d{aliases[0]}"
    for aliases in DIFFERENTIATED
    for alias in aliases
    for form in ("g{}", "{}bar", "delta{}", "{}diff", "dl{}", "dld{}", "{}gradient", "gradient{}")
}
_LOOSE = {
    **_LOOSE_GRADIENTS,
    **dict.fromkeys(("actual", "result", "got"), "y"),
    **dict.fromkeys(("sigma", "std"), "var"),
    "dg": "dweight",
    "mu": "mean",
    "rm": "running_mean",
    "rv": "running_var",
}
_REFERENCES = {
    "ref",
    "reference",
    "expected",
    "golden",
    "gold",
    "true",
    "exact",
    "want",
    "target",
    "baseline",
}
_STATISTICS = {
    **{kind: (f"new_running_{kind}", f"save_{kind}") for kind in SPELLINGS},
    **{f"running_{kind}": (f"running_{kind}", f"new_running_{kind}") for kind in SPELLINGS},
}
NAMES = tuple(name for name in ALIASES if name not in _UNSETTLED)


def _words(key: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)]


def _of_a_norm(key: str) -> str | None:
    """Our name for a key such as bn_weight or batchNorm1Bias."""
    rest, is_prefixed = _NORM_PREFIX.subn("", "".join(_words(key)), count=1)
    return BY_ALIAS.get(rest) if is_prefixed else None


def is_reference(key: str) -> bool:
    """Whether it names the right answer, as y_ref does, and so is not there to be judged."""
    return not _REFERENCES.isdisjoint(_words(key))


def resembled(key: str) -> list[str]:
    """The names that a key or file which we do not recognise might stand for, the likeliest first."""
    if is_reference(key):
        return []
    words = _words(key)
    runs = (
        "".join(words[start : start + length])
        for length in range(min(len(words), 4), 0, -1)
        for start in range(len(words) - length + 1)
    )
    guesses = [name for run in runs if (name := BY_ALIAS.get(run) or _LOOSE.get(run))]
    if not set(guesses) & {"dy", *BACKWARD} and any(map(_OF_A_GRADIENT.search, words)):
        guesses += sorted(BACKWARD, key=lambda name: name != "dx")
    return list(dict.fromkeys(name for guess in guesses for name in _STATISTICS.get(guess, (guess,))))


def outputs(given: object) -> list[str]:
    """Outputs as the user names them, under the names that results have."""
    return [OUTPUT_OF_KEY.get(name, name) for name in listed(given)]


def parse_choices(given: Iterable[str]) -> dict[str, str]:
    """Read NAME=KEY options. An empty KEY says that the file has no such tensor."""
    choices = {}
    for choice in given:
        name, equals, key = choice.partition("=")
        if not equals:
            raise InputError(f"--key takes NAME=KEY, such as x=activations, not {choice!r}")
        if name not in NAMES:
            raise unknown("tensor", name, NAMES)
        choices[name] = key
    return choices


def candidates(keys: Iterable[str], choices: Mapping[str, str]) -> dict[str, list[str]]:
    """The keys that could be each name."""
    keys, found = list(keys), defaultdict(list)
    for key in keys:
        if key not in choices.values() and (name := recognise(key)):
            found[name].append(key)
    prefixed = defaultdict(list)
    for key in keys:
        if (
            key not in choices.values()
            and not recognise(key)
            and (name := _of_a_norm(key))
            and name not in found
        ):
            prefixed[name].append(key)
    for key in choices.values():
        if key and key not in keys:
            raise unknown("key", key, keys[:40])
    return {
        name: [*group]
        for name, group in (found | prefixed | {n: [k] for n, k in choices.items()}).items()
        if any(group)
    }


def with_values(found: Mapping[str, list[str]], values: Mapping[str, object]) -> dict[str, list[str]]:
    """Without the keys that turned out to hold None."""
    kept = {name: [key for key in keys if values.get(key, key) is not None] for name, keys in found.items()}
    return {name: keys for name, keys in kept.items() if keys}


def settle_statistics(found: Mapping[str, list[str]], training: bool) -> dict[str, list[str]]:
    """Decide what `mean` and `var` are, and whether `running_mean` is the value before or after the call."""
    named = dict(found)
    for kind in SPELLINGS:
        old, new, saved = f"running_{kind}", f"new_running_{kind}", f"save_{kind}"
        if before := named.pop(f"old_{kind}", None):
            # In ONNX, input_mean goes in and running_mean comes out.
            if old in named and new not in named:
                named[new] = named.pop(old)
            named[old] = [*named.get(old, ()), *before]
        if bare := named.pop(kind, None):
            if old not in named and (not training or new in named or saved in named):
                named[old] = bare
            elif old in named or (kind == "mean" and "save_invstd" in named):
                named[saved] = [*named.get(saved, ()), *bare]
            else:
                raise InputError(
                    f"{bare[0]} could be the running or the batch statistic; "
                    f"say that the call was in eval mode, or name it {old} or {saved}"
                )
    return named
