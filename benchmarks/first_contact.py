"""How many of a file's faulty kernels the quick grid catches. Each is dropped at its first failing case.

python benchmarks/first_contact.py FILE.py NAME...
"""

import sys

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.executor.measuring import measure_case
from bnaudit.inputs.grid import grid
from bnaudit.paths.importing import import_source
from bnaudit.paths.user import path_of
from bnaudit.results import Plan

file, *names = sys.argv[1:]
left = [path_of(import_source(f"{file}:{name}")[0], default_name=name) for name in names]
points = grid(Plan(("fp16",), ("fp32",), COUNTED_RANGES, preset="quick"))
for recipe in sorted((recipe for point in points for recipe in point.recipes), key=lambda r: r.elements):
    failing = {m.path: m.verdict for m in measure_case(recipe, left) if m.exceeds()}
    for name, verdict in failing.items():
        print(f"{name} is {verdict} on {recipe.describe()}", flush=True)
    left = [path for path in left if path.name not in failing]
print(f"Caught {len(names) - len(left)} of {len(names)}. Passed: {', '.join(path.name for path in left)}")
