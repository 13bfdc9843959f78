"""`@bnaudit.kernel`: how a user's kernel differs from torch.nn.functional.batch_norm."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, overload

from bnaudit.cases.case import Conventions
from bnaudit.cases.recipe import LAYOUTS, MODES, OPTIONAL_TENSORS, PARAMS, RANKS
from bnaudit.errors import InputError, choose, listed, unknown
from bnaudit.floats.formats import FORMATS, parse_dtypes
from bnaudit.norms.ops import OPS, parse_op
from bnaudit.results.measurement import PROMISES

Function = TypeVar("Function", bound=Callable[..., Any])
_ON_CLASS = "_bnaudit_declaration"
_OF_A_FORMULA = (
    "op", "arrays", "backward", "channel_axis", "fused_add_relu", "fused_add", "modes", "ranks", "requires",
    "track_running_stats", "normalized_axes",
)  # fmt: skip


@dataclass(frozen=True)
class Declaration:
    name: str | None = None
    op: str = ""  # or else that of the run
    device: str = "cpu"
    arrays: str = "torch"
    backward: Callable[..., Any] | None = None
    channel_axis: int | None = None  # or else the op's own
    forward_only: bool = False
    may_decline: bool = False
    fused_add_relu: bool = False
    layouts: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] = tuple(FORMATS)
    params: tuple[str, ...] = PARAMS
    modes: tuple[str, ...] | None = None
    ranks: tuple[int, ...] | None = None
    requires: tuple[str, ...] = ()
    track_running_stats: bool = True
    fused_add: bool = False
    normalized_axes: int | None = None
    promises: tuple[str, ...] = ()
    conventions: Conventions = field(default_factory=Conventions)
    reference: Callable[..., Any] | None = None
    example: Any = None

    @property
    def is_fused(self) -> bool:
        return self.fused_add_relu or self.fused_add

    @property
    def _has_eval(self) -> bool:
        return self.track_running_stats and self.modes != ("train",)

    def in_op(self, op: str) -> "Declaration":
        """Checked against the op, which may be known only once a run names it."""
        foreign = [name for name in self.conventions.declared() if not OPS[op].allows(name)]
        if self.fused_add and OPS[op].fuses_relu:
            foreign.insert(0, "fused_add")
        if foreign:
            raise InputError(f"{foreign[0]} is not for {OPS[op].title}; declare op= too")
        if self.fused_add_relu and not OPS[op].fuses_relu:
            raise InputError(f"fused_add_relu is for batch norm; for {op}(x + z), declare fused_add=True")
        if self.normalized_axes and OPS[op].has_channels:
            raise InputError(
                f"normalized_axes is for a layer or RMS norm, and not {OPS[op].title}; declare op= too"
            )
        if "bias" in self.requires and not OPS[op].centred:
            raise InputError(f"{op} has no bias")
        if "batch_invariant" in self.promises and OPS[op].spans_batch and not self._has_eval:
            raise InputError("only in eval mode can a batch norm be batch_invariant, and this one has none")
        if not OPS[op].has_running and (self.modes or "running_statistics" in self.requires):
            raise InputError(f"{op} has no modes and no running statistics")
        return replace(self, op=op)

    def with_options(self, options: Mapping[str, Any]) -> "Declaration":
        """With some options of bnaudit.kernel changed."""
        named = dict(options)
        if "momentum" in named:
            named["momentum_weights_old"] = named.pop("momentum") == "old"
        conventions = {name: named.pop(name) for name in list(named) if hasattr(Conventions, name)}
        return replace(self, **named, conventions=replace(self.conventions, **conventions))

    @property
    def axis(self) -> int:
        """That its parameters lie along."""
        return self.channel_axis or OPS[self.op].axis

    @property
    def differentiates(self) -> bool:
        return not self.forward_only and (self.arrays == "torch" or self.backward is not None)

    @property
    def layouts_of_cases(self) -> tuple[str, ...]:
        """What is contiguous as (N, ..., C) is a channels-last case."""
        if self.axis == 1 or not OPS[self.op].has_channels:
            return self.layouts or LAYOUTS
        own = self.layouts or ("contiguous",)
        return tuple(dict.fromkeys("channels_last" if name == "contiguous" else name for name in own))


class Declared:
    """A kernel with its declaration. The function itself is left alone, so it can be declared twice."""

    def __init__(self, function: Callable[..., Any], declaration: Declaration) -> None:
        self.__wrapped__ = function
        self.declaration = declaration
        self.__doc__ = function.__doc__
        if declaration.backward:
            self.backward = declaration.backward  # where a finding's script looks for it

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def taken_apart(function: Callable[..., Any]) -> tuple[Callable[..., Any], Declaration]:
    """The bare kernel, and its latest declaration."""
    if isinstance(function, Declared):
        return taken_apart(function.__wrapped__)[0], function.declaration
    own = vars(function) if isinstance(function, type) else {}
    return function, own.get(_ON_CLASS, Declaration())


def _is_being_defined(target: object) -> bool:
    """Whether a class is under a decorator. It must then stay a class, for super(Name, self) and the like."""
    if not isinstance(target, type) or target.__qualname__ != target.__name__ or _ON_CLASS in vars(target):
        return False
    return getattr(sys.modules.get(target.__module__), target.__name__, None) is not target


def check_reference(declared: Declaration) -> None:
    """What describes a formula or a signature would be ignored beside a reference, so it is refused."""
    if declared.reference is None or declared.example is None:
        raise InputError("a reference and an example go together; give both")
    plain, conventions = Declaration(), declared.conventions.declared()
    foreign = [name for name in _OF_A_FORMULA if getattr(declared, name) != getattr(plain, name)]
    for name in (*foreign, *(name for name in conventions if not name.startswith("overwrites"))):
        raise InputError(f"{name} does not go with a reference, which itself says what the kernel computes")


def _check(declared: Declaration) -> None:
    if declared.reference is not None:
        check_reference(replace(declared, example=()))
    if declared.arrays not in ("torch", "numpy"):
        raise unknown("kind of arrays", declared.arrays, ("torch", "numpy"))
    if declared.channel_axis not in (None, 1, -1):
        raise InputError(f"channel_axis is 1 or -1, not {declared.channel_axis!r}")
    if declared.normalized_axes not in (None, 1):
        raise InputError(
            f"normalized_axes is 1, or left out for any number; it is not {declared.normalized_axes!r}"
        )
    if declared.backward is not None and not callable(declared.backward):
        raise InputError(
            f"backward takes a function, not {declared.backward!r}; for none, declare forward_only=True"
        )
    if declared.backward and declared.forward_only:
        raise InputError("a kernel with backward= is not forward_only; leave out one of them")
    if declared.conventions.rounds_sum and not declared.fused_add:
        raise InputError("rounds_sum is for a kernel with fused_add=True")
    needs_them = "running_statistics" in declared.requires or "eval" in (declared.modes or ())
    if needs_them and not declared.track_running_stats:
        raise InputError(
            "with track_running_stats=False a kernel has no eval mode, and requires no statistics"
        )
    if declared.arrays == "numpy" and declared.device != "cpu":
        raise InputError("NumPy arrays are on the CPU; leave out device=, and move them inside the kernel")


def _ranks(given: object) -> tuple[int, ...]:
    names = listed(list(given) if isinstance(given, range) else given)
    return tuple(map(int, choose("rank", names, [str(rank) for rank in RANKS])))


@overload
def kernel(function: Function, /, **declared: Any) -> Function: ...
@overload
def kernel(**declared: Any) -> Callable[[Function], Function]: ...
def kernel(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    op: str | None = None,
    device: str = "cpu",
    arrays: str = "torch",
    backward: Callable[..., Any] | None = None,
    channel_axis: int | None = None,
    forward_only: bool = False,
    may_decline: bool = False,
    fused_add_relu: bool = False,
    layouts: str | Sequence[str] | None = None,
    dtypes: object = None,
    params: str | Sequence[str] | None = None,
    modes: str | Sequence[str] | None = None,
    ranks: int | Sequence[int] | None = None,
    requires: str | Sequence[str] = (),
    track_running_stats: bool = True,
    biased_running_var: bool = False,
    momentum: str = "new",
    saves_variance: bool = False,
    fused_add: bool = False,
    rounds_sum: bool = False,
    rounds_before_weight: bool = False,
    one_plus_weight: bool = False,
    bias: bool = True,
    overwrites: str | Sequence[str] = (),
    normalized_axes: int | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    reference: Callable[..., Any] | None = None,
    example: Sequence[Any] | Callable[[], Sequence[Any]] | None = None,
) -> Any:
    """Declare how a function, or a module's class, differs from PyTorch's batch norm on the CPU.

    name: report it as `kernel.NAME`, and not under the function's name.
    op: "layer_norm", "rms_norm", "group_norm" or "instance_norm", if it computes that and has its signature.
    device: where its tensors must be, such as "cuda" (which is ROCm's name too), "mps" or "xpu".
    arrays: "numpy" to take and return NumPy arrays. It then has gradients only with `backward`.
    backward: a function that returns (dx, dweight, dbias). It takes dy and then the kernel's own arguments,
        or any of those by name, and y, save_mean and save_invstd.
    channel_axis: -1 if its tensors are (N, ..., C); 1 for a layer or RMS norm over that axis.
    forward_only: it has no gradients.
    may_decline: it is meant to raise NotImplementedError on most cases, and passes on the rest.
    fused_add_relu: it takes the keyword `z` and returns relu(BN(x) + z).
    layouts: those of "contiguous", "channels_last" and "strided" that it takes.
    dtypes: the dtypes that it takes.
    params: "fp32" or "cast", if with 16-bit data it takes only such parameters.
    modes: "train" or "eval", if it has only that one.
    ranks: those of 2 to 5 that x may have.
    requires: those of "weight", "bias", "parameters" (both) and "running_statistics" that must not be None.
    track_running_stats: False if it has no running statistics, and so no eval mode.
    biased_running_var: its running variance divides by n, not by n - 1.
    momentum: "new" if its momentum weights the new statistic, as in PyTorch; "old" as in ONNX and Keras.
    saves_variance: it returns (y, mean, variance), and not (y, mean, invstd).
    bias: False if it has a weight and no bias.
    overwrites: those of "x", "z" and "dy" that it changes on purpose.
    deterministic: it fails unless identical calls give identical bits.
    batch_invariant: it fails unless a sample gets the same bits in y, whatever batch it is in.

    For a kernel with any other signature, such as a fused or quantised norm:
    reference: a function or module in plain PyTorch, with the same arguments and results.
    example: a tuple of arguments for both, or a function that returns one.

    For the ops other than batch norm:
    normalized_axes: 1 if a layer or RMS norm takes no normalized_shape of several axes.
    fused_add: it takes the keyword `z`, and returns norm(x + z), or that and x + z.
    rounds_sum: it rounds x + z to the data's format before it normalises that.
    rounds_before_weight: it rounds the normalised value to the data's format first, as Llama does.
    one_plus_weight: it multiplies by 1 + weight, as Gemma does.
    """
    if function is not None and not callable(function):
        raise InputError(f"bnaudit.kernel decorates a function, not {function!r}; its options are keywords")
    if momentum not in ("new", "old"):
        raise unknown("momentum convention", momentum, ("new", "old"))
    overwritten = choose("tensor", overwrites, ("x", "z", "dy")) if overwrites else ()
    conventions = Conventions(
        biased_running_var=biased_running_var,
        momentum_weights_old=momentum == "old",
        saves_variance=saves_variance,
        rounds_sum=rounds_sum,
        rounds_before_weight=rounds_before_weight,
        one_plus_weight=one_plus_weight,
        no_bias=not bias,
        **{f"overwrites_{name}": True for name in overwritten},
    )
    spelled_modes = ["train" if mode == "training" else mode for mode in listed(modes)]
    declaration = Declaration(
        name=name,
        device=str(device),
        arrays=arrays,
        backward=backward,
        channel_axis=channel_axis,
        forward_only=forward_only,
        may_decline=may_decline,
        fused_add_relu=fused_add_relu,
        layouts=choose("layout", layouts, LAYOUTS) if layouts else None,
        dtypes=parse_dtypes(dtypes) or tuple(FORMATS),
        params=choose("params", params, PARAMS),
        modes=choose("mode", spelled_modes, tuple(MODES)) if modes else None,
        ranks=None if ranks is None else _ranks(ranks),
        requires=choose("requirement", requires, OPTIONAL_TENSORS) if requires else (),
        track_running_stats=track_running_stats,
        op=parse_op(op),
        fused_add=fused_add,
        normalized_axes=normalized_axes,
        promises=tuple(
            name for name, made in zip(PROMISES, (deterministic, batch_invariant), strict=True) if made
        ),
        conventions=conventions,
        reference=reference,
        example=example,
    )
    _check(declaration.in_op(declaration.op) if declaration.op else declaration)

    def declare(target: Callable[..., Any]) -> Callable[..., Any]:
        if _is_being_defined(target):
            setattr(target, _ON_CLASS, declaration)
            return target
        return Declared(target, declaration)

    return declare if function is None else declare(function)
