"""Lag scores R(d) = (1/D) sum_t <q[t+d], k[t]>, by one of three methods according to the length."""

import torch
from torch import Tensor

from ..common.config import cache_config, ceil_div
from ..common.device import Hardware, get_hardware
from .lags_fft import compute_linear_scores_by_fft, compute_scores_by_fft
from .lags_gram import compute_scores_by_gram
from .lags_segments import compute_scores_by_segments
from .series import SampleLengths, is_per_channel, split_groups

MIN_SEGMENT_COUNT, MAX_SEGMENT_COUNT = 16, 63
MAX_PER_CHANNEL_GRAM_LENGTH = 128  # tensor cores pad a single channel to 16


def get_max_gram_length(dtype: torch.dtype) -> int:
    """The length up to which the quadratic Gram matrix is faster than the FFT."""
    return 768 if dtype == torch.float32 else 1536


def _get_max_segment_size(gpu: Hardware) -> int:
    return 32 if gpu.arch in (75, 100) else 64  # 64 exceeds the registers of sm_75 and the tensor memory of sm_100


@cache_config
def get_segment_count(length: int, dtype: torch.dtype, gpu: Hardware) -> int:
    """The largest supported segment count that divides `length`. 0 if there is none, or the Gram matrix is faster."""
    if length <= (384 if dtype == torch.float32 else get_max_gram_length(dtype)):
        return 0
    min_count = max(MIN_SEGMENT_COUNT, ceil_div(length, _get_max_segment_size(gpu)))
    return next((count for count in range(MAX_SEGMENT_COUNT, min_count - 1, -1) if length % count == 0), 0)


def _compute_linear_scores(q: Tensor, k: Tensor, lengths: SampleLengths, length: int, gpu: Hardware) -> Tensor:
    """[B*G,M] with M >= 2 * `length`: the linear correlation, with its negative lags at the end."""
    segment_size = ceil_div(2 * length, MAX_SEGMENT_COUNT)
    if segment_size > _get_max_segment_size(gpu) or is_per_channel(q):
        return compute_linear_scores_by_fft(q, k, lengths, length)
    segment_count = ceil_div(2 * length, segment_size)
    return compute_scores_by_segments(q, k, lengths, segment_count * segment_size, segment_count, gpu).sum(1)


def _fold_linear_scores(scores: Tensor, periods: Tensor, length: int) -> Tensor:
    """[B*G,1,length]: a circular lag d is the sum of the linear lags d and d - period."""
    size = scores.shape[1]
    scores = scores.view(len(periods), -1, size)
    negative_lags = torch.arange(size, size + length, device=scores.device) - periods.clamp(1, length)[:, None, None]
    negative_lags = negative_lags.clamp_(max=size - 1).expand(-1, scores.shape[1], -1)
    return (scores[..., :length] + scores.gather(2, negative_lags)).view(-1, 1, length)


def compute_partial_scores(q: Tensor, k: Tensor, lengths: SampleLengths, length: int) -> Tensor:
    """fp32 [B*G,P,length], whose sum over P is R. Lags from a sample's period on are undefined.

    Rows that q [B,Lq,G,D] or k [B,S,G,D] lack count as zeros.
    """
    gpu, per_channel = get_hardware(q.get_device()), is_per_channel(q)
    if lengths.queries is None and not per_channel and (segment_count := get_segment_count(length, q.dtype, gpu)):
        return compute_scores_by_segments(q, k, lengths, length, segment_count, gpu)
    if length <= (MAX_PER_CHANNEL_GRAM_LENGTH if per_channel else get_max_gram_length(q.dtype)):
        return compute_scores_by_gram(q, k, lengths, length, gpu)
    if lengths.queries is None:
        return compute_scores_by_fft(q, k, lengths, length)
    return _fold_linear_scores(_compute_linear_scores(q, k, lengths, length, gpu), lengths.queries, length)


def lag_scores(q: Tensor, k: Tensor, length: int) -> tuple[Tensor, tuple[()]]:
    return compute_partial_scores(split_groups(q, 1), split_groups(k, 1), SampleLengths(), length).sum(1), ()
