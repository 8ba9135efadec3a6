"""Where lags tie, the shortest win: whatever the batch's size, the code path or the backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsfast
from tests.accuracy import assert_close
from tsfast import ops
from tsfast.backends.pytorch import auto_correlation as pytorch
from tsfast.backends.reference.auto_correlation import select_lags
from tsfast.testing.examples import Sizes, build_neuralforecast_example


def generate_counts(window_count, length):
    return torch.poisson(torch.full((window_count, length, 1), 0.3))


def generate_zero_padded(window_count, length):
    return (
        torch.randn(window_count, length, 1)
        * (torch.arange(length) >= torch.randint(length, (window_count, 1)))[..., None]
    )


def generate_constant_tail(window_count, length):
    """Constant from some step on."""
    increments = (
        torch.randn(window_count, length, 1)
        * (torch.arange(length) < torch.randint(length, (window_count, 1)))[..., None]
    )
    return 0.3 + increments.cumsum(1) / 5


each_series_generator = pytest.mark.parametrize(
    ("generate_series", "length", "horizon"),
    [
        (generate_counts, 56, 28),
        (generate_zero_padded, 48, 24),
        (generate_constant_tail, 24, 96),
        (generate_counts, 24, 130),
        (generate_constant_tail, 48, 130),
    ],
)


def create_autoformer(length, horizon, width, **options):
    pytest.importorskip("neuralforecast")
    model = build_neuralforecast_example(
        "Autoformer", Sizes(seq_len=length, pred_len=horizon, d_model=width), **options
    ).model
    return model.eval(), lambda model, x: model({"insample_y": x, "futr_exog": None})


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=40), st.data())
def test_scores_within_rounding_rank_as_if_equal(levels, data):
    count, exact = data.draw(st.integers(1, len(levels))), torch.tensor([[3.0, *levels]])
    noisy = exact + torch.tensor([data.draw(st.floats(-1e-6, 1e-6)) for _ in exact[0]])
    expected = exact.sort(descending=True, stable=True).indices[:, :count]
    assert torch.equal(select_lags(noisy, count, False).sort().values, expected.sort().values)


@given(st.integers(2, 130), st.sampled_from([0, 1e-7, 1e-5, 1]), st.sampled_from([1e-42, 1, 1e30]), st.data())
def test_sorting_many_rows_selects_the_reference_scores(length, noise, scale, data):
    count = data.draw(st.integers(1, length - 1))
    scores = scale * (torch.randint(-9, 9, (300, length)) + noise * torch.randn(300, length))
    scores[0, 1], scores[1, 0], scores[2, 0] = torch.nan, torch.inf, -torch.inf
    actual, expected = pytorch._select_lags(scores, count, False, None), select_lags(scores, count, False)
    torch.testing.assert_close(scores.gather(1, actual), scores.gather(1, expected), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.sort().values, expected.sort().values)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("length", [24, 150])
def test_the_shortest_lags_win_and_an_untied_lag_precedes_them(device, shared, length):
    q, k = torch.ones(2, length, 1, 3, device=device), torch.zeros(2, length, 1, 3, device=device)
    k[:, 0], q[:, 20], q[:, 9], q[:, 1] = 1, 1 + 1e-5, 1 + 2e-7, 1 - 1e-5
    assert ops.top_delays(q, k, 4, shared=shared).delays.tolist() == [[20, 0, 2, 3]] * 2


@pytest.mark.parametrize("channels", [1, 7])
def test_a_constant_range_has_no_seasonal_part(device, channels):
    x = (10 * torch.randn(9, 1, channels, device=device)).repeat(1, 60, 1)
    x[:, :5] += 1
    assert not ops.series_decomp(x, 25)[0][:, 17:].any()
    wide = x.repeat(1, 1, 20) * torch.rand(20 * channels, device=device)
    assert not ops.residual_decomp(wide, wide, 25)[0][:, 17:].any()


@each_series_generator
@torch.no_grad()
def test_a_forecast_does_not_depend_on_the_batch_or_the_backend(generate_series, length, horizon):
    model, forecast = create_autoformer(length, horizon, width=128)  # one window alone does not fold its projections
    tsfast.patch(model)
    x = generate_series(48, length)
    together = forecast(model, x)
    assert_close(torch.cat([forecast(model, window) for window in x.split(1)]), together)
    with tsfast.use_backend("reference"):
        assert_close(forecast(model, x), together)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("generate_series", "length", "horizon"), [(generate_counts, 16, 40), (generate_constant_tail, 16, 40)]
)
@torch.no_grad()
def test_the_kernels_break_ties_alike(device, generate_series, length, horizon):
    model, forecast = create_autoformer(length, horizon, width=8, encoder_layers=1)
    tsfast.patch(model)
    x = generate_series(4, length)
    with tsfast.use_backend("pytorch"), ops.auto_correlation_stages.record_ties() as ties:
        expected = forecast(model, x)
    assert sum(ties)
    assert_close(forecast(model.to(device), x.to(device)), expected)


def test_compare_says_when_a_difference_comes_from_ties():
    def compare_forecasts(length, horizon, x):
        model, forecast = create_autoformer(length, horizon, width=16)
        return tsfast.compare(model, lambda model: forecast(model, x), repeats=1)

    tied, plain = compare_forecasts(24, 96, generate_counts(32, 24)), compare_forecasts(48, 12, torch.randn(8, 48, 1))
    assert tied.ties > 0
    assert tied.stock_spread > tied.max_difference / 10 > 1e-5
    assert f"comes from ties. In {tied.ties} choice(s)" in str(tied)
    assert (plain.ties, plain.stock_spread, "ties" in str(plain)) == (0, None, False)
