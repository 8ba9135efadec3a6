"""Small series and models for the forecasting tests."""

import numpy as np
import pandas as pd

from tsfast.forecasting import train

TINY_SETTINGS = {"seq_len": 16, "label_len": 8, "pred_len": 4, "d_model": 8, "n_heads": 2, "d_ff": 8, "epochs": 1}
TINY_FLAGS = [text for name, value in TINY_SETTINGS.items() for text in ("--" + name.replace("_", "-"), str(value))]


def make_waves(rows=120, freq="h"):
    """Three noisy cycles at very different levels."""
    angle = 2 * np.pi * np.arange(rows) / 8
    noise = 0.1 * np.random.default_rng(0).standard_normal((3, rows))
    columns = {
        "load": 1000 + 50 * (np.sin(angle) + noise[0]),
        "wind": np.cos(angle) + noise[1],
        "price": -20 + 0.5 * (np.sin(2 * angle) + noise[2]),
    }
    return pd.DataFrame(columns, pd.date_range("2024-01-01", periods=rows, freq=freq, name="date")).round(4)


def train_tiny_model(table, **options):
    return train(table, **{**TINY_SETTINGS, "progress": False, "device": "cpu", **options})
