"""How much work each preset does."""

from dataclasses import dataclass

from bnaudit.inputs import shapes
from bnaudit.inputs.shapes import Shape


@dataclass(frozen=True, kw_only=True)
class Preset:
    map_shapes: tuple[Shape, ...]
    offset_step: int  # in powers of two, as is the next
    scale_step: int
    mixed_cases: int
    mixed_sizes: int
    mixed_size_bits: int  # log2 of the most elements in one of those
    huge_shapes: tuple[Shape, ...]
    past_rows: int  # one case has more rows than this, unless it is 0
    past_elements: int  # likewise
    strength: int  # any so many values of a call's options meet in some case
    stride_rounds: int
    resnet_channel_cut: int  # its layers get this many times fewer channels; 0 for one small layer alone
    search_examples: int
    most_terms: int  # in the gradient of one parameter, for the ops that have cases about that
    spot_checks: int
    patience: int  # diagnosis stops after so many failures in a row that show no new cause


PRESETS = {
    "quick": Preset(
        map_shapes=shapes.QUICK_MAP,
        offset_step=4,
        scale_step=8,
        mixed_cases=30,
        mixed_sizes=210,
        mixed_size_bits=19,
        huge_shapes=(),
        past_rows=0,
        past_elements=0,
        strength=2,
        stride_rounds=1,
        resnet_channel_cut=0,
        search_examples=60,
        most_terms=1 << 18,
        spot_checks=3,
        patience=8,
    ),
    "default": Preset(
        map_shapes=shapes.MAP,
        offset_step=2,
        scale_step=4,
        mixed_cases=160,
        mixed_sizes=330,
        mixed_size_bits=19,
        huge_shapes=(),
        past_rows=1 << 23,
        past_elements=0,
        strength=3,
        stride_rounds=2,
        resnet_channel_cut=32,
        search_examples=250,
        most_terms=1 << 20,
        spot_checks=12,
        patience=8,
    ),
    "deep": Preset(
        map_shapes=(*shapes.MAP, shapes.LONGEST),
        offset_step=1,
        scale_step=2,
        mixed_cases=3000,
        mixed_sizes=3000,
        mixed_size_bits=21,
        huge_shapes=shapes.HUGE,
        past_rows=1 << 23,
        past_elements=1 << 31,
        strength=3,
        stride_rounds=12,
        resnet_channel_cut=1,
        search_examples=4000,
        most_terms=1 << 24,
        spot_checks=100,
        patience=40,
    ),
}
