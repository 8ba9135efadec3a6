"""`export`: a run as one ONNX file, from values in original units and Unix times to the forecast."""

import copy
import json
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from tsfast.forecasting.data.opening_hours import SECONDS_PER_DAY
from tsfast.forecasting.data.time_features import compute_time_features
from tsfast.forecasting.data.windows import build_model_inputs
from tsfast.forecasting.io.atomic_files import check_writable, write_atomically
from tsfast.forecasting.runs import Run

_CALENDAR_DAYS = 146097  # after 400 years, dates and weekdays repeat exactly


class _TimeFeatureLookup(nn.Module):
    """Time features from Unix seconds. ONNX has no date operators, so one table is by day and one by time of day."""

    days: Tensor
    clock: Tensor

    def __init__(self, embed: str, freq: str) -> None:
        super().__init__()
        self.resolution_seconds = {"s": 1, "t": 60}.get(freq, 3600)

        def make_table(row_count: int, seconds: int) -> Tensor:
            index = pd.date_range("1970-01-01", periods=row_count, freq=f"{seconds}s", unit="s")
            return torch.from_numpy(compute_time_features(index, embed, freq))

        clock = make_table(SECONDS_PER_DAY // self.resolution_seconds, self.resolution_seconds)
        self.register_buffer("days", make_table(_CALENDAR_DAYS, SECONDS_PER_DAY))
        self.register_buffer("clock", clock - clock[0])

    def forward(self, time: Tensor) -> Tensor:
        seconds = (time % (_CALENDAR_DAYS * SECONDS_PER_DAY)).double()  # the exporter divides integers in float32
        return (
            self.days[(seconds / SECONDS_PER_DAY).long()]
            + self.clock[(time % SECONDS_PER_DAY / self.resolution_seconds).long()]
        )


class _ExportedRun(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.model, settings = run, run.model, run.settings
        self.time_feature_lookup = (
            None if settings.embed == "none" else _TimeFeatureLookup(settings.embed, str(settings.freq))
        )

    def forward(self, history: Tensor, time: Tensor | None = None) -> Tensor:
        offsets, scales = self.run.scaler.get_tensors(self.run.columns)
        scaled = ((history - offsets) / scales).float()
        time_features = None if self.time_feature_lookup is None else self.time_feature_lookup(time)
        return self.run.unscale_output(
            self.model(*build_model_inputs(scaled, time_features, self.run.settings)), scaled
        )


def export(run: Run, path: str | os.PathLike[str]) -> None:
    """Write an ONNX file that takes `history` and `time`, for any number of windows, and gives `forecast`.

    `history` is [B, seq_len, columns] in float64, without gaps. `time` is [B, seq_len + pred_len] in int64: the Unix
    seconds of the history and of the horizon. A run without calendar features takes no `time`.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ModuleNotFoundError('export needs onnx and onnxscript: run pip install ".[onnx]" in the tsfast checkout')
    check_writable(Path(path))
    settings = run.settings
    module = _ExportedRun(replace(run, model=copy.deepcopy(run.model).cpu())).eval()
    inputs = {"history": torch.zeros(2, settings.seq_len, len(run.columns), dtype=torch.float64)}
    if module.time_feature_lookup is not None:
        inputs["time"] = torch.zeros(2, settings.seq_len + settings.pred_len, dtype=torch.int64)
    batch_dims = {"history": torch.export.Dim("batch"), "time": torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        module,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=["forecast"],
        dynamic_shapes={name: {0: batch_dims[name]} for name in inputs},
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this installation
    metadata = {"columns": run.columns, "targets": run.columns[run.target_slice], "step": str(run.step)}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    write_atomically(Path(path), program.model_proto.SerializeToString())
