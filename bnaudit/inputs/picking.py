"""Seeded choices that are the same in every Python, unlike the random module's."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def number(*words: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(words).encode()).digest()[:4], "little")


def pick(options: Sequence[T], *words: object) -> T:
    return options[number(*words) % len(options)]
