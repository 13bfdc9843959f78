"""What would come of declaring the conventions that explain a kernel's defects."""

from collections.abc import Sequence

from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.write_up.merging import Diagnosis
from bnaudit.results import Measurement
from bnaudit.results.declarations import Options, spelled
from bnaudit.results.root_causes import IfDeclared

# Of the running statistics, where the larger error of one hides that of the other.
_HIDDEN = {("momentum", "old"): ("biased_running_var", True)}


def _failing(lab: Lab, cases: Sequence[Measurement], options: Options) -> IfDeclared:
    """Every case is run again, since some may then fail that passed."""
    seen = lab.observe([m.recipe for m in cases], declared=options, twice=False)
    return IfDeclared(spelled(options), sum(each.measurement.exceeds() for each in seen), len(seen))


def with_conventions_tried(
    lab: Lab, diagnoses: list[Diagnosis], cases: Sequence[Measurement]
) -> list[Diagnosis]:
    options: Options = tuple(dict.fromkeys(option for each in diagnoses for option in each.convention))
    if not options or not lab.path.is_kernel:
        return diagnoses
    result = _failing(lab, cases, options)
    hidden = tuple(other for known, other in _HIDDEN.items() if known in options and other not in options)
    if result.failing and hidden:
        result = min(result, _failing(lab, cases, (*options, *hidden)), key=lambda each: each.failing)
    return [
        d._replace(root=d.root.but(if_declared=result)) if d.root and d.convention else d for d in diagnoses
    ]
