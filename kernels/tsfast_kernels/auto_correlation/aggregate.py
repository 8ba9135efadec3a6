# mypy: allow-untyped-defs
"""Weighted sums of rolled copies of a series: time-delay aggregation, and both backward passes.

Every input row is read once per delay. A program therefore takes one channel block over all rows, and has so many
threads that the channel blocks of one SM's programs fit its L1 cache, which serves all reads after the first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import (
    CACHE_LINE_BYTES,
    Options,
    cache_config,
    ceil_div,
    count_resident_threads,
    count_warps,
    fit_block,
    limit_registers,
    partition_rows,
)
from ..common.device import Hardware, get_hardware
from ..common.launcher import launch
from ..common.sample_lengths import zero_padding
from ..common.tiles import get_offset, get_pointers, load_tile, split_index, store_tile, wrap_rows
from .series import (
    allocate_series,
    coalesce_series,
    get_sample_lengths,
    get_series_matrix,
    is_per_channel,
    load_series_lengths,
    split_groups,
)

BLOCK_K = tl.constexpr(32)  # delays are loaded in blocks, one in each lane of a warp
ROWS_PER_THREAD = 4  # amortises the decoding of a delay


def _get_tile_config(
    length: int, channel_count: int, dtype: torch.dtype, gpu: Hardware, register_count: int
) -> Options:
    block_c = fit_block(channel_count, 1, CACHE_LINE_BYTES // dtype.itemsize)
    thread_count = count_resident_threads(length * block_c * dtype.itemsize, gpu) * 64 // register_count
    is_vectorized = channel_count % 16 == 0
    threads_per_row = ceil_div(block_c * dtype.itemsize, 16) if is_vectorized else block_c
    block_t = fit_block(ceil_div(length, 4), 32, thread_count * ROWS_PER_THREAD // threads_per_row)
    warp_count = count_warps(block_t * threads_per_row // ROWS_PER_THREAD, gpu)
    return {"BLOCK_T": block_t, "BLOCK_C": block_c, "num_warps": warp_count, **limit_registers(register_count, gpu)}


@cache_config
def get_aggregation_config(length: int, channel_count: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    return _get_tile_config(length, channel_count, dtype, gpu, register_count=64 if dtype == torch.float32 else 128)


@cache_config
def get_aggregation_backward_config(length: int, channel_count: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    config = _get_tile_config(length, channel_count, dtype, gpu, register_count=128)
    return {**config, "ROWS_PER_THREAD": ROWS_PER_THREAD}


class Vector(NamedTuple):
    """One series' delays, weights or weight gradients."""

    pointer: Any
    stride: Any
    size: Any


@triton.jit
def _get_series_vector(x, strides, series, group_count, size):
    """`x[batch, group]` of a tensor [B,G,K]."""
    batch, group = split_index(series, group_count)
    return Vector(x + get_offset(batch, strides[0]) + get_offset(group, strides[1]), strides[2], size)


@triton.jit
def _get_program_tile(row_count, rows_per_program, channel_count, BLOCK_C: tl.constexpr):
    """This program's series, its range of rows, and its columns."""
    split_id, channel_block = split_index(tl.program_id(0), tl.cdiv(channel_count, BLOCK_C))
    series, split = split_index(split_id, tl.cdiv(row_count, rows_per_program))
    first_row = split * rows_per_program
    return series, first_row, first_row + rows_per_program, channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]


@triton.jit
def _load_block(vector, first_slot):
    slots = first_slot + tl.arange(0, BLOCK_K)
    return tl.load(vector.pointer + get_offset(slots, vector.stride), slots < vector.size, other=0)


@triton.jit
def _load_shifts(delays, first_slot, length, NEGATE: tl.constexpr):
    """A block of delays, or of their negatives, reduced to the range [0, length]."""
    shifts = (_load_block(delays, first_slot) % length).to(tl.int32)
    shifts = tl.where(shifts < 0, shifts + length, shifts)
    return length - shifts if NEGATE else shifts


@triton.jit
def _broadcast_lane(block, lane):
    """`block[lane]`, for a block that every warp holds. As a sum of integers, it compiles to one instruction."""
    bits = tl.sum(tl.where(tl.arange(0, BLOCK_K) == lane, block.to(tl.int32, bitcast=True), 0))
    return bits.to(block.dtype, bitcast=True)


@triton.jit
def _load_rolled(source, rows, columns, shift, length, MASKED: tl.constexpr):
    """`source[(rows + shift) % length]` in fp32. It must be `MASKED` if `source` lacks a row or a column."""
    rows = wrap_rows(tl.minimum(rows, length - 1) + shift, length)
    return (load_tile(source, rows, columns) if MASKED else tl.load(get_pointers(source, rows, columns))).to(tl.float32)


@triton.jit
def _aggregate_rows(
    source, target, delays, weights, softmax_grad, first_row, end_row, columns, length, valid_rows, lengths,
    NEGATE: tl.constexpr, MASKED: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """Write a range of rows of the weighted sum. With `softmax_grad`, the scores' gradients replace the weights."""
    for start in range(first_row, tl.minimum(end_row, target.row_count), BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        total = tl.zeros([BLOCK_T, columns.shape[1]], tl.float32)
        for slot in range(0, delays.size, BLOCK_K):
            shifts = _load_shifts(delays, slot, length, NEGATE)
            factors = _load_block(weights, slot).to(tl.float32)
            if softmax_grad is not None:
                grad_weights, mean_grad, scale = softmax_grad
                factors *= (_load_block(grad_weights, slot).to(tl.float32) - mean_grad) * scale
            for lane in range(tl.minimum(delays.size - slot, BLOCK_K)):
                rolled = _load_rolled(source, rows, columns, _broadcast_lane(shifts, lane), length, MASKED)
                total += _broadcast_lane(factors, lane) * rolled
        store_tile(target, rows, columns, zero_padding(total, rows, valid_rows, lengths))


@triton.jit(do_not_specialize=["group_count", "value_count", "max_length", "delay_count", "rows_per_program"])
def aggregate_delays_kernel(
    v, delays, weights, lengths, key_lengths, out, v_strides, delays_strides, weights_strides, out_strides,
    group_count, value_count, max_length, delay_count, rows_per_program, channel_count,
    MASKED: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    series, first_row, end_row, columns = _get_program_tile(max_length, rows_per_program, channel_count, BLOCK_C)
    length, _, valid_values = load_series_lengths(
        lengths, key_lengths, series // group_count, max_length, max_length, value_count
    )
    _aggregate_rows(
        get_series_matrix(v, v_strides, series, group_count, valid_values, channel_count),
        get_series_matrix(out, out_strides, series, group_count, max_length, channel_count),
        _get_series_vector(delays, delays_strides, series, group_count, delay_count),
        _get_series_vector(weights, weights_strides, series, group_count, delay_count),
        None, first_row, end_row, columns, length, length, lengths, False, MASKED, BLOCK_T,
    )  # fmt: skip


@triton.jit(do_not_specialize=["group_count", "value_count", "max_length", "delay_count", "rows_per_program"])
def aggregate_delays_backward_kernel(
    grad, v, delays, weights, lengths, key_lengths, dv, partial_grads,
    grad_strides, v_strides, delays_strides, weights_strides, dv_strides,
    group_count, value_count, max_length, delay_count, rows_per_program, channel_count,
    MASKED: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, ROWS_PER_THREAD: tl.constexpr,
):  # fmt: skip
    """Each rolled tile of `grad` is used twice: weighted for dv, and multiplied by v for the weight's gradient.

    The second grid axis counts blocks of delays, and is nearly always 1. Only its first program writes dv.
    """
    series, first_row, end_row, columns = _get_program_tile(value_count, rows_per_program, channel_count, BLOCK_C)
    length, _, valid_values = load_series_lengths(
        lengths, key_lengths, series // group_count, max_length, max_length, value_count
    )
    grad_series = get_series_matrix(grad, grad_strides, series, group_count, length, channel_count)
    v_series = get_series_matrix(v, v_strides, series, group_count, valid_values, channel_count)
    dv_series = get_series_matrix(dv, dv_strides, series, group_count, value_count, channel_count)
    delay_vector = _get_series_vector(delays, delays_strides, series, group_count, delay_count)
    weight_vector = _get_series_vector(weights, weights_strides, series, group_count, delay_count)
    writes_dv = tl.program_id(1) == 0
    first_slot = tl.program_id(1) * BLOCK_K
    slots = first_slot + tl.arange(0, BLOCK_K)

    # Products are summed within a warp only, into one column per delay, so that the loop needs no barrier.
    dots = tl.zeros([BLOCK_T // ROWS_PER_THREAD, BLOCK_K], tl.float32)
    for start in range(first_row, tl.minimum(end_row, value_count), BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        values = load_tile(v_series, rows, columns).to(tl.float32)
        total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        for slot in range(first_slot, tl.where(writes_dv, delay_count, first_slot + 1), BLOCK_K):
            shifts = _load_shifts(delay_vector, slot, length, True)
            factors = _load_block(weight_vector, slot).to(tl.float32)
            for lane in range(tl.minimum(delay_count - slot, BLOCK_K)):
                rolled = _load_rolled(grad_series, rows, columns, _broadcast_lane(shifts, lane), length, MASKED)
                total += _broadcast_lane(factors, lane) * rolled
                products = (rolled * values).reshape(ROWS_PER_THREAD, BLOCK_T // ROWS_PER_THREAD, BLOCK_C)
                row_dots = tl.sum(tl.sum(products, 0), 1)
                dots = tl.where(slots[None, :] == slot + lane, dots + row_dots[:, None], dots)
        total = zero_padding(total, rows, valid_values, lengths if key_lengths is None else key_lengths)
        store_tile(dv_series, rows, columns, total, writes_dv)
    tl.store(partial_grads + get_offset(tl.program_id(0), delay_count) + slots, tl.sum(dots, 0), slots < delay_count)


@triton.jit(
    do_not_specialize=["group_count", "query_count", "key_count", "max_length", "delay_count", "rows_per_program"]
)
def top_delays_backward_kernel(
    grad_weights, q, k, delays, weights, lengths, key_lengths, dq, dk,
    grad_strides, q_strides, k_strides, dq_strides, dk_strides,
    group_count, query_count, key_count, max_length, delay_count, rows_per_program, channel_count,
    MASKED: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Only the selected lags have a gradient, so dq and dk are aggregations too. The second grid axis selects one."""
    series, first_row, end_row, columns = _get_program_tile(max_length, rows_per_program, channel_count, BLOCK_C)
    length, valid_queries, valid_keys = load_series_lengths(
        lengths, key_lengths, series // group_count, max_length, query_count, key_count
    )
    delay_vector = Vector(delays + get_offset(series, delay_count), 1, delay_count)
    weight_vector = Vector(weights + get_offset(series, delay_count), 1, delay_count)
    grad_vector = Vector(grad_weights + get_offset(series, grad_strides[0]), grad_strides[1], delay_count)
    mean_grad = tl.zeros([], tl.float32)
    for slot in range(0, delay_count, BLOCK_K):
        mean_grad += tl.sum(_load_block(weight_vector, slot).to(tl.float32) * _load_block(grad_vector, slot))
    softmax_grad = (grad_vector, mean_grad, 1.0 / channel_count)

    if tl.program_id(1) == 0:
        _aggregate_rows(
            get_series_matrix(k, k_strides, series, group_count, valid_keys, channel_count),
            get_series_matrix(dq, dq_strides, series, group_count, query_count, channel_count),
            delay_vector, weight_vector, softmax_grad, first_row, end_row, columns,
            length, valid_queries, lengths, True, MASKED, BLOCK_T,
        )  # fmt: skip
    else:
        _aggregate_rows(
            get_series_matrix(q, q_strides, series, group_count, valid_queries, channel_count),
            get_series_matrix(dk, dk_strides, series, group_count, key_count, channel_count),
            delay_vector, weight_vector, softmax_grad, first_row, end_row, columns,
            length, valid_keys, lengths if key_lengths is None else key_lengths, False, MASKED, BLOCK_T,
        )  # fmt: skip


class _Partition(NamedTuple):
    rows_per_program: int
    programs_per_series: int
    has_partial_block: bool  # the last channel block is incomplete


def _partition_series(x: Tensor, series_count: int, row_count: int, config: Options) -> _Partition:
    channel_count, block_c = x.shape[3], config["BLOCK_C"]
    block_count, block_bytes = ceil_div(channel_count, block_c), row_count * block_c * x.itemsize
    gpu = get_hardware(x.get_device())
    rows_per_program = partition_rows(row_count, config["BLOCK_T"], series_count * block_count, block_bytes, gpu)
    programs_per_series = block_count * ceil_div(row_count, rows_per_program)
    return _Partition(rows_per_program, programs_per_series, channel_count % block_c != 0)


def aggregate_delays(
    v: Tensor, delays: Tensor, weights: Tensor, length: int,
    lengths: Tensor | None = None, key_lengths: Tensor | None = None,
) -> tuple[Tensor, tuple[()]]:  # fmt: skip
    batch_size, value_count, group_count, channel_count = v.shape
    v, out, series_count = coalesce_series(v), allocate_series(v, length), batch_size * group_count
    config = get_aggregation_config(length, channel_count, v.dtype, get_hardware(v.get_device()))
    partition = _partition_series(v, series_count, length, config)
    is_masked = partition.has_partial_block or value_count < length or key_lengths is not None
    launch(
        aggregate_delays_kernel, (series_count * partition.programs_per_series,),
        v, delays, weights, *get_sample_lengths(lengths, key_lengths), out,
        v.stride(), delays.stride(), weights.stride(), out.stride(),
        group_count, value_count, length, delays.shape[2], partition.rows_per_program, channel_count,
        is_masked, **config,
    )  # fmt: skip
    return out.contiguous(), ()


def aggregate_delays_backward(
    grad: Tensor, saved_tensors: Sequence[Tensor], needs_input_grad: Sequence[bool],
    v: Tensor, delays: Tensor, weights: Tensor, length: int,
    lengths: Tensor | None = None, key_lengths: Tensor | None = None, *, dv_buffer: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:  # fmt: skip
    """The gradient of `v` goes to `dv_buffer` if that is given and its layout suits the kernel."""
    batch_size, value_count, group_count, channel_count = v.shape
    grad, v = coalesce_series(grad), coalesce_series(v)
    series_count, delay_count = batch_size * group_count, delays.shape[2]
    config = get_aggregation_backward_config(length, channel_count, v.dtype, get_hardware(v.get_device()))
    partition = _partition_series(v, series_count, value_count, config)
    dv = allocate_series(v, value_count) if dv_buffer is None or is_per_channel(v) else dv_buffer
    partial_shape = (batch_size, group_count, partition.programs_per_series, delay_count)
    partial_grads = v.new_empty(partial_shape, dtype=torch.float32)
    launch(
        aggregate_delays_backward_kernel,
        (series_count * partition.programs_per_series, ceil_div(delay_count, BLOCK_K.value)),
        grad, v, delays, weights, *get_sample_lengths(lengths, key_lengths), dv, partial_grads,
        grad.stride(), v.stride(), delays.stride(), weights.stride(), dv.stride(),
        group_count, value_count, length, delay_count, partition.rows_per_program, channel_count,
        partition.has_partial_block, **config,
    )  # fmt: skip
    return dv if dv is dv_buffer else dv.contiguous(), None, partial_grads.sum(2)


def top_delays_backward(
    grads: tuple[Tensor, None], saved_tensors: Sequence[Tensor], needs_input_grad: Sequence[bool],
    q: Tensor, k: Tensor, length: int, count: int, shared: bool,
    group_count: int = 1, lengths: Tensor | None = None, key_lengths: Tensor | None = None, factor: float = 1.0,
    *, dk_buffer: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of `k` goes to `dk_buffer` if that is given and its layout suits the kernel."""
    grad_weights, (weights, delays) = grads[0], [x.contiguous() for x in saved_tensors]
    q, k = split_groups(q, group_count), split_groups(k, group_count)
    batch_size, query_count, _, channel_count = q.shape
    series_count, key_count = batch_size * group_count, k.shape[1]
    dq = allocate_series(q, query_count)
    uses_buffer = dk_buffer is not None and not is_per_channel(k)
    dk = (
        split_groups(dk_buffer, group_count) if dk_buffer is not None and uses_buffer else allocate_series(k, key_count)
    )
    config = get_aggregation_config(length, channel_count, q.dtype, get_hardware(q.get_device()))
    partition = _partition_series(q, 2 * series_count, length, config)
    is_masked = partition.has_partial_block or min(query_count, key_count) < length or key_lengths is not None
    launch(
        top_delays_backward_kernel, (series_count * partition.programs_per_series, 2),
        grad_weights, q, k, delays, weights, *get_sample_lengths(lengths, key_lengths), dq, dk,
        grad_weights.stride(), q.stride(), k.stride(), dq.stride(), dk.stride(),
        group_count, query_count, key_count, length, count, partition.rows_per_program, channel_count,
        is_masked, **config,
    )  # fmt: skip
    return dq.flatten(2).contiguous(), dk.flatten(2) if uses_buffer else dk.flatten(2).contiguous()
