# mypy: allow-untyped-defs
"""Gradients of attention and its fill. Each element of dq, dk and dv is written by one program."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import assembler
from ..common.config import (
    MAX_HEAD_DIM,
    MAX_SPLITS,
    MIN_DOT_SIZE,
    Options,
    cache_config,
    count_warps,
    fit_block,
    next_power_of_2,
)
from ..common.device import Hardware, get_dot_precision, get_hardware, get_operand_format
from ..common.dropout import get_dropout_params_for_scale
from ..common.launcher import get_strides, launch
from ..common.operands import convert_operand, multiply_operands, transpose_operand
from ..common.packing import allocate_packed_gradients
from ..common.tiles import Matrix, get_head_matrix, get_offset, get_packed_matrix, load_tile, split_index, store_tile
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
    needs_equal_row_pitch,
)

# The saved log-sum-exp and dO.O differ from this kernel's own arithmetic by a few roundings, and the gradients'
# relative error is that difference times the scores' size. Above this |log-sum-exp|, the kernel recomputes both.
MAX_REUSED_LOGSUMEXP = tl.constexpr(16.0)


def _count_split_operand_slots(head_dim: int, value_dim: int, gpu: Hardware) -> int:
    """How many rows of q and dO fit in shared memory as three bf16 tiles each, in both orientations."""
    block_e, block_d = (fit_block(size, MIN_DOT_SIZE, MAX_HEAD_DIM) for size in (head_dim, value_dim))
    free_bytes = gpu.shared_memory - 2 * 6 * MIN_DOT_SIZE * max(block_e, block_d)  # less two tiles of keys
    return free_bytes // (2 * 6 * (block_e + block_d))


@cache_config
def get_backward_format(head_dim: int, value_dim: int, dtype: torch.dtype, gpu: Hardware) -> str:
    """The operands' format: the usual one, unless the heads are too wide to be split into bf16 tiles."""
    operand_format = get_operand_format(dtype, gpu)
    # With little shared memory, split operands of wide heads would take several passes, and spill.
    min_slot_count = 64 if gpu.shared_memory < 128_000 else MIN_DOT_SIZE
    is_too_wide = operand_format == "bf16x6" and _count_split_operand_slots(head_dim, value_dim, gpu) < min_slot_count
    return "fp32" if is_too_wide else operand_format


@cache_config
def get_backward_config(slot_count: int, head_dim: int, value_dim: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    operand_format = get_backward_format(head_dim, value_dim, dtype, gpu)
    if operand_format == "fp32":
        options, _ = get_tile_config(slot_count, head_dim, value_dim, torch.float32, gpu)
        return {
            **options,
            "BLOCK_S": MIN_DOT_SIZE,
            "BLOCK_FILL": MIN_DOT_SIZE,
            "DISABLE_LICM": False,
            "num_warps": count_warps(64 * options["num_warps"], gpu),
            "num_stages": 1,
        }

    max_slot_count = slot_count
    if operand_format == "bf16x6":
        max_slot_count = next_power_of_2(_count_split_operand_slots(head_dim, value_dim, gpu) + 1) // 2
    options, row_bytes = get_tile_config(min(slot_count, max_slot_count), head_dim, value_dim, dtype, gpu)
    if needs_equal_row_pitch(options["BLOCK_U"], gpu) and options["BLOCK_E"] >= 64:
        return {**options, "BLOCK_S": 64, "DISABLE_LICM": True, "num_stages": 2}

    has_large_key_block = options["num_warps"] > 1 and row_bytes <= 256
    if operand_format == "bf16x6":  # only sm_90 has the registers for 32 keys against more than 32 slots
        has_large_key_block &= options["num_warps"] == 4 and (gpu.arch == 90 or slot_count <= 32)
        stage_count = 2 if row_bytes <= 128 else 1
        if gpu.arch == 80 and assembler.FAULTY and options["num_warps"] == 4 and row_bytes > 128:
            options["num_warps"] = 8  # 4 warps spill
    elif gpu.shared_memory > 128_000:
        stage_count = 1 if row_bytes > 256 else 3 if has_large_key_block else 2
    else:
        stage_count = 1 if row_bytes > 128 or gpu.is_amd else 2
    block_s = 32 if has_large_key_block else MIN_DOT_SIZE
    return {**options, "BLOCK_S": block_s, "DISABLE_LICM": False, "num_stages": stage_count}


@triton.jit
def _reduce_lazy_rows(
    grad_head, dq_head, weights_head, active_rows, first, last,
    NEEDS_SUM: tl.constexpr, BLOCK_FILL: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Zero the lazy rows of dq from `first` to `last`, and with `NEEDS_SUM` add up their upstream gradients."""
    total = tl.zeros([BLOCK_FILL, BLOCK_D], tl.float32)
    for start in tl.range(first, last, BLOCK_FILL, num_stages=3):
        rows = start + tl.arange(0, BLOCK_FILL)[:, None]
        is_lazy = get_lazy_mask(rows, start, active_rows, dq_head.row_count)
        store_tile(dq_head, rows, tl.arange(0, BLOCK_E)[None, :], 0.0, is_lazy)
        if NEEDS_SUM:
            row_grads = load_tile(grad_head, rows, tl.arange(0, BLOCK_D)[None, :]).to(tl.float32)
            if weights_head is not None:
                row_grads *= load_fill_weights(weights_head, rows)
            total += tl.where(is_lazy, row_grads, 0.0)
    return tl.sum(total, 0) if NEEDS_SUM else tl.zeros([BLOCK_D], tl.float32)


@triton.jit
def _compute_suffix_sums(tile, later_sum, triangle, FORMAT: tl.constexpr):
    """For each column, `later_sum` plus that column and all after it; and the first of those sums.

    A triangular matmul does this in the layout that dv already has.
    """
    sums = multiply_operands(convert_operand(tile, FORMAT), (triangle,), FORMAT) + later_sum[:, None]
    return sums, tl.sum(tl.where(tl.arange(0, tile.shape[1]) == 0, sums, 0.0), 1)


@triton.jit
def _store_key_gradients(target, accumulator, strides, batch, head, rows, columns, values, block, block_count):
    """Store a tile of dk or dv. Several blocks of queries add up their terms in `accumulator`, which is fp32."""
    if accumulator is not None:
        sums = get_head_matrix(accumulator, strides, batch, head, target.row_count, target.column_count)
        values += load_tile(sums, rows, columns, block > 0)
        tl.debug_barrier()
        store_tile(sums, rows, columns, values, block < block_count - 1)
    store_tile(target, rows, columns, values, block == block_count - 1)


@triton.jit
def _multiply_key_block(
    queries, upstream, k_head, v_head, steps,
    FORMAT: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """q k^T, dO v^T and the operand k for the keys `steps`. Both passes over the keys get the same bits from it.

    In this order one tile at a time occupies shared memory.
    """
    value_tile = convert_operand(load_tile(v_head, steps[None, :], tl.arange(0, BLOCK_D)[:, None]), FORMAT)
    weight_grads = multiply_operands(upstream, value_tile, FORMAT)
    key_tile = convert_operand(load_tile(k_head, steps[:, None], tl.arange(0, BLOCK_E)[None, :]), FORMAT)
    return multiply_operands(queries, transpose_operand(key_tile), FORMAT), weight_grads, key_tile


@triton.jit(do_not_specialize=["head_count", "padded_length", "slot_count", "split_count"])
def sparse_attention_lazy_backward_kernel(
    grad, active, lengths, fill_weights, dq, lazy_sums, grad_strides, fill_strides, dq_strides,
    head_count, padded_length, slot_count, split_count,
    E: tl.constexpr, D: tl.constexpr, ALL_SLOTS: tl.constexpr,
    BLOCK_FILL: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """With split keys, the lazy rows come first: each split needs the sums of the others."""
    pair, split = split_index(tl.program_id(0), split_count)
    batch, head = split_index(pair, head_count)
    length = load_length(lengths, batch, padded_length)
    active_rows = load_active_rows(active, pair, tl.arange(0, ALL_SLOTS), slot_count, length)
    grad_head = get_head_matrix(grad, grad_strides, batch, head, length, D)
    dq_head = get_head_matrix(dq, dq_strides, batch, head, length, E)
    weights_head = None
    if fill_weights is not None:
        weights_head = get_fill_weights(fill_weights, fill_strides, batch, head, length)
    first, last = get_split_range(split, split_count, length)
    total = _reduce_lazy_rows(
        grad_head, dq_head, weights_head, active_rows, first, last, True, BLOCK_FILL, BLOCK_E, BLOCK_D
    )
    store_tile(get_packed_matrix(lazy_sums, pair, split_count, D), split, tl.arange(0, BLOCK_D), total)


@triton.jit(do_not_specialize=[*SIZE_ARGUMENTS, "dropout_threshold"])
def sparse_attention_backward_kernel(
    grad, q, k, v, bias, dropout_mask, dropout_seed, active, lengths, key_lengths, fill_weights, results, logsumexp,
    dq, dk, dv, dbias, split_dq, lazy_sums, dk_accumulator, dv_accumulator,
    grad_strides, q_strides, k_strides, v_strides, bias_strides, mask_strides, fill_strides, results_strides,
    dq_strides, dk_strides, dv_strides, dk_accumulator_strides, dv_accumulator_strides,
    head_count, padded_length, padded_key_length, slot_count, split_count, scale, dropout_threshold, dropout_scale,
    E: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr, IS_FILL_CUMULATIVE: tl.constexpr,
    IS_BIAS_GATHERED: tl.constexpr, FORMAT: tl.constexpr, SUM_FORMAT: tl.constexpr, ALL_SLOTS: tl.constexpr,
    ALL_SPLITS: tl.constexpr, BLOCK_U: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_FILL: tl.constexpr, DISABLE_LICM: tl.constexpr,
):  # fmt: skip
    """One pass over a head's keys, last to first, that writes dk and dv and accumulates the active rows of dq.

    dk and dv are computed transposed. All five matmuls then have slots or channels along their rows, so they share
    one distribution over the warps, however few keys a tile has.

    `split_dq` and `lazy_sums` are given when the keys are split, and the accumulators when the active queries take
    more than one block, each with a pass of its own. `SUM_FORMAT` is never plain TF32.
    """
    pair, split = split_index(tl.program_id(0), split_count)
    batch, head = split_index(pair, head_count)
    length = load_length(lengths, batch, padded_length)
    key_length = load_length(key_lengths, batch, padded_key_length)
    grad_head = get_head_matrix(grad, grad_strides, batch, head, length, D)
    k_head = get_head_matrix(k, k_strides, batch, head, key_length, E)
    v_head = get_head_matrix(v, v_strides, batch, head, key_length, D)
    dq_head = get_head_matrix(dq, dq_strides, batch, head, length, E)
    dk_head = get_head_matrix(dk, dk_strides, batch, head, key_length, E)
    dv_head = get_head_matrix(dv, dv_strides, batch, head, key_length, D)
    bias_head, mask_head, weights_head = None, None, None
    if bias is not None:
        bias_head = get_score_matrix(
            bias, bias_strides, batch, head, slot_count if IS_BIAS_GATHERED else length, key_length
        )
    if dropout_mask is not None:
        mask_head = get_score_matrix(dropout_mask, mask_strides, batch, head, slot_count, key_length)
    if fill_weights is not None:
        weights_head = get_fill_weights(fill_weights, fill_strides, batch, head, length)
    if lengths is not None:
        zero_padding(dq_head, padded_length, split, split_count, BLOCK_FILL, BLOCK_E)
    if key_lengths is not None:
        zero_padding(dk_head, padded_key_length, split, split_count, BLOCK_FILL, BLOCK_E)
        zero_padding(dv_head, padded_key_length, split, split_count, BLOCK_FILL, BLOCK_D)
    e, d = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_D)
    # Created here, the triangle shares its address in shared memory with no other tile: see `assembler.py`.
    is_later = tl.arange(0, BLOCK_S)[:, None] >= tl.arange(0, BLOCK_S)[None, :]
    triangle = convert_operand(tl.where(is_later, 1.0, 0.0), SUM_FORMAT)[0]  # 0 and 1 need only one bf16 tile

    # The fill's gradient: the sum of the lazy rows' gradients, all of them or, if cumulative, those after this split.
    if active is not None:
        active_rows = load_active_rows(active, pair, tl.arange(0, ALL_SLOTS), slot_count, length)
        if lazy_sums is None:
            lazy_sum = _reduce_lazy_rows(
                grad_head, dq_head, weights_head, active_rows, 0, length,
                not IS_FILL_CUMULATIVE, BLOCK_FILL, BLOCK_E, BLOCK_D,
            )  # fmt: skip
        else:
            splits = tl.arange(0, ALL_SPLITS)[:, None]
            sums_head = get_packed_matrix(lazy_sums, pair, split_count, D)
            lazy_sum = tl.sum(
                load_tile(sums_head, splits, d[None, :], splits > split if IS_FILL_CUMULATIVE else True), 0
            )
        if fill_weights is None and not IS_FILL_CUMULATIVE:
            lazy_sum /= key_length

    first, last = get_split_range(split, split_count, key_length)
    tile_count = tl.cdiv(tl.maximum(last - first, 0), BLOCK_S)
    block_count = 1 if dk_accumulator is None else tl.cdiv(slot_count, BLOCK_U)
    for block in range(block_count):
        slots = block * BLOCK_U + tl.arange(0, BLOCK_U)[:, None]
        rows = load_active_rows(active, pair, slots, slot_count, length)
        bias_rows = tl.where(rows < length, slots, slot_count) if IS_BIAS_GATHERED else rows
        q_head = get_head_matrix(q, q_strides, batch, head, length, E)
        queries = convert_operand(load_tile(q_head, rows, e[None, :]), FORMAT)
        upstream = load_tile(grad_head, rows, d[None, :])
        result = load_tile(get_head_matrix(results, results_strides, batch, head, slot_count, D), slots, d[None, :])
        # softmax's backward pass subtracts sum(p * dP) from dP, which equals dO.O up to rounding.
        mean_weight_grad = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1, keep_dims=True)
        upstream = convert_operand(upstream, FORMAT)
        # An infinite shift gives empty slots the weight 0.
        shift = tl.load(logsumexp + get_offset(pair, slot_count) + slots, rows < length, other=float("inf"))
        normalizer = tl.full([BLOCK_U, 1], 1.0, tl.float32)

        # In a one-hot row, this pass makes p exactly 1 and sum(p * dP) exactly dP, so the scores' gradient is 0.
        if tl.max(tl.where(rows < length, tl.abs(shift), 0.0)) > MAX_REUSED_LOGSUMEXP:
            row_max = tl.full([BLOCK_U, 1], -float("inf"), tl.float32)
            weight_sum = tl.zeros([BLOCK_U, 1], tl.float32)
            weighted_sum = tl.zeros([BLOCK_U, 1], tl.float32)
            for start in tl.range(0, key_length, BLOCK_S, num_stages=1, disable_licm=DISABLE_LICM):
                steps = start + tl.arange(0, BLOCK_S)
                keys = steps[None, :]
                products, weight_grads, _ = _multiply_key_block(
                    queries, upstream, k_head, v_head, steps, FORMAT, BLOCK_E, BLOCK_D
                )
                if dropout_mask is not None or dropout_seed is not None:
                    is_kept = load_dropout_mask(
                        mask_head, dropout_seed, dropout_threshold, pair * slot_count, slots, keys
                    )
                    weight_grads = tl.where(is_kept, weight_grads * dropout_scale, 0.0)
                scores = compute_scores(products, scale, bias_head, bias_rows, rows, keys, key_length, CAUSAL)
                new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
                decay = fast_exp(row_max - get_softmax_shift(new_max))
                weights = fast_exp(scores - get_softmax_shift(new_max))
                row_max = new_max
                weight_sum = weight_sum * decay + tl.sum(weights, 1, keep_dims=True)
                weighted_sum = weighted_sum * decay + tl.sum(weights * weight_grads, 1, keep_dims=True)
            if IS_BIAS_GATHERED:
                weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)  # a fully masked row has no gradient
            shift = tl.where(rows < length, get_softmax_shift(row_max), float("inf"))
            normalizer = 1.0 / weight_sum
            mean_weight_grad = weighted_sum * normalizer

        query_grads = tl.zeros([BLOCK_U, BLOCK_E], tl.float32)
        for tile in tl.range(tile_count, disable_licm=DISABLE_LICM):
            start = first + (tile_count - 1 - tile) * BLOCK_S
            steps = start + tl.arange(0, BLOCK_S)
            keys = steps[None, :]
            products, weight_grads, key_tile = _multiply_key_block(
                queries, upstream, k_head, v_head, steps, FORMAT, BLOCK_E, BLOCK_D
            )
            scores = compute_scores(products, scale, bias_head, bias_rows, rows, keys, key_length, CAUSAL)
            weights = fast_exp(scores - shift) * normalizer
            kept_weights = weights
            if dropout_mask is not None or dropout_seed is not None:
                is_kept = load_dropout_mask(mask_head, dropout_seed, dropout_threshold, pair * slot_count, slots, keys)
                # `where` keeps the scaling from being fused into the subtraction below.
                weight_grads = tl.where(is_kept, weight_grads * dropout_scale, 0.0)
                kept_weights = weights * tl.where(is_kept, dropout_scale, 0.0)
            score_grads = weights * (weight_grads - mean_weight_grad)
            if dbias is not None:
                dbias_head = get_packed_matrix(dbias, pair, slot_count, padded_key_length)
                store_tile(dbias_head, slots, keys, score_grads)
            query_grads = multiply_operands(convert_operand(score_grads, FORMAT), key_tile, FORMAT, query_grads)

            scaled_grads = convert_operand(score_grads * scale, FORMAT)
            key_grads = multiply_operands(transpose_operand(queries), scaled_grads, FORMAT)
            _store_key_gradients(
                dk_head, dk_accumulator, dk_accumulator_strides, batch, head, keys, e[:, None], key_grads,
                block, block_count,
            )  # fmt: skip

            value_grads = multiply_operands(transpose_operand(upstream), convert_operand(kept_weights, FORMAT), FORMAT)
            if active is not None:  # noqa: SIM102 (the outer test is made at compile time)
                if block == 0:
                    if IS_FILL_CUMULATIVE:
                        # Masked after the load, this tile reaches its matmul through registers: see `assembler.py`.
                        is_lazy = get_lazy_mask(keys, start, active_rows, length)
                        row_grads = tl.where(is_lazy, load_tile(grad_head, keys, d[:, None]), 0.0)
                        if fill_weights is not None:
                            row_grads = row_grads.to(tl.float32) * load_fill_weights(weights_head, keys)
                        fill_grads, lazy_sum = _compute_suffix_sums(row_grads, lazy_sum, triangle, SUM_FORMAT)
                        value_grads += fill_grads
                    else:
                        value_grads += lazy_sum[:, None]
            _store_key_gradients(
                dv_head, dv_accumulator, dv_accumulator_strides, batch, head, keys, d[:, None], value_grads,
                block, block_count,
            )  # fmt: skip

        if split_dq is not None:
            split_dq_head = get_packed_matrix(split_dq, tl.program_id(0), slot_count, E)
            store_tile(split_dq_head, slots, e[None, :], query_grads * scale)
        elif active is not None:
            # Gathered again: kept through the loop, `rows` would spill.
            rows = tl.gather(active_rows, block * BLOCK_U + tl.arange(0, BLOCK_U), 0)[:, None]
            store_tile(dq_head, rows, e[None, :], query_grads * scale)
        else:
            store_tile(dq_head, slots, e[None, :], query_grads * scale)
        if dk_accumulator is not None:
            tl.debug_barrier()


@triton.jit(do_not_specialize=["head_count", "padded_length", "slot_count", "split_count"])
def sparse_attention_merge_backward_kernel(
    split_dq, active, lengths, dq, dq_strides, head_count, padded_length, slot_count, split_count,
    E: tl.constexpr, ALL_SPLITS: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """Sum one active row of dq over the splits."""
    pair, slot = split_index(tl.program_id(0), slot_count)
    batch, head = split_index(pair, head_count)
    length = load_length(lengths, batch, padded_length)
    e = tl.arange(0, BLOCK_E)
    first_element = split_dq + (get_offset(pair, split_count) * slot_count + slot) * E
    partial_grads = Matrix(first_element, get_offset(slot_count, E), 1, split_count, E)
    total = tl.sum(load_tile(partial_grads, tl.arange(0, ALL_SPLITS)[:, None], e[None, :]), 0)
    row = load_active_rows(active, pair, slot, slot_count, length)
    store_tile(get_head_matrix(dq, dq_strides, batch, head, length, E), row, e, total)


def _launch_backward(
    grad: Tensor, results: Tensor, logsumexp: Tensor, needs_bias_grad: bool, args: AttentionArguments
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """dq, dk, dv and a gathered bias's gradient, for `grad` [B,L,H,D] and the active rows `results` [B,u,H,D]."""
    q, k, v = args.q, args.k, args.v
    batch_size, length, head_count, head_dim = q.shape
    _, key_length, _, value_dim = v.shape
    slot_count, is_sparse, gpu = args.get_slot_count(), args.active is not None, get_hardware(q.get_device())
    options = get_backward_config(slot_count, head_dim, value_dim, q.dtype, gpu)
    split_count = count_key_splits(batch_size * head_count, length, key_length, gpu)
    sum_format = get_backward_format(head_dim, value_dim, q.dtype, gpu)
    operand_format = "tf32" if get_dot_precision(q.dtype, gpu) == "tf32" else sum_format
    program_count = batch_size * head_count * split_count
    all_slots = max(next_power_of_2(slot_count), options["BLOCK_U"]) if is_sparse else 1
    dropout_mask, dropout_seed = args.split_dropout_mask()
    active, lengths, key_lengths = args.get_index_tensors()
    fill_strides, query_sizes = get_strides(args.fill_weights), (head_count, length, slot_count, split_count)

    dq, dk, dv = allocate_packed_gradients(q, k, v)
    dbias = split_dq = lazy_sums = dk_accumulator = dv_accumulator = None
    if needs_bias_grad:  # the kernel skips the columns of padded keys
        dbias = logsumexp.new_zeros((batch_size, head_count, slot_count, key_length))
    if slot_count > options["BLOCK_U"]:
        dk_accumulator, dv_accumulator = (
            x if x.dtype == torch.float32 else logsumexp.new_empty(x.shape) for x in (dk, dv)
        )
    if split_count > 1:
        split_dq = logsumexp.new_empty((program_count, slot_count, head_dim))
    if split_count > 1 and is_sparse:
        lazy_sums = logsumexp.new_empty((program_count, value_dim))
        launch(
            sparse_attention_lazy_backward_kernel, (program_count,),
            grad, active, lengths, args.fill_weights, dq, lazy_sums, grad.stride(), fill_strides, dq.stride(),
            *query_sizes, head_dim, value_dim, all_slots, options["BLOCK_FILL"], options["BLOCK_E"], options["BLOCK_D"],
        )  # fmt: skip
    launch(
        sparse_attention_backward_kernel, (program_count,),
        grad, q, k, v, args.bias, dropout_mask, dropout_seed, active, lengths, key_lengths, args.fill_weights,
        results, logsumexp.contiguous(), dq, dk, dv, dbias, split_dq, lazy_sums, dk_accumulator, dv_accumulator,
        grad.stride(), q.stride(), k.stride(), v.stride(), args.get_bias_strides(), get_strides(dropout_mask),
        fill_strides, results.stride(), dq.stride(), dk.stride(), dv.stride(),
        get_strides(dk_accumulator), get_strides(dv_accumulator),
        head_count, length, key_length, slot_count, split_count,
        float(args.scale), *get_dropout_params_for_scale(args.dropout_scale),
        head_dim, value_dim, args.causal, args.is_fill_cumulative, args.is_bias_gathered, operand_format, sum_format,
        all_slots, MAX_SPLITS, **options,
    )  # fmt: skip
    if split_count > 1:
        launch(
            sparse_attention_merge_backward_kernel, (batch_size * head_count * slot_count,),
            split_dq, active, lengths, dq, dq.stride(), *query_sizes, head_dim, MAX_SPLITS, options["BLOCK_E"],
        )  # fmt: skip
    return dq, dk, dv, dbias


def sparse_attention_backward(
    grad: Tensor,
    saved_tensors: Sequence[Tensor],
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
) -> tuple[Tensor | None, ...]:
    args = AttentionArguments(
        q, k, v, active, bias, dropout_mask, scale, dropout_scale, causal, is_fill_cumulative, head_major,
        lengths, key_lengths, fill_weights, is_bias_gathered,
    )  # fmt: skip
    results, logsumexp = saved_tensors
    grad = grad.transpose(1, 2) if head_major else grad
    needs_bias_grad = is_bias_gathered and needs_input_grad[4]
    dq, dk, dv, dbias = _launch_backward(grad, results.transpose(1, 2), logsumexp, needs_bias_grad, args)
    return dq, dk, dv, None, dbias


def dense_attention_backward(
    grad: Tensor,
    saved_tensors: Sequence[Tensor],
    needs_input_grad: Sequence[bool],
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
) -> tuple[Tensor | None, ...]:
    args = AttentionArguments(
        q, k, v, None, bias, dropout_mask, scale, dropout_scale, causal,
        lengths=lengths, key_lengths=key_lengths, is_bias_gathered=bias is not None,
    )  # fmt: skip
    out, logsumexp = saved_tensors
    return _launch_backward(grad, out, logsumexp, needs_input_grad[3], args)
