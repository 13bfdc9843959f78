"""Turn the archives of benchmarks/gpu_all.py into reports/gpu. It needs no GPU.

    python reports/collect_gpu.py ARCHIVE... [--into DIR]

Each archive replaces its own part and leaves the others. Nothing is changed unless all can be read.
"""

import argparse
import json
import lzma
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from refresh import ROOT, pack

from bnaudit import store
from bnaudit.conclusion.record import Conclusion
from bnaudit.conclusion.screen import screen
from bnaudit.report.assembly import environment
from bnaudit.wording import code_block

PARTS = ("cudnn", "torch", "fused")
VERSION = 1
HEADING = "# Runs on a GPU"


def runs_in(part):
    return sorted(header.parent for header in part.glob(f"*/{store.HEADER}"))


def prepared(archive, folder, *, is_published):
    """Unpack one archive, make its pages, and return the name of its part."""
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    summary = json.loads((folder / "part.json").read_text())
    if summary.get("version") != VERSION or summary.get("part") not in PARTS:
        raise ValueError("it is not from this version of benchmarks/gpu_all.py")
    if summary["rehearsal"] and is_published:
        raise ValueError("it is a rehearsal, which says nothing of a GPU")
    measured = 0
    for place in runs_in(folder):
        run = store.read_run(place)
        if any(m.outputs for m in run.measurements):
            measured += 1
            pack(place)
        else:
            shutil.rmtree(place)  # its log says why
    if not measured:
        raise ValueError("none of its sweeps measured anything")
    return summary["part"]


def index(into):
    yield f"{HEADING}\n\n[docs/gpu.md](../../docs/gpu.md) says how these are made."
    for part in (into / name for name in PARTS if (into / name).is_dir()):
        summary = json.loads((part / "part.json").read_text())
        yield f"## {part.name}" + " (a rehearsal, without a GPU)" * summary["rehearsal"]
        yield "; ".join(summary["steps"]) + "."
        for place in runs_in(part):
            run = store.read_run(place)
            facts = environment(run)
            yield f"### [{place.name}]({part.name}/{place.name}/{store.REPORT})"
            setting = ", ".join(f"{key} {facts[key]}" for key in ("gpu", "cudnn", "torch") if key in facts)
            yield f"`{run.command}`, with {setting}." + " It was stopped before its end." * (not run.whole)
            yield code_block(screen(Conclusion.of(run)), "text")


def in_the_way(into):
    """What is there that this script did not write."""
    readme = into / "README.md"
    if into.exists() and not into.is_dir():
        yield into
    if readme.exists() and not readme.read_bytes().startswith(HEADING.encode()):
        yield readme
    yield from (
        into / name for name in PARTS if (into / name).exists() and not (into / name / "part.json").exists()
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("archives", nargs="+", type=Path, metavar="ARCHIVE")
    parser.add_argument("--into", type=Path, default=ROOT / "reports" / "gpu", metavar="DIR")
    options = parser.parse_args()
    into, ready = options.into.resolve(), {}
    for place in in_the_way(into):
        parser.exit(2, f"{place} is in the way; move it, or choose another --into\n")
    with tempfile.TemporaryDirectory() as temporary:
        for number, archive in enumerate(options.archives):
            folder = Path(temporary, str(number))
            try:
                part = prepared(archive, folder, is_published=into.is_relative_to(ROOT / "reports"))
            except (OSError, EOFError, ValueError, tarfile.TarError, lzma.LZMAError) as error:
                parser.exit(2, f"cannot use {archive}: {str(error).splitlines()[0]}\n")
            if ready.setdefault(part, folder) != folder:
                parser.exit(2, f"two archives hold the part {part}; give one\n")
        into.mkdir(parents=True, exist_ok=True)
        for part, folder in ready.items():
            shutil.rmtree(into / part, ignore_errors=True)
            shutil.move(folder, into / part)
    (into / "README.md").write_text("\n\n".join(index(into)) + "\n", encoding="utf-8")
    print(into / "README.md")


if __name__ == "__main__":
    sys.exit(main())
