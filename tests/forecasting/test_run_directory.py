"""Locking, permissions and format versions of the run directory."""

import json
import stat
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.forecasting.samples import make_waves, train_tiny_model
from tsfast.forecasting import InputError, Run, evaluate, read_series, train
from tsfast.forecasting.io.atomic_files import write_atomically
from tsfast.forecasting.training.trainer import Trainer

# Runs that users may have kept, with their inputs and forecasts. Never regenerate them.
FIXTURES = Path(__file__).parent / "stored"


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("overwrite", [False, True])
def test_second_writer_is_rejected_during_training(tmp_path, monkeypatch, overwrite):
    other, epoch = train_tiny_model(make_waves(), model="informer"), Trainer.train_epoch

    def train_epoch_with_other_writers(self, number, progress):
        with pytest.raises(InputError, match="another training"):
            train_tiny_model(make_waves(), out=tmp_path, overwrite=overwrite)
        with pytest.raises(InputError, match="another training"):
            other.save(tmp_path, overwrite=overwrite)
        return epoch(self, number, progress)

    monkeypatch.setattr(Trainer, "train_epoch", train_epoch_with_other_writers)
    run = train_tiny_model(make_waves(), out=tmp_path, epochs=2)
    assert Run.load(tmp_path).metrics == run.metrics


def test_lock_is_released_when_its_process_is_killed(tmp_path):
    run = train_tiny_model(make_waves())
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / ".lock"], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="another training"):
            run.save(tmp_path)
        holder.kill()
    run.save(tmp_path)
    assert Run.load(tmp_path).metrics == run.metrics


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o666])
def test_replaced_file_keeps_its_mode(tmp_path, permissions):
    (path := tmp_path / "out.csv").touch()
    path.chmod(permissions)
    write_atomically(path, b"new")
    assert (path.read_bytes(), get_mode(path)) == (b"new", permissions)


def test_overwrite_keeps_permissions_and_rejects_a_read_only_run(tmp_path):
    train_tiny_model(make_waves(), out=tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    run = train_tiny_model(make_waves(), out=tmp_path, overwrite=True, seed=1)
    assert {get_mode(path) for path in tmp_path.glob("[!.]*")} == {0o600}
    (tmp_path / "run.json").chmod(0o400)
    with pytest.raises(PermissionError):
        train_tiny_model(make_waves(), out=tmp_path, overwrite=True)
    assert Run.load(tmp_path).metrics == run.metrics


@pytest.mark.parametrize(
    ("name", "history_file"),
    [
        ("autoformer-v1", "history.csv"),
        ("informer-v1", "history.csv"),
        ("informer-v2", "history-v2.csv"),  # two targets, opening hours and a missing-value code
        ("informer-v3", "history-v3.csv"),  # reading options, a time zone and two learned ranges
    ],
)
def test_stored_run_forecasts_the_same_and_keeps_every_field_when_saved_again(tmp_path, name, history_file):
    Run.load(FIXTURES / name).save(tmp_path)
    expected = read_series(FIXTURES / f"{name}.csv")
    for run in (Run.load(FIXTURES / name), Run.load(tmp_path)):
        forecast = run.forecast(run.read_series(FIXTURES / history_file))
        pd.testing.assert_frame_equal(forecast, expected, rtol=1e-6, atol=1e-5, check_freq=False)

    for file in ("run.json", "metrics.json"):
        original, saved = (json.loads((directory / file).read_text()) for directory in (FIXTURES / name, tmp_path))
        for key in original.keys() - {"format_version"}:
            if isinstance(original[key], dict):
                assert original[key].items() <= saved[key].items()
            else:
                assert original[key] == saved[key]


def test_version_1_run_warns_that_its_learned_rows_are_unknown(caplog):
    run, table = Run.load(FIXTURES / "informer-v1"), make_waves()
    assert evaluate(run, table).starts[0] == run.settings.seq_len
    assert "so all are scored" in caplog.text
    train(table, init=run, epochs=0, device="cpu")
    assert "scores may include them" in caplog.text


def test_version_2_run_has_learned_every_row_up_to_its_recorded_time():
    run = Run.load(FIXTURES / "informer-v2")
    assert run.learned_ranges == [(None, "2024-01-16 16:00:00")]
    table = make_waves(120, "bh")
    assert evaluate(run, table).predictions()["time"].min() == pd.Timestamp("2024-01-17 09:00")
