"""Joining the shards of one sweep."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bnaudit import store
from bnaudit.diagnose.write_up.merging import diagnoses_of, filed
from bnaudit.errors import InputError
from bnaudit.results import PathInfo, RunData, SpotCheck


def _modules(path: PathInfo) -> dict[str, str]:
    """The digests of a kernel's modules, under names that do not depend on where the checkout is."""
    root = os.path.commonpath([os.path.dirname(file) for file in path.modules]) if path.modules else ""
    location = path.source.rpartition(":")[0]
    root = os.path.dirname(location) if os.path.isabs(location) else root
    return {os.path.relpath(file, root): digest for file, digest in path.modules.items()}


def difference(a: RunData, b: RunData) -> str:
    """Why two runs are not parts of one sweep; empty if they are."""
    for key in (name for name in a.plan.fields() if name != "named"):
        if (first := getattr(a.plan, key)) != (second := getattr(b.plan, key)):
            if key == "workloads":
                return "they differ in their workloads' layers (see --workload and --every-layer)"
            return f"they differ in {key} ({first} and {second})"
    if odd := {path.name for path in a.paths} ^ {path.name for path in b.paths}:
        return f"only one has {', '.join(sorted(odd))}"
    for path in a.paths:
        other = b.path_info(path.name)
        if path.source_digest != other.source_digest:
            return f"the source of {path.name} differs between them"
        own, others = _modules(path), _modules(other)
        if edited := sorted(file for file in own.keys() & others.keys() if own[file] != others[file]):
            return f"{edited[0]}, which {path.name} loads, differs between them"
        if path.unavailable.keys() != other.unavailable.keys():
            return f"{path.name} is available to only one of them"
    return ""


def _check(folders: Sequence[Path], runs: Sequence[RunData]) -> None:
    for folder, run in zip(folders, runs, strict=True):
        if run.shard is None:
            raise InputError(f"{folder} is not a shard; to see whole runs side by side, use `bnaudit report`")
        if not run.complete:
            raise InputError(
                f"{folder} is incomplete; finish it with `bnaudit sweep --resume --out {folder}`"
            )
        if why := difference(runs[0], run):
            raise InputError(f"{folders[0]} and {folder} are not shards of one sweep: {why}")
    shards = Counter(run.shard for run in runs if run.shard)
    counts = sorted({count for _, count in shards})
    if len(counts) > 1:
        raise InputError(f"these shards come from different splits, into {counts[0]} and into {counts[-1]}")
    for index in range(1, counts[0] + 1):
        if (given := shards[index, counts[0]]) != 1:
            raise InputError(f"shard {index}/{counts[0]} is {'given more than once' if given else 'missing'}")


def merge(given: Sequence[Path], out: Path, *, overwrite: bool = False) -> RunData:
    folders = [store.run_folder(place) for place in given]
    if any(out.resolve() == folder.resolve() for folder in folders):
        raise InputError(f"--out {out} is one of the shards; choose another folder")
    runs = [store.read_run(folder) for folder in folders]
    _check(folders, runs)
    filing = filed([diagnosis for run in runs for diagnosis in diagnoses_of(run)])
    merged = replace(
        runs[0],
        shard=None,
        measurements=tuple(m for run in runs for m in run.measurements),
        environments={key: value for run in runs for key, value in run.environments.items()},
        **filing._asdict(),
        limits=(),  # those of an old shard hold for its own cases alone
        timings_count=any(run.timings_count for run in runs),
        spot_check=SpotCheck.combined([run.spot_check for run in runs]),
        searched=sum(run.searched for run in runs),
        remarks=tuple(dict.fromkeys(remark for run in runs for remark in run.remarks)),
        seconds=round(sum(run.seconds for run in runs), 1),
    )
    store.write_run(out, merged, overwrite=overwrite)
    return merged
