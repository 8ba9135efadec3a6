# mypy: allow-untyped-defs
"""Select the lags with the highest scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import Options, cache_config, count_warps, fit_block, limit_registers, next_power_of_2
from ..common.device import Hardware, get_hardware
from ..common.launcher import launch
from ..common.ranking import MAX_RANK, convert_to_rank, flip_negatives
from ..common.sample_lengths import load_length
from ..common.tiles import Matrix, get_offset, load_tile
from .lags import compute_partial_scores
from .series import get_sample_lengths, split_groups


@cache_config
def get_selection_config(length: int, count: int, gpu: Hardware) -> Options:
    block_l = fit_block(length, 256, 8192)
    return {
        "BLOCK_L": block_l,
        "BLOCK_K": max(32, next_power_of_2(count)),
        "BLOCK_P": min(8192 // block_l, 16),
        "num_warps": count_warps(min(max(block_l // 4, 128), 512), gpu),
        **limit_registers(128, gpu),  # without a limit, ptxas spills to stay within 64 registers
    }


def get_max_partial_count(length: int, block_l: int) -> int:
    """The most rows of partial scores that a program sums itself. Beyond one block it would sum them repeatedly."""
    return 2**17 // max(128, next_power_of_2(length)) if length <= block_l else 1


@triton.jit
def _sum_partial_scores(partial_scores, lags, BLOCK_P: tl.constexpr):
    total = tl.zeros(lags.shape, tl.float32)
    for start in range(0, partial_scores.row_count, BLOCK_P):
        total += tl.sum(load_tile(partial_scores, start + tl.arange(0, BLOCK_P)[:, None], lags[None, :]), 0)
    return total


@triton.jit
def _encode_ranks(scores, lags, length):
    """Distinct 64-bit ranks. The high word orders the scores, and the low word puts shorter lags first."""
    return (convert_to_rank(scores, lags < length).to(tl.int64) << 32) + (MAX_RANK - lags)


@triton.jit
def _decode_scores(ranks):
    return flip_negatives((ranks >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _find_top_lags(first_scores, partial_scores, count, slots, BLOCK_L: tl.constexpr, BLOCK_P: tl.constexpr):
    """The `count` lags with the highest scores in descending order, their scores, and the last of those scores."""
    length = partial_scores.column_count
    first_ranks = _encode_ranks(first_scores, tl.arange(0, BLOCK_L), length)
    top_ranks = tl.zeros(slots.shape, tl.int64)
    previous_rank = tl.full([], 2**63 - 1, tl.int64)
    min_rank = tl.full([], -(2**63), tl.int64)
    for slot in range(count):
        candidates = tl.where(first_ranks < previous_rank, first_ranks, min_rank)
        for start in range(BLOCK_L, length, BLOCK_L):
            lags = start + tl.arange(0, BLOCK_L)
            ranks = _encode_ranks(_sum_partial_scores(partial_scores, lags, BLOCK_P), lags, length)
            candidates = tl.maximum(candidates, tl.where(ranks < previous_rank, ranks, min_rank))
        previous_rank = tl.max(candidates)
        top_ranks = tl.where(slots == slot, previous_rank, top_ranks)
    return MAX_RANK - (top_ranks & MAX_RANK).to(tl.int32), _decode_scores(top_ranks), _decode_scores(previous_rank)


@triton.jit
def _get_finite_magnitudes(scores):
    return tl.where(tl.abs(scores) < float("inf"), tl.abs(scores), 0.0)


@triton.jit
def _is_tied(scores, cutoff, margin):
    """The comparison of ranks covers infinities and NaN, whose differences are NaN."""
    return (tl.abs(scores - cutoff) <= margin) | (convert_to_rank(scores, True) == convert_to_rank(cutoff, True))


@triton.jit
def _count_delays(length, max_count, FACTOR: tl.constexpr):
    """floor(FACTOR * ln length) within [1, min(length, max_count)]. It uses float64, as Python does."""
    count = (tl.full([], FACTOR, tl.float64) * tl.log(length.to(tl.float64))).to(tl.int32)
    return tl.maximum(tl.minimum(count, tl.minimum(length, max_count)), 1)


@triton.jit(
    do_not_specialize=["group_count", "partial_count", "ranked_count", "ranked_stride", "max_length", "max_count"]
)
def top_delays_kernel(
    partial_scores, ranked_scores, lengths, delays, weights,
    group_count, partial_count, ranked_count, ranked_stride, max_length, max_count,
    FACTOR: tl.constexpr, TOLERANCE: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Rank a series' lags by the sum of its rows of `ranked_scores`, and weight them by that of `partial_scores`."""
    series = tl.program_id(0)
    length = load_length(lengths, series // group_count, max_length)
    count = max_count if lengths is None else _count_delays(length, max_count, FACTOR)
    ranked = Matrix(ranked_scores + get_offset(series, ranked_stride), max_length, 1, ranked_count, length)
    first_lags, slots = tl.arange(0, BLOCK_L), tl.arange(0, BLOCK_K)
    first_scores = _sum_partial_scores(ranked, first_lags, BLOCK_P)
    top_lags, top_scores, cutoff = _find_top_lags(first_scores, ranked, count, slots, BLOCK_L, BLOCK_P)

    magnitudes = _get_finite_magnitudes(first_scores)
    for start in range(BLOCK_L, length, BLOCK_L):
        block_scores = _sum_partial_scores(ranked, start + first_lags, BLOCK_P)
        magnitudes = tl.maximum(magnitudes, _get_finite_magnitudes(block_scores))
    margin = TOLERANCE * tl.max(magnitudes)

    # Untied lags keep their slots. Enough lags below `length` are tied to fill the others, so none above is selected.
    untied_count = tl.sum(((slots < count) & ~_is_tied(top_scores, cutoff, margin)).to(tl.int32))
    is_first_tied = _is_tied(first_scores, cutoff, margin)
    previous_lag = tl.full([], -1, tl.int32)
    for slot in range(untied_count, count):
        candidates = tl.where(is_first_tied & (first_lags > previous_lag), first_lags, MAX_RANK)
        for start in range(BLOCK_L, length, BLOCK_L):
            lags = start + first_lags
            is_tied = _is_tied(_sum_partial_scores(ranked, lags, BLOCK_P), cutoff, margin)
            candidates = tl.minimum(candidates, tl.where(is_tied & (lags > previous_lag), lags, MAX_RANK))
        previous_lag = tl.min(candidates)
        top_lags = tl.where(slots == slot, previous_lag, top_lags)

    first_row = get_offset(series, partial_count)
    own_scores = Matrix(partial_scores + first_row * max_length, max_length, 1, partial_count, length)
    logits = tl.where(slots < count, _sum_partial_scores(own_scores, top_lags, BLOCK_P), -float("inf"))
    exponentials = tl.exp(logits - tl.max(logits))
    output_offsets = get_offset(series, max_count) + slots
    tl.store(delays + output_offsets, tl.where(slots < count, top_lags, 0), slots < max_count)
    tl.store(weights + output_offsets, exponentials / tl.sum(exponentials), slots < max_count)


def select_delays(
    partial_scores: Tensor,
    count: int,
    shared: bool,
    tie_tolerance: float,
    lengths: Tensor | None = None,
    factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """(weights, delays), each [B*G,count], from fp32 `partial_scores` [B*G,P,L].

    Lags whose scores differ from the last selected one's by at most `tie_tolerance` times the largest magnitude are
    tied. The untied lags come first in descending order of score, and the shortest tied lags fill the other slots.
    """
    series_count, partial_count, length = partial_scores.shape
    config = get_selection_config(length, count, get_hardware(partial_scores.get_device()))
    partial_scores = partial_scores.contiguous()
    # For shared delays every program sums the whole batch in the same order, which saves a launch for small batches.
    ranked_scores = partial_scores.view(1, -1, length) if shared else partial_scores
    if ranked_scores.shape[1] > get_max_partial_count(length, config["BLOCK_L"]):
        ranked_scores = ranked_scores.sum(1, keepdim=True)
    delays = partial_scores.new_empty((series_count, count), dtype=torch.int64)
    weights = partial_scores.new_empty((series_count, count))
    group_count = 1 if lengths is None else series_count // len(lengths)
    launch(
        top_delays_kernel, (series_count,), partial_scores, ranked_scores, lengths, delays, weights,
        group_count, partial_count, ranked_scores.shape[1], 0 if shared else ranked_scores.stride(0), length, count,
        None if lengths is None else float(factor), tie_tolerance, **config,
    )  # fmt: skip
    return weights, delays


def top_delays(
    q: Tensor, k: Tensor, length: int, count: int, shared: bool,
    group_count: int = 1, lengths: Tensor | None = None, key_lengths: Tensor | None = None, factor: float = 1.0,
    *, tie_tolerance: float,
) -> tuple[tuple[Tensor, Tensor], tuple[()]]:  # fmt: skip
    sample_lengths = get_sample_lengths(lengths, key_lengths)
    q, k = split_groups(q, group_count), split_groups(k, group_count)
    partial_scores = compute_partial_scores(q, k, sample_lengths, length)
    return select_delays(partial_scores, count, shared, tie_tolerance, sample_lengths.queries, factor), ()
