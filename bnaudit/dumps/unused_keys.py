"""Data that `check` was given and did not use. Where it could change the verdict, the user is asked."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bnaudit.cases.case import Case
from bnaudit.dumps import names, reading
from bnaudit.dumps.to_case import as_numpy
from bnaudit.errors import InputError
from bnaudit.floats.arrays import Array
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, OUTPUTS, RUNNING_STATISTICS
from bnaudit.norms.tensor_names import recognise
from bnaudit.store.tensor_files import StoredValue

_MASK = re.compile("mask", re.IGNORECASE)


def _may_hold_floats(array: Array) -> bool:
    return array.dtype.kind == "f" or array.itemsize == 2


@dataclass(frozen=True)
class Unread:
    """What one file or folder holds besides the tensors that were read."""

    place: Path
    entries: Mapping[str, StoredValue]
    files: tuple[str, ...]  # in a folder, those that are not .npy, or lie in a subfolder
    declared: Collection[str]  # the names that the user has settled with --key

    @classmethod
    def of(
        cls,
        place: Path,
        entries: Mapping[str, StoredValue],
        found: Mapping[str, list[str]],
        choices: Mapping[str, str],
    ) -> "Unread":
        used = {key for keys in found.values() for key in keys}
        # One that has a name of ours was put aside on purpose.
        others = {key: value for key, value in entries.items() if key not in used and not recognise(key)}
        files = (f.relative_to(place) for f in sorted((*place.glob("*"), *place.glob("*/*"))) if f.is_file())
        unread = tuple(
            str(file)
            for file in files
            if (file.suffix.lower() != ".npy" or file.parent.name)
            and not any(p[0] == "." for p in file.parts)
        )
        return cls(place, others, unread, choices.keys())

    def _array(self, key: str) -> Array | None:
        with suppress(InputError, TypeError, ValueError, RuntimeError):
            return as_numpy(reading.load(self.entries, [key], self.place)[key])
        return None

    def ask_about(self, absent: Iterable[str], elements: int, channels: int) -> None:
        """Raise InputError if something here looks like one of the `absent` tensors, by name and by size."""
        wanted = [name for name in absent if name not in self.declared]
        for key in (*self.entries, *self.files):
            for name in (name for name in names.resembled(key) if name in wanted):
                if key in self.files:
                    fix = f"only the folder's own .npy files are read, so save it there as {name}.npy"
                elif (array := self._array(key)) is not None and array.size == (
                    elements if name in names.FULL_SIZE_KEYS else channels
                ):
                    fix = f"if it is, pass --key {name}={key}"
                else:
                    continue
                raise self._question(key, name, fix)

    def ask_about_gradients(self, case: Case, present: Collection[str]) -> None:
        """Raise InputError if a gradient is missing and an array of its size lies unread, under any name."""
        given = case.tensors()
        if case.dy is None:
            if "dy" not in self.declared and len(keys := self._of_size(case.x.size)) > 1:  # dy and dx
                raise self._question(keys[0], "dy", f"if it is, pass --key dy={keys[0]} --key dx={keys[1]}")
            return
        for name in sorted(BACKWARD, key=lambda name: name != "dx"):
            source = given.get(OUTPUTS[name].input)
            if source is not None and name not in present and name not in self.declared:
                for key in self._of_size(source.size):
                    raise self._question(key, name, f"if it is, pass --key {name}={key}")

    def _of_size(self, size: int) -> list[str]:
        arrays = {key: self._array(key) for key in self.entries if not names.is_reference(key)}
        return [key for key, a in arrays.items() if a is not None and a.size == size and _may_hold_floats(a)]

    def _question(self, key: str, name: str, fix: str) -> InputError:
        return InputError(
            f"{key} in {self.place} was not read, and may be {name}: {fix}; "
            f"if not, pass --key {name}= to say that there is no {name}"
        )

    def ask_about_rivals(self, read: Mapping[str, Array], keys: Mapping[str, list[str]]) -> None:
        """Raise InputError if a key such as y_kernel holds other values than the output that was read."""
        for key in self.entries:
            for name in names.resembled(key)[:1]:
                if name not in names.OUTPUT_OF_KEY or name not in read or name in self.declared:
                    continue
                array = self._array(key)
                if (
                    array is not None
                    and array.shape == read[name].shape
                    and array.tobytes() != read[name].tobytes()
                ):
                    raise InputError(
                        f"{key} in {self.place} was not read, and may be the {name} to judge: "
                        f"choose with --key {name}={key} or --key {name}={keys[name][0]}"
                    )

    def masks(self) -> Iterator[tuple[str, Array]]:
        for key in filter(_MASK.search, self.entries):
            if (array := self._array(key)) is not None:
                yield key, array


def absent_outputs(case: Case, present: Collection[str]) -> list[str]:
    """The keys of the outputs that the call could have had, and that are not there."""
    possible = OPS[case.op].outputs(fused=case.z is not None)
    given = {names.OUTPUT_OF_KEY.get(key) for key in present} | (OUTPUTS.keys() - possible)
    if case.running_mean is None and "save_mean" not in given:
        given |= set(RUNNING_STATISTICS)  # so that an unread mean is taken for the batch's
    return [
        key
        for key, name in names.OUTPUT_OF_KEY.items()
        if name not in given and (case.training or not OUTPUTS[name].statistic)
    ]


def ask_about_dy(present: Collection[str], declared: Collection[str]) -> None:
    """Raise InputError if dy is there and no gradient is: a backward pass ran, and would go unjudged."""
    if "dy" in present and not any(name in present or name in declared for name in BACKWARD):
        raise InputError(
            "dy is there, but no gradient is (dx, dweight, dbias or dz): "
            "name one with --key dx=KEY, or pass --output y to judge the forward pass alone"
        )
