"""The fixed grid: the cases behind a sweep's statistics and plots. docs/how-it-works.md describes it."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, product
from typing import Any, TypeVar

from bnaudit.cases import recipe as axes
from bnaudit.cases.calls import SMALLER_BATCHES
from bnaudit.cases.recipe import PLAIN_SHAPE, Recipe, Strides
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs import call_options, further_calls, huge_cases, other_ops, picking, shapes
from bnaudit.inputs.presets import PRESETS, Preset
from bnaudit.inputs.production_cases import dispatch_cases, other_strides
from bnaudit.inputs.shapes import Shape
from bnaudit.norms.ops import OPS
from bnaudit.results import PathInfo, Plan

T = TypeVar("T")

_SEEDS = 1_000_000
_LARGEST_STRIDED = 300_000  # elements, in the series of sizes and calls


@dataclass(frozen=True)
class GridPoint:
    """One set of values, in one or more layouts."""

    series: str
    recipes: tuple[Recipe, ...]


def scales(dtype: str) -> range:
    """The exponents of the wide range, less the headroom that the tails of x need."""
    return range(-24, 14) if dtype == "fp16" else range(-axes.WIDE_SCALE, axes.WIDE_SCALE + 1)


def largest_offset_exponent(dtype: str) -> int:
    """log2 of the largest |mean|/std: a little past where the format has no digits left for the spread."""
    return FORMATS[dtype].precision + 2


def fitted(recipe: Recipe) -> Recipe:
    """The recipe, with its scale moved so that its values stay inside the wide range."""
    exponents = scales(recipe.dtype)
    headroom = max(recipe.magnitude - recipe.scale, 8 if recipe.has_outlier else 0)
    lowest = exponents[0] + (0 if recipe.dtype == "fp16" else recipe.spread)
    return recipe.but(scale=max(min(recipe.scale, exponents[-1] - headroom), lowest))


def _offsets(dtype: str, step: int) -> list[int]:
    top = largest_offset_exponent(dtype)
    step *= 1 + top // 20 + top // 40  # the wider formats have far more powers of two to cross
    return sorted(
        {0, 4, 16, *(1 << exponent for exponent in range(top, 4, -step))} | {1 << (top - 1) // 2, 256}
    )


def _narrow(plain: Recipe) -> Iterator[Recipe]:
    unit_test = plain.but(values="uniform", weights="uniform", gradient="uniform", running="initial")
    for shape, training in product(shapes.UNIT_TEST, (True, False)):
        yield unit_test.but(shape=shape, training=training)


def _map(plain: Recipe, preset: Preset, map_shapes: Sequence[Shape]) -> Iterator[Recipe]:
    for shape, offset in product(map_shapes, _offsets(plain.dtype, preset.offset_step)):
        yield fitted(plain.but(shape=shape, offset=offset))


def _magnitudes(plain: Recipe, preset: Preset, magnitude_shapes: Sequence[Shape]) -> Iterator[Recipe]:
    wide = scales(plain.dtype)
    exponents = {wide[0], wide[-1], *(e for e in wide if e % preset.scale_step == 0)}
    if plain.dtype == "fp16":
        exponents |= {-14, 10}
    else:
        exponents |= {-132, -126, -96, -64, -48, 48, 60, 64, 96, 124}
    for shape, scale in product(magnitude_shapes, sorted(exponents)):
        yield plain.but(shape=shape, scale=scale)


def _one_axis_at_a_time(plain: Recipe) -> Iterator[Recipe]:
    """Each value of each axis, alone and with what it takes to show."""
    wide = scales(plain.dtype)
    evaluating = plain.but(training=False, running="matching")
    far = 1 << min(FORMATS[plain.dtype].precision - 1, 12)
    changes: list[dict[str, Any]] = [
        *({"values": values, "offset": offset} for values in axes.BASIC_VALUES for offset in (0, far)),
        *({"weights": weights} for weights in axes.WEIGHTS),
        *({"running": running, "momentum": m} for running in axes.RUNNING for m in (0.1, 0.7)),
        *({"momentum": momentum, "running": "matching"} for momentum in (0.0, 0.01, 1.0)),
        *({"gradient": gradient} for gradient in axes.GRADIENTS),
        *({"gradient_scale": e, "scale": s} for e in (-20, -8, 8, 13) for s in (-6, 0, 8)),
        *({"eps": eps, "scale": s} for eps in (1e-12, 1e-7, 1e-3, 0.1) for s in (-20, -12, -6, 0)),
        *({"spread": spread, "scale": spread // 2} for spread in (4, 16)),
    ]
    yield from (fitted(plain.but(**change)) for change in changes)
    changes = [
        *({"offset": offset} for offset in (0, 16, far)),
        *({"scale": scale} for scale in (wide[0], -8, 7, wide[-1])),
        *({"scale": -8, "eps": eps} for eps in (1e-12, 1e-3)),
        *({"weights": weights} for weights in ("absent", "negative", "tiny")),
        *({"running": running} for running in ("zero", "initial")),
    ]
    yield from (fitted(evaluating.but(**change)) for change in changes)
    if plain.dtype != "fp16":
        yield from (
            plain.but(scale=-70, eps=1e-42),
            plain.but(gradient_scale=-128),
            plain.but(gradient_scale=120),
        )


def _odd_shapes(plain: Recipe) -> Iterator[Recipe]:
    for index, shape in enumerate(shapes.ODD):
        yield plain.but(shape=shape, offset=2, gradient="offset")
        if index % 3 == 0 or shape[1] > 60:
            yield plain.but(shape=shape, training=False, running="matching", offset=2)
    for shape in shapes.ONE_VALUE:
        yield from (plain.but(shape=shape), plain.but(shape=shape, training=False, running="matching"))


def _long_reductions(plain: Recipe, shape: Shape) -> Iterator[Recipe]:
    long = plain.but(shape=shape)
    yield from (
        long.but(values="relu", gradient="offset"),
        long.but(values="constant", offset=100, gradient="constant"),
    )
    yield from (long.but(values=values) for values in ("outlier_first", "outlier_last"))
    yield long.but(values="sorted", gradient="correlated")


def _mixed(plain: Recipe, count: int) -> Iterator[Recipe]:
    """Several axes at once, for the faults that need a coincidence."""
    for index in range(count):
        yield _mixture(plain, index)


def _mixture(plain: Recipe, index: int) -> Recipe:
    def pick(axis: str, options: Sequence[T]) -> T:
        return picking.pick(options, plain.seed, index, axis)

    typical, training = index % 3 == 0, index % 5 != 4
    running = (
        "matching" if typical and not training else pick("running", axes.RUNNING[: 4 if training else 3])
    )
    offset_exponent = pick("offset", range(5 if typical else largest_offset_exponent(plain.dtype)))
    return fitted(
        plain.but(
            shape=pick("shape", shapes.ODD),
            values=pick("values", axes.TYPICAL_VALUES if typical else axes.BASIC_VALUES),
            scale=pick("scale", range(-4, 9) if typical else scales(plain.dtype)),
            offset=pick("centred", (0, 1, 1)) << offset_exponent,
            spread=pick("spread", (0, 0, 4) if typical else (0, 0, 4, 12)),
            weights=pick("weights", axes.TYPICAL_WEIGHTS if typical else axes.WEIGHTS),
            running=running,
            gradient=pick("gradient", axes.GRADIENTS[: 4 if typical else None]),
            gradient_scale=pick("gradient scale", (0, 0, -8, 8) if typical else (0, 0, -20, -8, 8, 12)),
            training=training,
            eps=pick("eps", (1e-5, 1e-5, 1e-3) if typical else (1e-5, 1e-12, 1e-8, 1e-3, 0.1)),
            momentum=pick("momentum", (0.1, 0.1, 0.0, 0.01, 0.5, 0.9, 1.0)),
        )
    )


def _stride_mixes(plain: Recipe, rounds: int) -> Iterator[Recipe]:
    """Every pairing of the strides of x and dy, and the look-alike layouts on every kind of size-1 axis."""
    for turn, (x, dy) in product(range(rounds), product(axes.TENSOR_STRIDES, repeat=2)):
        words = plain.seed, turn, x, dy
        z = picking.pick(axes.TENSOR_STRIDES, *words, "z")
        shape = picking.pick(shapes.STRIDED, *words) if turn else PLAIN_SHAPE
        yield plain.but(shape=shape, strides=Strides(x, dy, z), training=turn % 3 != 2, running="matching")
    for x, shape in product(axes.TENSOR_STRIDES, (PLAIN_SHAPE, shapes.STRIDED[0])):
        yield plain.but(shape=shape, strides=Strides(x), training=False, running="matching")
    look_alikes = ("contiguous", "channels_last", "unsqueezed", "ambiguous")
    for shape, x, dy in product(shapes.SIZE_ONE_AXIS, look_alikes, look_alikes):
        yield plain.but(shape=shape, strides=Strides(x, dy, dy))
    vectors = product(look_alikes[:2], axes.PARAMETER_STRIDES, axes.RUNNING_STRIDES, (True, False))
    for x, parameters, running, training in vectors:
        yield plain.but(strides=Strides(x, x, x, parameters, running), training=training, running="matching")


def _resnet(plain: Recipe, cut: int) -> Iterator[Recipe]:
    for index, (batch, channels, *image) in enumerate(shapes.resnet50()):
        cut_down = plain.but(shape=(batch, max(channels // cut, 4), *image), weights="initial", spread=2)
        yield cut_down.but(offset=(1, 4, 14)[index % 3], gradient="correlated")
        yield cut_down.but(values="relu", running="matching", training=index % 3 != 2)


def _own_shapes(plain: Recipe, shape: Shape, preset: Preset) -> Iterator[tuple[str, Recipe]]:
    plain = plain.but(shape=shape)
    if plain.elements <= axes.NARROW_ELEMENTS:
        yield from (("narrow", recipe.but(shape=shape)) for recipe in list(_narrow(plain))[:2])
    yield from (("map", recipe) for recipe in _map(plain, preset, [shape]))
    wide = scales(plain.dtype)
    exponents = (wide[0], -8, 0, 8, wide[-1], *(() if plain.dtype == "fp16" else (64,)))
    yield from (("magnitude", plain.but(scale=scale)) for scale in exponents)
    yield from (("cover", recipe) for recipe in _long_reductions(plain, shape))
    yield "cover", plain.but(training=False, running="matching", offset=4)


def _values(plain: Recipe, plan: Plan) -> Iterator[tuple[str, Recipe]]:
    preset = PRESETS[plan.preset]
    if plan.shapes:
        for shape in plan.shapes:
            yield from _own_shapes(plain, shape, preset)
        return
    is_quick = not preset.resnet_channel_cut
    # The same sums serve both kinds of parameters, so the default preset has the longest for one kind only.
    is_brief = is_quick or (plan.preset == "default" and plain.parameter_format.itemsize == 2)
    series: dict[str, list[Iterable[Recipe]]] = {
        "narrow": [_narrow(plain)],
        "map": [_map(plain, preset, preset.map_shapes)],
        "magnitude": [_magnitudes(plain, preset, shapes.MAGNITUDE[: 1 if is_quick else None])],
        "cover": [
            _one_axis_at_a_time(plain),
            _odd_shapes(plain),
            _mixed(plain, preset.mixed_cases),
            _long_reductions(plain, shapes.RAGGED_LONG),
            islice(_long_reductions(plain, shapes.RAGGED_LONGER), 1 if is_brief else None),
            [] if is_brief else [plain.but(shape=shapes.LONGEST, values="relu", offset=4, gradient="offset")],
        ],
        "resnet": [
            [plain.but(shape=shapes.QUICK_RESNET, values="relu")]
            if is_quick
            else _resnet(plain, preset.resnet_channel_cut)
        ],
    }
    yield from ((name, recipe) for name, parts in series.items() for part in parts for recipe in part)


def _in_layouts(recipe: Recipe, series: str, index: int) -> list[Recipe]:
    """Contiguous, channels-last and one other mix that leaves the values as they are."""
    others = [name for name in axes.TENSOR_STRIDES[2:] if name not in axes.SHARING_STRIDES]
    if series == "cover":
        mixed = Strides(*(picking.pick(others, recipe.seed, index, tensor) for tensor in ("x", "dy", "z")))
    else:  # one mix throughout, so that a plot varies only what its axes show
        mixed = Strides.uniform("stepped")
    return [recipe.but(strides=s) for s in (Strides(), Strides.uniform("channels_last"), mixed)]


def _numbered_points(plain: Recipe, plan: Plan) -> Iterator[GridPoint]:
    """The series that are seeded by position. Adding a case to one would change all that follow it."""
    candidates = [(s, _in_layouts(r, s, index)) for index, (s, r) in enumerate(_values(plain, plan))]
    if not plan.shapes:
        candidates += [("cover", [r]) for r in _stride_mixes(plain, PRESETS[plan.preset].stride_rounds)]
    seen: set[Recipe] = set()
    for index, (series, recipes) in enumerate(candidates):
        fresh = [r for r in recipes if r not in seen]
        seen.update(fresh)
        seed = picking.number(plan.seed, index) % _SEEDS
        yield GridPoint(series, tuple(r.but(seed=seed) for r in fresh))


def _own_points(cases: Iterable[tuple[str, Recipe]], plan: Plan) -> Iterator[GridPoint]:
    """Of the series that are seeded by their own recipes, so that any case may be added."""
    for series, recipe in dict.fromkeys((s, plan.with_its_threads(r)) for s, r in cases):
        recipe = recipe.but(seed=picking.number(json.dumps(recipe.to_json(), sort_keys=True)) % _SEEDS)
        if recipe.layout == "strided":
            yield GridPoint(series, (recipe,))
            continue
        layouts = _in_layouts(recipe, series, 0)
        if series in ("sizes", call_options.SERIES):
            layouts[2] = recipe.but(strides=other_strides(recipe))
        # Past some size a kernel makes other strides dense, or takes a slow path.
        if recipe.elements > _LARGEST_STRIDED and not plan.shapes:
            del layouts[2]
        yield GridPoint(series, tuple(layouts))


def _ways_of_calling(plain: Recipe, plan: Plan) -> Iterator[tuple[str, Recipe]]:
    """These are made for the plan's op, and not carried over from batch norm's."""
    preset = PRESETS[plan.preset]
    own = [other_ops.with_own_shape(plain.but(shape=shape), plan.op, plan.groups) for shape in plan.shapes]
    for recipe in own or [other_ops.carried_over(plain, plan.op)]:
        yield from (
            (call_options.SERIES, r) for r in call_options.option_cases(recipe, plan, preset.strength)
        )
        yield from (
            (further_calls.SERIES, r) for r in further_calls.further_cases(recipe, is_own_shape=bool(own))
        )
        yield from ((huge_cases.SERIES, r) for r in huge_cases.huge_cases(recipe, preset) if not own)


def as_given(point: GridPoint, path: PathInfo, plan: Plan) -> Iterator[Recipe]:
    """Those of the point's cases that the path takes, as it gets them."""
    for recipe in point.recipes:
        if point.series == "resnet" and path.example:
            recipe = recipe.but(shape=path.example.shape)
        elif point.series == call_options.SERIES:
            recipe = call_options.within_limits(recipe, path, plan)
        recipe = path.in_its_rank(recipe, plan)
        # A kernel may be built for the user's shapes alone, unless it promises otherwise.
        is_promised = recipe.follow_up == SMALLER_BATCHES and "batch_invariant" in path.promises
        if path.example and point.series == huge_cases.SERIES:
            continue
        if plan.shapes and further_calls.changes_shape(recipe) and not is_promised:
            continue
        if path.accepts(recipe) and (not path.compiles or suits_compiling(recipe, plan)):
            yield recipe


def _in_other_op(points: Sequence[GridPoint], plain: Recipe, plan: Plan) -> Iterator[GridPoint]:
    def moved(recipe: Recipe) -> Recipe:
        if plan.shapes:
            return other_ops.with_own_shape(recipe, plan.op, plan.groups)
        return other_ops.carried_over(recipe, plan.op)

    has_eval, seen = OPS[plan.op].has_running, set[Recipe]()
    for point in points:
        # Cases that differed in what the op does not have are now one.
        recipes = {r.but(seed=0): r for r in map(moved, (r for r in point.recipes if r.training or has_eval))}
        yield GridPoint(point.series, tuple(recipe for key, recipe in recipes.items() if key not in seen))
        seen.update(recipes)
    plain = moved(plain.but(shape=plan.shapes[0] if plan.shapes else PLAIN_SHAPE))
    for series, recipe in () if plan.shapes else other_ops.own_cases(plain, PRESETS[plan.preset]):
        layouts = _in_layouts(fitted(recipe), series, 0)
        yield GridPoint(series, tuple(layouts[: 3 if recipe.elements <= _LARGEST_STRIDED else 2]))


@cache
def plain_shape(op: str) -> Shape:
    return other_ops.carried_over(Recipe(shape=PLAIN_SHAPE), op).shape


def grid(plan: Plan) -> list[GridPoint]:
    """The plan's cases, with the extreme range last."""
    points = []
    for dtype in plan.dtypes:
        for params in plan.params_for(dtype):
            plain = Recipe(dtype, params, PLAIN_SHAPE, seed=plan.seed)
            dispatched = dispatch_cases(plain, PRESETS[plan.preset], plan.shapes)
            own = [*_numbered_points(plain, plan), *_own_points(dispatched, plan)]
            own = own if OPS[plan.op].spans_batch else list(_in_other_op(own, plain, plan))
            for point in (*own, *_own_points(_ways_of_calling(plain, plan), plan)):
                wanted = [r for r in point.recipes if r.layout in plan.layouts and r.range in plan.ranges]
                if wanted:
                    points.append(GridPoint(point.series, tuple(wanted)))
    return sorted(points, key=lambda point: point.recipes[0].range == "extreme")


def compiled_shapes(plan: Plan) -> tuple[Shape, ...]:
    """The few shapes for paths that compile each one, from the smallest."""
    own = sorted(plan.shapes, key=math.prod)
    usual = shapes.ONE_VALUE[0], shapes.MAP[0], PLAIN_SHAPE, PRESETS[plan.preset].map_shapes[-1]
    return tuple(own or (other_ops.carried_over(Recipe(shape=shape), plan.op).shape for shape in usual))


def suits_compiling(recipe: Recipe, plan: Plan) -> bool:
    """Whether one of a few compiled programs serves. Each constant or absent tensor needs another."""
    is_plain = recipe.shape == plain_shape(plan.op)
    is_whole = not recipe.absent or (is_plain and recipe.omitted and recipe.training)
    usual = (recipe.eps, recipe.momentum) == (1e-5, 0.1) and bool(is_whole)
    dense_enough = recipe.layout != "strided" or (is_plain and recipe.strides == Strides.uniform("stepped"))
    mode = recipe.training or is_plain or bool(plan.shapes)
    is_free = recipe.autograd == "no_grad" or not set(recipe.call_axes) & {
        "storage",
        "frozen",
        "autograd",
        "threads",
    }
    is_plain_call = not recipe.call_axes or (is_plain and len(recipe.call_axes) == 1 and is_free)
    return usual and dense_enough and mode and is_plain_call and recipe.shape in compiled_shapes(plan)
