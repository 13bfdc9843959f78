"""Where in a model an operator runs, and whose tensors it is given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnaudit.casting.dispatch import plain_name
from bnaudit.norms.ops import NORMS
from bnaudit.tracing.modules import float_tensors
from bnaudit.tracing.nested_tensors import address
from bnaudit.tracing.norm_layers import class_name

OTHER_NORMS = {op.name: op.title for op in NORMS.values() if not op.spans_batch}
OTHER_NORMS["local_response_norm"] = "local response norm"


class ModuleTracer(TorchFunctionMode):
    """Follows one run of a model, inside `following()`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.modules = dict(model.named_modules())
        self._tensors = {address(tensor): name for name, tensor in reversed(float_tensors(model).items())}
        self._stack: list[str] = []
        self._ran: set[str] = set()
        self.other_norms: dict[str, str] = {}  # by module
        self.in_other_norm = False  # torch computes instance norm with its batch-norm kernel

    @property
    def module(self) -> str:
        """The name of the innermost module that is running."""
        return self._stack[-1] if self._stack else ""

    def name_of(self, tensor: Tensor | None) -> str | None:
        """The parameter or buffer that `tensor` is, or is a view of."""
        return None if tensor is None else self._tensors.get(address(tensor))

    def has_run(self, name: str) -> bool:
        """Whether the module was called. A TorchScript one takes no hooks, so it is taken to have been."""
        return name in self._ran or isinstance(self.modules[name], torch.jit.ScriptModule)

    def kind_of(self, name: str) -> str:
        return class_name(self.modules[name])

    @contextmanager
    def following(self) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._stack.pop()

        with ExitStack() as hooks, self:
            for name, module in self.modules.items():

                def enter(*_: Any, name: str = name) -> None:
                    self._stack.append(name)
                    self._ran.add(name)

                if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        norm = OTHER_NORMS.get(plain_name(getattr(func, "__name__", "")))
        if norm:
            self.other_norms[self.module] = norm
        self.in_other_norm = norm is not None
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.in_other_norm = False
