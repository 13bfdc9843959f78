"""The public surface as lines of text. Each part of a release is stored in released/PART_vN.txt.

A release's lines are never edited, and later ones only add to them. To list a part, run
`python tests/surface.py PART` in an empty folder.
"""

import contextlib
import csv
import dataclasses
import inspect
import io
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import typer

import bnaudit
from bnaudit import cli, pytest_plugin
from bnaudit.norms.outputs import OUTPUT_NAMES

RUN = Path(__file__).parent / "store" / "run_v1"
# The docs name these, and findings' scripts call the last.
IMPORTS = (
    "bnaudit.selftest.catalogue:one_pass_variance",
    "bnaudit_reference.exact:batch_norm",
    "bnaudit_reference.float64:batch_norm",
    "bnaudit.cli:run",
)
# Objects whose keys are data, such as the names of ranges, and not fields.
MAPPINGS = ("by_range", "by_layout", "by_output", "outputs", "environment", "environments", "unavailable")
# Members that the docs describe. A record's fields are all public.
MEMBERS = {
    "run": "results root_causes findings limits measurements folder plot summary select worst "
    "tensors to_dataframe to_csv to_html",
    "run.plot": "ranges magnitude map ulps growth speed trend",
    "result": "target worst_ratio cases",
    "tally": "bits_lost too_small_to_see",
    "finding": "target path dtype params verdict ratio visible summary",
    "limits": "target describe",
    "measurement": "target ratio worst_output exceeds",
    "error": "correctly_rounded exceeds",
    "recipe": "n channels elements layout range describe but to_json from_json",
    "judgement": "to_json",
    "audit": "result advice failures summary to_dataframe plot to_html save",
    "assessment": "fragile policy",
    "layer": "fragile reasons kernel_verdict",
}


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for position, p in enumerate(parameters):
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {p.name} at position {position}"
        if p.kind == p.VAR_KEYWORD:
            yield f"{name} takes other keywords"
        elif p.kind != p.POSITIONAL_ONLY:
            yield f"{name} takes {p.name}={'' if p.default is p.empty else repr(p.default)}"
            if p.default is OUTPUT_NAMES:  # it means every output, and later ops add theirs at the end
                yield from (f"{name} takes {p.name}={p.default[:k]!r}" for k in range(1, len(p.default)))


def functions():
    for name in bnaudit.__all__:
        if name != "strategies":
            yield from signature(f"bnaudit.{name}", getattr(bnaudit, name))
    for name in bnaudit.strategies.__all__:
        yield from signature(f"bnaudit.strategies.{name}", getattr(bnaudit.strategies, name))
    for source in IMPORTS:
        module, _, name = source.partition(":")
        yield from signature(source, getattr(import_module(module), name))


def checked():
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    return {"x": x, "y": x}


def audited():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.LayerNorm(2))
    batch = torch.arange(8.0).reshape(4, 2), torch.tensor([0, 1, 0, 1])
    return bnaudit.audit_model(model, batch, train=True, steps=1, path="torch.cpu.contiguous")


def records():
    run, audit = bnaudit.load(RUN), audited()
    measurement, assessment = run.worst(), audit.result()
    examples = {
        "run": run,
        "run.plot": run.plot,
        "result": run.results[0],
        "tally": run.results[0].total,
        "finding": run.findings[0],
        "limits": run.limits[0],
        "measurement": measurement,
        "error": measurement.outputs["y"],
        "recipe": measurement.recipe,
        "strides": measurement.recipe.strides,
        "judgement": bnaudit.check(**checked()),
        "audit": audit,
        "audit.data": audit.data,
        "audit.request": audit.request,
        "unaudited": audit.unaudited[0],
        "assessment": assessment,
        "advice": assessment.advice,
        "policy": assessment.policies[0],
        "layer": assessment.layers[0],
        "layer.kernel": assessment.layers[0].kernels[0],
    }
    for label, example in examples.items():
        fields = [f.name for f in dataclasses.fields(example)] if dataclasses.is_dataclass(example) else []
        for name in (*fields, *MEMBERS.get(label, "").split()):
            yield f"{label} has {name}"
            if inspect.ismethod(member := getattr(example, name)):
                yield from signature(f"{label}.{name}", member)
    run.to_csv("table.csv")
    yield from (f"run.to_csv has {name}" for name in next(csv.reader(Path("table.csv").read_text().split())))
    yield from (f"audit.to_dataframe has {name}" for name in audit.to_dataframe().columns)


def flags():
    for name, command in typer.main.get_command(cli._application()).commands.items():
        yield f"bnaudit {name} requires ({', '.join(p.opts[0] for p in command.params if p.required)})"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for position, p in enumerate(arguments):
            yield f"bnaudit {name} takes {p.metavar}{'...' * (p.nargs < 0)} at position {position}"
        for p in (p for p in command.params if p not in arguments):
            value = "" if p.is_flag else " VALUE..." if p.multiple else " VALUE"
            yield from (f"bnaudit {name} takes {flag}{value}" for flag in (*p.opts, *p.secondary_opts))
    options = []
    group = SimpleNamespace(addoption=lambda flag, action=None, **_: options.append((flag, action)))
    pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group))
    yield from (f"pytest takes {flag}{'' if action else ' VALUE'}" for flag, action in options)


def fields(value, place, is_mapping=False):
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{place}[]", is_mapping)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{place}.{'*' if is_mapping else key}", key in MAPPINGS)
    if isinstance(value, dict) or not place.endswith(("*", "]")):  # which of these there are is data
        yield place


def printed(command, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = cli.run([command, *map(str, arguments), "--json"])
    yield f"{command} exits {status}"
    yield from fields(json.loads(out.getvalue()), f"{command} --json ")


def json_fields():
    yield from fields(bnaudit.load(RUN).summary(), "sweep --json ")
    yield from fields(audited().summary(), "model --json ")
    np.savez("call.npz", **checked())
    yield from printed("check", "call.npz")
    lines = Path(shutil.copytree(RUN, "worse"), "measurements.jsonl")
    first, *rest = lines.read_text().splitlines()
    measurement = json.loads(first)
    measurement["outputs"]["y"] |= {"verdict": "lossy", "ratio": 1000.0}
    lines.write_text("\n".join([json.dumps(measurement), *rest, ""]))
    yield from printed("compare", RUN, "worse")


def slow_json_fields():
    yield from printed("paths")
    yield from printed("selftest", "--only", "fixed_momentum", "--dtype", "fp32", "--jobs", 1)


PARTS = {part.__name__: part for part in (functions, records, flags, json_fields, slow_json_fields)}

if __name__ == "__main__":
    print("\n".join(sorted(set(PARTS[sys.argv[1]]()))))
