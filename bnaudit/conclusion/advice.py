"""A comparison of paths in words: what to use, and what the other choices cost."""

from collections.abc import Iterable, Iterator, Sequence

from bnaudit.conclusion.comparison import SAME, Entry, PathComparison, is_broken
from bnaudit.conclusion.phrases import BELOW_FP16, Line, in_proportion, is_below_fp16, number_of, off_by
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import ROUNDINGS_ALLOWED
from bnaudit.wording import counted, joined, relative, times

_Said = tuple[str, str, str]  # a path's title, what is said of it, and a dtype in which that holds


def caveat(comparison: PathComparison, entry: Entry) -> str:
    """Why an entry's figure cannot be set against the others'."""
    if entry.is_ranked or not entry.layers:
        return ""
    others = [each for each in comparison.entries if each.is_ranked]
    reasons = {
        "it is fused with other operations": entry.is_fused and not others[0].is_fused,
        "it has no backward pass": others[0].has_gradients and not entry.has_gradients,
        f"it ran {len(entry.layers)} of the {counted(comparison.layers, 'layer')}": entry.layers
        != others[0].layers,
    }
    return f"not ranked, since {next(words for words, holds in reasons.items() if holds)}"


def multiple(comparison: PathComparison, entry: Entry) -> str:
    """Its error, as a multiple of what rounding alone costs."""
    if not entry.error or entry.error.trouble or not comparison.rounding:
        return entry.error.trouble or relative(entry.error.error) if entry.error else "–"
    factor = float(f"{entry.size / comparison.rounding:.2g}")
    return f"{factor:.1f}×" if factor < 10 else f"{factor:,.0f}×" if factor < 1e6 else f"{factor:.0e}×"


def standing(comparison: PathComparison, entry: Entry) -> str:
    """`good`, `worse`, `avoid` or `unranked`."""
    best = comparison.most_accurate
    if entry.bugs or is_broken(entry) or not entry.is_ranked or not best:
        return "avoid" if entry.bugs or is_broken(entry) else "unranked"
    is_good = entry.size <= max(
        SAME * (comparison.recommended or best).size, ROUNDINGS_ALLOWED * (comparison.rounding or 0)
    )
    return "good" if is_good else "worse"


def meaning(comparison: PathComparison, entry: Entry) -> str:
    """What an entry's figure means for someone who would use it."""
    assert entry.error
    words = off_by(entry.error) + ("" if entry.error.trouble else in_proportion(entry.size))
    if entry.size <= ROUNDINGS_ALLOWED * (comparison.rounding or 0):
        words = f"about as accurate as {comparison.dtype} allows"
    numbers = joined([number_of(name) for name in entry.bugs])
    defects = numbers and f"it also has defect{'s' if entry.bugs[1:] else ''} {numbers}, below"
    return "; ".join(filter(None, (words, defects, caveat(comparison, entry))))


def _flaw(entry: Entry) -> str:
    assert entry.error
    return "bugs were found" if entry.bugs else f"on real networks {off_by(entry.error)}"


def _scope(dtypes: Sequence[str], comparisons: Sequence[PathComparison]) -> str:
    return f" in {joined(dtypes)}" if len(dtypes) < len(comparisons) else ""


def _to_use(comparisons: Sequence[PathComparison]) -> Iterator[Line]:
    compared = (c for c in comparisons if len(c.rivals) > 1)
    for title, own in grouped(compared, lambda c: c.recommended and c.recommended.title).items():
        scope = _scope([c.dtype for c in own], comparisons)
        sentences = [
            f"{title}{scope}, in which no bug was found." if title else f"none of these as it is{scope}."
        ]
        for (subject, but), alike in sorted(
            grouped(own, _most_accurate).items(), key=lambda pair: pair[0][1]
        ):
            sentences.append(f"{subject} is the most accurate{_scope([c.dtype for c in alike], own)}{but}.")
        yield Line("Use", " ".join(sentences))


def _most_accurate(comparison: PathComparison) -> tuple[str, str]:
    """Which it is, and why it is not the one to use."""
    best = comparison.most_accurate
    assert best
    if best is comparison.recommended:
        return "It", ""
    why = _flaw(best) if best.bugs or is_broken(best) else "only just, and it fails on more hard inputs"
    return best.title, f", but {why}"


def _of_others(comparison: PathComparison, wanted: str) -> Iterator[_Said]:
    chosen = comparison.recommended
    params = {entry.target.params for entry in comparison.rivals}
    pool = (e for e in comparison.entries if e.target.params in params and e.error)
    entries = [e for e in pool if e is not chosen and standing(comparison, e) == wanted]
    for entry in entries:
        words = "about as accurate on real networks, with no bug found"
        if chosen and (entry.failing_share or 0) > SAME * (chosen.failing_share or 0):
            words += ", but it fails on more hard inputs"
        if wanted == "worse" and chosen:
            most = max(each.size for each in entries)
            figures = f"{relative(most)}, against {relative(chosen.size)} for {chosen.title}"
            words = f"the error is {'up to ' if entries[1:] else ''}{figures}"
            words += f". That is {BELOW_FP16}" if is_below_fp16(most) else ""
        yield entry.title, _flaw(entry) if wanted == "avoid" else words, comparison.dtype


def _for_inference(comparison: PathComparison) -> Iterator[_Said]:
    if forward := comparison.best_for_inference:
        but = f", but {_flaw(forward)}" if forward.bugs else ""
        yield forward.title, f"its y is the most accurate{but}", comparison.dtype


def _merged(label: str, said: Iterable[_Said], comparisons: Sequence[PathComparison]) -> Iterator[Line]:
    """What holds in several dtypes, or of several paths, is said once."""
    dtypes = {
        key: tuple(each[2] for each in own) for key, own in grouped(said, lambda each: each[:2]).items()
    }
    for (words, own), alike in grouped(dtypes, lambda key: (key[1], dtypes[key])).items():
        yield Line(label, f"{joined([title for title, _ in alike])}{_scope(own, comparisons)}: {words}.")


def _on_casting(comparisons: Sequence[PathComparison], op: str) -> Iterator[Line]:
    pairs = [
        (kept, cast)
        for comparison in comparisons
        if (kept := comparison.recommended) and kept.size and (cast := comparison.when_cast(kept))
    ]
    if not pairs:
        return
    kept, cast = max(pairs, key=lambda pair: (bool(pair[1].bugs), pair[1].size / pair[0].size))
    if cast.size <= SAME * kept.size and not cast.bugs:
        yield Line("Parameters", f"may be cast to 16 bits: {kept.title} is as accurate with them.")
        return
    cost = (
        f"the error of {kept.title} is {'up to ' if pairs[1:] else ''}{times(cast.size / kept.size)} as large"
    )
    dtype = "dtype" if pairs[1:] else f'"{cast.target.dtype}"'
    how = f", as bnaudit.keep_batchnorm_fp32(model, {dtype}) leaves them" if op == BATCH_NORM else ""
    why = _flaw(cast) if cast.bugs or is_broken(cast) else cost
    yield Line("Parameters", f"should stay fp32{how}. With 16-bit ones, {why}.")


def advice(comparisons: Sequence[PathComparison], op: str) -> list[Line]:
    lines = list(_to_use(comparisons))
    for label, wanted in {"Also good": "good", "Less accurate": "worse", "Avoid": "avoid"}.items():
        lines += _merged(label, (said for c in comparisons for said in _of_others(c, wanted)), comparisons)
    lines += _merged("Inference", (said for c in comparisons for said in _for_inference(c)), comparisons)
    return [*lines, *_on_casting(comparisons, op)]
