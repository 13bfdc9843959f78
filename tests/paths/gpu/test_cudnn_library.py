"""The ctypes binding against the real headers and the real library, neither of which needs a GPU."""

import ctypes
import json
import os
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

import pytest

from bnaudit.paths import cuda_device
from bnaudit.paths.builtin.cudnn import library

pytestmark = pytest.mark.cuda_build


@pytest.fixture(scope="module")
def headers():
    for wheel in ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"):
        try:
            found = [file for file in files(wheel) if file.name in ("cudnn_ops.h", "cudnn_graph.h")]
        except PackageNotFoundError:
            continue
        return re.sub(r"/\*.*?\*/|//[^\n]*", "", "".join(file.read_text() for file in found), flags=re.DOTALL)
    pytest.fail("no cuDNN wheel is installed; these tests need a CUDA build of torch")


def c_type(declared, headers):
    name = declared.replace("const", "").strip()
    if name.endswith(("*", "[]")) or name == "cudaStream_t" or re.search(rf"struct \w+ \*{name}\b", headers):
        return ctypes.c_void_p
    if re.search(rf"typedef enum \{{[^}}]*\}} {name}\b", headers):
        return ctypes.c_int
    return {"int": ctypes.c_int, "double": ctypes.c_double, "size_t": ctypes.c_size_t, "void": None}[name]


@pytest.mark.parametrize("function", library.PROTOTYPES)
def test_prototype_has_the_headers_names_types_and_order(headers, function):
    returns, listed = re.search(rf"(\w+ \*?)CUDNNWINAPI\s+{function}\((.*?)\);", headers, re.DOTALL).groups()
    parameters = [re.fullmatch(r"(.*?)(\w+)(\[\])?", p.strip()) for p in listed.split(",") if p != "void"]
    declared = [(p[2], c_type(p[1] + (p[3] or ""), headers)) for p in parameters]
    assert list(library.PROTOTYPES[function].items()) == declared
    assert library.RETURNS[function] is (ctypes.c_char_p if returns == "char *" else c_type(returns, headers))


def test_constants_are_the_headers(headers):
    ours = {name: value for name, value in vars(library).items() if name.isupper() and type(value) is int}
    theirs = {name: int(re.search(rf"\bCUDNN_{name}\b[\w ]*= (\d+)", headers)[1]) for name in ours}
    assert ours == theirs
    assert len(ours) >= 12


def test_it_is_the_copy_that_torch_loaded():
    import torch

    version = library.torchs_cudnn().version
    assert version == torch.backends.cudnn.version()
    assert cuda_device._cudnn_version() == f"9.{version // 100 % 100}.{version % 100}"
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert sum(library.SONAME in file for file in loaded) == 1


def test_the_real_library_refuses_in_words():
    cudnn = library.torchs_cudnn()
    descriptor, zeros = cudnn.ask("cudnnCreateTensorDescriptor", "tensorDesc"), (ctypes.c_int * 4)()
    with pytest.raises(library.CudnnError, match="CUDNN_STATUS_BAD_PARAM") as raised:
        cudnn.call(
            "cudnnSetTensorNdDescriptor",
            tensorDesc=descriptor,
            dataType=0,
            nbDims=4,
            dimA=zeros,
            strideA=zeros,
        )
    assert raised.value.is_refusal
    with pytest.raises(TypeError, match="takes tensorDesc"):
        cudnn.call("cudnnDestroyTensorDescriptor", descriptor=descriptor)
    cudnn.call("cudnnDestroyTensorDescriptor", tensorDesc=descriptor)


def test_without_a_gpu_there_is_no_handle(no_gpu):
    with pytest.raises(library.CudnnError, match="cudnnCreate returned") as raised:
        _ = library.torchs_cudnn().handle
    assert not raised.value.is_refusal


def logged_calls(mode, folder):
    """Function -> argument -> what the library says it got: a value, or the tensor at that address."""
    log = folder / "cudnn.log"
    program = subprocess.run(
        [sys.executable, Path(__file__).with_name("logged_calls.py"), mode],
        env={**os.environ, "CUDNN_LOGLEVEL_DBG": "3", "CUDNN_LOGDEST_DBG": str(log)},
        capture_output=True,
        text=True,
    )
    listing = re.search(r'^\{"0x.*', program.stderr, re.MULTILINE)
    assert listing, program.stderr
    tensors, calls = json.loads(listing[0]), {}
    for function, block in re.findall(
        r"I! CuDNN .* function (\w+)\(\) called:\n((?:i! .*\n)*)", log.read_text()
    ):
        arguments = calls.setdefault(function.removeprefix("cudnn"), {})
        for name, text in re.findall(r"i! {5}(\w+): (.*\n(?:i! {9}.*\n)*)", block):
            values = re.findall(r"(?:val|addr)=([^;]*);", text)
            arguments[name] = " ".join(tensors.get(value, value) for value in values)
    return calls


DATA = "CUDNN_DATA_BFLOAT16 (9) 4 [2,4,3,5] [60,1,20,4]"
VECTOR = "CUDNN_DATA_FLOAT (0) 4 [1,4,1,1] [4,1,1,1]"
ONE, ZERO = "1.000000", "0.000000"
PERSISTENT = {"handle": "NULL_PTR", "mode": "CUDNN_BATCHNORM_SPATIAL_PERSISTENT (2)"}
FUSED = {
    **PERSISTENT,
    "bnOps": "CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION (2)",
    "activationDesc": "0 CUDNN_ACTIVATION_RELU (1) CUDNN_PROPAGATE_NAN (1)",
    "epsilon": "0.125",
    "reserveSpace": "reserve",
    "reserveSpaceSizeInBytes": "300",
}


def test_the_library_logs_each_training_argument_in_its_place(tmp_path):
    calls = logged_calls("training", tmp_path)
    assert calls["BatchNormalizationForwardTrainingEx"] == {
        **FUSED,
        **{f"{name}Desc": DATA for name in ("x", "y", "z")},
        **{f"{name}Data": name for name in ("x", "y", "z")},
        "alpha": ONE,
        "beta": ZERO,
        "bnScaleBiasMeanVarDesc": VECTOR,
        "bnScaleData": "weight",
        "bnBiasData": "bias",
        "exponentialAverageFactor": "0.25",
        "resultRunningMeanData": "running_mean",
        "resultRunningVarianceData": "running_var",
        "saveMean": "save_mean",
        "saveInvVariance": "save_invstd",
        "workspace": "forward_workspace",
        "workSpaceSizeInBytes": "100",
    }
    assert calls["BatchNormalizationBackwardEx"] == {
        **FUSED,
        **{f"{name}Desc": DATA for name in ("x", "y", "dy", "dz", "dx")},
        **{f"{name}Data": name for name in ("x", "y", "dy", "dz", "dx")},
        "alphaDataDiff": ONE,
        "betaDataDiff": ZERO,
        "alphaParamDiff": ONE,
        "betaParamDiff": ZERO,
        "dBnScaleBiasDesc": VECTOR,
        "bnScaleData": "weight",
        "bnBiasData": "bias",
        "dBnScaleData": "dweight",
        "dBnBiasData": "dbias",
        "savedMean": "save_mean",
        "savedInvVariance": "save_invstd",
        "workSpace": "backward_workspace",
        "workSpaceSizeInBytes": "200",
    }


def test_the_library_logs_each_inference_argument_in_its_place(tmp_path):
    assert logged_calls("inference", tmp_path)["BatchNormalizationForwardInference"] == {
        **PERSISTENT,
        **{f"{name}Desc": DATA for name in ("x", "y")},
        **{f"{name}Data": name for name in ("x", "y")},
        "alpha": ONE,
        "beta": ZERO,
        "bnScaleBiasMeanVarDesc": VECTOR,
        "bnScaleData": "weight",
        "bnBiasData": "bias",
        "estimatedMean": "running_mean",
        "estimatedInvVariance": "running_var",  # the log's own misnomer for the header's estimatedVariance
        "epsilon": "0.125",
    }
