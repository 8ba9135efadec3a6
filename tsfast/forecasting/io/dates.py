"""Text cells to timestamps. One format must fit the whole column, so no row is read differently from the rest."""

import re

import pandas as pd

from tsfast.forecasting.diagnostics import InputError
from tsfast.forecasting.io.time_zones import find_time_zone

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"({'|'.join(MONTHS)})[a-z]*"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_ORDINAL = r"(?<=\d)(?:st|nd|rd|th)\b"
_DATE_WORD = re.compile(rf"{_MONTH}|{_WEEKDAY}|{_ORDINAL}|[ap]m|utc|gmt|[tzqwm]|(?<=\d)[hs]", re.IGNORECASE)
_DAY_AND_CLOCK = r"^(.*?)[ T,]*(\d{1,2}:\d\d.*)?$"
_DAY_AND_OTHER_CLOCK = r"^([^\W_]+[-/. ][^\W_]+,?[-/. ]\d{1,4})[ T_,-]+(\d{1,2}(?:[.h-].*| ?[AaPp][Mm]))$"
COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-3]\d(?:[0-2]\d(?:[0-5]\d){0,2})?)?"

_UTC_OFFSET = r":\d\d(?:\.\d+)? ?(Z|[-+]\d\d(?::?\d\d)?)$"

# Date formats, with punctuation replaced by spaces, and the value of `dayfirst` that each implies, if any.
_FORMATS = {
    **dict.fromkeys(["%d %m %Y", "%d %m %y"], True),
    **dict.fromkeys(["%m %d %Y", "%m %d %y"], False),
    **dict.fromkeys(["%Y %m %d", "%y %m %d", "%Y %m", "%m %Y", "%Y m%m", "%G w%V %u"]),
    **dict.fromkeys(["%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%Y %b %d", "%b %Y", "%b %y", "%Y %b"]),
}
_COMPACT_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def resembles_date(cell: str) -> bool:
    """Deliberately permissive, so that a mistyped date is reported instead of skipped as a title or a footnote."""
    remainder = _DATE_WORD.sub(" ", cell)
    return len(re.findall(r"\d+", remainder)) + bool(re.search(_MONTH, cell.lower())) > 1 and not re.search(
        "[A-Za-z]", remainder
    )


def normalize_clock_times(clocks: pd.Series) -> pd.Series:
    """Rewrite times of day such as 13.30.00, 13-30, 13h30 and 01-PM with colons."""
    clocks = clocks.str.replace(r"(?i)^(\d{1,2})[ -]?([ap]m)$", r"\1:00 \2", regex=True)
    clocks = clocks.str.replace(r"^(\d{1,2})h$", r"\1:00", regex=True)
    clocks = clocks.str.replace(r"^(\d{1,2})[.h-](\d\d)[.m-](\d\d)s?", r"\1:\2:\3", regex=True)
    return clocks.str.replace(r"^(\d{1,2})[.h-](\d\d)", r"\1:\2", regex=True)


def _normalize_day(day: str) -> str:
    day = re.sub(_MONTH, r" \1 ", re.sub(f"{_WEEKDAY}|{_ORDINAL}", "", day.lower()))
    day = re.sub(r"[\W_年月日]+|(?<=\d)(?=[qwm])", " ", day).strip()
    day = re.sub(r"^(q[1-4]) (\d{4})$", r"\2 \1", day)
    day = re.sub(r"q([1-4])$", lambda quarter: str(3 * int(quarter[1]) - 2), day)
    return re.sub(r"(w\d\d?)$", r"\1 1", day)


def _make_date_error(cells: pd.Series, failed: pd.Series) -> InputError:
    row = failed.idxmax()
    return InputError(
        f"row {row}, column {cells.name!r}: cannot read {cells[row][:60]!r} as a timestamp; "
        "correct it, or give the format with --date-format (such as %d.%m.%Y)"
    )


def _parse_days(days: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Try every format on the distinct days, and return in ISO 8601 the only interpretation that fits."""
    distinct = days.drop_duplicates()
    normalized = distinct.map(_normalize_day)
    attempts = {
        candidate: pd.to_datetime(normalized, format=candidate, errors="coerce")
        for candidate, is_dayfirst in _FORMATS.items()
        if dayfirst is None or is_dayfirst == dayfirst or (is_dayfirst is None and candidate != "%y %m %d")
    }
    complete = {candidate: dates for candidate, dates in attempts.items() if dates.notna().all()}
    if not complete:
        raise _make_date_error(days, max(attempts.values(), key=pd.Series.count).isna())
    # Two digits could be a day, or a year of either century. Only the correct format keeps the rows in order.
    interpretations = [
        dates
        for candidate, dates in complete.items()
        if "%y" not in candidate or dates.is_monotonic_increasing or dates.is_monotonic_decreasing
    ]
    if not interpretations:
        raise InputError(
            f"column {days.name!r}: dates such as {days.iloc[0]!r} are out of order, so their two-digit years are "
            "ambiguous; write the years in full, or give the format with --date-format"
        )
    for other in interpretations[1:]:
        if (differs := other != interpretations[0]).any():
            row = differs.idxmax()
            raise InputError(
                f"row {row}, column {days.name!r}: {days[row]!r} could be {interpretations[0][row]:%d %B %Y} or "
                f"{other[row]:%d %B %Y}; say whether dates are day-first with --dayfirst or --no-dayfirst, "
                "or give --date-format"
            )
    return days.map(dict(zip(distinct, interpretations[0].dt.strftime("%Y-%m-%d"), strict=True)))


def _convert_to_iso(cells: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Rewrite any supported format as ISO 8601."""
    parts = cells.str.extract(_DAY_AND_CLOCK).fillna("")
    clocks = parts[1].replace("", "00:00")
    iso_clocks = {}
    for clock in clocks.unique():
        try:
            iso_clocks[clock] = pd.Timestamp(f"2000-01-01 {clock}").isoformat()[10:]
        except ValueError:
            raise _make_date_error(cells, clocks == clock) from None
    return _parse_days(parts[0].where(parts[0] != "", cells).rename(cells.name), dayfirst) + clocks.map(iso_clocks)


def parse_dates(cells: pd.Series, dayfirst: bool | None = None, date_format: str | None = None) -> pd.DatetimeIndex:
    """Timestamps with UTC offsets get their local time zone, or none if they all have the same time of day."""
    text = cells = cells.str.strip()
    if date_format is None and re.match(_DAY_AND_OTHER_CLOCK, cells.iloc[0]):
        parts = cells.str.extract(_DAY_AND_OTHER_CLOCK)
        text = cells = (parts[0] + " " + normalize_clock_times(parts[1])).fillna(cells).rename(cells.name)
    if date_format is None and re.fullmatch(COMPACT_DATE, cells.iloc[0]):
        date_format = _COMPACT_FORMATS[len(cells.iloc[0])]
    if date_format is None:
        date_format = "ISO8601"
        if not cells.str.fullmatch(r"\d{4}-\d\d-\d\d(?:[ T][\d:.+\-Z]+)?").all():
            text = _convert_to_iso(cells, dayfirst)
    try:
        timestamps = pd.to_datetime(text, format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f"--date-format {date_format!r}: {error}") from None
    if timestamps.isna().any():
        raise _make_date_error(cells, timestamps.isna())

    index = pd.DatetimeIndex(timestamps, name=cells.name).as_unit("us")
    offset_texts = text.str.extract(_UTC_OFFSET)[0]
    has_offset = offset_texts.notna()
    if not has_offset.any():
        return index.tz_localize(None)
    if not has_offset.all():
        row = has_offset.ne(has_offset.iloc[0]).idxmax()
        raise InputError(f"row {row}, column {cells.name!r}: some timestamps have a UTC offset and some have none")
    parsed_offsets = {offset: pd.Timestamp(f"2000-01-01T00:00{offset}").utcoffset() for offset in offset_texts.unique()}
    offsets = pd.to_timedelta(offset_texts.map(parsed_offsets))
    local_index = (index.tz_localize(None) + offsets.to_numpy()).as_unit("us")
    if (local_index - local_index.normalize()).nunique() == 1:
        return local_index
    return index.tz_convert(find_time_zone(timestamps, offsets))


def detect_dayfirst(cells: pd.Series, index: pd.DatetimeIndex) -> bool | None:
    """Whether `cells`, which were parsed as `index`, start with the day and month (True) or the month and day."""
    pattern = r"^\s*(\d\d?)\D(\d\d?)\D\d"
    if not re.match(pattern, cells.iloc[0]):
        return None
    fields = cells.str.extract(pattern).astype(float).to_numpy().T
    is_dayfirst = bool((fields == [index.day, index.month]).all())
    is_monthfirst = bool((fields == [index.month, index.day]).all())
    return None if is_dayfirst == is_monthfirst else is_dayfirst
