"""Split the rows, and serve sliding windows as views of one tensor on the training device."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tsfast.forecasting.data.time_step import TimeStep
from tsfast.forecasting.diagnostics import InputError
from tsfast.forecasting.settings import Settings

_ETT_MONTH_SECONDS = 30 * 86400


class ModelInputs(NamedTuple):
    """The model's positional arguments."""

    x_enc: Tensor
    x_mark_enc: Tensor | None
    x_dec: Tensor
    x_mark_dec: Tensor | None


class SplitBorders(NamedTuple):
    """The row at which each split ends."""

    train: int
    validation: int
    test: int


def split_rows(row_count: int, step: TimeStep, settings: Settings) -> SplitBorders:
    """Raises unless each split holds at least one window."""
    seq_len, pred_len = settings.seq_len, settings.pred_len

    def split_by_ratio(n: int) -> SplitBorders:
        # 0.7 * n in floating point, as the authors compute it.
        return SplitBorders(int(0.7 * n), n - int(0.2 * n), n)

    def has_windows(borders: SplitBorders) -> bool:
        held_out_count = min(borders.validation - borders.train, borders.test - borders.validation)
        return borders.train >= seq_len + pred_len and held_out_count >= pred_len

    if settings.split == "ett":
        if step not in (TimeStep("second", 3600), TimeStep("second", 900)):
            raise InputError(f"--split ett needs a time step of 1 hour or 15 minutes, not {step}")
        month_rows = int(_ETT_MONTH_SECONDS / step.size)
        borders = SplitBorders(12 * month_rows, 16 * month_rows, 20 * month_rows)
        if row_count < borders.test:
            raise InputError(f"found {row_count} rows, but --split ett needs {borders.test}; use --split ratio")
        if not has_windows(borders):
            raise InputError("the windows do not fit --split ett; lower --seq-len or --pred-len")
        return borders

    if not has_windows(borders := split_by_ratio(row_count)):
        # Rounding makes the validation split grow unevenly, so find a length above which every length suffices.
        lengths = range(10 * (seq_len + pred_len) + 20)
        required_count = bisect_left(
            lengths, True, key=lambda n: all(has_windows(split_by_ratio(n + extra)) for extra in range(20))
        )
        raise InputError(
            f"found {row_count} rows, but {required_count} are needed for --seq-len {seq_len} and --pred-len "
            f"{pred_len}: the first 70% must hold both and the next 10% one --pred-len. Lower them, or supply a "
            "longer series"
        )
    return borders


def build_model_inputs(history: Tensor, time_features: Tensor | None, settings: Settings) -> ModelInputs:
    """From [B, seq_len, C] values and [B, seq_len + pred_len, F] time features."""
    start = settings.seq_len - (settings.label_len or 0)
    decoder_values = pad(history[:, start:], (0, 0, 0, settings.pred_len))
    if time_features is None:
        return ModelInputs(history, None, decoder_values, None)
    return ModelInputs(history, time_features[:, : settings.seq_len], decoder_values, time_features[:, start:])


class Batch(NamedTuple):
    inputs: ModelInputs
    targets: Tensor
    observed: Tensor


class Windows:
    """Every window whose targets lie in `rows`. Indexing copies only the requested batch."""

    def __init__(
        self, values: Tensor, time_features: Tensor | None, observed: Tensor, rows: range, settings: Settings
    ) -> None:
        seq_len, pred_len, targets = settings.seq_len, settings.pred_len, settings.target_slice
        first_row = max(rows.start, seq_len)
        window_count = rows.stop - pred_len - first_row + 1

        def slide_window(table: Tensor, offset: int, length: int) -> Tensor:
            return table[first_row + offset :].unfold(0, length, 1)[:window_count].transpose(1, 2)

        self.settings, self.first_row, self.target_values = settings, first_row, values[:, targets]
        self.history = slide_window(values, -seq_len, seq_len)
        self.time_features = (
            None if time_features is None else slide_window(time_features, -seq_len, seq_len + pred_len)
        )
        self.targets = slide_window(values[:, targets], 0, pred_len)
        self.observed = slide_window(observed[:, targets], 0, pred_len)
        self.target_counts = slide_window(observed[:, targets].sum(1, keepdim=True), 0, pred_len).sum((1, 2))

    def __len__(self) -> int:
        return len(self.history)

    def __getitem__(self, indices: Tensor) -> Batch:
        time_features = None if self.time_features is None else self.time_features[indices]
        inputs = build_model_inputs(self.history[indices], time_features, self.settings)
        return Batch(inputs, self.targets[indices], self.observed[indices])

    def get_baseline_rows(self, indices: Tensor, period: int) -> Tensor:
        """[B, pred_len]: the rows that continue each window by repeating its last `period` steps.

        Rows before the start of the table are replaced by the window's last input row.
        """
        starts = self.first_row + indices[:, None]
        rows = starts - period + torch.arange(self.settings.pred_len, device=indices.device) % period
        return rows.where(rows >= 0, starts - 1)

    def split_indices(self, batch_size: int) -> tuple[Tensor, ...]:
        return torch.arange(len(self), device=self.history.device).split(batch_size)
