"""`train`: a table to a scored run, by the authors' protocol."""

import math
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tsfast.forecasting import run_directory
from tsfast.forecasting.data.windows import Windows
from tsfast.forecasting.devices import select_device
from tsfast.forecasting.diagnostics import InputError, logger
from tsfast.forecasting.io.file_format import FileFormat
from tsfast.forecasting.runs import Run, build_model
from tsfast.forecasting.settings import Settings
from tsfast.forecasting.training.checkpoints import Checkpoint, load_checkpoint, load_weights, warn_of_assumptions
from tsfast.forecasting.training.dataset import Splits, build_dataset, make_splits
from tsfast.forecasting.training.size_limits import check_model_size
from tsfast.forecasting.training.trainer import Scores, Trainer, compute_scores
from tsfast.forecasting.training.workers import Workers, join_workers


def train(
    table: pd.DataFrame | pd.Series,
    settings: Settings | None = None,
    *,
    init: Run | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Run:
    """Split `table` in time, train on the first part, stop early on the second and score on the third.

    Args:
        table: One column per series, with time as the index or in a column of dates. NaN marks a missing value.
        settings: The model and the protocol. Any of its fields can also be given as a keyword.
        init: A run, its directory, or a checkpoint of the authors' code to start from. It supplies default settings.
        out: A directory that receives the best model after each epoch, and finally `metrics.json`.
        overwrite: Replace a run that `out` already holds, once there is a new model.
        device: By default a GPU, if there is one.
        progress: Print to standard error.
    """
    checkpoint = None if init is None else load_checkpoint(init)
    given = (asdict(settings) if settings else {}) | overrides
    settings = Settings(**(checkpoint.settings if checkpoint else {}) | given)
    if checkpoint is None and settings.epochs == 0:
        raise InputError("--epochs 0 trains nothing, and is only for importing with --init")
    if checkpoint and checkpoint.run is None:
        warn_of_assumptions(settings, given)
    start_time, device = time.perf_counter(), select_device(device)
    with join_workers(device) as workers:
        run, splits = prepare_training(table, settings, device, checkpoint)
        directory = Path(out) if out is not None and workers.is_rank_zero else None
        progress = progress and workers.is_rank_zero
        with run_directory.lock_directory(directory, overwrite) if directory else nullcontext():
            if progress:
                print(
                    f"{settings.model} on {device}: {len(run.columns)} series at a step of {run.step}; "
                    f"{len(splits.train)} training, {len(splits.validation)} validation and "
                    f"{len(splits.test or ())} test windows",
                    file=sys.stderr,
                )
            if not workers.is_rank_zero:
                torch.manual_seed(settings.seed + workers.rank)  # so that each process has its own dropout masks
            trainer = Trainer(run, splits.train, workers)
            history = _fit_model(trainer, splits.validation, directory, progress, is_pretrained=checkpoint is not None)
            test_metrics = _compute_test_metrics(run, splits.test, workers)
            run.metrics = {**test_metrics, "seconds": time.perf_counter() - start_time, **history}
            if directory:
                run_directory.write_metrics(directory, run.metrics)
    return run


def prepare_training(
    table: pd.DataFrame | pd.Series, settings: Settings, device: torch.device, checkpoint: Checkpoint | None = None
) -> tuple[Run, Splits]:
    """A run that is ready to train, and its windows."""
    parent = checkpoint.run if checkpoint else None
    file_format = FileFormat.from_table(table) or (parent.file_format if parent else FileFormat())
    read_options = file_format.given.copy()
    missing = read_options.pop("missing", None)  # a run stores it in its settings
    if settings.missing is None and missing is not None:
        settings = replace(settings, missing=tuple(missing))
    dataset = build_dataset(table, settings, parent)
    settings, columns = dataset.settings, list(dataset.series.values)
    check_model_size(settings, dataset.borders.train, device)

    torch.manual_seed(settings.seed)
    model = build_model(settings, len(columns)).to(device)
    if checkpoint:
        load_weights(model, checkpoint.weights)
    run = Run(model, settings, columns, dataset.scaler, dataset.series.step)
    run.learned_ranges, run.file_format = dataset.learned_ranges, replace(file_format, given=read_options)
    return run, make_splits(run, dataset)


def _compute_test_metrics(run: Run, windows: Windows | None, workers: Workers) -> dict[str, Any]:
    if windows is None:
        return {**dict.fromkeys(Scores._fields), "season": None, "windows": 0}
    season = run.select_season(windows.first_row)
    scores = compute_scores(run, windows, workers, season or 1)._asdict()
    if not all(map(math.isfinite, scores.values())):
        raise InputError("the test error is not finite: look for huge values in the last rows")
    if not season:
        scores |= {"seasonal_mse": None, "seasonal_mae": None}
    return {**scores, "season": season, "windows": len(windows)}


def _fit_model(
    trainer: Trainer, validation: Windows, directory: Path | None, progress: bool, is_pretrained: bool
) -> dict[str, Any]:
    """Train until the validation loss stops falling, and leave the best weights in the model."""
    run, settings = trainer.run, trainer.run.settings
    history, stop_reason = [], "epochs"
    best_epoch, best_loss, best_weights = 0, math.inf, {}

    def save_weights() -> dict[str, torch.Tensor]:
        if directory:
            run.write_files(directory)
        return {key: value.clone() for key, value in run.model.state_dict().items()}

    if is_pretrained:  # the initial weights count as epoch 0
        best_loss = compute_scores(run, validation, trainer.workers).mse
        if not math.isfinite(best_loss):
            raise InputError("the model in --init gives NaN or infinite forecasts on this table")
        best_weights = save_weights()
        if progress:
            print(f"epoch 0/{settings.epochs}: validation {best_loss:.4f}", file=sys.stderr)
    for epoch in range(1, (settings.epochs or 0) + 1):
        start_time = time.perf_counter()
        train_loss = trainer.train_epoch(epoch, progress)
        loss = compute_scores(run, validation, trainer.workers).mse if math.isfinite(train_loss) else math.nan
        if not math.isfinite(loss):
            cause = f"the loss became NaN or infinite in epoch {epoch}"
            if not best_weights:
                raise InputError(f"{cause}; lower --learning-rate, use --precision fp32, or look for huge values")
            logger.warning("%s; keeping the model of epoch %d", cause, best_epoch)
            stop_reason = "diverged"
            break
        seconds = time.perf_counter() - start_time
        history.append({"train_loss": train_loss, "validation_loss": loss, "seconds": seconds})
        if loss < best_loss:
            best_epoch, best_loss, best_weights = epoch, loss, save_weights()
        if progress:
            line = f"epoch {epoch}/{settings.epochs}: train {train_loss:.4f}, validation {loss:.4f}, {seconds:.1f} s"
            print(line + (" (best)" if best_epoch == epoch else ""), file=sys.stderr)
        if epoch - best_epoch >= settings.patience:
            stop_reason = "patience"
            break
    run.model.load_state_dict(best_weights)
    run.model.zero_grad()
    return {"epochs": len(history), "best_epoch": best_epoch, "stopped": stop_reason, "history": history}
