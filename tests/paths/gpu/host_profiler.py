"""A stand-in for PyTorch's CUDA profiler, which loses records as the real one does on CUDA 13.0."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from bnaudit.paths import profiler


class LossyProfiler:
    def __init__(self, launched):
        self.launched = launched  # the list that kernels add their names to
        self.sessions = self.records = 0
        self.kept = lambda session: slice(session, None)  # one more is lost with each session

    def install(self, set_attribute):
        set_attribute(torch.cuda, "synchronize", lambda: None)
        set_attribute(
            torch.cuda, "_sleep", lambda cycles: self.launched.append("at::cuda::spin_kernel(long)")
        )
        set_attribute(torch.autograd.profiler, "profile", self._session)
        set_attribute(profiler, "_MARGIN", 0)

    @contextmanager
    def _session(self, **options):
        self.launched.clear()
        yield (session := SimpleNamespace())
        kind = {"device_type": torch.autograd.DeviceType.CUDA, "is_user_annotation": False}
        session.function_events = [
            SimpleNamespace(name=name, time_range=SimpleNamespace(start=start), **kind)
            for start, name in enumerate(self.launched[self.kept(self.sessions)])
        ]
        self.sessions += 1
        self.records += len(self.launched)
