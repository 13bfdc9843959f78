"""Whatever the manual of a release showed is still there.

released.toml lists it. A release adds the names that its manual adds, and a name goes only with an upgrade
step in CHANGELOG.md.
"""

import inspect
import json
import pkgutil
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import typer

import bnaudit
from bnaudit import cli, pytest_plugin

HERE = Path(__file__).parent
RELEASED = tomllib.loads((HERE / "released.toml").read_text())
RUN = HERE / "store" / "run_v2_diagnosed"
X = np.arange(8, dtype=np.float32).reshape(4, 2)


def examples():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.LayerNorm(2))
    batch = torch.from_numpy(X), torch.tensor([0, 1, 0, 1])
    audit = bnaudit.audit_model(
        model, batch, train=True, steps=1, op="batch_norm", path="torch.cpu.contiguous"
    )
    with bnaudit.watch(model) as watched:
        model(batch[0]).sum().backward()
    run = bnaudit.load(RUN)
    measurement = next(m for m in run.measurements if m.outputs)
    return {
        "run": run,
        "plot": run.plot,
        "result": run.results[0],
        "root_cause": run.root_causes[0],
        "finding": run.findings[0],
        "measurement": measurement,
        "error": measurement.outputs["y"],
        "recipe": measurement.recipe,
        "judgement": bnaudit.check(x=X, y=X),
        "audit": audit,
        "assessment": audit.result(),
        "policy": audit.result().policies[0],
        "layer": audit.result().layers[0],
        "watched": watched,
        "watched_layer": watched.layers[0],
    }


def keys_in(value):
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def lost(part, offered):
    return {
        name: gone for name, own in RELEASED[part].items() if (gone := set(own.split()) - set(offered(name)))
    }


def parameters(name):
    return list(inspect.signature(pkgutil.resolve_name(name)).parameters)


def test_functions_keep_their_parameters_and_the_first_stays_first():
    assert not lost("parameters", parameters)
    assert all(parameters(name)[0] == own.split()[0] for name, own in RELEASED["parameters"].items())


def test_results_keep_their_members():
    results = examples()
    assert not lost("members", lambda name: dir(results[name]))


def test_commands_keep_their_options():
    commands = typer.main.get_command(cli._application()).commands
    flags = {
        name: [flag for p in own.params for flag in (*p.opts, *p.secondary_opts)]
        for name, own in commands.items()
    }
    group = SimpleNamespace(addoption=lambda flag, **_: flags.setdefault("pytest", []).append(flag))
    pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group))
    assert not lost("options", flags.get)


def test_json_keeps_its_keys(bnaudit_command):
    np.savez("call.npz", x=X, y=X)
    lines = Path(shutil.copytree(RUN, "worse"), "measurements.jsonl")
    first, *rest = sorted(map(json.loads, lines.read_text().splitlines()), key=lambda m: not m.get("outputs"))
    first["outputs"]["y"] |= {"verdict": "lossy", "ratio": 1000.0}
    lines.write_text("".join(f"{json.dumps(each)}\n" for each in (first, *rest)))
    results = examples()
    printed = {
        "sweep": results["run"].summary(),
        "model": results["audit"].summary(),
        "watch": results["watched"].summary(),
        "check": bnaudit_command("check", "call.npz", "--json").json,
        "compare": bnaudit_command("compare", RUN, "worse", "--json").json,
    }
    assert not lost("json", lambda name: keys_in(json.loads(json.dumps(printed[name]))))


@pytest.mark.cuda_build
def test_the_triton_op_keeps_its_place():
    pytest.importorskip("triton")
    names = "x running_mean running_var weight bias training momentum eps z"
    assert parameters("bnaudit.paths.builtin.triton_fused.function:batch_norm_add_relu") == names.split()
