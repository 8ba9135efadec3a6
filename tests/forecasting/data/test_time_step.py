import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsfast.forecasting import InputError
from tsfast.forecasting.data.grid import align_to_grid
from tsfast.forecasting.data.time_features import compute_time_features
from tsfast.forecasting.data.time_step import TimeStep

STEPS = {
    "250ms": ("0.25 seconds", "s"),
    "s": ("1 second", "s"),
    "15min": ("15 minutes", "t"),
    "h": ("1 hour", "h"),
    "D": ("1 day", "d"),
    "B": ("1 business day", "b"),
    "W-TUE": ("1 week", "w"),
    "4W": ("4 weeks", "w"),
    "MS": ("1 month", "m"),
    "ME": ("1 month", "m"),
    "BME": ("1 month", "m"),
    "BMS": ("1 month", "m"),
    "QE": ("3 months", "m"),
    "YS": ("12 months", "m"),
}


@pytest.mark.parametrize("freq", STEPS)
@given(day=st.integers(0, 3000), gaps=st.sets(st.integers(1, 38), max_size=8))
def test_gaps_and_the_future_follow_the_calendar(freq, day, gaps):
    full_index = pd.date_range(pd.Timestamp("2015-01-01") + pd.Timedelta(days=day), periods=55, freq=freq)
    index = full_index[:40].delete(list(gaps))
    step = TimeStep.infer(index)
    assert (str(step), step.freq) == STEPS[freq]
    assert list(step.complete_index(index)) == list(full_index[:40])
    assert list(step.make_future_index(index, 15)) == list(full_index[40:])


OPEN = {
    "exchange": ("30min", 13, lambda t: (t.day_of_week < 5) & (t.hour * 60 + t.minute >= 570) & (t.hour < 16)),
    "lunch break": ("h", 6, lambda t: (t.day_of_week < 5) & t.hour.isin([9, 10, 11, 13, 14, 15])),
    "daylight": ("h", 12, lambda t: (t.hour >= 6) & (t.hour < 18)),
    "short Saturday": ("h", 8, lambda t: (t.hour >= 9) & (t.hour < np.array([17] * 5 + [12, 0])[t.day_of_week])),
    "closed on Sunday": ("D", 6, lambda t: t.day_of_week < 6),
}


@pytest.mark.parametrize("kind", OPEN)
@given(day=st.integers(0, 3000), gaps=st.sets(st.integers(1, 25), max_size=2))
def test_only_the_hours_and_days_that_occur_are_filled_and_forecast(kind, day, gaps):
    freq, season, is_open = OPEN[kind]
    start = pd.Timestamp("2015-01-01") + pd.Timedelta(days=day)
    full_index = pd.date_range(start, start + pd.Timedelta(weeks=10), freq=freq)
    full_index = full_index[is_open(full_index)]
    index = full_index[:-15].delete(list(gaps))
    step = TimeStep.infer(index)
    assert step.complete_index(index).equals(full_index[:-15])
    assert step.make_future_index(index, 15).equals(full_index[-15:])
    assert step.season == season


def test_opening_hours_are_inferred_from_six_days():
    full_index = pd.date_range("2021-05-03 09:00", periods=90, freq="bh")
    step = TimeStep.infer(full_index[:48])
    assert step.make_future_index(full_index[:48], 42).equals(full_index[48:])
    with pytest.raises(InputError, match="2021-05-03 17:00:00 is outside the hours"):
        step.complete_index(full_index.shift(1, "h"))


@pytest.mark.parametrize("freq", ["B", "bh"])
@given(weeks=st.sets(st.integers(0, 19), min_size=1, max_size=2), gaps=st.sets(st.integers(1, 90), max_size=6))
def test_rare_weekend_rows_are_dropped_and_do_not_change_the_calendar(freq, weeks, gaps):
    full_index = pd.date_range("2024-01-01", "2024-06-08", freq=freq)
    sundays = pd.DatetimeIndex([full_index[0] + pd.Timedelta(days=6 + 7 * week) for week in weeks])
    index = full_index[:-5].delete(list(gaps)).union(sundays)
    step = TimeStep.infer(index)
    grid = align_to_grid(pd.DataFrame({"price": 1.0}, index), step)
    assert grid.index.equals(full_index[:-5])
    assert step.make_future_index(grid.index, 5).equals(full_index[-5:])


def test_weekends_that_opened_recently_are_kept():
    index = pd.bdate_range("2024-01-01", "2024-09-01").union(pd.date_range("2024-09-01", "2024-09-30"))
    assert TimeStep.infer(index).is_open(index).all()


@pytest.mark.parametrize("schedule_zone", ["America/New_York", "UTC"])
@given(start_day=st.integers(0, 365), length=st.integers(100, 400))
def test_opening_hours_follow_their_own_zone_across_clock_changes(schedule_zone, start_day, length):
    start = pd.Timestamp("2024-01-01 09:00") + pd.Timedelta(days=start_day)
    full_index = pd.date_range(start, periods=length + 40, freq="bh").tz_localize(schedule_zone).tz_convert("UTC")
    index = full_index[:length]
    step = TimeStep.infer(index, "America/New_York")
    assert step.complete_index(index).equals(index)
    assert step.season == 8
    if schedule_zone != "UTC":  # without a clock change in `index`, local time is assumed
        assert step.make_future_index(index, 40).equals(full_index[length:])


def test_random_gaps_are_not_opening_hours():
    full_index = pd.date_range("2024-01-01", periods=24 * 30, freq="h")
    assert TimeStep.infer(full_index[np.random.default_rng(0).random(len(full_index)) < 0.6]) == TimeStep(
        "second", 3600
    )


@pytest.mark.parametrize(
    ("freq", "season"), [("15min", 96), ("h", 24), ("D", 7), ("B", 5), ("W", 52), ("MS", 12), ("QS", 4), ("YS", None)]
)
def test_season_follows_from_the_step(freq, season):
    assert TimeStep.infer(pd.date_range("2000-01-01", periods=40, freq=freq)).season == season


def test_day_of_month_is_kept_after_february():
    index = pd.DatetimeIndex(["2022-11-30", "2022-12-30", "2023-01-30", "2023-02-28"])
    assert list(TimeStep.infer(index).make_future_index(index, 2).strftime("%m-%d")) == ["03-30", "04-30"]


def test_hourly_step_continues_across_a_clock_change():
    full_index = pd.date_range("2024-03-30 12:00", periods=30, freq="h", tz="Europe/Berlin")
    assert list(TimeStep.infer(full_index[:10]).make_future_index(full_index[:10], 20)) == list(full_index[10:])


def test_timestamp_jitter_is_tolerated():
    index = pd.date_range("2024-01-01", periods=20, freq="min") + pd.to_timedelta([0, 0, 0, 1, 0] * 4, unit="s")
    assert TimeStep.infer(index) == TimeStep("second", 60)
    assert TimeStep.infer(index).complete_index(index).equals(index)


@pytest.mark.parametrize(
    ("index", "gap", "future"), [([10, 15, 25, 30], 20, [35, 40]), ([0.0, 0.1, 0.2, 0.4], 0.3, [0.5, 0.6])]
)
def test_numeric_time(index, gap, future):
    step = TimeStep.infer(index := pd.Index(index))
    assert list(step.complete_index(index)) == sorted([*index, gap])
    assert list(step.make_future_index(index, 2)) == future
    assert step.make_future_index(index, 2).dtype == index.dtype


@pytest.mark.parametrize(
    ("outlier", "message"), [("2024-01-01 05:30", "followed by 2024-01-01 05:30"), ("2204-01-01", "too sparse")]
)
def test_irregular_timestamp_is_reported(outlier, message):
    index = pd.date_range("2024-01-01", periods=20, freq="h").union([pd.Timestamp(outlier)])
    with pytest.raises(InputError, match=message):
        TimeStep.infer(index).complete_index(index)


HOURLY = [13 / 23, 3 / 6, 28 / 30, 59 / 365]


@pytest.mark.parametrize(
    ("freq", "features"),
    [
        ("s", [20 / 59, 47 / 59, *HOURLY]),
        ("t", [47 / 59, *HOURLY]),
        ("h", HOURLY),
        ("d", HOURLY[1:]),
        ("b", HOURLY[1:]),
        ("w", [28 / 30, 8 / 52]),
        ("m", [1 / 11]),
    ],
)
def test_time_features_match_upstream(freq, features):
    thursday = pd.DatetimeIndex(["2024-02-29 13:47:20"])
    np.testing.assert_allclose(compute_time_features(thursday, "timeF", freq)[0], np.array(features) - 0.5, atol=1e-7)
    assert compute_time_features(thursday, "fixed", freq)[0].tolist() == [2, 29, 3, 13] + [3] * (freq == "t")
