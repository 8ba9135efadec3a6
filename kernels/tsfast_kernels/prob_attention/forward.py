# mypy: allow-untyped-defs
"""Attention for the active queries, and the fill for the lazy ones."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import (
    MAX_HEAD_DIM,
    MAX_SPLITS,
    MIN_DOT_SIZE,
    Options,
    cache_config,
    ceil_div,
    fit_block,
    get_dot_dtype,
    limit_registers,
    next_power_of_2,
)
from ..common.device import Hardware, get_dot_precision, get_hardware
from ..common.dropout import get_dropout_params_for_scale
from ..common.launcher import get_strides, launch
from ..common.tiles import get_head_matrix, get_offset, get_packed_matrix, load_tile, split_index, store_tile
from .lengths import load_length, zero_padding
from .tiles import (
    SIZE_ARGUMENTS,
    AttentionArguments,
    compute_scores,
    count_key_splits,
    fast_exp,
    get_fill_weights,
    get_lazy_mask,
    get_score_matrix,
    get_softmax_shift,
    get_split_range,
    get_tile_config,
    load_active_rows,
    load_dropout_mask,
    load_fill_weights,
)


@cache_config
def get_forward_config(slot_count: int, head_dim: int, value_dim: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    dtype = get_dot_dtype(dtype, gpu)
    options, row_bytes = get_tile_config(slot_count, head_dim, value_dim, dtype, gpu)
    max_block_s = 64 if dtype.itemsize == 2 else 32
    if gpu.arch != 90 or options["BLOCK_U"] < 64:  # without wgmma, operands pass through registers
        max_block_s //= 2
    return {
        **options,
        # Without an explicit limit, ptxas spills from the fp32 kernel to fit one more program on an SM.
        **(limit_registers(255, gpu) if dtype == torch.float32 else {}),
        "BLOCK_S": fit_block(8192 // row_bytes, MIN_DOT_SIZE, max_block_s),
        "num_stages": 3 if row_bytes <= 256 and not gpu.is_amd else 2,
    }


@triton.jit
def _store_fill(
    out_head, v_head, weights_head, active_rows, first, last, value_sum,
    IS_FILL_CUMULATIVE: tl.constexpr, BLOCK_FILL: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Write the lazy rows from `first` to `last`. `value_sum` covers all of V or, if cumulative, V before `first`."""
    columns = tl.arange(0, BLOCK_D)[None, :]
    for start in tl.range(first, last, BLOCK_FILL, num_stages=2):
        rows = start + tl.arange(0, BLOCK_FILL)[:, None]
        fill = value_sum[None, :]
        if IS_FILL_CUMULATIVE:
            values = load_tile(v_head, rows, columns).to(tl.float32)
            fill += tl.cumsum(values, 0)
            value_sum += tl.sum(values, 0)
        if weights_head is not None:
            fill *= load_fill_weights(weights_head, rows)
        elif not IS_FILL_CUMULATIVE:
            fill /= v_head.row_count
        store_tile(out_head, rows, columns, fill, get_lazy_mask(rows, start, active_rows, out_head.row_count))


@triton.jit(do_not_specialize=[*SIZE_ARGUMENTS, "dropout_threshold"])
def sparse_attention_kernel(
    q, k, v, bias, dropout_mask, dropout_seed, active, lengths, key_lengths, fill_weights,
    out, results, logsumexp, weight_sums, value_sums,
    q_strides, k_strides, v_strides, bias_strides, mask_strides, fill_strides, out_strides,
    head_count, padded_length, padded_key_length, slot_count, split_count, scale, dropout_threshold, dropout_scale,
    E: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr, IS_FILL_CUMULATIVE: tl.constexpr,
    IS_BIAS_GATHERED: tl.constexpr, PRECISION: tl.constexpr, ALL_SLOTS: tl.constexpr, BLOCK_U: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_FILL: tl.constexpr,
):  # fmt: skip
    """One online-softmax pass over a head's keys, then the fill.

    With split keys, `results`, `logsumexp`, `weight_sums` and `value_sums` receive each split's unnormalised rows,
    largest scores, sums of weights and sum of V, and the merge kernel does the rest.
    """
    pair, split = split_index(tl.program_id(0), split_count)
    batch, head = split_index(pair, head_count)
    length = load_length(lengths, batch, padded_length)
    key_length = load_length(key_lengths, batch, padded_key_length)
    k_head = get_head_matrix(k, k_strides, batch, head, key_length, E)
    v_head = get_head_matrix(v, v_strides, batch, head, key_length, D)
    e = tl.arange(0, BLOCK_E)[None, :]
    d = tl.arange(0, BLOCK_D)[None, :]
    first, last = get_split_range(split, split_count, key_length)

    # Empty slots give every key the weight 1. For the fill, the tile's last slot is left empty, and so sums V.
    is_spare = tl.arange(0, BLOCK_U) == BLOCK_U - 1
    if active is not None:
        slots = tl.where(is_spare, slot_count, tl.program_id(1) * (BLOCK_U - 1) + tl.arange(0, BLOCK_U))
    else:
        slots = tl.program_id(1) * BLOCK_U + tl.arange(0, BLOCK_U)
        if CAUSAL:
            last = tl.minimum(last, (tl.program_id(1) + 1) * BLOCK_U)
    rows = load_active_rows(active, pair, slots, slot_count, length)[:, None]
    queries = load_tile(get_head_matrix(q, q_strides, batch, head, length, E), rows, e)
    bias_head, bias_rows, mask_head = None, rows, None
    if bias is not None:
        bias_head = get_score_matrix(
            bias, bias_strides, batch, head, slot_count if IS_BIAS_GATHERED else length, key_length
        )
        if IS_BIAS_GATHERED:
            bias_rows = tl.where(rows < length, slots[:, None], slot_count)
    if dropout_mask is not None:
        mask_head = get_score_matrix(dropout_mask, mask_strides, batch, head, slot_count, key_length)

    row_max = tl.full([BLOCK_U], -float("inf"), tl.float32)
    weight_sum = tl.zeros([BLOCK_U], tl.float32)
    weighted = tl.zeros([BLOCK_U, BLOCK_D], tl.float32)
    value_totals = tl.zeros([BLOCK_S, BLOCK_D], tl.float32)
    for start in range(first, last, BLOCK_S):
        keys = start + tl.arange(0, BLOCK_S)
        products = tl.dot(queries, tl.trans(load_tile(k_head, keys[:, None], e)), input_precision=PRECISION)
        products = tl.where(rows < length, products, 0.0)
        scores = compute_scores(products, scale, bias_head, bias_rows, rows, keys[None, :], key_length, CAUSAL)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        decay = fast_exp(row_max - get_softmax_shift(new_max))
        weights = fast_exp(scores - get_softmax_shift(new_max)[:, None])
        row_max = new_max
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        if dropout_mask is not None or dropout_seed is not None:
            is_kept = load_dropout_mask(
                mask_head, dropout_seed, dropout_threshold, pair * slot_count, slots[:, None], keys[None, :]
            )
            weights *= tl.where(is_kept | (rows >= length), 1.0, 0.0)
        values = load_tile(v_head, keys[:, None], d)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision=PRECISION)
        if PRECISION == "tf32":  # the matmul then drops digits that the fill must keep
            value_totals += values

    value_sum = tl.sum(value_totals if PRECISION == "tf32" else tl.where(is_spare[:, None], weighted, 0.0), 0)
    if dropout_mask is not None or dropout_seed is not None:
        weighted *= dropout_scale
    slot_offsets = get_offset(tl.program_id(0), slot_count) + slots
    if value_sums is not None:
        tl.store(logsumexp + slot_offsets, row_max, slots < slot_count)
        tl.store(weight_sums + slot_offsets, weight_sum, slots < slot_count)
        sums_head = get_packed_matrix(value_sums, pair, split_count, D)
        store_tile(sums_head, split, d, value_sum[None, :], tl.program_id(1) == 0)
    else:
        if IS_BIAS_GATHERED:
            weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)  # a fully masked row gives zeros
        weighted /= weight_sum[:, None]
        out_head = get_head_matrix(out, out_strides, batch, head, length, D)
        tl.store(logsumexp + slot_offsets, row_max + tl.log(weight_sum), slots < slot_count)
        store_tile(out_head, rows, d, weighted)
    if results is not None:
        store_tile(get_packed_matrix(results, tl.program_id(0), slot_count, D), slots[:, None], d, weighted)

    if value_sums is None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.program_id(1) == 0:
            if lengths is not None:
                zero_padding(out_head, padded_length, 0, 1, BLOCK_FILL, BLOCK_D)
            if active is not None:
                weights_head = None
                if fill_weights is not None:
                    weights_head = get_fill_weights(fill_weights, fill_strides, batch, head, length)
                active_rows = load_active_rows(active, pair, tl.arange(0, ALL_SLOTS), slot_count, length)
                initial_sum = tl.zeros([BLOCK_D], tl.float32) if IS_FILL_CUMULATIVE else value_sum
                _store_fill(
                    out_head, v_head, weights_head, active_rows, 0, length, initial_sum,
                    IS_FILL_CUMULATIVE, BLOCK_FILL, BLOCK_D,
                )  # fmt: skip


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def sparse_attention_merge_kernel(
    v, active, lengths, key_lengths, fill_weights, out, results, logsumexp,
    split_results, split_maxima, split_weight_sums, value_sums, v_strides, fill_strides, out_strides,
    head_count, padded_length, padded_key_length, slot_count, split_count,
    D: tl.constexpr, IS_FILL_CUMULATIVE: tl.constexpr, IS_BIAS_GATHERED: tl.constexpr, ALL_SLOTS: tl.constexpr,
    ALL_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_FILL: tl.constexpr,
):  # fmt: skip
    """Each program merges some of a head's active rows over all splits, and fills its own split's lazy rows."""
    pair, split = split_index(tl.program_id(0), split_count)
    batch, head = split_index(pair, head_count)
    length = load_length(lengths, batch, padded_length)
    out_head = get_head_matrix(out, out_strides, batch, head, length, D)
    splits = tl.arange(0, ALL_SPLITS)
    d = tl.arange(0, BLOCK_D)

    for slot in range(split, slot_count, split_count):
        offsets = (get_offset(pair, split_count) + splits) * slot_count + slot
        maxima = tl.load(split_maxima + offsets, splits < split_count, other=-float("inf"))
        decays = fast_exp(maxima - get_softmax_shift(tl.max(maxima)))
        weight_sum = tl.sum(decays * tl.load(split_weight_sums + offsets, splits < split_count, other=0))
        if IS_BIAS_GATHERED:
            weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
        is_valid = (splits[:, None] < split_count) & (d[None, :] < D)
        weighted = tl.load(split_results + offsets[:, None] * D + d[None, :], is_valid, other=0)
        result = tl.sum(decays[:, None] * weighted, 0) / weight_sum
        tl.store(logsumexp + get_offset(pair, slot_count) + slot, tl.max(maxima) + tl.log(weight_sum))
        store_tile(get_packed_matrix(results, pair, slot_count, D), slot, d, result)
        store_tile(out_head, load_active_rows(active, pair, slot, slot_count, length), d, result)

    is_summed = splits < (split if IS_FILL_CUMULATIVE else split_count)
    sums_head = get_packed_matrix(value_sums, pair, split_count, D)
    value_sum = tl.sum(load_tile(sums_head, splits[:, None], d[None, :], is_summed[:, None]), 0)
    first, last = get_split_range(split, split_count, length)
    v_head = get_head_matrix(v, v_strides, batch, head, load_length(key_lengths, batch, padded_key_length), D)
    weights_head = None
    if fill_weights is not None:
        weights_head = get_fill_weights(fill_weights, fill_strides, batch, head, length)
    active_rows = load_active_rows(active, pair, tl.arange(0, ALL_SLOTS), slot_count, length)
    _store_fill(
        out_head, v_head, weights_head, active_rows, first, last, value_sum, IS_FILL_CUMULATIVE, BLOCK_FILL, BLOCK_D
    )
    if lengths is not None:
        zero_padding(out_head, padded_length, split, split_count, BLOCK_FILL, BLOCK_D)


def _launch_forward(args: AttentionArguments) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the active rows [B,H,u,D] (None for dense attention) and their log-sum-exp [B,H,u], both in fp32."""
    q, k, v = args.q, args.k, args.v
    batch_size, length, head_count, head_dim = q.shape
    _, key_length, _, value_dim = v.shape
    slot_count, is_sparse, gpu = args.get_slot_count(), args.active is not None, get_hardware(q.get_device())
    options = get_forward_config(slot_count + is_sparse, head_dim, value_dim, q.dtype, gpu)
    # Dense attention is parallel over its blocks of queries already.
    split_count = count_key_splits(batch_size * head_count, length, key_length, gpu) if is_sparse else 1
    program_count = batch_size * head_count * split_count

    out = v.new_empty(batch_size, *((head_count, length) if args.head_major else (length, head_count)), value_dim)
    out_strides = (out.transpose(1, 2) if args.head_major else out).stride()
    logsumexp = v.new_empty((batch_size, head_count, slot_count), dtype=torch.float32)
    results = logsumexp.new_empty((batch_size, head_count, slot_count, value_dim)) if is_sparse else None
    partial_results: tuple[Tensor | None, ...] = (results, logsumexp, None, None)
    if split_count > 1:
        shapes = (slot_count, value_dim), (slot_count,), (slot_count,), (value_dim,)
        partial_results = tuple(logsumexp.new_empty((program_count, *shape)) for shape in shapes)

    dropout_mask, dropout_seed = args.split_dropout_mask()
    indices, fill_strides = args.get_index_tensors(), get_strides(args.fill_weights)
    sizes = (head_count, length, key_length, slot_count, split_count)
    all_slots = next_power_of_2(slot_count) if is_sparse else 1
    launch(
        sparse_attention_kernel, (program_count, ceil_div(slot_count, options["BLOCK_U"] - is_sparse)),
        q, k, v, args.bias, dropout_mask, dropout_seed, *indices, args.fill_weights, out, *partial_results,
        q.stride(), k.stride(), v.stride(), args.get_bias_strides(), get_strides(dropout_mask), fill_strides,
        out_strides, *sizes, float(args.scale), *get_dropout_params_for_scale(args.dropout_scale),
        head_dim, value_dim, args.causal, args.is_fill_cumulative, args.is_bias_gathered,
        get_dot_precision(q.dtype, gpu), all_slots, **options,
    )  # fmt: skip
    if split_count > 1:
        launch(
            sparse_attention_merge_kernel, (program_count,),
            v, *indices, args.fill_weights, out, results, logsumexp, *partial_results,
            v.stride(), fill_strides, out_strides, *sizes, value_dim, args.is_fill_cumulative, args.is_bias_gathered,
            all_slots, MAX_SPLITS, options["BLOCK_D"], options["BLOCK_FILL"],
        )  # fmt: skip
    return out, results, logsumexp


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
) -> tuple[Tensor, tuple[Tensor | None, Tensor]]:
    """Saves the active rows and their log-sum-exp."""
    args = AttentionArguments(
        q, k, v, active, bias, dropout_mask, scale, dropout_scale, causal, is_fill_cumulative, head_major,
        lengths, key_lengths, fill_weights, is_bias_gathered,
    )  # fmt: skip
    out, results, logsumexp = _launch_forward(args)
    return out, (results, logsumexp)


def supports_dense_attention(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> bool:
    return max(q.shape[3], v.shape[3]) <= MAX_HEAD_DIM and q.dtype == k.dtype == v.dtype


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
) -> tuple[Tensor, tuple[Tensor]]:
    """Saves the log-sum-exp [B,H,L]."""
    args = AttentionArguments(
        q, k, v, None, bias, dropout_mask, scale, dropout_scale, causal,
        lengths=lengths, key_lengths=key_lengths, is_bias_gathered=bias is not None,
    )  # fmt: skip
    out, _, logsumexp = _launch_forward(args)
    return out, (logsumexp,)
