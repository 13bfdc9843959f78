"""The tests that `pytest --bnaudit` makes of the paths and kernels in pyproject.toml."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from bnaudit.errors import InputError
from bnaudit.gate.gated_path import is_glob
from bnaudit.gate.options import applies
from bnaudit.gate.plugin.config import GateConfig, config_errors
from bnaudit.gate.plugin.fixture import GateFixture, gate_config
from bnaudit.gate.plugin.summary import results_of
from bnaudit.paths import matching
from bnaudit.paths.importing import absolute_source
from bnaudit.results.plan import KERNEL_PREFIX


def listed_gates(settings: GateConfig) -> dict[str, str]:
    """Each gate's name, and its path's name or its kernel's source."""
    gates = {}
    for pattern in settings.paths:
        for path in matching([pattern], settings.plan.op):
            if not is_glob(pattern) or any(applies(path, settings.plan, d) for d in settings.plan.dtypes):
                gates[path.name] = path.name
    for source in settings.kernels:
        location, _, name = source.rpartition(":")
        is_file = location.endswith(".py") or os.sep in location
        found = absolute_source(
            f"{settings.file.parent / Path(location).expanduser()}:{name}" if is_file else source
        )
        if gates.setdefault(KERNEL_PREFIX + name, found) != found:
            raise InputError(f"two kernels are named {name}")
    if not gates:
        raise InputError("it lists no path or kernel that takes the chosen dtypes and layouts")
    return gates


class ConfiguredGate(pytest.Item):
    def __init__(self, *, source: str, **options: Any) -> None:
        super().__init__(**options)
        self._source = source

    def runtest(self) -> None:
        settings = gate_config(self.config)
        folder = settings.file.parent / settings.baselines
        auditor = GateFixture(self, results_of(self))
        auditor.run(self._source, settings.plan, settings.rule, folder, self.name, among_others=True)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"bnaudit: {self.name}"


class ConfiguredGates(pytest.File):
    def collect(self) -> Iterator[ConfiguredGate]:
        self.extra_keyword_matches.add("bnaudit")
        for name, source in listed_gates(gate_config(self.config)).items():
            yield ConfiguredGate.from_parent(self, name=name, source=source)


class _Collection:
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> ConfiguredGates | None:
        is_settings = file_path == gate_config(parent.config).file
        return ConfiguredGates.from_parent(parent, path=file_path) if is_settings else None

    @pytest.hookimpl(tryfirst=True)  # before -k and --deselect
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        """Add the gates, unless the command line has already reached them, or chosen among them."""
        if not any(isinstance(item, ConfiguredGate) for item in items):
            file = gate_config(session.config).file
            items.extend(session.genitems(ConfiguredGates.from_parent(session, path=file, nodeid=file.name)))


def enable(config: pytest.Config) -> None:
    try:
        settings = gate_config(config)
        with config_errors(settings.file):
            listed_gates(settings)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(_Collection(), "bnaudit-collection")
