"""A kernel that is not declared as it is written gets the fix, and no grid."""

import pytest
import torch
import torch.nn.functional as F
from support import as_written
from support.as_written import exact, nchw_numpy, nhwc_numpy
from torch import nn

import bnaudit

SMALL = {"dtype": "fp32", "preset": "quick", "shape": (3, 4, 5, 7)}


def in_atens_order(x, weight, bias, running_mean, running_var, training, momentum, eps):
    return exact(x, running_mean, running_var, weight, bias, training, momentum, eps)


def training_only(x, gamma, beta, eps=1e-5):
    return F.batch_norm(x, None, None, gamma, beta, True, 0.1, eps)


def nhwc(x, running_mean, running_var, weight, bias, training, momentum, eps):
    return exact(x.movedim(-1, 1), running_mean, running_var, weight, bias, training, momentum, eps).movedim(
        1, -1
    )


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *arguments):
        return exact(*arguments)


class NeedsGroups(nn.BatchNorm2d):
    def __init__(self, channels, groups):
        super().__init__(channels)


class ByKeyword(nn.BatchNorm2d):
    def __init__(self, *, width):
        super().__init__(width)


MISMATCHES = {
    'kernel(arrays="numpy"); declare that, with backward=': nchw_numpy,
    'kernel(arrays="numpy", channel_axis=-1)': nhwc_numpy,
    "kernel(channel_axis=-1)": nhwc,
    "kernel(fused_add_relu=True)": lambda *arguments, z: torch.relu(exact(*arguments) + z),
    "takes no keyword z": bnaudit.kernel(exact, fused_add_relu=True),
    "forward_only=True": lambda *arguments: exact(*arguments).detach(),
    "if it has a separate one, with backward=": NoBackward.apply,
    "give NoBackward.apply": NoBackward,
    "give the class": nn.BatchNorm2d(4),
    "functools.partial": NeedsGroups,
    "exactly one running_mean and running_var": nn.PReLU,
    'declare @bnaudit.kernel(op="rms_norm")': lambda x, normalized_shape, weight, eps: x,
    "returned a tuple of 2": lambda *arguments: (exact(*arguments), None),
    "returned NoneType": lambda *arguments: None,
    "in_atens_order(x=x, weight=weight, bias=bias, running_mean=running_mean": in_atens_order,
    "beta=bias, eps=eps)`, and declare @bnaudit.kernel(track_running_stats=False)": training_only,
    "the class that it becomes": nn.LazyBatchNorm2d,
    "is the keyword width": ByKeyword,
    "TorchScript": lambda width: torch.jit.script(nn.BatchNorm2d(width)),
    "kernel(saves_variance=True), or call it save_invstd": bnaudit.kernel(exact, backward=lambda dy, var: dy),
    "must return (dx, dweight, dbias)": bnaudit.kernel(exact, backward=lambda dy: dy),
    "its backward function takes (ctx, dy)": bnaudit.kernel(exact, backward=lambda ctx, dy: dy),
}


@pytest.mark.filterwarnings("ignore:.*should not be instantiated", "ignore:.*jit.script")
@pytest.mark.parametrize("fix", MISMATCHES)
def test_a_mismatch_is_told_its_fix_and_gets_no_grid(fix):
    run = bnaudit.sweep(MISMATCHES[fix], **SMALL)
    (root,) = run.root_causes
    assert fix.lower() in root.remedy.lower()
    assert 1 <= len(run.measurements) <= 2
    assert run.results[0].verdict == "crashed"
    assert [workload.grade for workload in run.workloads] == ["not_run"] * len(run.workloads)


@pytest.mark.usefixtures("in_this_process")
def test_the_command_leads_with_the_fix_and_keeps_its_exit_statuses(bnaudit_command):
    sweep = (
        "sweep",
        "--kernel",
        f"{as_written.__file__}:nchw_numpy",
        "--dtype",
        "fp32",
        "--jobs",
        1,
        "--out",
        "run",
    )
    done = bnaudit_command(*sweep, "--preset", "quick")
    assert done.status == 3 and done.out.startswith("INCONCLUSIVE") and 'arrays="numpy"' in done.out
    done = bnaudit_command(*sweep, "--resume", "--strict", "--json")
    assert (done.status, done.json["results"][0]["verdict"]) == (1, "crashed")
    assert 'arrays="numpy"' in done.err and 'arrays="numpy"' in done.json["findings"][0]["remedy"]


def test_assert_accurate_and_the_gate_give_the_fix(project):
    with pytest.raises(AssertionError, match=r'(?s)^INCONCLUSIVE.*Fix .*arrays="numpy"'):
        bnaudit.assert_accurate(nchw_numpy, "fp32", shape=(3, 4, 5, 7))
    call = "bn_audit(nchw_numpy, 'fp32', shape=(3, 4, 5, 7))"
    project.pytester.makepyfile(f"from support.as_written import nchw_numpy\ndef test_bn(bn_audit): {call}")
    result = project.pytester.runpytest("-p", "bnaudit.pytest_plugin", "--bnaudit-update")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(['*arrays="numpy"*no baseline was written*'])


def test_a_module_that_takes_its_channels_last_is_told_so():
    class Last(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x) if x.ndim == 2 else super().forward(x.flatten(0, -2)).view(x.shape)

    with pytest.raises(AssertionError, match=r"declines rank 4, and takes it with .*channel_axis=-1"):
        bnaudit.assert_accurate(Last, "fp32", range="narrow")


def test_no_other_declaration_is_tried_that_could_take_a_kernel_out_of_bounds():
    def wrong(x, running_mean, *others):
        widths.add((x.shape[1], len(running_mean)))
        return x + 1

    widths = set()
    with pytest.raises(AssertionError, match="cases failed"):
        bnaudit.assert_accurate(bnaudit.kernel(wrong, requires="running_statistics"), **SMALL)
    assert all(channels == length for channels, length in widths)


def test_any_other_crash_still_gets_the_grid():
    def broken(*arguments):
        raise RuntimeError("a bug")

    run = bnaudit.sweep(broken, **SMALL, workload="none")
    assert len(run.measurements) > 20 and run.results[0].verdict == "crashed"


def biased(x, running_mean, running_var, weight, bias, training, momentum, eps):
    if training and running_var is not None:
        var, mean = torch.var_mean(x.detach().double(), (0, 2, 3), correction=0)
        running_mean.copy_(running_mean.double().lerp(mean, momentum))
        running_var.copy_(running_var.double().lerp(var, momentum))
        running_mean = running_var = None
    return exact(x, running_mean, running_var, weight, bias, training, momentum, eps)


def with_variance(x, *others):
    var, mean = torch.var_mean(x.detach().double(), (0, 2, 3), correction=0)
    return exact(x, *others), mean.float(), var.float()


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (biased, {"biased_running_var": True}),
        (lambda *a: exact(*a[:6], 1 - a[6], a[7]), {"momentum": "old"}),
        (lambda *a: biased(*a[:6], 1 - a[6], a[7]), {"momentum": "old", "biased_running_var": True}),
        (with_variance, {"saves_variance": True}),
    ],
)
def test_a_convention_under_which_the_failure_vanishes_is_named(kernel, options):
    spelled = ", ".join(f"{name}={value!r}" for name, value in options.items()).replace("'", '"')
    with pytest.raises(AssertionError, match=rf"add @bnaudit.kernel\({spelled}\); then every case passes"):
        bnaudit.assert_accurate(kernel, **SMALL)
    bnaudit.assert_accurate(bnaudit.kernel(kernel, **options), **SMALL)


def test_a_fault_that_is_no_convention_gets_no_declaration():
    with pytest.raises(AssertionError) as failure:
        bnaudit.assert_accurate(lambda *a: exact(*a[:6], a[6] / 2, a[7]), **SMALL)
    assert "bnaudit.kernel" not in str(failure.value)


@pytest.mark.filterwarnings("ignore:.*passes on")
def test_the_limits_that_would_rule_out_every_crash_are_named():
    def narrow(x, running_mean, running_var, weight, bias, training, *others):
        assert training and x.ndim == 4
        return exact(x, running_mean, running_var, weight, bias, training, *others)

    cases = SMALL | {"shape": [(3, 4, 5, 7), (2, 3, 4, 5), (105, 4)]}
    with pytest.raises(AssertionError, match=r'declare @bnaudit.kernel\(ranks=4, modes="train"\)'):
        bnaudit.assert_accurate(narrow, **cases)


def test_a_kernel_with_no_running_statistics_is_told_so_and_passes_once_declared():
    def stateless(x, running_mean, running_var, *others):
        return exact(x, None, None, *others)

    run = bnaudit.sweep(bnaudit.kernel(stateless, modes="train"), **SMALL, workload="none")
    assert [root.title for root in run.root_causes] == ["It does not update the running statistics"]
    assert "track_running_stats=False" in run.root_causes[0].remedy
    with pytest.warns(UserWarning, match="not tested: running statistics"):
        bnaudit.assert_accurate(bnaudit.kernel(stateless, track_running_stats=False), **SMALL)


@pytest.mark.parametrize("constant", [{6: 0.1}, {7: 1e-5}])
def test_a_constant_momentum_or_eps_fails_on_a_named_shape(constant):
    with pytest.raises(AssertionError, match="cases failed"):
        bnaudit.assert_accurate(lambda *a: exact(*(constant.get(i, v) for i, v in enumerate(a))), **SMALL)


def test_an_undeclared_refusal_of_rank_4_is_a_gap():
    def kernel(x, *others):
        if x.ndim == 4:
            raise NotImplementedError("no images")
        return exact(x, *others)

    with pytest.raises(AssertionError, match=r"every case is required.*no images"):
        bnaudit.assert_accurate(kernel, "fp32", range="narrow", require_all=True)
