import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.forecasting.samples import make_waves, train_tiny_model
from tsfast.cli import main
from tsfast.forecasting.data.time_features import compute_time_features
from tsfast.forecasting.exporting import _TimeFeatureLookup
from tsfast.forecasting.settings import TIME_FEATURES

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (
            make_waves(freq="15min").assign(flat=0.001, high=make_waves()["wind"].to_numpy() + 1e9),
            {"model": "autoformer"},
        ),
        (make_waves().reset_index(drop=True), {"model": "informer", "target": ["price", "load"], "factor": 1}),
    ],
    ids=["autoformer", "informer"],
)
def test_onnxruntime_gives_the_forecast(tmp_path, table, options):
    run = train_tiny_model(table, out=tmp_path / "run", e_layers=1, **options)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model.onnx")]) == 0
    content = (tmp_path / "model.onnx").read_bytes()
    assert b"exporting.py" not in content
    session = onnxruntime.InferenceSession(content)
    metadata = {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}

    for ends in ([100], [40, 77, 116]):
        inputs = {"history": np.stack([table[metadata["columns"]][end - 16 : end] for end in ends])}
        if isinstance(table.index, pd.DatetimeIndex):
            inputs["time"] = np.stack([table.index[end - 16 : end + 4].as_unit("s").asi8 for end in ends])
        (exported_forecast,) = session.run(["forecast"], inputs)
        expected = np.stack([run.forecast(table[:end])[metadata["targets"]] for end in ends])
        deviations = np.array([run.scaler.std[name] for name in metadata["targets"]])
        assert (np.abs(exported_forecast - expected) <= 1e-4 * deviations).all()


@pytest.mark.parametrize(
    ("embed", "freq"), [*(("timeF", freq) for freq in TIME_FEATURES), ("fixed", "t"), ("fixed", "h")]
)
def test_exported_calendar_is_the_one_trained_with(embed, freq):
    calendar = _TimeFeatureLookup(embed, freq)

    @given(st.lists(st.integers(-(10**10), 2 * 10**10), min_size=1))
    def check_features(seconds):
        expected = compute_time_features(pd.DatetimeIndex(np.array(seconds, "datetime64[s]")), embed, freq)
        np.testing.assert_allclose(calendar(torch.tensor(seconds)), expected, atol=1e-7)

    check_features()
