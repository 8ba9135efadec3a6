"""The numbers of sampled keys, active queries and delays for a length. Each count lies between 1 and the length."""

import math

import torch

from tsfast._compat import is_exporting
from tsfast.ops.backend import requires_aten_graph
from tsfast.ops.validation import require_positive


def _compute_log(length: int) -> float:
    return math.log2(length) * math.log(2)  # `torch.compile` keeps log2 symbolic, but specialises on `math.log`


def _compute_count(length: int, factor: float, sparse: bool, offset: int) -> int:
    count = math.floor(factor * (math.ceil(_compute_log(length + offset)) if sparse else _compute_log(length)))
    return max(1, min(count, length))


@torch.library.custom_op("tsfast::count", mutates_args=())
def _compute_exported_count(length: int, factor: float, sparse: bool, offset: int) -> torch.Tensor:
    """An exported graph may not hold the logarithm of a size, but it may hold an empty tensor of that length."""
    return torch.empty(_compute_count(length, factor, sparse, offset), 0)


@_compute_exported_count.register_fake
def _allocate_count(length: int, factor: float, sparse: bool, offset: int) -> torch.Tensor:
    if isinstance(length, torch.SymInt):
        return torch.empty(torch.library.get_ctx().new_dynamic_size(min=1), 0)
    return torch.empty(_compute_count(length, factor, sparse, offset), 0)


def _get_count(length: int, factor: float, sparse: bool, offset: int = 0) -> int:
    require_positive("factor", factor)
    if is_exporting() and not requires_aten_graph():
        return _compute_exported_count(length, factor, sparse, offset).shape[0]
    if is_exporting():
        length = int(length)  # this specialises the graph on the length, as the hosts' own code does
    return _compute_count(length, factor, sparse, offset)


def sparse_count(length: int, factor: float, log1p: bool = False) -> int:
    """factor * ceil(ln length): ProbSparse's sampled keys, and its active queries."""
    return _get_count(length, factor, True, int(log1p))


def delay_count(length: int, factor: float) -> int:
    """floor(factor * ln length)."""
    return _get_count(length, factor, False)


def is_delay_count_unclamped(length: int, factor: float) -> bool:
    """True if 1 <= factor * ln length < length. It compares with constants, which a traced graph can guard on."""
    if factor < 0.05:  # the first delay would need a length above 4e8
        return False
    min_length = math.ceil(math.exp(1 / factor))
    if factor > 2:  # length - factor * ln length increases for length > factor
        min_length = math.ceil(factor)
        while factor * math.log(min_length) >= min_length:
            min_length += 1
    return length >= min_length
