"""The reader of every JSON file that bnaudit stores: it checks the format, the versions and each field."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.inspect import DataclassType, FloatType, Type, UnionType, VarTupleType, type_info

from bnaudit.errors import InputError

T = TypeVar("T")

_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7})(\s|$)", re.MULTILINE)


class DamagedError(InputError):
    """One of bnaudit's files cannot be read, so writing it anew loses nothing."""


@dataclass(frozen=True)
class StoredFormat:
    name: str  # in the file's field `format`
    noun: str
    versions: Mapping[str, int]  # the newest known, by field
    fix: str = ""  # for a damaged file

    def header(self) -> dict[str, Any]:
        """The fields that a file of this format starts with."""
        return {"format": self.name, **self.versions}

    def read(self, file: Path, model: type[T], shown: str = "") -> T:
        """Read the fields that `model` has. `shown` is the file's name in messages.

        Other top-level fields, such as a user's own note, are left alone.
        """
        shown = shown or str(file)
        try:
            content = file.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {shown}: {error.strerror}") from None
        with self.blaming(shown):
            stored = _parsed(content)
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise InputError(f"{shown} is not a bnaudit {self.noun}")
        for key, known in self.versions.items():
            if type(stored.get(key)) is int and stored[key] > known:
                raise InputError(
                    f"{shown} comes from a newer bnaudit ({key} {stored[key]}, not {known}); "
                    "upgrade to read it"
                )
        with self.blaming(shown):
            for key in self.versions:
                if type(stored.get(key)) is not int or stored[key] < 1:
                    raise ValueError(f"{key} cannot be {stored.get(key)!r}")
            if is_dataclass(model):  # which `standard_json` wrote
                return msgspec.convert(_with_infinities(stored, type_info(model)), model)
            names = model.__struct_fields__  # type: ignore[attr-defined]
            return msgspec.convert({key: value for key, value in stored.items() if key in names}, model)

    def damage(self, shown: object, cause: object, line: int | None = None) -> DamagedError:
        where, fix = f" at line {line}" if line else "", f"; {self.fix}" if self.fix else ""
        return DamagedError(f"{shown} is damaged{where}: {cause}{fix}")

    @contextmanager
    def blaming(self, shown: object) -> Iterator[None]:
        """Report a ValueError as damage to this file."""
        try:
            yield
        except ValueError as error:
            raise self.damage(shown, error) from None


def _parsed(content: bytes) -> Any:
    text = content.decode(json.detect_encoding(content))
    if marker := _CONFLICT_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise ValueError(f"it has merge-conflict markers, from line {line}")
    if not text.strip():
        raise ValueError("it is empty")
    return parse_json(text)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value


def parse_json(content: str | bytes) -> Any:
    # Not msgspec's parser, which refuses the lone surrogates that a user's file name can put in a message.
    try:
        return json.loads(content, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def standard_json(value: Any) -> Any:
    """The value as standard JSON: inf becomes null, and floats keep six digits."""
    if isinstance(value, dict):
        return {key: standard_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [standard_json(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def _with_infinities(value: Any, kind: Type) -> Any:
    """Undo `standard_json` wherever the type is a float, and so cannot be None."""
    if isinstance(kind, UnionType) and value is not None:
        return _with_infinities(value, kind.types[0])
    if isinstance(kind, DataclassType) and isinstance(value, dict):
        return {f.name: _with_infinities(value[f.name], f.type) for f in kind.fields if f.name in value}
    if isinstance(kind, VarTupleType) and isinstance(value, list):
        return [_with_infinities(item, kind.item_type) for item in value]
    return math.inf if value is None and isinstance(kind, FloatType) else value
