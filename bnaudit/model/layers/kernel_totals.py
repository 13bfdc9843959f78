"""The worst that each kernel did, over batches and over layers."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from bnaudit.model.records import KernelError, Layer


@dataclass(frozen=True)
class KernelColumn:
    """One path, layout and kind of parameters, over all the layers."""

    key: tuple[str, str, str]
    verdicts: Counter[str]
    worst: KernelError
    worst_layer: str
    y_max_abs: float


def kernel_columns(layers: Iterable[Layer]) -> list[KernelColumn]:
    groups: dict[tuple[str, str, str], list[tuple[KernelError, str]]] = {}
    for layer in layers:
        for error in layer.kernels:
            groups.setdefault(error.column, []).append((error, layer.name))
    columns = []
    for key, group in groups.items():
        worst, worst_layer = max(group, key=lambda pair: pair[0].harm)
        verdicts = Counter(error.verdict for error, _ in group)
        columns.append(KernelColumn(key, verdicts, worst, worst_layer, max(e.y_max_abs for e, _ in group)))
    return columns


def worse_kernels(earlier: Iterable[KernelError], later: Iterable[KernelError]) -> tuple[KernelError, ...]:
    worst = {error.column: error for error in earlier}
    for error in later:
        other = worst.get(error.column, error)
        worst[error.column] = replace(
            max(other, error, key=lambda each: each.harm), y_max_abs=max(other.y_max_abs, error.y_max_abs)
        )
    return tuple(worst.values())
