"""Turning JSON into typed records. Whatever does not fit raises ValueError, with its place."""

import json
import math
from dataclasses import is_dataclass
from typing import Any, TypeVar

import msgspec

from bnaudit.errors import unknown

T = TypeVar("T")


def parse(content: str | bytes) -> Any:
    # Not msgspec's parser, which refuses the lone surrogates that a user's file name can put in a message.
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def convert(stored: Any, model: type[T], at: str = "$") -> T:
    """Build a `model` from parsed JSON. `at` is where `stored` lies in its file."""
    try:
        value = msgspec.convert(stored, model)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (error, "", "`")
        raise ValueError(f"{cause} - at `{at}{place}" if at + place != "$`" else cause) from None
    if isinstance(stored, dict | list):
        _refuse_leftovers(stored, value, at)
    return value


def _refuse_leftovers(stored: dict[str, Any] | list[Any], value: Any, at: str) -> None:
    """Refuse what msgspec lets through: NaN, and an unknown field, which could change a record's meaning."""
    if is_dataclass(value):
        # msgspec leaves defaults to the class, and code that goes through vars() must find every field.
        fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
        object.__setattr__(value, "__dict__", fields)
        value = fields
    is_object = isinstance(stored, dict)
    for key, item in stored.items() if isinstance(stored, dict) else enumerate(stored):
        kind = type(item)
        if is_object and key not in value:
            raise ValueError(f"{unknown('field', key, value)} - at `{at}`")
        if kind is dict or kind is list:
            _refuse_leftovers(item, value[key], f"{at}.{key}" if is_object else f"{at}[{key}]")
        elif kind is float and not math.isfinite(item):
            raise ValueError(
                f"{item} is not a finite number - at `{at}{f'.{key}' if is_object else f'[{key}]'}`"
            )
