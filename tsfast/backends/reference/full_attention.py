"""Softmax attention over all keys."""

import torch
from torch import Tensor

from tsfast.backends.reference.prob_attention import active_probabilities, weigh_values, zero_padding


def dense_probabilities(
    q: Tensor,
    k: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """[B,H,L,S] for head-major q [B,H,L,E] and k [B,H,S,E]. Without padding, its dtype is that of the hosts' code."""
    if lengths is not None or key_lengths is not None:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return _compute_probabilities(q, k, bias, scale, causal, lengths, key_lengths).to(q.dtype)
    scores = (q * scale) @ k.transpose(2, 3)
    if causal:
        is_later = torch.arange(k.shape[2], device=k.device) > torch.arange(q.shape[2], device=q.device)[:, None]
        scores = scores.masked_fill(is_later, -torch.inf)
    return (scores if bias is None else scores + bias).softmax(3)


def _compute_probabilities(
    q: Tensor,
    k: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
) -> Tensor:
    all_queries = torch.arange(q.shape[1], device=q.device).expand(q.shape[0], q.shape[2], q.shape[1])
    return active_probabilities(q, k, all_queries, bias, scale, causal, lengths, key_lengths, bias is not None)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    scale: float,
    dropout_scale: float,
    causal: bool,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
) -> Tensor:
    """[B,L,H,D] for q [B,L,H,E], k [B,S,H,E], v [B,S,H,D] and `bias` [B,H,L,S]. A fully masked row is zero."""
    probabilities = _compute_probabilities(q, k, bias, scale, causal, lengths, key_lengths)
    out = weigh_values(probabilities, zero_padding(v, key_lengths).transpose(1, 2), dropout_mask, dropout_scale)
    return zero_padding(out.to(v.dtype).transpose(1, 2), lengths).contiguous()
