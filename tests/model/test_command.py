"""`bnaudit model`, its files and its page."""

import json
import re
from pathlib import Path

import pytest
import torch
from model import networks
from torch import nn

import bnaudit
from bnaudit import cli

FILE = networks.__file__
SAMPLE = Path(__file__).with_name("model_v1.json")
SMALL = ("--input-shape", "3,8,8", "--path", "torch.cpu.contiguous")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return cli.run(["model", *map(str, arguments)]), *capsys.readouterr()

    return run


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def test_the_planted_layer_fails_the_gate_and_random_input_is_announced(run):
    status, out, err = run(f"{FILE}:overflowing", *SMALL, "--strict", "--max-error", 0.01)
    assert status == 1 and "Failed fp16 eval, all cast" in err
    assert 'bnaudit.keep_batchnorm_fp32(model, "fp16", layers=["bn1"])' in out and "RANDOM NOISE" in out
    (page,) = Path("bnaudit-runs").glob("*/index.html")
    assert "No data was given" in page.read_text() and "import bnaudit" in page.read_text()


def keys_of(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith("unavailable."):
        return set()
    return {
        found for key, item in value.items() for found in {prefix + key, *keys_of(item, f"{prefix}{key}.")}
    }


def test_json_is_alone_on_stdout_and_keeps_its_format(run):
    Path("mine.py").write_text("from model.networks import plain\nprint('hello')\nnet = plain()\n")
    torch.save({"state_dict": networks.overflowing().state_dict()}, "weights.pt")
    torch.save({"x": networks.inputs(), "labels": torch.arange(8)}, "data.pt")
    gate = ("--policy", "bn_fp32", "--strict", "--max-error", 0.01, "--max-accuracy-drop", 0)
    status, out, _ = run(
        "mine.py:net", "--weights", "weights.pt", "--data", "data.pt", *SMALL, *gate, "--json", "--out", "o"
    )
    summary = json.loads(out, parse_constant=refuse_constant)
    assert status == 0 and summary == json.loads(Path("o/model.json").read_text())
    assert summary["results"][0]["fragile"] == summary["results"][0]["advice"]["layers"] == ["bn1"]
    assert keys_of(json.loads(SAMPLE.read_text())) <= keys_of(summary)
    assert run("mine.py:net", *SMALL, "--out", "o")[0] == 2


def test_a_model_without_batch_norm_exits_3(run):
    status, out, err = run(f"{FILE}:no_batch_norm", *SMALL, "--op", "batch_norm")
    assert (status, out) == (3, "") and not Path("bnaudit-runs").exists()
    assert "no batch-norm call" in err and "GroupNorm" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet50"], "hf:NAME"),
        (["missing.py:net"], "no such file"),
        ([f"{FILE}:plane"], "has no 'plane'"),
        ([f"{FILE}:inputs"], "not Tensor"),
        ([f"{FILE}:calibrate"], "raised TypeError"),
        ([f"{FILE}:plain", "--data", "nowhere"], "no such file or folder: nowhere"),
        ([f"{FILE}:plain", "--data", FILE], "not a tensor file"),
        ([f"{FILE}:plain", "--strict"], "needs a bound"),
        ([f"{FILE}:plain", "--out", f"{FILE}/below"], "cannot write"),
    ],
)
def test_bad_usage_is_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize("name", ["index.html", "model.json"])
def test_someone_elses_file_is_never_overwritten(run, name):
    Path(name).write_text("mine")
    assert run(f"{FILE}:plain", "--out", ".", "--overwrite")[0] == 2
    assert Path(name).read_text() == "mine"


def test_names_stay_text_and_odd_layers_still_draw(tmp_path):
    name = "<b onclick=x>$\\frac[/red]'"
    model = nn.Sequential()
    model.add_module(name, nn.BatchNorm2d(3))
    model.add_module("bare", nn.BatchNorm2d(3, affine=False, track_running_stats=False))
    audit = bnaudit.audit_model(
        model, networks.inputs() * 1e5, train=True, steps=2, path="torch.cpu.contiguous"
    )
    audit.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<b onclick" not in page and "&lt;b onclick=x&gt;" in page
    assert "not finite" in page and not re.search(r">\s*(nan|inf|None)\s*<", page)
    assert list(audit.to_dataframe()["name"]) == [name, "bare"] * 2


def test_the_plot_shows_each_layers_error():
    from matplotlib.figure import Figure

    audit = bnaudit.audit_model(networks.overflowing(), networks.inputs(), path="torch.cpu.contiguous")
    ax = audit.plot("error", ax=Figure().add_subplot())
    assert list(ax.lines[0].get_ydata()) == [layer.cast_error for layer in audit.result().layers]


def test_a_stored_audit_opens_as_it_was_and_so_does_an_old_one(tmp_path, bnaudit_command):
    audit = bnaudit.audit_model(networks.overflowing(), 1e4 * networks.inputs(), train=True, steps=2)
    audit.save(tmp_path)
    stored = bnaudit.load(tmp_path)
    assert stored.summary() == audit.summary() and str(stored) == str(audit)
    assert stored.result().policy("cast").error == audit.result().policy("cast").error == float("inf")
    old = json.loads(SAMPLE.read_text())["results"][0]
    assert bnaudit.load(SAMPLE).advice.text == old["advice"]["text"]
    assert [layer.name for layer in bnaudit.load(SAMPLE).result().layers] == [
        x["name"] for x in old["layers"]
    ]
    assert bnaudit_command("report", SAMPLE, "--out", tmp_path / "old.html").status == 0
    assert "An earlier bnaudit" in (tmp_path / "old.html").read_text()
    assert "only sweeps" in bnaudit_command("report", tmp_path, tmp_path).err
