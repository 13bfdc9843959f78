"""The C batch norm beside this file, with no torch code. Set CFLAGS=-DSUM=float to give it a fault.

bnaudit sweep --kernel examples/c/through_ctypes.py:batch_norm --preset quick
"""

import math
import os
import subprocess
import tempfile
from ctypes import CDLL, c_double, c_size_t
from pathlib import Path

import numpy as np

import bnaudit

with tempfile.TemporaryDirectory() as folder:
    source, flags = Path(__file__).with_name("batch_norm.c"), os.environ.get("CFLAGS", "").split()
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", *flags, "-o", f"{folder}/bn.so", source, "-lm"], check=True
    )
    library = CDLL(f"{folder}/bn.so")


def call(function, x, training, scalars, *arrays):
    sizes, pointers = (*x.shape[:2], math.prod(x.shape[2:])), (a if a is None else a.ctypes for a in arrays)
    function(*map(c_size_t, sizes), training, *map(c_double, scalars), *pointers)


def backward(dy, x, running_mean, running_var, weight, training, eps):
    gradients = np.empty_like(x), *np.empty((2, x.shape[1]), x.dtype)
    call(library.backward, x, training, [eps], dy, x, running_mean, running_var, weight, *gradients)
    return gradients


@bnaudit.kernel(arrays="numpy", backward=backward, dtypes="fp32", layouts="contiguous")
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    y = np.empty_like(x)
    call(library.forward, x, training, [eps, momentum], x, running_mean, running_var, weight, bias, y)
    return y
