"""Compiling the fused op's real launches for a GPU that is not there."""

from contextlib import contextmanager
from unittest import mock


class _DriverWithoutDevice:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton caches by device, so each target needs its own number

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compiling_for(capability):
    """Each launch is specialised and compiled by Triton's own code, and then listed and not run."""
    import triton

    from bnaudit.paths.builtin.triton_fused import function

    compiled, launch = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **keywords):
        compiled.append(launch(kernel, *arguments, warmup=True, **keywords))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _DriverWithoutDevice(capability)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(function, "INTERPRETED", True),  # lets CPU tensors in; the kernels keep their own
    ):
        yield compiled
