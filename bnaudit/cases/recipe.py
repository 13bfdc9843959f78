"""Recipes: the few integers and names that stand for a whole set of input tensors."""

import math
from functools import cached_property
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from bnaudit.cases.calls import (
    EMPTY_BATCH,
    FOLLOW_UPS,
    NON_FINITE,
    RESIZING,
    SAME_CALL,
    SEQUENCES,
    SMALLER_BATCHES,
)
from bnaudit.cases.strides import CHANNEL_SLICES, element_strides
from bnaudit.errors import InputError, unknown
from bnaudit.floats.formats import FORMATS, FP32, Format
from bnaudit.norms.ops import BATCH_NORM, OPS, Grouping, grouping, shape_for, split, unravelled
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.system.records import Record
from bnaudit.wording import abridged_list, counted, joined, number

EXPANSION_VERSION = 1  # of the rule that turns a recipe into bits

RANGES = ("narrow", "typical", "wide", "extreme")
COUNTED_RANGES = RANGES[:3]
ORDINARY_RANGES = RANGES[:2]  # the values of a unit test, and of a trained network
DENSE_LAYOUTS = ("contiguous", "channels_last")
LAYOUTS = (*DENSE_LAYOUTS, "strided")
PARAMS = ("fp32", "cast")
MODES = {"train": "training", "eval": "eval"}  # each with its word in prose
RANKS = (2, 3, 4, 5)
PARAMETERS = ("weight", "bias")
OPTIONAL_TENSORS = ("parameters", *PARAMETERS, "running_statistics")  # what a call may go without

# Each axis is listed from the plainest value, which is the direction in which Hypothesis shrinks.
TYPICAL_VALUES = ("normal", "uniform", "relu", "heavy_tailed", "sparse")
OUTLIER_VALUES = ("outlier_first", "outlier_last", "outlier_anywhere")
NEARLY_EQUAL_VALUES = ("constant", "sparse")
BASIC_VALUES = (*TYPICAL_VALUES, "constant", "two_valued", "integers", "sorted", *OUTLIER_VALUES)
VALUES = (*BASIC_VALUES, "drifting")  # normal values on a slope. The grid's first series pick from the others
TYPICAL_WEIGHTS = ("initial", "normal", "absent", "uniform", "negative", "zero")
WEIGHTS = (*TYPICAL_WEIGHTS, "tiny", "large")
RUNNING = ("zero", "initial", "matching", "absent")
GRADIENTS = ("independent", "correlated", "offset", "uniform", "integers", "constant")
# The workloads' own x and dy, calibrated on ResNet-50. They are listed apart, as CHANNEL_SLICES are.
TRAINED = "trained"
OUTLIER_FEATURES = "outlier_features"  # a few places are large in every row, as in a transformer
DISTINCT_CHANNELS = 17  # of trained values. A prime, so that an index that slips by a block meets others
TENSOR_STRIDES = (
    "contiguous", "channels_last",
    "transposed", "reversed", "channels_first",  # permuted
    "stepped", "cropped",  # sliced
    "expanded", "pooled",  # stride 0 along the batch, or along the image
    "unsqueezed", "ambiguous",  # a size-1 axis has the other layout's stride
)  # fmt: skip
ALL_STRIDES = (*TENSOR_STRIDES, *CHANNEL_SLICES)  # listed apart, since stored seeds pick from the first
PARAMETER_STRIDES = ("contiguous", "stepped", "expanded")
RUNNING_STRIDES = ("contiguous", "stepped")  # the kernel writes these, so they never overlap themselves
SHARING_STRIDES = ("expanded", "pooled")
FREEZABLE = ("x", "weight", "bias", "z")
AUTOGRAD_MODES = ("enabled", "no_grad", "inference_mode")
# A recipe's fields that leave its values alone.
CALL_AXES = (
    "storage", "frozen", "autograd", "threads", "normalized_axes", "sequence", "nan_around", "follow_up",
)  # fmt: skip
MOST_THREADS = 1024

PLAIN_SHAPE = (3, 4, 5, 7)  # small, with every size different and n = 105, so that no division is exact
NARROW_ELEMENTS = 4096
TYPICAL_OFFSET = 16
TYPICAL_SCALE = 8
WIDE_SCALE = 32
GRADIENT_SCALES = (-24, 16)
SMALLEST_WIDE_EPS = 1e-12

# In words, where they are out of the ordinary.
_VALUES = {
    "constant": "a constant in each {unit}",
    "sorted": "sorted values",
    "drifting": "values that rise or fall along each {unit}",
    "sparse": "mostly equal values",
    **dict.fromkeys(OUTLIER_VALUES, "an outlier in each {unit}"),
}
_WEIGHTS = {
    "absent": "no weight",
    **{name: f"{name} weights" for name in ("negative", "zero", "tiny", "large")},
}
_FEW_VALUES = 8
_INPUTS = tuple(dict.fromkeys(name for op in OPS.values() for name in op.inputs))
_TENSORS = {"parameters": "the parameters", "running": "the running statistics"}

# What a stored recipe may hold. Past these the expansion's own arithmetic would overflow.
_LARGEST_EXPONENT = 1000
_Exponent = Annotated[int, Meta(ge=-_LARGEST_EXPONENT, le=_LARGEST_EXPONENT)]
_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Offset = Annotated[int, Meta(ge=0, le=1 << 20)]


class Strides(Record, frozen=True):
    """How each tensor lies in memory."""

    x: str = "contiguous"
    dy: str = "contiguous"
    z: str = "contiguous"
    parameters: str = "contiguous"
    running: str = "contiguous"

    @classmethod
    def uniform(cls, name: str) -> "Strides":
        return cls(name, name, name)

    def of(self, tensor: str) -> str:
        """The strides of one of a case's tensors."""
        if tensor in ("weight", "bias"):
            return self.parameters
        tensor = "dy" if tensor == "dsum" else tensor
        return self.running if tensor in RUNNING_STATISTICS else str(getattr(self, tensor))

    @property
    def layout(self) -> str:
        dense = self.x == self.dy == self.z and self.parameters == self.running == "contiguous"
        return self.x if dense and self.x in LAYOUTS else "strided"

    @property
    def sharing(self) -> "Strides":
        """Only the strides that make elements share memory, since only those change the values."""
        return Strides(**{key: name for key, name in self.fields().items() if name in SHARING_STRIDES})


class StorageOffsets(Record, frozen=True):
    """How many elements into its storage each tensor starts, as `x[1:]` does. It stays as dense as it was."""

    x: _Offset = 0
    dy: _Offset = 0
    z: _Offset = 0
    parameters: _Offset = 0
    running: _Offset = 0

    @classmethod
    def uniform(cls, offset: int) -> "StorageOffsets":
        return cls(offset, offset, offset, offset, offset)

    def of(self, tensor: str) -> int:
        """The offset of one of a case's tensors. The second of a pair has twice that of the first."""
        vectors = {
            "weight": self.parameters,
            "bias": 2 * self.parameters,
            "running_mean": self.running,
            "running_var": 2 * self.running,
            "dsum": self.dy,
        }
        return vectors[tensor] if tensor in vectors else int(getattr(self, tensor))

    def nonzero(self) -> dict[str, int]:
        return self.changed_fields()


class Recipe(Record, frozen=True, dict=True, cache_hash=True):
    """Everything that `bnaudit.inputs.expand` needs to build the same bits on any machine."""

    dtype: str = "fp32"
    params: str = "fp32"
    shape: tuple[_Count, ...] = (4, 2, 4, 4)
    values: str = "normal"
    scale: _Exponent = 0  # x is drawn with a spread of about 2**scale; `uniform` spans exactly that width
    offset: _Count = 0  # about |mean| / 2**scale
    spread: Annotated[int, Meta(ge=0, le=_LARGEST_EXPONENT)] = 0  # channels lie up to 2**spread apart
    period: _Count = 0  # each channel repeats after so many values, so a script can spell them out; 0: never
    weights: str = "normal"
    running: str = "zero"
    gradient: str = "independent"
    gradient_scale: _Exponent = 0
    training: bool = True
    eps: float = 1e-5
    momentum: float = 0.1
    strides: Strides = Strides()
    seed: int = 0
    storage: StorageOffsets = StorageOffsets()
    frozen: tuple[str, ...] = ()  # those of FREEZABLE whose gradient is not asked for
    autograd: str = "enabled"  # in any other mode the caller wants y alone
    threads: Annotated[int, Meta(ge=0, le=MOST_THREADS)] = 0  # 0 leaves the count to the run
    op: str = BATCH_NORM
    groups: _Count = 0  # of a group norm
    omitted: str = ""  # the one of PARAMETERS that is None, where the other is given
    normalized_axes: Annotated[int, Meta(ge=1, le=4)] = 1  # the call sees the last axis as so many
    sequence: str = ""  # a key of SEQUENCES
    nan_around: tuple[str, ...] = ()  # the tensors whose guard zones hold NaN
    follow_up: str = ""  # one of FOLLOW_UPS
    distinct: _Count = 0  # its samples, or a batch norm's channels, repeat after so many; 0: never

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("dtype", self.dtype, FORMATS),
            ("params", self.params, PARAMS),
            ("values", self.values, (*VALUES, TRAINED, OUTLIER_FEATURES)),
            ("op", self.op, OPS),
            ("weights", self.weights, WEIGHTS),
            ("running statistics", self.running, RUNNING),
            ("gradient", self.gradient, (*GRADIENTS, TRAINED)),
            ("strides of x", self.strides.x, ALL_STRIDES),
            ("strides of dy", self.strides.dy, ALL_STRIDES),
            ("strides of z", self.strides.z, ALL_STRIDES),
            ("strides of the parameters", self.strides.parameters, PARAMETER_STRIDES),
            ("strides of the running statistics", self.strides.running, RUNNING_STRIDES),
            ("autograd mode", self.autograd, AUTOGRAD_MODES),
            *(("frozen tensor", name, FREEZABLE) for name in self.frozen),
            *(("tensor", name, _INPUTS) for name in self.nan_around),
            ("omitted parameter", self.omitted or PARAMETERS[0], PARAMETERS),
            ("sequence", self.sequence or "repeated", SEQUENCES),
            ("follow-up", self.follow_up or SAME_CALL, FOLLOW_UPS),
        ):
            if given not in known:
                raise unknown(kind, given, known)
        if not 2 <= len(self.shape) <= 5 or min(self.shape) < 1:
            raise InputError(f"a shape needs 2 to 5 positive sizes, not {self.shape}")
        if not self.training and self.running == "absent":
            raise InputError("eval mode needs running statistics")
        if OPS[self.op].has_groups and (not self.groups or self.shape[1] % self.groups):
            raise InputError(
                f"{self.groups} groups do not divide the {self.shape[1]} channels of {self.shape}"
            )
        if not (self.training or OPS[self.op].has_running):
            raise InputError(f"{self.op} has no eval mode")
        if self.normalized_axes > 1 and OPS[self.op].has_channels:
            raise InputError(f"{self.op} has no normalized_shape")

    @cached_property
    def grouping(self) -> Grouping:
        return grouping(self.op, self.shape, self.groups, self.training)

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def parameter_format(self) -> Format:
        return FP32 if self.params == "fp32" else self.format

    @cached_property
    def channels(self) -> int:
        """The length of the weight."""
        return self.shape[OPS[self.op].axis]

    @property
    def rows(self) -> int:
        """How many means and variances it has."""
        return self.grouping.rows

    @property
    def terms(self) -> int:
        """Those in the gradient of one parameter."""
        return self.grouping.terms

    def one_copy(self) -> "Recipe":
        """The first channels or samples, where the rest repeat them."""
        is_trained = self.values == TRAINED and OPS[self.op].spans_batch
        if not (count := DISTINCT_CHANNELS if is_trained else self.distinct):
            return self
        axis, sizes = self.grouping.independent_axis, list(self.shape)
        sizes[axis] = min(sizes[axis], count)
        return self.but(shape=tuple(sizes))

    @property
    def normalized_shape(self) -> tuple[int, ...]:
        return split(self.shape[-1], self.normalized_axes)

    @property
    def called_shape(self) -> tuple[int, ...]:
        """That of x as the kernel gets it."""
        return (*self.shape[:-1], *self.normalized_shape)

    @property
    def rank(self) -> int:
        return len(self.shape) + self.normalized_axes - 1

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def n(self) -> int:
        """The number of values that share a mean and a variance."""
        return self.grouping.n

    @cached_property
    def layout(self) -> str:
        return self.strides.layout

    @property
    def mode(self) -> str:
        return "train" if self.training else "eval"

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """Those of PARAMETERS that the call is given."""
        own = () if self.weights == "absent" else OPS[self.op].parameters
        return tuple(name for name in own if name != self.omitted)

    @cached_property
    def absent(self) -> tuple[str, ...]:
        """Those of OPTIONAL_TENSORS that the call goes without."""
        op = OPS[self.op]
        lacking = tuple(name for name in op.parameters if name not in self.parameters)
        running = ("running_statistics",) if op.has_running and self.running == "absent" else ()
        return ("parameters", *lacking, *running) if lacking else running

    @property
    def non_finite_at(self) -> tuple[tuple[int, ...], ...]:
        """The elements that a follow-up makes NaN or inf: both ends of a row that has others on each side."""
        row = self.rows // 2
        return self.grouping.index_of(row, 0), self.grouping.index_of(row, self.n - 1)

    def in_rank(self, rank: int) -> "Recipe":
        """One of its op's usual rank, with the same rows and n in another. Any other stays as it is."""
        if len(self.shape) != (usual := OPS[self.op].usual_rank) or rank == usual:
            return self
        if not OPS[self.op].has_channels:
            return self.but(shape=(*split(self.rows, rank - 1), self.n))
        if rank == 2 and not OPS[self.op].spans_batch:
            return self.but(shape=(self.shape[0], self.elements // self.shape[0]))
        batch, channels, height, width = self.shape
        depth = next((d for d in range(2, math.isqrt(height) + 1) if height % d == 0), 1)
        shapes = {
            2: (self.n, channels),
            3: (batch, channels, height * width),
            5: (batch, channels, depth, height // depth, width),
        }
        return self.but(shape=shapes[rank])

    def resized(self, rows: int, n: int) -> "Recipe":
        shape, groups = shape_for(self.op, rows, n)
        return self.but(shape=shape, groups=groups)

    def like(self, shape: tuple[int, ...]) -> "Recipe":
        """With as many rows, and as long, as a batch norm has on this shape."""
        if OPS[self.op].spans_batch:
            return self.but(shape=shape)
        return self.resized(shape[1], math.prod(shape) // shape[1])

    @property
    def has_outlier(self) -> bool:
        return self.values in OUTLIER_VALUES or self.values == OUTLIER_FEATURES

    @property
    def magnitude(self) -> int:
        """About log2 of the largest channel's values."""
        return self.scale + max(self.offset - 1, 0).bit_length()

    @cached_property
    def range(self) -> str:
        """The narrowest range that holds this recipe."""
        smallest = self.scale - self.spread
        if (
            self.eps < SMALLEST_WIDE_EPS
            or not GRADIENT_SCALES[0] <= self.gradient_scale <= GRADIENT_SCALES[1]
        ):
            return "extreme"
        if self.dtype != "fp16" and (smallest < -WIDE_SCALE or self.magnitude > WIDE_SCALE):
            return "extreme"
        if not (
            (self.values in TYPICAL_VALUES or self.values in ("drifting", TRAINED))
            and self.weights in TYPICAL_WEIGHTS
            and self.offset <= TYPICAL_OFFSET
            and max(-smallest, self.scale, abs(self.gradient_scale)) <= TYPICAL_SCALE
            and 1e-5 <= self.eps <= 1e-3
            and self.gradient not in ("integers", "constant")
            and (self.training or self.running == "matching" or self._is_unit_test())
            and self.n > 1
            and not self.period
        ):
            return "wide"
        return "narrow" if self._is_unit_test() else "typical"

    def _is_unit_test(self) -> bool:
        return (
            self.values == self.weights == self.gradient == "uniform"
            and self.scale == self.offset == self.spread == self.gradient_scale == 0
            and (self.eps, self.momentum) == (1e-5, 0.1)
            and (self.running == "initial" or not OPS[self.op].has_running)
            and self.elements <= NARROW_ELEMENTS
            and self.strides == Strides.uniform(self.strides.x)
            and not (self.call_axes or self.omitted)
        )

    @cached_property
    def call_axes(self) -> tuple[str, ...]:
        """Those of CALL_AXES in which it differs from a plain call."""
        return tuple(axis for axis in CALL_AXES if getattr(self, axis) != PLAIN_CALL[axis])

    @cached_property
    def call_kinds(self) -> tuple[str, ...]:
        """Those of CALL_KINDS that it is."""
        if not (self.omitted or self.call_axes):
            return ()
        kinds = {
            "weight_alone": self.omitted == "bias" and "bias" in self.absent and self.parameters,
            "bias_alone": self.parameters == ("bias",),
            "several_axes": self.normalized_axes > 1,
            "sequence": self.sequence,
            "other_shape": self.sequence in RESIZING,
            "empty_batch": self.follow_up == EMPTY_BATCH,
            "non_finite": self.follow_up in NON_FINITE,
            "nan_around": self.nan_around,
            "smaller_batches": self.follow_up == SMALLER_BATCHES,
        }
        return tuple(kind for kind, holds in kinds.items() if holds)

    def called_plainly(self) -> "Recipe":
        return self.but(**PLAIN_CALL) if self.call_axes else self

    def values_only(self) -> "Recipe":
        """The recipe without all that leaves its values as they are."""
        return self.but(strides=self.strides.sharing, **PLAIN_CALL)

    @property
    def has_no_variance(self) -> bool:
        """Whether it trains on one value per channel, where a refusal is as right as an answer."""
        return self.training and self.n == 1

    @property
    def wants_gradients(self) -> bool:
        """Of any but z, which only a fused path gets."""
        return self.autograd == "enabled" and not {"x", *self.parameters} <= set(self.frozen)

    @property
    def may_be_refused(self) -> bool:
        """Whether PyTorch refuses it too."""
        return self.has_no_variance or (self.follow_up == EMPTY_BATCH and not OPS[self.op].takes_empty_batch)

    def but(self, **changes: Any) -> Self:
        """Changes to what its op does not have are dropped, and its groups follow its channels."""
        op = OPS.get(changes.get("op", self.op))
        if op and not op.spans_batch:
            own = self.fields() | changes
            changes["groups"] = math.gcd(own["groups"], own["shape"][1]) if op.has_groups else 0
            changes["frozen"] = tuple(name for name in own["frozen"] if name in op.inputs)
            changes["nan_around"] = tuple(name for name in own["nan_around"] if name in op.inputs)
            if not op.has_running:
                changes |= {"running": "absent", "training": True, "momentum": _DEFAULT.momentum}
                changes["strides"] = own["strides"].but(running="contiguous")
                changes["storage"] = own["storage"].but(running=0)
        return super().but(**changes)

    def describe(self, *, one_row: bool = False) -> str:
        """The input in words, leaving out what is ordinary; and its values, beside `one_row` of them."""
        op, strides = OPS[self.op], self.strides
        odd = {name: strides.of(name) for name in ("x", "dy") if strides.of(name) != "contiguous"}
        steps = [f"{name}.stride() = {element_strides(odd[name], self.shape)[0]}" for name in odd]
        steps += ["contiguous dy"] if odd.keys() == {"x"} else []
        # Those of few or equal values are a matter of chance.
        has_statistics = not one_row and self.n >= _FEW_VALUES and self.values not in NEARLY_EQUAL_VALUES
        moved = joined([_TENSORS.get(name, name) for name in self.storage.nonzero()])
        optional = (
            (self.groups, counted(self.groups, "group")),
            (not self.training, "eval mode"),
            (self.params == "cast" and self.dtype != "fp32", f"{self.dtype} parameters"),
            (self.values in _VALUES and not one_row, _VALUES.get(self.values, "").format(unit=op.unit)),
            (
                self.offset and has_statistics,
                f"|mean|/std {'up to' if self.values == TRAINED else 'about'} {self.offset:,}",
            ),
            (self.scale and has_statistics, f"std about {number(2.0**self.scale)}"),
            (self.layout == "channels_last", "channels-last"),
            (self.layout == "strided" and odd, ", ".join(steps)),
            (strides.z != "contiguous" and self.layout == "strided" and not odd, "non-contiguous z"),
            (strides.parameters != "contiguous", "non-contiguous parameters"),
            (strides.running != "contiguous", "non-contiguous running statistics"),
            (self.running == "absent" and op.has_running, "no running statistics"),
            (self.weights in _WEIGHTS, _WEIGHTS.get(self.weights, "")),
            (
                self.omitted in self.absent and self.parameters,
                f"a {joined(self.parameters)} but no {self.omitted}",
            ),
            (self.normalized_axes > 1, f"normalized_shape {self.normalized_shape}"),
            (self.gradient_scale and not one_row, f"|dy| about {number(2.0**self.gradient_scale)}"),
            (self.eps != 1e-5, f"eps {self.eps:g}"),
            (self.momentum != 0.1, f"momentum {self.momentum:g}"),
            (moved, f"a storage offset in {moved}"),
            (self.frozen, f"no gradient needed for {joined(self.frozen, 'or')}"),
            (self.autograd != "enabled", f"under {self.autograd}"),
            (self.threads, f"on {counted(self.threads, 'thread')}"),
            (self.nan_around, f"NaN in the memory around {abridged_list(self.nan_around, 2)}"),
            (self.sequence, SEQUENCES.get(self.sequence, "")),
            (self.follow_up in NON_FINITE, self._non_finite_in_words()),
        )
        shape = (0, *self.called_shape[1:]) if self.follow_up == EMPTY_BATCH else self.called_shape
        whole = f"one {op.unit} of " if one_row and self.rows > 1 else ""
        return ", ".join(
            [f"{whole}{self.dtype} x of shape {shape}", *(text for shown, text in optional if shown)]
        )

    def _non_finite_in_words(self) -> str:
        if self.follow_up not in NON_FINITE:
            return ""
        tensor, value = NON_FINITE[self.follow_up]
        places = dict.fromkeys(f"{tensor}{list(self.as_called(index))}" for index in self.non_finite_at)
        return f"{' = '.join(places)} = {'NaN' if math.isnan(value) else 'inf'}"

    def as_called(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """The index of an element of x or the weight, in the shape that the kernel gets."""
        return (*index[:-1], *unravelled(index[-1], self.normalized_shape))

    def to_json(self) -> dict[str, Any]:
        stored = self.changed_fields()
        for name, value in stored.items():
            if isinstance(value, Record):
                stored[name] = value.changed_fields()
            elif isinstance(value, tuple):
                stored[name] = list(value)
        return {"dtype": self.dtype, "params": self.params, **stored, "shape": list(self.shape)}

    @classmethod
    def from_json(cls, stored: Any) -> "Recipe":
        """Build a recipe from its JSON. Raises ValueError if `stored` is not one."""
        if isinstance(stored, dict):  # typed by hand, where 1e3 is a natural way to write an offset
            stored = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in stored.items()}
        recipe = msgspec.convert(stored, cls)
        if "shape" not in stored:
            raise ValueError("it has no shape")
        return recipe.but()


_DEFAULT = Recipe()
PLAIN_CALL: dict[str, Any] = {axis: getattr(_DEFAULT, axis) for axis in CALL_AXES}
