"""`evaluate`: forecast from each row of a table in turn, and compare with what followed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from tsfast.forecasting.data.time_ranges import find_rows_outside, is_in_ranges, parse_time
from tsfast.forecasting.diagnostics import InputError, logger
from tsfast.forecasting.runs import Run

BASELINES = ("last_value", "last_season")


@dataclass(frozen=True)
class Evaluation:
    """Errors in original units, over the values that were observed.

    Attributes:
        by_column: A row for each series: `mae` and `rmse`, then both for repeating the last value and the last season.
        by_step: The same for each series and step of the horizon.
        season: The steps that the seasonal baseline repeats, if there is one.
        actual: The series on an even grid, with NaN where a value is missing.
        starts: The row of `actual` at which each forecast starts.
        forecasts: [forecast, step, series]. NaN where `Run.forecast` gives NaN, and left out of the errors there.
    """

    by_column: pd.DataFrame
    by_step: pd.DataFrame = field(repr=False)
    season: int | None
    actual: pd.DataFrame = field(repr=False)
    starts: np.ndarray = field(repr=False)
    forecasts: np.ndarray = field(repr=False)

    def predictions(self) -> pd.DataFrame:
        """A row for every forecast value. `cutoff` is the last timestamp of its history."""
        window, step, column = np.indices(self.forecasts.shape).reshape(3, -1)
        rows, index = self.starts[window] + step, self.actual.index
        return pd.DataFrame(
            {
                "time": index[rows],
                "cutoff": index[self.starts[window] - 1],
                "step": step + 1,
                "series": pd.Categorical.from_codes(column, self.actual.columns),
                "forecast": self.forecasts.ravel(),
                "actual": self.actual.to_numpy()[rows, column],
            }
        )


@torch.no_grad()
def evaluate(
    run: Run,
    table: pd.DataFrame | pd.Series,
    *,
    start: Any = None,
    stride: int = 1,
    season: int | None = None,
    missing: Sequence[float] | None = None,
) -> Evaluation:
    """Back-test `run` on a table with its columns.

    Args:
        start: The first time to forecast. By default, only rows that the run and its ancestors did not learn from.
        stride: The steps from one forecast to the next.
        season: The steps that the seasonal baseline repeats. By default, as in training.
        missing: Numbers that stand for a missing value. By default, as in training.
    """
    if stride < 1 or (season is not None and season < 1):
        raise InputError("--stride and --season must be at least 1")
    series, pred_len = run.fill_table(table, missing), run.settings.pred_len
    series.report_filled_values()
    rows = _select_rows(run, series.values.index, start)
    starts = np.arange(rows.start, rows.stop - pred_len + 1, stride)
    season = run.select_season(int(starts[-1]), season)
    (windows,) = run.make_windows(series, [rows])
    filled = series.values.iloc[:, run.target_slice]
    actual = filled.where(series.observed.iloc[:, run.target_slice])
    filled_values, actual_values = filled.to_numpy(), actual.to_numpy()
    is_stale = series.find_stale_values(run.settings.seq_len)[starts - 1, None, run.target_slice]

    run.model.eval()
    periods = [1, season] if season else [1]
    forecasts = np.empty((len(starts), pred_len, actual.shape[1]))
    counts, sums = np.zeros(forecasts.shape[1:]), np.zeros((1 + len(periods), 2, *forecasts.shape[1:]))
    for chunk in torch.arange(len(starts)).split(run.settings.batch_size):
        window_indices, batch = (chunk * stride).to(run.device), chunk.numpy()
        inputs = windows[window_indices].inputs
        forecasts[batch] = run.unscale_output(run.model(*inputs), inputs.x_enc).numpy()
        baselines = [
            filled_values[windows.get_baseline_rows(window_indices, period).cpu().numpy()] for period in periods
        ]
        targets = actual_values[starts[batch, None] + np.arange(pred_len)]
        is_scored = np.isfinite(targets) & ~is_stale[batch]
        errors = np.where(is_scored, np.stack([forecasts[batch], *baselines]) - targets, 0)
        sums += np.stack([np.abs(errors).sum(1), np.square(errors).sum(1)], axis=1)
        counts += is_scored.sum(0)
    if not np.isfinite(forecasts).all():
        raise InputError("a forecast is not finite: the table lies too far from the training data")
    np.copyto(forecasts, np.nan, where=is_stale)

    names = actual.columns.rename("series")
    steps = pd.MultiIndex.from_product([names, range(1, pred_len + 1)], names=["series", "step"])
    by_column = _compute_mean_errors(sums.sum(2), counts.sum(0), names)
    return Evaluation(by_column, _compute_mean_errors(sums.mT, counts.T, steps), season, actual, starts, forecasts)


def _compute_mean_errors(sums: np.ndarray, counts: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """From sums of [forecaster, absolute or squared, ...] errors. A cell with nothing observed is NaN."""
    means = sums / np.where(counts, counts, np.nan)
    columns: dict[str, np.ndarray] = {}
    for prefix, (absolute, squared) in zip(["", *(f"{name}_" for name in BASELINES)], means, strict=False):
        columns |= {f"{prefix}mae": absolute.ravel(), f"{prefix}rmse": np.sqrt(squared).ravel()}
    return pd.DataFrame(columns, index)


def _select_rows(run: Run, index: pd.Index, start: Any) -> range:
    """The rows to forecast. Those that the run learned from are included only if `start` asks for them."""
    seq_len, pred_len = run.settings.seq_len, run.settings.pred_len
    last_start = len(index) - pred_len
    if last_start < seq_len:
        raise InputError(f"found {len(index)} rows, but one back-test of this run needs {seq_len + pred_len}")
    all_rows = range(seq_len, len(index))
    if start is not None:
        try:
            first_row = int(index.searchsorted(parse_time(start, index)))
        except (ValueError, TypeError):
            raise InputError(f"--start must be a time such as {index[-1]}, not {start!r}") from None
        if first_row > last_start:
            raise InputError(f"--start {start} leaves no complete horizon; the latest start is {index[last_start]}")
        rows = range(max(first_row, seq_len), len(index))
        if learned_count := is_in_ranges(index, run.learned_ranges)[rows.start :].sum():
            logger.warning("the run learned from %d of the scored rows, so the errors are optimistic", learned_count)
        return rows
    if not run.learned_ranges:
        logger.warning("the run does not record the rows that it learned from, so all are scored; see --start")
        return all_rows

    unlearned_rows = find_rows_outside(index, run.learned_ranges, all_rows, pred_len)
    if unlearned_rows is None:
        raise InputError(
            f"the run learned from times up to {run.learned_until}, which leaves fewer than {pred_len} consecutive "
            f"rows to score; supply later rows, or pass --start '{index[seq_len]}' to score learned rows"
        )
    if unlearned_rows != all_rows:
        logger.warning("rows that the run learned from are not scored; --start includes them")
    return unlearned_rows
