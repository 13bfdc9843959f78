"""Each path against its real library, on inputs where any loss would be the adapter's."""

from dataclasses import asdict

import numpy as np
import pytest
from paths.frameworks.cases import measured, ratios, recipe_for
from paths.frameworks.direct import DIRECT, direct_path
from support.records import replace

from bnaudit.cases.case import INPUTS
from bnaudit.executor.measuring import measure_case
from bnaudit.floats.arrays import decode
from bnaudit.inputs.expansion import expand_values
from bnaudit.paths import resolve

pytestmark = pytest.mark.frameworks

PATHS = [resolve(name) for name in DIRECT if name != "torch.compile.cpu"]
TRAINING = [path for path in PATHS if path.name != "onnxruntime.after_conv"]
KINDS = [("fp32", "fp32"), ("fp64", "cast"), *((d, p) for d in ("fp16", "bf16") for p in ("fp32", "cast"))]
TARGETS = [
    pytest.param(path, dtype, params, id=f"{path.name}-{dtype}-{params}")
    for path in PATHS
    for dtype, params in KINDS
    if dtype in path.dtypes
]


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@each(PATHS)
def test_it_is_available_and_records_its_versions(path):
    info = path.info()
    assert not info.unavailable
    assert path.name.split(".")[0] in info.libraries
    assert all(version[0].isdigit() for version in info.libraries.values())


@pytest.mark.parametrize(("path", "dtype", "params"), TARGETS)
def test_every_dtype_gives_what_a_direct_call_gives(path, dtype, params):
    ours, theirs = measure_case(recipe_for(path, dtype, params), [path, direct_path(path.name)])
    assert ratios(ours).keys() == ratios(theirs).keys()
    assert not ours.fault
    for name, error in ours.outputs.items():
        assert not error.fault
        assert error.exceeds() == theirs.outputs[name].exceeds()
        assert error.size_ulps < 32  # whatever the library loses, this input is far too mild for more


@each(PATHS)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"training": False},
        {"weights": "absent", "shape": (2, 3, 2, 4, 5)},
        {"running": "absent", "training": True, "shape": (3, 3, 3)},
        {"weights": "absent", "running": "absent", "training": True, "shape": (7, 3)},
        {"momentum": 1.0, "shape": (2, 1, 1, 3)},
    ],
    ids=str,
)
def test_ordinary_fp32_is_sound_in_every_output(path, changes):
    measurement = measured(path, **changes)
    recipe = measurement.recipe
    if path not in TRAINING and recipe.training:
        assert measurement.verdict == "unsupported"
        return
    owed = {"y"} | (
        {"running_mean", "running_var"} if recipe.training and recipe.running != "absent" else set()
    )
    if path.backward:
        owed |= {"dx"} if recipe.weights == "absent" else {"dx", "dweight", "dbias"}
    assert ratios(measurement).keys() == owed
    assert (measurement.verdict, measurement.repeatable) == ("sound", True), ratios(measurement)


@each(TRAINING)
def test_fp64_is_sound_only_under_the_declared_conventions(path):
    assert measured(path, "fp64", "cast").verdict == "sound"
    for name in ("biased_running_var", "fp32_scalars"):
        other = replace(path.conventions, **{name: not asdict(path.conventions)[name]})
        assert measured(replace(path, conventions=other), "fp64", "cast").exceeds(), name


@pytest.mark.parametrize(("path", "dtype", "params"), TARGETS)
def test_the_script_gives_the_paths_own_bits(path, dtype, params):
    recipe = recipe_for(path, dtype, params, **{} if params == "fp32" else {"weights": "absent"})
    case, namespace = expand_values(recipe), {}
    given = dict.fromkeys(name for name in INPUTS if name != "dsum") | {
        name: decode(t) for name, t in case.tensors().items()
    }
    before = {name: t.copy() for name, t in given.items() if t is not None}
    exec(path.script, namespace)
    dtypes = recipe.format.long_name, recipe.parameter_format.long_name
    scripted = namespace["run"](*given.values(), case.training, case.momentum, case.eps, *dtypes)
    own = path.run(case).arrays
    assert scripted.keys() == own.keys()
    for name, array in own.items():
        np.testing.assert_array_equal(np.asarray(scripted[name], np.float64), decode(array), name)
    for name, tensor in before.items():  # the script computes its reference from these
        np.testing.assert_array_equal(given[name], tensor, name)


@each(PATHS)
def test_a_thread_count_is_either_obeyed_or_disowned(path):
    assert not measured(path).notes
    notes = measured(path, threads=2).notes
    if path.name.startswith(("flax", "keras")):
        assert notes == ("ran on 1 thread(s), not 2: this library fixes the count when it starts",)
    else:
        assert not notes


@each(PATHS)
def test_no_library_leaves_the_process_flushing_subnormals(path):
    path.run(expand_values(recipe_for(path)))
    assert np.float32(1e-40) * np.float32(0.5) != 0


def test_onnxruntime_names_the_graph_that_ran():
    assert (
        measured(resolve("onnxruntime.unoptimized")).implementation == "ONNX Runtime CPU: BatchNormalization"
    )
    folded = measured(resolve("onnxruntime.after_conv")).implementation
    assert "Conv" in folded
    assert "BatchNormalization" not in folded


def test_a_write_to_an_input_inside_paddle_would_be_seen(monkeypatch):
    path = resolve("paddle.nchw")
    assert not measured(path).fault
    import paddle

    real = paddle.nn.functional.batch_norm

    def scribbling(x, *arguments, **options):
        x.detach().scale_(2.0)
        return real(x, *arguments, **options)

    monkeypatch.setattr(paddle.nn.functional, "batch_norm", scribbling)
    assert measured(path).fault == "changed_input"


def test_paddles_bits_do_not_depend_on_where_numpy_put_x():
    path = resolve("paddle.nchw")
    case, results = expand_values(recipe_for(path)), set()
    memory = np.empty(case.x.size + 16, np.float32)
    for start in range(16):
        x = memory[start : start + case.x.size].reshape(case.x.shape)
        x[...] = case.x
        results.add(path.run(replace(case, x=x)).arrays["y"].tobytes())
    assert len(results) == 1
