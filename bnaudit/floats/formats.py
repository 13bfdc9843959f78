"""The floating-point formats that data is stored in."""

from dataclasses import dataclass

from bnaudit.errors import listed, unknown


@dataclass(frozen=True)
class Format:
    name: str
    long_name: str  # of its dtype in NumPy, torch, JAX and TensorFlow
    precision: int  # significand bits, the hidden one included
    max_exponent: int
    itemsize: int

    @property
    def min_exponent(self) -> int:
        return 1 - self.max_exponent

    @property
    def unit_roundoff(self) -> float:
        return 2.0**-self.precision

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def largest(self) -> float:
        return (2 - 2 * self.unit_roundoff) * 2.0**self.max_exponent

    @property
    def accumulator(self) -> "Format":
        """What a sound kernel computes in, for data of this format."""
        return FP64 if self.name == "fp64" else FP32


FP32 = Format("fp32", "float32", 24, 127, 4)
FP16 = Format("fp16", "float16", 11, 15, 2)
BF16 = Format("bf16", "bfloat16", 8, 127, 2)
FP64 = Format("fp64", "float64", 53, 1023, 8)
FORMATS = {f.name: f for f in (FP32, FP16, BF16, FP64)}

_ALIASES = {
    **FORMATS,
    **{f.long_name: f for f in FORMATS.values()},
    "float": FP32,
    "single": FP32,
    "f32": FP32,
    "half": FP16,
    "f16": FP16,
    "double": FP64,
    "f64": FP64,
}


def parse_format(given: object) -> Format:
    """Read `fp16`, `half`, `torch.float16`, `numpy.float16` and the like, as text or as the dtype itself."""
    text = str(getattr(given, "__name__", given)).strip()
    try:
        return _ALIASES[text.lower().rpartition(".")[2]]
    except KeyError:
        raise unknown("dtype", text, FORMATS) from None


def parse_dtypes(given: object) -> tuple[str, ...]:
    items = given if isinstance(given, list | tuple) else [given]
    names = listed([getattr(item, "__name__", item) for item in items if item is not None])
    return tuple(dict.fromkeys(parse_format(name).name for name in names))
