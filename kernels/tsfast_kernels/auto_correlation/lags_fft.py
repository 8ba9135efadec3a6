# mypy: allow-untyped-defs
"""Lag scores through `torch.fft`, which takes any length."""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import Options, cache_config, ceil_div, fit_block
from ..common.launcher import launch
from ..common.tiles import get_offset, get_packed_matrix, load_tile, split_index, store_tile
from .series import SampleLengths, get_series_matrix, load_series_lengths


def _has_small_factors(size: int) -> bool:
    return pow(2 * 3 * 5 * 7, size.bit_length(), size) == 0


@cache_config
def get_linear_fft_size(length: int) -> int:
    """A size without prime factors above 7 that holds all positive and negative lags."""
    return next(filter(_has_small_factors, itertools.count(ceil_div(2 * length, 16) * 16, 16)))


def get_fft_size(length: int) -> int:
    return length if _has_small_factors(length) else get_linear_fft_size(length)


@cache_config
def get_channels_per_fft(series_count: int, length: int, size: int, channel_count: int, dtype: torch.dtype) -> int:
    """Limit an FFT's input, output and workspace to about three times the bytes of q."""
    budget = max(3 * series_count * length * channel_count * dtype.itemsize, 8 << 20)
    call_count = ceil_div(3 * 2 * series_count * channel_count * size * 4, budget)
    chunk_size = ceil_div(channel_count, call_count)
    return chunk_size if chunk_size < 16 else ceil_div(chunk_size, 16) * 16


@cache_config
def get_staging_config(channel_count: int) -> Options:
    block_c = fit_block(channel_count, 1, 64)
    return {"BLOCK_T": min(4096 // block_c, 1024), "BLOCK_C": block_c, "num_warps": 8}


@triton.jit(do_not_specialize=["group_count", "query_count", "key_count"])
def lag_scores_stage_kernel(
    q, k, lengths, key_lengths, staged, q_strides, k_strides, group_count, query_count, key_count, size, channel_count,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Transpose q and k into the FFT's input, which is fp32 [B*G,2,D,size] and padded with zeros."""
    row_block_id, channel_block = split_index(tl.program_id(0), tl.cdiv(channel_count, BLOCK_C))
    series, row_block = split_index(row_block_id, tl.cdiv(size, BLOCK_T))
    _, valid_queries, valid_keys = load_series_lengths(
        lengths, key_lengths, series // group_count, query_count, query_count, key_count
    )
    steps = row_block * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    queries = load_tile(
        get_series_matrix(q, q_strides, series, group_count, valid_queries, channel_count), steps, columns
    )
    keys = load_tile(get_series_matrix(k, k_strides, series, group_count, valid_keys, channel_count), steps, columns)
    store_tile(get_packed_matrix(staged, 2 * series, channel_count, size), columns, steps, queries)
    store_tile(get_packed_matrix(staged, 2 * series + 1, channel_count, size), columns, steps, keys)


@cache_config
def get_spectrum_config(channel_count: int) -> Options:
    block_c = fit_block(channel_count, 1, 32)
    return {"BLOCK_F": 1024 // block_c, "BLOCK_C": block_c, "num_warps": 4}


@triton.jit(do_not_specialize=["frequency_count", "channel_count"])
def lag_scores_spectrum_kernel(
    spectra, cross_spectrum, frequency_count, channel_count, scale, BLOCK_F: tl.constexpr, BLOCK_C: tl.constexpr
):
    """Sum Q conj(K) over the channels of `spectra` [B*G,2,D,F]. Complex numbers are pairs of floats."""
    series, frequency_block = split_index(tl.program_id(0), tl.cdiv(frequency_count, BLOCK_F))
    column_count = 2 * frequency_count
    q_spectrum = get_packed_matrix(spectra, 2 * series, channel_count, column_count)
    k_spectrum = get_packed_matrix(spectra, 2 * series + 1, channel_count, column_count)
    columns = frequency_block * 2 * BLOCK_F + tl.arange(0, 2 * BLOCK_F)

    real = tl.zeros([BLOCK_C, BLOCK_F], tl.float32)
    imaginary = tl.zeros([BLOCK_C, BLOCK_F], tl.float32)
    for start in range(0, channel_count, BLOCK_C):
        rows = start + tl.arange(0, BLOCK_C)[:, None]
        q_real, q_imaginary = tl.split(load_tile(q_spectrum, rows, columns[None, :]).reshape(BLOCK_C, BLOCK_F, 2))
        k_real, k_imaginary = tl.split(load_tile(k_spectrum, rows, columns[None, :]).reshape(BLOCK_C, BLOCK_F, 2))
        real += q_real * k_real + q_imaginary * k_imaginary
        imaginary += q_imaginary * k_real - q_real * k_imaginary
    total = tl.join(tl.sum(real, 0), tl.sum(imaginary, 0)).reshape(2 * BLOCK_F)
    tl.store(cross_spectrum + get_offset(series, column_count) + columns, total * scale, columns < column_count)


def _write_cross_spectrum(
    q: Tensor, k: Tensor, lengths: SampleLengths, size: int, scale: float, cross_spectrum: Tensor
) -> None:
    """Fill `cross_spectrum` [B*G,F,2] for a chunk of channels. The temporaries are freed on return."""
    _, query_count, group_count, channel_count = q.shape
    series_count, frequency_count, _ = cross_spectrum.shape
    staged = q.new_empty((series_count, 2, channel_count, size), dtype=torch.float32)
    config = get_staging_config(channel_count)
    grid = (series_count * ceil_div(size, config["BLOCK_T"]) * ceil_div(channel_count, config["BLOCK_C"]),)
    sizes = (group_count, query_count, k.shape[1], size, channel_count)
    launch(lag_scores_stage_kernel, grid, q, k, *lengths, staged, q.stride(), k.stride(), *sizes, **config)

    spectra = torch.view_as_real(torch.fft.rfft(staged).contiguous())
    config = get_spectrum_config(channel_count)
    grid = (series_count * ceil_div(frequency_count, config["BLOCK_F"]),)
    launch(lag_scores_spectrum_kernel, grid, spectra, cross_spectrum, frequency_count, channel_count, scale, **config)


def _correlate_at_size(q: Tensor, k: Tensor, lengths: SampleLengths, length: int, size: int) -> Tensor:
    """[B*G,size]: the circular correlation of the inputs, padded with zeros to `size` rows."""
    batch_size, _, group_count, channel_count = q.shape
    series_count = batch_size * group_count
    chunk_size = get_channels_per_fft(series_count, length, size, channel_count, q.dtype)
    shape = (ceil_div(channel_count, chunk_size), series_count, size // 2 + 1, 2)
    cross_spectra = q.new_empty(shape, dtype=torch.float32)
    for q_chunk, k_chunk, output in zip(q.split(chunk_size, 3), k.split(chunk_size, 3), cross_spectra, strict=True):
        _write_cross_spectrum(q_chunk, k_chunk, lengths, size, 1 / (channel_count * size), output)
    return torch.fft.irfft(torch.view_as_complex(cross_spectra.sum(0)), size, norm="forward")


def compute_linear_scores_by_fft(q: Tensor, k: Tensor, lengths: SampleLengths, length: int) -> Tensor:
    return _correlate_at_size(q, k, lengths, length, get_linear_fft_size(length))


def compute_scores_by_fft(q: Tensor, k: Tensor, lengths: SampleLengths, length: int) -> Tensor:
    size = get_fft_size(length)
    # A padded transform gives the linear correlation, whose positive and negative lags become two partial scores.
    return _correlate_at_size(q, k, lengths, length, size).unfold(1, length, max(size - length, 1)).contiguous()
