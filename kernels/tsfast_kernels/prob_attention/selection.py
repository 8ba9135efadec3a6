# mypy: allow-untyped-defs
"""Select the queries with the largest sparsity measure."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import Options, cache_config, count_warps, fit_block
from ..common.device import Hardware, get_hardware
from ..common.launcher import launch
from ..common.ranking import MIN_RANK, convert_to_rank
from ..common.tiles import get_offset, split_index
from .lengths import get_count_table, get_sparse_count, load_length


@cache_config
def get_top_queries_config(length: int, gpu: Hardware) -> Options:
    block = fit_block(length, 256, 8192)
    return {"BLOCK": block, "num_warps": count_warps(block // 8, gpu)}


@triton.jit
def _load_ranks(measure, stride, rows, length):
    values = tl.load(measure + get_offset(rows, stride), rows < length, other=0)
    return convert_to_rank(values.to(tl.float32), rows < length)


@triton.jit
def _count_ranks_above(bound, first_ranks, measure, stride, length, BLOCK: tl.constexpr):
    """The first block of ranks is in registers, and is usually the only one."""
    counts = (first_ranks > bound).to(tl.int32)
    for start in range(BLOCK, length, BLOCK):
        counts += (_load_ranks(measure, stride, start + tl.arange(0, BLOCK), length) > bound).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["batch_stride", "head_stride", "head_count", "padded_length", "slot_count"])
def top_queries_kernel(
    measure, lengths, active, batch_stride, head_stride, stride, head_count, padded_length, slot_count, count_table,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Bisect for the rank of the last selected query, then write the selected indices in ascending order."""
    batch, head = split_index(tl.program_id(0), head_count)
    measure += get_offset(batch, batch_stride) + get_offset(head, head_stride)
    active += get_offset(tl.program_id(0), slot_count)
    length, count = load_length(lengths, batch, padded_length), slot_count
    if lengths is not None:
        count = tl.minimum(slot_count, get_sparse_count(length, count_table))
        for start in range(count, slot_count, BLOCK):
            slots = start + tl.arange(0, BLOCK)
            tl.store(active + slots, -1, slots < slot_count)
    first_ranks = _load_ranks(measure, stride, tl.arange(0, BLOCK), length)

    threshold = tl.full([], MIN_RANK, tl.int32)
    bit = tl.full([], 31, tl.int32)
    while bit >= 0:
        candidate = threshold ^ (1 << bit)
        candidate_count = _count_ranks_above(candidate - 1, first_ranks, measure, stride, length, BLOCK)
        threshold = tl.where(candidate_count >= count, candidate, threshold)
        bit = tl.where(candidate_count == count, -1, bit - 1)

    remaining_ties = count - _count_ranks_above(threshold, first_ranks, measure, stride, length, BLOCK)
    for start in range(0, length, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        ranks = _load_ranks(measure, stride, rows, length)
        ties = (ranks == threshold).to(tl.int32)
        is_selected = (ranks > threshold) | ((ranks == threshold) & (tl.cumsum(ties, 0) <= remaining_ties))
        tl.store(active + tl.cumsum(is_selected.to(tl.int32), 0) - 1, rows, is_selected)
        active += tl.sum(is_selected.to(tl.int32))
        remaining_ties -= tl.sum(ties)


def top_queries(
    measure: Tensor, count: int, lengths: Tensor | None = None, factor: float = 0.0
) -> tuple[Tensor, tuple[()]]:
    """Indices [B,H,count] of the largest measures, in ascending order of index. The earlier query wins a tie."""
    batch_size, head_count, length = measure.shape
    active = measure.new_empty((batch_size, head_count, count), dtype=torch.int64)
    lengths, count_table = (None, None) if lengths is None else (lengths.contiguous(), get_count_table(factor))
    launch(
        top_queries_kernel, (batch_size * head_count,), measure, lengths, active, *measure.stride(),
        head_count, length, count, count_table, **get_top_queries_config(length, get_hardware(measure.get_device())),
    )  # fmt: skip
    return active, ()
