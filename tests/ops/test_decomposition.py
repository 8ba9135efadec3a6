import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import formulas
from tests.accuracy import assert_close, assert_matches_formula
from tsfast import ops
from tsfast.backends.reference.dropout import get_dropout_mask
from tsfast.ops.dropout import draw_dropout_mask


@given(
    length=st.integers(1, 100),
    channels=st.sampled_from([1, 7, 40]),
    window=st.integers(1, 70),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
@example(length=96, channels=7, window=20, dtype=torch.float32)
@example(length=1, channels=40, window=6, dtype=torch.float32)
@example(length=8, channels=7, window=25, dtype=torch.float32)
def test_matches_the_reference(device, length, channels, window, dtype):
    x = torch.randn(2, length, channels, dtype=dtype, device=device)
    assert_matches_formula(lambda x: ops.series_decomp(x, window), lambda x: formulas.series_decomp(x, window), x)


@pytest.mark.parametrize("window", [1, 2, 16, 25, 64, 77])
@pytest.mark.parametrize("chunk", [10_000, 100_000], ids=["by channels", "by samples"])
def test_large_batches_in_chunks(window, chunk, monkeypatch):
    monkeypatch.setattr("tsfast.backends.pytorch.thresholds.THREAD_CHUNK", chunk)
    x = torch.randn(5, 300, 100)
    assert_matches_formula(lambda x: ops.series_decomp(x, window), lambda x: formulas.series_decomp(x, window), x)


@pytest.mark.parametrize("index", [0, 1])
def test_one_result_unused(device, index):
    x = torch.randn(2, 30, 3, device=device)
    assert_matches_formula(lambda x: ops.series_decomp(x, 7)[index], lambda x: formulas.series_decomp(x, 7)[index], x)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3, 1.0])
def test_residual_and_dropout_in_the_same_pass(device, dropout_p):
    x, update = torch.randn(2, 2, 30, 5, device=device)

    def run_fused(x, update):
        torch.manual_seed(1)
        return ops.residual_decomp(x, update, 5, dropout=dropout_p)

    def run_reference(x, update):
        torch.manual_seed(1)
        mask, scale = draw_dropout_mask(x.float(), x.shape, dropout_p, as_seed=True)
        return formulas.series_decomp(
            x + (update if mask is None else update * get_dropout_mask(mask, x, scale) * scale), 5
        )

    assert_matches_formula(run_fused, run_reference, x, update)


@pytest.mark.parametrize("dropout_p", [0.001, 0.05, 0.5, 0.999])
def test_masks_drop_at_their_probability(device, dropout_p):
    like = torch.empty(2000, 1001, device=device)
    mask, scale = draw_dropout_mask(like, like.shape, dropout_p, as_seed=True)
    mask = get_dropout_mask(mask, like, scale)
    dropped = (~mask).double()
    assert abs(dropped.mean() - dropout_p) < 4 * (dropout_p * (1 - dropout_p) / mask.numel()) ** 0.5
    for axis in (0, 1):
        assert torch.corrcoef(torch.stack([dropped.flatten(), dropped.roll(1, axis).flatten()]))[0, 1].abs() < 0.005
        binomial_variance = dropout_p * (1 - dropout_p) / dropped.shape[axis]
        assert 0.8 < dropped.mean(axis).var() / binomial_variance < 1.2  # no row or column is favoured
    assert scale == 1 / (1 - dropout_p)


def test_a_long_series_far_from_zero(device):
    x = 1e4 + torch.randn(1, 9000, 1, device=device)
    assert_close(ops.series_decomp(x, 25)[1], formulas.series_decomp(x, 25)[1], tolerance=5e-7)


@pytest.mark.parametrize(("length", "channels"), [(1100, 1), (80, 128)])
def test_a_nan_stays_in_its_window(device, length, channels):
    x = torch.randn(1, length, channels, device=device)
    x[0, 40, 0] = torch.nan
    assert ops.series_decomp(x, 5)[1].isnan().nonzero().tolist() == [[0, step, 0] for step in range(38, 43)]


def test_gradcheck():
    x = torch.randn(2, 6, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ops.series_decomp(x, 4), x)


def check_padded_batch(device, lengths, channel_count, window):
    """With NaN in the padding of the inputs, and of the gradients that reach the op."""
    length = max(lengths) + 2
    is_padding = (torch.arange(length) >= torch.tensor(lengths)[:, None])[..., None].to(device)
    inputs = torch.randn(2, len(lengths), length, channel_count, device=device).masked_fill(is_padding, torch.nan)

    def decompose_together(x, update):
        results = ops.residual_decomp(x, update, window, lengths=torch.tensor(lengths, device=device))
        for result in results:
            result.register_hook(lambda grad: grad.masked_fill(is_padding, torch.nan))
        return results

    def decompose_separately(x, update):
        results = x.new_zeros(2, *x.shape)
        for b, count in enumerate(lengths):
            results[:, b, :count] = torch.cat(formulas.series_decomp((x + update)[b : b + 1, :count], window))
        return results.unbind()

    assert_matches_formula(decompose_together, decompose_separately, *inputs)


@settings(max_examples=6)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=2), st.sampled_from([1, 20]), st.integers(1, 50))
@example([25, 26, 50, 1], 20, 25)
@example([24, 25, 5], 64, 25)
def test_each_sample_of_a_padded_batch_gets_its_own_result(device, lengths, channel_count, window):
    check_padded_batch(device, lengths, channel_count, window)


@pytest.mark.parametrize("window", [4, 30])
def test_padded_batches_in_chunks(each_code_path, window):
    check_padded_batch("cpu", [40, 3, 21], 50, window)


def test_the_trend_is_added_to_a_running_trend(device):
    def add_separately(x, update, running_trend):
        seasonal, trend = formulas.series_decomp(x + update, 5)
        return seasonal, running_trend + trend

    assert_matches_formula(
        lambda x, update, running_trend: ops.residual_decomp(x, update, 5, running_trend=running_trend),
        add_separately,
        *torch.randn(3, 2, 30, 5, device=device),
    )


def test_an_empty_batch_gives_empty_results(device):
    x = torch.randn(0, 9, 3, device=device, requires_grad=True)
    seasonal, trend = ops.residual_decomp(x, x, 5, dropout=0.1, lengths=x.new_ones(0).long())
    assert seasonal.shape == trend.shape == torch.autograd.grad((seasonal + trend).sum(), x)[0].shape == x.shape
