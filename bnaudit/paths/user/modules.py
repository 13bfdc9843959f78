"""A class or factory with the constructor of torch's own layer, as a kernel. It imports torch."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from types import ModuleType
from typing import Any

import torch

from bnaudit.cases.case import Case, SignatureError
from bnaudit.cases.recipe import RANKS
from bnaudit.norms.ops import OPS, Op
from bnaudit.norms.tensor_names import recognise
from bnaudit.paths.torch_tensors import to_torch
from bnaudit.paths.user.signatures import binds, signature_of
from bnaudit.wording import joined, one_line

_OPTIONS = ("eps", "momentum", "affine", "track_running_stats")
_PROBE_GROUPS = 2
_USUAL = dict(zip(_OPTIONS, (1e-5, 0.1, True, True), strict=True))
_COMPLAINTS = (ValueError, RuntimeError, AssertionError, IndexError)  # about a shape; any other is a slip
_PROBE_SHAPE = (3, 8, 5, 6, 7)  # every size differs, so that a wrong broadcast fails or shows


def _is_module_class(value: object) -> bool:
    while isinstance(value, partial):
        value = value.func
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _mentions_a_module(function: Callable[..., Any]) -> bool:
    function = getattr(function, "func", function)
    if not inspect.isfunction(function):
        return False
    seen = inspect.getclosurevars(function)
    values = [*seen.nonlocals.values(), *seen.globals.values()]
    for _ in range(2):  # as in torch.nn.BatchNorm2d
        homes = [vars(value) for value in values if isinstance(value, ModuleType)]
        values += [home[name] for home in homes for name in function.__code__.co_names if name in home]
    return any(map(_is_module_class, values))


def order_of_sizes(build: Callable[..., Any], op: Op) -> int:
    """-1 for a group norm whose constructor takes the channels before the groups."""
    signature = signature_of(build)
    names = list(signature.parameters)[1:2] if signature and op.has_groups else []
    return -1 if any("group" in name for name in names) else 1


def bias_keyword(build: Callable[..., Any]) -> str:
    signature = signature_of(build)
    return "use_bias" if signature and "use_bias" in signature.parameters else "bias"


def _sizes(build: Callable[..., Any], op: Op) -> tuple[int, ...]:
    """The constructor's first arguments, for a probe."""
    sizes = (_PROBE_GROUPS, _PROBE_SHAPE[1]) if op.has_groups else (_PROBE_SHAPE[1],)
    return sizes[:: order_of_sizes(build, op)]


def builds_modules(function: Callable[..., Any], op: Op) -> bool:
    """A plain function is tried with a width, but never one that may be a kernel and nothing else."""
    if _is_module_class(function):
        return True
    signature, options, sizes = signature_of(function), _usual_options(function, op), _sizes(function, op)
    if (
        signature is None
        or isinstance(function, torch.nn.Module)
        or not binds(signature, len(sizes), *options)
    ):
        return False
    if binds(signature, len(op.arguments)) and not _mentions_a_module(function):
        return False
    for chosen in ({}, options):
        with suppress(Exception):
            return isinstance(function(*sizes, **chosen), torch.nn.Module)
    return False


def _usual_options(build: Callable[..., Any], op: Op) -> dict[str, object]:
    return {keyword: _USUAL[name] for name, keyword in _keywords(build, op).items()}


def _keywords(build: Callable[..., Any], op: Op) -> dict[str, str]:
    """The constructor's keyword for each of the options of torch's own layer that it takes."""
    signature = signature_of(build)
    parameters = list(signature.parameters.values()) if signature else []
    torchs = {name: name for name in _OPTIONS if op.has_running or name in ("eps", "affine")}
    torchs["affine"] = "elementwise_affine" if not op.has_channels else "affine"
    own = {recognise(p.name) or p.name.removeprefix("elementwise_"): p.name for p in parameters[1:]}
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
    return {name: own.get(name, keyword) for name, keyword in torchs.items() if name in own or takes_any}


def _places(layer: torch.nn.Module, op: Op) -> dict[str, str]:
    """Where the layer keeps each of its vectors: as a parameter, a buffer or a plain attribute."""
    attributes = (
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in layer.named_modules()
        for name, value in vars(module).items()
        if torch.is_tensor(value)
    )
    held = [*dict(layer.named_parameters()), *dict(layer.named_buffers()), *attributes]
    bare = {"mean": "running_mean", "var": "running_var"}
    meanings = {place: bare.get(name := recognise(place) or "", name) for place in held}
    found = {name: [place for place in held if meanings[place] == name] for name in op.vectors}
    found = {name: places for name, places in found.items() if places or name != "bias"}
    if unclear := [name for name, places in found.items() if len(places) != 1]:
        raise SignatureError(
            f"the layer must hold exactly one {joined(unclear)}, and it holds {joined(held) or 'no tensor'}; "
            f"use nn.{op.modules[-1]}'s names, give a function like F.{op.name}, or name another op"
        )
    return {name: places[0] for name, places in found.items()}


def _built(build: Callable[..., Any], op: Op) -> torch.nn.Module:
    signature, options = signature_of(build), _usual_options(build, op)
    first = next(iter(signature.parameters.values()), None) if signature else None
    if first and (first.kind is Parameter.KEYWORD_ONLY or recognise(first.name) in _OPTIONS):
        argument = f"the keyword {first.name}" if first.kind is Parameter.KEYWORD_ONLY else first.name
        raise SignatureError(
            f"its first argument is {argument}; "
            "give `lambda width, **options: ...`, or for a lazy layer the class that it becomes"
        )
    try:
        layer: torch.nn.Module = build(*_sizes(build, op), **options)
    except Exception as error:
        call = ", ".join(
            [*map(str, _sizes(build, op)), *(f"{key}={value}" for key, value in options.items())]
        )
        raise SignatureError(
            f"building it with ({call}) raised {one_line(error)}; "
            "bind its other arguments with functools.partial, or give a function that builds it"
        ) from error
    if isinstance(layer, torch.jit.ScriptModule):
        raise SignatureError(
            f"it builds a TorchScript module; give the class, or a function like F.{op.name}"
        )
    return layer


def _lacks(build: Callable[..., Any], op: Op) -> Iterator[str]:
    def built(*sizes: object, **options: object) -> torch.nn.Module | None:
        with suppress(Exception):
            layer: torch.nn.Module = build(*sizes, **_usual_options(build, op), **options)
            return layer
        return None

    yield "bias_alone"
    without_bias = built(*_sizes(build, op), **{bias_keyword(build): False})
    if without_bias is None or "bias" in _places(without_bias, op):
        yield "weight_alone"
    if getattr(built(_PROBE_SHAPE[:2]), "normalized_shape", None) != _PROBE_SHAPE[:2]:
        yield "several_axes"


@torch.no_grad()
def takes_only_axis_1(build: Callable[..., Any], op: Op, device: str) -> bool:
    def takes(shape: tuple[int, ...]) -> bool:
        with suppress(Exception):
            return bool(_built(build, op).to(device)(torch.ones(shape, device=device)).shape == shape)
        return False

    batch, width, *image = _PROBE_SHAPE[:4]
    is_last = any(takes((*(batch, *image)[:rank], width)) for rank in (2, 1, 3))
    return not is_last and any(takes(_PROBE_SHAPE[:rank]) for rank in (4, 3, 5))


@dataclass(frozen=True)
class Layer:
    """What one instance shows of all."""

    keywords: dict[str, str]
    places: dict[str, str]
    requires: tuple[str, ...]
    constant: tuple[str, ...]  # those of weight and bias that are no parameters
    is_frozen: bool  # it has no training mode
    fixed: dict[str, float | None]  # the values of eps and momentum, where the constructor takes none
    lacks: tuple[str, ...]  # the CALL_KINDS for which no instance can be built

    @classmethod
    def of(cls, build: Callable[..., Any], op: Op) -> "Layer":
        """Raises SignatureError."""
        keywords, layer = _keywords(build, op), _built(build, op)
        places, parameters = _places(layer, op), dict(layer.named_parameters())
        constant = tuple(n for n in ("weight", "bias") if n in places and places[n] not in parameters)
        attributes = (pair for module in layer.modules() for pair in vars(module).items())
        own = {recognise(key.removeprefix("variance_")): value for key, value in attributes}
        fixed = {
            name: own.get(name, _USUAL[name])
            for name in _OPTIONS[:2]
            if name in op.arguments and name not in keywords
        }
        switches = {"parameters": "affine"} | (
            {"running_statistics": "track_running_stats"} if op.has_running else {}
        )
        requires = tuple(name for name, option in switches.items() if option not in keywords)
        layer.train()
        learns = "momentum" in own or any(parameter.requires_grad for parameter in parameters.values())
        return cls(
            keywords,
            places,
            requires,
            constant,
            not (layer.training and learns),
            fixed,
            tuple(_lacks(build, op)),
        )

    def why_not(self, case: Case, momentum: float) -> str:
        """Why no instance can be built for the case; empty if one can."""
        wanted = {"eps": case.eps} | ({"momentum": momentum} if case.training else {})
        for name, value in wanted.items():
            if (own := self.fixed.get(name, value)) is None or abs(own - value) > 1e-12 * abs(value):
                return f"its constructor takes no {name}, which is {own}"
        return ""


class RankProbe:
    """Which ranks a layer takes. Some raise on the others, and some broadcast to another shape."""

    def __init__(self, new_kernel: Callable[[], Callable[..., Any]], device: str) -> None:
        self._new_kernel, self._device = new_kernel, device
        self._refusals: dict[object, str] = {}

    def why_not(self, case: Case) -> str:
        """Empty too if it fails at every rank, which is no refusal."""
        if not (why := self._refusal(case, case.x.ndim)):
            return ""
        takes_another = any(not self._refusal(case, rank) for rank in reversed(RANKS))
        return f"it refuses tensors of rank {case.x.ndim}: {why}" if takes_another else ""

    def _refusal(self, case: Case, rank: int) -> str:
        vector = next((t for t in (case.weight, case.running_mean) if t is not None), case.x)
        key = rank, case.x.dtype, vector.dtype, case.training, case.layout == "channels_last"
        if key not in self._refusals:
            self._refusals[key] = self._try(case, rank, to_torch(vector).dtype)
        return self._refusals[key]

    @torch.no_grad()
    def _try(self, case: Case, rank: int, of_vectors: torch.dtype) -> str:
        op, x = (
            OPS[case.op],
            torch.ones(_PROBE_SHAPE[:rank], dtype=to_torch(case.x).dtype, device=self._device),
        )
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if case.layout == "channels_last" else x
        known = {name: x.new_ones(x.shape[op.axis], dtype=of_vectors) for name in op.vectors} | {"x": x}
        options = _USUAL | {
            "training": case.training,
            "normalized_shape": x.shape[-1:],
            "num_groups": _PROBE_GROUPS,
        }
        try:
            y = self._new_kernel()(
                *map((options | known).get, op.arguments), **({} if case.z is None else {"z": x})
            )
        except Exception as error:
            return one_line(error) if isinstance(error, _COMPLAINTS) else ""
        is_reshaped = torch.is_tensor(y) and y.shape != x.shape
        return f"it turns the shape {tuple(x.shape)} into {tuple(y.shape)}" if is_reshaped else ""
