"""Scores as tables for a terminal."""

import numpy as np
import pandas as pd

from tsfast.forecasting.evaluation import Evaluation
from tsfast.forecasting.runs import Run

_REPORTED_STEP_COUNT = 8


def _format_season_label(season: int) -> str:
    return f"repeat last season ({season} steps)"


def format_training_report(run: Run) -> str:
    metrics = run.metrics
    if not metrics["windows"]:
        return "No test score: the run in --init learned from the test rows. Evaluate on later rows instead."
    prefixes = {run.settings.model: "", "repeat last value": "baseline_"}
    if metrics["season"]:
        prefixes[_format_season_label(metrics["season"])] = "seasonal_"
    lines = [f"{metrics['windows']} test windows, in scaled units", f"{'':32}{'MSE':>9}{'MAE':>9}"]
    lines += [f"{name:32} {metrics[key + 'mse']:8.4f} {metrics[key + 'mae']:8.4f}" for name, key in prefixes.items()]
    best_prefix = min(prefixes.values(), key=lambda key: metrics[key + "mse"])
    if best_prefix:
        lines.append(
            f"Repeating the last {'value' if best_prefix == 'baseline_' else 'season'} beats the model on this data."
        )
    return "\n".join(lines)


def _format_error(error: float) -> str:
    return f"{error:,.0f}" if 1000 <= error < 1e12 else f"{error:#.4g}"


def _format_table(table: pd.DataFrame) -> str:
    return table.rename_axis(index=None).to_string(float_format=_format_error, col_space=9)


def format_evaluation_report(result: Evaluation) -> str:
    index, (forecast_count, horizon, _) = result.actual.index, result.forecasts.shape
    labels = {"mae": "MAE", "rmse": "RMSE", "last_value_mae": "last value MAE"}
    if result.season:
        labels["last_season_mae"] = f"last season ({result.season}) MAE"
    steps = np.unique(np.linspace(1, horizon, _REPORTED_STEP_COUNT).round().astype(int))
    by_step = result.by_step["mae"].unstack().loc[result.by_column.index, steps]
    errors = result.by_column[list(labels)]
    beaten_count = (errors.iloc[:, 2:].min(axis=1) < errors["mae"]).sum()
    lines = [
        f"{forecast_count} forecasts, from {index[result.starts[0]]} to {index[result.starts[-1] + horizon - 1]}",
        "\nErrors in original units, and those of the baselines",
        _format_table(errors.rename(columns=labels)),
        "\nMAE by step of the horizon",
        _format_table(by_step),
    ]
    if beaten_count:
        lines.append(f"\nA baseline beats the model on {beaten_count} of {len(errors)} series.")
    return "\n".join(lines)
