"""cuDNN 9's batch-norm functions, through ctypes."""

import ctypes
import os
from functools import cache, cached_property
from typing import Any

SONAME = "libcudnn.so.9"

# Each is CUDNN_ and this name in the headers.
BATCHNORM_SPATIAL, BATCHNORM_SPATIAL_PERSISTENT = 1, 2
BATCHNORM_OPS_BN, BATCHNORM_OPS_BN_ADD_ACTIVATION = 0, 2
DATA_FLOAT, DATA_HALF, DATA_BFLOAT16 = 0, 2, 9
ACTIVATION_RELU, PROPAGATE_NAN = 1, 1
ERRQUERY_BLOCKING = 2
STATUS_RUNTIME_FP_OVERFLOW = 1007
STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004

# The parameters, named and ordered as in the headers. One with no type is a pointer.
_PARAMETERS = {
    "cudnnGetVersion": "",
    "cudnnGetErrorString": "status:int",
    "cudnnGetLastErrorString": "message max_size:size_t",
    "cudnnCreate": "handle",
    "cudnnSetStream": "handle streamId",
    "cudnnQueryRuntimeError": "handle rstatus mode:int tag",
    "cudnnCreateTensorDescriptor": "tensorDesc",
    "cudnnSetTensorNdDescriptor": "tensorDesc dataType:int nbDims:int dimA strideA",
    "cudnnDeriveBNTensorDescriptor": "derivedBnDesc xDesc mode:int",
    "cudnnDestroyTensorDescriptor": "tensorDesc",
    "cudnnCreateActivationDescriptor": "activationDesc",
    "cudnnSetActivationDescriptor": "activationDesc mode:int reluNanOpt:int coef:double",
    "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize": """
        handle mode:int bnOps:int xDesc zDesc yDesc bnScaleBiasMeanVarDesc activationDesc sizeInBytes""",
    "cudnnGetBatchNormalizationBackwardExWorkspaceSize": """
        handle mode:int bnOps:int xDesc yDesc dyDesc dzDesc dxDesc dBnScaleBiasDesc activationDesc
        sizeInBytes""",
    "cudnnGetBatchNormalizationTrainingExReserveSpaceSize": """
        handle mode:int bnOps:int activationDesc xDesc sizeInBytes""",
    "cudnnBatchNormalizationForwardTrainingEx": """
        handle mode:int bnOps:int alpha beta xDesc xData zDesc zData yDesc yData
        bnScaleBiasMeanVarDesc bnScale bnBias exponentialAverageFactor:double
        resultRunningMean resultRunningVariance epsilon:double resultSaveMean resultSaveInvVariance
        activationDesc workspace workSpaceSizeInBytes:size_t reserveSpace reserveSpaceSizeInBytes:size_t""",
    "cudnnBatchNormalizationBackwardEx": """
        handle mode:int bnOps:int alphaDataDiff betaDataDiff alphaParamDiff betaParamDiff
        xDesc xData yDesc yData dyDesc dyData dzDesc dzData dxDesc dxData
        dBnScaleBiasDesc bnScaleData bnBiasData dBnScaleData dBnBiasData epsilon:double
        savedMean savedInvVariance
        activationDesc workSpace workSpaceSizeInBytes:size_t reserveSpace reserveSpaceSizeInBytes:size_t""",
    "cudnnBatchNormalizationForwardInference": """
        handle mode:int alpha beta xDesc x yDesc y bnScaleBiasMeanVarDesc bnScale bnBias
        estimatedMean estimatedVariance epsilon:double""",
}
_C_TYPES = {"": ctypes.c_void_p, "int": ctypes.c_int, "double": ctypes.c_double, "size_t": ctypes.c_size_t}
PROTOTYPES = {
    function: {word.partition(":")[0]: _C_TYPES[word.partition(":")[2]] for word in words.split()}
    for function, words in _PARAMETERS.items()
}
RETURNS = dict.fromkeys(PROTOTYPES, ctypes.c_int) | {
    "cudnnGetVersion": ctypes.c_size_t,
    "cudnnGetErrorString": ctypes.c_char_p,
    "cudnnGetLastErrorString": None,
}


class CudnnError(RuntimeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_bad_parameter(self) -> bool:
        return self.status // 1000 == 2

    @property
    def is_refusal(self) -> bool:
        """Whether nothing ran: a bad parameter (2xxx), not supported (3xxx) or too large for the card."""
        return self.status // 1000 in (2, 3) or self.status == STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED


class Cudnn:
    """A loaded cuDNN. Arguments go by name, since two swapped pointers would pass any type check."""

    def __init__(self, library: Any) -> None:
        self._functions = {name: getattr(library, name) for name in PROTOTYPES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = list(PROTOTYPES[name].values()), RETURNS[name]

    def call(self, function: str, **arguments: Any) -> None:
        if arguments.keys() != PROTOTYPES[function].keys():
            raise TypeError(f"{function} takes {', '.join(PROTOTYPES[function])}")
        if status := self._functions[function](*(arguments[name] for name in PROTOTYPES[function])):
            name = self._functions["cudnnGetErrorString"](status).decode()
            raise CudnnError(status, f"{function} returned {name}{self._last_error()}")

    def _last_error(self) -> str:
        text = ctypes.create_string_buffer(512)
        self._functions["cudnnGetLastErrorString"](text, len(text))
        detail = " ".join(text.value.decode(errors="replace").split())
        # Not every failure sets the text, so it may belong to an earlier one.
        return f" (cuDNN's last error text: {detail})" if detail else ""

    def ask(self, function: str, answer: str, **arguments: Any) -> int:
        """Call a function that leaves a pointer or a size in its parameter `answer`."""
        value = ctypes.c_size_t()
        self.call(function, **arguments, **{answer: ctypes.byref(value)})
        return value.value

    @property
    def version(self) -> int:
        return int(self._functions["cudnnGetVersion"]())

    @cached_property
    def handle(self) -> int:
        # This raises again each time it fails, as it must: some functions segfault on a null handle.
        return self.ask("cudnnCreate", "handle")

    @cached_property
    def relu(self) -> int:
        descriptor = self.ask("cudnnCreateActivationDescriptor", "activationDesc")
        self.call(
            "cudnnSetActivationDescriptor",
            activationDesc=descriptor,
            mode=ACTIVATION_RELU,
            reluNanOpt=PROPAGATE_NAN,
            coef=0.0,
        )
        return descriptor

    def overflow_flag(self) -> str:
        """Wait for the last call in persistent mode, then read and clear its overflow flag."""
        status = ctypes.c_int()
        try:
            self.call(
                "cudnnQueryRuntimeError",
                handle=self.handle,
                rstatus=ctypes.byref(status),
                mode=ERRQUERY_BLOCKING,
                tag=None,
            )
        except CudnnError as error:
            # No fault of the kernel's: a handle that could not map host memory for the flag gives 4006.
            return f"unreadable (status {error.status})"
        return {0: "clear", STATUS_RUNTIME_FP_OVERFLOW: "raised"}.get(status.value, f"status {status.value}")


@cache
def torchs_cudnn() -> Cudnn:
    """The very copy that torch loaded. Raises OSError if it loaded none; no other is looked for."""
    import torch  # noqa: F401

    return Cudnn(ctypes.CDLL(SONAME, mode=os.RTLD_NOLOAD))
