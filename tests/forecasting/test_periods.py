"""The models are untrained, since a short training depends on its seed. Weights and data come from many seeds."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tsfast.forecasting import Settings
from tsfast.forecasting.periods import find_period
from tsfast.forecasting.plots import plot_forecast
from tsfast.forecasting.training.protocol import prepare_training

SIZES = {"seq_len": 96, "label_len": 48, "pred_len": 48, "d_model": 32, "d_ff": 32, "n_heads": 2}
ENCODER = ["encoder.attn_layers.0.attention", "encoder.attn_layers.1.attention"]
SEEDS = st.integers(0, 2**16)
FEW_EXAMPLES = settings(max_examples=4)


def make_periodic_table(period, seed, noise=0.0):
    """On numeric time, since a calendar would bring a period of its own."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(np.resize(random.normal(size=(period, 16)), (800, 16)) + random.normal(0, noise, (800, 16)))


def make_untrained_run(table, seed, **options):
    return prepare_training(table, Settings(**SIZES, seed=seed, **options), torch.device("cpu"))[0]


def match_queries_to_keys(run):
    """Then a layer's lag scores are an autocorrelation, which peaks at the multiples of the period."""
    for name, layer in run.model.named_modules():
        if name.endswith("attention"):
            layer.query_projection.load_state_dict(layer.key_projection.state_dict())
    return run


@pytest.mark.parametrize("period", [16, 24])
@FEW_EXAMPLES
@given(seed=SEEDS)
def test_delays_are_multiples_of_the_period_plus_a_shift_from_the_projections(period, seed):
    """The first layer's input repeats exactly, so its highest score recurs at least as often as it chooses delays."""
    table = make_periodic_table(period, seed)
    run = make_untrained_run(table, seed, factor=1)

    def get_phases():
        return set(run.explain(table).delays.set_index("layer").loc[ENCODER[0], "delay"] % period)

    assert len(get_phases()) == 1
    match_queries_to_keys(run)
    assert get_phases() == {0}


@pytest.mark.parametrize("period", [7, 20, 24, 30])
@FEW_EXAMPLES
@given(seed=SEEDS)
def test_run_reports_the_period_of_its_data(period, seed):
    table = make_periodic_table(period, seed, noise=0.1)
    periods = match_queries_to_keys(make_untrained_run(table, seed)).explain(table).periods
    assert [periods.get(name) for name in ENCODER] == [period, period]
    # The decoder has known values for under two long cycles, and can take a harmonic for the period.
    assert set(periods.values()) <= ({period} if 2 * period <= SIZES["label_len"] else {period, period / 2})


@FEW_EXAMPLES
@given(seed=SEEDS)
def test_period_is_averaged_over_several_windows(seed):
    table = make_periodic_table(24, seed)
    table[-96:] = make_periodic_table(20, seed + 1)[-96:]
    run = match_queries_to_keys(make_untrained_run(table, seed))
    assert run.explain(table[-96:]).periods[ENCODER[0]] == 20
    assert run.explain(table).periods[ENCODER[0]] == 24


@settings(max_examples=2)
@given(seed=SEEDS)
def test_plot_draws_delays_at_multiples_of_the_period(seed):
    table = make_periodic_table(24, seed)
    axes = plot_forecast(make_untrained_run(table, seed, factor=1), table, ["0"]).axes[2]
    assert "period 24" in axes.get_title("left")
    assert list(axes.get_xticks()) == [-48, -24, 0, 24, 48]
    assert sorted(line[0, 0] for line in axes.collections[0].get_segments()) == [-48, -24, 0, 24]


@given(period=st.integers(3, 60), spare=st.integers(0, 200), shift=st.integers(0, 60), seed=SEEDS)
def test_period_is_found_at_any_length_and_shift(period, spare, shift, seed):
    length = 2 * period + spare
    series = 50 + torch.randn(period, 32, generator=torch.Generator().manual_seed(seed)).repeat(200, 1)
    assert find_period(series[None, shift : shift + length], series[None, :length]) == period


@pytest.mark.parametrize("length", [1, 2, 3, 96, 500])
@pytest.mark.parametrize("kind", ["constant", "noise", "trend"])
@FEW_EXAMPLES
@given(seed=SEEDS)
def test_series_that_does_not_repeat_has_no_period(kind, length, seed):
    noise = torch.randn(length, 32, generator=torch.Generator().manual_seed(seed))
    series = {"constant": torch.full_like(noise, 0.1), "noise": noise, "trend": noise + torch.arange(length)[:, None]}
    assert find_period(series[kind][None], series[kind][None]) is None


def test_periods_are_found_whichever_backend_runs_the_model(device):
    series = torch.eye(12, device=device)[None].repeat(1, 4, 1)
    assert find_period(series, series) == 12
