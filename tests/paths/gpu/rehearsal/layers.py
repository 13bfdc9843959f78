"""The workloads' layers at a size that the host can afford. They keep their widths, and stay distinct."""

from bnaudit.inputs.workloads import NETWORKS

_REAL = list(dict.fromkeys(shape for n in NETWORKS.values() for shape in (*n.layers, *n.deep_adds)))
_IMAGES = list(dict.fromkeys((shape[0], *shape[2:]) for shape in _REAL))


def shrunk(shape):
    """Each real batch and image gets a batch of its own, which no case of the grid has with such a width."""
    return (9 + 2 * _IMAGES.index((shape[0], *shape[2:])), shape[1], *[2] * len(shape[2:]))


REAL_SHAPE = {shrunk(shape): shape for shape in _REAL}
