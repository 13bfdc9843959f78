"""What a kernel's own signature says about how to call it."""

import inspect
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from bnaudit.cases.case import SignatureError
from bnaudit.norms.ops import NORMS, OPS
from bnaudit.norms.tensor_names import recognise
from bnaudit.paths.user.declaration import Declaration

_RESULTS = ("y", "x_plus_z", "save_mean", "save_invstd", "dsum")  # and the gradient of the second
# A bare `mean` or `var` is the running one in PyTorch's order of arguments, and the batch's anywhere else.
_AS_RUNNING = {"mean": "running_mean", "var": "running_var"}
_AS_SAVED = {"mean": "save_mean", "var": "save_invstd", "save_var": "save_invstd"}
_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_of(function: Callable[..., Any]) -> Signature | None:
    import torch

    try:
        is_instance = isinstance(function, torch.nn.Module)
        return inspect.signature(function.forward if is_instance else function)  # type: ignore[attr-defined]
    except (TypeError, ValueError):  # a compiled function may have none
        return None


def binds(signature: Signature, count: int, *keywords: str) -> bool:
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _meanings(signature: Signature, bare: dict[str, str]) -> dict[str, str]:
    """Our name for each parameter, or an empty one."""
    known = {p.name: recognise(p.name) or "" for p in signature.parameters.values() if p.kind not in _STARRED}
    return {own: bare.get(name, name) for own, name in known.items()}


def _is_in_order(signature: Signature, order: tuple[str, ...]) -> bool:
    pairs = zip(_meanings(signature, _AS_RUNNING).values(), order, strict=False)
    return all(name == expected for name, expected in pairs if name in order)


def _spelled(signature: Signature) -> str:
    stars = dict(zip(_STARRED, ("*", "**"), strict=True))
    return ", ".join(stars.get(p.kind, "") + p.name for p in signature.parameters.values())  # type: ignore[call-overload]


def _check_saved(signature: Signature, declared: Declaration) -> None:
    """The forward function's third result has one meaning, which the backward one must share."""
    for own, name in _meanings(signature, {}).items():
        if name in ("var", "save_var") and not declared.conventions.saves_variance:
            raise SignatureError(
                f"its backward function takes {own}, and what the forward one saves is taken for 1/std; "
                "declare @bnaudit.kernel(saves_variance=True), or call it save_invstd"
            )
        if name == "save_invstd" and declared.conventions.saves_variance:
            raise SignatureError(
                f"its backward function takes {own}, but it saves the variance; call it save_var"
            )


def backward_arguments(
    backward: Callable[..., Any], declared: Declaration
) -> tuple[tuple[str, ...], dict[str, str]]:
    """What to pass to a backward function: by place, and by its own keywords. Raises SignatureError."""
    signature, in_order = signature_of(backward), ("dy", *OPS[declared.op].arguments)
    z = ("z",) if declared.is_fused else ()
    if signature is None:
        return in_order, dict(zip(z, z, strict=True))
    meanings, parameters = _meanings(signature, _AS_SAVED), signature.parameters.values()
    is_ordered = _is_in_order(signature, in_order)
    wants_results = not set(_meanings(signature, {"save_var": "save_invstd"}).values()).isdisjoint(_RESULTS)
    for keywords in (z, ()):
        if is_ordered and not wants_results and binds(signature, len(in_order), *keywords):
            return in_order, dict(zip(keywords, keywords, strict=True))
    _check_saved(signature, declared)
    wanted = {own: name for own, name in meanings.items() if name in (*in_order, "z", *_RESULTS)}
    strange = [
        own for own in meanings.keys() - wanted.keys() if signature.parameters[own].default is Parameter.empty
    ]
    if strange or "dy" not in wanted.values():
        raise SignatureError(
            f"its backward function takes ({_spelled(signature)}); let it take ({', '.join(in_order)}), "
            "or dy and any of those, y, save_mean and save_invstd, by name"
        )
    by_place = [p.name for p in parameters if p.kind is Parameter.POSITIONAL_ONLY and p.name in wanted]
    return tuple(wanted.pop(own) for own in by_place), wanted


def mismatch_of(function: Callable[..., Any], declared: Declaration) -> str:
    """Why the function cannot be called as declared, with the fix; empty if nothing shows."""
    import torch

    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return f"it is an autograd.Function; give {name}.apply"
    signature, fused = signature_of(function), ("z",) if declared.is_fused else ()
    op, order = OPS[declared.op], OPS[declared.op].arguments
    option = OPS[declared.op].fusion
    if signature is None:
        return ""
    if binds(signature, len(order), *fused) and _is_in_order(signature, order):
        return ""
    if isinstance(function, torch.nn.Module):
        return (
            f"it is an instance of {name}, which has one width; give the class, or a function that builds one"
        )
    if fused and binds(signature, len(order)) and _is_in_order(signature, order):
        return f"it takes no keyword z; add one, or leave out {option}"
    if binds(signature, len(order), "z") and _is_in_order(signature, order):
        return f"it needs z; declare @bnaudit.kernel({option}=True)"
    called_with = ", ".join((*order, *fused))
    meanings = _meanings(signature, _AS_RUNNING)
    named = tuple(meanings.values())
    if others := [each for each in NORMS.values() if each.arguments == named and each is not op]:
        return f'it has the signature of {others[0].title}; declare @bnaudit.kernel(op="{others[0].name}")'
    needed = [own for own in meanings if signature.parameters[own].default is Parameter.empty]
    fix = "give it those parameters, in that order"
    if needed and all(meanings[own] in (*order, *fused) for own in needed):
        passed = {own: meanings[own] for own in meanings if meanings[own] in (*order, *fused)}
        call = f"{name}({', '.join(f'{own}={meaning}' for own, meaning in passed.items())})"
        fix = f"give `lambda {called_with}: {call}`"
        if op.has_running and "running_mean" not in passed.values():
            fix += ", and declare @bnaudit.kernel(track_running_stats=False)"
        elif op.has_running and "training" not in passed.values():
            mode = "train" if "momentum" in passed.values() else "eval"
            fix += f', and declare @bnaudit.kernel(modes="{mode}")'
    return f"it takes ({_spelled(signature)}), and is called with ({called_with}); {fix}"
