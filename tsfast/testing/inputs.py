"""Operator inputs with planted selections.

The operators select queries or delays, and a near-tie changes their result by far more than rounding error. With these
inputs every implementation selects the same ones, at any precision and with any key sample.
"""

import torch
from torch import Tensor

from tsfast.ops import delay_count, sparse_count

_LAZY_QUERY_SCALE = 1e-3
_KEY_OFFSET = 8


def plant_active_queries(q: Tensor, k: Tensor, factor: float, generator: torch.Generator) -> None:
    """Modify standard normal `q` and `k` [B,L,H,E] in place, so that random queries lead the sparsity measure."""
    batch, length, heads, head_dim = q.shape
    # With positive first channels, the largest sampled score of each query is positive and proportional to its scale.
    k[..., 0] += _KEY_OFFSET
    q[..., 0] = head_dim**0.5 / 2
    ranks = torch.rand(batch, length, heads, 1, device=q.device, generator=generator).argsort(1)
    q *= torch.where(ranks < sparse_count(length, factor), 1, _LAZY_QUERY_SCALE)


def plant_delays(k: Tensor, factor: float, generator: torch.Generator) -> Tensor:
    """Queries that are a weighted sum of shifts of the standard normal keys `k` [B,L,H,E]."""
    length = k.shape[1]
    delays = torch.randperm(length, device=k.device, generator=generator)[: delay_count(length, factor)].tolist()
    q = torch.zeros_like(k)
    for rank, delay in enumerate(delays):
        q.add_(k.roll(delay, 1), alpha=(2 - rank / len(delays)) / length)
    return q
