"""A watch's findings at one time, or as they were stored."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bnaudit.cases.recipe import MODES
from bnaudit.results.tally import grouped
from bnaudit.store.files import PAGE
from bnaudit.store.versioned import standard_json
from bnaudit.store.watches import FORMAT
from bnaudit.watching.conclusion import Conclusion
from bnaudit.watching.problems import with_conclusions
from bnaudit.watching.records import WatchRecord
from bnaudit.wording import printable


class WatchResult(WatchRecord):
    @property
    def outcome(self) -> str:
        return Conclusion(self).outcome

    @property
    def failures(self) -> tuple[str, ...]:
        return Conclusion(self).failures

    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        return printable(Conclusion(self).screen())

    def summary(self) -> dict[str, Any]:
        shapes = {
            op: {mode: list(dict.fromkeys(x.shapes[mode] for x in own if mode in x.shapes)) for mode in MODES}
            for op, own in grouped(self.layers, lambda layer: layer.op).items()
        }
        verdict = {"outcome": self.outcome, "passed": self.passed, "failures": self.failures}
        whole = {**verdict, **asdict(self), "shapes": shapes}
        return FORMAT.header() | {key: standard_json(value) for key, value in whole.items()}

    def to_html(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the report. A file that is not a page of bnaudit's is replaced only with `overwrite`."""
        from bnaudit.watching.page import write_watch_report

        place = Path(file).expanduser()
        PAGE.check(place, overwrite=overwrite, option="overwrite=True")
        write_watch_report(self, place)


def read_watch(file: Path) -> WatchResult:
    stored = FORMAT.read(file, WatchResult)
    return replace(stored, layers=with_conclusions(stored.layers, stored.non_finite))
