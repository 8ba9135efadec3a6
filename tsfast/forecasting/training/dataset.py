"""Select a table's columns and rows for training, and split it so that no learned row is a test row."""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from tsfast.forecasting.data.grid import FilledSeries, align_to_grid, trim_to_targets
from tsfast.forecasting.data.scaler import Scaler
from tsfast.forecasting.data.time_ranges import TimeRange, add_time_range, find_rows_outside, is_in_ranges
from tsfast.forecasting.data.time_step import TimeStep
from tsfast.forecasting.data.windows import SplitBorders, Windows, split_rows
from tsfast.forecasting.diagnostics import InputError, format_list, logger
from tsfast.forecasting.io.normalization import match_columns, normalize_table
from tsfast.forecasting.io.time_zones import get_local_time_zone
from tsfast.forecasting.runs import Run
from tsfast.forecasting.settings import Settings


class Dataset(NamedTuple):
    series: FilledSeries
    scaler: Scaler
    settings: Settings  # with the defaults that depend on the data
    borders: SplitBorders
    learned_ranges: list[TimeRange]


class Splits(NamedTuple):
    train: Windows
    validation: Windows
    test: Windows | None  # None if an ancestor of the run has learned from the test rows


def build_dataset(table: pd.DataFrame | pd.Series, settings: Settings, parent: Run | None) -> Dataset:
    """`parent` is the run that training starts from, which fixes the columns, the scaler and the time step."""
    series = normalize_table(table, columns=parent.columns if parent else None, missing=settings.missing)
    series, settings = _move_targets_last(series, settings)
    if parent and (list(series), settings.target_slice) != (parent.columns, parent.target_slice):
        targets = format_list(parent.columns[parent.target_slice])
        raise InputError(f"the run in --init forecasts {targets}; leave out --target and --features")
    time_zone = get_local_time_zone(table, series.index)

    while True:  # dropping a column can shorten the table, which moves the borders
        series = trim_to_targets(series, settings.target_slice)
        step = (
            parent.step.adapt_to_table(series.index, time_zone) if parent else TimeStep.infer(series.index, time_zone)
        )
        grid = align_to_grid(series, step)
        borders = split_rows(len(grid), step, settings)
        training_rows = grid.iloc[: borders.train]
        blank_columns = grid.columns[training_rows.isna().all()]
        if parent or blank_columns.empty:
            break
        cause = f"no value in the training rows, which end at {training_rows.index[-1]}"
        if blank_targets := [name for name in settings.targets if name in blank_columns]:
            raise InputError(f"--target {format_list(blank_targets)} has {cause}; train it in a run of its own")
        logger.warning("skipped columns with %s: %s", cause, format_list(blank_columns))
        series = series.drop(columns=blank_columns)

    scaler = parent.scaler if parent else Scaler.fit(training_rows)
    filled = FilledSeries.from_grid(grid, step, scaler.mean)
    filled.report_filled_values()
    if parent:
        _report_learned_rows(parent, grid.index, borders)
    learned_ranges = add_time_range(parent.learned_ranges if parent else [], grid.index[: borders.validation])
    settings = replace(settings, freq=settings.freq or step.freq, embed=settings.embed if step.freq else "none")
    return Dataset(filled, scaler, settings, borders, learned_ranges)


def make_splits(run: Run, dataset: Dataset) -> Splits:
    borders, index = dataset.borders, dataset.series.values.index
    row_ranges = [range(borders.train), range(borders.train, borders.validation)]
    test_rows = range(borders.validation, borders.test)
    if unlearned_rows := find_rows_outside(index, dataset.learned_ranges, test_rows, run.settings.pred_len):
        row_ranges.append(unlearned_rows)
    windows = run.make_windows(dataset.series, row_ranges)
    for name, rows, split in zip(Splits._fields, row_ranges, windows, strict=False):
        if not split.target_counts.any():
            first, last = index[rows[0]], index[rows[-1]]
            raise InputError(f"the {name} split, from {first} to {last}, has only missing values to forecast")
    return Splits(windows[0], windows[1], windows[2] if unlearned_rows else None)


def _move_targets_last(series: pd.DataFrame, settings: Settings) -> tuple[pd.DataFrame, Settings]:
    if settings.features == "M":
        return series, settings
    settings = replace(settings, target=tuple(match_columns(series, settings.targets or series.columns[-1:])))
    covariates = [name for name in series if name not in settings.targets] if settings.features == "MS" else []
    return series[covariates + settings.targets], settings


def _report_learned_rows(parent: Run, index: pd.Index, borders: SplitBorders) -> None:
    if not parent.learned_ranges:
        logger.warning("the run in --init does not record the rows that it learned from; scores may include them")
    is_learned = is_in_ranges(index, parent.learned_ranges)
    if count := is_learned[borders.train : borders.validation].sum():
        logger.warning("the run in --init learned from %d validation rows, so the validation loss is optimistic", count)
    if count := is_learned[borders.validation : borders.test].sum():
        logger.warning("the run in --init learned from %d test rows, which are not scored", count)
