import numpy as np
import pandas as pd
import pytest

from tests.forecasting.samples import make_waves, train_tiny_model
from tsfast.forecasting import InputError, evaluate
from tsfast.forecasting.plots import plot_evaluation


@pytest.fixture(scope="module")
def run():
    return train_tiny_model(make_waves(), target=["price", "load"], batch_size=4)


@pytest.mark.parametrize("season", [3, 24])
def test_back_test_matches_a_forecast_from_each_cutoff(run, season):
    table = (make_waves(60) + 1).shift(1000, "h")
    table.iloc[40, 0] = np.nan
    result = evaluate(run, table, stride=3, season=season)
    rows = []
    for first in range(16, 57, 3):
        past = table[:first].ffill()
        for step, (time, forecast) in enumerate(run.forecast(past).iterrows()):
            for name, value in forecast.items():
                back = season - step % season
                repeats = past[name].iloc[-1], past[name].iloc[-back if back <= first else -1]
                rows.append((time, past.index[-1], step + 1, name, value, table.at[time, name], *repeats))
    predictions = result.predictions()
    expected = pd.DataFrame(rows, columns=[*predictions, "last_value_", "last_season_"])
    pd.testing.assert_frame_equal(predictions.astype({"series": str}), expected[list(predictions)], rtol=1e-6)

    for actual, keys in [(result.by_column, ["series"]), (result.by_step, ["series", "step"])]:
        for prefix in ("", "last_value_", "last_season_"):
            errors = (expected[prefix or "forecast"] - expected["actual"]).abs()
            means = expected.assign(mae=errors, mse=errors**2).groupby(keys)[["mae", "mse"]].mean().loc[actual.index]
            np.testing.assert_allclose(actual[prefix + "mae"], means["mae"], rtol=1e-5)
            np.testing.assert_allclose(actual[prefix + "rmse"] ** 2, means["mse"], rtol=1e-5)


def test_training_table_is_scored_on_the_test_split(run):
    result = evaluate(run, make_waves())
    scaled = result.by_column.div(pd.Series(run.scaler.std), axis=0).mean()
    assert len(result.starts) == run.metrics["windows"]
    for actual, key in [("mae", "mae"), ("last_value_mae", "baseline_mae"), ("last_season_mae", "seasonal_mae")]:
        assert scaled[actual] == pytest.approx(run.metrics[key], rel=1e-5)


def test_learned_rows_are_scored_only_on_request(run, caplog):
    with pytest.raises(InputError, match=r"learned from times up to 2024-01-04 23:00.*--start"):
        evaluate(run, make_waves(99))
    assert evaluate(run, make_waves(), start="2024-01-02").predictions()["time"][0] == pd.Timestamp("2024-01-02")
    assert "learned from 72 of the scored rows" in caplog.text


def test_rows_before_the_learned_range_are_scored(run):
    result = evaluate(run, make_waves(60).shift(-40, "h"))
    assert (result.starts[0], result.starts[-1]) == (16, 36)


def test_forecasts_from_stale_values_are_blank_and_not_scored(run):
    table = make_waves()
    table.iloc[80:105, 0] = np.nan
    result = evaluate(run, table)
    predictions = result.predictions().query("series == 'load'")
    assert predictions["forecast"].isna().equals(predictions["cutoff"] < table.index[105])
    errors = (predictions["forecast"] - predictions["actual"]).abs()
    assert result.by_column.at["load", "mae"] == pytest.approx(errors.mean())


def test_numeric_time_has_a_season_only_if_one_is_given():
    table = make_waves().reset_index(drop=True)
    plain, seasonal = train_tiny_model(table), train_tiny_model(table, season=8)
    assert plain.metrics["seasonal_mse"] is None
    assert "last_season_mae" not in evaluate(plain, table).by_column
    assert seasonal.metrics["seasonal_mse"] < 0.1 * seasonal.metrics["baseline_mse"]
    assert evaluate(seasonal, table, start="100").starts[0] == 100


def test_short_table_is_rejected(run):
    with pytest.raises(InputError, match=r"found 19 rows.*needs 20"):
        evaluate(run, make_waves(19))


def test_plot_draws_forecasts_and_actual_values(run):
    result = evaluate(run, make_waves())
    values, errors = plot_evaluation(run, result, ["load"]).axes
    actual, *forecasts = values.lines
    np.testing.assert_array_equal(actual.get_ydata(), make_waves()["load"][96:])
    for line, end in zip(forecasts, range(116, 95, -4), strict=True):
        expected = run.forecast(make_waves(120)[:end])["load"]
        assert list(line.get_xdata()) == list(expected.index)
        np.testing.assert_allclose(line.get_ydata(), expected, rtol=1e-6)
    np.testing.assert_array_equal(errors.lines[0].get_ydata(), result.by_step.loc["load", "mae"])
