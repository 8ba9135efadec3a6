"""Standardise each column by its own training statistics."""

import math
from dataclasses import dataclass
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from tsfast.forecasting.diagnostics import InputError

_MAX_VALUE = 1e100  # its square must fit float64, for the standard deviation
_MAX_SCALED_VALUE = 1e9  # sums of its square must fit float32


def _check_magnitudes(table: pd.DataFrame, is_too_large: pd.DataFrame) -> None:
    if is_too_large.any(axis=None):
        name = is_too_large.any().idxmax()
        time = is_too_large[name].idxmax()
        raise InputError(
            f"column {name!r} holds {table.at[time, name]:.10g} at {time}, which is too large to compute with; "
            "correct it, or name it with --missing"
        )


@dataclass(frozen=True)
class Scaler:
    """Mean and population standard deviation by column name. A constant column has `std` 0 and is only shifted."""

    mean: dict[str, float]
    std: dict[str, float]

    @classmethod
    def fit(cls, table: pd.DataFrame) -> Self:
        """NaN is ignored."""
        _check_magnitudes(table, table.abs() > _MAX_VALUE)
        is_constant = table.max() == table.min()  # its computed statistics would have rounding errors
        mean, std = table.mean().mask(is_constant, table.max()), table.std(ddof=0).mask(is_constant, 0)
        return cls(mean.to_dict(), std.to_dict())

    def check_columns(self, columns: list[str]) -> None:
        for name in columns:
            mean, std = self.mean[name], self.std[name]
            if not (math.isfinite(mean) and 0 <= std < math.inf):
                raise ValueError(f"column {name!r} cannot have a mean of {mean} and a standard deviation of {std}")

    def scale_table(self, table: pd.DataFrame) -> pd.DataFrame:
        offsets, scales = self.get_tensors(list(table))
        scaled = (table - offsets.numpy()) / scales.numpy()
        _check_magnitudes(table, scaled.abs() > _MAX_SCALED_VALUE)
        return scaled

    def get_tensors(self, columns: list[str]) -> tuple[Tensor, Tensor]:
        """The offset to subtract from each column, and the scale to divide it by."""
        offsets, scales = [self.mean[name] for name in columns], [self.std[name] or 1.0 for name in columns]
        return torch.tensor(offsets, dtype=torch.float64), torch.tensor(scales, dtype=torch.float64)
