"""Auto-Correlation with delays per channel. Series are transposed to [B,C,L], where a roll is a contiguous copy."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.auto_correlation import get_periods
from tsfast.backends.reference.precision import upcast_half


def _transpose_samples(x: Tensor) -> Tensor:
    """`x.mT.contiguous()` for [B,M,N]. On a CPU the channels-last shuffle is vectorised, and `copy_` is not."""
    batch_size, row_count, column_count = x.shape
    channels_last = x.contiguous().view(batch_size, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(channels_last, row_count).view(batch_size, column_count, row_count)


def _transpose_series(x: Tensor) -> Tensor:
    """[B,rows,C] to contiguous [B*C,rows], in fp32 or wider."""
    return _transpose_samples(upcast_half(x)).flatten(0, 1)


def compute_channel_scores(q: Tensor, k: Tensor, size: int) -> Tensor:
    """[B*C,size]: the circular correlation of each channel of q and k [B,rows,C], padded with zeros to `size` rows."""
    spectrum = torch.fft.rfft(_transpose_series(k), size).conj_physical_()
    return torch.fft.irfft(spectrum.mul_(torch.fft.rfft(_transpose_series(q), size)), size)


def _iterate_rolls(x: Tensor, delays: Tensor, row_count: int, length: int, lengths: Tensor | None) -> Iterator[Tensor]:
    """For each of the K `delays` [B,C,K], the first `row_count` steps of x [B,rows,C] rolled by it, as [B*C,row_count].

    Every iteration overwrites the same tensor.
    """
    series = _transpose_series(x)
    series = F.pad(series, (0, length - x.shape[1])) if x.shape[1] < length else series
    if lengths is None:
        extended, shifts = torch.cat([series, series], 1), delays % length
    else:
        periods = get_periods(lengths, length)[:, None, None]
        steps = torch.arange(2 * length, device=x.device) % periods
        extended = series.view(len(x), -1, length).gather(2, steps.expand(-1, x.shape[2], -1))
        shifts = delays % periods
    del series
    starts = shifts.flatten(0, 1) + torch.arange(0, extended.numel(), 2 * length, device=x.device)[:, None]
    windows, rolled = extended.view(-1).unfold(0, row_count, 1), extended.new_empty(len(starts), row_count)
    for start in starts.T.contiguous():
        yield torch.index_select(windows, 0, start, out=rolled)


def aggregate_channels(
    x: Tensor, delays: Tensor, weights: Tensor, row_count: int, length: int, lengths: Tensor | None,
    other: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The weighted sum [B,row_count,C] of the rolls of x, and the dot products [B,C,K] of each roll with `other`."""
    total, dots = weights.new_zeros(weights.shape[:2].numel(), row_count), []
    other = None if other is None else _transpose_series(other)
    rolls = _iterate_rolls(x, delays, row_count, length, lengths)
    for rolled, weight in zip(rolls, weights.flatten(0, 1).T.contiguous(), strict=True):
        total.addcmul_(rolled, weight[:, None])
        if other is not None:
            dots.append(rolled.mul_(other).sum(1))
    total = _transpose_samples(total.view(len(x), -1, row_count))
    return total, torch.stack(dots, 1).view(weights.shape) if dots else None
