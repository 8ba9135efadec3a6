# mypy: allow-untyped-defs
"""Lag scores of a series of N equal segments of P steps, with 2L(N + P) multiplications per channel instead of L^2.

Write t = nP + p. A Fourier transform over n alone is one small matmul. It turns shifts by whole segments into phases,
so each frequency needs only a P by P Gram matrix, whose diagonals give the shifts within a segment.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import MIN_DOT_SIZE, Options, cache_config, ceil_div, fit_block, next_power_of_2
from ..common.device import Hardware, get_operand_format
from ..common.launcher import launch
from ..common.operands import convert_operand, multiply_operands, transpose_operand
from ..common.tiles import get_packed_matrix, get_row_range, load_tile, split_index, store_tile
from .lags_gram import sum_diagonals
from .series import SampleLengths, get_series_matrix, load_series_lengths


@cache_config
def get_transform_config(segment_count: int, channel_count: int, gpu: Hardware) -> Options:
    max_block_c = 64 if gpu.arch in (90, 100) else 32  # 64 spills the DFT matrix on other architectures
    return {
        "BLOCK_N": fit_block(segment_count, MIN_DOT_SIZE, 64),
        "BLOCK_F": fit_block(segment_count // 2 + 1, MIN_DOT_SIZE // 2, 32),
        "BLOCK_C": fit_block(channel_count, MIN_DOT_SIZE, max_block_c),
        "num_warps": 4,
        "num_stages": 2 if gpu.is_amd else 3,
    }


def get_steps_per_program(segment_size: int, channel_block_count: int, gpu: Hardware) -> int:
    """Each program computes the DFT matrix again, so a segment is split only as far as needed to occupy the GPU."""
    return ceil_div(segment_size, max(1, 3 * gpu.sm_count // channel_block_count))


@triton.jit
def _compute_cosine(steps, period, quarter_turns):
    """cos(2 pi (steps / period + quarter_turns / 4)), for non-negative integers.

    The angle is reduced exactly, in integers. `tl.cos` would reduce it in a long branch for each element.
    """
    phase = (4 * steps + period * quarter_turns) % (4 * period)
    angle = (tl.abs(phase - 2 * period) - period) * (1.5707963267948966 / period)  # its sine is the result
    taylor_sum = 1.0
    for power in tl.static_range(13, 1, -2):
        taylor_sum = 1.0 - taylor_sum * angle * angle * (1.0 / (power * (power - 1)))
    return angle * taylor_sum


@triton.jit
def _transform_segments(
    source, target, columns, first_step, end_step, segment_count, segment_size,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr,
):  # fmt: skip
    """Transform the steps from `first_step` to `end_step` across the segments. Channels are the matmul's rows."""
    segments = tl.arange(0, BLOCK_N)
    frequencies, is_imaginary = split_index(tl.arange(0, 2 * BLOCK_F)[None, :], 2)
    dft_matrix = convert_operand(
        _compute_cosine(segments[:, None] * frequencies, segment_count, is_imaginary), PRECISION
    )
    for step in range(first_step, end_step):
        tile = convert_operand(load_tile(source, segments[None, :] * segment_size + step, columns), PRECISION)
        rows = (frequencies * segment_size + step) * 2 + is_imaginary
        store_tile(target, rows, columns, multiply_operands(tile, dft_matrix, PRECISION))


@triton.jit(
    do_not_specialize=["group_count", "query_count", "key_count", "segment_count", "segment_size", "steps_per_program"]
)
def lag_scores_transform_kernel(
    q, k, lengths, key_lengths, spectra, q_strides, k_strides,
    group_count, query_count, key_count, segment_count, segment_size, steps_per_program, channel_count,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Write `spectra` [B*G,2,F,P,2,D] for a range of steps and a channel block. The second grid axis selects q or k."""
    split_id, channel_block = split_index(tl.program_id(0), tl.cdiv(channel_count, BLOCK_C))
    series, split = split_index(split_id, tl.cdiv(segment_size, steps_per_program))
    _, valid_queries, valid_keys = load_series_lengths(
        lengths, key_lengths, series // group_count, query_count, query_count, key_count
    )
    first_step, end_step = get_row_range(split, steps_per_program, segment_size)
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    row_count = (segment_count // 2 + 1) * segment_size * 2
    target = get_packed_matrix(spectra, 2 * series + tl.program_id(1), row_count, channel_count)
    if tl.program_id(1) == 0:
        _transform_segments(
            get_series_matrix(q, q_strides, series, group_count, valid_queries, channel_count),
            target, columns, first_step, end_step, segment_count, segment_size, PRECISION, BLOCK_N, BLOCK_F,
        )  # fmt: skip
    else:
        _transform_segments(
            get_series_matrix(k, k_strides, series, group_count, valid_keys, channel_count),
            target, columns, first_step, end_step, segment_count, segment_size, PRECISION, BLOCK_N, BLOCK_F,
        )  # fmt: skip


@cache_config
def get_frequency_config(segment_count: int, segment_size: int, channel_count: int, gpu: Hardware) -> Options:
    block_p = fit_block(segment_size, MIN_DOT_SIZE // 2, 64)
    return {
        "BLOCK_N": next_power_of_2(segment_count),
        "BLOCK_P": block_p,
        "BLOCK_C": fit_block(channel_count, MIN_DOT_SIZE, 32),
        "num_warps": 1 if block_p <= 16 else block_p // 8,
        "num_stages": 2 if gpu.is_amd else 3,
    }


@triton.jit(do_not_specialize=["segment_count", "segment_size"])
def lag_scores_frequency_kernel(
    spectra, partial_scores, segment_count, segment_size, channel_count,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """One frequency's term of all lag scores of a series, which is one row of `partial_scores`."""
    frequency_count = segment_count // 2 + 1
    series, frequency = split_index(tl.program_id(0), frequency_count)
    q_spectrum = get_packed_matrix(spectra, 2 * series * frequency_count + frequency, 2 * segment_size, channel_count)
    k_spectrum = get_packed_matrix(
        spectra, (2 * series + 1) * frequency_count + frequency, 2 * segment_size, channel_count
    )
    rows = tl.arange(0, 2 * BLOCK_P)[:, None]
    gram = tl.zeros([2 * BLOCK_P, 2 * BLOCK_P], tl.float32)
    for start in range(0, channel_count, BLOCK_C):
        columns = start + tl.arange(0, BLOCK_C)[None, :]
        keys = convert_operand(load_tile(k_spectrum, rows, columns), PRECISION)
        queries = convert_operand(load_tile(q_spectrum, rows, columns), PRECISION)
        gram = multiply_operands(keys, transpose_operand(queries), PRECISION, gram)

    # Q conj(K), from the four products of real and imaginary parts.
    by_real_q, by_imaginary_q = tl.split(gram.reshape(BLOCK_P, 2, BLOCK_P, 2).permute(0, 2, 1, 3))
    real_real, imaginary_real = tl.split(by_real_q)
    real_imaginary, imaginary_imaginary = tl.split(by_imaginary_q)
    real_upper, real_lower = sum_diagonals(real_real + imaginary_imaginary, segment_size)
    imaginary_upper, imaginary_lower = sum_diagonals(real_imaginary - imaginary_real, segment_size)

    # A negative shift within a segment belongs to the previous segment's lags, so it is rotated by one segment's phase.
    cosine, minus_sine = _compute_cosine(frequency, segment_count, 0), _compute_cosine(frequency, segment_count, 1)
    real = real_upper + real_lower * cosine + imaginary_lower * minus_sine
    imaginary = imaginary_upper + imaginary_lower * cosine - real_lower * minus_sine

    # This frequency's term of the inverse transform, together with that of its negative.
    segments = tl.arange(0, BLOCK_N)[:, None]
    phases = frequency * segments
    scores = real * _compute_cosine(phases, segment_count, 0) + imaginary * _compute_cosine(phases, segment_count, 1)
    term_count = tl.where((frequency == 0) | (2 * frequency == segment_count), 1.0, 2.0)
    output = get_packed_matrix(partial_scores, tl.program_id(0), segment_count, segment_size)
    store_tile(output, segments, tl.arange(0, BLOCK_P)[None, :], scores * (term_count / segment_count / channel_count))


def compute_scores_by_segments(
    q: Tensor, k: Tensor, lengths: SampleLengths, length: int, segment_count: int, gpu: Hardware
) -> Tensor:
    """Every sample has the period `length` here, and `lengths` only mask the inputs."""
    batch_size, query_count, group_count, channel_count = q.shape
    series_count, segment_size = batch_size * group_count, length // segment_count
    frequency_count, precision = segment_count // 2 + 1, get_operand_format(torch.float32, gpu)
    spectra = q.new_empty((series_count, 2, frequency_count, segment_size, 2, channel_count), dtype=torch.float32)
    config = get_transform_config(segment_count, channel_count, gpu)
    channel_block_count = series_count * ceil_div(channel_count, config["BLOCK_C"])
    steps_per_program = get_steps_per_program(segment_size, 2 * channel_block_count, gpu)
    launch(
        lag_scores_transform_kernel, (channel_block_count * ceil_div(segment_size, steps_per_program), 2),
        q, k, *lengths, spectra, q.stride(), k.stride(),
        group_count, query_count, k.shape[1], segment_count, segment_size, steps_per_program, channel_count,
        precision, **config,
    )  # fmt: skip
    partial_scores = spectra.new_empty((series_count, frequency_count, length))
    launch(
        lag_scores_frequency_kernel, (series_count * frequency_count,), spectra, partial_scores,
        segment_count, segment_size, channel_count, precision,
        **get_frequency_config(segment_count, segment_size, channel_count, gpu),
    )  # fmt: skip
    return partial_scores
