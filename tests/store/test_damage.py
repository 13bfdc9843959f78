"""However a stored file is spoiled, the answer is bad input with a place, or a result. It is never a bug."""

import copy
import json
import shutil
from pathlib import Path

import pytest

from bnaudit import store
from bnaudit.cases.recipe import RANGES
from bnaudit.conclusion.summary import summary_of
from bnaudit.dumps.exporting import read_manifest
from bnaudit.errors import InputError
from bnaudit.gate.baseline.file import read_baseline
from bnaudit.gate.compare.runs import compare_runs
from bnaudit.results.regression import Rule

TESTS = Path(__file__).parents[1]
RUN = TESTS / "store" / "run_v1"
ODD_VALUES = (None, "12", -1, 0.5, True, [], [1], {}, {"a": 1}, float("nan"), float("inf"))


def places(value, above=()):
    """Every field, and the first item of every list."""
    yield above
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 1)):
            yield from places(value[key], (*above, key))


def spoiled(stored):
    for place in list(places(stored))[1:]:
        for odd in ODD_VALUES:
            changed = parent = copy.deepcopy(stored)
            for key in place[:-1]:
                parent = parent[key]
            parent[place[-1]] = odd
            yield changed


def refusals(variants, file, use):
    count = 0
    for text in variants:
        file.write_text(text)
        try:
            use()
        except InputError as error:
            assert str(file.parent) in str(error) and "\n" not in str(error)
            count += 1
    return count


@pytest.fixture
def small_run(tmp_path):
    """The sample with one measurement, one finding and one set of limits."""
    header = json.loads((RUN / store.HEADER).read_text())
    header |= {"measurements": 1, "findings": header["findings"][:1], "limits": header["limits"][:1]}
    for key in ("worst", "smallest"):
        outputs = header["findings"][0][key]["outputs"]
        header["findings"][0][key]["outputs"] = {"y": outputs["y"]}
    (tmp_path / store.HEADER).write_text(json.dumps(header))
    (tmp_path / store.MEASUREMENTS).write_text((RUN / store.MEASUREMENTS).read_text().splitlines()[0])
    return tmp_path


@pytest.mark.parametrize("name", [store.HEADER, store.MEASUREMENTS])
def test_any_field_of_a_run(small_run, name):
    whole = store.read_run(small_run)

    def use():
        run = store.read_run(small_run)
        json.dumps(summary_of(run), allow_nan=False)
        compare_runs(whole, run, Rule(), RANGES)

    file = small_run / name
    assert refusals(map(json.dumps, spoiled(json.loads(file.read_text()))), file, use) > 500


@pytest.mark.parametrize(
    ("sample", "name", "read"),
    [
        ("gate/baseline_v1.json", "b.json", lambda folder: read_baseline(folder / "b.json", str(folder))),
        ("dumps/export_v1.json", "export.json", read_manifest),
    ],
)
def test_any_field_of_a_baseline_or_an_export(tmp_path, sample, name, read):
    stored = json.loads((TESTS / sample).read_text())
    stored["cases"] = stored["cases"][:1]
    assert refusals(map(json.dumps, spoiled(stored)), tmp_path / name, lambda: read(tmp_path)) > 150


@pytest.mark.parametrize("command", ["report", "compare"])
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"verdict":"sound","ratio":', '"verdict":"sound","ratio":"12","max_ulp":', ".ratio`"),
        ('"verdict":"sound","ratio":', '"verdict":"sound","ratio":null,"max_ulp":', "got `null`"),
        ('"recipe":{', '"recipe":{"axis":3,', "unknown field `axis`"),
    ],
)
def test_a_wrong_type_is_exit_2_with_its_place_and_a_fix(bnaudit_command, command, old, new, words):
    file = Path(shutil.copytree(RUN, "run"), store.MEASUREMENTS)
    file.write_text(file.read_text().replace(old, new, 1))
    done = bnaudit_command(command, *(["run", "run"] if command == "compare" else ["run"]))
    assert done.status == 2 and len(done.err.splitlines()) == 1
    assert all(part in done.err for part in ("measurements.jsonl is damaged at line 1", words, "sweep again"))


def test_an_undecodable_file_name_in_a_message_survives(small_run):
    file = small_run / store.MEASUREMENTS
    file.write_text(json.dumps(json.loads(file.read_text()) | {"message": "no /tmp/\udcff"}))
    assert store.read_run(small_run).measurements[0].message == "no /tmp/\udcff"
