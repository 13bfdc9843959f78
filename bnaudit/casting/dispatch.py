"""Seeing each operator that torch runs, beneath autograd and autocast."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Interceptor(TorchDispatchMode):
    """Inside `with`, a subclass's `__torch_dispatch__` gets every operator that this thread runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


def operator_name(func: Any) -> str:
    """The operator's name: `add` for aten.add.Tensor."""
    return str(func.overloadpacket.__name__)


def named_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in func._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


_OPERATOR_METHODS = {
    f"{prefix}{method}": name
    for method, name in (*((n, n) for n in ("add", "sub", "mul", "div", "matmul", "pow")), ("truediv", "div"))
    for prefix in ("", "i", "r")
}


def plain_name(name: str) -> str:
    """An operator's plain name: `add` for add_, __iadd__ and add.Tensor."""
    stripped = name.partition(".")[0].strip("_")
    return _OPERATOR_METHODS.get(stripped, stripped)
