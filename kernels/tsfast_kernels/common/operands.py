# mypy: allow-untyped-defs
"""Matmuls whose operands are converted once and then used several times.

An *operand* is a tuple of tiles whose sum is the original tile. Its `FORMAT` is one of:

- "fp16", "bf16", "fp32" (or "ieee"), "tf32" or "tf32x3": one tile, which is multiplied at that precision.
- "rounded_tf32": one tile, scaled so that the tensor cores' truncation to TF32 has no bias.
- "bf16x6": three bf16 terms, six matmuls of which have fp32 accuracy. Tensor cores take as long as for `tf32x3`, but
  a tile is split only once, needs less shared memory, and can be read transposed. An infinity gives NaN.
"""

import triton
import triton.language as tl

from .device import INTERPRETED

# Triton's interpreter would multiply the raw bits of bf16 numbers.
TERM_DTYPE = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)
# Truncation to TF32 shrinks every sum. This factor adds half an ulp on average, in one instruction.
TF32_ROUNDING = tl.constexpr(1 + 2**-11.5)


@triton.jit
def convert_tile(tile, FORMAT: tl.constexpr):
    """The only tile of an operand whose `FORMAT` has one."""
    tile = tile.to(tl.float16 if FORMAT == "fp16" else tl.bfloat16 if FORMAT == "bf16" else tl.float32)
    if FORMAT == "rounded_tf32":
        tile *= TF32_ROUNDING
    return tile


@triton.jit
def multiply_tiles(left, right, addend, FORMAT: tl.constexpr):
    """`left @ right + addend` in fp32, for results of `convert_tile`. `addend` may be None."""
    IS_TF32: tl.constexpr = FORMAT == "tf32" or FORMAT == "rounded_tf32"
    PRECISION: tl.constexpr = "tf32" if IS_TF32 else "tf32x3" if FORMAT == "tf32x3" else "ieee"
    return tl.dot(left, right, addend, input_precision=PRECISION)


@triton.jit
def _split_leading_term(x):
    """The upper 16 bits of fp32 `x` as bf16, and the remainder. Bit operations are faster than conversions."""
    bits = x.to(tl.uint32, bitcast=True)
    remainder = x - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), remainder


@triton.jit
def convert_operand(tile, FORMAT: tl.constexpr):
    if FORMAT == "bf16x6" and tile.dtype == tl.bfloat16:
        tiles = (tile,)
    elif FORMAT == "bf16x6":
        high, remainder = _split_leading_term(tile.to(tl.float32))
        middle, remainder = _split_leading_term(remainder)
        low, _ = _split_leading_term(remainder)
        tiles = high, middle, low  # type: ignore[assignment]
    else:
        tiles = (convert_tile(tile, FORMAT),)
    return tiles


@triton.jit
def transpose_operand(tiles):
    return [tl.trans(tile) for tile in tiles]


@triton.jit
def multiply_operands(left, right, FORMAT: tl.constexpr, addend=None):
    """`left @ right + addend` in fp32. A split operand may omit trailing terms that are zero."""
    if FORMAT == "bf16x6":
        total = None
        for order in tl.static_range(2, -1, -1):  # small terms first
            for i in tl.static_range(order + 1):
                if i < len(left) and order - i < len(right):
                    total = tl.dot(left[i].to(TERM_DTYPE), right[order - i].to(TERM_DTYPE), total)
        if addend is not None:
            total += addend  # tensor cores round towards zero, which would bias a long sum
    else:
        total = multiply_tiles(left[0], right[0], addend, FORMAT)
    return total
