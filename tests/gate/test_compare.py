"""`bnaudit compare`, on real runs."""

import json

import pytest
from markdown_it import MarkdownIt
from support.records import replace

import bnaudit
from bnaudit import cli, store
from bnaudit.selftest.catalogue import SOUND

SMALL = {"dtype": "fp32", "shape": (3, 4, 5, 7), "layout": "contiguous,channels_last"}


def sweep(folder, share=0.0, name="mine", when=lambda x: True, declared=None, **options):
    def kernel(x, *rest):
        return SOUND["two_pass"](x, *rest) * (1 + share * when(x))

    # The grid is all that these tests need.
    with pytest.MonkeyPatch.context() as patch:
        for stage in ("begin_diagnosis", "diagnose", "measure_workloads", "spot_check"):
            patch.setattr(f"bnaudit.engine.stages.RunBuilder.{stage}", lambda *_, **__: None)
        patch.setattr("bnaudit.api.write_report", lambda *_: None)
        bnaudit.sweep(bnaudit.kernel(kernel, name=name, **declared or {}), out=folder, **options or SMALL)
    return folder


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("runs") / "old")


@pytest.fixture(scope="module")
def lossy(old):
    return sweep(old.with_name("lossy"), 1e-3, like=old)


@pytest.fixture
def compare(capsys):
    def run(*arguments, status):
        capsys.readouterr()
        actual = cli.run(["compare", *map(str, arguments)])
        printed = capsys.readouterr()
        assert actual == status, printed
        return printed.out + printed.err

    return run


def altered(run, folder, measurement=lambda m: m, **changes):
    data = store.read_run(run)
    measurements = tuple(filter(None, map(measurement, data.measurements)))
    store.write_run(folder, replace(data, measurements=measurements, **changes))
    return folder


def test_worse_fails_and_better_passes(old, lossy, compare):
    assert "Passed." in compare(old, old, status=0)
    text = compare(old, lossy, status=1)
    assert "worse: fp32" in text and "y: accurate (ratio 1) -> off by 1.0e-3" in text and "Failed." in text
    assert "better: " in compare(lossy, old, status=0)
    compare(old, lossy, "--noise", "1e6", status=0)
    compare(old, lossy, "--output", "running_mean", status=0)


def test_json_counts_every_case(old, lossy, compare):
    summary = json.loads(compare(old, lossy, "--json", status=1))
    (result,) = summary["results"]
    counted = [m for m in store.read_run(old).measurements if m.recipe.range != "extreme"]
    assert (summary["passed"], result["status"], result["compared"]) == (False, "worse", len(counted))
    assert result["worse"] == len({json.dumps(change["recipe"]) for change in result["changes"]}) > 10


def test_the_extreme_range_counts_only_when_named(tmp_path, compare):
    old = sweep(tmp_path / "old", **SMALL, range="typical,extreme")

    def spoil(m):
        return replace(m, verdict="crashed", outputs={}) if m.recipe.range == "extreme" else m

    new = altered(old, tmp_path / "new", spoil)
    assert "worse in other ranges" in compare(old, new, status=0)
    compare(old, new, "--range", "extreme", status=1)


def test_a_renamed_kernel_is_paired_with_the_one_it_replaced(old, tmp_path, compare):
    new = sweep(tmp_path / "new", 1e-3, name="faster", like=old)
    assert "kernel.mine was replaced by kernel.faster" in compare(old, new, status=1)


def test_a_layout_that_is_no_longer_declared_is_worse(old, tmp_path, compare):
    new = sweep(tmp_path / "new", declared={"layouts": "contiguous"}, like=old)
    assert "declined (it does not take channels_last tensors)" in compare(old, new, status=1)


def test_what_the_new_run_left_out_fails_only_if_required(old, tmp_path, compare):
    new = sweep(tmp_path / "new", like=old, layout="contiguous")
    assert "the new run's options left out" in compare(old, new, status=0)
    compare(old, new, "--require", status=1)


def test_an_unavailable_path_is_never_a_pass_by_itself(old, tmp_path, compare):
    new = sweep(tmp_path / "new", declared={"device": "cuda:99"}, like=old)
    assert "unavailable in the new run" in compare(old, new, status=3)


@pytest.mark.parametrize("options", [{"seed": 1}, {"threads": 2}])
def test_other_inputs_or_threads_compare_nothing(old, tmp_path, compare, options):
    text = compare(old, sweep(tmp_path / "new", **SMALL, **options), status=3)
    assert "not comparable" in text and "--like" in text and "Passed" not in text


def test_a_grid_case_that_differs_or_is_missing_fails(old, tmp_path, compare):
    first = store.read_run(old).measurements[0]
    differs = altered(old, tmp_path / "a", lambda m: replace(m, digest="0") if m == first else m)
    assert "the inputs differ" in compare(old, differs, status=1)
    missing = altered(old, tmp_path / "b", lambda m: None if m == first else m)
    assert "not in the new run" in compare(old, missing, status=1)


def test_the_searchs_cases_count_where_both_runs_have_them(old, lossy, tmp_path, compare):
    def as_found(m):
        return replace(m, stage="search") if m.recipe.layout == "channels_last" else m

    searched = altered(old, tmp_path / "a", as_found)
    without = altered(old, tmp_path / "b", lambda m: m if as_found(m) is m else None)
    assert "outside the old run's grid had no partner" in compare(searched, without, status=0)
    replayed = sweep(tmp_path / "c", 1e-3, when=lambda x: not x.is_contiguous(), like=searched)
    compare(searched, replayed, status=1)


@pytest.mark.parametrize("side", [0, 1])
def test_a_partial_run_never_passes(old, tmp_path, compare, side):
    shard = altered(old, tmp_path / "shard", shard=(1, 2))
    assert "one shard" in compare(*[(shard, old), (old, shard)][side], status=1)
    header = shard / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"shard": None, "complete": False}))
    assert "incomplete" in compare(*[(shard, old), (old, shard)][side], status=1)


def test_users_text_stays_text_in_every_format(old, tmp_path, compare):
    name = "a|b*c*<img src=x>[red]`d`[e](f)_g_"
    new = sweep(tmp_path / "new", 1e-3, name=name, like=old)
    assert name in compare(old, new, "--html", tmp_path / "c.html", "--markdown", tmp_path / "c.md", status=1)
    assert "<img src=x>" not in (tmp_path / "c.html").read_text()
    markdown = (tmp_path / "c.md").read_text()
    assert compare(old, new, "--markdown", "-", status=1).strip() == markdown.strip()
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert f"<td>kernel.{name.replace('<', '&lt;').replace('>', '&gt;')} fp32</td>\n<td>worse</td>" in page


@pytest.mark.parametrize("option", ["--html", "--markdown"])
def test_only_its_own_files_are_replaced(old, tmp_path, compare, option):
    file = tmp_path / "notes"
    file.write_text("mine")
    assert "--overwrite" in compare(old, old, option, file, status=2)
    assert file.read_text() == "mine"
    compare(old, old, option, file, "--overwrite", status=0)
    compare(old, old, option, file, status=0)


def test_bad_input_gets_one_line(old, tmp_path, compare):
    for arguments in ([tmp_path / "gone"], [old, "--factor", "0"], [old, "--json", "--markdown", "-"]):
        assert compare(old, *arguments, status=2).count("\n") == 1


def test_what_is_named_must_be_compared(tmp_path, compare):
    run = sweep(tmp_path / "run", declared={"forward_only": True}, **SMALL, range="typical")
    assert "not tested: gradients" in compare(run, run, status=0)
    assert "the output dx was named but not measured" in compare(run, run, "--output", "y,dx", status=1)
    assert "the range wide was named" in compare(run, run, "--range", "typical,wide", status=1)


def test_a_new_kernel_that_is_wrong_does_not_go_unsaid(old, tmp_path, compare, monkeypatch):
    for stage in ("begin_diagnosis", "diagnose"):
        monkeypatch.setattr(f"bnaudit.engine.stages.RunBuilder.{stage}", lambda _: None)
    kernels = [bnaudit.kernel(lambda *a: SOUND["two_pass"](*a), name="mine")]
    kernels += [bnaudit.kernel(lambda *a: 2 * SOUND["two_pass"](*a), name=name) for name in "ab"]
    bnaudit.sweep(kernels, like=old, out=tmp_path / "new")
    assert "New and inaccurate: kernel.a fp32 and kernel.b fp32." in compare(old, tmp_path / "new", status=0)
    assert "it is wrong" in compare(old, tmp_path / "new", "--require", status=1)
