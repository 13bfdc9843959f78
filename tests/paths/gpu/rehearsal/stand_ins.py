"""The GPU paths' own code on the host's doubles. Importing this patches torch, so only a rehearsal does."""

import math
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import torch
from paths.gpu.ahead_of_time import compiling_for
from paths.gpu.host_cudnn import HostCudnn
from paths.gpu.host_profiler import LossyProfiler
from paths.gpu.rehearsal.layers import REAL_SHAPE
from paths.gpu.rehearsal.ledger import Ledger

from bnaudit.paths import device_time, resolve, torch_tensors
from bnaudit.paths.builtin.cudnn import adapter
from bnaudit.paths.builtin.cudnn.library import Cudnn
from bnaudit.paths.builtin.torch_cpu import run_dispatched
from bnaudit.paths.builtin.torch_cuda import run_native
from bnaudit.paths.torch_bridge import run_callable

DEVICE = "cpu:0"  # torch copies a tensor to it as it does to a GPU
ledger, double = Ledger(), HostCudnn()
library, recorder = Cudnn(double), LossyProfiler(double.launched)
recorder.install(setattr)
device_time.REPEATS = 1
_moved = torch_tensors.moved


def counting(run, case):
    """Bytes are counted as the layer would move them at its real size."""
    shape = (case.x.shape[0], case.width or case.channels, *case.x.shape[2:])
    scale = math.prod(REAL_SHAPE.get(shape, shape)) / math.prod(shape) if case.width else 1

    def moved(tensor, device):
        ledger.add(
            "fetched" if device == "cpu" else "sent",
            tensor.nbytes * (scale if tensor.numel() > shape[1] else 1),
        )
        return _moved(tensor, device)

    sessions, records = recorder.sessions, recorder.records
    ledger.add("calls")
    try:
        with mock.patch.object(torch_tensors, "moved", moved):
            return run(case)
    finally:
        ledger.add("sessions", recorder.sessions - sessions)
        ledger.add("records", recorder.records - records)
        double.launched.clear()


def _like(name, run):
    return replace(
        resolve(name),
        run=partial(counting, partial(run, device=DEVICE)),
        summary="a stand-in on the host",
        device=DEVICE,
        why_unavailable=lambda dtype: None,
        libraries=dict,
        alternative=None,
        backend="",
        script="",
        ordinary_script="",
    )


def _wide_add_relu(x, mean, var, weight, bias, *options, z):
    wide = [t if t is None else t.double().contiguous() for t in (x, mean, var, weight, bias)]
    y = torch.relu(torch.nn.functional.batch_norm(*wide, *options) + z).to(x.dtype)
    for running, new in zip((mean, var), wide[1:3], strict=True):
        if running is not None:
            running.copy_(new)
    return y


def _triton(case, device):
    """Triton specialises each launch of the real op, and then neither compiles nor runs it."""
    import triton

    from bnaudit.paths.builtin.triton_fused import function

    def note(*, fn, key, **details):
        ledger.compiled(f"{fn.name} {key}")
        return True

    def launched_too(x, mean, var, *arguments, z):
        spare = [t if t is None else t.clone() for t in (mean, var)]
        unused = function.with_statistics(x, *spare, *arguments, z=z)[0]
        if unused.requires_grad:
            unused.grad_fn.apply(torch.empty_like(unused), None, None)
        return _wide_add_relu(x, mean, var, *arguments, z=z)

    if case.training and case.n == 1:
        raise NotImplementedError("it refuses one value per channel")
    tiling = function.Tiling.of
    with (
        compiling_for(90),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note),
        mock.patch.object(
            function.Tiling, "of", lambda shape, last: tiling(REAL_SHAPE.get(shape, shape), last)
        ),
    ):
        return run_callable(launched_too, case, device=device)


@cache
def _traced():
    def backend(graph, inputs):
        ledger.compiled(f"graph {(id(graph), [(t.dtype, t.shape, t.stride()) for t in inputs])}")
        return graph.forward

    return torch.compile(
        lambda *a: torch.nn.functional.batch_norm(*a), backend=backend, fullgraph=True, dynamic=False
    )


def _compiled(case, device):
    """Dynamo decides what is compiled anew, as it does for Inductor."""
    with torch._dynamo.config.patch(cache_size_limit=2**30, accumulated_cache_size_limit=2**30):
        return run_callable(_traced(), case, device=device)


host_spatial = _like("cudnn.spatial", partial(adapter.run_spatial, library))
host_persistent = _like("cudnn.persistent", partial(adapter.run_persistent, library))
host_fused = _like("cudnn.fused_add_relu", partial(adapter.run_fused, library))
host_native = _like("torch.cuda.native", run_native)
host_default = _like("torch.cuda.default", run_dispatched)
host_add_relu = _like("torch.cuda.add_relu", run_dispatched)
host_own_op = _like("triton.fused_add_relu", _triton)
host_compiled = _like("torch.compile.cuda", _compiled)
