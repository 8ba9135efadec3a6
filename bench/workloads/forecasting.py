"""Reading, training and forecasting on a generated hourly file, ten times the size of ETTh1."""

import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.cases import FORECASTING_PACKAGES, Case
from tsfast.benchmarking.workload import Workload, require_close, require_finite
from tsfast.testing import stock

_ROW_COUNT, _SERIES_COUNT = 174_200, 7


class _GeneratedFile(NamedTuple):
    table: Any
    path: Path
    directory: object  # deleted when it is garbage collected


def generate_table(row_count: int, series_count: int) -> Any:
    """Noisy daily sine waves, as a DataFrame with an hourly index."""
    import pandas as pd

    days = np.arange(row_count)[:, None] / 24 + np.arange(series_count) / series_count
    values = 10 + 5 * np.sin(2 * np.pi * days) + np.random.default_rng(0).normal(size=days.shape)
    index = pd.date_range("2000-01-01", periods=row_count, freq="h", name="date")
    return pd.DataFrame(values, index).add_prefix("series")


@functools.cache
def _generate_file(row_count: int) -> _GeneratedFile:
    table, directory = generate_table(row_count, _SERIES_COUNT), tempfile.TemporaryDirectory()
    path = Path(directory.name, "series.csv")
    table.to_csv(path)
    return _GeneratedFile(table, path, directory)


def _to_tensor(table: Any) -> torch.Tensor:
    return torch.tensor(table.to_numpy())


def build_workload(case: Case, device: torch.device) -> Workload:
    stock.require_packages(*FORECASTING_PACKAGES)
    from tsfast.forecasting import Settings, read_series
    from tsfast.forecasting.training.protocol import prepare_training
    from tsfast.forecasting.training.trainer import Trainer
    from tsfast.forecasting.training.workers import Workers

    table, path, _ = _generate_file(500 if case.is_tiny else _ROW_COUNT)
    if case.name == "read":
        return Workload(
            read_series,
            lambda _: (path,),
            lambda: require_close([_to_tensor(read_series(path))], [_to_tensor(table)], 1e-12),
        )

    widths: dict[str, Any] = {"d_model": 16, "n_heads": 2, "d_ff": 32} if case.is_tiny else {}
    model = "informer" if case.name.startswith("informer") else "autoformer"
    settings = Settings(model=model, seq_len=case.length, pred_len=case.horizon, batch_size=case.batch, **widths)
    run, (windows, *_) = prepare_training(table, settings, device)
    if case.name.endswith("forecast"):
        return Workload(run.forecast, lambda _: (table,), lambda: require_finite([_to_tensor(run.forecast(table))]))

    def sample_indices(seed: int) -> tuple[torch.Tensor]:
        torch.manual_seed(seed)
        return (torch.randint(len(windows), (case.batch,), device=device),)

    if case.name == "load_batch":
        return Workload(windows.__getitem__, sample_indices, lambda: None)
    return Workload(Trainer(run, windows, Workers()).train_step, sample_indices, lambda: None)
