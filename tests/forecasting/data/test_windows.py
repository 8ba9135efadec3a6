import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tsfast.forecasting import InputError, Settings
from tsfast.forecasting.data.time_step import TimeStep
from tsfast.forecasting.data.windows import Windows, split_rows

HOUR = TimeStep("second", 3600)


def test_split_borders_match_upstream():
    assert split_rows(966, HOUR, Settings(seq_len=36, pred_len=24)) == (676, 773, 966)
    assert split_rows(17420, HOUR, Settings(split="ett")) == (8640, 11520, 14400)
    assert split_rows(69680, TimeStep("second", 900), Settings(split="ett")) == (34560, 46080, 57600)


@given(seq_len=st.integers(2, 800), pred_len=st.integers(1, 800))
def test_too_few_rows_error_gives_the_required_count(seq_len, pred_len):
    settings = Settings(seq_len=seq_len, pred_len=pred_len)
    with pytest.raises(InputError, match=r"found 3 rows.*--seq-len.*--pred-len") as error_info:
        split_rows(3, HOUR, settings)
    needed = int(re.search(r"(\d+) are needed", str(error_info.value))[1])
    assert all(split_rows(rows, HOUR, settings).test == rows for rows in range(needed, needed + 40))
    with pytest.raises(InputError):
        split_rows(needed - 1, HOUR, settings)


@given(seq_len=st.integers(2, 9), label=st.integers(0, 9), pred_len=st.integers(1, 9), start=st.sampled_from([0, 20]))
def test_windows_are_views_of_the_right_rows(seq_len, label, pred_len, start):
    label = min(label, seq_len)
    values = torch.arange(100.0).view(50, 2)
    time_features, observed = -values, values % 3 > 0
    settings = Settings(seq_len=seq_len, label_len=label, pred_len=pred_len, features="MS")
    windows = Windows(values, time_features, observed, range(start, 40), settings)
    assert windows.history.untyped_storage().data_ptr() == values.data_ptr()

    firsts = range(max(start, seq_len), 40 - pred_len + 1)
    assert len(windows) == len(firsts)
    batch = windows[torch.arange(len(windows))]
    for number, first in enumerate(firsts):
        past, ahead = slice(first - seq_len, first), slice(first, first + pred_len)
        decoder_values = torch.cat([values[first - label : first], torch.zeros(pred_len, 2)])
        inputs = values[past], time_features[past], decoder_values, time_features[first - label : ahead.stop]
        expected = *inputs, values[ahead, 1:], observed[ahead, 1:], observed[ahead, 1:].sum()
        actual = *batch.inputs, batch.targets, batch.observed, windows.target_counts
        for tensor, expected_tensor in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(tensor[number], expected_tensor, strict=True)
