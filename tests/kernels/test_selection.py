import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsfast_kernels as kernels
from tests.kernels.support import DEVICE, apply_layout, assert_matches, each_layout, randint, randn
from tsfast.backends.reference.auto_correlation import TIE_TOLERANCE
from tsfast_kernels.auto_correlation.selection import select_delays

SPECIAL_VALUES = [torch.nan, -torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-30, -1e-30, 0.0, 1.0]
special_value_rows = st.lists(st.sampled_from(SPECIAL_VALUES) | st.integers(-3, 3).map(float), min_size=1, max_size=150)


def get_top_indices(scores, count):
    """The earlier index wins a tie, and NaN ranks highest."""
    return scores.cpu().sort(descending=True, stable=True).indices[..., :count].to(DEVICE)


def select_by_tie_rule(scores, count):
    """One row's untied top lags, then its shortest tied lags."""
    best = get_top_indices(scores, count)
    cutoff, margin = scores[best[-1]], TIE_TOLERANCE * scores.nan_to_num(0, 0, 0).abs().max()
    tied = torch.isclose(scores, cutoff, rtol=0, atol=margin.item(), equal_nan=True)
    return torch.cat([best[~tied[best]], tied.nonzero()[:, 0]])[:count]


def check_queries(measure, count):
    active = kernels.prob_attention.top_queries(measure, count)[0]
    assert active.is_contiguous()
    torch.testing.assert_close(active, get_top_indices(measure, count).sort().values)


def check_delays(partial_scores, count, shared):
    weights, delays = select_delays(partial_scores, count, shared, TIE_TOLERANCE)
    scores = partial_scores.double().sum(1)
    assert delays.is_contiguous()
    ranked = scores.sum(0).expand_as(scores) if shared else scores
    torch.testing.assert_close(delays, torch.stack([select_by_tie_rule(row, count) for row in ranked]))
    assert_matches(weights, scores.gather(1, delays).softmax(1))


def generate_exact_scores(*shape):
    """Values whose fp32 sums are exact in any order, so that the expected selection is unique."""
    return randint(-4096, 4096, *shape) / 1024


@pytest.mark.parametrize(("length", "count"), [(1, 1), (97, 25), (128, 128), (129, 1), (720, 35), (20011, 50)])
def test_top_queries(length, count):
    check_queries(randn(2, 2, length), count)


@pytest.mark.parametrize("count", [1, 130, 300])
def test_tied_queries_across_blocks(override, count):
    override("get_top_queries_config", BLOCK=128)
    check_queries(randint(0, 2, 1, 1, 300).float(), count)


@given(special_value_rows, st.data())
def test_any_measure(values, data):
    check_queries(torch.tensor([[values]], device=DEVICE), data.draw(st.integers(1, len(values))))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("batch", "partial_count", "length", "count"),
    [(1, 1, 1, 1), (3, 2, 97, 13), (2, 19, 128, 5), (2, 1, 40, 40), (2, 2, 20011, 4)],
)
def test_top_delays(batch, partial_count, length, count, shared):
    check_delays(generate_exact_scores(batch, partial_count, length), count, shared)


@pytest.mark.parametrize(
    ("scores", "count", "expected"),
    [
        ([1, 1 + 5e-7, 1 + 2e-7, 0], 2, [0, 1]),  # tied from above and below
        ([0, 1, 1 + 5e-6, 1 + 2e-7], 2, [2, 1]),  # one untied lag
        ([1, 1.0005, 2, 2, -1000], 3, [2, 3, 0]),  # the largest magnitude sets the margin, whatever its sign
        ([1, 1.0005, torch.inf, torch.nan, -torch.inf], 3, [3, 2, 1]),  # but only a finite one
        ([0, torch.nan, 5, torch.nan, torch.nan], 2, [1, 3]),
        ([-torch.inf, -torch.inf, 0, -torch.inf], 3, [2, 0, 1]),
        ([0, 0, 0], 3, [0, 1, 2]),
    ],
)
def test_the_shortest_of_tied_lags_win(scores, count, expected):
    scores = torch.tensor([[scores]], dtype=torch.float32, device=DEVICE)
    _, delays = select_delays(scores, count, False, TIE_TOLERANCE)
    assert delays.tolist() == [expected]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("block", [128, 512])
def test_rounding_noise_does_not_move_tied_lags(override, block, shared):
    override("get_selection_config", BLOCK_L=block)
    scores = torch.zeros(2, 1, 300, device=DEVICE)
    scores[..., 50::60], scores[..., 299] = 1, 100
    _, delays = select_delays(scores + 1e-5 * randn(2, 1, 300).clamp(-2, 2), 4, shared, TIE_TOLERANCE)
    assert delays.tolist() == [[299, 50, 110, 170]] * 2


def test_a_large_batch_is_summed_beforehand(override):
    override("get_max_partial_count", 4)
    check_delays(generate_exact_scores(5, 2, 30), 4, shared=True)


@given(special_value_rows, st.data())
def test_any_lag_scores(values, data):
    count = data.draw(st.integers(1, min(len(values), 12)))
    check_delays(torch.tensor([[values]], device=DEVICE), count, shared=False)


def test_nan_stays_in_its_sample_unless_it_moves_shared_delays():
    partial_scores = generate_exact_scores(2, 2, 20)
    partial_scores[0, 1, 7] = torch.nan
    check_delays(partial_scores, 3, shared=False)
    check_delays(partial_scores, 3, shared=True)


@each_layout
def test_strides(layout):
    check_queries(apply_layout(randn(2, 3, 20), layout), 5)
    check_delays(apply_layout(generate_exact_scores(2, 3, 20), layout), 5, shared=False)
    check_delays(apply_layout(generate_exact_scores(2, 3, 20), layout), 5, shared=True)
