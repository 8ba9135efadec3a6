# mypy: allow-untyped-defs
"""Lag scores of short series, as the sums of the wrapped diagonals of the Gram matrix k q^T."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import CACHE_LINE_BYTES, MIN_DOT_SIZE, Options, cache_config, ceil_div, fit_block, partition_rows
from ..common.device import Hardware, get_operand_format
from ..common.launcher import launch
from ..common.operands import convert_operand, multiply_operands, transpose_operand
from ..common.tiles import get_packed_matrix, load_tile, split_index, store_tile, wrap_rows
from .series import SampleLengths, get_series_matrix, load_series_lengths


@cache_config
def get_gram_config(series_count: int, length: int, channel_count: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    supports_large_tiles = gpu.arch == 90 or (dtype.itemsize == 2 and gpu.has_tf32)
    block_t = 32 if length <= 96 else 128 if length > 512 and supports_large_tiles else 64
    # Each of four warps reads half of a 32-row tile, which is faster only while there are few programs.
    is_single_warp = block_t == 32 and series_count >= 2 * gpu.sm_count
    return {
        "BLOCK_T": block_t,
        "BLOCK_C": fit_block(channel_count, MIN_DOT_SIZE, CACHE_LINE_BYTES // dtype.itemsize),
        "num_warps": 1 if is_single_warp else 8 if block_t == 128 else 4,
        "num_stages": 2 if gpu.is_amd else 3,
    }


@triton.jit
def sum_diagonals(tile, size):
    """Two vectors, which hold at r the sum of the entries (i, j) with j - i = r, and with j - i = r - `size`.

    The rows of `tile` from `size` on must be zero, and the sums from `size` on are undefined.
    """
    steps = tl.arange(0, tile.shape[0])
    skewed_columns = steps[:, None] + steps[None, :]
    by_lag = tl.gather(tile, wrap_rows(skewed_columns, size) % tile.shape[0], 1)
    is_upper = skewed_columns < size
    return tl.sum(tl.where(is_upper, by_lag, 0.0), 0), tl.sum(tl.where(is_upper, 0.0, by_lag), 0)


@triton.jit(do_not_specialize=["group_count", "query_count", "key_count", "max_length", "keys_per_program"])
def lag_scores_kernel(
    q, k, lengths, key_lengths, partial_scores, q_strides, k_strides,
    group_count, query_count, key_count, max_length, keys_per_program, channel_count,
    PRECISION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Sum the tiles along one wrapped block diagonal of k q^T, and then the diagonals of that sum.

    Entry (i, j) has the lag `diagonal * BLOCK_T + j - i`, so the upper triangle belongs to this block of lags and the
    lower one to the previous block. They go to two rows of `partial_scores`, so that no element has two writers.
    """
    output_index, diagonal = split_index(tl.program_id(0), tl.cdiv(max_length, BLOCK_T))
    series, split = split_index(output_index, tl.cdiv(key_count, keys_per_program))
    length, valid_queries, valid_keys = load_series_lengths(
        lengths, key_lengths, series // group_count, max_length, query_count, key_count
    )
    q_series = get_series_matrix(q, q_strides, series, group_count, valid_queries, channel_count)
    k_series = get_series_matrix(k, k_strides, series, group_count, valid_keys, channel_count)
    steps = tl.arange(0, BLOCK_T)
    first_lag, first_key = diagonal * BLOCK_T, split * keys_per_program
    shifted_steps = (first_lag + steps) % length
    has_lags = first_lag < length

    gram = tl.zeros([BLOCK_T, BLOCK_T], tl.float32)
    channel_block_count = tl.cdiv(channel_count, BLOCK_C)
    tile_count = tl.where(has_lags, tl.cdiv(tl.minimum(keys_per_program, valid_keys - first_key), BLOCK_T), 0)
    # One flat loop over time and channels keeps the software pipeline full.
    for iteration in range(tile_count * channel_block_count):
        tile, channel_block = split_index(iteration, channel_block_count)
        start = first_key + tile * BLOCK_T
        columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        keys = convert_operand(load_tile(k_series, start + steps[:, None], columns), PRECISION)
        queries = convert_operand(
            load_tile(q_series, wrap_rows(start + shifted_steps, length)[:, None], columns), PRECISION
        )
        gram = multiply_operands(keys, transpose_operand(queries), PRECISION, gram)

    # The first block's predecessor is the last one. If that is incomplete, its own tile has some of these entries.
    overlap = tl.where(diagonal == 0, tl.cdiv(length, BLOCK_T) * BLOCK_T - length, 0)
    is_duplicate = (steps[None, :] < steps[:, None]) & (steps[None, :] < overlap)
    upper_sums, lower_sums = sum_diagonals(tl.where(is_duplicate, 0.0, gram), BLOCK_T)
    output = get_packed_matrix(partial_scores, output_index, 2, max_length)
    store_tile(output, 0, first_lag + steps, upper_sums / channel_count)
    previous_lags = tl.where(diagonal == 0, length, first_lag) - BLOCK_T + steps
    store_tile(output, 1, previous_lags, lower_sums / channel_count, steps >= tl.where(has_lags, overlap, BLOCK_T))


def compute_scores_by_gram(q: Tensor, k: Tensor, lengths: SampleLengths, length: int, gpu: Hardware) -> Tensor:
    batch_size, query_count, group_count, channel_count = q.shape
    series_count, key_count = batch_size * group_count, k.shape[1]
    config = get_gram_config(series_count, length, channel_count, q.dtype, gpu)
    diagonal_count = ceil_div(length, config["BLOCK_T"])
    buffer_bytes = 2 * config["num_stages"] * config["BLOCK_T"] * config["BLOCK_C"] * q.itemsize
    keys_per_program = partition_rows(key_count, config["BLOCK_T"], series_count * diagonal_count, buffer_bytes, gpu)
    split_count = ceil_div(key_count, keys_per_program)
    partial_scores = q.new_empty((series_count, 2 * split_count, length), dtype=torch.float32)
    launch(
        lag_scores_kernel, (series_count * split_count * diagonal_count,), q, k, *lengths, partial_scores,
        q.stride(), k.stride(), group_count, query_count, key_count, length, keys_per_program, channel_count,
        get_operand_format(q.dtype, gpu), **config,
    )  # fmt: skip
    return partial_scores
