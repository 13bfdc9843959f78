"""What must be known of a call besides its tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from bnaudit.cases.case import Conventions
from bnaudit.cases.recipe import PARAMS
from bnaudit.errors import InputError, unknown
from bnaudit.floats.formats import parse_format
from bnaudit.norms.ops import BATCH_NORM, OPS, parse_op
from bnaudit.norms.tensor_names import CONVENTIONS

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_CHECKED_ALREADY = ("conventions", "from_terminal", "from_torch")
_FLAGS = ("training", "relu", *CONVENTIONS)


@dataclass(frozen=True, kw_only=True)
class CallSettings:
    """What is known of a call besides its tensors. None leaves a choice to the file, then to the default."""

    eps: float | None = None
    momentum: float | None = None  # in the kernel's own convention
    training: bool | None = None
    relu: bool | None = None
    channel_axis: int | None = None
    dtype: str | None = None  # the data's true format, where it is stored as bits or in a wider one
    params: str | None = None  # "cast" if the per-channel outputs are in that format too
    conventions: Conventions = field(default_factory=Conventions)
    op: str | None = None
    num_groups: int | None = None
    normalized_shape: tuple[int, ...] | None = None
    from_terminal: bool = False  # decides how messages spell an option
    from_torch: bool = False  # live torch tensors, whose channels are on axis 1 unless told otherwise

    def has(self, name: str) -> bool:
        """Whether this setting is decided. A convention is only ever declared, and never denied."""
        return (
            bool(getattr(self.conventions, name)) if name in CONVENTIONS else getattr(self, name) is not None
        )

    def but(self, **changes: Any) -> "CallSettings":
        declared = {name: changes.pop(name) for name in CONVENTIONS if name in changes}
        return replace(self, **changes, conventions=replace(self.conventions, **declared))

    def with_values(self, values: Mapping[str, Any]) -> "CallSettings":
        """These settings, checked, with the gaps filled from scalars of any library, or their text."""
        names = (each.name for each in fields(self) if each.name not in _CHECKED_ALREADY)
        given = {**values, **{name: getattr(self, name) for name in names if self.has(name)}}
        return self.but(**{name: _parse(name, value) for name, value in given.items()})

    def check_conventions(self) -> None:
        op = OPS[self.own_op]
        for name in (name for name in self.conventions.declared() if not op.allows(name)):
            raise InputError(f"{self.option(name, True)} is not for {op.title}; name the op")

    @property
    def is_training(self) -> bool:
        return self.training is not False or not OPS[self.own_op].has_running

    @property
    def own_op(self) -> str:
        return self.op or ("group_norm" if self.num_groups else BATCH_NORM)

    @property
    def weight_of_new_statistic(self) -> float:
        if self.momentum is None:
            return 0.1
        return 1 - self.momentum if self.conventions.momentum_weights_old else self.momentum

    def option(self, name: str, value: object) -> str:
        """How the user would write this choice."""
        if not self.from_terminal:
            return f"{name}={value!r}"
        if name == "training":
            return "--training" if value else "--eval"
        flag = name.removeprefix("num_").replace("_", "-")
        return f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag} {value}"


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if hasattr(value, "item") and not isinstance(value, type):
        try:
            value = value.item()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"{name} must be one value, not an array of shape {tuple(value.shape)}"
            ) from None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _parse(name: str, given: Any) -> Any:
    if name == "normalized_shape":
        sizes = re.findall(r"\d+", str(given.tolist() if hasattr(given, "tolist") else given))
        return tuple(map(int, sizes))
    value = _scalar(name, given)
    text = str(value).strip().lower()
    if name == "dtype":
        return parse_format(value).name
    if name == "op":
        return parse_op(value)
    if name == "params":
        if text not in PARAMS:
            raise unknown("params", value, PARAMS)
        return text
    if name in _FLAGS:
        if text not in _TRUTHS:
            raise InputError(f"{name} must be true or false, not {value!r}")
        return _TRUTHS[text]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    is_allowed, wanted = {
        "eps": (0 <= number < 1e30, "a number, 0 or more"),
        "momentum": (0 <= number <= 1, "a number from 0 to 1"),
        "channel_axis": (number in range(-5, 5), "an axis of x"),
        "num_groups": (number >= 1 and number.is_integer(), "a whole number, 1 or more"),
    }[name]
    if not is_allowed:
        raise InputError(f"{name} must be {wanted}, not {value!r}")
    return int(number) if name in ("channel_axis", "num_groups") else number
