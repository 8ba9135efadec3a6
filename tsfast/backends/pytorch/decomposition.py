"""Series decomposition of [B,L,C]. The window reaches `window // 2` steps back and replicates the edge values.

Neither method of averaging subtracts running sums, so a NaN stays within its windows and a large offset costs no
precision.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.chunks import Lanes, allocate_result, get_chunk_size, map_batch
from tsfast.backends.pytorch.dropout import add_with_dropout, apply_mask
from tsfast.backends.pytorch.gather import gather_sum
from tsfast.backends.pytorch.sample_lengths import zero_padding, zero_padding_
from tsfast.backends.reference.decomposition import get_last_row_index, replicate_last_row
from tsfast.backends.reference.dropout import get_dropout_mask
from tsfast.backends.reference.precision import upcast_half
from tsfast.backends.reference.sample_lengths import get_row_mask

_MIN_FLOAT64_CHUNK = 1 << 15  # elements; smaller chunks cost more in Python than their passes take


def _get_channel_axes(series_count: int) -> Lanes:
    """The channel axis of `series_count` tensors [B,L,C], followed by `lengths`, which has none."""
    return Lanes((*[2] * series_count, None), (2,), thresholds.MIN_LANES)


def _should_gather(x: Tensor, window: int) -> bool:
    """One fused gather is the faster method, unless the window is long or the index is larger than the rows."""
    batch_size, length, channel_count = x.shape
    has_small_index = channel_count >= thresholds.MIN_GATHERED_CHANNELS or batch_size * length <= thresholds.FEW_ROWS
    return x.is_cpu and window <= thresholds.MAX_GATHERED_WINDOW and has_small_index


@functools.lru_cache(maxsize=32)
def _get_band_matrix(
    batch_size: int, length: int, window: int, transposed: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The averaging matrix, or its transpose, as the [B*L,window] rows that each step reads and their weights."""
    before, after = window // 2, (window - 1) // 2
    steps = torch.arange(length, device="cpu")[:, None]
    rows = steps + torch.arange(window, device="cpu") - (after if transposed else before)
    multiplicities = torch.ones_like(rows)
    if transposed:  # the edge rows also receive the gradients of their replicas
        multiplicities[0] += before - rows[0]
        multiplicities[-1] += after - (length - 1 - rows[-1])
        multiplicities *= (rows >= 0) & (rows < length)
    index = rows.clamp(0, length - 1) + torch.arange(0, batch_size * length, length, device="cpu")[:, None, None]
    return index.view(-1, window).int(), (multiplicities.to(dtype) / window).repeat(batch_size, 1)


def _average_by_gather(x: Tensor, window: int, transposed: bool) -> Tensor:
    table = x.contiguous().view(-1, x.shape[2])
    return gather_sum(table, *_get_band_matrix(x.shape[0], x.shape[1], window, transposed, x.dtype)).view(x.shape)


def _sum_windows(x: Tensor, window: int) -> Tensor:
    """The sum of every range of `window` rows. Each pass doubles the width of the sums, so it takes log(window)."""
    row_count = x.shape[1] - window + 1
    terms, width, covered_width = [], 1, 0
    while width <= window:
        if window & width:
            terms.append(x[:, covered_width : covered_width + row_count])
            covered_width += width
        if 2 * width <= window:
            x = x[:, :-width] + x[:, width:]
        width *= 2
    total = terms.pop()
    for term in terms:
        total += term
    return total


def _compute_moving_average(x: Tensor, window: int) -> Tensor:
    if _should_gather(x, window):
        return _average_by_gather(x, window, False)
    padded = torch.cat([x[:, :1].expand(-1, window // 2, -1), x, x[:, -1:].expand(-1, (window - 1) // 2, -1)], dim=1)
    return _sum_windows(padded, window).div_(window)


def _compute_transposed_average(x: Tensor, window: int) -> Tensor:
    if _should_gather(x, window):
        return _average_by_gather(x, window, True)
    before, length = window // 2, x.shape[1]
    padded = _sum_windows(F.pad(x, (0, 0, window - 1, window - 1)), window)
    sums = padded[:, before : before + length]
    sums[:, 0] += padded[:, :before].sum(1)
    sums[:, -1] += padded[:, before + length :].sum(1)
    return sums.div_(window)


def decompose(
    x: Tensor, update: Tensor | None, dropout: Tensor | None, dropout_scale: float, window: int, with_trend: bool,
    lengths: Tensor | None = None, running_trend: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor | None], SavedTensors]:  # fmt: skip
    mask = None if dropout is None else get_dropout_mask(dropout, x, dropout_scale)
    # Rounding error in a constant range of the data would decide between tied lags. MPS has no float64.
    in_float64 = update is None and x.shape[2] <= thresholds.MAX_DATA_CHANNELS and not x.is_mps

    def decompose_chunk(
        x: Tensor, update: Tensor | None, mask: Tensor | None, running_trend: Tensor | None, seasonal: Tensor,
        lengths: Tensor | None,
    ) -> tuple[Tensor | None]:  # fmt: skip
        total = upcast_half(x) if update is None else add_with_dropout(upcast_half(x), update, mask, dropout_scale)
        total = replicate_last_row(total, lengths)
        trend = _compute_moving_average(total.double() if in_float64 else total, window).to(total.dtype)
        if update is not None and mask is None:  # without dropout, a residual sum can have constant ranges too
            residuals, tolerances = total - trend, total.abs_().mul_(4 * torch.finfo(total.dtype).eps)
            torch.mul(residuals, residuals.abs().ge_(tolerances), out=seasonal)
        else:
            torch.sub(total, trend, out=seasonal)
        zero_padding_(seasonal, lengths)
        if not with_trend:
            return (None,)
        trend = zero_padding(trend, lengths)
        return ((trend if running_trend is None else trend + running_trend).to(x.dtype),)

    # The float64 temporaries take 8.5 times a chunk, so chunks of 1/20 keep the peak at that of `avg_pool1d`.
    budget = min(max(x.numel() // 20, _MIN_FLOAT64_CHUNK), get_chunk_size(x)) if in_float64 and x.is_cpu else 0
    seasonal = allocate_result(x, x.shape)
    series = (x, update, mask, running_trend, seasonal)
    (trend,) = map_batch(decompose_chunk, *series, lengths, budget=budget, lanes=_get_channel_axes(len(series)))
    return (seasonal, trend), ()


def decompose_backward(
    grads: Gradients, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, update: Tensor | None, dropout: Tensor | None, dropout_scale: float, window: int, with_trend: bool,
    lengths: Tensor | None = None, running_trend: Tensor | None = None,
) -> Gradients:  # fmt: skip
    """dx = gs - A^T (gs - gt), where A is the moving average."""
    grad_seasonal, grad_trend = grads
    if grad_seasonal is None:
        grad_seasonal = x.new_zeros(()).expand(x.shape)
    mask = None if dropout is None else get_dropout_mask(dropout, x, dropout_scale)

    def differentiate_chunk(
        grad_seasonal: Tensor, grad_trend: Tensor | None, mask: Tensor | None, dx: Tensor, dupdate: Tensor,
        lengths: Tensor | None,
    ) -> None:  # fmt: skip
        difference = grad_seasonal = upcast_half(grad_seasonal)
        if grad_trend is not None:
            difference = torch.sub(grad_seasonal, grad_trend, out=dx if dx.dtype == grad_seasonal.dtype else None)
        averaged = _compute_transposed_average(zero_padding(difference, lengths), window)
        if lengths is not None:  # the padding held replicas of the last valid row
            padding_sum = torch.where(get_row_mask(lengths, dx), 0, averaged).sum(1, keepdim=True)
            averaged = averaged.scatter_add(1, get_last_row_index(dx, lengths), padding_sum)
        zero_padding_(torch.sub(grad_seasonal, averaged, out=dx), lengths)
        if mask is not None:
            apply_mask(dx, mask, dropout_scale, out=dupdate)

    dx = allocate_result(grad_seasonal, x.shape)
    dupdate = None if mask is None else allocate_result(dx, dx.shape)
    series = (grad_seasonal, grad_trend, mask, dx, dupdate)
    map_batch(differentiate_chunk, *series, lengths, lanes=_get_channel_axes(len(series)))
    return dx, dx if dupdate is None else dupdate, None, None, None, None, None, grad_trend
