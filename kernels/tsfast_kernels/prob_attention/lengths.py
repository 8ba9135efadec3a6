# mypy: allow-untyped-defs
"""Padded batches: each sample's length, the counts that follow from it, and zeros for its padding."""

import functools
import math

import triton
import triton.language as tl

from ..common.tiles import Matrix, store_tile

_MAX_LOG_LENGTH = tl.constexpr(22)  # ceil(ln 2^31)
_POWERS_OF_E = tl.constexpr(tuple(math.floor(math.exp(i)) for i in range(_MAX_LOG_LENGTH.value)))


@functools.lru_cache
def get_count_table(factor: float) -> tuple[int, ...]:
    """Entry i is the sparse count where ceil(ln length) is i + 1. A kernel's fp32 would round it differently."""
    return tuple(max(1, min(math.floor(factor * (i + 1)), 2**31 - 1)) for i in range(_MAX_LOG_LENGTH.value))


@triton.jit
def get_sparse_count(length, count_table):
    """factor * ceil(ln `length`), within [1, `length`]."""
    count = tl.full([], 1, tl.int32)
    for i in tl.static_range(_MAX_LOG_LENGTH):
        count = tl.where(length > _POWERS_OF_E[i], count_table[i], count)
    return tl.minimum(count, length)


@triton.jit
def load_length(lengths, batch, padded_length):
    """The sample's length, clamped to [1, `padded_length`]. `lengths` is contiguous, or None without padding."""
    length = padded_length
    if lengths is not None:
        length = tl.maximum(tl.minimum(tl.load(lengths + batch), padded_length), 1).to(tl.int32)
    return length


@triton.jit
def zero_padding(matrix, padded_length, split, split_count, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """Zero the rows from `matrix.row_count` to `padded_length`. The splits take blocks of rows in turn."""
    padded = Matrix(matrix.pointer, matrix.row_stride, matrix.column_stride, padded_length, matrix.column_count)
    for start in range(matrix.row_count + split * BLOCK_ROWS, padded_length, split_count * BLOCK_ROWS):
        store_tile(padded, start + tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_COLUMNS)[None, :], 0.0)
