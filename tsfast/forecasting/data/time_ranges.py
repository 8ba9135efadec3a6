"""Ranges of time, which record the rows that a run has learned from independently of any one table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class TimeRange(NamedTuple):
    """Both ends are inclusive, and are timestamps or numeric times as text."""

    first: str | None  # None is unbounded
    last: str


def parse_time(time: Any, index: pd.Index) -> Any:
    """`time` as a value that can be compared with `index`."""
    if not isinstance(index, pd.DatetimeIndex):
        return pd.to_numeric(time)
    timestamp = pd.to_datetime(str(time), format="ISO8601")
    return timestamp.tz_convert(index.tz) if timestamp.tz and index.tz else timestamp.tz_localize(index.tz)


def add_time_range(ranges: Sequence[TimeRange], index: pd.Index) -> list[TimeRange]:
    """`ranges` and the range that `index` covers, sorted by their ends."""
    distinct_ranges = dict.fromkeys([*ranges, TimeRange(str(index[0]), str(index[-1]))])
    return sorted(distinct_ranges, key=lambda time_range: parse_time(time_range.last, index))


def is_in_ranges(index: pd.Index, ranges: Sequence[TimeRange]) -> np.ndarray:
    is_inside = np.zeros(len(index), dtype=bool)
    for first, last in ranges:
        start = None if first is None else index.searchsorted(parse_time(first, index))
        is_inside[start : index.searchsorted(parse_time(last, index), side="right")] = True
    return is_inside


def find_rows_outside(index: pd.Index, ranges: Sequence[TimeRange], rows: range, min_length: int) -> range | None:
    """The last block of at least `min_length` consecutive `rows` of `index` that are in none of `ranges`."""
    is_outside = ~is_in_ranges(index, ranges)[rows.start : rows.stop]
    edges = rows.start + np.flatnonzero(np.diff(is_outside, prepend=False, append=False))
    blocks = [range(start, stop) for start, stop in edges.reshape(-1, 2) if stop - start >= min_length]
    return blocks[-1] if blocks else None
