"""`op` in check, export, the strategies, the gate, compare, the report, watch and the model audit."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from other_norms import kernels
from other_norms.kernels import OTHER_OPS
from torch import nn
from torch.nn import functional

import bnaudit
from bnaudit.norms.ops import OPS

HERE = Path(__file__).parent
SMALL = {"dtype": "fp32", "shape": (3, 4, 5, 14), "preset": "quick", "layout": "contiguous"}
ONE_PASS = kernels.arithmetic.ClampedOnePass


def answered(op, call, kind=kernels.SOUND[0]):
    """The outputs of a call that is given under the names that `check` takes."""
    leaves = {
        n: call[n].detach().requires_grad_() for n in ("x", "weight", "bias") if call.get(n) is not None
    }
    running = {n: call[n].clone() for n in ("running_mean", "running_var") if call.get(n) is not None}
    known = {**call, **leaves, **running}
    y = kernels.kernel(op, kind)(*map(known.get, OPS[op].arguments))
    gradients = zip(leaves, torch.autograd.grad(y, list(leaves.values()), call["dy"]), strict=True)
    return {"y": y, **{f"d{n}": g for n, g in gradients}, **{f"new_{n}": t for n, t in running.items()}}


@pytest.mark.parametrize("op", OTHER_OPS)
def test_what_the_strategies_draw_can_be_checked(op):
    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(bnaudit.strategies.cases(op=op, max_elements=512))
    def sound_passes(call):
        result = bnaudit.check(**call, **answered(op, call))
        assert result, str(result)

    sound_passes()


def test_check_finds_a_fault_in_the_users_own_axes():
    x = torch.randn(2, 5, 24, generator=torch.manual_seed(0))
    y, mean, rstd = torch.native_layer_norm(x, (24,), None, None, 1e-5)
    result = bnaudit.check(x=x, y=y, mean=mean, rstd=rstd, op="layer_norm")
    assert result and result.outputs.keys() == {"y", "save_mean", "save_invstd"}
    y[1, 3, 7] += 0.01
    assert bnaudit.check(x=x, y=y, op="LayerNorm").outputs["y"].index == (1, 3, 7)
    y = functional.layer_norm(x, (5, 24))
    y[1, 3, 7] += 0.01
    assert bnaudit.check(x=x, y=y, op="layer_norm", normalized_shape=(5, 24)).outputs["y"].index == (1, 3, 7)
    with pytest.raises(ValueError, match="last axis"):
        bnaudit.check(x=x, y=y, op="layer_norm", channel_axis=1)


@pytest.mark.parametrize(
    ("compute", "told", "hint"),
    [
        (lambda x, w: functional.layer_norm(x, (8,), w), {}, "layer_norm"),
        (lambda x, w: functional.rms_norm(x, (8,), w, 1e-5), {"op": "layer_norm"}, "rms_norm"),
        (lambda x, w: functional.rms_norm(x, (8,), 1 + w, 1e-5), {"op": "rms_norm"}, "one.plus.weight"),
        (lambda x, w: functional.rms_norm(x, (8,), w, 1e-3), {"op": "rms_norm"}, "eps=0.001"),
        (lambda x, w: functional.group_norm(x, 2, w), {"num_groups": 4}, "num_groups=2"),
    ],
)
def test_check_hints_at_the_op_or_convention_that_fits(compute, told, hint):
    x, weight = 1 + torch.randn(6, 8, generator=torch.manual_seed(0)), torch.linspace(0.5, 2, 8)
    result = bnaudit.check(x=x, weight=weight, y=compute(x, weight), **told)
    assert not result and re.search(hint, " ".join(result.hints))


def test_check_hints_at_the_eps_that_torchs_rms_norm_takes_by_default():
    x = torch.randn(6, 8, generator=torch.manual_seed(0)) / 64
    assert "eps=1.19" in bnaudit.check(x=x, y=functional.rms_norm(x, (8,)), op="rms_norm").hints[0]


def test_check_needs_the_number_of_groups(bnaudit_command):
    x = torch.randn(2, 6, 5, generator=torch.manual_seed(0))
    np.savez("call.npz", x=x, y=functional.group_norm(x, 3))
    refused = bnaudit_command("check", "call.npz", "--op", "group_norm")
    assert refused.status == 2 and "--groups" in refused.err
    statuses = [
        bnaudit_command("check", "call.npz", "--op", "group", "--groups", g).status for g in (3, 2, 4)
    ]
    assert statuses == [0, 1, 2]


def answer_export(op, kind):
    for folder in sorted(Path("cases").glob("0*")):
        files = {
            file.stem: np.load(file) for file in folder.glob("*.npy") if file.stem not in ("dtype", "op")
        }
        call = {name: torch.from_numpy(a) if a.ndim else a.item() for name, a in files.items()}
        for name, tensor in answered(op, call, kind).items():
            np.save(folder / f"{name}.npy", tensor.detach().numpy())


@pytest.mark.parametrize(("op", "kind", "status"), [("layer_norm", ONE_PASS, 1), ("group_norm", None, 0)])
def test_an_export_is_answered_and_checked(bnaudit_command, op, kind, status):
    assert bnaudit_command("export", "--op", op, "--shape", "3,4,14", "--out", "cases").status == 0
    if op == "group_norm":  # the stored sample of this version
        assert json.loads(Path("cases/export.json").read_text())["version"] == 2
        shutil.copy(HERE / "export_v2.json", "cases/export.json")
    answer_export(op, kind or kernels.SOUND[0])
    done = bnaudit_command("check", "cases", "--json")
    assert (done.status, done.json["op"]) == (status, op)
    assert bnaudit_command("check", "cases/00001").status == 0


def test_the_gate_fails_when_a_layer_norm_gets_worse(project, monkeypatch):
    monkeypatch.syspath_prepend(HERE.parent)
    body = "from other_norms import kernels\nSMALL['range'] = 'wide'\n"
    body += "bn_audit(kernels.kernel({!r}, kernels.{}, name='mine'), **SMALL)"
    project.gate(body.format("layer_norm", "TwoPass"))
    project.update()
    project.passes()
    project.gate(body.format("layer_norm", "arithmetic.ClampedOnePass"))
    assert "4 worse" in project.fails()
    project.gate(body.format("rms_norm", "TwoPass"))
    assert "test_bn.rms_norm.fp32.json" in project.fails()


def test_runs_of_one_op_are_compared_and_reported(bnaudit_command):
    for name, op, kind in (
        ("before", "layer_norm", kernels.TwoPass),
        ("after", "layer_norm", ONE_PASS),
        ("other", "rms_norm", kernels.TwoPass),
    ):
        bnaudit.sweep(kernels.kernel(op, kind, name="mine"), **SMALL, out=name)
    assert [bnaudit_command("compare", "before", run).status for run in ("before", "after")] == [0, 1]
    for command in ("compare", "report"):
        refused = bnaudit_command(command, "before", "other")
        assert refused.status == 2 and "rms_norm" in refused.err
    page = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", Path("after/index.html").read_text())
    assert "layer norm" in page and not re.search("batch.norm|running_(mean|var)", page, re.IGNORECASE)


def network():
    torch.manual_seed(0)
    layers = nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), nn.BatchNorm1d(4), nn.LayerNorm(16)
    return nn.Sequential(nn.Conv1d(4, 4, 1), *layers, nn.RMSNorm(16), nn.Flatten(), nn.Linear(64, 3))


def test_a_watch_judges_the_ops_that_it_is_asked_for_and_changes_nothing():
    def gradients(model):
        model(torch.randn(8, 4, 16)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    plain = gradients(network())
    for op, names in (("batch_norm", ["3"]), ("layer_norm,group_norm", ["1", "4"]), (None, list("12345"))):
        with bnaudit.watch(model := network(), op=op) as watched:
            assert all(map(torch.equal, gradients(model), plain))
        assert watched.passed and [layer.name for layer in watched.layers] == names
        assert all({"y", "dx"} <= layer.errors.keys() for layer in watched.layers)


def test_a_watch_names_a_layer_norm_whose_dbias_stalls(tmp_path, bnaudit_command):
    x, layer = torch.tensor([-1.0, 1.0]).repeat(4096, 1).bfloat16(), nn.LayerNorm(2)
    with bnaudit.watch(layer, op="layer_norm", out=tmp_path / "seen") as watched:
        layer(x).sum().backward()
    is_wrong = layer.bias.grad[0] != 4096
    assert watched.layers[0].grade == ("broken" if is_wrong else "accurate")
    assert bnaudit_command("check", tmp_path / "seen/worst_call.pt").status == int(is_wrong)


@pytest.mark.parametrize(("op", "name"), list(zip(OTHER_OPS, "4512", strict=True)))
def test_the_model_audit_judges_the_op_that_it_is_asked_for(op, name):
    model = network()
    batch = torch.randn(8, 4, 16), torch.arange(8) % 3
    audit = bnaudit.audit_model(model, batch, op=op, train=True, steps=1, path="torch.cpu.contiguous")
    for mode in audit.summary()["results"]:
        assert [layer["name"] for layer in mode["layers"]] == [name]


class LlamaRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.rand(width) + 0.5), 1e-6

    def forward(self, x):
        return self.weight * functional.normalize(x.float(), dim=-1).mul(x.shape[-1] ** 0.5).to(x.dtype)


def test_a_hand_written_rms_norm_is_watched_by_its_convention_and_can_be_kept():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 64), LlamaRMSNorm(64), nn.Linear(64, 3)), 9 * torch.randn(32, 8)
    audit = bnaudit.audit_model(model, x, op="rms_norm", dtype="bf16")
    assert audit.results[0].policy("bn_fp32").error < 0.02 and "BN" not in str(audit)
    with bnaudit.watch(model.bfloat16(), op="rms_norm") as watched:
        model(x.bfloat16()).square().sum().backward()
    assert watched.passed and "rounds before the weight" in str(watched)


def test_a_users_words_stay_as_they_are():
    def channel_mixer(x, *rest):
        if x.ndim == 3:
            raise ValueError("channels must be divisible by groups")
        return torch.nn.functional.group_norm(x.contiguous(), *rest)

    options = {"dtype": "fp32", "range": "narrow", "layout": "contiguous", "preset": "quick"}
    run = bnaudit.sweep(channel_mixer, op="group_norm", shape=[(2, 4, 3, 3), (2, 4, 5)], **options)
    (root,) = run.root_causes
    assert "channels must be divisible by groups" in root.title
    assert "channels must be divisible by groups" in root.evidence
    assert "group_mixer" not in f"{run!r}{run.summary()}"
