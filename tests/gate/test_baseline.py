import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from bnaudit.cases.recipe import ALL_STRIDES, CALL_AXES, COUNTED_RANGES, GRADIENTS, LAYOUTS, VALUES, WEIGHTS
from bnaudit.errors import InputError
from bnaudit.gate.baseline.cases import gate_cases
from bnaudit.gate.baseline.file import file_name, read_baseline, write_baseline
from bnaudit.gate.options import plan_for
from bnaudit.results import PathInfo
from bnaudit.results.case_errors import CaseErrors, CoarseError
from bnaudit.store.versioned import DamagedError

SAMPLE = Path(__file__).with_name("baseline_v1.json")


def read(tmp_path, content):
    (tmp_path / "b.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_baseline(tmp_path / "b.json", "b.json")


def test_every_kind_of_entry_survives_in_any_order(tmp_path):
    sample = read_baseline(SAMPLE, "sample")
    recipe = sample.entries[0].recipe
    odd = (
        CaseErrors(recipe.but(seed=1), "", "crashed"),
        CaseErrors(recipe.but(seed=2), "ab", "declined"),
        CaseErrors(
            recipe.but(seed=3), "cd", "measured", {"y": CoarseError(7, "non_finite", 3)}, "changed_input"
        ),
        CaseErrors(
            recipe.but(seed=4, momentum=0.0),
            "ef",
            "measured",
            {"y": CoarseError(1, "dtype"), "dx": CoarseError(1.5e30)},
        ),
    )
    entries = (*sample.entries, *odd)
    write_baseline(tmp_path / "a.json", replace(sample, entries=entries))
    write_baseline(tmp_path / "b.json", replace(sample, entries=entries[::-1]))
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    again = read_baseline(tmp_path / "a.json", "a")
    assert {e.recipe: e for e in again.entries} == {e.recipe: e for e in entries}
    assert (tmp_path / "a.json").read_text().count('\n{"case"') == len(entries)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "reformatted"],
)
def test_ordinary_variations_read_the_same(tmp_path, saved):
    assert read(tmp_path, saved(SAMPLE.read_text())) == read_baseline(SAMPLE, "sample")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            '"cases": [\n',
            '"cases": [\n<<<<<<< HEAD\n=======\n>>>>>>> theirs\n',
            "merge-conflict markers, from line 11",
        ),
        ("\n]\n}", "", "is damaged"),
        ('"y":1', '"y":NaN', "NaN is not a finite number"),
        ('"y":1', '"y":Infinity', "Infinity is not a finite number"),
        ('"y":1', '"why":1', r"cases\[0\].* unknown field `why`"),
        ('"y":1', '"y":"fine"', "unknown fault 'fine'"),
        ('"digest"', '"hash"', "unknown field `hash`"),
        ('"shape":[3,4,5,7]', '"shape":[3,4,50000,70000]', "shape cannot be"),
        (
            '"shape":[3,4,5,7]',
            '"shape":[3,4,5,7],"scale":"big"',
            r"in cases\[\d+\]: .* got `str` - at `\$.scale`",
        ),
        ('"version": 1', '"version": "one"', "version cannot be 'one'"),
    ],
)
def test_damage_is_named(tmp_path, old, new, cause):
    assert old in SAMPLE.read_text()
    with pytest.raises(DamagedError, match=cause):
        read(tmp_path, SAMPLE.read_text().replace(old, new, 1))


def test_a_case_that_a_merge_doubled_is_damage(tmp_path):
    lines = SAMPLE.read_text().splitlines()
    with pytest.raises(DamagedError, match="a case twice"):
        read(tmp_path, "\n".join([*lines[:11], *lines[10:]]))


@pytest.mark.parametrize("key", ["version", "expansion_version", "measure_version"])
def test_a_newer_file_is_not_mistaken_for_damage(tmp_path, key):
    with pytest.raises(InputError, match="newer bnaudit") as caught:
        read(tmp_path, SAMPLE.read_text().replace(f'"{key}": 1', f'"{key}": 99'))
    assert not isinstance(caught.value, DamagedError)


def test_file_names_are_safe_and_distinct():
    names = ["a/b", "a_b", "a:b", "A_b", "../a_b", "é", "è", "x" * 300, "x" * 301, ".a", "a", "\udcff"]
    made = [file_name(name) for name in names]
    assert len({name.lower() for name in made}) == len(names)
    assert all(n.isascii() and len(n) < 120 and "/" not in n and not n.startswith(".") for n in made)
    assert file_name("test_bn[fp16-a]") == "test_bn[fp16-a]"


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "fp64"])
def test_the_cases_are_few_and_reach_every_axis(dtype):
    cases = gate_cases(PathInfo("any"), plan_for(dtype=dtype))
    assert len(set(cases)) == len(cases) < 650
    assert {axis for r in cases for axis in r.call_axes} == set(CALL_AXES) - {"normalized_axes"}
    assert {axis for r in cases for axis, size in enumerate(r.shape) if size > 65535} == {0, 1, 2, 3, 4}
    assert {(len(r.shape), r.training) for r in cases if r.elements > 1 << 17} == set(
        product(range(2, 6), (True, False))
    )
    assert {r.layout for r in cases if r.n > 100_000} == set(LAYOUTS)
    assert {r.range for r in cases} == set(COUNTED_RANGES)
    assert {r.values for r in cases} == set(VALUES)
    assert {r.weights for r in cases} == set(WEIGHTS)
    assert {r.gradient for r in cases} == set(GRADIENTS)
    assert {r.strides.x for r in cases} == {r.strides.dy for r in cases} == set(ALL_STRIDES)
    assert {len(r.shape) for r in cases} == {2, 3, 4, 5}
    assert any(r.channels > 1024 for r in cases)


def test_a_path_with_one_layout_gets_all_the_values_in_it():
    cases = gate_cases(PathInfo("nhwc", layouts=("channels_last",)), plan_for(dtype="fp16"))
    assert {r.layout for r in cases} == {"channels_last"}
    assert {r.values for r in cases} == set(VALUES)


def test_each_of_the_users_shapes_is_tried_in_each_layout():
    shapes = [(8, 16, 6, 6), (8, 32, 6, 6), (8, 48, 6, 6)]
    cases = gate_cases(PathInfo("any"), plan_for(dtype="fp32", shape=shapes))
    assert {(r.shape, r.layout) for r in cases} == {(s, layout) for s in shapes for layout in LAYOUTS}
