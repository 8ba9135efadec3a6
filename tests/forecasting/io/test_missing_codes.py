import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.forecasting.samples import make_waves, train_tiny_model
from tsfast.forecasting import InputError, read_series
from tsfast.forecasting.io.missing_codes import mask_missing_codes

ROWS = 200
NOISE = np.random.default_rng(0).standard_normal(ROWS)
COLUMNS = {
    "temperature": (8 + 7 * NOISE).round(1),
    "load": (30_000 + 8000 * NOISE).round(),
    "rain": np.maximum(0, 4 * NOISE - 5).round(1),
    "balance": (3000 * NOISE).round(),
    "count": (10 + 2 * NOISE).round(),
    "uniform": np.arange(ROWS) % 30.0,
    "sign": np.sign(NOISE),
}


def make_table(kind, value, rows):
    values = COLUMNS[kind].copy()
    values[rows] = value
    return pd.DataFrame({"x": values})


@pytest.mark.parametrize("kind", ["temperature", "load", "rain", "sign"])
@pytest.mark.parametrize("code", [-99, -999.9, np.float32(-999.9), -9999, -32768, 9.97e36, -3.4028235e38, 1e20])
@pytest.mark.parametrize("rows", [[7], slice(20, None)], ids=["once", "mostly"])
def test_code_is_missing_and_reported(caplog, kind, code, rows):
    assert mask_missing_codes(make_table(kind, code, rows), None).equals(make_table(kind, np.nan, rows))
    assert "as missing" in caplog.text


@pytest.mark.parametrize("kind", ["temperature", "load"])
def test_minus_200_is_a_code_when_it_recurs(kind):
    assert mask_missing_codes(make_table(kind, -200, [3, 9]), None).equals(make_table(kind, np.nan, [3, 9]))


@pytest.mark.parametrize(
    ("kind", "value", "rows"),
    [
        ("temperature", -200, [7]),
        ("temperature", 999.9, [7]),
        ("count", 65535, [7]),
        ("balance", -999, slice(50)),
        ("load", -1, slice(5)),
        ("count", -1, slice(5)),
        ("uniform", -1, slice(50)),
        ("rain", -1, slice(5)),
        ("temperature", -500, slice(5)),
    ],
)
def test_ambiguous_code_requires_the_missing_option(kind, value, rows):
    table = make_table(kind, value, rows)
    with pytest.raises(InputError, match=f"'x' holds {value} at .*--missing {value} if so, or --missing none"):
        mask_missing_codes(table, None)
    assert mask_missing_codes(table, [value]).equals(make_table(kind, np.nan, rows))
    assert mask_missing_codes(table, []).equals(table)


@pytest.mark.parametrize(
    ("kind", "value", "rows"),
    [
        ("temperature", 0, slice(150)),
        ("load", 0, slice(5)),
        ("temperature", 1000, [7]),
        ("temperature", -873.4, [7]),
        ("temperature", -1000, [7]),
        ("rain", 200, slice(5)),
        ("balance", -999, [7]),
        ("balance", -200, slice(9)),
        ("load", 9999, [7]),
        ("sign", -1, slice(5)),
        ("uniform", -1, slice(7)),
    ],
)
def test_spikes_zeros_and_ordinary_values_stay_data(kind, value, rows):
    table = make_table(kind, value, rows)
    assert mask_missing_codes(table, None).equals(table)


@given(level=st.integers(-1200, 1200), spread=st.integers(1, 3000), digits=st.integers(0, 2), seed=st.integers(0, 99))
def test_clean_column_is_unchanged(level, spread, digits, seed):
    table = pd.DataFrame({"x": np.random.default_rng(seed).normal(level, spread, ROWS).round(digits)})
    assert mask_missing_codes(table, None).equals(table)


def test_explicit_code_adds_to_detected_codes():
    assert mask_missing_codes(make_table("load", [0, -9999], [1, 2]), [0]).equals(make_table("load", np.nan, [1, 2]))


def test_codes_are_masked_before_duplicates_are_merged(tmp_path):
    (path := tmp_path / "data.csv").write_text(make_waves().to_csv() + "2024-01-01 00:00:00,-9999,-9999,-9999\n")
    assert read_series(path, duplicates="mean").equals(make_waves())


def test_training_and_forecasting_treat_a_code_as_a_blank():
    blank = make_waves()
    blank.iloc[[30, 115], 1] = np.nan
    run = train_tiny_model(blank.fillna(-9999))
    assert run.metrics["mse"] == train_tiny_model(blank).metrics["mse"]
    assert run.forecast(blank.fillna(-9999)).equals(run.forecast(blank))
