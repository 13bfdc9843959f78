"""Running a case through cuDNN, and making sure that the kernel asked for is the one that ran."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from bnaudit.arrays import Array, same_bits
from bnaudit.case import Case, Outputs
from bnaudit.outputs import GRADIENT_OF, RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.paths import cuda_device
from bnaudit.paths.builtin.cudnn.call import BatchNormCall
from bnaudit.paths.builtin.cudnn.library import (
    BATCHNORM_SPATIAL,
    BATCHNORM_SPATIAL_PERSISTENT,
    Cudnn,
    CudnnError,
)
from bnaudit.paths.torch_bridge import clock, on_device, to_numpy

_PLAIN_KERNELS = ("bn_fw_", "bn_bw_")  # how the names of cuDNN's unfused kernels begin


@dataclass(frozen=True)
class _Pass:
    name: str
    arrays: dict[str, Array]
    kernels: tuple[str, ...]
    seconds: float | None
    overflow_flag: str  # empty but in persistent mode

    @property
    def ran_persistent_kernel(self) -> bool:
        return any("persist" in kernel.lower() for kernel in self.kernels)

    def differs_from(self, spatial: "_Pass") -> bool:
        same = all(same_bits(array, spatial.arrays[name]) for name, array in self.arrays.items())
        return not same or self.overflow_flag == "raised"  # only persistent mode's own reduction raises it


class _CaseRun:
    """One case in one mode. Each pass is profiled alone, since either can fall back without the other."""

    def __init__(self, cudnn: Cudnn, mode: int, case: Case, tensors: dict[str, torch.Tensor]) -> None:
        self._case, self._tensors = case, tensors
        self.call = BatchNormCall(
            cudnn,
            mode,
            tensors["x"],
            running_mean=tensors.get("running_mean"),
            running_var=tensors.get("running_var"),
            weight=tensors.get("weight"),
            bias=tensors.get("bias"),
            training=case.training,
            momentum=case.momentum,
            eps=case.eps,
            z=tensors.get("z"),
        )
        self.has_backward = case.training and case.dy is not None

    def forward(self) -> _Pass:
        saved = SAVED_STATISTICS if self._case.training else ()
        return self._observe("forward", self.call.forward, ("y", *saved, *RUNNING_STATISTICS))

    def backward(self) -> _Pass:
        wanted = tuple(gradient for gradient, name in GRADIENT_OF.items() if name in self._tensors)
        return self._observe("backward", partial(self.call.backward, self._tensors["dy"]), wanted)

    def passes(self) -> list[_Pass]:
        return [self.forward(), self.backward()] if self.has_backward else [self.forward()]

    def _observe(self, name: str, launch: Callable[[], None], outputs: tuple[str, ...]) -> _Pass:
        call, device = self.call, self.call.x.device.type

        def timed() -> float:
            start = clock(device)
            launch()
            return clock(device) - start

        choice = "cudnn", call.mode, name, cuda_device.signature(self._case)
        profiled = cuda_device.needs_profile(choice)
        seconds, kernels = cuda_device.with_kernels(choice, timed)
        flag = (
            call.cudnn.overflow_flag() if call.mode == BATCHNORM_SPATIAL_PERSISTENT and call.training else ""
        )
        arrays = {key: to_numpy(tensor) for key in outputs if (tensor := getattr(call, key)) is not None}
        return _Pass(name, arrays, kernels, None if profiled else seconds, flag)


@contextmanager
def _tensors_for(case: Case, device: str) -> Iterator[dict[str, torch.Tensor]]:
    try:
        with cuda_device.declining_when_full(), on_device(case, device) as tensors:
            yield tensors
    except CudnnError as error:
        if error.is_refusal:
            raise NotImplementedError(str(error)) from error
        raise


def _outputs(passes: list[_Pass], notes: list[str], *, whole: bool = True) -> Outputs:
    times = [p.seconds for p in passes if p.seconds is not None]
    flags = [
        f"cuDNN's overflow flag after the {p.name} pass: {p.overflow_flag}" for p in passes if p.overflow_flag
    ]
    return Outputs(
        {name: array for p in passes for name, array in p.arrays.items()},
        cuda_device.describe_kernels(kernel for p in passes for kernel in p.kernels),
        sum(times) if whole and len(times) == len(passes) else None,
        (*notes, *flags),
    )


def run_spatial(cudnn: Cudnn, case: Case, device: str) -> Outputs:
    with _tensors_for(case, device) as tensors:
        passes = _CaseRun(cudnn, BATCHNORM_SPATIAL, case, tensors).passes()
    note = "cuDNN chose its persistent kernel for the {} pass, though spatial mode was asked for"
    return _outputs(passes, [note.format(p.name) for p in passes if p.ran_persistent_kernel])


def run_persistent(cudnn: Cudnn, case: Case, device: str) -> Outputs:
    """Run persistent mode, and keep only the passes that did something other than spatial mode does."""
    with _tensors_for(case, device) as tensors:
        spare = {**tensors, **{name: tensors[name].clone() for name in RUNNING_STATISTICS if name in tensors}}
        run = _CaseRun(cudnn, BATCHNORM_SPATIAL_PERSISTENT, case, tensors)
        passes = run.passes()
        if all(p.ran_persistent_kernel for p in passes):
            return _outputs(passes, [])
        plain = _CaseRun(cudnn, BATCHNORM_SPATIAL, case, spare)
        twins = [plain.forward()]
        if run.has_backward:
            # From the same statistics, so that any difference is the backward pass's own.
            plain.call.save_mean, plain.call.save_invstd = run.call.save_mean, run.call.save_invstd
            twins.append(plain.backward())
    kept, notes = [], []
    for own, twin in zip(passes, twins, strict=True):
        if own.ran_persistent_kernel or (twin.kernels and set(own.kernels) - set(twin.kernels)):
            kept.append(own)
        elif own.differs_from(twin):
            # One kernel can reduce in two ways, by an argument. Its name would then hide the very fault.
            kept.append(own)
            notes.append(f"the {own.name} pass showed no kernel of its own, but differed from spatial mode")
        else:
            notes.append(f"the {own.name} pass fell back to spatial mode's kernel, and is not judged here")
    if not kept:
        raise NotImplementedError(_why_not_judged([kernel for p in passes for kernel in p.kernels]))
    return _outputs(kept, notes, whole=len(kept) == len(passes))


def _why_not_judged(kernels: list[str]) -> str:
    if not kernels:
        return (
            "persistent mode gave spatial mode's very bits, and the profiler saw no kernel: see cudnn.spatial"
        )
    names = cuda_device.describe_kernels(kernels)
    return f"persistent mode fell back to the plain kernel ({names}): see cudnn.spatial"


def run_fused(cudnn: Cudnn, case: Case, device: str) -> Outputs:
    with _tensors_for(case, device) as tensors:
        run = _CaseRun(cudnn, BATCHNORM_SPATIAL_PERSISTENT, case, tensors)
        # Without a workspace cuDNN runs plain batch norm and says nothing, which would look like a wrong y.
        if not run.call.forward_workspace.numel():
            raise NotImplementedError("cuDNN has no fused kernel for this case: it asks for no workspace")
        passes = run.passes()
    plain = [kernel for p in passes for kernel in p.kernels if any(part in kernel for part in _PLAIN_KERNELS)]
    if plain:
        raise NotImplementedError(f"the fused op fell back to {cuda_device.describe_kernels(plain)}")
    return _outputs(passes, [])
