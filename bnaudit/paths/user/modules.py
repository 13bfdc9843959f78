"""A class or factory with nn.BatchNorm2d's constructor, as a kernel. It imports torch."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from types import ModuleType
from typing import Any

import torch

from bnaudit.aliases import recognise
from bnaudit.case import Case, MisfitError
from bnaudit.paths.torch_tensors import to_torch
from bnaudit.paths.user.signatures import ARGUMENTS, binds, signature_of
from bnaudit.recipe import RANKS
from bnaudit.wording import joined, one_line

_OPTIONS = ("eps", "momentum", "affine", "track_running_stats")
_VECTORS = ARGUMENTS[1:5]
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


def builds_modules(function: Callable[..., Any]) -> bool:
    """A plain function is tried with a width, but never one that may be a kernel and nothing else."""
    if _is_module_class(function):
        return True
    signature, options = signature_of(function), _usual_options(function)
    if signature is None or isinstance(function, torch.nn.Module) or not binds(signature, 1, *options):
        return False
    if binds(signature, len(ARGUMENTS)) and not _mentions_a_module(function):
        return False
    for chosen in ({}, options):
        with suppress(Exception):
            return isinstance(function(_PROBE_SHAPE[1], **chosen), torch.nn.Module)
    return False


def _usual_options(build: Callable[..., Any]) -> dict[str, object]:
    return {keyword: _USUAL[name] for name, keyword in _keywords(build).items()}


def _keywords(build: Callable[..., Any]) -> dict[str, str]:
    """The constructor's keyword for each of nn.BatchNorm2d's options that it takes."""
    signature = signature_of(build)
    parameters = list(signature.parameters.values()) if signature else []
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
    own = {recognise(p.name) or p.name: p.name for p in parameters[1:]}
    return {name: own.get(name, name) for name in _OPTIONS if name in own or takes_any}


def _places(layer: torch.nn.Module) -> tuple[str, ...]:
    """Where the layer keeps each of the four vectors: as a parameter, a buffer or a plain attribute."""
    attributes = (
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in layer.named_modules()
        for name, value in vars(module).items()
        if torch.is_tensor(value)
    )
    held = [*dict(layer.named_parameters()), *dict(layer.named_buffers()), *attributes]
    bare = {"mean": "running_mean", "var": "running_var"}
    meanings = {place: bare.get(name := recognise(place) or "", name) for place in held}
    found = {name: [place for place in held if meanings[place] == name] for name in _VECTORS}
    if unclear := [name for name, places in found.items() if len(places) != 1]:
        raise MisfitError(
            f"the layer must hold exactly one {joined(unclear)}, and it holds {joined(held) or 'no tensor'}; "
            "use nn.BatchNorm2d's names, or give a function like F.batch_norm"
        )
    return tuple(places[0] for places in found.values())


def _built(build: Callable[..., Any]) -> torch.nn.Module:
    signature, options = signature_of(build), _usual_options(build)
    first = next(iter(signature.parameters.values()), None) if signature else None
    if first and (first.kind is Parameter.KEYWORD_ONLY or recognise(first.name) in _OPTIONS):
        raise MisfitError(
            f"its first argument is {'the keyword ' * (first.kind is Parameter.KEYWORD_ONLY)}{first.name}; "
            "give `lambda width, **options: ...`, or for a lazy layer the class that it becomes"
        )
    try:
        layer: torch.nn.Module = build(_PROBE_SHAPE[1], **options)
    except Exception as error:
        call = ", ".join([str(_PROBE_SHAPE[1]), *(f"{key}={value}" for key, value in options.items())])
        raise MisfitError(
            f"building it with ({call}) raised {one_line(error)}; "
            "bind its other arguments with functools.partial, or give a function that builds it"
        ) from error
    if isinstance(layer, torch.jit.ScriptModule):
        raise MisfitError("it builds a TorchScript module; give the class, or a function like F.batch_norm")
    return layer


@dataclass(frozen=True)
class Layer:
    """What one instance shows of all."""

    keywords: dict[str, str]
    places: tuple[str, ...]
    constant: tuple[str, ...]  # those of weight and bias that are no parameters
    is_frozen: bool  # it has no training mode
    fixed: dict[str, float | None]  # the values of eps and momentum, where the constructor takes none

    @classmethod
    def of(cls, build: Callable[..., Any]) -> "Layer":
        """Raises MisfitError."""
        keywords, layer = _keywords(build), _built(build)
        places, parameters = _places(layer), dict(layer.named_parameters())
        constant = tuple(
            name for name, at in zip(_VECTORS[2:], places[2:], strict=True) if at not in parameters
        )
        own = {recognise(key): value for m in layer.modules() for key, value in vars(m).items()}
        fixed = {name: own.get(name, _USUAL[name]) for name in _OPTIONS[:2] if name not in keywords}
        layer.train()
        learns = "momentum" in own or any(parameter.requires_grad for parameter in parameters.values())
        return cls(keywords, places, constant, not (layer.training and learns), fixed)

    @property
    def requires(self) -> tuple[str, ...]:
        switches = {"parameters": "affine", "running_statistics": "track_running_stats"}
        return tuple(name for name, option in switches.items() if option not in self.keywords)

    def why_not(self, case: Case, momentum: float) -> str:
        """Why no instance can be built for the case; empty if one can."""
        wanted = {"eps": case.eps} | ({"momentum": momentum} if case.training else {})
        for name, value in wanted.items():
            if (own := self.fixed.get(name, value)) is None or abs(own - value) > 1e-12 * abs(value):
                return f"its constructor takes no {name}, which is {own}"
        return ""


class RankProbe:
    """Which ranks a layer takes. Some raise on the others, and some broadcast to another shape."""

    def __init__(self, batch_norm: Callable[..., Any], device: str, is_fused: bool) -> None:
        self._batch_norm, self._device, self._is_fused = batch_norm, device, is_fused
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
            self._refusals[key] = self._try(rank, to_torch(case.x).dtype, to_torch(vector).dtype, *key[3:])
        return self._refusals[key]

    @torch.no_grad()
    def _try(self, rank: int, dtype: torch.dtype, of_vectors: torch.dtype, training: bool, last: bool) -> str:
        x = torch.ones(_PROBE_SHAPE[:rank], dtype=dtype, device=self._device)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
        vectors = (x.new_ones(x.shape[1], dtype=of_vectors) for _ in _VECTORS)
        try:
            y = self._batch_norm(x, *vectors, training, 0.1, 1e-5, **({"z": x} if self._is_fused else {}))
        except Exception as error:
            return one_line(error) if isinstance(error, _COMPLAINTS) else ""
        is_reshaped = torch.is_tensor(y) and y.shape != x.shape
        return f"it turns the shape {tuple(x.shape)} into {tuple(y.shape)}" if is_reshaped else ""
