"""Running statistics that drift: whether fp32 ones would, on the same call."""

from collections.abc import Sequence

from bnaudit.casting.keeping import REPLACE_THE_CAST
from bnaudit.floats.formats import parse_format
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.tracing.drift import STALL_LIMIT, shifts
from bnaudit.watching.diagnosis.names import as_code
from bnaudit.watching.layer import LayerWatch
from bnaudit.watching.records import Explanation, Fix
from bnaudit.watching.replay.base import TRIED
from bnaudit.watching.replay.plain_norms import NormReplay, Source
from bnaudit.wording import counted, number

_MOST_STEPS, _MOST_TRIED = 2000, 4
_REMOVED = 10  # times smaller


def explain_stalls(layers: Sequence[LayerWatch]) -> None:
    drifts = {layer: drift for layer in layers if (drift := layer.exact_copy.worst()) and drift.matters}
    narrow = {layer: window for layer in drifts if (window := layer.exact_copy.worst_window)}
    for layer in sorted(narrow, key=lambda each: -drifts[each].shift)[:_MOST_TRIED]:
        call, steps = narrow[layer].call, min(narrow[layer].steps, _MOST_STEPS)
        dtype = parse_format(call.vectors["running_mean"].dtype).name
        replay = NormReplay(call, layer.stall_source or Source.of(call, None))
        keep = f'import bnaudit\nbnaudit.keep_batchnorm_fp32(model, "{dtype}"{{}})'
        exact, own, kept = (
            replay.statistics_after(steps, code)
            for code in ("model.double()", "", keep.format(f", {as_code([TRIED])}"))
        )
        before, after = (float(shifts(each, exact, call.eps).max()) for each in (own, kept))
        if after > min(STALL_LIMIT, before) / _REMOVED:
            continue
        kinds = as_code(list(dict.fromkeys(each.kind for each in narrow)))
        is_usual = all(each.op == BATCH_NORM for each in narrow)
        fix = Fix(
            f"Keep the norms in fp32. {REPLACE_THE_CAST}",
            keep.format("" if is_usual else f", layers={kinds}"),
            f"Over {counted(steps, 'repeat')} of one call of {layer.name!r}, the statistics end "
            f"{number(before)} std off as they are, and {number(after)} std off with this change.",
        )
        if not all(each.is_module for each in narrow):
            fix = Fix("Pass fp32 running statistics and parameters.", "", fix.tried)
        words = (
            f"They are stored in {dtype}, where an update with momentum "
            f"{number(call.momentum)} is rounded away. "
            "The training loss does not show that, but in eval mode the model uses the wrong statistics."
        )
        for each in narrow:
            each.explanations["stall"] = Explanation("stalled_statistics", words, (fix,))
        return
