"""Check that each finding of a run is its framework's doing, and not that of bnaudit's path to it.

    python benchmarks/frameworks_confirm.py reports/frameworks [PATH_GLOB]

A finding's smallest and worst inputs go through tests/paths/frameworks/direct.py, which shares no code with
the paths, and its own script is run. It prints a Markdown table, and exits 1 if any of these shows no fault.
"""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import bnaudit
from bnaudit.executor.measuring import measure_case

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from paths.frameworks.direct import DIRECT, direct_path


def loss(measurement, output):
    if error := measurement.outputs.get(output):
        return error.fault or f"{error.ratio:.3g}"
    return measurement.fault or measurement.verdict


def called_directly(stored, output):
    """Whether a direct call goes wrong in the same output, and the two losses as a cell of the table."""
    (direct,) = measure_case(stored.recipe, [direct_path(stored.path)], stored.threads)
    if output:
        agrees = output in direct.outputs and direct.outputs[output].exceeds()
    else:
        agrees = (direct.verdict, direct.fault) == (stored.verdict, stored.fault)
    return agrees, f"{output} {loss(stored, output)} / {loss(direct, output)}"


def script_fails(file, finding):
    """In this process, since each library takes seconds to load."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            runpy.run_path(str(file), run_name="__main__")
    except SystemExit as stop:
        return stop.code == 1
    except Exception as error:
        print(f"{file}: {error!r}", file=sys.stderr)
        return finding.verdict == "crashed"
    return False


def main(folder, pattern="*"):
    run = bnaudit.load(folder).select(pattern)
    findings = [finding for finding in run.findings if finding.path in DIRECT]
    print("The ratio through bnaudit's path / in a direct call.\n")
    print("| Finding | Path | Cause | Smallest input | Worst input | Its script | Confirmed |")
    print("|---" * 7 + "|")
    confirmed = 0
    for finding in findings:
        on_smallest, smallest = called_directly(finding.smallest, finding.output)
        on_worst, worst = called_directly(finding.worst, finding.worst_output)
        fails = script_fails(run.folder / finding.repro, finding)
        is_confirmed = on_smallest and on_worst and fails
        confirmed += is_confirmed
        cells = (finding.id, finding.target, finding.cause, smallest, worst, "fails" if fails else "NO FAULT")
        print("|", " | ".join(map(str, cells)), "| yes |" if is_confirmed else "| NO |", flush=True)
    print(f"\n{confirmed} of {len(findings)} findings confirmed.")
    if others := sorted({finding.path for finding in run.findings} - DIRECT.keys()):
        print(f"Not checked, for want of a direct call: {', '.join(others)}.")
    return 0 if findings and confirmed == len(findings) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
