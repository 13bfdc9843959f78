"""The five normalisations. They are one formula over different axes, so each is a row of a table.

Two more rows stand for whatever a user's reference computes, on rows or on images.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import Any, Literal, NamedTuple, cast

from bnaudit.errors import InputError, listed, unknown
from bnaudit.norms.outputs import OUTPUTS, SAVED_STATISTICS

Shape = tuple[int, ...]
USUAL_GROUPS = 32


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str  # of its function in torch.nn.functional
    title: str
    over: Literal["batch", "last axis", "group", "image", "sample"]  # what shares a mean and a variance
    unit: str  # the word for those values
    arguments: tuple[str, ...]  # of that function, by our names
    modules: tuple[str, ...]  # of torch.nn
    centred: bool = True  # it subtracts the mean, and adds a bias
    usual_rank: int = 4
    article: str = "a"
    has_reference: bool = False  # a user's, in place of a formula

    @property
    def function(self) -> Callable[..., Any]:
        """PyTorch's own."""
        return cast(Callable[..., Any], getattr(import_module("torch.nn.functional"), self.name))

    @cached_property
    def has_running(self) -> bool:
        """Whether it can have running statistics, and so an eval mode."""
        return "running_mean" in self.arguments

    @cached_property
    def vectors(self) -> tuple[str, ...]:
        return tuple(n for n in ("running_mean", "running_var", "weight", "bias") if n in self.arguments)

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("weight", "bias") if self.centred else ("weight",)

    @cached_property
    def spans_batch(self) -> bool:
        """Whether a mean is taken over every sample. Otherwise each sample has statistics of its own."""
        return self.over == "batch"

    @cached_property
    def has_channels(self) -> bool:
        """Whether x is (N, C, ...). Otherwise it is rows along its last axis."""
        return self.over != "last axis"

    @property
    def has_groups(self) -> bool:
        return self.over == "group"

    @property
    def takes_empty_batch(self) -> bool:
        """PyTorch's instance norm raises on one, or without a weight leaves NaN in its running statistics."""
        return self.over != "image"

    @property
    def least_rank(self) -> int:
        return 3 if self.over == "image" else 2

    @cached_property
    def axis(self) -> int:
        """That its parameters lie along."""
        return 1 if self.has_channels else -1

    @property
    def fuses_relu(self) -> bool:
        """Whether its fused form is relu(norm(x) + z). Otherwise that is norm(x + z)."""
        return self.spans_batch

    @property
    def fusion(self) -> str:
        """The option of bnaudit.kernel that declares the fused form."""
        return "fused_add_relu" if self.fuses_relu else "fused_add"

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """Every tensor that a call may be given."""
        return "x", *self.vectors, "dy", *(("z",) if self.fuses_relu else ("z", "dsum"))

    @cache  # noqa: B019  (the ops last as long as the process)
    def outputs(self, fused: bool) -> tuple[str, ...]:
        """Every output that a complete kernel has. Each needs the input that it is named after."""
        inputs = [name for name in self.inputs if fused or name != "z"]
        lacking = {"save_mean": not self.centred, "x_plus_z": self.fuses_relu}
        return tuple(n for n, own in OUTPUTS.items() if own.input in ("", *inputs) and not lacking.get(n))

    def returns(self, fused: bool) -> dict[int, tuple[str, ...]]:
        """What a kernel may return, by the number of values."""
        own = self.outputs(fused)
        saved = tuple(name for name in SAVED_STATISTICS if name in own)
        starts = [("y",), ("y", "x_plus_z")] if "x_plus_z" in own else [("y",)]
        return {len(form): form for start in starts for form in (start, (*start, *saved))}

    def allows(self, convention: str) -> bool:
        """Whether a kernel may declare this field of `Conventions`."""
        return not (
            self.spans_batch and convention in ("rounds_before_weight", "one_plus_weight", "rounds_sum")
        )

    @property
    def with_article(self) -> str:
        return f"{self.article} {self.title}"

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]


_WITH_RUNNING = ("x", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
NORMS = {
    op.name: op
    for op in (
        Op(name="batch_norm", title="batch norm", over="batch", unit="channel", arguments=_WITH_RUNNING,
           modules=("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")),
        Op(name="layer_norm", title="layer norm", over="last axis", unit="row", usual_rank=3,
           arguments=("x", "normalized_shape", "weight", "bias", "eps"), modules=("LayerNorm",)),
        Op(name="rms_norm", title="RMS norm", over="last axis", unit="row", usual_rank=3, centred=False,
           arguments=("x", "normalized_shape", "weight", "eps"), modules=("RMSNorm",), article="an"),
        Op(name="group_norm", title="group norm", over="group", unit="group",
           arguments=("x", "num_groups", "weight", "bias", "eps"), modules=("GroupNorm",)),
        Op(name="instance_norm", title="instance norm", over="image", unit="channel", arguments=_WITH_RUNNING,
           modules=("InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"), article="an"),
    )
}  # fmt: skip
BATCH_NORM = "batch_norm"
ON_ROWS = Op(name="reference", title="custom op", over="last axis", unit="row", usual_rank=3, modules=(),
             arguments=("x", "weight", "bias", "eps"), has_reference=True)  # fmt: skip
ON_IMAGES = replace(ON_ROWS, name="reference_on_images", over="sample", unit="sample", usual_rank=4)
OPS = NORMS | {op.name: op for op in (ON_ROWS, ON_IMAGES)}


def parse_op(given: object) -> str:
    """From layer_norm, LayerNorm or layer. None stays empty."""
    if given is None or given == "":
        return ""
    if isinstance(given, list | tuple) or "," in str(given):
        raise InputError(f"a run audits one op, not {given!r}")
    spelled = re.sub(r"[-_ ]|norm$", "", str(given).lower())
    if (name := f"{spelled}_norm") not in NORMS:
        raise unknown("op", given, NORMS)
    return name


def parse_ops(given: object) -> tuple[str, ...]:
    """One or several, or "all". By default all."""
    names = listed(given) or ["all"]
    return tuple(NORMS if "all" in names else dict.fromkeys(parse_op(name) or BATCH_NORM for name in names))


def subject_of(ops: Collection[str]) -> str:
    """The word before "layer" or "call"."""
    return OPS[next(iter(ops))].title.replace(" ", "-") if len(ops) == 1 else "norm"


class Grouping(NamedTuple):
    """x as (N, G, K, S). The parameters span (G, K). Statistics are over (K, S), and N if `spans_batch`.

    A row is the values that share a mean and a variance. The methods take NumPy arrays or torch tensors.
    """

    shape: Shape
    view: tuple[int, int, int, int]
    spans_batch: bool

    @property
    def rows(self) -> int:
        return self.view[1] * (1 if self.spans_batch else self.view[0])

    @property
    def n(self) -> int:
        """The values in a row."""
        return math.prod(self.view[2:]) * (self.view[0] if self.spans_batch else 1)

    @property
    def width(self) -> int:
        """The length of the weight."""
        return self.view[1] * self.view[2]

    @property
    def terms(self) -> int:
        """Those in the gradient of one parameter."""
        return self.view[0] * self.view[3]

    @property
    def independent_axis(self) -> int:
        """The axis of x along which no row reaches."""
        return 1 if self.spans_batch else 0

    def as_rows(self, tensor: Any) -> Any:
        return self.by_parameter(tensor) if self.spans_batch else tensor.reshape(self.rows, -1)

    def from_rows(self, rows: Any) -> Any:
        return self.from_parameters(rows) if self.spans_batch else rows.reshape(self.shape)

    def by_parameter(self, tensor: Any) -> Any:
        """As (width, terms)."""
        return tensor.reshape(self.view[0], self.width, -1).swapaxes(0, 1).reshape(self.width, -1)

    def from_parameters(self, terms: Any) -> Any:
        return terms.reshape(self.width, self.view[0], -1).swapaxes(0, 1).reshape(self.shape)

    def row_of(self, index: Shape) -> int:
        """Of an element of x."""
        flat = 0
        for size, at in zip(self.shape, index, strict=True):
            flat = flat * size + at
        return index[1] if self.spans_batch else flat // self.n

    def index_of(self, row: int, place: int) -> Shape:
        """In x, of one value of a row."""
        if not self.spans_batch:
            return unravelled(row * self.n + place, self.shape)
        sample, *image = unravelled(place, (self.shape[0], *self.shape[2:]))
        return sample, row, *image


def unravelled(flat: int, shape: Shape) -> Shape:
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


@lru_cache(maxsize=4096)
def grouping(op: str, shape: Shape, groups: int = 0, training: bool = True) -> Grouping:
    """In eval an instance norm has one mean for each channel, and so is a batch norm."""
    over, image = OPS[op].over, math.prod(shape[2:])
    if over == "last axis":
        return Grouping(shape, (math.prod(shape[:-1]), 1, shape[-1], 1), False)
    count = {"group": groups, "sample": 1}.get(over, shape[1])
    return Grouping(shape, (shape[0], count, shape[1] // count, image), over == "batch" or not training)


def split(count: int, parts: int) -> Shape:
    """Sizes whose product is `count`, as even as its factors allow."""
    if parts == 1:
        return (count,)
    first = max(k for k in range(1, int(count ** (1 / parts) + 1e-9) + 1) if count % k == 0)
    return first, *split(count // first, parts - 1)


def shape_for(op: str, rows: int, n: int) -> tuple[Shape, int]:
    """A shape of the op's usual rank with so many rows of n values, and its number of groups."""
    over, samples = OPS[op].over, 2 - rows % 2 if rows > 2 else 1
    if over == "last axis":
        return (samples, rows // samples, n), 0
    if over == "batch":
        batch, *image = split(n, 3)
        return (batch, rows, *image), 0
    if over == "sample":
        return (rows, *split(n, 3)), 0
    members = max(k for k in (1, 2, 3, 4) if n % k == 0 and (k == 1 or 2 * k <= n)) if over == "group" else 1
    return (
        samples,
        rows // samples * members,
        *split(n // members, 2),
    ), rows // samples if over == "group" else 0
