"""Auto-Correlation. `tsfast.backends.reference.auto_correlation` describes the arguments."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.derivatives import SavedTensors
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.auto_correlation_channels import aggregate_channels, compute_channel_scores
from tsfast.backends.pytorch.chunks import get_chunk_size, map_batch, prefetch
from tsfast.backends.pytorch.gather import gather_dot, gather_sum
from tsfast.backends.pytorch.sample_lengths import zero_padding
from tsfast.backends.reference import auto_correlation as reference
from tsfast.backends.reference.precision import upcast_half

_PER_CHANNEL_CHUNK_DIVISOR = 4  # delays per channel need more temporaries, so their chunks are smaller
_MIN_SORTED_ROWS = 256
_MAX_SORTED_LENGTH = 1023  # the lags of longer rows take too many bits of their scores


def _pad_rows(x: Tensor, length: int) -> Tensor:
    return upcast_half(x) if x.shape[1] == length else reference.pad_rows(upcast_half(x), length)


def _is_per_channel(x: Tensor, group_count: int) -> bool:
    return group_count > 1 and group_count == x.shape[2:].numel()


def _get_sample_size(x: Tensor, group_count: int, length: int) -> int:
    return length * x.shape[2:].numel() * (_PER_CHANNEL_CHUNK_DIVISOR if _is_per_channel(x, group_count) else 1)


def _correlate_by_gram(q: Tensor, k: Tensor, size: int) -> Tensor:
    """Sums over the wrapped diagonals of k q^T."""
    gram = upcast_half(k) @ upcast_half(q).mT
    gram = F.pad(gram, (0, size - q.shape[1])) if q.shape[1] < size else gram
    doubled = torch.cat([gram, gram], dim=2)
    return doubled.as_strided(gram.shape, (2 * gram.shape[1] * size, 2 * size + 1, 1)).sum(1)


def _compute_paired_spectrum(x: Tensor, size: int) -> Tensor:
    """The FFT of pairs of channels read as complex numbers, which moves half as many elements as a real FFT."""
    x = upcast_half(x)
    if x.shape[-1] % 2:
        x = F.pad(x, (0, 1))
    if not x.is_contiguous() or x.storage_offset() % 2:
        x = x.clone(memory_format=torch.contiguous_format)
    return torch.fft.fft(torch.view_as_complex(x.view(*x.shape[:2], -1, 2)), n=size, dim=1)


def _correlate_by_fft(q: Tensor, k: Tensor, size: int) -> Tensor:
    # The real part of a pair's complex correlation is the sum of its two real correlations.
    spectrum = _compute_paired_spectrum(k, size).conj_physical_().mul_(_compute_paired_spectrum(q, size))
    return torch.fft.ifft(spectrum.sum(-1)).real


def _correlate_series(q: Tensor, k: Tensor, length: int, size: int) -> Tensor:
    """[N,size]: the mean over channels of the circular correlation of q and k, padded with zeros to `size` rows."""
    # On a GPU a matmul may use TF32, which the hosts' FFT never does.
    correlate = _correlate_by_gram if length <= thresholds.MAX_GRAM_LENGTH and q.is_cpu else _correlate_by_fft
    channel_count = q.shape[2]
    block_size = (
        max(32, get_chunk_size(q) // size) if q.is_cpu else channel_count
    )  # a long sample exceeds the CPU's cache
    blocks = zip(q.split(block_size, 2), k.split(block_size, 2), strict=True)
    return torch.stack([correlate(*pair, size) for pair in blocks], dim=1).div_(channel_count).sum(1)


def _compute_scores(
    q: Tensor, k: Tensor, length: int, group_count: int, lengths: Tensor | None, key_counts: Tensor | None
) -> Tensor:
    """[B*G,length]: the lag scores of each series. Those from its period on are meaningless."""
    size = length if lengths is None else 2 * length

    def correlate_chunk(q: Tensor, k: Tensor, lengths: Tensor | None, key_counts: Tensor | None) -> tuple[Tensor]:
        q, k = zero_padding(q, lengths), zero_padding(k, key_counts)
        if _is_per_channel(q, group_count):
            scores = compute_channel_scores(q, k, size)
        else:
            q_series, k_series = reference.to_series(q, group_count), reference.to_series(k, group_count)
            scores = _correlate_series(q_series, k_series, length, size)
        scores = scores.view(len(q), group_count, size)
        if lengths is None:
            return (scores,)
        # A circular lag d is the sum of the linear lags d and d - period.
        periods = reference.get_periods(lengths, length)[:, None, None]
        negative_lags = (torch.arange(length, device=q.device) - periods) % size
        return (scores[..., :length] + scores.gather(2, negative_lags.expand(-1, group_count, -1)),)

    sample_size = _get_sample_size(q, group_count, size)
    return map_batch(correlate_chunk, q, k, lengths, key_counts, sample_size=sample_size)[0].flatten(0, 1)


def lag_scores(q: Tensor, k: Tensor, length: int) -> tuple[Tensor, SavedTensors]:
    return _compute_scores(q, k, length, 1, None, None).detach(), ()


def lag_scores_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool], q: Tensor, k: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """Every lag has a gradient here. The pass consists of FFTs, so the `triton` backend uses it too."""
    channel_count = q.shape[2]

    def filter_series(x: Tensor, response: Tensor, row_count: int) -> Tensor:
        pairs = torch.fft.ifft(_compute_paired_spectrum(x, length).mul_(response), dim=1)
        return torch.view_as_real(pairs).flatten(2)[:, :row_count, :channel_count].to(x.dtype)

    def differentiate_chunk(q: Tensor, k: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        response = torch.fft.fft(grad / channel_count)[..., None]
        return filter_series(k, response, q.shape[1]), filter_series(q, response.conj_physical(), k.shape[1])

    return map_batch(differentiate_chunk, q, k, grad, sample_size=2 * length * channel_count)


def _find_top_lags(scores: Tensor, count: int) -> tuple[Tensor, float]:
    """The lags of each row's `count` highest scores, and the relative error of the scores that were compared.

    For many short rows, numpy's vectorised sort is several times faster than `topk`. It returns no indices, so each lag
    replaces the low bits of its score.
    """
    row_count, length = scores.shape
    if scores.dtype != torch.float32 or row_count < _MIN_SORTED_ROWS or length > _MAX_SORTED_LENGTH:
        return scores.topk(count).indices, 0.0
    lag_mask = (1 << length.bit_length()) - 1
    keys = (scores.view(torch.int32) & ~lag_mask).bitwise_or_(torch.arange(length, dtype=torch.int32, device="cpu"))
    keys.numpy().view(np.float32).sort()
    lags = (keys[:, -count:].flip(1) & lag_mask).clamp_(max=length - 1)  # the sort may replace the bits of a NaN
    return lags.long(), lag_mask * torch.finfo(torch.float32).eps


def _select_lags(scores: Tensor, count: int, shared: bool, counts: Tensor | None) -> Tensor:
    """Most rows have no tie, which a CPU detects in a third of the calls that the rule for ties takes."""
    if not scores.is_cpu or count >= scores.shape[1] or counts is not None:
        return reference.select_lags(scores, count, shared, counts)
    ranked = scores.mean(0, keepdim=True) if shared else scores
    top_lags, relative_error = _find_top_lags(ranked, count + 1)
    magnitudes = torch.maximum(ranked.amax(1), ranked.amin(1).neg_())
    differences = ranked.gather(1, top_lags).diff()
    margins = (magnitudes + torch.finfo(ranked.dtype).tiny) * (2 * (reference.TIE_TOLERANCE + relative_error))
    is_final = (differences[:, -2:].amax(1) < -margins) & (differences.amax(1) <= 0)
    lags = top_lags[:, :count]
    if not is_final.all():
        rows = is_final.logical_not_().nonzero()[:, 0]
        lags = lags.index_copy(0, rows, reference.select_lags(ranked[rows], count, False))
    return lags.expand(len(scores), -1)


def top_delays(
    q: Tensor, k: Tensor, length: int, count: int, shared: bool,
    group_count: int = 1, lengths: Tensor | None = None, key_lengths: Tensor | None = None, factor: float = 1.0,
) -> tuple[tuple[Tensor, Tensor], SavedTensors]:  # fmt: skip
    scores = _compute_scores(q, k, length, group_count, lengths, reference.get_valid_key_counts(lengths, key_lengths))
    periods, counts = reference.get_series_limits(length, count, group_count, lengths, factor)
    delays = _select_lags(reference.mask_scores(scores, periods), count, shared, counts)
    delays = delays.clone(memory_format=torch.contiguous_format)
    return (reference.compute_weights(scores, delays, counts), delays), ()


def _get_delayed_rows(delays: Tensor, row_count: int, length: int, lengths: Tensor | None) -> Tensor:
    """[B*row_count*G,K]: the index of step t + d of each series in a flattened [B,length,G] table."""
    batch_size, group_count, delay_count = delays.shape
    indices = torch.arange(batch_size * length * group_count, device=delays.device)
    indices = indices.view(batch_size, length, group_count).transpose(1, 2)
    # In two periods of indices each delay is a contiguous window, which avoids a modulo for every entry.
    if lengths is None:
        extended, shifts = torch.cat([indices, indices], dim=2), delays % length
    else:
        periods = reference.get_periods(lengths, length)[:, None, None]
        steps = torch.arange(2 * length, device=delays.device) % periods
        extended, shifts = indices[..., :1] + steps * group_count, delays % periods
    rows = extended.unfold(2, row_count, 1).gather(2, shifts[..., None].expand(-1, -1, -1, row_count))
    return rows.permute(0, 3, 1, 2).reshape(-1, delay_count)


def _create_row_finder(
    delays: Tensor, row_count: int, length: int, lengths: Tensor | None
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """`_get_delayed_rows` for chunks of the batch. In training all samples have the same delays, and share an index."""
    if lengths is None and delays.is_cpu and len(delays) > 1 and torch.equal(delays[1:], delays[:-1]):
        get_shared_rows = functools.cache(lambda size: _get_delayed_rows(delays[:size], row_count, length, None))
        return lambda chunk, _: get_shared_rows(len(chunk))
    return lambda chunk, chunk_lengths: _get_delayed_rows(chunk, row_count, length, chunk_lengths)


def _to_table(x: Tensor, length: int) -> Tensor:
    return _pad_rows(x, length).contiguous().view(-1, x.shape[-1])


def _aggregate(
    x: Tensor, delays: Tensor, weights: Tensor, row_count: int, length: int,
    lengths: Tensor | None, input_counts: Tensor | None, output_counts: Tensor | None, other: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The weighted sum [B,row_count,G,D] of the rolls of x, and the dot products [B,G,K] of each roll with `other`.

    `input_counts` are the valid rows of `x`, and `output_counts` those of the sum and of `other`.
    """
    _, group_count, delay_count = weights.shape
    find_rows = _create_row_finder(delays, row_count, length, lengths)

    def aggregate_chunk(
        x: Tensor, delays: Tensor, weights: Tensor,
        lengths: Tensor | None, input_counts: Tensor | None, output_counts: Tensor | None, other: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        x, other = zero_padding(x, input_counts), None if other is None else zero_padding(other, output_counts)
        if _is_per_channel(x, group_count):
            other = None if other is None else other.squeeze(3)
            total, dots = aggregate_channels(x.squeeze(3), delays, weights, row_count, length, lengths, other)
        else:
            table, rows = prefetch(_to_table(x, length)), find_rows(delays, lengths)
            row_weights = weights[:, None].expand(-1, row_count, -1, -1).reshape(-1, delay_count)
            total, dots = gather_sum(table, rows, row_weights), None
            if other is not None:
                dots = gather_dot(_to_table(other, row_count), table, rows)
                dots = dots.view(len(x), row_count, group_count, delay_count).sum(1)
        total = total.view(len(x), row_count, *x.shape[2:])
        return zero_padding(total, output_counts).to(x.dtype), dots

    tensors = (x, delays, weights, lengths, input_counts, output_counts, other)
    return map_batch(aggregate_chunk, *tensors, sample_size=_get_sample_size(x, group_count, length))


def top_delays_backward(
    grads: tuple[Tensor, None], saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    q: Tensor, k: Tensor, length: int, count: int, shared: bool,
    group_count: int = 1, lengths: Tensor | None = None, key_lengths: Tensor | None = None, factor: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Only the selected lags have a gradient, so dq and dk are aggregations, and need no FFT."""
    grad_weights, (weights, delays) = grads[0], saved_tensors
    q, k = q.unflatten(2, (group_count, -1)), k.unflatten(2, (group_count, -1))
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) / q.shape[3]
    delays, grad_scores = delays.view(-1, group_count, count), grad_scores.view(-1, group_count, count)
    key_counts = reference.get_valid_key_counts(lengths, key_lengths)
    dq, _ = _aggregate(k, -delays, grad_scores, q.shape[1], length, lengths, key_counts, lengths)
    dk, _ = _aggregate(q, delays, grad_scores, k.shape[1], length, lengths, lengths, key_counts)
    return dq.flatten(2), dk.flatten(2)


def aggregate_delays(
    v: Tensor, delays: Tensor, weights: Tensor, length: int,
    lengths: Tensor | None = None, key_lengths: Tensor | None = None,
) -> tuple[Tensor, SavedTensors]:  # fmt: skip
    key_counts = reference.get_valid_key_counts(lengths, key_lengths)
    return _aggregate(v, delays, weights, length, length, lengths, key_counts, lengths)[0], ()


def aggregate_delays_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    v: Tensor, delays: Tensor, weights: Tensor, length: int,
    lengths: Tensor | None = None, key_lengths: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:  # fmt: skip
    """The gradients of `v` and `weights` read the same rows of `grad`."""
    key_counts = reference.get_valid_key_counts(lengths, key_lengths)
    dv, dweights = _aggregate(grad, -delays, weights, v.shape[1], length, lengths, lengths, key_counts, v)
    return dv, None, dweights
