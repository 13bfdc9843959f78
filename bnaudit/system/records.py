"""The base of every record that bnaudit stores."""

from functools import cache
from typing import Any, Self

import msgspec
from msgspec import structs


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A field that it does not know could change its meaning, so `msgspec.convert` refuses one."""

    def but(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)

    def fields(self) -> dict[str, Any]:
        return structs.asdict(self)

    def changed_fields(self) -> dict[str, Any]:
        """Those that differ from their defaults. The defaults are thus part of every stored format."""
        defaults = _defaults(self.__class__)
        return {name: value for name, value in self.fields().items() if value != defaults[name]}


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {field.name: field.default for field in structs.fields(kind)}
