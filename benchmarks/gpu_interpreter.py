"""The fused Triton op in Triton's interpreter, as a kernel. It needs no GPU, and says nothing of one.

    bnaudit sweep --kernel benchmarks/gpu_interpreter.py:triton_interpreter --preset quick --workload none

The interpreter is slow, so it declines cases of more than INTERPRETER_ELEMENTS elements (default 32768).
"""

import math
import os

import bnaudit
from bnaudit.paths.user import interpreter

# Unlike --interpret, this takes bf16, which the op rounds by itself, and launches of any size.
interpreter.interpret()
interpreter.economise(math.inf)

from bnaudit.paths.builtin.triton_fused import function  # noqa: E402


@bnaudit.kernel(fused_add_relu=True, dtypes=("fp32", "fp16", "bf16"))
def triton_interpreter(*arguments, z):
    if z.numel() > (most := int(os.environ.get("INTERPRETER_ELEMENTS", 1 << 15))):
        raise NotImplementedError(f"more than INTERPRETER_ELEMENTS = {most} elements")
    return function.with_statistics(*arguments, z=z)
