"""Run as a program: the adapter's calls into the real cuDNN, which logs its arguments and then fails.

There is no handle without a GPU, and with a null one the last call segfaults.
"""

import json
import resource
import sys

import torch

from bnaudit.paths.builtin.cudnn.call import BatchNormCall
from bnaudit.paths.builtin.cudnn.library import BATCHNORM_SPATIAL_PERSISTENT, Cudnn, CudnnError, torchs_cudnn


class WithoutHandle(Cudnn):
    handle = None

    def __init__(self):
        self._functions, self._sizes = torchs_cudnn()._functions, iter((100, 200, 300))

    def call(self, function, **arguments):
        try:
            super().call(function, **arguments)
        except CudnnError:
            if "handle" not in arguments:
                raise

    def ask(self, function, answer, **arguments):
        value = super().ask(function, answer, **arguments)
        return next(self._sizes) if answer == "sizeInBytes" else value


def main(training):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    x, z, dy = (torch.zeros(2, 3, 5, 4, dtype=torch.bfloat16).movedim(-1, 1) for _ in range(3))
    vectors = [torch.ones(4) for _ in range(4)]
    call = BatchNormCall(
        WithoutHandle(),
        BATCHNORM_SPATIAL_PERSISTENT,
        x,
        *vectors,
        training,
        0.25,
        0.125,
        z if training else None,
    )
    tensors = {name: value for name, value in {**vars(call), "dy": dy}.items() if torch.is_tensor(value)}
    print(
        json.dumps({hex(tensor.data_ptr()): name for name, tensor in tensors.items()}),
        file=sys.stderr,
        flush=True,
    )
    call.forward()
    if training:
        call.backward(dy)


if __name__ == "__main__":
    main(training=sys.argv[1] == "training")
