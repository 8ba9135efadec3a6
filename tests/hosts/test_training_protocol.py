"""`train` against the whole of thuml/Autoformer's `run.py`: reading, scaling, marks, schedule, stopping and scores."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.forecasting.samples import make_waves
from tests.hosts.support import get_checkout
from tsfast.forecasting import read_series, train
from tsfast.testing.examples import use_checkout

AUTHORS_SEED = 2021
SHARED = {"seq_len": 32, "label_len": 16, "pred_len": 13, "d_model": 16, "n_heads": 2, "d_ff": 24, "factor": 3}
SHARED |= {"batch_size": 16, "learning_rate": 1e-3, "dropout": 0}  # the two draw dropout masks differently


class ShuffledSampler:
    """The order in which `train` takes its windows."""

    def __init__(self, size):
        self.size, self.generator = size, torch.Generator().manual_seed(AUTHORS_SEED)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(torch.randperm(self.size, generator=self.generator).tolist())


def create_loader(windows, batch_size, shuffle, num_workers, drop_last):
    return DataLoader(
        windows, batch_size, sampler=ShuffledSampler(len(windows)) if shuffle else None, drop_last=drop_last
    )


def test_training_gives_the_authors_losses_and_scores(tmp_path, monkeypatch, capsys):
    directory = get_checkout("Autoformer")
    for package in ("sklearn", "reformer_pytorch"):
        pytest.importorskip(package)
    table = make_waves(600)  # 48 validation windows: the authors drop a partial batch of them
    table.to_csv(tmp_path / "site.csv")
    channels = dict.fromkeys(("enc_in", "dec_in", "c_out"), table.shape[1])
    flags = {**SHARED, **channels, "train_epochs": 5, "itr": 1, "is_training": 1, "model_id": "site"}
    flags |= {"model": "Autoformer", "data": "custom", "root_path": tmp_path, "data_path": "site.csv"}
    flags |= {"target": table.columns[-1]}

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "argv", ["run.py", *(f"--{name}={value}" for name, value in flags.items())])
    monkeypatch.setattr(np, "Inf", np.inf, raising=False)  # gone in NumPy 2
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with use_checkout(directory):
        monkeypatch.setattr("data_provider.data_factory.DataLoader", create_loader)
        runpy.run_path(str(directory / "run.py"), run_name="__main__")
    printed = capsys.readouterr().out

    metrics = train(read_series("site.csv"), **SHARED, epochs=5, seed=AUTHORS_SEED, device="cpu").metrics
    for actual_value, pattern in [
        ([epoch["train_loss"] for epoch in metrics["history"]], r"Train Loss: (\S+)"),
        ([epoch["validation_loss"] for epoch in metrics["history"]], r"Vali Loss: (\S+)"),
        ([metrics["mse"], metrics["mae"]], r"m[sa]e:([\d.]+)"),
    ]:
        assert actual_value == pytest.approx([float(number) for number in re.findall(pattern, printed)], rel=1e-4)
