"""The object behind the `bn_audit` fixture."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from bnaudit.errors import InputError
from bnaudit.gate.baseline.checking import Gate, run_gate
from bnaudit.gate.baseline.file import file_name
from bnaudit.gate.compare.comparison import Comparison
from bnaudit.gate.compare.text import failure_message
from bnaudit.gate.gated_path import GatedPath, is_glob, named, open_gated
from bnaudit.gate.options import applies, plan_for
from bnaudit.gate.plugin.config import FOLDER, GateConfig, read_config
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.paths.base import KernelPath
from bnaudit.results import Plan
from bnaudit.results.coverage import Demands
from bnaudit.results.regression import Rule

_SETTINGS = pytest.StashKey[GateConfig]()
_WRITERS = pytest.StashKey[dict[Path, str]]()


def gate_config(config: pytest.Config) -> GateConfig:
    if _SETTINGS not in config.stash:
        config.stash[_SETTINGS] = read_config(config.rootpath)
    return config.stash[_SETTINGS]


def relative(config: pytest.Config, file: Path) -> str:
    return os.path.relpath(file, config.invocation_params.dir)


class GateFixture:
    """Runs one test's gates, and adds what came of them to `results`."""

    def __init__(self, item: pytest.Item, results: list[Comparison]) -> None:
        self._item, self._config, self._results = item, item.config, results
        self._machine: str = item.config.option.bnaudit_machine or os.environ.get("BNAUDIT_MACHINE", "")
        self._calls: Counter[tuple[str, str]] = Counter()
        # Not from the node id, which depends on the root folder and on xdist's grouping.
        chain = item.listchain()
        files = [index for index, node in enumerate(chain) if isinstance(node, pytest.File)]
        self._names = [node.name for node in chain[files[-1] + 1 :]]

    def __call__(
        self,
        kernel: object,
        dtype: object = None,
        *,
        name: str | None = None,
        params: str | Sequence[str] | None = None,
        range: str | Sequence[str] | None = None,
        layout: str | Sequence[str] | None = None,
        shape: Sequence[int] | Sequence[Sequence[int]] | None = None,
        output: str | Sequence[str] | None = None,
        threads: int | None = None,
        factor: float | None = None,
        noise: float | None = None,
        require_all: bool | None = None,
        interpret: bool = False,
        op: str | None = None,
        groups: int | None = None,
        reference: object = None,
        example: object = None,
    ) -> None:
        """Fail the test if the kernel's error has grown since its baseline. See docs/gate.md."""
        __tracebackhide__ = True
        try:
            if name is not None and not (isinstance(name, str) and name):
                raise InputError(f"name must be text, and not empty: {name!r}")
            settings = gate_config(self._config)
            plan = plan_for(
                op=op,
                groups=groups,
                dtype=dtype,
                params=params,
                range=range,
                layout=layout,
                shape=shape,
                threads=threads,
            )
            rule = Rule.chosen(
                settings.rule.factor if factor is None else factor,
                settings.rule.noise if noise is None else noise,
                output,
                settings.rule.require_all if require_all is None else require_all,
            )
            paths = named(kernel, interpret, plan.op, reference, example)
        except InputError as error:
            raise pytest.fail.Exception(f"bn_audit: {error}", pytrace=False) from None
        folder = self._item.path.parent / FOLDER
        if name is None:
            folder, name = folder / file_name(self._item.path.stem), ".".join(self._names)
        self.run(kernel, plan, rule, folder, name, among_others=is_glob(kernel), paths=paths)

    def run(
        self,
        kernel: object,
        plan: Plan,
        rule: Rule,
        folder: Path,
        name: str,
        *,
        among_others: bool,
        paths: Sequence[str | KernelPath] = (),
    ) -> None:
        """Run a gate for each path and dtype, and fail the test if any fails.

        A dtype that the path does not declare runs only if it is named, or has a baseline. Built-in paths
        `among_others` share the named dtypes and layouts among them.
        """
        __tracebackhide__ = True
        done = len(self._results)
        rule = replace(rule, require_all=rule.require_all or self._config.option.bnaudit_require_all)
        try:
            for path in paths or named(kernel, op=plan.op):
                with open_gated(path, plan.dtypes, plan.op if "op" in plan.named else "") as gated:
                    plan = plan.for_kernel(gated.info)
                    stem = f"{name}.{gated.info.name}" if is_glob(kernel) else name
                    every_dtype = "dtypes" in plan.named and (gated.info.is_kernel or not among_others)
                    for dtype in plan.dtypes:
                        demands = Demands.of(plan, dtype, rule.named_outputs, rule.require_all)
                        demands = demands.shared(gated.info) if among_others else demands
                        gate = self._gate(plan.but(dtypes=(dtype,)), rule, demands, folder, stem)
                        if every_dtype or applies(gated.info, plan, dtype) or gate.file.exists():
                            self._results.append(self._run(gate, gated))
            if len(self._results) == done:
                raise InputError("nothing was compared, since it takes none of the chosen dtypes and layouts")
        except InputError as error:
            label = kernel if isinstance(kernel, str) else "bn_audit"
            self._results.append(Comparison(label, "", self._item.nodeid, problem=str(error)))
        if failures := [failure_message(result) for result in self._results[done:] if result.fails]:
            pytest.fail("\n\n".join(failures), pytrace=False)

    def _gate(self, plan: Plan, rule: Rule, demands: Demands, folder: Path, stem: str) -> Gate:
        (dtype,), stem = plan.dtypes, stem + (f".{plan.op}" if plan.op != BATCH_NORM else "")
        self._calls[stem, dtype] += 1
        again = f".{self._calls[stem, dtype]}" if self._calls[stem, dtype] > 1 else ""
        machine = f"@{file_name(self._machine)}" if self._machine else ""
        file = folder / f"{file_name(stem)}{again}.{dtype}{machine}.json"
        return Gate(plan, rule, demands, file, relative(self._config, file), self._item.nodeid, self._rerun())

    def _rerun(self) -> str:
        words = ["pytest"] if isinstance(self._item, pytest.Function) else ["pytest", "--bnaudit"]
        if self._item.path.exists():
            words.append("::".join([relative(self._config, self._item.path), *self._names]))
        if self._machine:
            words.append(f"--bnaudit-machine={self._machine}")
        return shlex.join(words)

    def _run(self, gate: Gate, gated: GatedPath) -> Comparison:
        option = self._config.option
        if option.bnaudit_update:
            writer = self._config.stash.setdefault(_WRITERS, {}).setdefault(gate.file, gate.where)
            if writer != gate.where:
                raise InputError(f"{writer} also writes {gate.shown}; give each gate its own name")
        return run_gate(
            gate,
            gated,
            update=option.bnaudit_update,
            require=option.bnaudit_require,
            only=option.bnaudit_case,
        )
