"""The `triton` backend: the kernels of each op, and the functions that launch them.

Arguments are taken as valid and non-empty, with any strides. For an op `f`, `f` returns the result and the tensors to
save for `f_backward`, and `supports_f` says whether the kernels accept given arguments.
"""

from . import auto_correlation, decomposition, layers, prob_attention
from .common import device
from .common.config import MAX_HEAD_DIM
from .common.device import KernelError, supports, supports_dtype

__all__ = [
    "MAX_HEAD_DIM",
    "KernelError",
    "auto_correlation",
    "decomposition",
    "device",
    "layers",
    "prob_attention",
    "supports",
    "supports_dtype",
]
