"""What a sweep is to measure: its plan, and what each of its paths declares."""

from msgspec import field

from bnaudit.cases.calls import CALL_KINDS
from bnaudit.cases.recipe import (
    COUNTED_RANGES,
    DENSE_LAYOUTS,
    LAYOUTS,
    MODES,
    PARAMETERS,
    PARAMS,
    RANGES,
    RANKS,
    Recipe,
)
from bnaudit.errors import InputError, unknown
from bnaudit.floats.formats import FORMATS
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.results.example import Example
from bnaudit.results.measurement import Target, Threads
from bnaudit.system.records import Record
from bnaudit.wording import joined

PRESET_NAMES = ("quick", "default", "deep")
Environment = dict[str, str]
_OF_A_FUSED_ADD = ("nan_in_z", "inf_in_dsum")
KERNEL_PREFIX = "kernel."  # of the paths that users give as kernels


class PathInfo(Record, frozen=True):
    """What a path declares, and whether it can run here: all that other processes need of it."""

    name: str
    source: str = ""  # the FILE.py:NAME or MODULE:NAME of a user's kernel
    summary: str = ""
    dtypes: tuple[str, ...] = tuple(FORMATS)
    params: tuple[str, ...] = PARAMS
    layouts: tuple[str, ...] = LAYOUTS
    modes: tuple[str, ...] = tuple(MODES)
    ranks: tuple[int, ...] = RANKS
    requires: tuple[str, ...] = ()  # of OPTIONAL_TENSORS
    usual_rank: int = 4  # that it gets the cases of its op's usual rank in, if it takes none of those
    most_elements: int | None = None  # that an interpreter can afford
    # Why its first calls failed, and what would fix that. It then gets no other.
    signature_mismatch: str = field(default="", name="misfit")
    device: str = "cpu"
    accelerated: bool = False
    fused: bool = False
    backward: bool = True
    may_decline: bool = False
    compiles: bool = False
    conventions: dict[str, bool] = {}
    unavailable: dict[str, str] = {}  # the reason, by dtype
    libraries: Environment = {}
    script: str = ""  # see bnaudit.paths.base.KernelPath
    script_arrays: str = "torch"
    ordinary_script: str = ""
    backend: str = ""
    source_digest: str = ""  # of the file that holds a user's kernel
    modules: dict[str, str] = {}  # digests by file, of the user's code that it loaded
    op: str = BATCH_NORM
    # The CALL_KINDS that it does not take, each with why. That is empty where no such call exists.
    lacks: dict[str, str] = {}
    promises: tuple[str, ...] = ()  # of PROMISES
    normalises_axis_1: bool = False  # a layer or RMS norm. Its cases have that axis last
    example: Example | None = None  # of a kernel with a reference of its own
    reference_script: str = ""  # the lines that load that

    @property
    def is_kernel(self) -> bool:
        """Whether the user gave it as a kernel, and not by a registered name."""
        return self.name.startswith(KERNEL_PREFIX)

    def why_not(self, dtype: str, params: str) -> str:
        """Why the path, by its own declaration, does not take this dtype and params; empty if it does."""
        if dtype not in self.dtypes:
            return f"it does not take {dtype} data"
        if dtype != "fp32" and params not in self.params:
            return f"it does not take {params} parameters"
        return ""

    def rules_out(self, recipe: Recipe) -> str:
        """Why the path, by its own declaration, does not take this case; empty if it does."""
        if why := self.why_not(recipe.dtype, recipe.params):
            return why
        if recipe.layout not in self.layouts:
            return f"it does not take {recipe.layout} tensors"
        return self.rules_out_call(recipe)

    def rules_out_call(self, recipe: Recipe) -> str:
        """The same, whatever the case's dtypes and layout."""
        for kind in (kind for kind in recipe.call_kinds if kind in self.lacks):
            return f"it does not take {CALL_KINDS[kind]}"
        if recipe.sequence == "after_other_mode" and not (OPS[recipe.op].has_running and self.modes[1:]):
            return "it has one mode"
        if recipe.follow_up in _OF_A_FUSED_ADD and not self.fused:
            return "it has no fused add"
        if self.example and not self.example.allows(recipe):
            return "its example has no such call"
        limits = self.call_limits
        if not limits:
            return ""
        broken = {
            "modes": recipe.mode not in self.modes,
            "ranks": recipe.rank not in self.ranks,
            "requires": not set(self.requires).isdisjoint(recipe.absent),
            "most_elements": recipe.elements > (self.most_elements or recipe.elements),
        }
        return next((words for name, words in limits.items() if broken[name]), "")

    @property
    def call_limits(self) -> dict[str, str]:
        """In words, by the field that declares each."""
        limits = {}
        if len(self.modes) < len(MODES):
            limits["modes"] = f"it takes only {MODES[self.modes[0]]} calls"
        if self.ranks != RANKS:
            limits["ranks"] = f"it takes only rank {joined([str(rank) for rank in self.ranks], 'or')}"
        if self.requires:
            needed = [f"a {name}" if name in PARAMETERS else name.replace("_", " ") for name in self.requires]
            limits["requires"] = f"it needs {joined(needed)}"
        if self.most_elements:
            limits["most_elements"] = f"it is interpreted, on at most {self.most_elements:,} elements"
        return limits

    def accepts(self, recipe: Recipe) -> bool:
        return recipe.dtype not in self.unavailable and not self.rules_out(recipe)

    def in_its_rank(self, recipe: Recipe, plan: "Plan") -> Recipe:
        """A case of the stress test as this path gets it. Shapes that the user chose stay as they are."""
        if self.example:
            fitted = self.example.fit(recipe)
            return fitted.but(shape=recipe.shape) if plan.shapes or plan.like else fitted
        return recipe if plan.shapes or plan.like else recipe.in_rank(self.usual_rank)


class Workload(Record, frozen=True):
    """The layers that a run takes of one network."""

    name: str
    summary: str
    layers: tuple[tuple[int, ...], ...]
    known_layers: int  # the distinct shapes that the network has, at its usual batch
    training: bool = True


class Plan(Record, frozen=True):
    """The choices that decide which cases a sweep measures. Shards of one sweep have equal plans."""

    dtypes: tuple[str, ...] = ("fp32", "fp16", "bf16")
    params: tuple[str, ...] = PARAMS
    ranges: tuple[str, ...] = COUNTED_RANGES
    layouts: tuple[str, ...] = LAYOUTS
    preset: str = "default"
    seed: int = 0
    threads: Threads = 1
    shapes: tuple[tuple[int, ...], ...] = ()
    like: str = ""  # a digest of the cases, where they were taken from another run
    pins_threads: bool = False  # the user named the count, so no case may choose another
    workloads: tuple[Workload, ...] = ()
    named: tuple[str, ...] = ()  # the fields above that the user chose
    op: str = BATCH_NORM
    groups: int = 0  # of a group norm, on the user's shapes; 0 for as many of 32 as divide the channels
    timed: bool = False  # the workloads are timed on the CPU too

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("dtype", self.dtypes, FORMATS),
            ("params", self.params, PARAMS),
            ("range", self.ranges, RANGES),
            ("layout", self.layouts, LAYOUTS),
            ("preset", [self.preset], PRESET_NAMES),
            ("op", [self.op], OPS),
        ):
            if not given:
                raise InputError(f"no {kind} is chosen")
            for name in given:
                if name not in known:
                    raise unknown(kind, name, known)
        for shape in (*self.shapes, *(shape for workload in self.workloads for shape in workload.layers)):
            Recipe(shape=shape)
        if self.groups and (not OPS[self.op].has_groups or not self.shapes):
            raise InputError("the number of groups is for group_norm on a shape of your own")
        for shape in self.shapes:
            Recipe(shape=shape, op=self.op, groups=self.groups or 1)
            if len(shape) < OPS[self.op].least_rank:
                raise InputError(f"{OPS[self.op].with_article} needs (N, C, ...), and {shape} has no image")

    def for_kernel(self, path: PathInfo) -> "Plan":
        """With the path's op; and with its example's dtypes, where the user has chosen none."""
        if not (example := path.example):
            return self.but(op=path.op)
        for shape in (shape for shape in self.shapes if not example.takes(shape)):
            raise InputError(f"the shape {shape} does not suit the example, whose x is {example.describe()}")
        if "fp64" in self.dtypes:
            raise InputError("a reference is analysed in float64, so it cannot judge fp64 data")
        own = {"dtypes": (example.dtype,), "params": (example.params,)}
        return self.but(op=path.op, workloads=(), **{k: v for k, v in own.items() if k not in self.named})

    def params_for(self, dtype: str) -> tuple[str, ...]:
        """The kinds of parameters for a dtype. For fp32 the two are one, and fp64 has only cast ones."""
        if dtype == "fp64":
            return tuple(p for p in self.params if p == "cast")
        return self.params[:1] if dtype == "fp32" else self.params

    def with_its_threads(self, recipe: Recipe) -> Recipe:
        """The recipe, without a thread count of its own if the user named one for every call."""
        return recipe.but(threads=0) if self.pins_threads and recipe.threads else recipe

    def workload_layouts(self, path: PathInfo) -> list[str]:
        """A network's tensors are dense, so other strides are only for a path with no dense layout."""
        layouts = [name for name in LAYOUTS if name in self.layouts and name in path.layouts]
        return [name for name in layouts if name in DENSE_LAYOUTS] or layouts

    def targets(self, path: PathInfo) -> list[Target]:
        return [
            Target(path.name, dtype, params) for dtype in self.dtypes for params in self.params_for(dtype)
        ]
