"""Series that pause at night or on some days, as prices do while the exchange is closed.

A week is divided into slots of one time step, numbered from Monday 00:00. The series has rows only in open slots.
Every index here is in wall-clock time, without a time zone.
"""

import numpy as np
import pandas as pd

type OpeningHours = tuple[tuple[int, int], ...]  # the start and stop of each range of open slots

SECONDS_PER_DAY = 86400
MAX_OUTLIER_FRACTION = 0.1  # of all rows
_EPOCH_MONDAY = pd.Timestamp("2001-01-01")
_EARLY_TOLERANCE = 0.15  # the fraction of a slot by which a timestamp may precede it
_MAX_OUTLIER_FREQUENCY = 0.2  # of a slot, relative to the median slot
_MIN_DAYS = 3
_MIN_WEEKS = 4


def _get_slots(index: pd.DatetimeIndex, step_seconds: float) -> tuple[np.ndarray, int]:
    """Each timestamp's slot number since `_EPOCH_MONDAY`, and the number of slots in a week."""
    seconds = (index - _EPOCH_MONDAY).total_seconds().to_numpy()
    tolerance = _EARLY_TOLERANCE if step_seconds < SECONDS_PER_DAY else 0
    return np.floor(seconds / step_seconds + tolerance).astype(np.int64), round(7 * SECONDS_PER_DAY / step_seconds)


def drop_outliers(index: pd.DatetimeIndex, step_seconds: float) -> pd.DatetimeIndex:
    """Remove the timestamps in slots that rarely have a row, such as two Sundays in a year of trading days.

    A slot with a row in most of the last `_MIN_WEEKS` weeks is a change of schedule, and is kept.
    """
    slots, slots_per_week = _get_slots(index, step_seconds)
    week_slots = slots % slots_per_week
    counts = np.bincount(week_slots)[week_slots]
    recent_slots = week_slots[slots > slots[-1] - _MIN_WEEKS * slots_per_week]
    recent_counts = np.bincount(recent_slots, minlength=slots_per_week)[week_slots]
    is_outlier = (counts <= _MAX_OUTLIER_FREQUENCY * np.median(counts)) & (2 * recent_counts <= _MIN_WEEKS)
    return index[~is_outlier] if is_outlier.mean() <= MAX_OUTLIER_FRACTION else index


def find_opening_hours(index: pd.DatetimeIndex, step_seconds: float) -> OpeningHours:
    """The slots that have rows, if the other slots account for most gaps. Otherwise empty: the series never closes."""
    slots, slots_per_week = _get_slots(index, step_seconds)
    slots_per_day, slot_count = slots_per_week // 7, slots[-1] - slots[0] + 1
    days = slots // slots_per_day
    if len(np.unique(days)) < _MIN_DAYS:
        return ()
    is_open = np.zeros((7, slots_per_day), dtype=bool)
    is_open.flat[slots % slots_per_week] = True
    if slot_count < _MIN_WEEKS * slots_per_week:
        # With so few weeks, all days share their hours, and only a weekend day that was skipped counts as closed.
        weekdays = np.arange(days[0], days[-1] + 1) % 7
        is_closed_day = np.isin(np.arange(7), weekdays[weekdays >= 5]) & ~is_open.any(axis=1)
        is_open = ~is_closed_day[:, None] & is_open.any(axis=0)
    edges = np.flatnonzero(np.diff(is_open.ravel(), prepend=False, append=False))
    hours = tuple(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
    positions = get_open_positions(index, step_seconds, hours)
    open_gap_count = positions[-1] - positions[0] + 1 - len(index)
    return hours if 0 <= 2 * open_gap_count < slot_count - len(index) else ()


def list_open_slots(hours: OpeningHours) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in hours])


def is_in_open_slot(index: pd.DatetimeIndex, step_seconds: float, hours: OpeningHours) -> np.ndarray:
    slots, slots_per_week = _get_slots(index, step_seconds)
    return np.isin(slots % slots_per_week, list_open_slots(hours))


def get_open_positions(index: pd.DatetimeIndex, step_seconds: float, hours: OpeningHours) -> np.ndarray:
    """Each timestamp's slot number when only open slots are counted."""
    weeks, week_slots = np.divmod(*_get_slots(index, step_seconds))
    open_slots = list_open_slots(hours)
    return weeks * len(open_slots) + np.searchsorted(open_slots, week_slots)


def advance_open_slots(
    starts: pd.DatetimeIndex, step_counts: np.ndarray, step_seconds: float, hours: OpeningHours
) -> pd.DatetimeIndex:
    """The timestamps that lie `step_counts` open slots after `starts`."""
    slots, slots_per_week = _get_slots(starts, step_seconds)
    open_slots = list_open_slots(hours)
    weeks, ranks = np.divmod(get_open_positions(starts, step_seconds, hours) + step_counts, len(open_slots))
    slot_distances = weeks * slots_per_week + open_slots[ranks] - slots
    return starts + pd.to_timedelta(slot_distances * step_seconds, unit="s").round("us")
