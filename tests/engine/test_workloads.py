"""Real networks' layers, from the plan to the grades."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import bnaudit
from bnaudit import store
from bnaudit.conclusion.outcome import Outcome
from bnaudit.conclusion.summary import summary_of
from bnaudit.engine.request import SweepRequest
from bnaudit.engine.stages import RunBuilder
from bnaudit.errors import InputError
from bnaudit.executor import open_executor
from bnaudit.inputs import workloads
from bnaudit.inputs.workloads import NETWORKS
from bnaudit.paths import resolve
from bnaudit.paths.user import path_of
from bnaudit.report.interactive import Run
from bnaudit.results import RunData
from bnaudit.selftest import catalogue
from bnaudit.system.progress import Progress

SMALL = "8,40,12,12"


def planned(**options):
    request = SweepRequest(**options)
    return request.with_workloads(request.plan(), is_inherited=False)


def graded(*kernels, **options):
    """A run of the workloads alone."""
    plan = planned(**{"dtype": "fp32", "preset": "quick", **options})
    with open_executor([resolve(k) if isinstance(k, str) else path_of(k) for k in kernels]) as executor:
        paths = tuple(executor.describe(plan.dtypes))
        targets = tuple(target for path in paths for target in plan.targets(path))
        machine = {"here": {"cores": "2"}}
        builder = RunBuilder(RunData(plan, paths, targets, environments=machine), executor, None, Progress())
        builder.measure_workloads()
        builder.finish_measuring()
    return replace(builder.run, complete=True)


def test_every_preset_takes_whole_layers_of_every_network():
    for preset in ("quick", "default", "deep"):
        chosen = planned(preset=preset).workloads
        assert [w.name for w in chosen] == ["resnet50", "resnet50-eval", "video", "detection", "mlp"]
        for workload in chosen:
            network = NETWORKS[workload.name]
            assert workload.layers and set(workload.layers) <= {*network.layers, *network.deep_adds}
    assert {shape[0] for shape in chosen[0].layers} == {32, 256}
    assert all(set(NETWORKS[w.name].layers) <= set(w.layers) for w in chosen)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"workload": "MLP, resnet50_eval"}, ["resnet50-eval", "mlp"]),
        ({"workload": "none"}, []),
        ({"range": "narrow"}, []),
        ({"shape": SMALL}, ["shape"]),
        ({"shape": SMALL, "workload": "video"}, ["shape", "video"]),
    ],
)
def test_choosing_workloads(options, names):
    assert [workload.name for workload in planned(**options).workloads] == names


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workload": "resnet5"}, "did you mean resnet50"),
        ({"workload": "none,mlp"}, "cannot go with others"),
        ({"workload": "mlp", "range": "wide"}, "must include typical"),
    ],
)
def test_a_bad_choice_names_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        planned(**options)


def directly(tensors, dtype):
    """torch's own outputs, with every tensor cast to `dtype` if one is given."""
    x, weight, bias, mean, var, dy = (
        tensors[name].to(dtype).clone() if dtype else tensors[name].clone()
        for name in ("x", "weight", "bias", "running_mean", "running_var", "dy")
    )
    leaves = [t.requires_grad_() for t in (x, weight, bias)]
    y = F.batch_norm(x, mean, var, weight, bias, tensors["training"])
    gradients = dict(zip(("dx", "dweight", "dbias"), torch.autograd.grad(y, leaves, dy), strict=True))
    return {"y": y.detach(), "running_mean": mean, "running_var": var, **gradients}


@pytest.mark.parametrize(
    ("path", "dtype", "params", "workload"),
    [
        ("torch.cpu.channels_last", "fp32", "fp32", "resnet50"),
        ("torch.cpu.contiguous", "fp16", "cast", "video"),
        ("torch.cpu.contiguous", "bf16", "fp32", "resnet50-eval"),
    ],
)
def test_the_figures_agree_with_a_direct_float64_calculation(path, dtype, params, workload):
    data = graded(path, dtype=dtype, params=params, workload=workload, threads=1)
    ((result,), (layer,)) = data.workloads, data.measurements
    tensors, threads = Run(data).tensors(layer), torch.get_num_threads()
    torch.set_num_threads(1)
    got, exact = directly(tensors, None), directly(tensors, torch.float64)
    torch.set_num_threads(threads)

    def relative(values, name):
        return float((values.double() - exact[name]).norm() / exact[name].norm())

    compared = got.keys() & result.errors.keys()
    assert compared >= {"y", "dx", "dweight", "dbias"}
    assert {n: result.errors[n] for n in compared} == {
        n: pytest.approx(relative(got[n], n), rel=2e-3) for n in compared
    }
    assert result.rounding == pytest.approx(relative(exact["y"].to(got["y"].dtype), "y"), rel=0.02)


def test_the_values_are_like_a_trained_networks():
    plan = planned(workload="resnet50")
    recipe = workloads.values_of(plan.workloads[0], (32, 64, 14, 14), "fp32", "fp32", plan)
    x, dy = (
        bnaudit.strategies.tensors(recipe)[name].detach().transpose(0, 1).flatten(1) for name in ("x", "dy")
    )
    offsets = (x.mean(1) / x.std(1)).abs()
    assert offsets.min() < 0.1 and 1 < offsets.median() < 3 and 10 < offsets.max() < 15
    assert all(0.05 < torch.corrcoef(torch.stack(pair))[0, 1] < 0.2 for pair in zip(x, dy, strict=True))
    assert recipe.range == "typical"


def altered(change):
    def kernel(x, *arguments):
        return change(catalogue.SOUND["two_pass"](x, *arguments))

    return bnaudit.kernel(kernel, layouts="contiguous")


def only_a_late_channel(y):
    return y * (1 + 0.1 * (torch.arange(y.shape[1]) == 39).view(1, -1, 1, 1))


def declines(y):
    raise NotImplementedError("too wide")


@pytest.mark.parametrize(
    ("change", "grade", "reason"),
    [
        (lambda y: y, "accurate", ""),
        (lambda y: y * 1.001, "degraded", ""),
        (only_a_late_channel, "degraded", ""),
        (lambda y: y * 1.06, "broken", ""),
        (lambda y: y * torch.nan, "broken", "NaN or inf"),
        (lambda y: y[:, :17], "broken", "the wrong shape"),
        (lambda y: 1 / 0, "broken", "ZeroDivisionError"),
        (declines, "not_run", "it declined 8x40x12x12: too wide"),
    ],
)
def test_grades(change, grade, reason):
    rows = summary_of(graded(altered(change), shape=SMALL))["workloads"]
    assert [(row["name"], row["threads"], row["grade"]) for row in rows] == [
        ("shape", n, grade) for n in (1, 2)
    ]
    assert reason in (rows[0]["reason"] or "")


def test_a_loss_within_twice_the_rounding_is_accurate_though_not_sound():
    run = graded("torch.cpu.add_relu", dtype="bf16", params="fp32", shape=SMALL)
    assert (run.results[0].verdict, run.workloads[0].grade) == ("lossy", "accurate")


def test_the_error_is_measured_on_each_thread_count_and_in_each_layout():
    def kernel(x, *arguments):
        is_off = torch.get_num_threads() > 1 and not x.is_contiguous()
        return catalogue.SOUND["two_pass"](x, *arguments) * (1.1 if is_off else 1)

    run = graded(kernel, shape=SMALL)
    assert [row["by_layout"] for row in summary_of(run)["workloads"]] == [
        {"contiguous": "accurate", "channels_last": grade} for grade in ("accurate", "broken")
    ]
    assert run.results[0].verdict == "wrong"


@pytest.mark.parametrize("time", [False, True])
def test_layers_on_the_cpu_are_timed_only_when_that_is_asked_for(time):
    run = graded(F.batch_norm, shape=SMALL, time=time)
    assert {bool(m.seconds) for m in run.measurements} == {time}


def test_a_path_that_cannot_be_asked_is_not_run_and_says_why():
    (row,) = summary_of(graded(bnaudit.kernel(F.batch_norm, dtypes="fp16"), shape=SMALL))["workloads"]
    assert (row["grade"], row["reason"], row["errors"]) == ("not_run", "it does not take fp32 data", {})


def test_a_layer_that_cannot_fit_is_left_out_aloud_and_fails_a_gate_that_named_it(monkeypatch):
    monkeypatch.setattr("bnaudit.engine.capacity.available_bytes", lambda: 1 << 30)
    run = graded(altered(lambda y: y), preset="default", workload="resnet50", threads=1)
    assert (run.workloads[0].grade, len(run.measurements)) == ("not_run", 1)
    assert "shape (32, 64, 112, 112) needs" in run.remarks[0]
    assert "the workload resnet50 was not measured" in Outcome(run).objections[0].text


def test_beside_a_forward_only_kernel_the_others_are_timed_forward_too():
    inference = bnaudit.kernel(F.batch_norm, forward_only=True, layouts="contiguous")
    run = graded("torch.cpu.contiguous", inference, shape=SMALL, threads=1)
    assert {(m.path, "dx" in m.outputs) for m in run.measurements if m.recipe.autograd == "no_grad"} == {
        ("torch.cpu.contiguous", False),
        ("kernel.batch_norm", False),
    }


def test_a_stored_run_has_the_same_grades_and_another_can_imitate_it(tmp_path):
    options = {"path": "torch.cpu.contiguous", "dtype": "fp32", "range": "typical"}
    first = bnaudit.sweep(**options, shape=SMALL, preset="quick", out=tmp_path)
    assert summary_of(store.read_run(tmp_path))["workloads"] == first.summary()["workloads"] != []
    assert bnaudit.sweep(like=tmp_path).summary()["workloads"] == first.summary()["workloads"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "fp64"])
def test_sound_algorithms_are_accurate_on_every_workload(dtype):
    kernels = [bnaudit.kernel(k, name=name, layouts="contiguous") for name, k in catalogue.SOUND.items()]
    run = graded(*kernels, dtype=dtype, threads=1)
    assert len(run.workloads) >= 5 * len(kernels) >= 25
    assert [result for result in run.workloads if result.grade != "accurate"] == []
