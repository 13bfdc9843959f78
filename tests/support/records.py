import dataclasses

from bnaudit.system.records import Record


def replace(value, **changes):
    """A changed copy of a record or of a dataclass."""
    if isinstance(value, Record):
        return Record.but(value, **changes)
    return dataclasses.replace(value, **changes)
