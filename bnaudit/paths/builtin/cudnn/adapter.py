"""Running a case through cuDNN, and making sure that the kernel asked for is the one that ran."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from bnaudit.cases.case import Case, Outputs, RejectedCallError
from bnaudit.floats.tensors import equal_bits
from bnaudit.norms.outputs import GRADIENT_OF, RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.paths import profiler
from bnaudit.paths.builtin.cudnn.call import BatchNormCall, lies_as
from bnaudit.paths.builtin.cudnn.library import (
    BATCHNORM_SPATIAL,
    BATCHNORM_SPATIAL_PERSISTENT,
    Cudnn,
    CudnnError,
)
from bnaudit.paths.device_time import device_seconds
from bnaudit.paths.profiler import Launch, Names, NoProfileError, short_names
from bnaudit.paths.torch_tensors import OnDevice, on_device

_PLAIN_KERNELS = ("bn_fw_", "bn_bw_")  # how the names of cuDNN's unfused kernels begin
_FUSED_CHANNELS = 4  # cuDNN documents the fused op for fp16, and C a multiple of this
_ALIGNMENT = 16  # bytes
_BOTH_LAYOUTS = "this tensor is contiguous and channels-last at once, so cuDNN may take it as NHWC"


@dataclass(frozen=True)
class _Pass:
    name: str
    launch: Launch
    results: dict[str, torch.Tensor]
    overflow_flag: str  # empty but in persistent mode

    def differs_from(self, spatial: "_Pass") -> bool:
        same = all(equal_bits(tensor, spatial.results[name]) for name, tensor in self.results.items())
        return not same or self.overflow_flag == "raised"  # only persistent mode's own reduction raises it


class _CaseRun:
    """One case in one mode. The passes are kept apart, since either can fall back without the other."""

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
        is_misaligned = any(tensor.data_ptr() % _ALIGNMENT for tensor in tensors.values())
        if (
            is_misaligned
            and mode == BATCHNORM_SPATIAL_PERSISTENT
            and self.call.channels_last
            and case.training
        ):
            # It would fault: https://github.com/pytorch/pytorch/issues/195186
            raise NotImplementedError(f"cuDNN's NHWC kernel is given only {_ALIGNMENT}-byte aligned tensors")
        self.has_backward = case.training and case.dy is not None

    def forward(self) -> _Pass:
        saved = SAVED_STATISTICS if self._case.training else ()
        return self._run("forward", self.call.forward, ("y", *saved, *RUNNING_STATISTICS))

    def backward(self) -> _Pass:
        wanted = tuple(gradient for gradient, name in GRADIENT_OF.items() if name in self._tensors)
        return self._run("backward", partial(self.call.backward, self._tensors["dy"]), wanted)

    def passes(self) -> list[_Pass]:
        return [self.forward(), self.backward()] if self.has_backward else [self.forward()]

    def _run(self, name: str, launch: Launch, outputs: tuple[str, ...]) -> _Pass:
        launch()
        results = {key: tensor for key in outputs if (tensor := getattr(self.call, key)) is not None}
        # Timing and profiling launch it again, and so move these.
        results |= {key: results[key].clone() for key in RUNNING_STATISTICS if key in results}
        return _Pass(name, launch, results, self._overflow_flag())

    def _overflow_flag(self) -> str:
        has_flag = self.call.mode == BATCHNORM_SPATIAL_PERSISTENT and self.call.training
        return self.call.cudnn.overflow_flag() if has_flag else ""

    def kernels(self, passes: Sequence[_Pass]) -> list[Names]:
        """Launch the passes again under the profiler, unless it has seen such a call."""
        call = self.call
        tensors = tuple(
            (name, t.dtype, t.shape, t.data_ptr() % _ALIGNMENT) for name, t in self._tensors.items()
        )
        choice = call.mode, call.channels_last, call.training, tensors, *(p.name for p in passes)
        try:
            launches = [p.launch for p in passes]
            return profiler.this_process().kernels(choice, launches, is_workload=self._case.timed)
        finally:
            self._overflow_flag()  # reading clears it, or the next case would get it

    def outputs(self, placed: OnDevice, passes: Sequence[_Pass], notes: Sequence[str]) -> Outputs:
        """The passes' results. A workload also gets their time, and the names of their kernels."""
        outputs = placed.outputs({name: tensor for p in passes for name, tensor in p.results.items()})
        flags = [
            f"cuDNN's overflow flag after the {p.name} pass: {p.overflow_flag}"
            for p in passes
            if p.overflow_flag
        ]
        mode = "spatial" if self.call.mode == BATCHNORM_SPATIAL else "persistent"
        outputs = replace(outputs, implementation=f"cuDNN in {mode} mode", notes=(*notes, *flags))
        if not self._case.timed:
            return outputs
        if len(passes) == 1 + self.has_backward:
            seconds = device_seconds(lambda: [p.launch() for p in passes], str(self.call.x.device))
            outputs = replace(outputs, seconds=seconds)
        try:
            kernels = self.kernels(passes)
        except NoProfileError as why:
            return replace(outputs, notes=(*outputs.notes, f"the kernels have no names, since {why}"))
        unasked = [
            f"cuDNN chose its persistent kernel for the {p.name} pass, though spatial mode was asked for"
            for p, names in zip(passes, kernels, strict=True)
            if mode == "spatial" and _is_persistent(names)
        ]
        whole_names = "; ".join(name for names in kernels for name in names)
        return replace(outputs, implementation=whole_names, notes=(*outputs.notes, *unasked))


def _is_persistent(kernels: Names) -> bool:
    return any("persist" in name.lower() for name in short_names(kernels))


def _is_mislabelled(case: Case, x: torch.Tensor) -> bool:
    return case.layout == "contiguous" and lies_as(x, channels_last=True)


@contextmanager
def _placed(case: Case, device: str) -> Iterator[OnDevice]:
    try:
        with on_device(case, device) as placed:
            yield placed
    except CudnnError as error:
        width = case.width or case.channels
        is_documented = not case.relu or (case.format.name == "fp16" and not width % _FUSED_CHANNELS)
        if error.is_bad_parameter and is_documented:
            raise RejectedCallError(
                f"a bug in bnaudit, and no verdict on cuDNN, which documents this call as valid: {error}"
            ) from None
        if error.is_refusal:
            raise NotImplementedError(str(error)) from error
        raise


def run_spatial(cudnn: Cudnn, case: Case, device: str) -> Outputs:
    with _placed(case, device) as placed:
        run = _CaseRun(cudnn, BATCHNORM_SPATIAL, case, placed.tensors)
        return run.outputs(placed, run.passes(), [_BOTH_LAYOUTS] if _is_mislabelled(case, run.call.x) else [])


def run_persistent(cudnn: Cudnn, case: Case, device: str) -> Outputs:
    """Run persistent mode, and keep only the passes that did something other than spatial mode does."""
    with _placed(case, device) as placed:
        tensors = placed.tensors
        if _is_mislabelled(case, tensors["x"]):
            raise NotImplementedError(f"{_BOTH_LAYOUTS}; it is judged as channels-last")
        copies = {
            **tensors,
            **{name: tensors[name].clone() for name in RUNNING_STATISTICS if name in tensors},
        }
        run = _CaseRun(cudnn, BATCHNORM_SPATIAL_PERSISTENT, case, tensors)
        passes = run.passes()
        plain = _CaseRun(cudnn, BATCHNORM_SPATIAL, case, copies)
        twins = [plain.forward()]
        if run.has_backward:
            # From the same statistics, so that any difference is the backward pass's own.
            plain.call.save_mean, plain.call.save_invstd = run.call.save_mean, run.call.save_invstd
            twins.append(plain.backward())
        # One kernel can reduce in two ways, by an argument. So other bits count, whatever its name.
        why_not = {
            p.name: "gave spatial mode's very bits"
            for p, t in zip(passes, twins, strict=True)
            if not p.differs_from(t)
        }
        if why_not and case.training and run.call.channels_last:  # nothing else has a kernel of its own
            why_not = _by_name(run, passes, why_not)
        if len(why_not) == len(passes):
            raise NotImplementedError(f"persistent mode {why_not['forward']}: see cudnn.spatial")
        notes = [f"the {name} pass {why}, and is not judged here" for name, why in why_not.items()]
        return run.outputs(placed, [p for p in passes if p.name not in why_not], notes)


def _by_name(run: _CaseRun, passes: Sequence[_Pass], why_not: dict[str, str]) -> dict[str, str]:
    """Equal bits may come from a persistent kernel that agrees, or from a fallback. Only its name tells."""
    try:
        kernels = dict(zip((p.name for p in passes), run.kernels(passes), strict=True))
    except NoProfileError as why:
        return {name: f"{said}, and {why}" for name, said in why_not.items()}
    return {
        name: f"fell back to the plain kernel ({', '.join(short_names(kernels[name]))})"
        for name in why_not
        if not _is_persistent(kernels[name])
    }


def run_fused(cudnn: Cudnn, case: Case, device: str) -> Outputs:
    with _placed(case, device) as placed:
        run = _CaseRun(cudnn, BATCHNORM_SPATIAL_PERSISTENT, case, placed.tensors)
        # Without a workspace cuDNN runs plain batch norm and says nothing, which would look like a wrong y.
        if not run.call.forward_workspace.numel():
            raise NotImplementedError("cuDNN has no fused kernel for this case: it asks for no workspace")
        passes, notes = run.passes(), []
        is_dz_unwritten = run.has_backward and bool(passes[-1].results["dz"].isnan().all())
        if is_dz_unwritten or bool((run.call.y < 0).any()):
            try:
                names = short_names(name for kernels in run.kernels(passes) for name in kernels)
            except NoProfileError as why:
                names, notes = (), [f"it may have run unfused, which cannot be told since {why}"]
            if plain := [name for name in names if name.startswith(_PLAIN_KERNELS)]:
                raise NotImplementedError(f"the fused op fell back to {', '.join(plain)}")
        return run.outputs(placed, passes, notes)
