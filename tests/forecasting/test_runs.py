import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.forecasting.samples import make_waves, train_tiny_model
from tsfast.forecasting import InputError, Run
from tsfast.forecasting.plots import plot_forecast


@pytest.fixture(scope="module")
def run():
    return train_tiny_model(make_waves())


@pytest.mark.parametrize("blank_count", [1, 4, 9])
def test_trailing_rows_without_a_target_are_forecast(blank_count):
    table = make_waves(120 + blank_count)
    table.iloc[120:, 0] = np.nan
    run = train_tiny_model(table, target="load")
    assert run.metrics["mse"] == train_tiny_model(table[:120], target="load").metrics["mse"]
    assert run.forecast(table).equals(run.forecast(table[:120]))


@pytest.mark.parametrize(("blank_count", "is_blank"), [(1, False), (8, False), (9, True), (80, True)])
def test_target_that_ends_early_does_not_move_the_forecast(run, caplog, blank_count, is_blank):
    table = make_waves()
    table.iloc[-blank_count:, 1] = np.nan
    forecast = run.forecast(table)
    expected = run.forecast(table.ffill())
    pd.testing.assert_frame_equal(forecast, expected.assign(wind=np.nan) if is_blank else expected)
    assert forecast.index[0] == make_waves(121).index[-1]
    assert f"'wind' (last value at {table.index[-blank_count - 1]})" in caplog.text


def test_column_without_any_value_is_left_blank(run, tmp_path):
    make_waves(16).assign(wind=np.nan).to_csv(tmp_path / "recent.csv")
    expected = run.forecast(make_waves(16).assign(wind=run.scaler.mean["wind"])).assign(wind=np.nan)
    pd.testing.assert_frame_equal(run.forecast(run.read_series(tmp_path / "recent.csv")), expected)


def test_forecast_continues_the_table(run):
    forecast = run.forecast(make_waves())
    assert list(forecast.index) == list(make_waves(124).index[120:])
    assert (forecast.index.name, list(forecast)) == ("date", ["load", "wind", "price"])
    assert ((forecast - make_waves().mean()).abs() < 6 * make_waves().std()).all(axis=None)


@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_numeric_time(tmp_path, model):
    table = make_waves().set_axis(np.arange(120) / 2)
    train_tiny_model(table, model=model, out=tmp_path, seq_len=np.int64(16), dropout=np.float32(0))
    assert list(Run.load(tmp_path).forecast(table).index) == [60, 60.5, 61, 61.5]


def test_columns_are_matched_by_name(run):
    other = make_waves()[["price", "load", "wind"]].rename(columns={"wind": "WIND"}).assign(note="text", late=np.nan)
    pd.testing.assert_frame_equal(run.forecast(other), run.forecast(make_waves()), check_exact=True)


def test_zone_of_a_table_does_not_change_the_forecast(run):
    utc = make_waves().tz_localize("UTC")
    tokyo = run.forecast(utc.tz_convert("Asia/Tokyo"))
    pd.testing.assert_frame_equal(tokyo, run.forecast(utc).tz_convert("Asia/Tokyo"), check_exact=True)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_waves().drop(columns="wind"), "'wind' is missing"),
        (make_waves(15), "found 15 rows, but this run needs 16"),
        (make_waves(freq="2h"), "should be 1 hour, but this table has 2 hours"),
        (make_waves(freq="15min"), "the time step is 1 hour"),
        (make_waves().reset_index(drop=True), "trained with dates as time, but this table has numbers"),
        (make_waves() * 1e300, "too large to compute with"),
    ],
)
def test_incompatible_table_is_rejected(run, table, message):
    with pytest.raises(InputError, match=message):
        run.forecast(table)


def test_trend_and_season_add_up(run):
    explanation = run.explain(make_waves())
    pd.testing.assert_frame_equal(explanation.trend + explanation.season, run.forecast(make_waves()), atol=1e-4, rtol=0)
    np.testing.assert_allclose(explanation.delays.groupby("layer")["weight"].sum(), [1] * 4, rtol=1e-5)


def test_plot_shows_the_data_and_keeps_names_as_text(tmp_path):
    name = r"US$ \frac{ per $"
    table = make_waves().rename(columns={"load": name})
    run = train_tiny_model(table)
    figure = plot_forecast(run, table, [name])
    figure.savefig(tmp_path / "plot.png")
    assert figure.axes[0].get_title("left") == name
    explanation = run.explain(table)
    drawn = [line.get_ydata() for axes in figure.axes[:2] for line in axes.lines]
    for line, values in zip(
        drawn, [table[-6:], run.forecast(table), explanation.trend, explanation.season], strict=True
    ):
        np.testing.assert_array_equal(line, values[name])
    assert [axes.get_title("left").splitlines()[0] for axes in figure.axes[2:]] == [
        "encoder layer 1",
        "encoder layer 2",
        "decoder layer 1, self-attention",
        "decoder layer 1, cross-attention",
    ]


@pytest.mark.parametrize(("pred_len", "freq"), [(1, "h"), (4, "MS"), (12, "bh")])
def test_forecast_fills_a_third_of_its_panel(pred_len, freq):
    table = make_waves(130, freq)
    axes = plot_forecast(train_tiny_model(table, model="informer", seq_len=48, pred_len=pred_len), table).axes[0]
    assert axes.patches[0].get_width() > np.ptp(axes.get_xlim()) / 3


def test_run_is_replaced_only_when_asked(run, tmp_path):
    run.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        train_tiny_model(make_waves(), model="informer", out=tmp_path)
    assert Run.load(tmp_path).metrics == run.metrics
    train_tiny_model(make_waves(), model="informer", out=tmp_path, overwrite=True)
    assert Run.load(tmp_path).settings.model == "informer"
    assert sorted(path.suffix for path in tmp_path.glob("[!.]*")) == [".json", ".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("finished_writes", [0, 1, 2])
def test_interrupted_save_leaves_a_complete_run(run, tmp_path, monkeypatch, finished_writes):
    run.save(tmp_path)
    new, writes = train_tiny_model(make_waves() + 5, model="informer"), []

    def interrupt_fsync(descriptor):
        if len(writes) == finished_writes:
            raise KeyboardInterrupt
        writes.append(descriptor)

    monkeypatch.setattr(os, "fsync", interrupt_fsync)
    with pytest.raises(KeyboardInterrupt):
        new.save(tmp_path, overwrite=True)
    kept, expected = Run.load(tmp_path), new if finished_writes == 2 else run
    pd.testing.assert_frame_equal(kept.forecast(make_waves()), expected.forecast(make_waves()), check_exact=True)
    assert kept.metrics in ({}, expected.metrics)
    assert not list(tmp_path.glob("*.partial"))


def edit_metadata(directory, **changes):
    path = directory / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_scaler(directory, part, value):
    scaler = json.loads((directory / "run.json").read_text())["scaler"]
    scaler[part]["wind"] = value
    edit_metadata(directory, scaler=scaler)


@pytest.mark.parametrize("content", ["", "{", "null", "[1]"])
def test_run_loads_without_readable_metrics(run, tmp_path, caplog, content):
    run.save(tmp_path)
    (tmp_path / "metrics.json").write_text(content)
    loaded = Run.load(tmp_path)
    assert loaded.metrics == {}
    assert loaded.forecast(make_waves()).equals(run.forecast(make_waves()))
    assert "metrics.json" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a run"),
        (lambda directory: edit_metadata(directory, format_version=4), "format version 4"),
        (lambda directory: edit_metadata(directory, columns=["load"]), "damaged"),
        (lambda directory: edit_metadata(directory, weights="../other.safetensors"), "damaged"),
        (lambda directory: edit_metadata(directory, scaler={"mean": {}, "std": {}}), "damaged"),
        (lambda directory: edit_scaler(directory, "std", "wide"), "damaged"),
        (lambda directory: edit_scaler(directory, "std", -1), "damaged"),
        (lambda directory: edit_scaler(directory, "mean", None), "damaged"),
        (lambda directory: edit_scaler(directory, "mean", float("nan")), "damaged"),
        (lambda directory: edit_metadata(directory, step={"unit": "second", "size": 0}), "damaged"),
        (lambda directory: edit_metadata(directory, file_format={"given": {"colour": 1}}), "damaged"),
        (lambda directory: edit_metadata(directory, learned_ranges=[["2024"]]), "damaged"),
        (lambda directory: (directory / "run.json").write_text("{"), "damaged"),
        (lambda directory: next(directory.glob("weights-*")).write_bytes(b"cut"), "damaged"),
    ],
)
def test_damaged_run_raises_input_error(run, tmp_path, damage, message):
    run.save(tmp_path / "run")
    damage(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        Run.load(tmp_path / "run")
