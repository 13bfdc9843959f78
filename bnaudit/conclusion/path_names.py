"""Paths as a reader knows them."""

from collections.abc import Collection
from os.path import basename

from bnaudit import paths as registry
from bnaudit.results import RunData
from bnaudit.results.plan import KERNEL_PREFIX
from bnaudit.results.replaying import taken_from
from bnaudit.results.tally import grouped

_LAYOUTS = {"contiguous": "contiguous", "channels_last": "channels-last", "strided": "mixed or odd strides"}


def title_of(run: RunData, name: str, layout: str = "") -> str:
    """With the layout, if one is given and the path has several."""
    path, known = run.path_info(name), registry.built_in().get(name)
    title = (known and known.title) or name
    if path.is_kernel:
        title = basename(taken_from(path.source)[0]) or name.removeprefix(KERNEL_PREFIX)
        if sum(basename(taken_from(other.source)[0]) == title for other in run.paths) > 1:
            title = taken_from(path.source)[0]
    return f"{title} ({_LAYOUTS[layout]})" if layout and len(path.layouts) > 1 else title


def families(names: Collection[str]) -> str:
    """Many paths in few words, as --path takes them: cudnn.* for all that start so."""
    groups = grouped(
        dict.fromkeys(names), lambda n: ".".join(n.split(".")[: 2 if n.startswith("torch.") else 1])
    )
    words = []
    for family, members in groups.items():
        every = [name for name in registry.registered() if name.startswith(f"{family}.")]
        words += [f"{family}.*"] if len(members) == len(every) > 1 else members
    return ", ".join(words)
