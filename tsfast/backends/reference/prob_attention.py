"""ProbSparse attention. q is [B,L,H,E], k is [B,S,H,E] and v is [B,S,H,D].

`lengths` and `key_lengths` [B] count the valid steps of padded queries and keys. With `lengths`, entries of `active`
outside a sample's valid steps, such as -1, are empty slots.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.dropout import get_dropout_mask, mix_bits
from tsfast.backends.reference.precision import matmul_fp32, upcast_half


def get_tail_mask(lengths: Tensor, size: int) -> Tensor:
    """[B,`size`]: true from index `lengths[b]` onwards."""
    return torch.arange(size, device=lengths.device) >= lengths[:, None]


def zero_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x if lengths is None else torch.where(get_tail_mask(lengths, x.shape[1])[:, :, None, None], 0, x)


def get_sparse_counts(lengths: Tensor, factor: float) -> Tensor:
    """[B]: factor * ceil(ln length), within [1, length]."""
    return (lengths.double().log().ceil() * factor).long().clamp(min=1).minimum(lengths)


def get_sample_by_length(
    sample: Tensor | None, key_lengths: Tensor, seed: int | None, seeded_shape: Sequence[int] | None
) -> Tensor | None:
    """[B,L,n] or [B,1,n]: `sample` modulo each key length, or the hash of `sample_keys` with a 32-bit `seed`."""
    if seed is not None and seeded_shape is not None:
        hashes = mix_bits(mix_bits(torch.full_like(key_lengths, seed)) ^ key_lengths)
        for size in seeded_shape:
            hashes = mix_bits(hashes[..., None] ^ torch.arange(size, device=key_lengths.device))
        sample = hashes if len(seeded_shape) == 2 else hashes[:, None]
    return None if sample is None else sample % key_lengths[:, None, None]


def reduce_padded_scores(scores: Tensor, counts: Tensor, key_lengths: Tensor) -> Tensor:
    """The measure from the first `counts[b]` columns of `scores` [B,...,...,n]."""
    is_unused = get_tail_mask(counts, scores.shape[3])[:, None, None]
    total = scores.masked_fill(is_unused, 0).sum(3)
    return scores.masked_fill(is_unused, -torch.inf).amax(3) - total / key_lengths[:, None, None]


def _transpose_keys(k: Tensor) -> Tensor:
    """[B,H,E,S]. Inductor's attention patterns misread a single `permute` here when B is 1."""
    return k.transpose(1, 2).transpose(2, 3)


def sparsity_measure(
    q: Tensor,
    k: Tensor,
    sample: Tensor | None = None,
    key_lengths: Tensor | None = None,
    factor: float = 0.0,
    seed: int | None = None,
    seeded_shape: Sequence[int] | None = None,
) -> Tensor:
    """[B,H,L]: max - sum / S of each query's scores over `sample`, which is [L,n], [n] or None for all keys.

    The other arguments apply with `key_lengths`: each sample uses as many keys as `factor` gives for its length.
    """
    scores = matmul_fp32(q.transpose(1, 2), _transpose_keys(k))
    if key_lengths is None:
        if sample is not None:
            scores = scores.gather(3, sample.expand(*scores.shape[:3], sample.shape[-1]))
        return scores.amax(3) - scores.sum(3) / k.shape[1]
    key_lengths = key_lengths.clamp(1, k.shape[1])
    sample = get_sample_by_length(sample, key_lengths, seed, seeded_shape)
    if sample is None:
        return reduce_padded_scores(scores, key_lengths, key_lengths)
    scores = scores.gather(3, sample[:, None].expand(*scores.shape[:3], sample.shape[-1]))
    return reduce_padded_scores(scores, get_sparse_counts(key_lengths, factor), key_lengths)


def top_queries(measure: Tensor, count: int, lengths: Tensor | None = None, factor: float = 0.0) -> Tensor:
    """[B,H,count]: the queries with the largest measure, in no particular order. NaN ranks highest.

    With `lengths`, each sample gets as many as `factor` gives for its length, followed by -1.
    """
    if lengths is None:
        return measure.topk(count, sorted=False).indices.contiguous()
    is_padding = get_tail_mask(lengths, measure.shape[2])[:, None]
    measure = measure.clamp(min=torch.finfo(measure.dtype).min).masked_fill(is_padding, -torch.inf)
    is_empty = get_tail_mask(get_sparse_counts(lengths, factor), count)[:, None]
    return measure.topk(count).indices.masked_fill(is_empty, -1).contiguous()


def replace_empty_slots(active: Tensor, lengths: Tensor | None, row: int) -> Tensor:
    return active if lengths is None else torch.where((active < 0) | (active >= lengths[:, None, None]), row, active)


def _expand_rows(active: Tensor, width: int) -> Tensor:
    """[B,H,u] row numbers, as an index that gathers or scatters whole rows of [B,H,L,`width`]."""
    return active[..., None].expand(-1, -1, -1, width)


def scatter_rows(target: Tensor, active: Tensor, rows: Tensor, lengths: Tensor | None) -> Tensor:
    """`target` [B,H,L,D] with `rows` [B,H,u,D] at the indices `active`."""
    if lengths is None:
        return target.scatter(2, _expand_rows(active, rows.shape[3]), rows)
    extra_row = target.shape[2]
    index = _expand_rows(replace_empty_slots(active, lengths, extra_row), rows.shape[3])
    return F.pad(target, (0, 0, 0, 1)).scatter(2, index, rows)[:, :, :extra_row]


def mask_scores(
    scores: Tensor, active: Tensor, causal: bool, lengths: Tensor | None, key_lengths: Tensor | None
) -> Tensor:
    """`scores` [B,H,u,S] with -inf for later keys if `causal`, for padded keys and for empty slots."""
    masks = []
    if causal:
        masks.append(torch.arange(scores.shape[3], device=scores.device) > active[..., None])
    if key_lengths is not None:
        masks.append(get_tail_mask(key_lengths, scores.shape[3])[:, None, None])
    if lengths is not None:
        masks.append(replace_empty_slots(active, lengths, -1)[..., None] < 0)
    for mask in masks:
        scores = torch.where(mask, -torch.inf, scores)
    return scores


def active_probabilities(
    q: Tensor,
    k: Tensor,
    active: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    is_bias_gathered: bool = False,
) -> Tensor:
    """[B,H,u,S]: the softmax of the active queries' scores plus `bias`.

    `bias` is [B,1,L,S], or with `is_bias_gathered` its active rows [B,H,u,S]. In that case, and in a padded batch, a
    row without an unmasked key is zero.
    """
    q, k, rows = zero_padding(q, lengths), zero_padding(k, key_lengths), replace_empty_slots(active, lengths, 0)
    scores = matmul_fp32(q.transpose(1, 2).gather(2, _expand_rows(rows, q.shape[3])), _transpose_keys(k)) * scale
    if bias is not None:
        if not is_bias_gathered:
            bias = bias.expand(-1, q.shape[2], -1, -1).gather(2, _expand_rows(rows, k.shape[1]))
        scores = scores + bias.to(scores.dtype)
    scores = mask_scores(scores, active, causal, lengths, key_lengths)
    if lengths is None and not is_bias_gathered:
        return scores.softmax(3)
    is_fully_masked = (scores == -torch.inf).all(3, keepdim=True)
    return scores.masked_fill(is_fully_masked, 0).softmax(3).masked_fill(is_fully_masked, 0)


def compute_fill(
    values: Tensor, is_fill_cumulative: bool, key_lengths: Tensor | None, fill_weights: Tensor | None
) -> Tensor:
    """The lazy rows, broadcastable to [B,H,L,D], from `values` [B,H,S,D] whose padding is zero.

    They are the running sum or the mean. `fill_weights` [B,H,L] multiplies the running or the total sum instead.
    """
    sums = values.cumsum(2) if is_fill_cumulative else values.sum(2, keepdim=True)
    if fill_weights is not None:
        return sums * fill_weights[..., None]
    if is_fill_cumulative:
        return sums
    return sums / (values.shape[2] if key_lengths is None else key_lengths[:, None, None, None])


def weigh_values(probabilities: Tensor, values: Tensor, dropout_mask: Tensor | None, dropout_scale: float) -> Tensor:
    """dropout(`probabilities`) @ `values`. `dropout_mask` is a boolean mask or a seed."""
    if dropout_mask is not None:
        probabilities = probabilities * get_dropout_mask(dropout_mask, probabilities, dropout_scale) * dropout_scale
    return matmul_fp32(probabilities, values)


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    active: Tensor,
    bias: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    scale: float = 1.0,
    dropout_scale: float = 1.0,
    causal: bool = False,
    is_fill_cumulative: bool = False,
    head_major: bool = False,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    fill_weights: Tensor | None = None,
    is_bias_gathered: bool = False,
) -> Tensor:
    """Attention for the `active` queries and `compute_fill` for the others: [B,L,H,D], or [B,H,L,D] if `head_major`."""
    probabilities = active_probabilities(q, k, active, bias, scale, causal, lengths, key_lengths, is_bias_gathered)
    values = upcast_half(zero_padding(v, key_lengths)).transpose(1, 2)
    fill = compute_fill(values, is_fill_cumulative, key_lengths, fill_weights)
    if not is_fill_cumulative and fill_weights is None:
        fill = fill.repeat(1, 1, q.shape[1], 1)
    out = scatter_rows(fill, active, weigh_values(probabilities, values, dropout_mask, dropout_scale), lengths)
    out = zero_padding(out.to(v.dtype).transpose(1, 2), lengths)
    return (out.transpose(1, 2) if head_major else out).contiguous()
