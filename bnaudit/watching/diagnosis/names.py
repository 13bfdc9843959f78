"""A watch's names for layers, as a user's script can use them."""

import json
from collections.abc import Sequence

from bnaudit.tracing.modules import ROOT
from bnaudit.watching.layer import LayerWatch

_MOST_NAMED = 3


def in_model(name: str) -> str:
    """Without the prefix that tells one model from another."""
    own = name.rpartition(":")[2]
    return "" if own == ROOT else own


def as_code(names: Sequence[str]) -> str:
    return json.dumps(list(names), ensure_ascii=False)


def selection(layers: Sequence[LayerWatch], every: Sequence[LayerWatch]) -> dict[str, str]:
    """Code for a list of their names, and for the layers. A whole class of many goes by its name."""
    if len(layers) > _MOST_NAMED and len(layers) == sum(each.kind == layers[0].kind for each in every):
        names = as_code([layers[0].kind])
        return {"names": names, "layers": f"(m for m in model.modules() if type(m).__name__ in {names})"}
    return named([in_model(layer.name) for layer in layers])


def named(names: Sequence[str]) -> dict[str, str]:
    return {"names": as_code(names), "layers": f"map(model.get_submodule, {as_code(names)})"}
