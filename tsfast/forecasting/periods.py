"""Find the period at which an Auto-Correlation layer's queries and keys match.

The selected delays do not give it: they wrap around the layer's length, the learned projections add an offset to them,
and beyond the first few they are the layer's minor peaks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsfast import ops
from tsfast.nn import AutoCorrelationLayer
from tsfast.ops.backend import use_backend_in_thread

_MIN_SIMILARITY = 0.8
_MIN_PROMINENCE = 0.3  # a smooth curve has a high similarity at every small shift, without being periodic


def _compute_linear_lag_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[B,lags] from [B,L,C], for the positive and negative lags that leave a quarter of the steps overlapping."""
    length = queries.shape[1]
    max_lag = 3 * length // 4
    padded = (F.pad(x, (0, 0, 0, length))[:, :, None] for x in (queries, keys))
    with use_backend_in_thread("pytorch"):  # the kernels take no float64
        return ops.lag_scores(*padded).roll(max_lag, 1)[:, : 2 * max_lag + 1]


def _center_in_time(x: Tensor) -> Tensor:
    """Subtracting the first step before the mean makes a constant channel exactly zero."""
    x = x - x[:, :1]
    return x - x.mean(1, keepdim=True)


def _compute_correlation(queries: Tensor, keys: Tensor) -> Tensor:
    """Normalised by the power of the overlapping steps, so that the decoder's zeros do not shift the peaks."""
    queries, keys = (_center_in_time(x.cpu().double()) for x in (queries, keys))
    query_power, key_power = (x.square().mean(2, keepdim=True) for x in (queries, keys))
    ones = torch.ones_like(query_power)
    power = _compute_linear_lag_scores(query_power, ones) * _compute_linear_lag_scores(ones, key_power)
    return (_compute_linear_lag_scores(queries, keys) / power.sqrt()).nan_to_num(0, 0, 0).mean(0)


def find_period(queries: Tensor, keys: Tensor) -> int | None:
    """The shortest shift, up to L / 2, at which the correlation of [B,L,C] queries and [B,S,C] keys repeats."""
    length = min(queries.shape[1], keys.shape[1])
    scores = _compute_correlation(queries[:, :length], keys[:, :length])
    overlaps = ((scores[: len(scores) - shift], scores[shift:]) for shift in range(length // 2 + 2))
    similarity = torch.stack([F.cosine_similarity(a - a.mean(), b - b.mean(), dim=0) for a, b in overlaps])
    is_peak = (similarity >= similarity.roll(1)) & (similarity >= similarity.roll(-1)) & (similarity > _MIN_SIMILARITY)
    is_peak &= similarity - similarity.cummin(0).values > _MIN_PROMINENCE
    is_peak[-1] = False  # the last shift is computed only as a neighbour
    if not is_peak.any():
        return None
    # Multiples of the period score about as well as the period, so take the first peak close to the highest.
    mismatch = 1 - similarity
    return int((is_peak & (mismatch <= 2 * mismatch[is_peak].min() + 0.03)).nonzero()[0])


@contextmanager
def record_periods(model: nn.Module) -> Iterator[dict[str, int]]:
    """Collect the batch's period in each layer that has one, by the layer's name, for calls inside the block."""
    periods: dict[str, int] = {}

    def record_period(name: str, layer: AutoCorrelationLayer, inputs: tuple[Tensor, ...]) -> None:
        if period := find_period(layer.query_projection(inputs[0]), layer.key_projection(inputs[1])):
            periods[name] = period

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, AutoCorrelationLayer):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_period, name)))
        yield periods
