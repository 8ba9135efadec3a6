"""Auto-Correlation."""

from ..common.packing import allocate_packed_gradients
from .aggregate import aggregate_delays, aggregate_delays_backward, top_delays_backward
from .lags import lag_scores
from .selection import top_delays

__all__ = [
    "aggregate_delays",
    "aggregate_delays_backward",
    "allocate_packed_gradients",
    "lag_scores",
    "top_delays",
    "top_delays_backward",
]
