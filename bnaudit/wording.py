"""Numbers and text as a reader sees them, in a terminal or on a page."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_MARKDOWN_SPECIALS = re.compile(r"([\\`*_\[\]<>|~&$#!@]|:(?=\S))")
# What XML forbids or UTF-8 cannot hold, and the marks that reverse the text around them.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Users' text without terminal colours, and with other control characters spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], _COLOUR_CODES.sub("", text))


def _scientific(value: float) -> str:
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def number(value: float | None) -> str:
    """A number to about three digits, with an exponent only where the plain form would be long."""
    if value is None:
        return "–"
    if 99.95 <= abs(value) < 1e6:
        text = f"{value:,.0f}"
    elif value == 0 or 0.01 <= abs(value) < 100 or not math.isfinite(value):
        text = f"{value + 0.0:.3g}"
    else:
        text = _scientific(value).replace(".0e", "e")
    return text


def relative(error: float | None) -> str:
    """A relative error. Past 100% no digit is right, and a larger figure would say no more."""
    if not error:
        return "–" if error is None else "0"
    if error < 0.00995:
        return _scientific(error)
    return "over 100%" if error > 1 else f"{error:.1%}" if error < 0.0995 else f"{error:.0%}"


def percentage(error: float) -> str:
    """The same to two digits, always in percent."""
    return relative(error) if error >= 0.00995 else f"{Decimal(f'{100 * error:.2g}'):f}%"


def short_percentage(error: float) -> str:
    """For a figure that stands beside much larger ones."""
    return percentage(error) if error >= 1e-6 else "under 0.0001%"


def capped(value: float | None) -> str:
    """A count of ULPs, or a ratio. Beside an exact answer of 0 it is some 1e40, so large ones are cut off."""
    return ">1e9" if value is not None and abs(value) > 1e9 else number(value)


def times(factor: float) -> str:
    return f"{capped(float(f'{factor:.2g}'))} times"


def digits_needed(value: float, other: float | None) -> int:
    """Enough to show how `value` differs from `other`, and to write it without an exponent if it is short."""
    needed = next((n for n in range(3, 16) if other is None or f"{value:.{n}g}" != f"{other:.{n}g}"), 16)
    whole = len(f"{abs(value):.0f}")
    return max(needed + 1, whole if whole < 8 else 0)


def digits(value: float, other: float | None) -> str:
    return f"{value:.{digits_needed(value, other)}g}"


def compact(count: float) -> str:
    """A count short enough for an axis: 802816 is 803k."""
    for size, suffix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            scaled = count / size
            return f"{scaled:.0f}{suffix}" if scaled >= 9.95 else f"{scaled:.2g}{suffix}"
    return f"{count:.0f}"


def dimensions(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def percent(share: float) -> str:
    """A share as a percentage, which never rounds to all or to none."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{number(seconds * 1000)} ms"
    return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def moment(iso: str) -> str:
    return re.sub(r"T(\d\d:\d\d):\d\d\+00:00$", r" \1 UTC", iso)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(words: Sequence[str], last: str = "and") -> str:
    """A list in prose: a, b and c."""
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def abridged_list(words: Sequence[str], most: int = 4) -> str:
    """A list in prose that ends in "and 3 more" if it is long."""
    return joined(words if len(words) <= most else [*words[: most - 1], f"{len(words) - most + 1} more"])


def quoted_names(names: Sequence[str], most: int = 3) -> str:
    """Of layers. They are quoted, since a name such as 0 would read as a count."""
    return abridged_list([repr(name) for name in names], most)


def gist(text: str, most: int = 300) -> str:
    """The line of a message that says most: a traceback's exception, or else the first."""
    lines = text.strip().splitlines() or [""]
    frames = [i for i, line in enumerate(lines) if line.startswith('  File "')]
    line = next(
        (line for line in lines[frames[-1] if frames else 0 :] if not line.startswith(" ")), lines[-1]
    )
    return line if len(line) <= most else line[:most] + "…"


def one_line(error: BaseException) -> str:
    """An exception's class and message, for a message of our own."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def markdown_text(content: object) -> str:
    """Text that no Markdown reader takes for markup, a link or a mention."""
    escaped = _MARKDOWN_SPECIALS.sub(r"\\\1", " ".join(printable(str(content)).split()))
    return escaped.replace("@", "@&#8203;")


def code_block(text: str, language: str = "") -> str:
    """For Markdown. Its fence is longer than any run of backticks in the text."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def abridged(text: str, most: int = 6000) -> str:
    """Both ends of a long message."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n… {len(text) - most:,} characters left out …\n{text[-most // 2 :]}"
