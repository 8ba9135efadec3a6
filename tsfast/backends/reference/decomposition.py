"""Series decomposition of [B,L,C]. The window reaches `window // 2` steps back and replicates the edge values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.dropout import get_dropout_mask
from tsfast.backends.reference.precision import upcast_half
from tsfast.backends.reference.sample_lengths import get_row_mask, zero_padding


def _compute_moving_average(x: Tensor, window: int) -> Tensor:
    before, after = x[:, :1].expand(-1, window // 2, -1), x[:, -1:].expand(-1, (window - 1) // 2, -1)
    return F.avg_pool1d(torch.cat([before, x, after], dim=1).transpose(1, 2), window, 1).transpose(1, 2)


def get_last_row_index(x: Tensor, lengths: Tensor) -> Tensor:
    """[B,1,C]: the index of each sample's last valid row, for `gather` and `scatter`."""
    return (lengths.clamp(1, x.shape[1]) - 1)[:, None, None].expand(-1, 1, x.shape[2])


def replicate_last_row(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`x` with each sample's last valid row in its padding."""
    if lengths is None:
        return x
    return torch.where(get_row_mask(lengths, x), x, x.gather(1, get_last_row_index(x, lengths)))


def decompose(
    x: Tensor, update: Tensor | None, dropout: Tensor | None, dropout_scale: float, window: int, with_trend: bool,
    lengths: Tensor | None = None, running_trend: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """(seasonal, running_trend + trend) of x + update * dropout * dropout_scale. `dropout` is a mask or its seed."""
    total = upcast_half(x)
    if update is not None and dropout is not None:
        update = upcast_half(update) * get_dropout_mask(dropout, x, dropout_scale) * dropout_scale
    total = replicate_last_row(total if update is None else total + update, lengths)
    # Sums of the high and of the low bits of a constant are exact. A constant range thus has a seasonal part of zero,
    # where rounding error would decide between tied lags.
    high_bits = total.detach().bfloat16().to(total.dtype).nan_to_num(0, 0, 0)
    trend = _compute_moving_average(high_bits, window) + _compute_moving_average(total - high_bits, window)
    seasonal, trend = zero_padding(total - trend, lengths), zero_padding(trend, lengths)
    trend = trend if running_trend is None else trend + running_trend
    return seasonal.to(x.dtype).contiguous(), trend.to(x.dtype).contiguous() if with_trend else None
