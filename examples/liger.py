"""Liger's Triton kernels for layer, RMS and group norm. Their modules need only a declaration.

On a GPU:     bnaudit sweep --kernel examples/liger.py:group_norm --preset quick
Without one:  add --interpret
"""

from functools import partial

from liger_kernel.transformers.group_norm import LigerGroupNorm
from liger_kernel.transformers.layer_norm import LigerLayerNorm
from liger_kernel.transformers.rms_norm import LigerRMSNorm

import bnaudit

declare = partial(bnaudit.kernel, device="cuda", params="cast", requires="parameters")

layer_norm = declare(LigerLayerNorm, name="layer_norm", op="layer_norm")
rms_norm = declare(LigerRMSNorm, name="rms_norm", op="rms_norm", rounds_before_weight=True, overwrites="dy")
group_norm = declare(LigerGroupNorm, name="group_norm", op="group_norm")
