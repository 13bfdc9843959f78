"""The normalisation layers of real kinds of network. docs/sweep.md describes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bnaudit.cases.recipe import TRAINED, Recipe, Strides
from bnaudit.inputs import picking
from bnaudit.inputs.grid import fitted
from bnaudit.inputs.other_ops import with_own_shape
from bnaudit.inputs.shapes import Shape, resnet50
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.results import PathInfo, Plan
from bnaudit.results.plan import Workload
from bnaudit.results.workloads import OWN

_LARGE_BATCH = 256
STEPS = "steps"  # the series of layers whose values are stepped up
_SCALE, _OFFSET, _GRADIENT_SCALE = 4, 14, -4
_STEPPED_OFFSETS, _STEPPED_SCALES, _STEPPED_GRADIENT_SCALE = (64, 256, 2048), (-12, 12, 28), 8
_Widths = dict[Shape, tuple[int, ...]]  # the channel counts at each size of image


@dataclass(frozen=True)
class _Network:
    title: str
    summary: str
    layers: tuple[Shape, ...]
    quick: tuple[Shape, ...]
    default: tuple[Shape, ...]  # one with long channels, and one with many
    deep_adds: tuple[Shape, ...] = ()
    training: bool = True
    ops: tuple[str, ...] = (BATCH_NORM,)


def _at(batch: int, widths: _Widths) -> tuple[Shape, ...]:
    return tuple((batch, channels, *image) for image, each in widths.items() for channels in each)


_R2PLUS1D: _Widths = {
    (16, 56, 56): (45, 64, 144),
    (16, 28, 28): (230,),
    (8, 28, 28): (128, 230, 288),
    (8, 14, 14): (460,),
    (4, 14, 14): (256, 460, 576),
    (4, 7, 7): (921,),
    (2, 7, 7): (512, 921, 1152),
}
_BACKBONE: _Widths = {
    (400, 672): (64,),
    (200, 336): (64, 128, 256),
    (100, 168): (128, 256, 512),
    (50, 84): (256, 512, 1024),
    (25, 42): (512, 2048),
}
NETWORKS = {
    "resnet50": _Network(
        "ResNet-50",
        "ResNet-50 in training, on 224×224 images",
        resnet50(),
        quick=((32, 64, 56, 56),),
        default=((32, 64, 112, 112), (32, 2048, 7, 7)),
        deep_adds=resnet50(_LARGE_BATCH),
    ),
    "resnet50-eval": _Network(
        "ResNet-50 in eval mode",
        "ResNet-50 with its statistics frozen, as in inference or fine-tuning",
        resnet50(),
        quick=((32, 256, 14, 14),),
        default=((32, 128, 28, 28), (32, 512, 7, 7)),
        deep_adds=resnet50(_LARGE_BATCH),
        training=False,
    ),
    "video": _Network(
        "a video network",
        "R(2+1)D-18 in training, on clips of 16 frames of 112×112",
        _at(8, _R2PLUS1D),
        quick=((8, 256, 4, 14, 14),),
        default=((8, 128, 8, 28, 28), (8, 921, 2, 7, 7)),
    ),
    "detection": _Network(
        "an object detector",
        "a ResNet-50 backbone in training, on two images of 800×1344",
        _at(2, _BACKBONE),
        quick=((2, 256, 50, 84),),
        default=((2, 64, 200, 336), (2, 512, 25, 42)),
    ),
    "mlp": _Network(
        "an MLP",
        "fully connected layers in training, from a large batch to a wide layer",
        ((65536, 64), (16384, 256), (4096, 1024), (256, 4096)),
        quick=((65536, 64),),
        default=((65536, 64), (256, 4096)),
    ),
    "transformer": _Network(
        "a transformer",
        "transformers' hidden states in training, from GPT-2's to a 70B model's, and one head's queries",
        ((8, 1024, 768), (16, 512, 1024), (1, 2048, 4096), (1, 2048, 8192), (32, 2048, 128)),
        quick=((4, 512, 768),),
        default=((8, 1024, 768), (1, 2048, 4096)),
        ops=("layer_norm", "rms_norm"),
    ),
    "unet": _Network(
        "a U-Net",
        "Stable Diffusion's U-Net in training, in 32 groups, on two 64×64 latents",
        _at(
            2,
            {
                (64, 64): (320, 640, 960),
                (32, 32): (640, 1280, 1920),
                (16, 16): (1280, 2560),
                (8, 8): (1280, 2560),
            },
        ),
        quick=((2, 640, 32, 32),),
        default=((2, 320, 64, 64), (2, 2560, 16, 16)),
        ops=("group_norm",),
    ),
    "images": _Network(
        "a style-transfer network",
        "a style-transfer network in training, on one image of 512×512",
        _at(1, {(512, 512): (32,), (256, 256): (64,), (128, 128): (128,)}),
        quick=((1, 128, 128, 128),),
        default=((1, 32, 512, 512), (1, 128, 128, 128)),
        ops=("instance_norm",),
    ),
}


def networks_for(op: str) -> tuple[str, ...]:
    return tuple(name for name, network in NETWORKS.items() if op in network.ops)


def _offset(op: str) -> int:
    """A hidden state is nearly centred, and the channels of a group have different means."""
    return {"last axis": 0, "group": 2}.get(OPS[op].over, _OFFSET)


def planned(names: Sequence[str], preset: str, own_shapes: Sequence[Shape]) -> tuple[Workload, ...]:
    """The layers that a preset takes of each network, after the user's own."""
    chosen = [Workload(OWN, "the shapes given, in training", tuple(own_shapes), len(own_shapes))]
    for name in names:
        network = NETWORKS[name]
        layers = {"quick": network.quick, "default": network.default}.get(preset)
        layers = layers or (*network.layers, *network.deep_adds)
        chosen.append(Workload(name, network.summary, layers, len(network.layers), network.training))
    return tuple(workload for workload in chosen if workload.layers)


def values_of(workload: Workload, shape: Shape, dtype: str, params: str, plan: Plan) -> Recipe:
    """One layer's contiguous case. benchmarks/calibrate_workloads.py sets these figures beside real ones."""
    recipe = Recipe(
        dtype,
        params,
        shape,
        TRAINED,
        scale=_SCALE,
        spread=3,
        offset=_offset(plan.op),
        running="matching" if OPS[plan.op].spans_batch or not workload.training else "absent",
        gradient=TRAINED,
        gradient_scale=_GRADIENT_SCALE,
        training=workload.training,
        seed=picking.number(plan.seed, shape) % 1_000_000,
    )
    return with_own_shape(recipe, plan.op, plan.groups if workload.name == OWN else 0)


def stepped_layers(plan: Plan) -> list[tuple[Workload, Shape]]:
    """The networks' training layers, and the same at the larger batch that a network is also trained at."""
    layers = []
    for workload in (w for w in plan.workloads if w.training and w.name in NETWORKS):
        widths = {shape[1:] for shape in workload.layers}
        larger = (shape for shape in NETWORKS[workload.name].deep_adds if shape[1:] in widths)
        layers += [(workload, shape) for shape in dict.fromkeys((*workload.layers, *larger))]
    return layers


def steps_from(layer: Recipe) -> list[Recipe]:
    """The layer as it is, and then with one thing stepped up at a time, as when training drifts."""
    steps = [
        layer,
        *(layer.but(offset=offset) for offset in _STEPPED_OFFSETS if offset <= 1 << layer.format.precision),
        *(layer.but(scale=scale) for scale in _STEPPED_SCALES),
        layer.but(gradient_scale=_STEPPED_GRADIENT_SCALE),
    ]
    return list(dict.fromkeys(map(fitted, steps)))


def step_name(recipe: Recipe) -> str:
    if recipe.offset != _offset(recipe.op):
        return f"|mean|/std {recipe.offset:,}"
    if recipe.scale != _SCALE:
        return f"x times 2^{recipe.scale - _SCALE}"
    if recipe.gradient_scale != _GRADIENT_SCALE:
        return f"dy times 2^{recipe.gradient_scale - _GRADIENT_SCALE}"
    return "as trained"


def in_layouts(recipe: Recipe, path: PathInfo, plan: Plan) -> Iterator[Recipe]:
    """The layer in each layout that the path gets. Other strides are those that `torch.split` leaves."""
    for layout in plan.workload_layouts(path):
        yield recipe.but(strides=Strides.uniform("channel_slice" if layout == "strided" else layout))
