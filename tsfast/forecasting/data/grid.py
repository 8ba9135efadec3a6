"""Give a table one row per time step, and fill its missing values."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from tsfast.forecasting.data.opening_hours import MAX_OUTLIER_FRACTION
from tsfast.forecasting.data.time_step import TimeStep
from tsfast.forecasting.diagnostics import InputError, format_list, logger


def trim_to_targets(table: pd.DataFrame, target_slice: slice) -> pd.DataFrame:
    """Keep the rows from the first to the last in which any target has a value."""
    targets = table.iloc[:, target_slice]
    rows = np.flatnonzero(targets.notna().any(axis=1))
    if not len(rows):
        raise InputError(f"found only missing values in {format_list(targets)}")
    start, stop = rows[0], rows[-1] + 1
    if start:
        logger.warning("dropped %d leading rows: no target has a value before %s", start, table.index[start])
    if stop < len(table):
        logger.warning("no target has a value from %s on, so the history ends before that", table.index[stop])
    return table.iloc[start:stop]


def align_to_grid(table: pd.DataFrame, step: TimeStep) -> pd.DataFrame:
    """Insert a row of NaN for each missing step, and drop a few rows outside the opening hours. More are an error."""
    closed_index = table.index[~step.is_open(table.index)]
    if 0 < len(closed_index) <= MAX_OUTLIER_FRACTION * len(table):
        examples = format_list(closed_index.astype(str), limit=3)
        logger.warning("dropped %d rows outside the usual hours and days: %s", len(closed_index), examples)
        table = table.drop(index=closed_index)
    return table.reindex(step.complete_index(table.index))


@dataclass(frozen=True)
class FilledSeries:
    """A table with one row per `step` and no NaN. `observed` is false where a value was filled in."""

    values: pd.DataFrame
    observed: pd.DataFrame
    step: TimeStep

    @classmethod
    def from_grid(cls, grid: pd.DataFrame, step: TimeStep, training_means: dict[str, float]) -> Self:
        """Carry values forward. Before a column's first value there is none to carry, so its mean is used."""
        values = grid.ffill()
        return cls(values.fillna(training_means) if values.iloc[0].hasnans else values, grid.notna(), step)

    def get_last_rows(self, row_count: int) -> Self:
        return replace(self, values=self.values.tail(row_count), observed=self.observed.tail(row_count))

    def find_stale_values(self, seq_len: int) -> np.ndarray:
        """[rows, columns]: true where a column has had no value for more than `seq_len / 2` steps."""
        recent = self.observed.rolling(seq_len // 2 + 1, min_periods=1)
        return recent.sum().to_numpy() == 0

    def report_filled_values(self) -> None:
        if (counts := (~self.observed).sum()).any():
            logger.warning(
                "filled %d missing values (blank cells or gaps in time), the first at %s, in %s",
                counts.sum(),
                self.observed.all(axis=1).idxmin(),
                format_list(counts.index[counts > 0]),
            )
