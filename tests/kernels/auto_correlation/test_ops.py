import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import formulas
from tests.kernels.support import (
    DEVICE,
    apply_layout,
    assert_matches,
    compute_reference,
    dtypes,
    each_dtype,
    each_layout,
    layouts,
    randint,
    randn,
    seeds,
    spread_beyond_int32,
)
from tsfast.backends.reference.auto_correlation import TIE_TOLERANCE
from tsfast_kernels import auto_correlation as kernels


@pytest.fixture(params=["gram", "segments", "fft"])
def method(request, monkeypatch, override):
    def get_max_segment_count(length, *_):
        return max((count for count in range(1, 64) if length % count == 0 and length <= 64 * count), default=0)

    if request.param == "segments":
        monkeypatch.setattr("tsfast_kernels.auto_correlation.lags.get_segment_count", get_max_segment_count)
    elif request.param == "fft":
        override("get_max_gram_length", 0)
        override("get_segment_count", 0)


def check_lag_scores(q, k, length):
    scores, _ = kernels.lag_scores(q, k, length)
    # By Cauchy and Schwarz no score exceeds this, and rounding errors are in proportion to it.
    scale = (q.double().norm(dim=1) * k.double().norm(dim=1)).mean(1).nan_to_num().max().item()
    assert_matches(scores, formulas.lag_scores(q, k, length), scale=scale)


def check_aggregation(v, length, count, layout="contiguous", delays=None, grad=None):
    batch, _, groups, width = v.shape
    delays = randint(0, length, batch, groups, count) if delays is None else delays
    weights = randn(batch, groups, count).softmax(-1)
    grad = randn(batch, length, groups, width, dtype=v.dtype) if grad is None else grad
    (out,), (dv, dweights) = compute_reference(
        lambda v, weights: formulas.aggregate_delays(v, delays % length, weights, length), [v, weights], [grad]
    )
    v, delays, weights, grad = (apply_layout(x, layout) for x in (v, delays, weights, grad))
    assert_matches(kernels.aggregate_delays(v, delays, weights, length)[0], out, v.dtype)
    actual_dv, _, actual_dweights = kernels.aggregate_delays_backward(grad, (), (), v, delays, weights, length)
    assert_matches(actual_dv, dv, v.dtype)
    assert_matches(actual_dweights, dweights, scale=max(dweights.abs().max().item(), v[0].numel() ** 0.5))


def check_delay_gradients(q, k, length, count, layout="contiguous"):
    delays = torch.rand(len(q), length).argsort()[:, :count].to(DEVICE)
    grad = randn(len(q), count)
    (weights,), expected = compute_reference(
        lambda q, k: formulas.lag_scores(q, k, length).gather(1, delays).softmax(1), [q, k], [grad]
    )
    grad, q, k, delays, weights = (apply_layout(x, layout) for x in (grad, q, k, delays, weights.float()))
    actual = kernels.top_delays_backward((grad, None), (weights, delays), (), q, k, length, count, False)
    scale = (grad.abs().max() * max(q.abs().max(), k.abs().max()) / q.shape[2]).item()
    for actual_grad, expected_grad in zip(actual, expected, strict=True):
        assert_matches(actual_grad, expected_grad, q.dtype, scale)


@pytest.mark.parametrize(
    ("query_length", "key_length", "length", "channels"),
    [(1, 1, 1, 1), (2, 2, 2, 3), (32, 32, 32, 16), (33, 33, 33, 5), (97, 97, 97, 40), (70, 20, 70, 3), (9, 40, 48, 70)],
)
def test_lag_scores(method, query_length, key_length, length, channels):
    check_lag_scores(randn(2, query_length, channels), randn(2, key_length, channels), length)


@each_dtype
def test_lag_scores_in_each_dtype(method, dtype):
    check_lag_scores(randn(1, 45, 20, dtype=dtype), randn(1, 45, 20, dtype=dtype), 45)


def test_lag_scores_keep_fp32_accuracy_under_tf32(method, tf32):
    check_lag_scores(randn(1, 48, 16) + 3, randn(1, 48, 16) + 3, 48)


def test_one_program_sums_a_whole_diagonal(override):
    override("partition_rows", 128)
    check_lag_scores(randn(1, 90, 40), randn(1, 90, 40), 90)


@pytest.mark.parametrize("length", [31, 32, 33, 63, 64, 65, 95, 96])
def test_the_first_diagonal_completes_the_last_block_of_lags(length):
    check_lag_scores(randn(1, length, 2), randn(1, length, 2), length)


@pytest.mark.parametrize(("segments", "size"), [(1, 9), (2, 64), (5, 16), (16, 17), (32, 3), (63, 7)])
def test_lag_scores_by_segments(override, segments, size):
    override("get_segment_count", segments)
    override("get_steps_per_program", 5)
    check_lag_scores(randn(1, segments * size, 3), randn(1, segments * size, 3), segments * size)


@pytest.mark.parametrize(("length", "period"), [(96, 24), (720, 24), (720, 90), (701, 701)])
def test_rounding_stays_within_the_tolerance_for_ties(length, period):
    """A periodic series has the same score at every multiple of its period."""
    x = (randn(1, period, 8) + 1).repeat(1, length // period, 1)
    scores = kernels.lag_scores(x, x, length)[0][0]
    mirrored = scores[-torch.arange(length)]
    for equal_scores in (scores.roll(period), mirrored):
        assert (scores - equal_scores).abs().max() < TIE_TOLERANCE * scores.max()


def test_fft_over_chunks_of_channels(override):
    override("get_max_gram_length", 0)
    override("get_channels_per_fft", 34)
    check_lag_scores(randn(2, 22, 70), randn(2, 22, 70), 22)


def test_a_long_prime_length():
    check_lag_scores(randn(1, 2003, 2), randn(1, 2003, 2), 2003)


def test_large_fp16_lag_scores_stay_finite():
    x = torch.full((1, 720, 16), 10.0, dtype=torch.float16, device=DEVICE)
    assert_matches(kernels.lag_scores(x, x, 720)[0], torch.full((1, 720), 72_000.0, device=DEVICE).double())


def test_nan_stays_in_its_sample(method):
    q = randn(2, 40, 3)
    q[0, 5, 1] = torch.nan
    check_lag_scores(q, randn(2, 40, 3), 40)


@each_layout
def test_lag_scores_with_strides(method, layout):
    check_lag_scores(apply_layout(randn(2, 20, 6), layout), apply_layout(randn(2, 15, 6), layout), 20)


@pytest.mark.parametrize(
    ("rows", "length", "groups", "width", "count"),
    [(1, 1, 1, 1, 1), (97, 97, 1, 40, 4), (20, 33, 3, 5, 3), (1, 5, 1, 2, 5), (600, 600, 1, 1, 3), (9, 9, 1, 3, 70)],
)
def test_aggregation(rows, length, groups, width, count):
    check_aggregation(randn(2, rows, groups, width), length, count)


@pytest.mark.parametrize(
    ("query_length", "key_length", "length", "channels", "count"),
    [(1, 1, 1, 1, 1), (97, 97, 97, 40, 4), (33, 12, 33, 5, 3), (7, 20, 20, 3, 20), (140, 3, 140, 32, 2)],
)
def test_delay_gradients(query_length, key_length, length, channels, count):
    check_delay_gradients(randn(2, query_length, channels), randn(2, key_length, channels), length, count)


@pytest.mark.parametrize("rows_per_program", [32, 64, 96])
def test_programs_with_several_tiles(override, rows_per_program):
    override("get_aggregation_config", BLOCK_T=32)
    override("get_aggregation_backward_config", BLOCK_T=32)
    override("partition_rows", rows_per_program)
    check_aggregation(randn(1, 70, 1, 8), 80, 3)
    check_delay_gradients(randn(1, 80, 8), randn(1, 30, 8), 80, 3)


@each_dtype
def test_rolled_sums_in_each_dtype(dtype):
    check_aggregation(randn(1, 45, 1, 70, dtype=dtype), 45, 4)
    check_delay_gradients(randn(1, 45, 70, dtype=dtype), randn(1, 45, 70, dtype=dtype), 45, 4)


@each_layout
def test_rolled_sums_with_strides(layout):
    check_aggregation(randn(2, 15, 2, 6), 20, 3, layout)
    check_delay_gradients(randn(2, 20, 6), randn(2, 15, 6), 20, 3, layout)


def test_expanded_delays_and_gradient():
    delays = randint(0, 20, 3).expand(2, 2, 3)
    check_aggregation(randn(2, 20, 2, 6), 20, 3, delays=delays, grad=randn(1).expand(2, 20, 2, 6))


def test_delays_may_be_any_integers():
    delays = torch.tensor([[[-1, 21, -21, 22, 2**32 + 3, -(2**40), 2**63 - 1, -(2**63)]]], device=DEVICE)
    check_aggregation(randn(1, 21, 1, 3), 21, 8, delays=delays)


@pytest.mark.parametrize("axis", range(3))
def test_offsets_beyond_32_bits(method, axis):
    q, k = (spread_beyond_int32(randn(3, 5, 3, dtype=torch.float16), axis) for _ in range(2))
    check_lag_scores(q, k, 5)
    check_delay_gradients(q, k, 5, 2)
    check_aggregation(q[:, :, None], 5, 2, grad=k[:, :, None])


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 9), st.integers(1, 40), dtypes, layouts, seeds)
def test_random_shapes_dtypes_and_layouts(query_length, key_length, padding, channels, dtype, layout, seed):
    torch.manual_seed(seed)
    length = max(query_length, key_length) + padding
    q, k = (randn(1, rows, channels, dtype=dtype) for rows in (query_length, key_length))
    check_lag_scores(apply_layout(q, layout), apply_layout(k, layout), length)
    check_delay_gradients(q, k, length, min(length, 3), layout)
    check_aggregation(k[:, :, None], length, 3, layout)
