"""ProbSparse attention. q is [B,L,H,E], k is [B,S,H,E] and v is [B,S,H,D].

Selective checkpointing may save any matmul's result, so none is modified in place.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.chunks import Lanes, allocate_result, get_chunk_size, get_sample_size, map_batch
from tsfast.backends.pytorch.full_attention import (
    NO_AXIS,
    ROWS_AXIS,
    SERIES_AXIS,
    RowAttention,
    allocate_logsumexp,
    to_head_major,
)
from tsfast.backends.pytorch.gather import gather_dot
from tsfast.backends.reference import prob_attention as reference
from tsfast.backends.reference.precision import get_accumulator_dtype, upcast_half

_MEASURE_LANES = Lanes(inputs=(SERIES_AXIS, SERIES_AXIS), results=(ROWS_AXIS,))


def _compute_row_maxima(x: Tensor) -> Tensor:
    """`x` is a contiguous [B,...,n]."""
    if x.shape[-1] > thresholds.MAX_POOLED_ROW or not x.is_cpu:
        return x.amax(-1)
    return F.max_pool1d(x.view(x.shape[0] * x.shape[1], -1), x.shape[-1]).view(x.shape[:-1])


def _get_key_rows(sample: Tensor, batch_size: int, key_count: int, head_count: int) -> Tensor:
    """[B,L,H,n]: the rows of a flattened [B,S,H] table for `sample`, which is [L,n] or [B,L,n]."""
    rows = sample.unsqueeze(-2) * head_count + torch.arange(head_count, device=sample.device)[:, None]
    if batch_size == 1:
        return rows.view(1, *rows.shape[-3:])
    return rows + torch.arange(batch_size, device=sample.device).view(-1, 1, 1, 1) * (key_count * head_count)


def _gather_scores(q: Tensor, k: Tensor, key_rows: Tensor) -> Tensor:
    """[B,L,H,n]: only the sampled dot products, with q and k in their own layout."""
    queries, keys = (upcast_half(x).contiguous().view(-1, x.shape[3]) for x in (q, k))
    return gather_dot(queries, keys, key_rows.flatten(0, 2)).view(key_rows.shape)


def _get_gather_sample_size(q: Tensor, k: Tensor, sample_count: int) -> int:
    return max(get_sample_size(q), get_sample_size(k), 2 * q.shape[1] * q.shape[2] * sample_count)


def _compute_gathered_measure(q: Tensor, k: Tensor, sample: Tensor) -> Tensor:
    key_count = k.shape[1]
    get_key_rows = functools.cache(functools.partial(_get_key_rows, sample))

    def compute_slice(q: Tensor, k: Tensor) -> tuple[Tensor]:
        scores = _gather_scores(q, k, get_key_rows(q.shape[0], key_count, q.shape[2]))
        return (torch.sub(_compute_row_maxima(scores), scores.sum(3), alpha=1 / key_count).mT,)

    sample_size = _get_gather_sample_size(q, k, sample.shape[1])
    return map_batch(compute_slice, q, k, sample_size=sample_size, lanes=_MEASURE_LANES)[0]


def _count_queries_per_tile(keys: Tensor) -> int:
    return max(1, thresholds.SCORE_TILE // (keys.shape[1] * keys.shape[2]))


def _get_dense_sample_size(q: Tensor, k: Tensor, sample_count: int) -> int:
    return max(get_sample_size(q), get_sample_size(k), min(q.shape[1] * q.shape[2] * sample_count, get_chunk_size(q)))


def _compute_dense_measure(q: Tensor, k: Tensor, sample: Tensor | None) -> Tensor:
    """Whole matmuls, as [B,H,keys,L]: reductions vectorise over the queries, not over a short sample."""
    key_count, shared_keys, key_indices, repeats = k.shape[1], None, None, None
    if sample is not None and sample.dim() == 2:
        key_indices = sample.T.contiguous()
    elif sample is not None and sample.is_cpu and q.numel() > thresholds.FEW_ELEMENTS:
        shared_keys, counts = sample.unique(return_counts=True)  # a third of a full-length sample repeats
        repeats = counts.to(get_accumulator_dtype(q))[:, None]
    else:
        shared_keys = sample

    def compute_tile(keys: Tensor, queries: Tensor) -> Tensor:
        scores = keys @ queries
        if key_indices is not None:
            scores = scores.gather(2, key_indices.expand(*scores.shape[:2], -1, -1))
        total = scores.sum(2) if repeats is None else (repeats.mT @ scores).squeeze(2)
        return torch.sub(scores.amax(2), total, alpha=1 / key_count)

    def compute_slice(q: Tensor, k: Tensor) -> tuple[Tensor]:
        keys = to_head_major(k if shared_keys is None else k.index_select(1, shared_keys))
        queries, tile_size = to_head_major(q).mT, _count_queries_per_tile(keys)
        if tile_size >= queries.shape[3] or key_indices is not None:
            return (compute_tile(keys, queries),)
        return (torch.cat([compute_tile(keys, tile) for tile in queries.split(tile_size, dim=3)], dim=2),)

    sample_size = _get_dense_sample_size(q, k, key_count if shared_keys is None else shared_keys.shape[0])
    return map_batch(compute_slice, q, k, sample_size=sample_size, lanes=_MEASURE_LANES)[0]


def _compute_padded_measure(q: Tensor, k: Tensor, sample: Tensor | None, counts: Tensor, key_lengths: Tensor) -> Tensor:
    """`sample` is [B,L,n], [B,1,n] or None, and sample b uses its first `counts[b]` keys."""
    has_keys_per_query = sample is not None and sample.shape[1] == q.shape[1]

    def compute_slice(q: Tensor, k: Tensor, sample: Any, counts: Tensor, key_lengths: Tensor) -> tuple[Tensor]:
        if has_keys_per_query:
            scores = _gather_scores(q, k, _get_key_rows(sample, *k.shape[:3]))
            return (reference.reduce_padded_scores(scores, counts, key_lengths).mT,)
        keys = to_head_major(k if sample is None else k.take_along_dim(sample[:, 0, :, None, None], 1))
        tiles = to_head_major(q).split(_count_queries_per_tile(keys), dim=2)
        return (torch.cat([reference.reduce_padded_scores(tile @ keys.mT, counts, key_lengths) for tile in tiles], 2),)

    get_sample_size = _get_gather_sample_size if has_keys_per_query else _get_dense_sample_size
    sample_size = get_sample_size(q, k, k.shape[1] if sample is None else sample.shape[2])
    lanes = Lanes((SERIES_AXIS, SERIES_AXIS, NO_AXIS, NO_AXIS, NO_AXIS), (ROWS_AXIS,))
    return map_batch(compute_slice, q, k, sample, counts, key_lengths, sample_size=sample_size, lanes=lanes)[0]


def sparsity_measure(
    q: Tensor,
    k: Tensor,
    sample: Tensor | None = None,
    key_lengths: Tensor | None = None,
    factor: float = 0.0,
    seed: int | None = None,
    seeded_shape: Sequence[int] | None = None,
) -> tuple[Tensor, SavedTensors]:
    if key_lengths is not None:
        key_lengths = key_lengths.clamp(1, k.shape[1])
        sample = reference.get_sample_by_length(sample, key_lengths, seed, seeded_shape)
        counts = key_lengths if sample is None else reference.get_sparse_counts(key_lengths, factor)
        return _compute_padded_measure(q, k, sample, counts, key_lengths), ()
    if sample is not None and sample.dim() == 2 and k.shape[1] > thresholds.DENSE_PER_SAMPLED * sample.shape[1]:
        return _compute_gathered_measure(q, k, sample), ()
    return _compute_dense_measure(q, k, sample), ()


def top_queries(
    measure: Tensor, count: int, lengths: Tensor | None = None, factor: float = 0.0
) -> tuple[Tensor, SavedTensors]:
    return reference.top_queries(measure, count, lengths, factor), ()


class _ActiveRows:
    """Moves the active rows [B,H,u,E] out of and into tensors [B,L,H,E]. Empty slots read zeros and write nothing."""

    def __init__(self, active: Tensor, lengths: Tensor | None) -> None:
        self.samples = torch.arange(active.shape[0], device=active.device).view(-1, 1, 1)
        self.heads = torch.arange(active.shape[1], device=active.device).view(-1, 1)
        self.rows, self.is_empty = active, None
        if lengths is not None:
            self.is_empty = reference.replace_empty_slots(active, lengths, -1)[..., None] < 0
            self.rows = active.masked_fill(self.is_empty[..., 0], 0)

    def gather(self, x: Tensor) -> Tensor:
        """In the accumulator's dtype. `index_select` copies whole rows, where indexing copies each element."""
        _, length, head_count, width = x.shape
        is_large = x.numel() > thresholds.FEW_ELEMENTS
        if is_large and x.is_contiguous():
            index = self.rows * head_count + (self.samples * (length * head_count) + self.heads)
            rows = x.view(-1, width).index_select(0, index.flatten())
        elif is_large and x.transpose(1, 2).is_contiguous():
            index = self.rows + (self.samples * head_count + self.heads) * length
            rows = x.transpose(1, 2).view(-1, width).index_select(0, index.flatten())
        else:
            rows = x[self.samples, self.rows, self.heads]
        rows = upcast_half(rows).view(*self.rows.shape, width)
        return rows if self.is_empty is None else torch.where(self.is_empty, 0, rows)

    def scatter(self, target: Tensor, values: Tensor) -> Tensor:
        rows, values = self.rows, values.to(target.dtype)
        if self.is_empty is not None:  # empty slots repeat the write of another slot, or the first row's own value
            source = self.is_empty.view(torch.uint8).argmin(2, keepdim=True)
            repeated = torch.where(
                self.is_empty.all(2, keepdim=True), target[:, :1].transpose(1, 2), values.take_along_dim(source, 2)
            )
            values = torch.where(self.is_empty, repeated, values)
            rows = torch.where(self.is_empty[..., 0], rows.gather(2, source[..., 0]), rows)
        return target.index_put_((self.samples, rows, self.heads), values)


class _Slice(NamedTuple):
    """The tensor arguments of `sparse_attention` for some samples and heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    active: Tensor
    bias: Tensor | None
    dropout_mask: Tensor | None
    lengths: Tensor | None
    key_lengths: Tensor | None
    fill_weights: Tensor | None

    def get_operands(
        self, rows: _ActiveRows, scale: float, dropout_scale: float, causal: bool, is_bias_gathered: bool
    ) -> RowAttention:
        return RowAttention(
            rows.gather(self.q) * scale,
            to_head_major(self.k, self.key_lengths),
            to_head_major(self.v, self.key_lengths),
            self.active,
            self.bias if self.bias is None or is_bias_gathered else self.bias[rows.samples, rows.heads, rows.rows],
            self.dropout_mask,
            dropout_scale,
            causal,
            self.lengths,
            self.key_lengths,
            zeroes_masked_rows=is_bias_gathered or self.lengths is not None,
        )


_SLICE_AXES = (*[SERIES_AXIS] * 3, *[ROWS_AXIS] * 3, NO_AXIS, NO_AXIS, ROWS_AXIS)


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
) -> tuple[Tensor, SavedTensors]:
    """The saved tensors only have the kernels' layout: the backward pass recomputes what it needs."""

    def compute_slice(out: Tensor, *tensors: Any) -> None:
        inputs = _Slice(*tensors)
        rows = _ActiveRows(inputs.active, inputs.lengths)
        attention = inputs.get_operands(rows, scale, dropout_scale, causal, is_bias_gathered)
        fill = reference.compute_fill(attention.values, is_fill_cumulative, inputs.key_lengths, inputs.fill_weights)
        out.transpose(1, 2).copy_(fill)
        if inputs.lengths is not None:
            out.masked_fill_(reference.get_tail_mask(inputs.lengths, length)[:, :, None, None], 0)
        rows.scatter(out, attention.compute_output())

    (batch_size, length, head_count, _), value_dim = q.shape, v.shape[3]
    out = allocate_result(v, (batch_size, *((head_count, length) if head_major else (length, head_count)), value_dim))
    bias = None if bias is None else bias.expand(-1, head_count, -1, -1)
    map_batch(
        compute_slice,
        out.transpose(1, 2) if head_major else out,
        *_Slice(q, k, v, active, bias, dropout_mask, lengths, key_lengths, fill_weights),
        sample_size=max(get_sample_size(q), get_sample_size(k)),
        lanes=Lanes((SERIES_AXIS, *_SLICE_AXES)),
    )
    logsumexp = allocate_logsumexp(q, active.shape)
    return out, (logsumexp.new_zeros(*active.shape, value_dim), logsumexp)


def _compute_fill_gradient(
    grad: Tensor, grad_rows: Tensor, rows: _ActiveRows, inputs: _Slice, is_fill_cumulative: bool
) -> Tensor:
    """What the lazy rows of `grad` [B,L,H,D] contribute to dv, broadcastable to [B,H,S,D]."""
    grad, key_count = upcast_half(reference.zero_padding(grad, inputs.lengths)), inputs.k.shape[1]
    if is_fill_cumulative or inputs.fill_weights is not None:
        lazy_grad = grad.clone() if inputs.fill_weights is None else grad * inputs.fill_weights.mT[..., None]
        lazy_grad = rows.scatter(lazy_grad, grad.new_zeros(()).expand_as(grad_rows)).transpose(1, 2)
        sums = lazy_grad.flip(2).cumsum_(2).flip(2) if is_fill_cumulative else lazy_grad.sum(2, keepdim=True)
    else:
        divisor = key_count if inputs.key_lengths is None else inputs.key_lengths[:, None, None]
        sums = (grad.sum(1) - grad_rows.sum(2)).div_(divisor)[:, :, None]
    if inputs.key_lengths is None:
        return sums
    return torch.where(reference.get_tail_mask(inputs.key_lengths, key_count)[:, None, :, None], 0, sums)


def sparse_attention_backward(
    grad: Tensor,
    saved_tensors: SavedTensors,
    needs_input_grad: Sequence[bool],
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
) -> Gradients:
    def compute_slice(grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, *tensors: Any) -> tuple[Tensor | None]:
        inputs = _Slice(*tensors)
        rows = _ActiveRows(inputs.active, inputs.lengths)
        attention = inputs.get_operands(rows, scale, dropout_scale, causal, is_bias_gathered)
        grad_rows = rows.gather(grad)
        score_grads, value_grads = attention.compute_gradients(grad_rows)
        rows.scatter(dq.zero_(), (score_grads @ attention.keys) * scale)
        q_rows = attention.q_rows
        del attention  # frees the copies of k and v
        dk.transpose(1, 2).copy_(score_grads.mT @ q_rows)
        fill_grads = _compute_fill_gradient(grad, grad_rows, rows, inputs, is_fill_cumulative)
        torch.add(value_grads, fill_grads, out=dv.transpose(1, 2))
        return (score_grads if is_bias_gathered and needs_input_grad[4] else None,)

    dq, dk, dv = (allocate_result(x, x.shape) for x in (q, k, v))
    bias = None if bias is None else bias.expand(-1, q.shape[2], -1, -1)
    (dbias,) = map_batch(
        compute_slice,
        grad.transpose(1, 2) if head_major else grad,
        *(dq, dk, dv),
        *_Slice(q, k, v, active, bias, dropout_mask, lengths, key_lengths, fill_weights),
        sample_size=2 * max(get_sample_size(q), get_sample_size(k)),
        lanes=Lanes((*[SERIES_AXIS] * 4, *_SLICE_AXES), (ROWS_AXIS,)),
    )
    return dq, dk, dv, None, dbias
