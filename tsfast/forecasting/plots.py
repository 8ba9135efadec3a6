"""Plots of a forecast, of an Autoformer's components and delays, and of a back-test."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure, FigureBase
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('plots need matplotlib: run pip install ".[forecast]" in the tsfast checkout') from error

from tsfast.forecasting.data.time_step import TimeStep
from tsfast.forecasting.diagnostics import logger
from tsfast.forecasting.evaluation import BASELINES, Evaluation
from tsfast.forecasting.io.normalization import match_columns
from tsfast.forecasting.runs import Explanation, Run

_MAX_SERIES = 8
_ROW_INCHES = 1.9
_HISTORY_PER_HORIZON = 1.5
_MIN_DRAWN_FORECASTS = 6
_MIN_DRAWN_STEPS = 60
_STYLE = {
    "text.parse_math": False,  # "$" in a column name is a currency
    "text.usetex": False,
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
}


def _select_columns(names: Sequence[str], requested: Sequence[str] | None) -> list[str]:
    if requested:
        return match_columns(names, requested)
    if len(names) > _MAX_SERIES:
        logger.warning("plotted the last %d of %d series; choose others with --plot-columns", _MAX_SERIES, len(names))
    return list(names[-_MAX_SERIES:])


def _set_time_axis(axes: Axes, index: pd.Index, step: TimeStep, tick_count: int) -> pd.Index:
    """Label the x axis with `index`, and return its x coordinates. Closed hours and days are left out."""
    if step.hours or step.unit == "business day":
        tick_positions = np.arange(0, len(index), math.ceil(len(index) / tick_count))
        date_format = "%Y-%m-%d" if step.freq in ("b", "d") else "%H:%M\n%Y-%m-%d"
        axes.set_xticks(tick_positions, index[tick_positions].strftime(date_format))
        index = pd.RangeIndex(len(index))
    elif isinstance(index, pd.DatetimeIndex):
        locator = AutoDateLocator(index.tz, minticks=2, maxticks=tick_count + 3)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator, index.tz))
    axes.margins(x=0.01)
    return index


def plot_forecast(
    run: Run,
    table: pd.DataFrame | pd.Series,
    columns: Sequence[str] | None = None,
    *,
    missing: Sequence[float] | None = None,
) -> Figure:
    """One row for each of `columns`, by default the last eight forecast columns. Needs no display."""
    forecast = run.forecast(table, missing=missing)
    explanation = run.explain(table, missing=missing) if run.settings.model == "autoformer" else None
    names = _select_columns(list(forecast), columns)
    recent = run.fill_table(table, missing).get_last_rows(max(2, int(_HISTORY_PER_HORIZON * len(forecast))))
    history = recent.values.where(recent.observed)  # a line across a gap would suggest data

    heights = [_ROW_INCHES * len(names) + 0.5] + ([2.3] if explanation else [])
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((13, sum(heights)), layout="constrained")
        panels = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
        widths = [2, 1] if explanation else [1]
        rows = panels[0].subplots(len(names), len(widths), width_ratios=widths, sharex="col", squeeze=False)
        for name, row in zip(names, rows, strict=True):
            _draw_series(row, history[name], forecast[name], explanation, run.step)
        panels[0].legend(handles=[line for axes in rows[0] for line in axes.lines], loc="outside upper center", ncols=4)
        if explanation:
            _draw_delays(panels[1], explanation, run.step)
    return figure


def _draw_series(
    row: Sequence[Axes], history: pd.Series, forecast: pd.Series, explanation: Explanation | None, step: TimeStep
) -> None:
    positions = _set_time_axis(row[0], history.index.append(forecast.index), step, tick_count=6)
    past, future = positions[: len(history)], positions[len(history) :]
    marker = "o" if len(forecast) < 4 else ""
    row[0].set_title(forecast.name)
    row[0].plot(past, history.to_numpy(), color="0.35", marker=".", markersize=2, label="history")
    row[0].plot(future, forecast.to_numpy(), color="tab:blue", marker=marker, label="forecast")
    row[0].axvspan(past[-1], future[-1], color="tab:blue", alpha=0.06, linewidth=0)
    if explanation:
        trend, season = explanation.trend[forecast.name].to_numpy(), explanation.season[forecast.name].to_numpy()
        row[0].plot(future, trend, color="tab:orange", linestyle="--", label="trend")
        future = _set_time_axis(row[1], forecast.index, step, tick_count=3)
        row[1].plot(future, season, color="tab:green", marker=marker, label="season (forecast minus trend)")


def _format_layer_name(path: str) -> str:
    """Turn "decoder.layers.0.cross_attention" into "decoder layer 1, cross-attention"."""
    name = re.sub(r"\.\w*layers\.(\d+)", lambda match: f" layer {int(match[1]) + 1}", path)
    return name.removesuffix(".attention").replace(".", ", ").replace("_", "-")


def _draw_delays(panel: FigureBase, explanation: Explanation, step: TimeStep) -> None:
    """The learned projections add an offset to all delays, so each is drawn relative to the strongest."""
    layers = explanation.delays.groupby("layer", sort=False)
    row = panel.subplots(1, layers.ngroups, sharey=True, squeeze=False)[0]
    for axes, (layer, delays) in zip(row, layers, strict=True):
        length, period = delays["length"].iloc[0], explanation.periods.get(layer)
        strongest, half = delays.at[delays["weight"].idxmax(), "delay"], length // 2
        offsets = (delays["delay"] - strongest + half) % length - half
        axes.vlines(offsets, 0, delays["weight"], color="tab:purple", linewidth=2)
        axes.set(xlabel=f"steps from the strongest delay, {strongest}", xlim=(-0.54 * length, 0.54 * length))
        subtitle = f"period {period}, marked in grey" if period else "no steady period"
        axes.set_title(f"{_format_layer_name(layer)}\n{subtitle}")
        if period:
            multiples = period * np.arange(-(half // period), half // period + 1)
            axes.set_xticks(multiples[multiples % (period * (1 + len(multiples) // 8)) == 0])
            for multiple in multiples:
                axes.axvline(multiple, color="0.88", linewidth=min(8, 80 * period / length), zorder=0)
    row[0].set(ylabel="weight", ylim=(0, None))
    panel.supxlabel(f"The delays that each layer selected. One step is {step}.", fontsize="medium")


def plot_evaluation(run: Run, result: Evaluation, columns: Sequence[str] | None = None) -> Figure:
    """For each of `columns`, the last non-overlapping forecasts and the actual values, and the error at each step."""
    names, horizon = _select_columns(list(result.actual), columns), run.settings.pred_len
    stride = np.diff(result.starts).max(initial=1)
    drawn_count = max(_MIN_DRAWN_FORECASTS, _MIN_DRAWN_STEPS // horizon)
    drawn = range(len(result.starts) - 1, -1, -math.ceil(horizon / stride))[:drawn_count]
    first_row = result.starts[drawn[-1]]
    actual = result.actual.iloc[first_row : result.starts[-1] + horizon]
    marker = "." if horizon < 4 else ""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((13, _ROW_INCHES * len(names) + 0.7), layout="constrained")
        rows = figure.subplots(len(names), 2, width_ratios=[3, 1], sharex="col", squeeze=False)
        for name, (value_axes, error_axes) in zip(names, rows, strict=True):
            positions = _set_time_axis(value_axes, actual.index, run.step, tick_count=7)
            value_axes.set_title(name)
            value_axes.plot(positions, actual[name].to_numpy(), color="0.35", label="actual")
            for forecast_index in drawn:
                offset = result.starts[forecast_index] - first_row
                forecast = result.forecasts[forecast_index, :, actual.columns.get_loc(name)]
                style: dict[str, Any] = {"color": "tab:blue", "marker": "o", "markersize": 3, "markevery": [0]}
                value_axes.plot(
                    positions[offset : offset + horizon], forecast, label="forecast, from each dot", **style
                )
            by_step = result.by_step.loc[name]
            error_axes.plot(by_step["mae"], color="tab:blue", marker=marker)
            for baseline, color in zip(BASELINES, ("tab:orange", "tab:green"), strict=True):
                if f"{baseline}_mae" in by_step:
                    label = "repeat " + baseline.replace("_", " ")
                    error_axes.plot(by_step[f"{baseline}_mae"], color=color, linestyle="--", marker=marker, label=label)
            error_axes.set(ylabel="MAE", ylim=(0, None))
            error_axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        rows[-1, 1].set_xlabel("step of the horizon")
        figure.legend(handles=[*rows[0, 0].lines[:2], *rows[0, 1].lines[1:]], loc="outside upper center", ncols=4)
    return figure
