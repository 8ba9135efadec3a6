import json
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch

from tests.forecasting.samples import TINY_SETTINGS, make_waves, train_tiny_model
from tsfast.forecasting import InputError, Run, Settings
from tsfast.forecasting.training import protocol
from tsfast.forecasting.training.trainer import Scores, Trainer, compute_scores
from tsfast.forecasting.training.workers import Workers

MODELS = ["autoformer", "informer", "informer-stack"]


def compute_expected_scores(run, table):
    """The reference: forecast from each test row in turn, and compare with what was observed."""
    seq_len, pred_len = run.settings.seq_len, run.settings.pred_len
    std = table[: int(0.7 * len(table))].std(ddof=0)
    errors, baseline, seasonal = [], [], []
    for first in range(len(table) - int(0.2 * len(table)), len(table) - pred_len + 1):
        past = table[:first].ffill()[-seq_len:]
        forecast = run.forecast(past)
        actual = table[list(forecast)][first : first + pred_len]
        errors.append((forecast - actual) / std[list(forecast)])
        baseline.append((past.iloc[-1] - actual)[list(forecast)] / std[list(forecast)])
        seasonal.append((table.ffill().shift(24) - actual)[list(forecast)].loc[actual.index] / std[list(forecast)])
    means = [np.nanmean(loss(np.array(e))) for e in (errors, baseline, seasonal) for loss in (np.square, np.abs)]
    return {**dict(zip(Scores._fields, means, strict=True)), "windows": len(errors)}


@pytest.mark.parametrize(
    "options",
    [
        {"model": "autoformer", "batch_size": 8},
        {"model": "autoformer", "target": "load", "embed": "learned"},
        {"model": "informer", "batch_size": 1000, "embed": "fixed"},
        {"model": "informer", "target": "load", "attn": "full", "label_len": 0},
        {"model": "informer", "target": ["price", "load"]},
        {"model": "informer-stack", "features": "S", "measure": "exact", "s_layers": (2, 1)},
    ],
    ids=str,
)
def test_scores_cover_every_test_window_and_only_observed_targets(options):
    table = make_waves()
    table.iloc[[30, 100, 101, 118], 0] = np.nan
    table.iloc[110] = np.nan
    run = train_tiny_model(table.drop(table.index[110]), **options)
    expected = compute_expected_scores(run, table)
    assert {key: run.metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_scaling_sees_only_the_training_rows():
    table = make_waves()
    table[84:] += 1e3
    scaler = train_tiny_model(table, target="wind").scaler
    assert scaler.mean == pytest.approx(table[:84].mean().to_dict())
    assert scaler.std == pytest.approx(table[:84].std(ddof=0).to_dict())


def test_filling_uses_no_future_value_and_is_reported(caplog):
    table = make_waves(122)
    table.iloc[:2, 1] = np.nan
    table.iloc[30, 0] = np.nan
    run, (windows, _, _) = protocol.prepare_training(
        table.drop(table.index[31]), Settings(**TINY_SETTINGS), torch.device("cpu")
    )
    assert "filled 6 missing values" in caplog.text
    assert windows.history[0, :2, 1].tolist() == [0, 0]  # the training mean
    load = windows.targets[13, :, 0] * run.scaler.std["load"] + run.scaler.mean["load"]
    assert load.tolist() == pytest.approx(table["load"].iloc[[29, 29, 29, 32]].tolist())
    assert windows.observed[13, :, 0].tolist() == [True, False, False, True]


@pytest.mark.parametrize("target", [None, "load"])
def test_column_that_starts_late_drops_no_rows(caplog, target):
    table = make_waves()
    table.iloc[:60, 1] = np.nan
    table.iloc[:90, 2] = np.nan
    run, splits = protocol.prepare_training(table, Settings(**TINY_SETTINGS, target=target), torch.device("cpu"))
    assert len(splits.train) == 84 - 16 - 4 + 1
    assert sorted(run.columns) == ["load", "wind"]
    assert re.search("no value in the training rows.*'price'", caplog.text)


def test_training_loss_leaves_out_filled_targets():
    table = make_waves()
    table.iloc[17, 0] = np.nan
    run, (windows, _, _) = protocol.prepare_training(table, Settings(**TINY_SETTINGS, dropout=0), torch.device("cpu"))
    batch = windows[indices := torch.arange(3)]
    expected = (run.model(*batch.inputs) - batch.targets)[batch.observed].square().mean()
    torch.testing.assert_close(Trainer(run, windows, Workers()).train_step(indices), expected)


@pytest.mark.parametrize("model", MODELS)
def test_constant_column_and_a_tiny_validation_set(model):
    table = make_waves(40).assign(flat=0.001)
    run = train_tiny_model(table, model=model)
    assert math.isfinite(run.metrics["mse"])
    assert run.forecast(table)["flat"].tolist() == [0.001] * 4


@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_learning_beats_the_baseline_on_cycles(model):
    metrics = train_tiny_model(
        make_waves(300), model=model, d_model=16, epochs=8, learning_rate=1e-2, lr_decay=1
    ).metrics
    assert metrics["mse"] < 0.15 * metrics["baseline_mse"]


def test_seed_determines_the_result():
    first, again, other = (
        train_tiny_model(make_waves(), model="informer", seed=seed).metrics["mse"] for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_mixed_precision_stays_close(model, precision):
    full, mixed = (
        train_tiny_model(make_waves(), model=model, dropout=0, precision=p).metrics for p in ("fp32", precision)
    )
    assert mixed["history"][0]["train_loss"] != full["history"][0]["train_loss"]
    assert mixed["mse"] == pytest.approx(full["mse"], rel=0.02)


def test_compiled_run_matches_and_reloads(tmp_path, monkeypatch):
    graphs, compile_model = [], torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, mode: compile_model(model, backend=record_graph))
    options = {"dropout": 0, "e_layers": 1, "epochs": 2}
    compiled = train_tiny_model(make_waves(), compile=True, out=tmp_path, **options)
    assert len(graphs) == 1
    assert compiled.metrics["mse"] == pytest.approx(train_tiny_model(make_waves(), **options).metrics["mse"], rel=1e-4)
    pd.testing.assert_frame_equal(Run.load(tmp_path).forecast(make_waves()), compiled.forecast(make_waves()))


@pytest.mark.parametrize(("device", "mode"), [("cpu", "default"), ("cuda", "reduce-overhead")])
def test_only_a_gpu_compiles_to_cuda_graphs(monkeypatch, device, mode):
    run, (windows, _, _) = protocol.prepare_training(
        make_waves(), Settings(**TINY_SETTINGS, compile=True), torch.device("cpu")
    )
    events = []
    monkeypatch.setattr(torch, "compile", lambda model, mode: events.append(mode) or model)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: events.append("mark"))
    with monkeypatch.context() as patch:
        patch.setattr(Run, "device", torch.device(device))
        trainer = Trainer(run, windows, Workers())

    def record_call(model, inputs):
        assert all(parameter.grad is None for parameter in model.parameters())  # a replay would overwrite them
        events.append(len(inputs[0]))

    run.model.register_forward_pre_hook(record_call)
    trainer.train_epoch(1, progress=False)
    assert len(windows) == 2 * 32 + 1
    assert events == [mode, *(["mark", 32] if device == "cuda" else [32]) * 2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_cuda_graphs_train_as_eager_steps_do(model):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    options = {"model": model, "measure": "exact", "dropout": 0, "epochs": 3, "batch_size": 12, "device": "cuda"}
    counters.clear()
    replayed, eager = (
        train_tiny_model(make_waves(), compile=compiled, **options).metrics for compiled in (True, False)
    )
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None
    for actual, expected in zip(replayed["history"], eager["history"], strict=True):
        for key in ("train_loss", "validation_loss"):
            assert actual[key] == pytest.approx(expected[key], rel=0.01)


@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_training_calls_are_eligible_for_graph_replay(monkeypatch, model):
    run, splits = protocol.prepare_training(make_waves(), Settings(**TINY_SETTINGS, model=model), torch.device("cpu"))
    forward, signatures = type(run.model).forward, []

    def record_signature(self, *inputs):
        assert not any(module._forward_pre_hooks or module._forward_hooks for module in self.modules())
        signatures.append([(x.shape, x.stride(), x.dtype, x.requires_grad) for x in inputs])
        return forward(self, *inputs)

    monkeypatch.setattr(type(run.model), "forward", record_signature)
    Trainer(run, splits.train, Workers()).train_epoch(1, progress=False)
    assert signatures == [signatures[0]] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("model", ["autoformer", "informer"])
def test_training_step_does_not_synchronize(model, precision):
    settings = Settings(**TINY_SETTINGS, model=model, precision=precision)
    run, splits = protocol.prepare_training(make_waves(), settings, torch.device("cuda"))
    trainer, indices = Trainer(run, splits.train, Workers()), torch.arange(32, device="cuda")
    for _ in range(6):  # kernel compilation and graph capture may synchronise
        trainer.train_step(indices)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.train_step(indices)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_learning_rate_schedule_matches_upstream():
    run, (windows, _, _) = protocol.prepare_training(make_waves(), Settings(**TINY_SETTINGS), torch.device("cpu"))
    trainer, rates = Trainer(run, windows, Workers()), []
    for epoch in range(1, 5):
        trainer.train_epoch(epoch, progress=False)
        rates.append(trainer.optimizer.param_groups[0]["lr"])
    assert rates == [1e-4, 1e-4, 5e-5, 2.5e-5]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4 * (len(windows) // 32)}
    assert [(s.factor, s.epochs) for s in (Settings(), Settings(model="informer"))] == [(3, 10), (5, 6)]


def mock_validation_losses(monkeypatch, losses):
    """Make the validation losses `losses`, raising any exception among them. Collects each epoch's forecast."""
    forecasts = []

    def compute_mock_scores(run, windows, workers, season=1):
        if len(forecasts) == len(losses):
            return compute_scores(run, windows, workers, season)
        forecasts.append(run.forecast(make_waves()))
        if isinstance(loss := losses[len(forecasts) - 1], BaseException):
            raise loss
        return Scores(loss, 0, 0, 0, 0, 0)

    monkeypatch.setattr(protocol, "compute_scores", compute_mock_scores)
    return forecasts


@pytest.mark.parametrize(("losses", "stopped"), [([3, 1, 2, 1, 2], "patience"), ([3, 1, math.nan], "diverged")])
def test_stopping_early_keeps_the_best_model(tmp_path, monkeypatch, losses, stopped):
    forecasts = mock_validation_losses(monkeypatch, losses)
    run = train_tiny_model(make_waves(), epochs=10, out=tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (len(forecasts), metrics["best_epoch"], metrics["stopped"]) == (len(losses), 2, stopped)
    for kept in (run, Run.load(tmp_path)):
        pd.testing.assert_frame_equal(kept.forecast(make_waves()), forecasts[1], check_exact=True)


def test_interrupt_keeps_the_best_model(tmp_path, monkeypatch):
    forecasts = mock_validation_losses(monkeypatch, [1, 2, KeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(make_waves(), epochs=10, out=tmp_path)
    pd.testing.assert_frame_equal(Run.load(tmp_path).forecast(make_waves()), forecasts[0], check_exact=True)


def test_failed_overwrite_keeps_the_old_run(tmp_path):
    old = train_tiny_model(make_waves(), out=tmp_path)
    with pytest.raises(InputError, match=r"NaN or infinite in epoch 1.*--learning-rate"):
        train_tiny_model(make_waves(), out=tmp_path, overwrite=True, learning_rate=1e30)
    assert Run.load(tmp_path).metrics == old.metrics


@pytest.mark.parametrize(
    "reshape",
    [
        lambda table: table.reset_index(),
        lambda table: table.reset_index().astype({"date": str}),
        lambda table: table.set_axis(table.index.astype(str)),
        lambda table: table.to_period(),
        lambda table: table[::-1].convert_dtypes(),
        lambda table: table.assign(empty=np.nan),
    ],
)
def test_data_frames_in_other_shapes(reshape):
    assert train_tiny_model(reshape(make_waves())).metrics["mse"] == train_tiny_model(make_waves()).metrics["mse"]


def make_table_with_value(row, value):
    table = make_waves()
    table.iloc[row, 0] = value
    return table


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_waves(20), {}, "found 20 rows"),
        (make_waves(), {"split": "ett"}, "found 120 rows, but --split ett needs 14400"),
        (make_waves(), {"target": "rain"}, "'rain' is missing"),
        (make_waves(), {"label_len": 17}, "--label-len cannot exceed --seq-len"),
        (make_waves(), {"pred_len": 0}, "--pred-len must be an integer of at least 1"),
        (make_waves(), {"model": "lstm"}, "--model must be one of"),
        (make_waves(), {"device": "abacus"}, "--device abacus"),
        (make_waves().assign(site="north"), {}, "'site' do not hold numbers"),
        (make_waves().assign(ratio=np.inf), {}, "'ratio' is infinite"),
        (make_waves().drop(make_waves().index[84:96]), {}, "the validation split.*only missing values"),
        (
            make_waves().assign(late=np.r_[[np.nan] * 90, np.ones(30)]),
            {"target": ["load", "late"]},
            "'late' has no value",
        ),
        (make_waves(), {"epochs": 0}, "--init"),
        (make_waves(), {"device": "meta"}, "--device meta"),
        (make_waves(), {"d_model": 1_000_000}, "GB.*--d-model"),
        (make_waves(), {"d_ff": 10**30}, "--d-ff must be at most"),
        (make_waves(), {"e_layers": 10**6}, "--e-layers must be at most"),
        (make_waves(), {"seed": 10**30}, "--seed must be at most"),
        (make_waves(), {"moving_avg": 100_000_001}, "--moving-avg must be at most"),
        (make_table_with_value(10, 1e200), {}, "'load' holds 1e.200 at 2024-01-01 10:00"),
        (make_table_with_value(10, 1e200), {"missing": []}, "'load' holds 1e.200 .* too large"),
        (make_table_with_value(110, 1e18), {}, "'load' holds 1e.18 .* too large"),
    ],
)
def test_bad_input_is_rejected_before_anything_is_written(tmp_path, table, options, message):
    with pytest.raises(InputError, match=message):
        train_tiny_model(table, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
