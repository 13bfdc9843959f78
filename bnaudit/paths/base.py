"""How a way of computing batch norm is declared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from bnaudit.cases.case import CallSource, Case, Conventions, Outputs
from bnaudit.cases.recipe import LAYOUTS, MODES, PARAMS, RANKS
from bnaudit.errors import InputError
from bnaudit.floats.formats import FORMATS
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.paths.importing import UserCode
from bnaudit.results import PathInfo
from bnaudit.results.example import Example


def _always_available(dtype: str) -> str | None:
    return None


NO_SEQUENCES = {"sequence": "bnaudit sets each of its calls up anew"}

# In torch 2.13 on the CPU it segfaults on a channels-last x that needs no gradient.
FATAL_IN_TORCH = ("group_norm",)


@dataclass(frozen=True)
class Alternative:
    """Another path that a caller can choose with one setting. It may be the way to avoid a defect."""

    path: str
    words: str


class Reference(Protocol):
    """What a path offers that has a user's reference. bnaudit.paths.user.reference makes it."""

    example: Example

    def scorer(self, case: Case) -> Any: ...
    def source(self, case: Case) -> CallSource: ...


@dataclass(frozen=True)
class KernelPath:
    """One way to compute batch norm. It imports its framework only when run, and judges nothing.

    `run` gets a private copy of the case, already laid out in memory. It declines one with its own
    `raise NotImplementedError`. Whatever it leaves changed in that copy, but for the running statistics,
    is a fault. bnaudit.paths.torch_bridge makes a case's `sequence` and `normalized_axes`, so a path that
    does not go through it must do that itself, or list them under `lacks`.

    `script` is source text for a finding's standalone script. With `script_arrays="torch"` it defines
    `batch_norm`, with the signature of torch.nn.functional.batch_norm (and `z`, if fused), returning y or
    (y, save_mean, save_invstd). With "numpy" it defines
    `run(x, weight, bias, running_mean, running_var, dy, z, training, momentum, eps, dtype, parameter_dtype)`
    over float64 (N, C, ...) arrays and dtype names such as "bfloat16", returning a dict of outputs. Both take
    momentum in PyTorch's convention. Without it, the script calls bnaudit.
    """

    name: str
    run: Callable[[Case], Outputs]
    summary: str = ""
    dtypes: tuple[str, ...] = tuple(FORMATS)
    params: tuple[str, ...] = PARAMS
    layouts: tuple[str, ...] = LAYOUTS
    modes: tuple[str, ...] = tuple(MODES)
    ranks: tuple[int, ...] = RANKS
    requires: tuple[str, ...] = ()
    lacks: Mapping[str, str] = field(default_factory=dict)  # as in PathInfo
    promises: tuple[str, ...] = ()
    normalises_axis_1: bool = False
    most_elements: int | None = None
    device: str = "cpu"
    # Its tensors go to the device through bnaudit.paths.torch_tensors, so it takes a case with a `width`,
    # and can afford the workloads many times over.
    accelerated: bool = False
    fused: bool = False  # computes relu(BN(x) + z)
    backward: bool = True
    may_decline: bool = False  # most cases, and still pass
    conventions: Conventions = field(default_factory=Conventions)
    why_unavailable: Callable[[str], str | None] = _always_available  # given a dtype: the reason and the fix
    libraries: Callable[[], dict[str, str]] = dict  # versions and hardware; asked for only if it is available
    title: str = ""  # its name in a sentence
    alternative: Alternative | None = None
    compiles: bool = False  # each new shape is costly, so it gets few shapes and many values
    on_request: bool = False  # runs only when --path names it
    isolated: bool = False  # can take its process down, so it runs in a worker even from Python
    code: UserCode | None = None  # of a user's kernel
    redeclared: Callable[[Mapping[str, object]], "KernelPath"] | None = None  # it, with these options changed
    # What looks wrong with its signature, and the fix. It counts once a call has failed.
    signature_mismatch: str = ""
    source: str = ""
    source_digest: str = ""
    script: str = ""
    script_arrays: str = "torch"
    ordinary_script: str = ""  # `script` in the library's everyday call, which returns y alone
    backend: str = ""  # names the function, which takes any layout, where several paths run the same one

    reference: Reference | None = None  # of a user's kernel that has its own
    reference_script: str = ""

    op: str = BATCH_NORM
    in_other_op: Callable[[str], Mapping[str, Any]] | None = None  # the fields that then differ

    def for_op(self, op: str) -> "KernelPath":
        """The path that computes this op under the same name. An empty one leaves the choice to it."""
        if op in ("", self.op):
            return self
        if self.reference:
            raise InputError(f"{self.name} computes what its reference does; leave out the op")
        if OPS[op].has_reference:
            raise InputError(f"{self.name} has no reference; give it with reference= and example=")
        if self.in_other_op:
            return replace(self, op=op, **self.in_other_op(op))
        if self.redeclared:
            return self.redeclared({"op": op})
        raise InputError(f"{self.name} computes {self.op}, and not {op}")

    def info(self, dtypes: tuple[str, ...] = tuple(FORMATS)) -> PathInfo:
        """Probe the path for those of `dtypes` that it declares."""
        reasons = {dtype: self._probe(dtype) for dtype in dtypes if dtype in self.dtypes}
        return PathInfo(
            name=self.name,
            op=self.op,
            usual_rank=OPS[self.op].usual_rank,
            source=self.source,
            summary=self.summary,
            dtypes=self.dtypes,
            params=self.params,
            layouts=self.layouts,
            modes=self.modes,
            ranks=self.ranks,
            requires=self.requires,
            lacks=dict(self.lacks),
            promises=self.promises,
            normalises_axis_1=self.normalises_axis_1,
            most_elements=self.most_elements,
            device=self.device,
            accelerated=self.accelerated,
            fused=self.fused,
            backward=self.backward,
            may_decline=self.may_decline,
            compiles=self.compiles,
            script=self.script,
            script_arrays=self.script_arrays,
            ordinary_script=self.ordinary_script,
            backend=self.backend,
            example=self.reference.example if self.reference else None,
            reference_script=self.reference_script,
            source_digest=self.source_digest,
            modules=dict(self.code.digests) if self.code else {},
            conventions=self.conventions.declared(),
            unavailable={dtype: reason for dtype, reason in reasons.items() if reason},
            libraries=self.libraries() if not all(reasons.values()) else {},
        )

    def _probe(self, dtype: str) -> str | None:
        try:
            return self.why_unavailable(dtype)
        except Exception as error:  # a broken install of one library must not hide the other paths
            return f"probing it raised {type(error).__name__}: {error}"
