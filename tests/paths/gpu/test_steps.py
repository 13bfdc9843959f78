"""The workloads with their values stepped up, and what else only a path on a device gets."""

import pytest
import torch
from report.made_up import page_of
from support.records import replace

import bnaudit
from bnaudit.engine.request import SweepRequest
from bnaudit.engine.stages import RunBuilder
from bnaudit.executor import open_executor
from bnaudit.inputs import workloads
from bnaudit.inputs.grid import grid
from bnaudit.paths import resolve
from bnaudit.paths.builtin.cudnn import adapter
from bnaudit.paths.user import path_of
from bnaudit.results import Plan, RunData
from bnaudit.results.measurement import DEVICE_FULL
from bnaudit.selftest.sound import InFloat64
from bnaudit.system.progress import Progress

two_pass = InFloat64()
SMALL = Plan(
    ("fp16",), ("fp32",), preset="quick", workloads=(workloads.Workload("mlp", "", ((40, 20, 2, 2),), 1),)
)


def building(paths, plan=SMALL, slots=1):
    executor = open_executor(paths)
    infos, executor.slots = tuple(executor.describe(plan.dtypes)), slots
    run = RunData(plan, infos, tuple(t for info in infos for t in plan.targets(info)), complete=True)
    return RunBuilder(run, executor, None, Progress())


def planned(**options):
    request = SweepRequest(**options)
    return request.with_workloads(request.plan(), is_inherited=False)


def test_resnets_layers_are_stepped_up_at_batch_32_and_256():
    layers = [shape for _, shape in workloads.stepped_layers(planned(workload="resnet50", preset="quick"))]
    assert layers == [(32, 64, 56, 56), (256, 64, 56, 56)]
    plan = planned(preset="quick", every_layer=True)
    assert plan.workloads == planned(preset="deep").workloads
    assert len(workloads.stepped_layers(plan)) == 2 * 12 + 15 + 12 + 4
    assert not workloads.stepped_layers(planned(shape="4,4"))  # whose grid is stepped up already
    for options in ({"shape": "4,4"}, {"workload": "none"}):
        with pytest.raises(ValueError, match="--every-layer is for a network's layers"):
            planned(every_layer=True, **options)


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("fp16", "64, 256, 2,048, x times 2^-16, x times 2^5"),
        ("bf16", "64, 256, x times 2^-16, x times 2^8, x times 2^24"),
    ],
)
def test_the_steps_count_toward_the_verdict(dtype, names):
    steps = workloads.steps_from(workloads.values_of(SMALL.workloads[0], (8, 20), dtype, "fp32", SMALL))
    said = ", ".join(workloads.step_name(step).removeprefix("|mean|/std ") for step in steps)
    assert said == f"as trained, {names}, dy times 2^12"
    assert {step.range for step in steps} == {"typical", "wide"}


@pytest.fixture
def stepped(host):
    """Both modes on the double, whose persistent kernel loses the variance under a large offset."""
    host.double.one_pass_when_persistent = True
    runs = {"spatial": adapter.run_spatial, "persistent": adapter.run_persistent}
    here = {
        "device": host.device,
        "libraries": dict,
        "isolated": False,
        "why_unavailable": lambda dtype: None,
    }
    builder = building(
        [
            replace(
                resolve(f"cudnn.{name}"),
                name=f"host.{name}",
                run=lambda case, run=run: run(host.cudnn, case, host.device),
                **here,
            )
            for name, run in runs.items()
        ]
    )
    builder.measure_steps()
    builder.measure_workloads()
    builder.finish_measuring()
    return builder.run


def test_the_report_says_where_persistent_mode_gives_way_on_the_same_bits(stepped):
    by_step = {}
    for m in stepped.measurements:
        by_step.setdefault(m.recipe.values_only(), set()).add(m.digest)
    assert [len(digests) for digests in by_step.values()] == [1] * 7
    heading, *rows = page_of(stepped)["steps-1"].rows
    grades = {row[0]: dict(zip(heading[1:], (cell[2:] for cell in row[1:]), strict=True)) for row in rows}
    assert all(cell.startswith("accurate") for cell in grades["host.spatial (channels-last)"].values())
    assert grades["host.persistent (channels-last)"]["as trained"].startswith("accurate")
    assert grades["host.persistent (channels-last)"]["|mean|/std 2,048"] == "degraded 2.2% on 1 of 1 layer"
    assert set(grades["host.persistent (contiguous)"].values()) == {"not run"}


def test_a_path_on_the_host_gets_no_steps_and_a_resumed_run_no_second_ones():
    builder = building([path_of(two_pass), path_of(bnaudit.kernel(two_pass, device="cpu:0", name="away"))])
    builder.measure_steps()
    builder.measure_steps()
    assert [m.path for m in builder.run.measurements] == ["kernel.away"] * 7 * 2


def test_a_step_that_met_a_full_card_runs_again_alone():
    full = [True] * 3

    @bnaudit.kernel(device="cpu:0")
    def crowded(*arguments):
        if full and full.pop():
            raise torch.OutOfMemoryError
        return two_pass(*arguments)

    builder = building([path_of(crowded)], slots=2)
    builder.measure_steps()
    assert not full
    assert [m.message == DEVICE_FULL for m in builder.run.measurements] == [False] * 7 * 2


def test_lost_updates_of_strided_running_statistics_are_a_root_cause_apart():
    @bnaudit.kernel(device="cpu:0")
    def as_torch_calls_cudnn(x, mean, var, *arguments):
        return two_pass(x, *(t if t is None else t.contiguous() for t in (mean, var)), *arguments)

    plan = replace(SMALL, workloads=(), ranges=("typical",))
    builder = building([path_of(as_torch_calls_cudnn)], plan)
    builder.measure_grid([point for point in grid(plan) if point.recipes[0].elements < 1000])
    builder.diagnose()
    (root,) = builder.run.root_causes
    assert (root.cause, root.stage) == ("stride_handling", "running_update")
    assert root.title == "It never writes back running statistics that are not contiguous"
    assert "running_mean and running_var" in root.tested_workaround.words
