# mypy: allow-untyped-defs
"""Map floats to int32 ranks in the same order, with NaN as the highest."""

import triton
import triton.language as tl

MIN_RANK = tl.constexpr(-(2**31))  # below the rank of -inf, so padding is never selected
MAX_RANK = tl.constexpr(2**31 - 1)


@triton.jit
def flip_negatives(bits):
    """Map a float's bits to an integer in the same order. The function is its own inverse."""
    return bits ^ ((bits >> 31) & MAX_RANK)


@triton.jit
def convert_to_rank(values, is_valid):
    ranks = tl.where(values != values, MAX_RANK, flip_negatives(values.to(tl.int32, bitcast=True)))
    return tl.where(is_valid, ranks, MIN_RANK)
