# mypy: allow-untyped-defs
"""Series decomposition, with the residual sum and its dropout, in one pass in each direction.

Time is split into segments no longer than the window. All windows of a segment contain one common boundary, so each is
a suffix sum of the rows before it plus a prefix sum of the rows after it. That takes two scans for any window and no
subtraction: a NaN or an outlier affects only its own windows, and no error accumulates along the series.

For the usual odd window of 2h + 1 rows, segments of h rows line up: a window is a suffix of the previous segment, the
whole current one and a prefix of the next. A program then streams along time and loads each row once, where the
general method loads it, and hashes its dropout mask, three times.

Tiles are [segments, steps, channels]. The arguments `x, update, dropout, scale` stand for
`x + update * dropout * scale`, where `update` and `dropout` may be None.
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
    fit_block,
    next_power_of_2,
)
from ..common.device import INTERPRETED, Hardware, get_hardware
from ..common.dropout import get_dropout_mask, get_dropout_params_for_scale
from ..common.launcher import get_strides, launch
from ..common.sample_lengths import load_length, make_contiguous, zero_padding
from ..common.tiles import get_offset, get_packed_matrix, get_sample_matrix, load_tile, split_index, store_tile

MAX_FLOAT64_CHANNELS = 15  # a series with so few channels is taken for input data, and summed in float64
MAX_STREAMING_WINDOW = 25  # three segments of a longer one exceed a thread's registers
USES_FLIP = tl.constexpr(not INTERPRETED)
LOOP_ROWS = tl.constexpr(4)
MEAN_TOLERANCE = tl.constexpr(2.0**-21)  # the relative rounding error of a mean of equal values


@cache_config
def get_decomposition_config(window: int, channel_count: int, has_update: bool, dtype: torch.dtype) -> Options:
    """One warp per program, so that the scans need no barrier. A streaming thread holds all steps of two channels."""
    is_streaming = window % 2 == 1 and 5 <= window <= MAX_STREAMING_WINDOW and channel_count >= 64
    if is_streaming:
        block_c, block_t, vector_size = 64, next_power_of_2(window // 2), 2
        segment_count, segment_size = 1, window // 2
    else:
        block_c = fit_block(channel_count, 1, CACHE_LINE_BYTES // dtype.itemsize)
        row_count = min(max(1024 // block_c, 32), 256)
        block_t = fit_block(window, 1, row_count)
        vector_size = min(block_c, 4 if dtype == torch.float32 or has_update else 2)
        segment_count, segment_size = row_count // block_t, min(window, block_t)
    return {
        "STREAMING": is_streaming,
        "SEGMENTS": segment_count,
        "SEGMENT_SIZE": segment_size,
        "BLOCK_T": block_t,
        "BLOCK_C": block_c,
        "VECTOR": vector_size,
        "num_warps": 1,
    }


def get_segments_per_program(segment_count: int, channel_block_count: int, gpu: Hardware) -> int:
    """A streaming program also loads two adjacent segments, so a series is split only to give each SM 16 programs."""
    return max(2, ceil_div(segment_count, max(1, 16 * gpu.sm_count // channel_block_count)))


class HashedMask(NamedTuple):
    """One sample's dropout mask, which is computed from a seed."""

    seed: Any
    threshold: Any
    first_row: Any


@triton.jit
def _get_program_tile(
    length, rows_per_program, channel_count, SEGMENTS: tl.constexpr, SEGMENT_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """This program's sample and first row, and a tile's row offsets, their steps within a segment, and its columns."""
    row_block_id, channel_block = split_index(tl.program_id(0), tl.cdiv(channel_count, BLOCK_C))
    batch, row_block = split_index(row_block_id, tl.cdiv(length, rows_per_program))
    steps = tl.arange(0, BLOCK_T)[None, :, None]
    row_offsets = tl.arange(0, SEGMENTS)[:, None, None] * SEGMENT_SIZE + steps
    # Narrower vectors spread a warp over more channels and fewer steps, which keeps the scans within threads.
    columns = tl.max_contiguous(channel_block * BLOCK_C + tl.arange(0, BLOCK_C), VECTOR)
    return batch, row_block * rows_per_program, row_offsets, steps, columns[None, None, :]


@triton.jit
def _get_sample_dropout(dropout, strides, threshold, batch, length, channel_count):
    """A `Matrix` for a stored mask, which has no `threshold`, and a `HashedMask` for a seed."""
    if threshold is None:
        source = get_sample_matrix(dropout, strides, batch, length, channel_count)
    else:
        source = HashedMask(tl.load(dropout), threshold, get_offset(batch, length))
    return source


@triton.jit
def _load_dropout_mask(dropout, rows, columns, mask):
    if len(dropout) == 3:
        is_kept = get_dropout_mask(dropout.seed, dropout.threshold, dropout.first_row + rows, columns)
    else:
        is_kept = load_tile(dropout, rows, columns, mask)
    return is_kept.to(tl.float32)


@triton.jit
def _load_input(x, update, dropout, scale, rows, columns, mask):
    values = load_tile(x, rows, columns, mask).to(tl.float32)
    if update is not None:
        addend = load_tile(update, rows, columns, mask).to(tl.float32)
        if dropout is not None:
            addend *= _load_dropout_mask(dropout, rows, columns, mask)
        values += addend * scale
    return values


@triton.jit
def _load_padded(x, update, dropout, scale, rows, columns, mask, REPLICATE: tl.constexpr):
    """Rows beyond either end replicate that end, or are zeros."""
    if REPLICATE:
        rows = tl.minimum(tl.maximum(rows, 0), x.row_count - 1)
    else:
        mask &= rows >= 0
    return _load_input(x, update, dropout, scale, rows, columns, mask)


@triton.jit
def _sum_weighted_rows(x, update, dropout, scale, first_row, end_row, intercept, slope, columns):
    """The sum of the existing rows t from `first_row` to `end_row`, each times `intercept + slope * t`."""
    total = tl.zeros([1, LOOP_ROWS, columns.shape[2]], tl.float32)
    for start in range(tl.maximum(first_row, 0), tl.minimum(end_row, x.row_count), LOOP_ROWS):
        rows = start + tl.arange(0, LOOP_ROWS)[None, :, None]
        total += _load_input(x, update, dropout, scale, rows, columns, rows < end_row) * (intercept + slope * rows)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _sum_windows(
    x, update, dropout, scale, first_row, rows, steps, columns,
    BEFORE: tl.constexpr, WINDOW: tl.constexpr, REPLICATE: tl.constexpr, SUM_TYPE: tl.constexpr,
):  # fmt: skip
    """For each row t, the sum of the `WINDOW` rows from t - `BEFORE` on."""
    BLOCK_T: tl.constexpr = steps.shape[1]
    suffixes = _load_padded(x, update, dropout, scale, rows - BEFORE, columns, steps < WINDOW, REPLICATE)
    sums = tl.cumsum(suffixes.to(SUM_TYPE), 1, reverse=True)
    has_prefix = (steps < WINDOW) & (steps > 0)
    prefixes = _load_padded(x, update, dropout, scale, rows - BEFORE + WINDOW - 1, columns, has_prefix, REPLICATE)
    sums += tl.cumsum(prefixes.to(SUM_TYPE), 1)
    if WINDOW > BLOCK_T:  # the tile is one segment, whose windows also share the rows between the two scans
        start, end, length = first_row - BEFORE + BLOCK_T, first_row - BEFORE + WINDOW, x.row_count
        shared_sum = _sum_weighted_rows(x, update, dropout, scale, start, end, 1, 0, columns)
        if REPLICATE:
            left_count, right_count = tl.minimum(end, 0) - start, end - tl.maximum(start, length)
            left_end, right_start = tl.minimum(left_count, 1), length - tl.minimum(right_count, 1)
            shared_sum += _sum_weighted_rows(x, update, dropout, scale, 0, left_end, left_count, 0, columns)
            shared_sum += _sum_weighted_rows(x, update, dropout, scale, right_start, length, right_count, 0, columns)
        sums += shared_sum
    return sums


@triton.jit
def _sum_aligned_windows(previous, current, following):
    """The window sums of a segment of h rows, from it and its two neighbours, for a window of 2h + 1 rows."""
    # Triton 3.6 spends ten warp shuffles per element on a reverse scan. The interpreter is slow at `tl.flip`.
    suffix_sums = tl.flip(tl.cumsum(tl.flip(previous, 1), 1), 1) if USES_FLIP else tl.cumsum(previous, 1, reverse=True)
    return suffix_sums + tl.sum(current, 1, keep_dims=True) + tl.cumsum(following, 1)


@triton.jit(do_not_specialize=["max_length", "rows_per_program", "threshold", "has_trend", "has_running_trend"])
def decompose_kernel(
    x, update, dropout, lengths, running_trend, seasonal, trend, x_strides, update_strides, dropout_strides,
    max_length, rows_per_program, channel_count, threshold, dropout_scale, has_trend, has_running_trend,
    WINDOW: tl.constexpr, IN_FLOAT64: tl.constexpr, STREAMING: tl.constexpr, SEGMENTS: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """`has_trend` and `has_running_trend` are run-time flags, so that one binary serves all calls of a model."""
    batch, first_row, row_offsets, steps, columns = _get_program_tile(
        max_length, rows_per_program, channel_count, SEGMENTS, SEGMENT_SIZE, BLOCK_T, BLOCK_C, VECTOR
    )
    length = load_length(lengths, batch, max_length)
    x = get_sample_matrix(x, x_strides, batch, length, channel_count)
    if update is not None:
        update = get_sample_matrix(update, update_strides, batch, length, channel_count)
    if dropout is not None:
        dropout = _get_sample_dropout(dropout, dropout_strides, threshold, batch, max_length, channel_count)
    running_trend = get_packed_matrix(running_trend, batch, max_length, channel_count)
    seasonal = get_packed_matrix(seasonal, batch, max_length, channel_count)
    trend = get_packed_matrix(trend, batch, max_length, channel_count)
    in_segment = steps < SEGMENT_SIZE

    # Triton 3.6 does not carry a variable through a loop if it is assigned an alias of its initial value.
    values = tl.zeros([SEGMENTS, BLOCK_T, BLOCK_C], tl.float32)
    following = tl.zeros([SEGMENTS, BLOCK_T, BLOCK_C], tl.float32)
    # When streaming, the first two iterations only load the segments that the third one needs.
    end_row = tl.minimum(first_row + rows_per_program, max_length)
    for start in range(first_row - 2 * SEGMENT_SIZE * STREAMING, end_row, SEGMENTS * SEGMENT_SIZE):
        rows = start + row_offsets
        if STREAMING:
            previous, values = values, following
            following = _load_padded(x, update, dropout, dropout_scale, rows + SEGMENT_SIZE, columns, in_segment, True)
            sums = _sum_aligned_windows(previous, values, following)
        else:
            values = _load_input(x, update, dropout, dropout_scale, rows, columns, in_segment)
            sums = _sum_windows(
                x, update, dropout, dropout_scale, start, rows, steps, columns,
                WINDOW // 2, WINDOW, True, tl.float64 if IN_FLOAT64 else tl.float32,
            )  # fmt: skip
        if start >= first_row:
            means = (sums / WINDOW if IN_FLOAT64 else sums * (1.0 / WINDOW)).to(tl.float32)
            residuals = values - means
            if update is not None and dropout is None:
                # In a constant range this is rounding error, which would decide between tied lags.
                residuals = tl.where(tl.abs(residuals) < MEAN_TOLERANCE * tl.abs(values), 0.0, residuals)
            store_tile(seasonal, rows, columns, zero_padding(residuals, rows, length, lengths), in_segment)
            if has_trend:
                means = zero_padding(means, rows, length, lengths)
                if has_running_trend:
                    means += load_tile(running_trend, rows, columns, in_segment).to(tl.float32)
                store_tile(trend, rows, columns, means, in_segment)


@triton.jit(do_not_specialize=["max_length", "rows_per_program", "threshold"])
def decompose_backward_kernel(
    grad_seasonal, grad_trend, dropout, lengths, dx, dupdate, seasonal_strides, trend_strides, dropout_strides,
    max_length, rows_per_program, channel_count, threshold, dropout_scale,
    WINDOW: tl.constexpr, STREAMING: tl.constexpr, SEGMENTS: tl.constexpr, SEGMENT_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """dx = gs - A^T (gs - gt). The transposed average A^T is the mirrored window, plus a linear ramp at each end."""
    BEFORE: tl.constexpr = WINDOW // 2
    AFTER: tl.constexpr = WINDOW - 1 - BEFORE
    batch, first_row, row_offsets, steps, columns = _get_program_tile(
        max_length, rows_per_program, channel_count, SEGMENTS, SEGMENT_SIZE, BLOCK_T, BLOCK_C, VECTOR
    )
    length = load_length(lengths, batch, max_length)
    grad_seasonal = get_sample_matrix(grad_seasonal, seasonal_strides, batch, length, channel_count)
    if grad_trend is not None:
        grad_trend = get_sample_matrix(grad_trend, trend_strides, batch, length, channel_count)
    if dropout is not None:
        dropout = _get_sample_dropout(dropout, dropout_strides, threshold, batch, max_length, channel_count)
    in_segment = steps < SEGMENT_SIZE

    current = tl.zeros([SEGMENTS, BLOCK_T, BLOCK_C], tl.float32)
    following = tl.zeros([SEGMENTS, BLOCK_T, BLOCK_C], tl.float32)
    end_row = tl.minimum(first_row + rows_per_program, max_length)
    for start in range(first_row - 2 * SEGMENT_SIZE * STREAMING, end_row, SEGMENTS * SEGMENT_SIZE):
        rows = start + row_offsets
        if STREAMING:
            previous, current = current, following
            following_rows = rows + SEGMENT_SIZE
            following = _load_padded(grad_seasonal, grad_trend, None, -1.0, following_rows, columns, in_segment, False)
            sums = _sum_aligned_windows(previous, current, following)
        else:
            sums = _sum_windows(
                grad_seasonal, grad_trend, None, -1.0, start, rows, steps, columns, AFTER, WINDOW, False, tl.float32
            )
        if start >= first_row:
            if start == 0:
                ramp = _sum_weighted_rows(grad_seasonal, grad_trend, None, -1.0, 0, BEFORE, BEFORE, -1, columns)
                sums = tl.where(rows == 0, sums + ramp, sums)
            if (start < length) & (start + SEGMENTS * SEGMENT_SIZE >= length):
                low = length - AFTER
                ramp = _sum_weighted_rows(grad_seasonal, grad_trend, None, -1.0, low, length, 1 - low, 1, columns)
                sums = tl.where(rows == length - 1, sums + ramp, sums)
            if STREAMING and grad_trend is None:
                grads = current
            else:
                grads = load_tile(grad_seasonal, rows, columns, in_segment).to(tl.float32)
            grads = zero_padding(grads - sums * (1.0 / WINDOW), rows, length, lengths)
            store_tile(get_packed_matrix(dx, batch, max_length, channel_count), rows, columns, grads, in_segment)
            if dropout is not None:
                grads = grads * _load_dropout_mask(dropout, rows, columns, in_segment) * dropout_scale
            if dupdate is not None:
                output = get_packed_matrix(dupdate, batch, max_length, channel_count)
                store_tile(output, rows, columns, grads, in_segment)


def _get_dropout_arguments(dropout: Tensor | None, scale: float) -> tuple[tuple[int, ...] | None, int | None, float]:
    """The strides of a mask, the threshold of a seed, and the scale."""
    if dropout is not None and dropout.dim() == 0:
        return None, *get_dropout_params_for_scale(scale)
    return get_strides(dropout), None, float(scale)


def _partition_series(x: Tensor, config: Options) -> tuple[tuple[int], int]:
    """The grid, and the rows per program."""
    batch_size, length, channel_count = x.shape
    channel_block_count = batch_size * ceil_div(channel_count, config["BLOCK_C"])
    rows_per_program = config["SEGMENTS"] * config["SEGMENT_SIZE"]
    if config["STREAMING"]:
        segment_count, gpu = ceil_div(length, rows_per_program), get_hardware(x.get_device())
        rows_per_program *= get_segments_per_program(segment_count, channel_block_count, gpu)
    return (channel_block_count * ceil_div(length, rows_per_program),), rows_per_program


def decompose(
    x: Tensor, update: Tensor | None, dropout: Tensor | None, dropout_scale: float, window: int, with_trend: bool,
    lengths: Tensor | None = None, running_trend: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor | None], tuple[()]]:  # fmt: skip
    _, length, channel_count = x.shape
    seasonal = torch.empty_like(x, memory_format=torch.contiguous_format)
    trend = torch.empty_like(seasonal) if with_trend else None
    config = get_decomposition_config(window, channel_count, update is not None, x.dtype)
    dropout_strides, threshold, dropout_scale = _get_dropout_arguments(dropout, dropout_scale)
    # Rounding error in a constant range of the data would decide between tied lags.
    in_float64 = update is None and channel_count <= MAX_FLOAT64_CHANNELS
    grid, rows_per_program = _partition_series(x, config)
    # `seasonal` stands in for a missing trend, which the kernel does not access.
    running_pointer = seasonal if running_trend is None else running_trend.contiguous()
    launch(
        decompose_kernel, grid,
        x, update, dropout, make_contiguous(lengths), running_pointer, seasonal, seasonal if trend is None else trend,
        x.stride(), get_strides(update), dropout_strides, length, rows_per_program, channel_count,
        threshold, dropout_scale, int(with_trend), int(running_trend is not None), window, in_float64, **config,
    )  # fmt: skip
    return (seasonal, trend), ()


def decompose_backward(
    grads: tuple[Tensor | None, Tensor | None], saved_tensors: Sequence[Tensor], needs_input_grad: Sequence[bool],
    x: Tensor, update: Tensor | None, dropout: Tensor | None, dropout_scale: float, window: int, with_trend: bool,
    lengths: Tensor | None = None, running_trend: Tensor | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    (_, length, channel_count), (grad_seasonal, grad_trend) = x.shape, grads
    if grad_seasonal is None:
        grad_seasonal = x.new_zeros(()).expand(x.shape)
    dx = x.new_empty(x.shape)
    has_own_gradient = update is not None and (dropout is not None or update.dtype != x.dtype)
    dupdate = update.new_empty(x.shape) if update is not None and has_own_gradient else None
    config = get_decomposition_config(window, channel_count, dropout is not None, x.dtype)
    dropout_strides, threshold, dropout_scale = _get_dropout_arguments(dropout, dropout_scale)
    grid, rows_per_program = _partition_series(x, config)
    launch(
        decompose_backward_kernel, grid,
        grad_seasonal, grad_trend, dropout, make_contiguous(lengths), dx, dupdate,
        grad_seasonal.stride(), get_strides(grad_trend), dropout_strides,
        length, rows_per_program, channel_count, threshold, dropout_scale, window, **config,
    )  # fmt: skip
    return dx, dx if dupdate is None else dupdate, None, None, None, None, None, grad_trend
