"""A model together with everything that it needs to forecast."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from tsfast import models
from tsfast.forecasting import run_directory
from tsfast.forecasting.data.grid import FilledSeries, align_to_grid, trim_to_targets
from tsfast.forecasting.data.scaler import Scaler
from tsfast.forecasting.data.time_features import compute_time_features
from tsfast.forecasting.data.time_ranges import TimeRange
from tsfast.forecasting.data.time_step import TimeStep
from tsfast.forecasting.data.windows import ModelInputs, Windows, build_model_inputs
from tsfast.forecasting.devices import select_device
from tsfast.forecasting.diagnostics import InputError, logger
from tsfast.forecasting.io.file_format import FileFormat, ReadOptions
from tsfast.forecasting.io.normalization import normalize_table
from tsfast.forecasting.io.reading import read_series
from tsfast.forecasting.io.time_zones import get_local_time_zone
from tsfast.forecasting.periods import record_periods
from tsfast.forecasting.settings import Settings

_SHARED_ARGUMENTS = "seq_len label_len pred_len factor d_model n_heads e_layers d_layers d_ff dropout activation"
_PERIOD_HISTORY_WINDOWS = 8  # in units of `seq_len`; one noisy window often misses the period by a step
_MAX_REPORTED_COLUMNS = 8


def build_model(settings: Settings, channel_count: int) -> nn.Module:
    def get_settings(names: str) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in names.split()}

    arguments = get_settings(_SHARED_ARGUMENTS)
    arguments |= dict.fromkeys(("enc_in", "dec_in", "c_out"), channel_count)
    arguments |= {"embed": None} if settings.embed == "none" else get_settings("embed freq")
    if settings.model == "autoformer":
        # Its trend has a channel for every input, so many-to-one selects the targets from the output.
        return models.Autoformer(**arguments, moving_avg=settings.moving_avg)
    arguments |= get_settings("attn distil mix measure")
    arguments["c_out"] = len(range(channel_count)[settings.target_slice])
    if settings.model == "informer":
        return models.Informer(**arguments)
    arguments["e_layers"] = list(settings.s_layers)
    return models.InformerStack(**arguments)


class Explanation(NamedTuple):
    """The components of an Autoformer's forecast. `trend + season` is the forecast, in original units.

    `delays` has a row for each delay that a layer selected: layer, delay, weight, and the length that it wraps around.
    `periods` holds the distance, in steps, at which a layer's lag scores repeat, for each layer where they do.
    """

    trend: pd.DataFrame
    season: pd.DataFrame
    delays: pd.DataFrame
    periods: dict[str, int]


class _ForecastContext(NamedTuple):
    history: FilledSeries
    future_index: pd.Index
    inputs: ModelInputs  # for the last window of `history`
    is_stale: np.ndarray  # for each target


@dataclass(eq=False)
class Run:
    """What `train` returns and a run directory stores. Named targets are the last of `columns`."""

    model: nn.Module = field(repr=False)
    settings: Settings
    columns: list[str]
    scaler: Scaler = field(repr=False)
    step: TimeStep
    metrics: dict[str, Any] = field(default_factory=dict)
    # The training and validation rows of this run and its ancestors, sorted by their ends. Empty if unknown.
    learned_ranges: list[TimeRange] = field(default_factory=list)
    file_format: FileFormat = field(default_factory=FileFormat)

    @property
    def learned_until(self) -> str | None:
        return self.learned_ranges[-1].last if self.learned_ranges else None

    @property
    def target_slice(self) -> slice:
        return self.settings.target_slice

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def save(self, directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        with run_directory.lock_directory(Path(directory), overwrite):
            self.write_files(Path(directory))

    def write_files(self, locked_directory: Path) -> None:
        metadata = {
            "columns": self.columns,
            "settings": asdict(self.settings),
            "scaler": asdict(self.scaler),
            "step": asdict(self.step),
            "learned_until": self.learned_until,
            "learned_ranges": self.learned_ranges,
            "file_format": asdict(self.file_format),
        }
        run_directory.write_run(locked_directory, metadata, self.model.state_dict())
        if self.metrics:
            run_directory.write_metrics(locked_directory, self.metrics)

    @classmethod
    def load(cls, directory: str | os.PathLike[str], device: str | torch.device = "cpu") -> Self:
        try:
            metadata, weights, metrics = run_directory.read_run(Path(directory))
            settings, columns = Settings(**metadata["settings"]), metadata["columns"]
            with torch.random.fork_rng(devices=[]):
                model = build_model(settings, len(columns)).eval()
            model.load_state_dict(weights)
            scaler, step = Scaler(**metadata["scaler"]), TimeStep(**metadata["step"])
            scaler.check_columns(columns)
            learned_ranges = [TimeRange(*ends) for ends in metadata["learned_ranges"]]
            file_format = FileFormat(**metadata["file_format"])
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{directory} is damaged: {error!r}") from error
        model.to(select_device(device))
        return cls(model, settings, columns, scaler, step, metrics, learned_ranges, file_format)

    def read_series(self, path: str | os.PathLike[str], **options: Unpack[ReadOptions]) -> pd.DataFrame:
        """Read this run's columns from a file in the way that its training file was read, except for `options`."""
        if options.get("missing") is None:
            options["missing"] = self.settings.missing
        return read_series(path, columns=self.columns, defaults=self.file_format, **options)

    def forecast(self, table: pd.DataFrame | pd.Series, *, missing: Sequence[float] | None = None) -> pd.DataFrame:
        """The `pred_len` steps after the history in `table`, in original units. Columns are matched by name.

        A target that has had no value for more than `seq_len / 2` steps is NaN.
        """
        context = self._prepare_forecast(table, missing)
        with torch.no_grad():
            return self._make_forecast_table(self.model(*context.inputs), context)

    def explain(self, table: pd.DataFrame | pd.Series, *, missing: Sequence[float] | None = None) -> Explanation:
        """The trend, season and delays of an Autoformer's forecast."""
        if not isinstance(self.model, models.Autoformer):
            raise InputError(f"only an autoformer has a trend, a season and delays; this run is {self.settings.model}")
        context = self._prepare_forecast(table, missing)
        long_history = context.history.values.tail(_PERIOD_HISTORY_WINDOWS * self.settings.seq_len)
        with torch.no_grad():
            trend, season = self.model.components(*context.inputs)
            with record_periods(self.model) as periods:
                self.model(*self._encode_history(long_history, context.future_index))
        rows = []
        for layer, selection in self.model.delays(*context.inputs).items():
            delays, weights = selection.delays[0].tolist(), selection.weights[0].tolist()
            rows += [(layer, delay, weight, selection.length) for delay, weight in zip(delays, weights, strict=True)]
        return Explanation(
            self._make_forecast_table(trend, context),
            self._make_forecast_table(season, context, add_mean=False),
            pd.DataFrame(rows, columns=["layer", "delay", "weight", "length"]),
            periods,
        )

    def fill_table(self, table: pd.DataFrame | pd.Series, missing: Sequence[float] | None = None) -> FilledSeries:
        """The run's columns of `table`, with a row for each time step."""
        missing = self.settings.missing if missing is None else missing
        series = trim_to_targets(normalize_table(table, columns=self.columns, missing=missing), self.target_slice)
        step = self.step.adapt_to_table(series.index, get_local_time_zone(table, series.index))
        return FilledSeries.from_grid(align_to_grid(series, step), step, self.scaler.mean)

    def make_windows(self, series: FilledSeries, row_ranges: Sequence[range]) -> list[Windows]:
        """For each of `row_ranges`, the windows whose targets lie in it. All are views of one copy of `series`."""
        values, time_features = self._encode_table(series.values, series.values.index)
        observed = torch.tensor(series.observed.to_numpy(), device=self.device).contiguous()
        return [Windows(values, time_features, observed, rows, self.settings) for rows in row_ranges]

    def unscale_output(self, output: Tensor, scaled_history: Tensor, add_mean: bool = True) -> Tensor:
        """The targets of the model's output in original units, as float64 on the CPU."""
        names = self.columns[self.target_slice]
        offsets, scales = self.scaler.get_tensors(names)
        # A column that is constant in both the training rows and the history is forecast as that constant.
        varies_in_history = scaled_history[..., self.target_slice].ne(0).any(1, keepdim=True).cpu()
        varies = varies_in_history | torch.tensor([self.scaler.std[name] > 0 for name in names])
        deviations = output[..., self.target_slice].cpu().double() * varies * scales
        return deviations + offsets if add_mean else deviations

    def select_season(self, history_length: int, requested: int | None = None) -> int | None:
        """The period of the seasonal baseline in steps, or None if there is none or it exceeds `history_length`."""
        season = requested or self.settings.season or self.step.season
        if season and season <= history_length:
            return season
        if season:
            cause = f"{history_length} rows of history hold no season of {season}"
        else:
            cause = f"a step of {self.step} implies none"
        logger.warning("no score for repeating the last season: %s; give its length with --season", cause)
        return None

    def _encode_table(self, values: pd.DataFrame, index: pd.Index) -> tuple[Tensor, Tensor | None]:
        """The scaled `values` and the time features of `index`, on the model's device."""
        scaled = torch.from_numpy(np.array(self.scaler.scale_table(values), order="C")).float().to(self.device)
        if self.settings.embed == "none":
            return scaled, None
        time_features = compute_time_features(index, self.settings.embed, str(self.settings.freq))
        return scaled, torch.from_numpy(time_features).to(self.device)

    def _encode_history(self, history: pd.DataFrame, future_index: pd.Index) -> ModelInputs:
        """The model's inputs for the last window of `history`, and for the earlier ones that overlap by half."""
        seq_len = self.settings.seq_len
        stride = max(1, seq_len // 2)
        history = history.iloc[(len(history) - seq_len) % stride :]
        values, time_features = self._encode_table(history, history.index.append(future_index))
        if time_features is not None:
            time_features = time_features.unfold(0, seq_len + len(future_index), stride).mT
        return build_model_inputs(values.unfold(0, seq_len, stride).mT, time_features, self.settings)

    def _prepare_forecast(self, table: pd.DataFrame | pd.Series, missing: Sequence[float] | None) -> _ForecastContext:
        seq_len = self.settings.seq_len
        history = self.fill_table(table, missing)
        window = history.get_last_rows(seq_len)
        if len(window.values) < seq_len:
            raise InputError(
                f"found {len(window.values)} rows, but this run needs {seq_len}; "
                "supply a longer history, or train with a lower --seq-len"
            )
        window.report_filled_values()
        is_stale = window.find_stale_values(seq_len)[-1, self.target_slice]
        _report_ended_targets(history.observed.iloc[:, self.target_slice], is_stale)
        future_index = history.step.make_future_index(history.values.index, self.settings.pred_len)
        self.model.eval()
        return _ForecastContext(history, future_index, self._encode_history(window.values, future_index), is_stale)

    def _make_forecast_table(self, output: Tensor, context: _ForecastContext, add_mean: bool = True) -> pd.DataFrame:
        if not output.isfinite().all():
            raise InputError("the forecast is not finite: the history lies too far from the training data")
        values = self.unscale_output(output, context.inputs.x_enc, add_mean)[0].numpy()
        values[:, context.is_stale] = np.nan
        return pd.DataFrame(values, context.future_index, self.columns[self.target_slice])


def _report_ended_targets(observed: pd.DataFrame, is_stale: np.ndarray) -> None:
    """Give the last date of each target that has no value in the last row."""
    has_ended = ~observed.iloc[-1].to_numpy()
    for is_selected, consequence in [
        (is_stale, "is left blank"),
        (has_ended & ~is_stale, "starts after filled values"),
    ]:
        notes = [
            f"{name!r} (last value at {column[::-1].idxmax()})" if column.any() else f"{name!r} (no value)"
            for name, column in observed.loc[:, is_selected].items()
        ]
        if len(notes) > _MAX_REPORTED_COLUMNS:
            notes[_MAX_REPORTED_COLUMNS:] = [f"{len(notes) - _MAX_REPORTED_COLUMNS} more"]
        if notes:
            logger.warning("the forecast %s for %s", consequence, ", ".join(notes))
