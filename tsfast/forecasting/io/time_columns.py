"""Find the time in a table: one column, a date and a time of day, or a column for each part of the date."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from tsfast.forecasting.diagnostics import InputError, format_list, logger
from tsfast.forecasting.io.dates import COMPACT_DATE, MONTHS, normalize_clock_times, parse_dates
from tsfast.forecasting.io.file_format import ReadOptions
from tsfast.forecasting.io.normalization import match_columns
from tsfast.forecasting.io.numerals import parse_numbers
from tsfast.forecasting.io.table_layout import TIME_NAME

_SPREADSHEET_DAYS = (18264, 73051)  # 1950 to 2100
_CLOCK = re.compile(
    r"\d{1,2}(?:[:.h-]\d\d(?:[:.m-]\d\d(?:[.,]\d+)?s?)?|h)(?: ?[ap]m)?|\d{1,2}[ -]?[ap]m", re.IGNORECASE
)
_CLOCK_NAME = re.compile(r"(^|[\W_])(time|clock|hour|hhmm|(uhr)?zeit|h?ora|heure|tijd|时间)($|[\W_])", re.IGNORECASE)


class _DatePart(NamedTuple):
    names: str
    minimum: int
    maximum: int


_DATE_PARTS = {
    "year": _DatePart("year|yr|yyyy|yy|y|jahr|año|ano|anno|année|annee|jaar|年", 1000, 2999),
    "month": _DatePart("month|mon|mnth|mth|mo|mm|m|monat|mes|mês|mese|mois|maand|月", 1, 12),
    "day": _DatePart("day|dayofmonth|dom|dd|dy|da|d|tag|día|dia|giorno|jour|dag|日", 1, 31),
    "day_of_year": _DatePart("dayofyear|doy|yday|jday|julianday|day", 1, 366),
    "quarter": _DatePart("quarter|qtr|q|quartal|trimestre", 1, 4),
    "week": _DatePart("week|weekofyear|wk|woche|kw|semana|semaine", 1, 53),
    "hour": _DatePart("hour|hourofday|hourending|he|hr|hh|h|time|stunde|hora|ora|heure|uur|时|時", 0, 24),
    "minute": _DatePart("minute|min|mi|mn|mm|minuto|分", 0, 59),
    "second": _DatePart("second|sec|ss|sekunde|segundo|seconde|秒", 0, 59),
}
_DATE_FORMATS = {
    ("year", "month", "day"): "%Y %m %d",
    ("year", "day_of_year"): "%Y %j",
    ("year", "week"): "%G %V %u",
    ("year", "month"): "%Y %m",
    ("year", "quarter"): "%Y %m",
}


class ParsedTime(NamedTuple):
    """Each row's time, and the columns that it was read from."""

    index: pd.Index
    columns: list[str]


def _is_part_name(name: str, part: str) -> bool:
    return bool(re.fullmatch(_DATE_PARTS[part].names, re.sub(r"\(.*\)|[\W_]", "", name).lower()))


def _parse_part(cells: pd.Series, part: str) -> pd.Series:
    """Integers in the part's range, and NaN for anything else."""
    text = cells.str.strip().str.lower()
    if part == "month":
        text = text.str[:3].map({name: str(number) for number, name in enumerate(MONTHS, start=1)}).fillna(text)
    numbers = pd.to_numeric(text.str.removeprefix("q"), errors="coerce")
    return numbers.where(numbers.between(_DATE_PARTS[part].minimum, _DATE_PARTS[part].maximum) & (numbers % 1 == 0))


def _find_parts(cells: pd.DataFrame, parts: tuple[str, ...]) -> dict[str, pd.Series]:
    """The values of `parts` in order, up to the first absent one. So "mm" is a month first and then a minute."""
    numbers_by_part: dict[str, pd.Series] = {}
    for part in parts:
        used_columns = [numbers.name for numbers in numbers_by_part.values()]
        named = (
            _parse_part(cells[name], part) for name in cells if name not in used_columns and _is_part_name(name, part)
        )
        if (numbers := next((column for column in named if column.notna().mean() > 0.9), None)) is None:
            break
        numbers_by_part[part] = numbers
    return numbers_by_part


def _check_parts_present(parts: dict[str, pd.Series], cells: pd.DataFrame) -> None:
    for part, numbers in parts.items():
        if numbers.hasnans:
            row, name = numbers.isna().idxmax(), numbers.name
            raise InputError(f"row {row}, column {name!r}: {cells.at[row, name]!r} is not a valid {part}; correct it")


def _assemble_dates(cells: pd.DataFrame) -> tuple[pd.Series, list[str]] | None:
    """The days as ISO text, and the columns that they were made from."""
    for part_names, date_format in _DATE_FORMATS.items():
        if len(parts := _find_parts(cells, part_names)) < len(part_names):
            continue
        _check_parts_present(parts, cells)
        names = [str(numbers.name) for numbers in parts.values()]
        if "quarter" in parts:
            parts["quarter"] = 3 * parts["quarter"] - 2
        year, *other_parts = (numbers.astype(int).astype(str) for numbers in parts.values())
        text = year.str.cat(other_parts, sep=" ") + (" 1" if "week" in parts else "")
        days = pd.to_datetime(text, format=date_format, errors="coerce")
        if days.hasnans:
            row = days.isna().idxmax()
            raise InputError(
                f"row {row}: columns {format_list(names)} hold {format_list(cells.loc[row, names])}, "
                "which is not a date"
            )
        return days.dt.strftime("%Y-%m-%d").rename("date"), names
    return None


def _is_compact_date(column: pd.Series) -> bool:
    return bool(re.fullmatch(COMPACT_DATE, column.iloc[0]) and column.str.fullmatch(COMPACT_DATE).all())


def _parse_clock_times(column: pd.Series) -> pd.Series | None:
    """The column written with colons, if it holds times of day. Without a colon, 13.30 could be a number or a date."""
    first, named = column.iloc[0].strip(), _CLOCK_NAME.search(str(column.name))
    if _CLOCK.fullmatch(first):
        is_valid_clock = named and column.str.match(r"\s*[0-2]?\d[.-][0-5]\d").mean() > 0.99
        if is_valid_clock or re.search("(?i)[:h]|[ap]m", first) or column.str.fullmatch(r"\d+[.-]00[.-]\d\d").any():
            return normalize_clock_times(column.str.strip())
    elif named and column.str.fullmatch(r"\d{1,2}|[0-2]?\d[0-5]\d").all() and column.astype(int).max() >= 100:
        return column.str.zfill(4).str.replace(r"(..)(..)", r"\1:\2", regex=True)
    return None


def _parse_timestamps(days: pd.Series, others: pd.DataFrame, dayfirst: bool | None) -> ParsedTime:
    """Add the time of day, where repeated dates have it in columns of its own."""
    if ":" in days.iloc[0] or days.is_unique:
        return ParsedTime(parse_dates(days, dayfirst), [])
    for name, column in others.items():
        if (clock := _parse_clock_times(column)) is not None:
            is_end_of_day = clock.str.startswith("24:00")
            index = parse_dates((days + " " + clock.mask(is_end_of_day, "00:00")).rename(days.name), dayfirst)
            return ParsedTime(index.where(~is_end_of_day.to_numpy(), index + pd.Timedelta(days=1)), [name])
    index, parts = parse_dates(days, dayfirst), _find_parts(others, ("hour", "minute", "second"))
    if not parts or (index != index.normalize()).any():
        return ParsedTime(index, [])
    _check_parts_present(parts, others)
    for part, numbers in parts.items():
        index += pd.to_timedelta(numbers.to_numpy(), unit=part)
    return ParsedTime(index.rename(days.name).as_unit("us"), [str(numbers.name) for numbers in parts.values()])


def _is_evenly_spaced(column: pd.Series) -> bool:
    times = pd.to_numeric(column.head(1000).str.replace(",", "."), errors="coerce")
    steps = times.diff().iloc[1:]
    is_sorted = times.is_monotonic_increasing or times.is_monotonic_decreasing
    return is_sorted and (steps / steps.median()).between(0.9, 1.1).mean() > 0.75


def _find_date_column(cells: pd.DataFrame, column_types: pd.Series, preferred_column: str | None) -> str | None:
    names = [name for name in column_types.index[column_types == "date"] if _parse_clock_times(cells[name]) is None]
    names = names or [name for name in column_types.index[column_types == "number"] if _is_compact_date(cells[name])]
    if preferred_column in names:
        return preferred_column
    selected = max(names, key=lambda name: cells[name].nunique(), default=None)
    if len(names) > 1:
        logger.warning(
            "columns %s hold dates; %r is the time unless --time-column is given", format_list(names), selected
        )
    return selected


def _find_other_time_column(cells: pd.DataFrame, column_types: pd.Series, index_columns: list[str]) -> str:
    """A column that is evenly spaced or has a time-like name has priority over a row index."""
    named = [name for name in cells if TIME_NAME.search(name)]
    even = [
        name
        for name in column_types.index[column_types == "number"]
        if name not in index_columns and _is_evenly_spaced(cells[name])
    ]
    if candidates := [name for name in even if name in named] or named or even or index_columns:
        return candidates[0]
    raise InputError(
        f"none of the columns {format_list(cells.columns)} holds dates or evenly spaced numbers; "
        "add one, or name it with --time-column"
    )


def find_time(
    cells: pd.DataFrame,
    column_types: pd.Series,
    index_columns: list[str],
    options: ReadOptions,
    preferred_column: str | None,
) -> ParsedTime | str:
    """The timestamps, or the name of the column of numeric time, which cannot be parsed without the decimal mark."""
    dayfirst, date_format = options.get("dayfirst"), options.get("date_format")
    if name := options.get("time_column"):
        (name,) = match_columns(cells.columns, [name])
    name = name or _find_date_column(cells, column_types, preferred_column)
    if name is None and date_format is None and (assembled := _assemble_dates(cells)):
        days, date_columns = assembled
    else:
        name = name or _find_other_time_column(cells, column_types, index_columns)
        days, date_columns = cells[name], [name]
        if date_format:
            return ParsedTime(parse_dates(days, dayfirst, date_format), date_columns)
        if column_types[name] == "number" and not _is_compact_date(days):
            return name
    index, clock_columns = _parse_timestamps(days, cells.drop(columns=date_columns), dayfirst)
    return ParsedTime(index, date_columns + clock_columns)


def parse_numeric_time(cells: pd.Series, decimal: str) -> pd.Index:
    times = parse_numbers(cells, decimal)
    if times is None or times.isna().any():
        row = cells.index[0] if times is None else times.isna().idxmax()
        raise InputError(f"row {row}, column {cells.name!r}: the time is missing")
    if "dat" in str(cells.name).lower() and times.between(*_SPREADSHEET_DAYS).all():
        logger.warning(
            "column %r is read as numeric time; for calendar features, save it formatted as dates", cells.name
        )
    if cells.str.fullmatch(r"-?\d{1,19}").all():
        return pd.Index(pd.to_numeric(cells))  # float64 cannot represent nanosecond counts exactly
    return pd.Index(times.astype(np.int64) if (times % 1 == 0).all() else times)


def is_derived_from_time(column: pd.Series, index: pd.Index) -> bool:
    """Whether a numeric column is a function of the timestamps, as "month" or "decimal date" are."""
    if not isinstance(index, pd.DatetimeIndex):
        return False
    name, values = str(column.name), column.to_numpy()
    for part in _DATE_PARTS:
        if _is_part_name(name, part):
            field = index.isocalendar().week if part == "week" else getattr(index, part)
            if (values == field.to_numpy()).all():
                return True
    if not re.search("dec|date|year|time", name, re.IGNORECASE):
        return False
    return bool(np.abs(values - (index.year + index.day_of_year / 365.25).to_numpy()).max() < 0.1)
