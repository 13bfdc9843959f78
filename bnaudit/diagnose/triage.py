"""From one implementation's failing cases to its defects, each diagnosed once."""

import math
from collections.abc import Iterator, Mapping, Sequence

from bnaudit.diagnose.causes import Proof
from bnaudit.diagnose.defect import Defect, facts
from bnaudit.diagnose.explain import explained
from bnaudit.diagnose.induction import columns
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.ranges import is_gone_in_fp32
from bnaudit.diagnose.routes import on_its_route, parent_of, route_of
from bnaudit.diagnose.simplify import affordable, simplified
from bnaudit.diagnose.symptom import ALIKE, CLEAR, Symptom
from bnaudit.formats import FORMATS
from bnaudit.inputs.presets import PRESETS
from bnaudit.outputs import GRADIENT_SUMS, MEANS, OUTPUTS, VARIANCES
from bnaudit.recipe import Recipe
from bnaudit.results import Measurement
from bnaudit.results.facts import facts_of

# A confirmed case stands for those of its path, dtype and output whose ratio is at most so many times
# smaller or larger. Any other is tested, since it may be a second defect inside the first one's conditions.
_SMALLER, _LARGER = 256, 4
_TIE_BREAKERS = 512  # of the run's cases, evenly spaced
_FEW_VALUES = 8  # on fewer, any rounding looms large and many formulas agree by chance
_STUDIES_FOR_EACH_PATIENCE = 6  # bounds the work on a kernel whose every failure looks new

Filed = dict[Defect, list[Symptom]]


def _cell(symptom: Symptom) -> tuple[object, ...]:
    output = next((f[0] for f in (MEANS, VARIANCES, GRADIENT_SUMS) if symptom.output in f), symptom.output)
    return symptom.measurement.target, output, symptom.fault, symptom.is_non_finite


class Triage:
    """`labs` has one for each path. A fused path is taken to have the defects of the unfused ones too."""

    def __init__(self, labs: Mapping[str, Lab], measurements: Sequence[Measurement]) -> None:
        self._labs = labs
        # In an order of their own, so that it does not matter how the sweep's work was split.
        measured = sorted(
            (m for m in measurements if not m.is_declined), key=lambda m: (m.path, repr(m.recipe))
        )
        self._others = columns([facts(m) for m in measured[:: len(measured) // _TIE_BREAKERS + 1]])
        self._failing: list[list[Symptom]] = []
        self.defects: list[Defect] = []
        self._tested: set[Defect] = set()
        self._ratios: dict[tuple[Defect, object], list[float]] = {}
        self._settled: dict[Symptom, Defect | None] = {}
        patience = PRESETS[next(iter(labs.values())).plan.preset].patience
        self._patience, self._fruitless, self._studies_left = (
            patience,
            0,
            _STUDIES_FOR_EACH_PATIENCE * patience,
        )
        for lab in labs.values():
            lab.known_formulas = lambda m: [d.proof.formula for d in self._touching(m) if d.proof.formula]
        self.add(measured)

    def add(self, measurements: Sequence[Measurement]) -> None:
        self._failing += sorted((Symptom.all_in(m) for m in measurements if m.exceeds()), key=self._urgency)

    def _urgency(self, symptoms: list[Symptom]) -> tuple[object, ...]:
        """The clearest first: a defect that is known by then makes short work of its harder cases."""
        recipe, size = symptoms[0].recipe, max(s.capped_ratio for s in symptoms)
        return (
            self._labs[symptoms[0].measurement.path].path.fused,
            any(s.is_non_finite for s in symptoms),
            list(FORMATS).index(recipe.dtype),
            recipe.params != "fp32",
            size < CLEAR or recipe.n < _FEW_VALUES,
            recipe.range == "wide",
            not any(s.is_gross for s in symptoms),
            max(recipe.elements, CHEAP // 64),
            -size,
        )

    def _candidates(self, measurement: Measurement) -> list[Defect]:
        lab = self._labs[measurement.path]
        return [defect for defect in self.defects if defect.lab is lab or lab.path.fused]

    def _touching(self, measurement: Measurement) -> list[Defect]:
        return [defect for defect in self._candidates(measurement) if defect.applies(measurement)]

    def is_stray(self, measurement: Measurement) -> bool:
        return not self._touching(measurement)

    def _is_anothers(self, defect: Defect, symptom: Symptom) -> bool:
        """Whether another defect applies, and has been seen to cause an error of this size."""
        others = (d for d in self._touching(symptom.measurement) if d is not defect and d.reaches(symptom))
        sizes = (
            s.capped_ratio for d in others for s in d.confirmed if s.is_non_finite == symptom.is_non_finite
        )
        return any(size / _SMALLER <= symptom.capped_ratio <= size * ALIKE for size in sizes)

    def _distance(self, defect: Defect, symptom: Symptom) -> float:
        """How far its ratio is from that of a confirmed case which stands for it, in bits."""
        size, seen = symptom.capped_ratio, self._ratios.get((defect, _cell(symptom)), ())
        near = (ratio for ratio in seen if ratio / _SMALLER <= size <= ratio * _LARGER)
        return min((abs(math.log2(size / ratio)) for ratio in near), default=math.inf)

    def _owners(self, symptoms: list[Symptom]) -> Iterator[tuple[Symptom, Defect | None]]:
        """Each symptom of a call with its defect, if that is known. The caller may find it out in between."""
        upstream: list[tuple[Symptom, Defect]] = []
        for symptom in symptoms:
            owner = self._settled.get(symptom) or next(
                (
                    d
                    for s, d in upstream
                    if d.reaches(symptom) and symptom.capped_ratio <= ALIKE * s.capped_ratio
                ),
                None,
            )
            if not owner and not symptom.measurement.fatal:
                distances = {d: self._distance(d, symptom) for d in self._touching(symptom.measurement)}
                owner = min(
                    (d for d in distances if distances[d] < math.inf), key=distances.__getitem__, default=None
                )
            yield symptom, owner
            if owner := owner or self._settled.get(symptom):
                upstream.append((symptom, owner))

    def _file(self, symptom: Symptom, defect: Defect) -> None:
        self._settled[symptom] = defect
        self._ratios.setdefault((defect, _cell(symptom)), []).append(symptom.capped_ratio)

    def _kin(self, symptom: Symptom) -> list[Defect]:
        """The defects that a symptom may turn out to be. One on a route stays with that route."""
        candidates = self._candidates(symptom.measurement)
        route = next(iter(on_its_route(candidates, symptom)), None)
        return [d for d in candidates if not d.parent or not route_of(d.parent) or d.parent is route]

    def _recognised(self, lab: Lab, symptom: Symptom) -> tuple[Defect, Proof] | None:
        named = [defect for defect in self._kin(symptom) if not defect.is_unknown]
        for defect in sorted(named, key=lambda d: not d.applies(symptom.measurement)):
            if proof := defect.proof_in(lab, symptom):
                return defect, proof
        return None

    def _simplified(self, lab: Lab, symptom: Symptom) -> Symptom:
        """It stays out of the conditions of other defects, or it would slide into one of them."""
        if symptom.measurement.fatal:
            return symptom
        own = symptom.measurement
        avoided = [
            d for d in self._candidates(own) if not d.is_unknown and d.reaches(symptom) and not d.applies(own)
        ]

        def allows(recipe: Recipe) -> bool:
            known = facts_of(recipe, recipe.threads or lab.plan.threads)
            return not any(defect.conditions.hold(known) for defect in avoided)

        return simplified(lab, affordable(lab, symptom), allows)

    def _source(self, simple: Symptom) -> Symptom:
        """The first output of the simplified call that is off by enough to have caused this one."""
        for symptom, owner in self._owners(Symptom.all_in(simple.measurement)):
            is_feeding = not symptom.output or OUTPUTS[symptom.output].role != "running"
            if (
                not owner
                and is_feeding
                and not symptom.fault
                and simple.capped_ratio <= ALIKE * symptom.capped_ratio
            ):
                return symptom
            if symptom.output == simple.output:
                break
        return simple

    def _absorbing(self, symptom: Symptom, simple: Symptom, proof: Proof) -> Defect | None:
        """The known defect that an unexplained failure is taken to be."""
        there = [d for d in self._touching(simple.measurement) if d.could_cause(simple)]
        # A rounding error comes and goes by luck, so its conditions cannot tell two of them apart.
        near = there if proof.kind == "logic" else self._candidates(simple.measurement)
        if alike := [d for d in near if d.is_unknown and (d.stage, d.kind) == (proof.stage, proof.kind)]:
            return alike[0]
        # Harsh values blow a known defect up past what its test can see, and two at once fit neither's.
        # But a logic bug on ordinary values is not what a known rounding error looks like.
        is_plain_bug = (
            proof.kind == "logic" and simple.recipe.range != "wide" and simple.recipe.weights != "zero"
        )
        there = [d for d in there if not is_plain_bug or (d.kind == "logic" and not d.proof.formula)]
        return min(
            there,
            key=lambda d: (not d.applies(symptom.measurement), self._distance(d, symptom)),
            default=None,
        )

    def _study(self, lab: Lab, symptom: Symptom) -> None:
        simple = self._source(self._simplified(lab, symptom))
        known = self._recognised(lab, simple)
        simple, proof = (
            (simple, known[1])
            if known
            else explained(lab, simple, is_new=not self._touching(simple.measurement))
        )
        defect = known[0] if known else None
        if not defect and proof.cause != "unknown":
            defect = next((d for d in self._kin(simple) if d.proof.key == proof.key), None)
        if not defect and proof.cause == "unknown" and (absorbing := self._absorbing(symptom, simple, proof)):
            self._fruitless = self._fruitless + 1 if absorbing.applies(symptom.measurement) else 0
            absorbing.widen(symptom)
            self._file(symptom, absorbing)
            return
        self._fruitless = self._fruitless + 1 if defect and defect.applies(symptom.measurement) else 0
        if defect:
            defect.confirm(simple, proof)
        else:
            parent = parent_of(self._candidates(simple.measurement), lab, simple, proof)
            self.defects.append(defect := Defect(lab, proof, simple, self._others, parent))
            defect.widen(simple)
            defect.find_conditions(self._is_anothers)
            self._take_over_unknowns(defect)
        defect.widen(symptom)
        self._file(symptom, defect)

    def _take_over_unknowns(self, named: Defect) -> None:
        """An error that was too slight to prove anything may be a case of what has been proved since."""
        for defect in [d for d in self.defects if d.is_unknown and not named.is_unknown and not d.parent]:
            if defect.lab is named.lab and (proof := named.proof_in(defect.lab, defect.example)):
                named.confirm(defect.example, proof)
                self.defects = [d for d in self.defects if defect not in (d, d.parent)]
                self._settled = {s: d for s, d in self._settled.items() if not d or d in self.defects}

    def _look_into(self, symptom: Symptom) -> None:
        lab = self._labs[symptom.measurement.path]
        self._settled[symptom] = None
        is_new_ground = not any(d.reaches(symptom) for d in self._touching(symptom.measurement))
        routes = on_its_route(self._candidates(symptom.measurement), symptom)
        route = next((d for d in routes if d.reaches(symptom)), None)
        if (
            route
            and route.applies(symptom.measurement)
            and not symptom.is_non_finite
            and is_gone_in_fp32(lab, symptom)
        ):
            self._file(symptom, route)
        elif known := self._recognised(lab, symptom):
            known[0].confirm(symptom, known[1])
            self._file(symptom, known[0])
        elif self._studies_left and (is_new_ground or self._fruitless < self._patience):
            self._studies_left -= 1
            self._study(lab, symptom)
        elif likely := self._likeliest(symptom):
            self._file(symptom, likely)

    def _likeliest(self, symptom: Symptom) -> Defect | None:
        there = [defect for defect in self._touching(symptom.measurement) if defect.reaches(symptom)]
        return min(there, key=lambda d: (self._distance(d, symptom), d.kind == "logic"), default=None)

    def _go_through(self) -> None:
        for symptoms in self._failing:
            for symptom, owner in self._owners(symptoms):
                if not owner and symptom not in self._settled:
                    self._look_into(symptom)

    def run(self) -> Filed:
        """Each defect with its symptoms. A symptom that meets no defect's conditions is under none."""
        self._go_through()
        while untested := [defect for defect in self.defects if defect not in self._tested]:
            for defect in untested:
                defect.test_conditions(self._is_anothers)
            self._tested.update(untested)
            self._go_through()
        filed: Filed = {defect: [] for defect in self.defects}
        for symptoms in self._failing:
            for symptom, owner in self._owners(symptoms):
                if owner := owner or self._likeliest(symptom):
                    filed[owner].append(symptom)
        for defect in [d for d in filed if d.is_unknown and d.kind == "precision"]:
            # Met before a known defect's conditions had grown to hold it.
            named = (
                d for d in filed if not d.is_unknown and d.lab is defect.lab and d.could_cause(defect.example)
            )
            if home := next((d for d in named if all(d.applies(s.measurement) for s in filed[defect])), None):
                filed[home] += filed.pop(defect)
        return filed
