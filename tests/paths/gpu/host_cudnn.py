"""A stand-in for libcudnn that computes on host memory, and is reached through real C calls.

It knows only what crosses the C boundary: addresses, sizes and descriptors. It follows cuDNN's documented
rules, the silent fallbacks included, so it tests the adapter and is no evidence about cuDNN.
"""

import ctypes
import math
import traceback
from types import SimpleNamespace

import numpy as np

from bnaudit.floats.arrays import decode, encode
from bnaudit.floats.formats import BF16, FP16, FP32
from bnaudit.paths.builtin.cudnn.library import PROTOTYPES, RETURNS

BAD_PARAM, NOT_SUPPORTED, EXECUTION_FAILED, OVERFLOW = 2000, 3000, 5000, 1007
_FORMATS = {0: FP32, 2: FP16, 9: BF16}
_STATUS_NAME = ctypes.create_string_buffer(b"CUDNN_STATUS_OF_THE_DOUBLE")
_HANDLE, _RELU = 0x7F00_0000_0001, 0x7F00_0000_0002  # past 32 bits, so that a truncated pointer shows


def per_channel(vector, rank):
    return vector.reshape(1, -1, *[1] * (rank - 2))


class _StatusError(Exception):
    pass


def _require(condition, status=BAD_PARAM):
    if not condition:
        raise _StatusError(status)


def _memory(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class HostCudnn:
    def __init__(self):
        self.launched = []  # what a profiler would see
        self.descriptors = {}
        self.errors = []
        # How it behaves; tests change these.
        self.persistent_passes = {"forward", "backward"}  # for NHWC
        self.nchw_persistent_limit = math.inf  # larger values overflow, under the plain kernel's name
        self.always_persistent = False
        self.one_pass_when_persistent = False  # the variance is then E[x^2] - E[x]^2, in fp32
        self.fuses = True
        self.writes_y = True
        self.statuses = {}  # function -> the status that it fails with
        self.overflowed, self._next_descriptor = False, _RELU
        for name, parameters in PROTOTYPES.items():
            returns = ctypes.c_void_p if RETURNS[name] is ctypes.c_char_p else RETURNS[name]
            setattr(self, name, ctypes.CFUNCTYPE(returns, *parameters.values())(self._entry(name)))

    def _entry(self, name):
        def enter(*values):
            arguments = SimpleNamespace(**dict(zip(PROTOTYPES[name], values, strict=True)))
            try:
                _require(name not in self.statuses, self.statuses.get(name))
                _require(name == "cudnnCreate" or getattr(arguments, "handle", _HANDLE) == _HANDLE)
                return getattr(self, f"_{name.removeprefix('cudnn')}")(arguments) or 0
            except _StatusError as error:
                return error.args[0]
            except Exception:  # ctypes would swallow it
                self.errors.append(traceback.format_exc())
                return EXECUTION_FAILED

        return enter

    def _GetVersion(self, a):
        return 90000

    def _GetErrorString(self, a):
        return ctypes.addressof(_STATUS_NAME)

    def _GetLastErrorString(self, a):
        ctypes.memmove(a.message, b"the failed\ncondition\0", 21)

    def _Create(self, a):
        ctypes.c_void_p.from_address(a.handle).value = _HANDLE

    def _SetStream(self, a):
        _require(a.streamId is None)

    def _QueryRuntimeError(self, a):
        _require(a.mode == 2 and a.tag is None)
        ctypes.c_int.from_address(a.rstatus).value = OVERFLOW if self.overflowed else 0
        self.overflowed = False

    def _CreateTensorDescriptor(self, a):
        self._next_descriptor += 1
        self.descriptors[self._next_descriptor] = None
        ctypes.c_void_p.from_address(a.tensorDesc).value = self._next_descriptor

    def _DestroyTensorDescriptor(self, a):
        del self.descriptors[a.tensorDesc]

    def _SetTensorNdDescriptor(self, a):
        shape, strides = (tuple((ctypes.c_int * a.nbDims).from_address(p)) for p in (a.dimA, a.strideA))
        _require(a.tensorDesc in self.descriptors and min(shape + strides) > 0)
        self.descriptors[a.tensorDesc] = SimpleNamespace(
            format=_FORMATS[a.dataType], shape=shape, strides=strides
        )

    def _DeriveBNTensorDescriptor(self, a):
        x = self.descriptors[a.xDesc]
        _require(a.mode in (1, 2) and len(x.shape) in (4, 5))
        self.descriptors[a.derivedBnDesc] = SimpleNamespace(format=FP32, shape=x.shape[1:2], strides=(1,))

    def _CreateActivationDescriptor(self, a):
        ctypes.c_void_p.from_address(a.activationDesc).value = _RELU

    def _SetActivationDescriptor(self, a):
        _require((a.activationDesc, a.mode) == (_RELU, 1))

    def _has_nhwc_kernel(self, a):
        x = self.descriptors[a.xDesc]
        nhwc = x.strides[1] == 1 and x.strides[-1] == x.shape[1]
        return (a.mode == 2 or self.always_persistent) and nhwc and (a.bnOps == 0 or x.shape[1] % 4 == 0)

    def _buffer_sizes(self, a):
        _require(a.activationDesc == (_RELU if a.bnOps == 2 else None))
        if not self._has_nhwc_kernel(a):
            return 0, 0, 0
        return 512, 768, -(-math.prod(self.descriptors[a.xDesc].shape) // 8) if a.bnOps else 0

    def _answer_size(self, a, which):
        ctypes.c_size_t.from_address(a.sizeInBytes).value = self._buffer_sizes(a)[which]

    def _GetBatchNormalizationForwardTrainingExWorkspaceSize(self, a):
        self._answer_size(a, 0)

    def _GetBatchNormalizationBackwardExWorkspaceSize(self, a):
        self._answer_size(a, 1)

    def _GetBatchNormalizationTrainingExReserveSpaceSize(self, a):
        self._answer_size(a, 2)

    def _view(self, descriptor, address):
        _require(descriptor in self.descriptors and address)
        tensor = self.descriptors[descriptor]
        size = tensor.format.itemsize
        span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True))
        strides = [size * stride for stride in tensor.strides]
        return np.ndarray(tensor.shape, tensor.format.long_name, _memory(address, span * size), 0, strides)

    def _read(self, descriptor, address):
        return decode(self._view(descriptor, address))

    def _write(self, descriptor, address, values, alpha=None, beta=None):
        view = self._view(descriptor, address)
        if alpha is not None:
            alpha, beta = (ctypes.c_float.from_address(factor).value for factor in (alpha, beta))
            values = alpha * values + (beta * decode(view) if beta else 0)
        view[...] = encode(values, self.descriptors[descriptor].format).reshape(view.shape)

    def _launch(self, a, name, workspace):
        """Whether it fuses. With no workspace, the Ex call silently becomes the plain one."""
        sizes = self._buffer_sizes(a)
        fast = sizes[0] and workspace and name in self.persistent_passes and (self.fuses or not a.bnOps)
        if fast:
            needed = sizes[name == "backward"]
            _require(
                a.workSpaceSizeInBytes >= needed and a.reserveSpaceSizeInBytes >= sizes[2], NOT_SUPPORTED
            )
            _memory(workspace, needed)[:] = 0xFF
        names = {
            "forward": ("bn_fw_tr_1C11_kernel_NCHW", "batchnorm_fwtr_nhwc_semiPersist"),
            "backward": ("bn_bw_1C11_kernel_new", "batchnorm_bwtr_nhwc_semiPersist"),
        }
        self.launched.append(f"void cudnn::{names[name][bool(fast)]}<float, 512>(PersistentParams, float*)")
        return fast and a.bnOps == 2

    def _BatchNormalizationForwardTrainingEx(self, a):
        fused, vectors = self._launch(a, "forward", a.workspace), a.bnScaleBiasMeanVarDesc
        x = self._read(a.xDesc, a.xData)
        axes, n = (0, *range(2, x.ndim)), x.size // x.shape[1]
        _require(n > 1 and bool(a.resultRunningMean) == bool(a.resultRunningVariance))
        mean, var = x.mean(axes), x.var(axes)
        if self.one_pass_when_persistent and self._has_nhwc_kernel(a):
            squares = np.square(x).mean(axes).astype(np.float32)
            var = np.maximum(squares - np.square(mean.astype(np.float32)), 0).astype(float)
        if a.mode == 2 and not self._has_nhwc_kernel(a) and np.abs(x).max() > self.nchw_persistent_limit:
            self.overflowed, var = True, var * np.nan
        y = self._normalise(a, x, mean, var)
        if fused:
            y += self._read(a.zDesc, a.zData)
            _memory(a.reserveSpace, -(-y.size // 8))[:] = np.packbits(y > 0)
            y = np.maximum(y, 0)
        if self.writes_y:
            self._write(a.yDesc, a.yData, y, a.alpha, a.beta)
        self._write(vectors, a.resultSaveMean, mean)
        self._write(vectors, a.resultSaveInvVariance, (var + a.epsilon) ** -0.5)
        for address, new in ((a.resultRunningMean, mean), (a.resultRunningVariance, var * n / (n - 1))):
            if address:
                factor = a.exponentialAverageFactor
                self._write(vectors, address, (1 - factor) * self._read(vectors, address) + factor * new)

    def _normalise(self, a, x, mean, var):
        scale, bias = (self._read(a.bnScaleBiasMeanVarDesc, address) for address in (a.bnScale, a.bnBias))
        mean, scale, bias = (per_channel(v, x.ndim) for v in (mean, scale / np.sqrt(var + a.epsilon), bias))
        return (x - mean) * scale + bias

    def _BatchNormalizationForwardInference(self, a):
        self.launched.append("void cudnn::bn_fw_inf_1C11_kernel_NCHW<float, float, true, 1>(float, float)")
        mean, var = (self._read(a.bnScaleBiasMeanVarDesc, p) for p in (a.estimatedMean, a.estimatedVariance))
        self._write(a.yDesc, a.y, self._normalise(a, self._read(a.xDesc, a.x), mean, var), a.alpha, a.beta)

    def _BatchNormalizationBackwardEx(self, a):
        fused, vectors = self._launch(a, "backward", a.workSpace), a.dBnScaleBiasDesc
        x, dy = self._read(a.xDesc, a.xData), self._read(a.dyDesc, a.dyData)
        if fused:
            self._view(a.yDesc, a.yData), self._view(vectors, a.bnBiasData)  # both must be given
            dy = dy * np.unpackbits(_memory(a.reserveSpace, -(-x.size // 8)), count=x.size).reshape(x.shape)
            self._write(a.dzDesc, a.dzData, dy)
        addresses = a.savedMean, a.savedInvVariance, a.bnScaleData
        mean, invstd, scale = (per_channel(self._read(vectors, address), x.ndim) for address in addresses)
        axes, n, normalised = (0, *range(2, x.ndim)), x.size // x.shape[1], (x - mean) * invstd
        dbias, dscale = dy.sum(axes, keepdims=True), (dy * normalised).sum(axes, keepdims=True)
        dx = scale * invstd * (dy - (dbias + normalised * dscale) / n)
        self._write(a.dxDesc, a.dxData, dx, a.alphaDataDiff, a.betaDataDiff)
        self._write(vectors, a.dBnScaleData, dscale.ravel(), a.alphaParamDiff, a.betaParamDiff)
        self._write(vectors, a.dBnBiasData, dbias.ravel(), a.alphaParamDiff, a.betaParamDiff)
