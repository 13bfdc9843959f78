"""`bnaudit check FILE`, on files as people save them."""

import io
import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from dumps.calls import ALL_OUTPUTS, SHAPE, channels_last, command, each, numpy_call, only, torch_call
from numpy.lib import format as npy

import bnaudit
from bnaudit.dumps.judging import check_file
from bnaudit.dumps.settings import CallSettings
from bnaudit.errors import InputError

ROUNDS = 60


def as_npz(tensors, save=np.savez):
    save("call.npz", **tensors)
    return Path("call.npz")


def as_folder(tensors):
    Path("call").mkdir()
    for name, array in tensors.items():
        np.save(f"call/{name}.npy", array)
    return Path("call")


def as_pt(tensors):
    torch.save(
        {k: torch.from_numpy(t) if isinstance(t, np.ndarray) else t for k, t in tensors.items()}, "call.pt"
    )
    return Path("call.pt")


def as_safetensors(tensors):
    pytest.importorskip("safetensors.numpy").save_file(
        {name: np.asarray(array) for name, array in tensors.items()}, "call.safetensors"
    )
    return Path("call.safetensors")


def as_compressed(tensors):
    return as_npz(tensors, np.savez_compressed)


def as_zipped_folder(tensors):
    with zipfile.ZipFile("call.zip", "w") as archive:
        for file in as_folder(tensors).iterdir():
            archive.write(file)
            archive.writestr(f"__MACOSX/call/._{file.name}", b"\0\5\26\7")
    return Path("call.zip")


def as_misnamed(tensors):
    return as_npz(tensors).rename("my [b]call é.bin")


FILES = (as_npz, as_compressed, as_pt, as_safetensors)


def slightly_off():
    """A fault in every output, so that one read wrongly or left out would show."""
    tensors = numpy_call()
    for name in tensors.keys() - {"x", "dy", "weight", "bias", "running_mean", "running_var"}:
        tensors[name] *= np.float32(1.001)
    return tensors


def ratios(result):
    return {name: error["ratio"] for name, error in result["outputs"].items()}


@pytest.fixture(scope="module")
def expected():
    judgement = bnaudit.check(**slightly_off())
    assert [name for name, error in judgement.outputs.items() if error.exceeds()] == ALL_OUTPUTS
    return ratios(judgement.to_json())


@pytest.mark.parametrize("saved", [*FILES, as_folder, as_zipped_folder, as_misnamed])
def test_every_kind_of_file_gives_the_functions_result(saved, checked, expected):
    status, result = checked(saved(slightly_off()))
    assert (status, result["verdict"], ratios(result)) == (1, "lossy", expected)
    assert result["worst_ratio"] == max(expected.values())


@pytest.mark.parametrize("saved", [*FILES, as_folder])
def test_settings_come_from_the_file_unless_an_option_gives_them(saved, checked):
    settings = {"training": False, "eps": 1e-3}
    file = saved(numpy_call(**settings, fused=True) | settings | {"relu": 1})
    assert checked(file)[0] == 0
    assert [checked(file, *option)[0] for option in (["--eps", 1e-5], ["--training"], ["--no-relu"])] == [
        1,
        1,
        1,
    ]


def renamed(*names):
    ours = ("x", "y", "weight", "bias", "dy", "dx", "dweight", "dbias", "running_mean", "running_var")
    ours += ("new_running_mean", "new_running_var", "save_mean", "save_invstd")
    theirs = dict(zip(ours, " ".join(names).split(), strict=True))
    return lambda tensors: {theirs[name]: array for name, array in tensors.items()}


VARIATIONS = {
    "torch's names": renamed(
        "input output bn1.weight bn1.bias grad_output input.grad bn1.weight.grad bn1.bias.grad",
        "bn1.running_mean bn1.running_var running_mean_after running_var_after saved_mean invstd",
    ),
    "ONNX's names": renamed(
        "X Y scale B dY dX dScale dB input_mean input_var running_mean running_var saved_mean saved_inv_std"
    ),
    "Keras's names": renamed(
        "inputs outputs bn/gamma:0 bn/beta:0 d_outputs d_inputs dgamma dbeta",
        "bn/moving_mean:0 bn/moving_variance:0 new_moving_mean new_moving_variance batch_mean rstd",
    ),
    "oneDNN's names": renamed(
        "src dst scale shift diff_dst diff_src diff_scale diff_shift",
        "runningMean runningVariance newRunningMean newRunningVariance mean saveInvVariance",
    ),
    "capitals": lambda tensors: {name.upper(): array for name, array in tensors.items()},
    "broadcast parameters": lambda tensors: each(tensors, lambda v: v.reshape(1, -1, 1, 1), vectors=True),
    "parameters in a row": lambda tensors: each(tensors, lambda v: v[None], vectors=True),
    "float64 weights": lambda tensors: tensors | {"weight": tensors["weight"].astype(float)},
    "channels last": channels_last,
    "Fortran order": lambda tensors: each(tensors, np.asfortranarray),
    "big-endian": lambda tensors: {name: array.astype(">f4") for name, array in tensors.items()},
    "settings in arrays": lambda tensors: tensors | {"epsilon": np.float32([1e-5]), "is_training": "True"},
    "a tensor twice": lambda tensors: tensors | {"input": tensors["x"]},
    "extra keys": lambda tensors: tensors | {"note": "hi", "config": {"a": 1}, "loss": np.nan, "step": [3]},
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_ordinary_variations_give_the_same_result(variation, checked, expected):
    assert ratios(checked(as_npz(VARIATIONS[variation](slightly_off())))[1]) == pytest.approx(
        expected, rel=1e-3
    )


def test_a_nested_pt_with_a_state_dict(checked):
    module, x = torch.nn.BatchNorm2d(3).eval(), torch_call()["x"]
    torch.save(
        {"input": x, "output": module(x), "bn": module.state_dict(), "args": {"training": False}}, "a.pt"
    )
    status, result = checked("a.pt")
    assert (status, result["ignored"]) == (0, ["bn.num_batches_tracked"])
    assert result["call"]["keys"]["running_var"] == "bn.running_var"


def test_bfloat16_in_each_kind_of_file(checked, refusal):
    tensors = torch_call(dtype=torch.bfloat16, eps=1e-3)
    expected = ratios(bnaudit.check(**tensors, eps=1e-3).to_json())
    pytest.importorskip("safetensors.torch").save_file(
        tensors, "a.safetensors", metadata={"eps": "1e-3", "format": "pt"}
    )
    bits = as_npz(each(tensors, lambda t: t.view(torch.int16).numpy().view(np.uint16).astype(">u2")))
    assert "--dtype bf16" in refusal("check", bits)
    for arguments in (
        ["a.safetensors"],
        [as_pt(tensors), "--eps", 1e-3],
        [bits, "--dtype", "bf16", "--eps", 1e-3],
    ):
        status, result = checked(*arguments)
        assert (status, ratios(result)) == (0, expected)


def test_the_table_shows_the_fault_the_hint_and_how_the_file_was_read(capsys):
    tensors = only(numpy_call(eps=1e-3), "x", "y", "weight", "bias")
    file = as_npz({"gamma": tensors.pop("weight"), **tensors, "[red]\x1b[2J": 0})
    assert command("check", file, "--limit", 1e6) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(
        "PASS  batch norm, fp32 x of shape (4, 3, 5, 6), channel axis 1, training, eps 1e-05\n"
    )
    for words in ("passes at your limit", "sound with --eps 0.001", "weight = gamma", "Ignored     [red]"):
        assert words in printed
    assert "\x1b" not in printed


def test_a_file_of_arrays_is_checked_without_loading_torch():
    script = "import sys, bnaudit.cli as c; print(c.run(['check', 'call.npz']), 'torch' in sys.modules)"
    as_npz(numpy_call())
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\n0 False\n")


class TestAmbiguity:
    def test_two_axes(self, checked, refusal):
        file = as_npz(numpy_call((2, 4, 4, 4)))
        assert "--channel-axis 1 or --channel-axis -1" in refusal("check", file)
        assert checked(file, "--channel-axis", 1)[0] == 0

    def test_two_keys(self, checked, refusal):
        file = as_npz(numpy_call() | {"scale": np.full(3, 1024.0)})
        assert "weight and scale differ; choose with --key weight=weight" in refusal("check", file)
        assert checked(file, "--key", "weight=weight")[0] == 0

    def test_two_settings(self, checked, refusal):
        file = as_npz(numpy_call() | {"eps": 1e-5, "epsilon": 1e-3})
        assert "eps and epsilon differ" in refusal("check", file)
        assert checked(file, "--eps", 1e-5)[0] == 0

    def test_a_bare_mean(self, checked, refusal):
        tensors = numpy_call(training=False)
        statistics = {"mean": tensors["running_mean"], "var": tensors["running_var"]}
        file = as_npz(only(tensors, "x", "y", "weight", "bias") | statistics)
        assert "mean could be the running or the batch statistic" in refusal("check", file)
        assert checked(file, "--eval")[0] == 0

    def test_an_unknown_key_is_named_and_a_misleading_one_dismissed(self, checked, refusal):
        tensors = numpy_call()
        file = as_npz({"activations": tensors.pop("x"), "z": np.ones(9), **tensors})
        assert "x is missing from call.npz: it holds activations, z," in refusal("check", file)
        assert "did you mean activations" in refusal("check", file, "--key", "x=activation")
        assert checked(file, "--key", "x=activations", "--key", "z=")[0] == 0


@pytest.mark.parametrize("saved", FILES)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.99])
def test_a_truncated_file(saved, kept, refusal):
    file = saved(numpy_call())
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    assert f"{file} is truncated or damaged" in refusal("check", file)


@pytest.mark.parametrize("kept", [0, 20, 500])
def test_a_truncated_member_of_a_folder(kept, refusal):
    file = as_folder(numpy_call()) / "dy.npy"
    file.write_bytes(file.read_bytes()[:kept])
    assert "dy" in (line := refusal("check", "call"))
    assert "truncated" in line


def test_a_flipped_bit_in_an_npz_is_not_blamed_on_the_kernel(refusal):
    tensors = numpy_call()
    content = bytearray(as_npz(tensors).read_bytes())
    content[content.index(tensors["y"].tobytes()) + 3] ^= 1
    Path("call.npz").write_bytes(content)
    assert "y in call.npz is truncated or damaged" in refusal("check", "call.npz")


@pytest.mark.parametrize("saved", FILES)
def test_damage_anywhere_is_never_taken_for_a_bug_in_bnaudit(saved):
    file = saved(numpy_call((2, 3)) | {"eps": 1e-5, "training": True})
    content, random, refused = file.read_bytes(), np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(len(content), size=2)] = random.integers(256, size=2)
        file.write_bytes(damaged.tobytes())
        try:
            json.dumps(check_file(file, CallSettings(), {}).to_json(), allow_nan=False)
        except InputError:
            refused += 1
    assert refused > ROUNDS / 4


@pytest.mark.parametrize("name", ["x", "y", "weight", "eps", "training", "dtype", "channel_axis"])
def test_a_value_of_an_odd_kind_is_refused(name):
    arrays = ["text", np.zeros(0), np.datetime64(0, "s"), np.zeros(SHAPE, "f4,f4"), np.zeros(SHAPE, bool), 1j]
    tensors = [
        torch.float8_e5m2,
        torch.zeros(2, 2).to_sparse(),
        [[1.0], []],
        {1},
        torch.empty(1, device="meta"),
    ]
    for saved, values in ((as_npz, arrays), (as_pt, tensors)):
        for value in values:
            with pytest.raises(InputError):
                check_file(saved(numpy_call() | {name: value}), CallSettings(), {})


def declared_npz():
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 20, 1 << 20)})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    return "huge.npz"


def declared_pt():
    return as_pt(dict.fromkeys("xy", torch.zeros(1, 1).expand(1 << 20, 1 << 20)))


@pytest.mark.parametrize("saved", [declared_npz, declared_pt])
def test_a_size_past_the_limit_is_refused_before_it_is_allocated(saved, refusal):
    file = saved()
    refusal("check", file)  # so that its imports are not counted
    tracemalloc.start()
    line = refusal("check", file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "declares 8,192 GiB of tensors, and the limit is 16 GiB" in line
    assert peak < 5 << 20


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def as_pickle(tensors):
    Path("call.pt").write_bytes(pickle.dumps(tensors))
    return "call.pt"


@pytest.mark.parametrize("saved", [as_npz, as_folder, as_pt, as_pickle])
def test_pickled_code_is_never_run(saved, refusal):
    assert "never loaded" in refusal("check", saved(numpy_call() | {"x": Trap()}))
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "cannot read it: No such file"),
        (lambda: Path("it").touch(), "it is empty"),
        (lambda: Path("it").mkdir(), "x is missing from it: it holds no arrays"),
        (lambda: Path("it").write_text("x,y\n1,2\n"), "is not a tensor file"),
        (lambda: (as_folder(numpy_call()) / "x.npy").rename("it"), "give the folder"),
        (lambda: torch.save([torch.ones(1)], "it"), "or list, not a dict"),
        (
            lambda: as_npz(numpy_call() | {"bias": np.full(3, np.inf)}).rename("it"),
            "NaN or inf in the inputs (bias)",
        ),
        (lambda: as_npz(numpy_call() | {"dx": np.ones((2, 3))}).rename("it"), "shape mismatch: dx is (2, 3)"),
    ],
)
def test_a_file_that_is_no_call(make, message, refusal):
    make()
    assert message in refusal("check", "it")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--key", "x"], "--key takes NAME=KEY"),
        (["--key", "gama=x"], "unknown tensor 'gama'"),
        (["--momentum", "2"], "from 0 to 1"),
        (["--out", "run"], "--out applies only to the answers to an export"),
    ],
)
def test_a_bad_option(options, message, refusal):
    assert message in refusal("check", as_npz(numpy_call()), *options)
