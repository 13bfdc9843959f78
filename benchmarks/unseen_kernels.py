"""Set a sweep's root causes beside an answer key that was written with the kernels, before any sweep.

python benchmarks/unseen_kernels.py ANSWERS.toml [NAME...]

tests/regression/answers.toml shows the form of the key. This scores causes and stages; the conditions are
printed, to be compared by reading.
"""

import sys
import tomllib
from collections import Counter
from pathlib import Path

import bnaudit


def main(answers, *names):
    key, counts = tomllib.loads(Path(answers).read_text(encoding="utf-8")), Counter()
    names = names or list(key)
    options = {"dtype": "fp16", "params": "fp32", "preset": "quick", "workload": "none", "jobs": 2}
    for name in names:
        faults, source = key[name]["faults"], f"{Path(answers).with_name(key[name]['file'])}:{name}"
        roots = bnaudit.sweep(source, op=key[name]["op"], **options).root_causes
        named = {root.cause for root in roots} - {"unknown"}
        marks = {
            "caught": bool(roots),
            "wrong cause": bool(named - {cause for fault in faults for cause in fault["causes"]}),
            "every cause right": all(named & set(fault["causes"]) for fault in faults),
            "every stage right": {fault["stage"] for fault in faults} <= {root.stage for root in roots},
        }
        marks["every cause right"] &= not marks["wrong cause"]
        counts.update(marks)
        print(f"{name}: {', '.join(mark for mark, holds in marks.items() if holds) or 'missed'}")
        for fault in faults:
            print(f"  key: {'/'.join(fault['causes'])}, {fault['stage']}, {fault['when']}")
        for root in roots:
            print(f"  {root.id}: {root.cause}, {root.stage}, {root.when} ({root.title})")
    print(f"Of {len(names)} kernels: {', '.join(f'{mark} {count:d}' for mark, count in counts.items())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
