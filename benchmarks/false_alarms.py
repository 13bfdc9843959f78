"""Sweep the sound algorithms of the tests on several seeds. Any alarm is false.

python benchmarks/false_alarms.py [--op OP [--most-elements N]] [--preset quick] [SEED...]

The seeds are by default 1 to 5, since the tests have 0.
"""

import argparse
import math
import runpy
import sys
from pathlib import Path

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.engine.request import SweepRequest
from bnaudit.engine.sweeping import sweep
from bnaudit.floats.formats import FORMATS

TESTS = Path(__file__).parents[1] / "tests"


def choices_for(op, seed, most_elements):
    if op == "batch_norm":
        file = TESTS / "support/algorithms.py"
        return {"kernel": [f"{file}:{name}" for name in runpy.run_path(str(file))["SOUND"]]}
    norms = runpy.run_path(str(TESTS / "other_norms/kernels.py"))
    # These copy x into rows first, so its strides play no part. Odd seeds have only cast parameters.

    class Declining(norms["TwoPass"]):
        def run(self, x, *arguments, **keywords):
            if x.numel() > most_elements:
                raise NotImplementedError("too large")
            return super().run(x, *arguments, **keywords)

    kernels = [
        norms["kernel"](op, Declining, kind, name=kind.__name__, layouts="contiguous")
        for kind in norms["SOUND"]
    ]
    return {"kernel": kernels, "op": op, "params": "cast" if seed % 2 else None}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(1, 6))
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--op", default="batch_norm")
    parser.add_argument("--most-elements", type=float, default=math.inf, help="of a case of another op")
    options = parser.parse_args()
    alarms = 0
    for seed in options.seeds:
        choices = {"dtype": list(FORMATS), "range": COUNTED_RANGES, "preset": options.preset, "seed": seed}
        results = sweep(
            SweepRequest(**choices, **choices_for(options.op, seed, options.most_elements))
        ).results
        for result in (result for result in results if result.verdict != "sound"):
            alarms += 1
            print(f"FALSE ALARM {result.target}: {result.verdict} on {result.total.worst.recipe}")
        worst = max(results, key=lambda result: result.worst_ratio)
        cases = sum(result.cases for result in results)
        print(f"seed {seed}: {cases:,} cases, worst ratio {worst.worst_ratio} ({worst.target})", flush=True)
    print(f"{alarms} false alarms")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
