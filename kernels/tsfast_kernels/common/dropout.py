# mypy: allow-untyped-defs
"""Dropout without a stored mask: both passes compute each mask element as a hash of a seed, its row and its column.

Each row and each column is hashed once per tile, so an element costs two multiplications in any layout. A kernel takes
`seed`, an int64 tensor or None, and the `dropout_params` of each probability that it applies.
"""

import triton
import triton.language as tl

_HASH_RANGE = 1 << 24


def get_dropout_params_for_scale(dropout_scale: float) -> tuple[int, float]:
    """The threshold below which a 24-bit hash keeps its element, and the factor for the kept elements."""
    threshold = round(_HASH_RANGE / dropout_scale) if dropout_scale else 0
    return threshold, float(dropout_scale)


def get_dropout_params(dropout_p: float) -> tuple[int, float]:
    return get_dropout_params_for_scale(1 / (1 - dropout_p) if dropout_p < 1 else 0.0)


@triton.jit
def hash_bits(x):
    x = (x ^ (x >> 16)) * 0x45D9F3B
    x = (x ^ (x >> 16)) * 0x45D9F3B
    return x ^ (x >> 16)


@triton.jit
def get_dropout_mask(seed_value, threshold, rows, columns):
    """True for the elements that are kept. `rows` are numbered through all samples."""
    row_bits = hash_bits(rows.to(tl.uint32) + seed_value.to(tl.uint32))
    column_bits = hash_bits(columns.to(tl.uint32) + (seed_value >> 32).to(tl.uint32))
    return (hash_bits(row_bits ^ column_bits) >> 8).to(tl.int32) < threshold


@triton.jit
def apply_dropout(values, seed, dropout_params, rows, columns):
    """Multiply by the scaled mask, as PyTorch does, so that a dropped NaN stays NaN."""
    if seed is not None:
        threshold, scale = dropout_params
        values *= tl.where(get_dropout_mask(tl.load(seed), threshold, rows, columns), scale, 0.0)
    return values
