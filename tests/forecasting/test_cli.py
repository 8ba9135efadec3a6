import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.forecasting.samples import TINY_FLAGS, make_waves, train_tiny_model
from tsfast.cli import main
from tsfast.forecasting import Run, evaluate, read_series
from tsfast.forecasting.training.protocol import prepare_training
from tsfast.forecasting.training.trainer import compute_scores
from tsfast.forecasting.training.workers import Workers

TRAIN = ["train", "data.csv", "--out", "run", "--device", "cpu", *TINY_FLAGS]
FORECAST = ["forecast", "run", "data.csv", "--device", "cpu"]
EVALUATE = ["evaluate", *FORECAST[1:]]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_waves().to_csv("data.csv", sep=";", decimal=",")


def read_metrics():
    return json.loads(Path("run/metrics.json").read_text())


@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_train_and_forecast_match_the_python_api(capsys, model):
    run = train_tiny_model(make_waves(), model=model, mix=False)
    assert main([*TRAIN, "--model", model, "--no-mix"]) == 0
    printed = capsys.readouterr()
    assert "epoch 1/1" in printed.err
    for key in ("mse", "mae", "baseline_mse", "baseline_mae", "seasonal_mse", "seasonal_mae"):
        assert read_metrics()[key] == run.metrics[key]
        assert f"{run.metrics[key]:.4f}" in printed.out

    assert main([*FORECAST, "--out", "next.csv", "--plot"]) == 0
    assert read_series("next.csv").equals(run.forecast(make_waves()))
    assert Path("next.png").read_bytes().startswith(b"\x89PNG")
    assert main(FORECAST) == 0
    assert capsys.readouterr().out == Path("next.csv").read_text()


def test_formula_like_names_are_escaped():
    make_waves().set_axis(["=1+1", "-5 °C, or less", "plain"], axis=1).rename_axis("@time").to_csv("data.csv")
    assert main(TRAIN) == main([*FORECAST, "--out", "next.csv"]) == 0
    header = next(csv.reader(Path("next.csv").read_text("utf-8-sig").splitlines()))
    assert header == ["'@time", "'=1+1", "'-5 °C, or less", "plain"]
    assert main([*EVALUATE, "--out", "all.csv", "--errors", "errors.csv"]) == 0
    for name in ("all.csv", "errors.csv"):
        assert list(pd.read_csv(name)["series"].unique()) == header[1:]


def test_evaluate_command_matches_the_python_api(capsys):
    result = evaluate(train_tiny_model(make_waves(), out="run"), make_waves(), start="2024-01-03", stride=2, season=8)
    flags = "--start 2024-01-03 --stride 2 --season 8 --out all.csv --errors errors.csv --plot"
    assert main([*EVALUATE, *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert all(f"{error:#.4g}" in printed for error in result.by_column.loc["load", ["mae", "rmse", "last_season_mae"]])
    saved = pd.read_csv("all.csv", parse_dates=["time", "cutoff"], dtype={"series": "category"})
    pd.testing.assert_frame_equal(saved, result.predictions(), check_categorical=False, check_dtype=False)
    pd.testing.assert_frame_equal(pd.read_csv("errors.csv", index_col=[0, 1]), result.by_step)
    assert Path("all.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", ["--model informer", "--features S", "--columns price --columns load"])
def test_repeated_flags_accumulate(flags):
    assert main([*TRAIN, "--target", "price", "--target", "load", *flags.split()]) == 0
    assert list(Run.load("run").forecast(make_waves())) == ["price", "load"]


@pytest.mark.parametrize(("flag", "code", "kept"), [("0", 0, False), ("-5.5", -5.5, False), ("none", -9999, True)])
def test_run_stores_missing_codes(flag, code, kept):
    table = make_waves()
    table.iloc[115, 0] = code
    table.to_csv("data.csv")
    assert main([*TRAIN, "--missing", flag]) == main([*FORECAST, "--out", "next.csv"]) == 0
    expected = Run.load("run").forecast(table if kept else table.mask(table == code), missing=[])
    assert read_series("next.csv", missing=[]).equals(expected)


DAYS = make_waves(freq="D").rename_axis("day")
AMBIGUOUS_FILES = {
    "--decimal ,": (DAYS[["load"]] / 200).to_csv(float_format="%.3f"),
    "--time-column day": DAYS.set_index(DAYS.index.shift(-2).rename("ordered")).assign(day=DAYS.index).to_csv(),
    "--date-format %j/%Y --separator ~": DAYS.to_csv(sep="~", date_format="%j/%Y"),
    "--duplicates last": pd.concat([DAYS, DAYS[-1:] + 1]).to_csv(),
}


@pytest.mark.parametrize("flags", AMBIGUOUS_FILES)
def test_run_and_its_descendants_reuse_the_reading_flags(capsys, flags):
    Path("data.csv").write_text(AMBIGUOUS_FILES[flags])
    assert main([*TRAIN, *flags.split()]) == 0
    assert main([*TRAIN, "--init", "run", "--epochs", "0", "--out", "child"]) == 0
    assert "repeat last value" in capsys.readouterr().out
    assert main([*FORECAST, *flags.split()]) == 0
    expected = capsys.readouterr().out
    assert expected.splitlines()[1].startswith("2024-04-30,")
    for directory in ("run", "child"):
        assert main(["forecast", directory, *FORECAST[2:]]) == 0
        assert capsys.readouterr().out == expected


def test_stored_reading_flag_is_named_in_errors_and_can_be_overridden(capsys):
    assert main([*TRAIN, "--decimal", ","]) == 0
    make_waves().to_csv("data.csv")
    assert main(FORECAST) == 1
    assert "the run's --decimal ','" in capsys.readouterr().err
    assert main([*FORECAST, "--decimal", "."]) == 0


def test_detected_format_resolves_an_ambiguous_later_file():
    csv_options = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y %H:%M"}
    make_waves(400).to_csv("data.csv", **csv_options)
    assert main(TRAIN) == 0
    run, recent = Run.load("run"), make_waves(48).round(0) + 100.125
    recent["load"] -= 900
    recent.to_csv("same.csv", **csv_options)
    recent.to_csv("other.csv")
    for name in ("same.csv", "other.csv"):
        assert run.read_series(name).equals(recent)


@pytest.mark.parametrize("training_rows", [80, 160], ids=["winter", "both"])
def test_local_opening_hours_continue_across_a_clock_change(capsys, training_rows):
    table = make_waves(160).set_axis(pd.date_range("2024-02-26 09:00", periods=160, freq="bh", name="date"))
    table = table.tz_localize("America/New_York")
    table[:training_rows].to_csv("data.csv")
    assert main(TRAIN) == 0
    table.to_csv("data.csv")
    assert main([*FORECAST, "--out", "next.csv"]) == 0
    assert read_series("next.csv").index[0] == pd.Timestamp("2024-03-25 13:00Z")
    assert read_metrics()["season"] == 8
    assert "filled" not in capsys.readouterr().err


def test_time_zone_flag_gives_the_local_time_of_utc_timestamps():
    index = pd.date_range("2024-02-19 09:00", periods=120, freq="bh", name="date").tz_localize("America/New_York")
    make_waves().set_axis(index.tz_convert("UTC")).to_csv("data.csv")
    assert main([*TRAIN, "--time-zone", "America/New_York"]) == main([*FORECAST, "--out", "next.csv"]) == 0
    assert read_series("next.csv").index[0] == pd.Timestamp("2024-03-11 13:00Z")


def test_init_without_unlearned_test_rows_prints_no_score(capsys):
    train_tiny_model(make_waves(200), out="parent")
    assert main([*TRAIN, "--init", "parent"]) == 0
    assert "No test score" in capsys.readouterr().out
    assert read_metrics().keys() == Run.load("parent").metrics.keys()


def test_init_supplies_the_settings_that_no_flag_gives():
    earlier = train_tiny_model(make_waves(), model="informer", mix=False, target="wind", out="earlier")
    assert main(["train", "data.csv", "--out", "run", "--init", "earlier", "--epochs", "0", "--device", "cpu"]) == 0
    assert Run.load("run").forecast(make_waves()).equals(earlier.forecast(make_waves()))


def test_plot_without_a_path_does_not_overwrite():
    train_tiny_model(make_waves(), model="informer", out="run")
    Path("next.png").write_text("mine")
    assert main([*FORECAST, "--out", "next.csv", "--plot"]) == 0
    assert Path("next.png").read_text() == "mine"
    assert Path("next-2.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (TRAIN, "--overwrite"),
        (["train", "absent.csv", "--out", "other"], "absent.csv: No such file"),
        (["train", "data.csv", "--out", "other"], "found 120 rows"),
        ([*FORECAST, "--out", "data.csv"], "data.csv is an input"),
        ([*FORECAST, "--out", "run/run.json"], "is an input"),
        ([*FORECAST, "--out", "absent/next.csv"], "next.csv: No such file"),
        ([*FORECAST, "--out", "read-only.csv"], "read-only.csv: Permission denied"),
        ([*FORECAST, "--out", "next.csv", "--plot-columns", "rain"], "'rain' is missing"),
        ([*EVALUATE, "--out", "same.csv", "--errors", "same.csv"], "the same file"),
        ([*EVALUATE, "--start", "01/02/2024"], "--start must be a time such as"),
        ([*EVALUATE, "--start", "2030-01-01"], "the latest start is 2024-01-05 20:00"),
        ([*EVALUATE, "--stride", "0"], "--stride"),
        (["export", "run", "run/run.json"], "is an input"),
        ([*FORECAST, "--time-zone", "Mars/Olympus"], "--time-zone must be"),
        ([*FORECAST, "--encoding", "morse"], "--encoding morse"),
    ],
)
def test_errors_print_one_line_and_modify_no_file(capsys, argv, message):
    def read_files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    train_tiny_model(make_waves(), out="run")
    Path("read-only.csv").touch(0o444)
    before = read_files()
    assert main(argv) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert read_files() == before


@pytest.mark.parametrize("command", ["train", "evaluate", "forecast", "export", "demo"])
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: tsfast {command}" in capsys.readouterr().out


def test_missing_extra_gives_the_install_command(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "tsfast.forecasting")
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert main(TRAIN) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "pandas" in line
    assert 'pip install ".[forecast]"' in line


def run_torchrun(*flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    process = subprocess.run(
        [sys.executable, "-m", *launch, "-m", "--", "tsfast", *TRAIN, *flags],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("repeat last value") == 1


@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_two_processes_score_the_model_that_they_save(model):
    run_torchrun("--model", model, "--batch-size", "5")
    run = Run.load("run")
    _, (_, _, test) = prepare_training(make_waves(), run.settings, torch.device("cpu"))
    assert read_metrics()["mse"] == pytest.approx(compute_scores(run, test, Workers()).mse, rel=1e-6)


def test_two_processes_take_the_same_steps_as_one():
    """Without dropout, sampling and batch norm, nothing may depend on how a batch is divided, even unevenly."""
    flags = "--model informer --attn full --no-distil --dropout 0 --batch-size 7 --learning-rate 0.01 --epochs 2"
    run_torchrun(*flags.split())
    assert main([*TRAIN, *flags.split(), "--out", "alone"]) == 0
    distributed, single = Run.load("run"), Run.load("alone")
    for key in ("mse", "mae", "baseline_mse", "windows"):
        assert distributed.metrics[key] == pytest.approx(single.metrics[key], rel=1e-4)
    pd.testing.assert_frame_equal(
        distributed.forecast(make_waves()), single.forecast(make_waves()), rtol=1e-4, atol=1e-4
    )
