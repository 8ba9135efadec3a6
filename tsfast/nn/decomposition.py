"""Autoformer's series decomposition and its seasonal norm, and the decomposition with several windows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tsfast import ops
from tsfast.nn import children
from tsfast.nn.padding import fill_padding
from tsfast.ops.norm import seasonal_norm, subtract_time_mean
from tsfast.ops.validation import require_window


class SeriesDecomp(nn.Module):
    """[B,L,C] to (seasonal, trend). The trend is a moving average; an even window reaches half its width back."""

    def __init__(self, kernel_size: int) -> None:
        super().__init__()
        self.kernel_size = require_window("kernel_size", kernel_size)

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return ops.series_decomp(x, self.kernel_size, lengths=lengths)

    fusable_forward = forward

    def get_fusable_window(self) -> int | None:
        """The window, or None where a parent must call this module."""
        return self.kernel_size


def blend_trends(x: Tensor, trends: Sequence[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    """The sum of `trends`, weighted for each element of `x` by softmax(weight * x + bias) over the trends."""
    # With the trends on the leading axis, the softmax vectorises.
    logits = torch.addcmul(bias.view(-1, 1, 1, 1), weight.view(-1, 1, 1, 1), x)
    return (logits.softmax(0) * torch.stack(list(trends))).sum(0).to(x.dtype)


class MultiSeriesDecomp(nn.Module):
    """The authors' `series_decomp_multi`: [B,L,C] to (seasonal, trend), with one moving average for each window.

    Args:
        kernel_size: the windows.
        gated: weight the averages for each element x by softmax(`layer`(x)), as FEDformer does. Otherwise the results
            are plain means over the windows, as in MICN and Time-Series-Library, and there are no parameters.
    """

    def __init__(self, kernel_size: Sequence[int], *, gated: bool = False) -> None:
        super().__init__()
        if not isinstance(kernel_size, Sequence) or not kernel_size:
            raise ValueError(f"kernel_size must be a non-empty sequence of windows, got {kernel_size!r}")
        self.kernel_size = [require_window("kernel_size", window) for window in kernel_size]
        self.layer = nn.Linear(1, len(kernel_size)) if gated else None

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self.layer is None:
            seasonal, trend = ops.series_decomp(x, self.kernel_size[0], lengths=lengths)
            for window in self.kernel_size[1:]:
                next_seasonal, next_trend = ops.series_decomp(x, window, lengths=lengths)
                seasonal, trend = seasonal + next_seasonal, trend + next_trend
            return seasonal / len(self.kernel_size), trend / len(self.kernel_size)
        trends = [ops.series_decomp(x, window, lengths=lengths)[1] for window in self.kernel_size]
        x = fill_padding(x, lengths)
        if (parameters := children.get_biased_linear_parameters(self.layer)) is not None:
            trend = blend_trends(x, trends, *parameters[0])  # type: ignore[arg-type]
        else:
            trend = (self.layer(x.unsqueeze(3)).softmax(3) * torch.stack(trends, 3)).sum(3).to(x.dtype)
        return x - trend, trend


class SeasonalNorm(nn.Module):
    """LayerNorm over channels, minus its own mean over time. With `lengths`, the mean covers the valid steps only."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layernorm = nn.LayerNorm(channels)

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None:
            normalized = fill_padding(self.layernorm(fill_padding(x, lengths)), lengths)
            sum_dtype = torch.promote_types(normalized.dtype, torch.float32)
            mean = normalized.sum(1, keepdim=True, dtype=sum_dtype) / lengths.clamp(1, x.shape[1])[:, None, None]
            return fill_padding(normalized - mean.to(normalized.dtype), lengths)
        norm = children.get_norm_parameters(self.layernorm)
        return subtract_time_mean(self.layernorm(x)) if norm is None else seasonal_norm(x, norm)
