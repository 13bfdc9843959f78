"""Options that several commands share. Their values are checked further down, for Python callers too."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from bnaudit.errors import InputError

if TYPE_CHECKING:
    from bnaudit.results.strictness import Strictness

RUNS = Path("bnaudit-runs")  # where results go without --out

Dtypes = Annotated[
    list[str] | None,
    Option(
        "--dtype", metavar="DTYPE", help="fp32, fp16, bf16 or fp64. Repeatable.  [default: fp32,fp16,bf16]"
    ),
]
Paths = Annotated[
    list[str] | None,
    Option("--path", metavar="GLOB", help="Built-in paths; see `bnaudit paths`. Repeatable."),
]
Kernels = Annotated[
    list[str] | None,
    Option(
        "--kernel",
        metavar="FILE.py:NAME",
        help="Your kernel, like F.batch_norm or nn.BatchNorm2d; or MODULE:NAME. Repeatable.",
    ),
]
Reference = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="For a fused or quantised kernel: the same in plain PyTorch."),
]
Example = Annotated[
    str | None,
    Option(
        metavar="FILE.py:NAME", help="With --reference: a tuple of arguments, or a function that returns one."
    ),
]
Op = Annotated[
    str | None,
    Option(
        "--op",
        metavar="NAME",
        help="layer_norm, rms_norm, group_norm or instance_norm.  [default: batch_norm]",
    ),
]
Groups = Annotated[
    int | None, Option(metavar="N", help="Of a group norm, with --shape.  [default: 32, or a divisor of it]")
]
Interpret = Annotated[
    bool, Option("--interpret", help="Run your Triton kernel in Triton's interpreter, which needs no GPU.")
]
Params = Annotated[
    list[str] | None,
    Option("--params", metavar="KIND", help="Keep parameters in fp32, or cast them.  [default: fp32,cast]"),
]
Ranges = Annotated[
    list[str] | None,
    Option("--range", metavar="NAME", help="narrow, typical, wide or extreme.  [default: all but extreme]"),
]
Layouts = Annotated[
    list[str] | None,
    Option("--layout", metavar="NAME", help="contiguous, channels_last or strided.  [default: all]"),
]
Preset = Annotated[str | None, Option(metavar="NAME", help="quick, default or deep.  [default: default]")]
Seed = Annotated[int | None, Option(metavar="N", help="Other random values.  [default: 0]")]
Threads = Annotated[int | None, Option(metavar="N", help="Threads for each kernel call.  [default: 1]")]
Jobs = Annotated[
    int | None, Option(metavar="N", help="Worker processes, spread over the GPUs.  [default: cores, up to 8]")
]
Timeout = Annotated[float, Option(metavar="SECONDS", help="The longest that one kernel call may take.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="Where to write.  [default: a new folder in bnaudit-runs]")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already in --out.")]
Strict = Annotated[
    bool, Option("--strict", help="Exit 1 unless every result is within the limit, built-in paths' too.")
]
ExitZero = Annotated[bool, Option("--exit-zero", help="Exit 0 even if a kernel does not pass.")]
RequireAll = Annotated[
    bool,
    Option(
        "--require-all", help="As --strict, and fail too if a path declines a case that it did not rule out."
    ),
]
Limit = Annotated[float | None, Option(metavar="RATIO", help="The limit for --strict.  [default: 32]")]
MaxUlp = Annotated[
    float | None,
    Option(metavar="ULPS", help="A limit on each element's error. Without --limit, it is the only one."),
]
JudgedOutputs = Annotated[
    list[str] | None,
    Option("--output", metavar="NAME", help="Outputs that --strict judges, such as y,dx.  [default: all]"),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


def strictness(
    strict: bool,
    require_all: bool,
    limit: float | None,
    max_ulp: float | None,
    output: list[str] | None,
    range: list[str] | None = None,
) -> "Strictness | None":
    from bnaudit.results.strictness import Strictness

    if strict or require_all:
        return Strictness.of(limit, output, range, max_ulp=max_ulp, require_all=require_all)
    if limit is not None or output:
        raise InputError("--limit and --output apply only with --strict")
    if max_ulp is not None:
        raise InputError("--max-ulp applies only with --strict")
    return None


def new_folder(prefix: str = "") -> Path:
    """A folder that no other command has, even one started in the same second."""
    import time
    from itertools import count

    from bnaudit.store.files import writing

    stem = RUNS / (prefix + time.strftime("%Y-%m-%d-%H%M%S"))
    with writing(stem.parent):
        stem.parent.mkdir(exist_ok=True)
        for attempt in count(1):
            folder = stem if attempt == 1 else Path(f"{stem}-{attempt}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder
    raise AssertionError("unreachable")
