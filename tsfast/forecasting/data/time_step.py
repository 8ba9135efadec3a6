"""The time step of a series: infer it, find the gaps, and continue past the end."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np
import pandas as pd

from tsfast.forecasting.data import opening_hours
from tsfast.forecasting.data.opening_hours import SECONDS_PER_DAY, OpeningHours
from tsfast.forecasting.diagnostics import InputError
from tsfast.forecasting.io.time_zones import is_time_zone

# The tolerance of a timestamp, as a fraction of one step: loggers are late, and printed numbers are rounded.
_JITTER = 0.15
# Beyond this many steps per row, a wrong timestamp is likelier than a gap, and the grid may not fit in memory.
_MAX_STEPS_PER_ROW = 10
_SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
_MONTH_ANCHORS = (pd.offsets.MonthEnd(), pd.offsets.BMonthEnd(), pd.offsets.BMonthBegin())

Unit = Literal["number", "second", "business day", "month"]


@dataclass(frozen=True)
class TimeStep:
    unit: Unit
    size: float
    hours: OpeningHours = ()  # empty unless the series pauses at night or on some days
    time_zone: str | None = None  # in which `hours` apply to an index that has a zone; None is UTC

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit) or not 0 < self.size < math.inf:
            raise ValueError(f"{self.size!r} {self.unit!r} is not a time step")
        if self.time_zone is not None and not is_time_zone(self.time_zone):
            raise ValueError(f"{self.time_zone!r} is not a time zone")
        object.__setattr__(self, "hours", tuple((int(start), int(stop)) for start, stop in self.hours))

    @classmethod
    def infer(cls, index: pd.Index, time_zone: str | None = None) -> Self:
        """The most frequent distance between the rows of a sorted index, whose local time is that of `time_zone`."""
        if len(index) < 2:
            raise InputError(f"found {len(index)} row, too few to infer the time step; supply a longer series")
        if not isinstance(index, pd.DatetimeIndex):
            distances = _get_distances(index, "number")
            quartile = np.quantile(distances, 0.25, method="lower")
            return cls("number", float(f"{distances[distances < 1.5 * quartile].mean():.12g}"))
        if _is_monthly(index):
            return cls("month", _get_mode(_get_distances(index, "month")))
        seconds = _get_distances(index, "second")
        size = _get_mode(seconds.round() if np.median(seconds) > 5 else seconds)
        if size < 1 or SECONDS_PER_DAY % size:
            return cls("second", size)
        if size == SECONDS_PER_DAY:
            weekdays = opening_hours.drop_outliers(index.tz_localize(None), size).day_of_week
            if weekdays.max() < 5 and (np.diff(weekdays) < 0).any():
                return cls("business day", 1)

        # Opening hours may be fixed in local time or in UTC. The wrong one needs more slots after a clock change.
        candidates = []
        for zone in dict.fromkeys([time_zone, None]):
            wall_clock = _to_wall_clock(index, zone)
            if zone and ((wall_clock.day_of_week == 6) & (wall_clock.hour < 4)).any():
                continue  # the series is open while clocks change, when local time skips or repeats an hour
            if hours := opening_hours.find_opening_hours(opening_hours.drop_outliers(wall_clock, size), size):
                candidates.append(cls("second", size, hours, zone))

        def rank_candidate(step: TimeStep) -> tuple[int, int]:
            return len(opening_hours.list_open_slots(step.hours)), -step.is_open(index).sum()

        return min(candidates, key=rank_candidate, default=cls("second", size))

    def adapt_to_table(self, index: pd.Index, time_zone: str | None) -> Self:
        """This step with `hours` in its own zone or in a later table's `time_zone`, whichever opens more rows."""
        if isinstance(index, pd.DatetimeIndex) == (self.unit == "number"):
            expected, actual = ("numbers", "dates") if self.unit == "number" else ("dates", "numbers")
            raise InputError(f"the run was trained with {expected} as time, but this table has {actual}")
        if not self.hours or time_zone is None:
            return self

        def rank_candidate(step: TimeStep) -> tuple[int, bool]:
            predicts_clock_changes = "/" in (step.time_zone or "")  # an IANA name, not a fixed offset
            return step.is_open(index).sum(), predicts_clock_changes

        return max(self, replace(self, time_zone=time_zone), key=rank_candidate)

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.size:g}"
        size, unit = self.size, str(self.unit)
        if unit == "second":
            durations = {"week": _SECONDS_PER_WEEK, "day": SECONDS_PER_DAY, "hour": 3600, "minute": 60}
            unit = next((name for name, duration in durations.items() if size % duration == 0), unit)
            size /= durations.get(unit, 1)
        return f"{size:g} {unit}{'' if size == 1 else 's'}" + (" (in opening hours)" if self.hours else "")

    @property
    def season(self) -> int | None:
        """The number of steps in the calendar's shortest cycle: a day, else a week, else a year."""
        if self.hours:
            slots = opening_hours.list_open_slots(self.hours)
            weekdays = (slots * self.size // SECONDS_PER_DAY).astype(int)
            return int(np.bincount(weekdays).max()) if self.size < SECONDS_PER_DAY else len(slots)
        cycles = {
            "second": [SECONDS_PER_DAY, _SECONDS_PER_WEEK, 52 * _SECONDS_PER_WEEK],
            "business day": [5],
            "month": [12],
            "number": [],
        }[self.unit]
        return next((int(cycle / self.size) for cycle in cycles if cycle > self.size and cycle % self.size == 0), None)

    @property
    def freq(self) -> str | None:
        """The key of `TIME_FEATURES` for the features that vary at this step."""
        if self.unit == "second":
            limits = {"s": 60, "t": 3600, "h": SECONDS_PER_DAY, "d": _SECONDS_PER_WEEK}
            return next((letter for letter, limit in limits.items() if self.size < limit), "w")
        return {"number": None, "business day": "b", "month": "m"}[self.unit]

    def is_open(self, index: pd.Index) -> np.ndarray:
        """Whether each timestamp is within the opening hours or business days."""
        if self.hours:
            return opening_hours.is_in_open_slot(_to_wall_clock(index, self.time_zone), self.size, self.hours)
        return index.day_of_week < 5 if self.unit == "business day" else np.ones(len(index), dtype=bool)

    def complete_index(self, index: pd.Index) -> pd.Index:
        """`index` with a timestamp inserted for every step that it skips."""
        counts = self._count_steps(index)
        if counts.sum() > _MAX_STEPS_PER_ROW * len(index):
            row = counts.argmax()
            raise InputError(
                f"{len(index)} rows span {counts.sum() + 1} steps of {self}, too sparse to fill; the longest gap is "
                f"from {index[row]} to {index[row + 1]}. Correct the timestamps, or resample to a longer step"
            )
        if (counts == 1).all():
            return index
        rows_before_gap = np.repeat(np.arange(len(counts)), counts - 1)
        step_counts = np.concatenate([np.arange(1, count) for count in counts[counts > 1]])
        return index.append(self._advance_rows(index, rows_before_gap, step_counts)).sort_values()

    def make_future_index(self, index: pd.Index, length: int) -> pd.Index:
        """The `length` timestamps that follow the last of `index`."""
        return self._advance_rows(index, np.full(length, len(index) - 1), np.arange(1, length + 1))

    def _count_steps(self, index: pd.Index) -> np.ndarray:
        """The number of steps from each row to the next."""
        if not (is_open := self.is_open(index)).all():
            raise InputError(f"{index[is_open.argmin()]} is outside the hours and days that the run was trained on")
        clock = _to_wall_clock(index, self.time_zone) if self.hours else index
        distances = _get_distances(clock, self.unit) / self.size
        counts = distances.round().astype(np.int64)
        is_irregular = (counts < 1) | (np.abs(distances - counts) > _JITTER)
        if is_irregular.any():
            row = is_irregular.argmax()
            raise InputError(
                f"the time step is {self}, but {index[row]} is followed by {index[row + 1]}; "
                "correct the timestamps, or resample the series to that step"
            )
        if self.hours:
            counts = np.diff(opening_hours.get_open_positions(clock, self.size, self.hours))
        if len(counts) and counts.min() > 1:
            raise InputError(f"the time step should be {self}, but this table has {TimeStep.infer(index)}")
        return counts

    def _advance_rows(self, index: pd.Index, rows: np.ndarray, step_counts: np.ndarray) -> pd.Index:
        """The timestamps that lie `step_counts` steps after `index[rows]`."""
        starts, distances = index[rows], step_counts * self.size
        if self.hours:
            wall_clock = _to_wall_clock(starts, self.time_zone)
            ends = opening_hours.advance_open_slots(wall_clock, step_counts, self.size, self.hours)
            if index.tz:
                ends = ends.tz_localize(self.time_zone or "UTC", ambiguous=True, nonexistent="shift_forward")
                ends = ends.tz_convert(index.tz)
        elif self.unit == "second":
            ends = starts + pd.to_timedelta(distances, unit="s").round("us")
        elif self.unit == "business day":
            ends = [start + pd.offsets.BDay(int(days)) for start, days in zip(starts, distances, strict=True)]
        elif self.unit == "month":
            ends = _add_months(starts, distances, index)
        elif pd.api.types.is_integer_dtype(index):
            ends = starts + distances.round().astype(np.int64)
        else:
            ends = [float(f"{time:.15g}") for time in starts + distances]  # 0.3, not 0.30000000000000004
        return pd.Index(ends).rename(index.name)


def _to_wall_clock(index: pd.DatetimeIndex, time_zone: str | None) -> pd.DatetimeIndex:
    return index.tz_convert(time_zone or "UTC").tz_localize(None) if index.tz else index


def _add_months(starts: pd.DatetimeIndex, month_counts: np.ndarray, index: pd.DatetimeIndex) -> list[pd.Timestamp]:
    """The results fall on the same day of the month as the rows of `index`, such as the 15th or the last weekday."""
    day = int(_get_mode(index.day))
    anchor = next((anchor for anchor in _MONTH_ANCHORS if all(map(anchor.is_on_offset, index))), None)
    if index.day.nunique() == 1 and not index.is_month_end.all():
        anchor = None
    offsets = (anchor * count if anchor else pd.DateOffset(months=count, day=day) for count in map(int, month_counts))
    return [start + offset for start, offset in zip(starts, offsets, strict=True)]


def _get_distances(index: pd.Index, unit: Unit) -> np.ndarray:
    if unit == "number":
        return np.diff(index).astype(np.float64)
    if unit == "second":
        return (index[1:] - index[:-1]).total_seconds().to_numpy()
    if unit == "month":
        return np.diff(index.year * 12 + index.month)
    days = index.tz_localize(None).to_numpy().astype("datetime64[D]")
    return np.busday_count(days[:-1], days[1:])


def _get_mode(values: np.ndarray) -> float:
    return float(pd.Series(values).mode().iloc[0])


def _is_monthly(index: pd.DatetimeIndex) -> bool:
    """At most one row a month, always within four days of the same day of the month."""
    spread = min(np.ptp(index.day), np.ptp(index.days_in_month - index.day))
    return bool(spread <= 4 and _get_distances(index, "month").min() >= 1)
