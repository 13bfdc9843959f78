from itertools import pairwise

import pytest
from report.made_up import crashed, error, measured
from support.records import replace

from bnaudit.model.records import KernelError
from bnaudit.report.cells import Cell
from bnaudit.results import Tally
from bnaudit.results.severity import is_visible, too_small_to_see

NAN = error(0.0, verdict="wrong", fault="non_finite", non_finite=8, got=None)
BEST_TO_WORST = [
    measured(y=2.0),
    measured(y=40.0),
    measured(y=1e9),
    measured(y=error(50.0, verdict="wrong")),
    measured(y=error(1e12, verdict="wrong")),
    measured(y=NAN),
    crashed(),
]


@pytest.mark.parametrize(
    "key",
    [
        lambda m: m.severity_in(),
        lambda m: Cell.over([m]).sort_key,
        lambda m: KernelError("", "", "", m.verdict, m.ratio, non_finite=NAN in m.outputs.values()).harm,
    ],
    ids=["measurement", "table cell", "a model's kernel"],
)
def test_every_ranking_agrees(key):
    assert all(key(better) < key(worse) for better, worse in pairwise(BEST_TO_WORST))


@pytest.mark.parametrize("count", range(1, len(BEST_TO_WORST) + 1))
def test_a_tally_names_the_worst_case(count):
    cases = BEST_TO_WORST[:count]
    assert Tally.of(cases).worst is Tally.of(cases[::-1]).worst is cases[-1]


def test_only_chosen_outputs_count_but_a_fault_of_the_call_is_in_all():
    m = measured(y=1.0, dx=NAN)
    assert (m.worst_output, m.severity_in(["y"]).verdict) == ("dx", "sound")
    assert m.severity_in(["dbias"]).verdict == "unsupported"
    assert replace(m, verdict="wrong", fault="changed_input").severity_in(["y"]).fault


@pytest.mark.parametrize(
    ("verdict", "ulps", "visible", "faint"),
    [
        ("sound", 9, False, False),
        ("lossy", 0.99, False, True),
        ("lossy", 1, True, False),
        ("wrong", 0, True, False),
    ],
)
def test_what_can_be_seen(verdict, ulps, visible, faint):
    assert (is_visible(verdict, ulps), too_small_to_see(verdict, ulps)) == (visible, faint)


def test_the_reason_for_a_death_is_not_what_the_kernel_printed():
    died = replace(crashed(message="warming up\nIt was killed"), fatal=True)
    assert (died.reason, replace(died, fatal=False).reason) == ("It was killed", "warming up")
