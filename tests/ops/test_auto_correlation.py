import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import formulas
from tests.accuracy import assert_close, assert_matches_formula
from tsfast import ops

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def generate_heads(batch_size, length, key_count, head_dim=4, **options):
    return [torch.randn(batch_size, steps, 2, head_dim, **options) / 2 for steps in (length, key_count, key_count)]


@given(length=st.integers(1, 150), keys=st.integers(1, 150), width=st.sampled_from([1, 5]), dtype=DTYPES)
def test_lag_scores_match_the_reference(device, length, keys, width, dtype):
    q, k = (torch.randn(2, steps, 1, width, dtype=dtype, device=device) for steps in (length, keys))
    assert_matches_formula(ops.lag_scores, formulas.lag_scores, q, k)


@given(
    length=st.integers(1, 50), keys=st.integers(1, 50), count=st.integers(1, 5), per_head=st.booleans(), dtype=DTYPES
)
def test_aggregation_matches_the_reference(device, length, keys, count, per_head, dtype):
    shape = (2, 2, count) if per_head else (2, count)
    v, weights = torch.randn(2, keys, 2, 5, dtype=dtype, device=device), torch.rand(shape, device=device)
    delays = torch.randint(-2 * length, 2 * length, shape, device=device)
    assert_matches_formula(
        lambda v, weights: ops.aggregate_delays(v, delays, weights, length),
        lambda v, weights: formulas.aggregate_delays(v, delays, weights, length),
        *(v, weights),
    )


def check_operator(q, k, v, factor, shared):
    delays = ops.auto_correlation(q, k, v, factor, shared=shared)[1].delays
    scores = formulas.lag_scores(q, k)
    ranked = scores.mean(0).expand_as(scores) if shared else scores
    assert_close(ranked.gather(1, delays), ranked.topk(delays.shape[1]).values, tolerance=1e-5)
    assert_matches_formula(
        lambda *x: ops.auto_correlation(*x, factor, shared=shared)[0],
        lambda *x: formulas.auto_correlation(*x, delays),
        *(q, k, v),
    )


@given(batch=st.integers(1, 2), length=st.integers(1, 50), keys=st.integers(1, 50), shared=st.booleans(), dtype=DTYPES)
def test_operator_matches_the_reference(device, batch, length, keys, shared, dtype):
    check_operator(*generate_heads(batch, length, keys, dtype=dtype, device=device), 2, shared)


@pytest.mark.parametrize(("length", "factor"), [(97, 1), (5, 1000), (30, 0.01)])
def test_prime_lengths_and_extreme_factors(device, length, factor):
    check_operator(*generate_heads(1, length, length, device=device), factor, shared=False)


@pytest.mark.parametrize("length", [96, 211])
def test_large_batches_in_chunks(length, monkeypatch):
    monkeypatch.setattr("tsfast.backends.pytorch.thresholds.THREAD_CHUNK", 2000)
    check_operator(*generate_heads(3, length, length - 9, head_dim=35), 3, shared=True)


def test_half_precision_with_large_scores(device):
    q = torch.full((1, 720, 1, 16), 10.0, dtype=torch.float16, device=device)
    assert_close(ops.lag_scores(q, q), torch.full((1, 720), 72000.0))
    assert_close(ops.auto_correlation(q, q, q, 0.5)[0], q)


@pytest.mark.parametrize("level", [1e4, 1e8])
def test_one_hot_weights_give_queries_and_keys_no_gradient(device, level):
    q, k, v = ((level * (1 + x)).requires_grad_() for x in generate_heads(2, 24, 24, device=device))
    output, selection = ops.auto_correlation(q, k, v, 2)
    dq, dk = torch.autograd.grad(output, (q, k), level * torch.randn_like(output))
    assert selection.weights[:, 0].tolist() == [1, 1]
    assert not dq.any()
    assert not dk.any()


def test_finds_a_period():
    wave = torch.sin(torch.arange(96) * torch.pi / 12).view(1, 96, 1, 1)
    assert sorted(ops.top_delays(wave, wave, 4).delays[0].tolist()) == [0, 24, 48, 72]


@pytest.mark.parametrize("short_inverse", [False, True])
@pytest.mark.parametrize("keys", [6, 12])
def test_gradcheck(keys, short_inverse):
    inputs = [x.requires_grad_() for x in generate_heads(2, 9, keys, head_dim=2, dtype=torch.float64)]
    assert torch.autograd.gradcheck(lambda *x: ops.auto_correlation(*x, 2, short_inverse=short_inverse)[0], inputs)


def test_the_map_averages_to_the_scores():
    q, k, _ = generate_heads(2, 21, 15)
    assert_close(ops.correlation_map(q, k).mean((2, 3)), formulas.lag_scores(q, k))


def test_a_nan_stays_in_its_sample(device):
    q, k, v = generate_heads(2, 20, 20, device=device)
    q[0, 3, 0, 0] = torch.nan
    out, selection = ops.auto_correlation(q, k, v)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()
    assert 0 <= selection.delays.min() <= selection.delays.max() < 20
