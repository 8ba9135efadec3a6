# mypy: allow-untyped-defs
"""Tile sizes and device functions that the forward and backward passes of attention share.

A *slot* is an index into a head's list of active queries. Slots beyond the list, and those whose query is out of range,
are *empty*: their row is `length`, which every load and store masks. A *pair* is the flat index of (batch, head).
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import assembler
from ..common.config import MAX_HEAD_DIM, MAX_SPLITS, MIN_DOT_SIZE, fit_block
from ..common.device import Hardware
from ..common.dropout import get_dropout_mask
from ..common.tiles import Matrix, get_offset, load_tile

SPLIT_ALIGNMENT = tl.constexpr(64)  # in rows, and the most rows that `get_lazy_mask` takes at once
# Triton would compile again whenever one of these becomes 1 or a multiple of 16.
SIZE_ARGUMENTS = ["head_count", "padded_length", "padded_key_length", "slot_count", "split_count"]


class AttentionArguments(NamedTuple):
    """The arguments of `sparse_attention`. For dense attention, `active` is None."""

    q: Tensor
    k: Tensor
    v: Tensor
    active: Tensor | None
    bias: Tensor | None
    dropout_mask: Tensor | None  # a boolean mask, or an int64 seed
    scale: float
    dropout_scale: float
    causal: bool
    is_fill_cumulative: bool = False
    head_major: bool = False
    lengths: Tensor | None = None
    key_lengths: Tensor | None = None
    fill_weights: Tensor | None = None
    is_bias_gathered: bool = False

    def get_slot_count(self) -> int:
        return self.q.shape[1] if self.active is None else self.active.shape[2]

    def get_index_tensors(self) -> list[Tensor | None]:
        """`active`, `lengths` and `key_lengths`, which the kernels read without strides."""
        return [x if x is None else x.contiguous() for x in (self.active, self.lengths, self.key_lengths)]

    def get_bias_strides(self) -> tuple[int, ...] | None:
        return None if self.bias is None else self.bias.expand(-1, self.q.shape[2], -1, -1).stride()

    def split_dropout_mask(self) -> tuple[Tensor | None, Tensor | None]:
        """The mask and the seed, of which at least one is None."""
        mask = self.dropout_mask
        return (mask, None) if mask is None or mask.dtype == torch.bool else (None, mask)


def count_key_splits(pair_count: int, length: int, key_length: int, gpu: Hardware) -> int:
    """Programs per head. Splitting adds launches, which only long series repay."""
    return max(1, min(2 * gpu.sm_count // pair_count, max(length, key_length) // 512, MAX_SPLITS))


def needs_equal_row_pitch(slot_count: int, gpu: Hardware) -> bool:
    """Whether K and V feed `wgmma`, which takes 64 slots, under a ptxas that miscompiles mixed row pitches."""
    return assembler.FAULTY and gpu.arch == 90 and slot_count > 32


def get_tile_config(
    slot_count: int, head_dim: int, value_dim: int, dtype: torch.dtype, gpu: Hardware
) -> tuple[dict[str, int], int]:
    """The options that both passes share, and the size in bytes of the wider row."""
    block_e, block_d = (fit_block(size, MIN_DOT_SIZE, MAX_HEAD_DIM) for size in (head_dim, value_dim))
    if needs_equal_row_pitch(slot_count, gpu):
        block_e = block_d = max(block_e, block_d, 32)
    row_bytes = max(block_e, block_d) * dtype.itemsize
    block_u = min(fit_block(slot_count, MIN_DOT_SIZE, 64), 16384 // row_bytes)
    # A warp takes 16 rows of every matmul, and further warps would only repeat the work.
    warp_count = block_u // MIN_DOT_SIZE if max(block_e, block_d) <= 32 else 4
    return {
        "BLOCK_U": block_u,
        "BLOCK_E": block_e,
        "BLOCK_D": block_d,
        "BLOCK_FILL": fit_block(8192 // row_bytes, MIN_DOT_SIZE, 32 * min(warp_count, 2)),
        "num_warps": warp_count,
    }, row_bytes


class FillWeights(NamedTuple):
    """One head's factors for the sums of V in its lazy rows."""

    pointer: Any
    stride: Any
    length: Any


@triton.jit
def get_fill_weights(fill_weights, strides, batch, head, length):
    return FillWeights(fill_weights + get_offset(batch, strides[0]) + get_offset(head, strides[1]), strides[2], length)


@triton.jit
def load_fill_weights(weights, rows):
    return tl.load(weights.pointer + get_offset(rows, weights.stride), rows < weights.length, other=0)


@triton.jit
def fast_exp(x):
    """`tl.exp` without the three instructions that it spends on results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def get_softmax_shift(row_max):
    """What to subtract before `exp`. A row whose scores are all -inf so far must not become NaN."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def get_score_matrix(x, strides, batch, head, row_count, key_length):
    """`x[batch, head]` of a four-dimensional tensor."""
    pointer = x + get_offset(batch, strides[0]) + get_offset(head, strides[1])
    return Matrix(pointer, strides[2], strides[3], row_count, key_length)


@triton.jit
def load_active_rows(active, pair, slots, slot_count, length):
    """The query of each slot, or `length` for an empty one. Without `active`, slot i holds query i."""
    rows = slots
    if active is not None:
        rows = tl.load(active + get_offset(pair, slot_count) + slots, slots < slot_count, other=-1)
    return tl.where((rows >= 0) & (rows < length), rows, length).to(tl.int32)


@triton.jit
def get_lazy_mask(rows, start, active_rows, length):
    """Which of `rows`, which count up from `start`, are not in `active_rows`. One bit mask serves the whole tile."""
    word_type: tl.constexpr = tl.int32 if rows.numel <= 32 else tl.int64
    bit_indices = active_rows - start
    bits = tl.full([], 1, word_type) << (bit_indices & (rows.numel - 1)).to(word_type)
    is_in_tile = (bit_indices >= 0) & (bit_indices < tl.minimum(length - start, rows.numel))
    bit_mask = tl.sum(tl.where(is_in_tile, bits, 0))  # active rows are distinct, so the sum is the union
    return ((bit_mask >> (rows - start).to(word_type)) & 1) == 0


@triton.jit
def get_split_range(split, split_count, length):
    """The first row of this split and the row after its last. The final splits may be empty."""
    rows_per_split = tl.cdiv(length, split_count * SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT
    return split * rows_per_split, tl.minimum((split + 1) * rows_per_split, length)


@triton.jit
def compute_scores(products, scale, bias_head, bias_rows, rows, keys, key_length, CAUSAL: tl.constexpr):
    """Softmax inputs, in natural units: scaled for `exp2`, a bias of `finfo.min` would overflow.

    The final `where` also keeps the compiler from fusing the scaling into the subtraction of the row's maximum, which
    must give exactly 0 for the largest score.
    """
    scores = products * scale
    if bias_head is not None:
        scores += load_tile(bias_head, bias_rows, keys).to(tl.float32)
    last_key = tl.minimum(rows, key_length - 1) if CAUSAL else key_length - 1
    return tl.where(keys <= last_key, scores, -float("inf"))


@triton.jit
def load_dropout_mask(mask_head, dropout_seed, dropout_threshold, first_slot, slots, keys):
    """True where a weight survives: read from `mask_head`, or hashed if that is None."""
    if mask_head is not None:
        mask = load_tile(mask_head, slots, keys) != 0
    else:
        mask = get_dropout_mask(tl.load(dropout_seed), dropout_threshold, first_slot + slots, keys)
    return mask
