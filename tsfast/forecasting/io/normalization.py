"""Validate a table, and convert it to float columns on a sorted time index."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from tsfast.forecasting.diagnostics import InputError, format_list, logger
from tsfast.forecasting.io.dates import parse_dates, resembles_date
from tsfast.forecasting.io.missing_codes import mask_missing_codes

_MERGE_METHODS = ("first", "last", "mean")


def match_columns(available: Iterable[str], requested: Iterable[str]) -> list[str]:
    """Find each requested name, ignoring letter case where that leaves one match."""
    available, matched = dict.fromkeys(available), []
    for name in requested:
        matches = [name] if name in available else [other for other in available if other.casefold() == name.casefold()]
        if len(matches) != 1:
            raise InputError(f"column {name!r} is missing; found {format_list(available)}")
        matched += matches
    return matched


def _is_time(values: pd.Series | pd.Index) -> bool:
    if is_numeric_dtype(values):
        return False
    return is_datetime64_any_dtype(values) or resembles_date(str(values.array[0]))


def _set_time_index(table: pd.DataFrame) -> pd.DataFrame:
    if not _is_time(table.index) and (date_columns := [name for name in table if _is_time(table[name])]):
        table = table.set_index(date_columns[0])
    index = table.index
    if isinstance(index, pd.MultiIndex) or index.hasnans:
        raise InputError("the index must hold one timestamp for every row")
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    elif not isinstance(index, pd.DatetimeIndex) and not is_numeric_dtype(index):
        index = parse_dates(pd.Series(index.astype(str), name=index.name))
    if getattr(index, "tz", None) and len(set(index.time)) == 1:
        index = index.tz_localize(None)  # local days are not all 24 hours long
    return table.set_axis(index)


def _merge_clock_changes(table: pd.DataFrame) -> pd.DataFrame:
    """Average the hour that occurs twice in local time when daylight saving time ends, on a Sunday night."""
    index = table.index
    if not isinstance(index, pd.DatetimeIndex) or index.tz:
        return table
    counts = index.value_counts().sort_index()
    if not counts.index.diff().median() <= pd.Timedelta(hours=1):
        return table
    duplicates = counts.index[counts == 2]
    nights = (duplicates + pd.Timedelta(hours=1)).normalize()  # some zones go back at midnight, and repeat 23:00
    is_single_hour = pd.Series(duplicates.hour).groupby(nights).transform("nunique").to_numpy() == 1
    is_change_date = nights.month.isin([2, 3, 4, 9, 10, 11]) & (nights.day_of_week == 6)
    repeated = index.isin(duplicates[is_single_hour & is_change_date & duplicates.hour.isin([23, 0, 1, 2, 3])])
    if not repeated.any():
        return table
    hours = index[repeated].floor("h").unique().strftime("%Y-%m-%d %H:%M")
    logger.warning("averaged the hour that repeats as clocks go back: %s", format_list(hours))
    return pd.concat([table[~repeated], table[repeated].groupby(level=0).mean()])


def _merge_duplicates(table: pd.DataFrame, method: str | None) -> pd.DataFrame:
    if method is not None:
        return table.groupby(level=0).agg(method)
    table = _merge_clock_changes(table)
    repeated = table.index[table.index.duplicated()]
    if repeated.empty:
        return table
    advice = "merge the rows with --duplicates first, last or mean"
    if 2 * repeated.nunique() > table.index.nunique() and (table.groupby(level=0).nunique() > 1).any(axis=None):
        advice = (
            "most timestamps have rows with different values, so these are several series, or part of the time is "
            "elsewhere. Name the --id-column or another --time-column, or give each series its own column"
        )
    raise InputError(
        f"duplicate timestamps: {repeated[0]} occurs more than once ({len(repeated)} extra rows in all); {advice}"
    )


def normalize_table(
    table: pd.DataFrame | pd.Series,
    duplicates: str | None = None,
    columns: Iterable[str] | None = None,
    missing: Sequence[float] | None = None,
) -> pd.DataFrame:
    """float64 columns with string names, on a sorted unique time index, which is the index or a column of dates.

    Columns without any value are dropped, unless `columns` names them.
    """
    if duplicates not in (None, *_MERGE_METHODS):
        raise InputError(f"--duplicates must be one of {format_list(_MERGE_METHODS)}, not {duplicates!r}")
    table = pd.DataFrame(table).rename(columns=str)
    table.attrs = {}  # pandas would copy them in every operation
    if table.empty:
        raise InputError("the table is empty")
    if table.columns.has_duplicates:
        raise InputError(f"several columns are named {format_list(table.columns[table.columns.duplicated()])}")
    table = _set_time_index(table)
    if columns is not None:
        columns = list(columns)
        table = table[match_columns(table.columns, columns)].set_axis(columns, axis=1)
    table = table.dropna(axis=1, how="all")
    if text_columns := [name for name in table if not is_numeric_dtype(table[name].infer_objects())]:
        raise InputError(
            f"columns {format_list(text_columns)} do not hold numbers; if one names each row's series, "
            "give each series its own column with DataFrame.pivot, and otherwise convert or drop them"
        )
    table = mask_missing_codes(table.astype(np.float64), missing)
    is_blank = table.isna().all()
    if is_blank.all():
        raise InputError(f"found only missing values in {format_list(columns) if columns else 'the table'}")
    if columns is not None:
        table = table.reindex(columns=columns)
    elif is_blank.any():
        logger.warning("skipped columns with only missing values: %s", format_list(table.columns[is_blank]))
        table = table.loc[:, ~is_blank]
    if (is_infinite := np.isinf(table)).any(axis=None):
        name = is_infinite.any().idxmax()
        raise InputError(f"column {name!r} is infinite at {is_infinite[name].idxmax()}; correct or clear the cell")
    if table.index.has_duplicates:
        table = _merge_duplicates(table, duplicates)
    return table.sort_index()
