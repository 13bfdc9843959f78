import gzip
import json
import shutil
from pathlib import Path

import pytest

import bnaudit
from bnaudit import store
from bnaudit.cases.recipe import Recipe
from bnaudit.engine.request import cases_digest, points_of
from bnaudit.inputs import expand
from bnaudit.inputs.expansion import digest

SAMPLE = Path(__file__).parent / "run_v1"  # as bnaudit 0.1 wrote it; never made again
SAMPLES = [pytest.param(folder, id=folder.name) for folder in sorted(SAMPLE.parent.glob("run_v*"))]


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "run"))


def assert_holds(now, stored):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(now[key], value)
    elif isinstance(stored, list):
        for item, value in zip(now, stored, strict=True):
            assert_holds(item, value)
    else:
        assert now == stored


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_released_run_opens_whole(tmp_path, sample):
    store.write_run(tmp_path, store.read_run(sample))
    header = json.loads((sample / store.HEADER).read_text())
    assert header["findings"]
    del header["written_by"], header["version"], header["measure_version"]
    assert_holds(json.loads((tmp_path / store.HEADER).read_text()), header)
    now = gzip.decompress((tmp_path / "measurements.jsonl.gz").read_bytes()).splitlines()
    stored = (sample / store.MEASUREMENTS).read_text().splitlines()
    assert_holds([*map(json.loads, now)], [*map(json.loads, stored)])


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_released_run_still_gives_its_inputs(sample):
    assert all(digest(expand(m.recipe)) == m.digest for m in bnaudit.load(sample).measurements)


def test_a_released_run_that_took_its_cases_from_another_can_be_resumed():
    run = store.read_run(SAMPLE)
    assert cases_digest(points_of(run, run.plan)) == "2e2a2004d3cffa24"


def test_a_whole_number_may_be_written_as_a_float():
    assert Recipe.from_json({"shape": [2, 2], "offset": 1e3, "eps": 1.0}) == Recipe(
        shape=(2, 2), offset=1000, eps=1.0
    )


def test_line_endings_and_a_bom_do_not_matter(copy):
    for file in (copy / store.HEADER, copy / store.MEASUREMENTS):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert store.read_run(copy / store.HEADER) == store.read_run(SAMPLE)


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        (store.HEADER, lambda text: text[:200], "damaged"),
        (store.HEADER, lambda text: "[]", "not a bnaudit run"),
        (store.HEADER, lambda text: text.replace('"version": 1', '"version": 99'), "newer bnaudit"),
        (store.HEADER, lambda text: text.replace('"plan"', '"nalp"'), "missing required field `plan`"),
        (store.MEASUREMENTS, lambda text: text[:-50], "damaged at line"),
        (store.MEASUREMENTS, lambda text: text.partition("\n")[2], "should have"),
        (store.MEASUREMENTS, lambda text: text.replace('"sound"', '"fine"', 1), "line 1"),
    ],
)
def test_damage_is_named(copy, name, spoil, words):
    (copy / name).write_text(spoil((copy / name).read_text()))
    with pytest.raises(ValueError, match=words):
        bnaudit.load(copy)


def test_a_released_run_is_not_sound_if_it_failed_while_timed(copy):
    header = json.loads((copy / store.HEADER).read_text())
    first = json.loads((copy / store.MEASUREMENTS).read_text().partition("\n")[0])
    declined = {**first, "verdict": "unsupported", "outputs": {}, "stage": "grid"}
    lines = [declined, {**declined, "verdict": "crashed", "stage": "timing"}]
    (copy / store.MEASUREMENTS).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    (copy / store.HEADER).write_text(json.dumps(header | {"measurements": 2}))
    assert "crashed" in {result.verdict for result in bnaudit.load(copy).results}
