"""The fused Triton op in Triton's interpreter, as a kernel. It needs no GPU, and says nothing of one.

    bnaudit sweep --kernel benchmarks/gpu_interpreter.py:triton_interpreter --preset quick --workload none

The interpreter is slow, so it declines cases of more than INTERPRETER_ELEMENTS elements (default 32768).
"""

import os
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import numpy as np
from triton.runtime import interpreter

import bnaudit
from bnaudit.paths.builtin.triton_fused import function, kernels


def _skip_idle_work() -> None:
    """Most of the interpreter's time goes on two things that change no result."""
    # It repeats integer arithmetic in 64 bits, for an assertion that only debug mode checks.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # On each call of a helper it patches triton.language again, as the launch already has.
    patch_and_call = interpreter.InterpretedFunction.__call__

    def call(helper, *arguments, **keywords):
        if helper.fn.__module__ == kernels.__name__:
            return helper.rewrite()(*arguments, **keywords)
        return patch_and_call(helper, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call


_skip_idle_work()


@bnaudit.kernel(fused_add_relu=True, dtypes=("fp32", "fp16", "bf16"))
def triton_interpreter(*arguments, z):
    if z.numel() > (most := int(os.environ.get("INTERPRETER_ELEMENTS", 1 << 15))):
        raise NotImplementedError(f"more than INTERPRETER_ELEMENTS = {most} elements")
    with np.errstate(all="ignore"):  # the extreme range overflows, as it should
        return function.with_statistics(*arguments, z=z)
