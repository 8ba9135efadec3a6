import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import formulas
from tests.kernels.support import (
    apply_layout,
    assert_matches,
    compute_reference,
    dtypes,
    each_dtype,
    each_layout,
    get_dropout_mask,
    layouts,
    randn,
    seeds,
    spread_beyond_int32,
)
from tsfast_kernels import decomposition as kernels


def check_decomposition(x, window, update=None, dropout_mask=None, with_trend=True, layout="contiguous", grads=None):
    dropout_scale = 1.0 if dropout_mask is None else 1.25
    grads = grads or [randn(*x.shape, dtype=x.dtype), randn(*x.shape, dtype=x.dtype) if with_trend else None]
    factor = 1 if dropout_mask is None else dropout_mask * dropout_scale
    inputs = [x, torch.zeros_like(x) if update is None else update]
    expected, (dx, dupdate) = compute_reference(
        lambda x, u: formulas.series_decomp(x + u * factor, window), inputs, grads
    )

    x, update, dropout_mask, *grads = (apply_layout(tensor, layout) for tensor in (x, update, dropout_mask, *grads))
    args = (x, update, dropout_mask, dropout_scale, window, with_trend)
    (seasonal, trend), _ = kernels.decompose(*args)
    scale = sum(expected).nan_to_num(0, 0, 0).abs().max().item()
    assert_matches(seasonal, expected[0], x.dtype, scale)
    if with_trend:
        assert_matches(trend, expected[1], x.dtype, scale)
    else:
        assert trend is None

    actual_dx, actual_dupdate, *_ = kernels.decompose_backward(grads, (), (), *args)
    scale = max(grads[0].nan_to_num().abs().max().item(), dx.nan_to_num().abs().max().item())
    assert_matches(actual_dx, dx, x.dtype, scale)
    if update is not None:
        assert_matches(actual_dupdate, dupdate, update.dtype, scale)


@pytest.mark.parametrize(
    ("length", "channels", "window"),
    [
        (96, 70, 25),
        (96, 7, 20),
        (8, 64, 25),
        (1, 1, 25),
        (1, 3, 1),
        (9, 64, 1),
        (9, 2, 2),
        (48, 64, 25),  # ends on a segment's boundary
        (49, 64, 25),
        (51, 32, 25),
        (9, 64, 5),
        (30, 64, 11),
        (65, 64, 32),  # the longest window that two scans cover
        (65, 64, 33),
        (100, 64, 70),
        (40, 64, 301),  # both ends lie inside every window
        (701, 1, 25),
        (300, 1, 280),
    ],
)
def test_shapes(length, channels, window):
    check_decomposition(randn(2, length, channels), window)


@each_dtype
@pytest.mark.parametrize("with_trend", [False, True])
@pytest.mark.parametrize("fused", ["nothing", "update", "dropout"])
def test_fused_inputs(dtype, with_trend, fused):
    update = None if fused == "nothing" else randn(2, 30, 5, dtype=dtype)
    dropout_mask = get_dropout_mask(2, 30, 5) if fused == "dropout" else None
    check_decomposition(randn(2, 30, 5, dtype=dtype), 7, update, dropout_mask, with_trend)


@pytest.mark.parametrize("segments_per_program", [2, 9])
@pytest.mark.parametrize("with_trend", [False, True])
def test_streaming_with_dropout(override, segments_per_program, with_trend):
    override("get_segments_per_program", segments_per_program)
    x, update = randn(2, 2, 40, 64)
    check_decomposition(x, 25, update, get_dropout_mask(2, 40, 64), with_trend)


def test_update_of_another_dtype():
    check_decomposition(randn(1, 50, 64), 40, randn(1, 50, 64, dtype=torch.bfloat16), get_dropout_mask(1, 50, 64))


@each_layout
def test_strides(layout):
    check_decomposition(randn(2, 20, 6), 5, randn(2, 20, 6), get_dropout_mask(2, 20, 6), layout=layout)


def test_expanded_gradients():
    check_decomposition(randn(2, 20, 6), 5, grads=[randn(1).expand(2, 20, 6), randn(6).expand(2, 20, 6)])


@pytest.mark.parametrize("axis", range(3))
def test_offsets_beyond_32_bits(axis):
    x, *grads = (spread_beyond_int32(randn(3, 5, 3, dtype=torch.float16), axis) for _ in range(3))
    check_decomposition(x, 3, grads=grads)


@pytest.mark.parametrize("window", [5, 40])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_stay_within_their_windows(window, value):
    x, grads = randn(1, 70, 64), [randn(1, 70, 64), randn(1, 70, 64)]
    for channel, row in enumerate([0, 1, 31, 32, 50, 69]):
        x[0, row, channel], grads[1][0, row, channel] = value, torch.nan
    check_decomposition(x, window, grads=grads)


def test_an_outlier_costs_other_windows_no_accuracy():
    x = randn(1, 100, 2)
    x[0, 40] = 1e30
    trend, expected = kernels.decompose(x, None, None, 1.0, 25, True)[0][1], formulas.series_decomp(x, 25)[1]
    is_unaffected = expected.abs() < 1e20
    assert_matches(trend[is_unaffected], expected[is_unaffected])


def test_long_series_far_from_zero():
    x = randn(1, 5003, 1) + 1e4
    error = kernels.decompose(x, None, None, 1.0, 25, True)[0][1] - formulas.series_decomp(x, 25)[1]
    assert error.abs().max() < 4 * 1e4 * torch.finfo(torch.float32).eps


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 90), st.booleans(), st.booleans(), dtypes, layouts, seeds)
def test_random_shapes_dtypes_and_layouts(length, channels, window, fused, with_trend, dtype, layout, seed):
    torch.manual_seed(seed)
    shape = (1, length, channels)
    update, dropout_mask = (randn(*shape, dtype=dtype), get_dropout_mask(*shape)) if fused else (None, None)
    check_decomposition(randn(*shape, dtype=dtype), window, update, dropout_mask, with_trend, layout)
