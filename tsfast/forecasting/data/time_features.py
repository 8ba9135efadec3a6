"""Time features, in the order and scale that the authors' embeddings expect."""

import numpy as np
import pandas as pd

from tsfast.forecasting.settings import TIME_FEATURES

_UNIT_FEATURES = {
    "second": lambda time: time.second / 59,
    "minute": lambda time: time.minute / 59,
    "hour": lambda time: time.hour / 23,
    "weekday": lambda time: time.day_of_week / 6,
    "day": lambda time: (time.day - 1) / 30,
    "day of year": lambda time: (time.day_of_year - 1) / 365,
    "week": lambda time: (time.isocalendar().week.to_numpy(np.int64) - 1) / 52,
    "month": lambda time: (time.month - 1) / 11,
}


def compute_time_features(index: pd.DatetimeIndex, embed: str, freq: str) -> np.ndarray:
    """[rows, features] in float32: scaled to [-0.5, 0.5] for "timeF", otherwise row numbers of the embedding tables."""
    # UTC gives an instant the same features in whichever zone a later table states it.
    time = index.tz_convert(None) if index.tz else index
    if embed == "timeF":
        features = [_UNIT_FEATURES[name](time) - 0.5 for name in TIME_FEATURES[freq]]
    else:
        features = [time.month, time.day, time.day_of_week, time.hour] + ([time.minute // 15] if freq == "t" else [])
    return np.stack(features, axis=1).astype(np.float32)
