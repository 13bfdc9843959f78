"""Running Hypothesis the same way everywhere, and without leaving files in the user's folder."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, configuration


def _home_directory() -> Path:
    home: Any = configuration.storage_directory(intent_to_write=False)
    return home if isinstance(home, Path) else Path(home.path)  # newer releases wrap it


class _Home:
    """A temporary folder for the caches that Hypothesis keeps in ./.hypothesis even without a database."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def elsewhere(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = _home_directory()
                self._folder = tempfile.TemporaryDirectory(prefix="bnaudit-", ignore_cleanup_errors=True)
                configuration.set_hypothesis_home_dir(self._folder.name)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    configuration.set_hypothesis_home_dir(self._before)
                    self._folder.cleanup()


HOME = _Home()


def settings_for(examples: int, *phases: Phase) -> hypothesis.settings:
    # All spelled out, since CI=true and the user's own profiles change the defaults.
    return hypothesis.settings(
        max_examples=examples,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
