"""One cuDNN batch norm on torch tensors, with its descriptors and buffers."""

import ctypes
import math
import weakref

import torch

from bnaudit.paths.builtin.cudnn.library import (
    BATCHNORM_OPS_BN,
    BATCHNORM_OPS_BN_ADD_ACTIVATION,
    DATA_BFLOAT16,
    DATA_FLOAT,
    DATA_HALF,
    Cudnn,
)

_DATA_TYPES = {torch.float32: DATA_FLOAT, torch.float16: DATA_HALF, torch.bfloat16: DATA_BFLOAT16}
# The blending factors stay on the host, and are C floats for all three dtypes.
_ONE, _ZERO = ctypes.pointer(ctypes.c_float(1)), ctypes.pointer(ctypes.c_float(0))


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None or tensor.numel() == 0 else tensor.data_ptr()


def _packed_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    if channels_last:
        return math.prod(shape[1:]), 1, *(shape[1] * math.prod(shape[k + 1 :]) for k in range(2, len(shape)))
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def lies_as(tensor: torch.Tensor, channels_last: bool) -> bool:
    return (tensor.movedim(1, -1) if channels_last else tensor).is_contiguous()


class BatchNormCall:
    """One batch norm through cuDNN.

    Everything is allocated here, so that `forward` and `backward` run cuDNN's kernels and no others.

    `y` and the other outputs start as NaN. Reused memory may hold an earlier right answer, which would hide
    an element that cuDNN left unwritten. With `z` it computes relu(BN(x) + z).
    """

    def __init__(
        self,
        cudnn: Cudnn,
        mode: int,
        x: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        z: torch.Tensor | None = None,
    ) -> None:
        self.cudnn, self.mode, self.x, self.z = cudnn, mode, x, z
        self.running_mean, self.running_var = running_mean, running_var
        self.training, self.momentum, self.eps = training, momentum, eps
        # Size-1 axes can make a tensor both layouts at once. Then their own strides decide.
        self.channels_last = lies_as(x, True) and (
            not x.is_contiguous() or x.stride() == _packed_strides(x.shape, True)
        )
        # cuDNN has no batch norm without parameters.
        self.weight = self._vector(1.0) if weight is None else weight
        self.bias = self._vector(0.0) if bias is None else bias
        self._check_arguments()
        self._describe()
        self.y = self._blank()
        if training:
            self.dx, self.dz = self._blank(), None if z is None else self._blank()
            self.save_mean, self.save_invstd = self._vector(math.nan), self._vector(math.nan)
            self.dweight, self.dbias = self._vector(math.nan), self._vector(math.nan)
            self._allocate_buffers()

    def _vector(self, value: float) -> torch.Tensor:
        return self.x.new_full(self.x.shape[1:2], value, dtype=torch.float32)

    def _blank(self) -> torch.Tensor:
        return self.x.new_empty_strided(self.x.shape, self.x.stride()).fill_(math.nan)

    def _check_like_x(self, tensor: torch.Tensor) -> None:
        same_kind = (tensor.shape, tensor.dtype) == (self.x.shape, self.x.dtype)
        if not same_kind or not lies_as(tensor, self.channels_last):
            raise NotImplementedError("cuDNN is given x, z and dy only when all are packed NCHW, or all NHWC")

    def _check_arguments(self) -> None:
        # cuDNN sees only addresses, so it could not notice any of this.
        if self.x.dtype not in _DATA_TYPES or self.x.numel() >= 2**31:
            raise NotImplementedError("cuDNN is given fewer than 2^31 elements of fp32, fp16 or bf16")
        for tensor in (self.x, self.z):
            if tensor is not None:
                self._check_like_x(tensor)
        for vector in (self.weight, self.bias, self.running_mean, self.running_var):
            if vector is not None and (vector.dtype != torch.float32 or not vector.is_contiguous()):
                raise NotImplementedError("cuDNN needs contiguous fp32 parameters and running statistics")
        if self.z is not None and not self.training:
            raise NotImplementedError("cuDNN has no fused batch norm for eval mode")

    def _new_descriptor(self) -> int:
        descriptor = self.cudnn.ask("cudnnCreateTensorDescriptor", "tensorDesc")
        destroy = weakref.finalize(
            self, self.cudnn.call, "cudnnDestroyTensorDescriptor", tensorDesc=descriptor
        )
        destroy.atexit = False
        return descriptor

    def _describe(self) -> None:
        shape = (*self.x.shape, *[1] * (4 - self.x.ndim))  # cuDNN takes ranks 4 and 5
        integers = ctypes.c_int * len(shape)
        self._data, self._parameters = self._new_descriptor(), self._new_descriptor()
        self.cudnn.call(
            "cudnnSetTensorNdDescriptor",
            tensorDesc=self._data,
            dataType=_DATA_TYPES[self.x.dtype],
            nbDims=len(shape),
            dimA=integers(*shape),
            strideA=integers(*_packed_strides(shape, self.channels_last)),
        )
        self.cudnn.call(
            "cudnnDeriveBNTensorDescriptor", derivedBnDesc=self._parameters, xDesc=self._data, mode=self.mode
        )
        fused = self.z is not None
        self._fused_data = self._data if fused else None
        self._operation = {
            "handle": self.cudnn.handle,
            "mode": self.mode,
            "bnOps": BATCHNORM_OPS_BN_ADD_ACTIVATION if fused else BATCHNORM_OPS_BN,
            "activationDesc": self.cudnn.relu if fused else None,
            "xDesc": self._data,
        }

    def _allocate_buffers(self) -> None:
        def buffer(query: str, **descriptors: int | None) -> torch.Tensor:
            size = self.cudnn.ask(query, "sizeInBytes", **self._operation, **descriptors)
            return self.x.new_empty(size, dtype=torch.uint8)

        # Which descriptors a plain batch norm leaves out, here and below, follows PyTorch's own calls.
        self.forward_workspace = buffer(
            "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize",
            zDesc=self._data,
            yDesc=self._data,
            bnScaleBiasMeanVarDesc=self._parameters,
        )
        self.backward_workspace = buffer(
            "cudnnGetBatchNormalizationBackwardExWorkspaceSize",
            yDesc=self._data,
            dyDesc=self._data,
            dzDesc=self._fused_data,
            dxDesc=self._data,
            dBnScaleBiasDesc=self._parameters,
        )
        self.reserve = buffer("cudnnGetBatchNormalizationTrainingExReserveSpaceSize")

    def _join_torchs_stream(self) -> None:
        stream = torch.cuda.current_stream(self.x.device).cuda_stream if self.x.is_cuda else None
        self.cudnn.call("cudnnSetStream", handle=self.cudnn.handle, streamId=stream)

    def forward(self) -> None:
        self._join_torchs_stream()
        common = {
            "alpha": _ONE,
            "beta": _ZERO,
            "yDesc": self._data,
            "bnScaleBiasMeanVarDesc": self._parameters,
            "bnScale": _address(self.weight),
            "bnBias": _address(self.bias),
            "epsilon": self.eps,
        }
        if not self.training:
            self.cudnn.call(
                "cudnnBatchNormalizationForwardInference",
                **common,
                handle=self.cudnn.handle,
                mode=self.mode,
                xDesc=self._data,
                x=_address(self.x),
                y=_address(self.y),
                estimatedMean=_address(self.running_mean),
                estimatedVariance=_address(self.running_var),
            )
            return
        self.cudnn.call(
            "cudnnBatchNormalizationForwardTrainingEx",
            **common,
            **self._operation,
            xData=_address(self.x),
            zDesc=self._fused_data,
            zData=_address(self.z),
            yData=_address(self.y),
            exponentialAverageFactor=self.momentum,
            resultRunningMean=_address(self.running_mean),
            resultRunningVariance=_address(self.running_var),
            resultSaveMean=_address(self.save_mean),
            resultSaveInvVariance=_address(self.save_invstd),  # 1 / sqrt(var + eps), despite its name
            workspace=_address(self.forward_workspace),
            workSpaceSizeInBytes=self.forward_workspace.numel(),
            reserveSpace=_address(self.reserve),
            reserveSpaceSizeInBytes=self.reserve.numel(),
        )

    def backward(self, dy: torch.Tensor) -> None:
        """Compute the gradients, after `forward` in training. cuDNN has no backward pass for eval mode."""
        self._check_like_x(dy)
        self._join_torchs_stream()
        fused = self.z is not None
        self.cudnn.call(
            "cudnnBatchNormalizationBackwardEx",
            **self._operation,
            alphaDataDiff=_ONE,
            betaDataDiff=_ZERO,
            alphaParamDiff=_ONE,
            betaParamDiff=_ZERO,
            xData=_address(self.x),
            yDesc=self._fused_data,
            yData=_address(self.y) if fused else None,
            dyDesc=self._data,
            dyData=_address(dy),
            dzDesc=self._fused_data,
            dzData=_address(self.dz),
            dxDesc=self._data,
            dxData=_address(self.dx),
            dBnScaleBiasDesc=self._parameters,
            bnScaleData=_address(self.weight),
            bnBiasData=_address(self.bias) if fused else None,
            dBnScaleData=_address(self.dweight),
            dBnBiasData=_address(self.dbias),
            epsilon=self.eps,
            savedMean=_address(self.save_mean),
            savedInvVariance=_address(self.save_invstd),
            workSpace=_address(self.backward_workspace),
            workSpaceSizeInBytes=self.backward_workspace.numel(),
            reserveSpace=_address(self.reserve),
            reserveSpaceSizeInBytes=self.reserve.numel(),
        )
