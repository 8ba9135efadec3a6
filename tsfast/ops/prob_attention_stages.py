"""ProbSparse attention, whole and stage by stage. Tensors are [B,L,H,E], [B,S,H,E] and [B,S,H,D].

`lengths` and `key_lengths` [B] count the valid steps of padded queries and keys, and `key_lengths` defaults to
`lengths` if L equals S. A sample with fewer active queries than one of length L has -1 in its remaining slots.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tsfast.backends.reference import prob_attention as reference
from tsfast.backends.reference.dropout import LOW_32_BITS
from tsfast.backends.reference.precision import upcast_half
from tsfast.ops.attention_masks import (
    check_attention_lengths,
    check_bias,
    find_visible_keys,
    gather_bias,
    get_fill_weights,
    split_scale,
)
from tsfast.ops.attention_masks import get_softmax_scale as get_softmax_scale
from tsfast.ops.backend import Backend, is_too_small, select_backend
from tsfast.ops.counts import sparse_count
from tsfast.ops.dropout import draw_dropout_mask
from tsfast.ops.prob_attention_ops import sparse_attention_op, sparsity_measure_op, top_queries_op
from tsfast.ops.sampling import sample_keys
from tsfast.ops.validation import (
    check_heads,
    get_padding_mask,
    is_readable,
    require_count,
    require_device,
    require_floats,
    require_indices,
    require_shape,
    require_square,
)

MEASURES = ("sampled", "shared", "exact")
# A padded batch draws keys from a range this wide, and each sample takes them modulo its length. From 2^28 on,
# PyTorch's CPU generator would use other bits than it does for an unpadded batch.
_PADDED_SAMPLE_RANGE = 1 << 27


class QueryRule(NamedTuple):
    """How `compute_prob_attention` selects the active queries."""

    count: int  # type: ignore[assignment]
    sample_shape: tuple[int, ...] | None  # [L,n] keys for each query, [n] for all alike, or None for every key
    seed: int | None = None
    sample_on_device: bool = False
    in_topk_order: bool = False  # list them as PyTorch's unsorted top-k does
    factor: float = 0.0  # gives the counts of each sample in a padded batch


class AttentionConfig(NamedTuple):
    """What `compute_prob_attention` computes for the active queries and for the others.

    Adapters reproduce their hosts with it: `running_sum` may differ from `causal`, and `bias` does not affect the fill.
    """

    scale: float | Tensor | None
    causal: bool = False
    running_sum: bool = False
    head_major: bool = False
    bias: Tensor | None = None  # a constant [B,1,L,S], or with `is_bias_gathered` the active rows [B,H,u,S]
    dropout: float = 0.0
    lengths: Tensor | None = None
    key_lengths: Tensor | None = None
    fill_weights: Tensor | None = None
    is_bias_gathered: bool = False


def require_measure(measure: str) -> None:
    if measure not in MEASURES:
        raise ValueError(f"measure must be one of {', '.join(MEASURES)}, got {measure!r}")


def _select_backend(x: Tensor, head_dim: int = 0) -> Backend:
    return select_backend(x, head_dim) if x.shape[0] != 0 else "reference"


def sparsity_measure(queries: Tensor, keys: Tensor, sample: Tensor | None = None) -> Tensor:
    """[B,H,L]: max - sum / S of each query's unscaled scores. It has no gradient.

    `sample` holds key indices: [L,n] for each query, [n] shared by all, or None for every key.
    """
    q, k = check_heads(queries, keys)
    if sample is not None:
        require_shape("sample", sample, *(("n", (None,)) if sample.dim() == 1 else ("Ln", (q.shape[1], None))))
        require_device("sample", sample, "queries", q)
        require_indices("sample", sample, k.shape[1])
    return sparsity_measure_op.run_on(_select_backend(q, q.shape[3]), q.detach(), k.detach(), sample)


def top_queries(measure: Tensor, count: int) -> Tensor:
    """[B,H,count]: the queries with the largest measure, in no particular order. NaN ranks highest."""
    require_floats("measure", measure, "BHL")
    require_count(count, measure.shape[-1])
    measure = upcast_half(measure.detach())
    return top_queries_op.run_on(_select_backend(measure), measure, count)


def select_queries(
    queries: Tensor,
    keys: Tensor,
    factor: float = 5,
    *,
    measure: str = "sampled",
    seed: int | None = None,
    sample_on_device: bool = False,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """[B,H,u]: sample the keys, measure every query and select the active ones, with the paper's counts."""
    q, k = check_heads(queries, keys)
    lengths, key_lengths = check_attention_lengths(q, k, lengths, key_lengths)
    rule = _get_paper_rule(q, k, factor, measure, seed, sample_on_device)
    return _select_queries(_select_backend(q, q.shape[3]), q, k, rule, lengths, key_lengths)


def _get_paper_rule(q: Tensor, k: Tensor, factor: float, measure: str, seed: int | None, on_device: bool) -> QueryRule:
    require_measure(measure)
    length, sample_count = q.shape[1], sparse_count(k.shape[1], factor)
    shape = None if measure == "exact" else (sample_count,) if measure == "shared" else (length, sample_count)
    return QueryRule(sparse_count(length, factor), shape, seed, on_device, factor=factor)


def _compute_measure(backend: Backend, q: Tensor, k: Tensor, rule: QueryRule, key_lengths: Tensor | None) -> Tensor:
    key_count, shape, seed = k.shape[1], rule.sample_shape, rule.seed
    if key_lengths is None:
        sample = None
        if shape is not None:
            sample = sample_keys(key_count, shape, q.device, seed=seed, on_device=rule.sample_on_device)
        return sparsity_measure_op.run_on(backend, q, k, sample)
    if shape is None:
        return sparsity_measure_op.run_on(backend, q, k, None, key_lengths)
    if seed is not None:  # the hash depends on each sample's length, so the op computes it
        folded_seed = (seed ^ (seed >> 32)) & LOW_32_BITS
        return sparsity_measure_op.run_on(backend, q, k, None, key_lengths, float(rule.factor), folded_seed, shape)
    # With a multiple of S as the range, a sample without padding gets the keys of an unpadded call.
    sample_range = (_PADDED_SAMPLE_RANGE // key_count + 1) * key_count
    sample = sample_keys(sample_range, shape, q.device, on_device=rule.sample_on_device)
    return sparsity_measure_op.run_on(backend, q, k, sample, key_lengths, float(rule.factor))


def _select_queries(
    backend: Backend, q: Tensor, k: Tensor, rule: QueryRule, lengths: Tensor | None, key_lengths: Tensor | None
) -> Tensor:
    measure = _compute_measure(backend, q.detach(), k.detach(), rule, key_lengths)
    if lengths is not None:
        return top_queries_op.run_on(backend, measure, rule.count, lengths, float(rule.factor))
    return top_queries_op.run_on("reference" if rule.in_topk_order else backend, measure, rule.count)


def _compute_attention(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, active: Tensor, config: AttentionConfig
) -> Tensor:
    dropout_mask, dropout_scale = None, 1.0
    if config.dropout:
        dropout_mask, dropout_scale = draw_dropout_mask(q, (*active.shape, k.shape[1]), config.dropout)
    q, scale = split_scale(q, config.scale, config.lengths)
    return sparse_attention_op.run_on(
        backend, q, k, v, active, config.bias, dropout_mask, scale, dropout_scale,
        bool(config.causal), bool(config.running_sum), bool(config.head_major),
        config.lengths, config.key_lengths, config.fill_weights, config.is_bias_gathered,
    )  # fmt: skip


def _drop_full_lengths(lengths: Tensor | None, x: Tensor) -> Tensor | None:
    """None if `x` has no padding and finding that out needs no synchronisation."""
    return None if lengths is None or (is_readable(lengths) and bool((lengths == x.shape[1]).all())) else lengths


def compute_prob_attention(
    q: Tensor, k: Tensor, v: Tensor, rule: QueryRule, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    """The whole operator on checked inputs: the output, and the active queries."""
    batch_size, length, head_count, head_dim = q.shape
    backend: Backend = "reference"
    if not is_too_small(q, batch_size * head_count * length * k.shape[1], "scores"):
        backend = _select_backend(q, max(head_dim, v.shape[3]))
    if backend == "pytorch" and (config.lengths is not None or config.key_lengths is not None):
        lengths, key_lengths = _drop_full_lengths(config.lengths, q), _drop_full_lengths(config.key_lengths, k)
        config = config._replace(lengths=lengths, key_lengths=key_lengths)  # masking costs extra passes here
    active = _select_queries(backend, q, k, rule, config.lengths, config.key_lengths)
    return _compute_attention(backend, q, k, v, active, config), active


def _check_active_queries(q: Tensor, active: Tensor, lengths: Tensor | None) -> None:
    batch_size, length, head_count, _ = q.shape
    require_shape("active", active, "BHu", (batch_size, head_count, None))
    require_device("active", active, "queries", q)
    require_indices("active", active, length if lengths is None else None)
    if not is_readable(active):
        return
    if lengths is not None and ((active < -1) | (active >= lengths[:, None, None])).any():
        raise IndexError("active must lie in [0, lengths[b]) for each sample b, or be -1 for an empty slot")
    sorted_rows = active.sort().values
    if ((sorted_rows.diff() == 0) & (sorted_rows[..., 1:] >= 0)).any():
        raise ValueError("active must not name a query twice")


def sparse_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    active: Tensor,
    *,
    scale: float | Tensor | None = None,
    causal: bool = False,
    fill: str | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    head_major: bool = False,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Softmax attention for the distinct `active` queries [B,H,u]: [B,L,H,D], or [B,H,L,D] with `head_major`.

    Args:
        fill: the other queries get the "sum" or the "mean" of the values, up to their own step if `causal`. The default
            is "sum" if `causal` and otherwise "mean".
        bias: a mask that broadcasts to [B,H,L,S]. It is added to the scores or, if boolean, true where attention is
            allowed. A key that is masked for every query is left out of the fill. A fully masked active row is zero.
    """
    q, k, v = check_heads(queries, keys, values)
    if causal:
        require_square(q, k)
    lengths, key_lengths = check_attention_lengths(q, k, lengths, key_lengths, causal)
    _check_active_queries(q, active, lengths)
    visible_keys = None
    if bias is not None:
        bias = check_bias(bias, q, k)
        visible_keys = find_visible_keys(bias, k.shape[1], causal, lengths, key_lengths)
        v = torch.where(visible_keys.mT[..., None], v, 0)
        bias = gather_bias(bias, active, k, lengths)
    fill_weights = get_fill_weights(q, fill, causal, visible_keys)
    config = AttentionConfig(
        scale, causal, causal, head_major, bias, dropout, lengths, key_lengths, fill_weights, bias is not None
    )
    backend = _select_backend(q, max(q.shape[3], v.shape[3]))
    return _compute_attention(backend, q, k, v, active, config).to(values.dtype)


def prob_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    factor: float = 5,
    *,
    scale: float | Tensor | None = None,
    causal: bool = False,
    fill: str | None = None,
    measure: str = "sampled",
    seed: int | None = None,
    sample_on_device: bool = False,
    head_major: bool = False,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Informer's attention: `select_queries`, then `sparse_attention`. Returns the output and the active queries."""
    q, k, v = check_heads(queries, keys, values)
    if causal:
        require_square(q, k)
    lengths, key_lengths = check_attention_lengths(q, k, lengths, key_lengths, causal)
    rule = _get_paper_rule(q, k, factor, measure, seed, sample_on_device)
    fill_weights = None if fill is None else get_fill_weights(q, fill, causal)
    config = AttentionConfig(scale, causal, causal, head_major, None, 0.0, lengths, key_lengths, fill_weights)
    out, active = compute_prob_attention(q, k, v, rule, config)
    return out if out.dtype == values.dtype else out.to(values.dtype), active


def active_probabilities(
    queries: Tensor,
    keys: Tensor,
    active: Tensor,
    *,
    scale: float | Tensor | None = None,
    causal: bool = False,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """[B,H,u,S]: the attention of the active queries, in fp32 or wider, with a gradient."""
    q, k = check_heads(queries, keys)
    lengths, key_lengths = check_attention_lengths(q, k, lengths, key_lengths, causal)
    _check_active_queries(q, active, lengths)
    if bias is not None:
        bias = gather_bias(check_bias(bias, q, k), active, k, lengths)
    q, scale = split_scale(q, scale, lengths)
    return reference.active_probabilities(q, k, active, bias, scale, causal, lengths, key_lengths, bias is not None)


def attention_map(
    queries: Tensor,
    keys: Tensor,
    active: Tensor,
    *,
    scale: float | Tensor | None = None,
    causal: bool = False,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """The authors' map: 1/S everywhere but in the active rows. It is [B,H,S,S], or [B,H,L,S] when L exceeds S.

    In a padded batch, each sample's own map is padded with zeros.
    """
    rows = active_probabilities(
        queries, keys, active, scale=scale, causal=causal, lengths=lengths, key_lengths=key_lengths
    )
    (batch_size, head_count, _, key_count), length = rows.shape, queries.shape[1]
    lengths, key_lengths = check_attention_lengths(queries, keys, lengths, key_lengths)
    ones = rows.new_ones(batch_size, head_count, max(length, key_count), key_count)
    if lengths is None and key_lengths is None:
        return reference.scatter_rows(ones / key_count, active, rows, None)
    key_lengths = active.new_full((batch_size,), key_count) if key_lengths is None else key_lengths
    row_counts = key_lengths.clamp(min=length) if lengths is None else key_lengths.maximum(lengths)
    is_padding = (
        get_padding_mask(row_counts, ones.shape[2])[:, :, None] | get_padding_mask(key_lengths, key_count)[:, None]
    )
    uniform = (ones / key_lengths[:, None, None, None]).masked_fill(is_padding[:, None], 0)
    return reference.scatter_rows(uniform, active, rows, lengths)
