"""Projections on each of their CPU code paths, against PyTorch's own in float64."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.accuracy import TOLERANCE, assert_close, assert_matches_formula
from tsfast.backends.pytorch import matmul, thresholds
from tsfast.backends.reference import projection as reference
from tsfast.ops.dropout import draw_dropout_mask
from tsfast.ops.feed_forward import FeedForward, feed_forward_update
from tsfast.ops.projection import Affine, project, project_together_op

needs_onednn = pytest.mark.skipif(not matmul.ONEDNN, reason="needs oneDNN")
CODE_PATHS = {
    "pytorch": {},
    "whole": {"MIN_ONEDNN_MULTIPLICATIONS": 0, "MIN_CONVOLVED_ROWS": 0},
    "sliced": {"MIN_ONEDNN_MULTIPLICATIONS": 0, "THREAD_CHUNK": 1, "MAX_CHUNK": 40},
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed axes": lambda x: x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1]),
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": lambda x: torch.stack([x, x])[1],
    "expanded": lambda x: x[:1].expand(x.shape),
}
sizes, layouts = st.integers(1, 9), st.sampled_from(list(LAYOUTS.values()))
on_each_code_path = pytest.mark.parametrize("code_path", CODE_PATHS)


@pytest.fixture(autouse=True, scope="module")
def prefer_onednn():
    """The oneDNN route is tested on each processor, not only on those that take it."""
    with mock.patch.object(matmul, "PREFERS_ONEDNN", matmul.ONEDNN):
        yield


def use_code_path(code_path):
    """Small inputs take the code path of larger ones."""
    return (
        mock.patch.multiple(thresholds, **CODE_PATHS[code_path]) if CODE_PATHS[code_path] else contextlib.nullcontext()
    )


def run_projection(x, weight, bias, padding=0):
    return project(x, Affine(weight, bias), padding)


def run_convolution(x, weight, bias, padding=0):
    return F.conv1d(F.pad(x.mT, (padding, padding), "circular"), torch.atleast_3d(weight), bias).mT


def run_feed_forward(x, w1, b1, w2, b2, dropout=0.0, activation="gelu"):
    return feed_forward_update(x, FeedForward(Affine(w1, b1), Affine(w2, b2), activation, dropout))


def create_feed_forward_inputs(batch, length, channels, hidden):
    shapes = [(batch, length, channels), (hidden, channels), (hidden,), (channels, hidden), (channels,)]
    return [torch.randn(shape) for shape in shapes]


@on_each_code_path
@settings(max_examples=150)
@given(
    shape=st.tuples(sizes, sizes, sizes, sizes),
    taps=st.sampled_from([(), (1,), (3,)]),
    laid_out=st.tuples(layouts, layouts, layouts, layouts),
    trained=st.tuples(st.booleans(), st.booleans(), st.booleans()).filter(any),
    autocast=st.booleans(),
)
def test_any_layout_with_any_part_frozen(code_path, shape, taps, laid_out, trained, autocast):
    torch.manual_seed(0)
    (batch, length, channels, outputs), padding = shape, int(taps == (3,))
    shapes = (batch, length, channels), (outputs, channels, *taps), (outputs,), (batch, length, outputs)
    *inputs, upstream = (layout(torch.randn(size)) for layout, size in zip(laid_out, shapes, strict=True))

    def compute_results(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_(train) for x, train in zip(inputs, trained, strict=True)]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], upstream.to(out.dtype))

    project = torch.autocast("cpu", torch.bfloat16, autocast)(partial(run_projection, padding=padding))
    with use_code_path(code_path):
        actual_results = compute_results(project, torch.float32)
    expected = compute_results(partial(run_convolution, padding=padding), torch.float64)
    assert actual_results[0].dtype == (torch.bfloat16 if autocast else torch.float32)
    for actual, expected_result in zip(actual_results, expected, strict=True):
        assert_close(actual, expected_result, tolerance=TOLERANCE[actual_results[0].dtype], floor=1.0)


@on_each_code_path
@given(shape=st.tuples(sizes, sizes, sizes, sizes), trained=st.lists(st.booleans(), min_size=5, max_size=5).filter(any))
def test_several_maps_of_one_input_with_any_part_frozen(code_path, shape, trained):
    torch.manual_seed(0)
    batch, length, channels, outputs = shape
    shapes = (batch, length, channels), (outputs, channels), (outputs,), (3, channels), (3,)
    inputs = [torch.randn(size, requires_grad=train) for size, train in zip(shapes, trained, strict=True)]

    def compute_results(function):
        out = torch.cat(function(*inputs), 2)
        return out, *torch.autograd.grad(out.sin().sum(), [x for x in inputs if x.requires_grad])

    with use_code_path(code_path):
        actual_results = compute_results(project_together_op)
    for actual, expected_result in zip(actual_results, compute_results(reference.project_together), strict=True):
        assert_close(actual, expected_result, floor=1.0)


@on_each_code_path
@given(shape=st.tuples(sizes, sizes, sizes, st.integers(1, 30)), activation=st.sampled_from(["relu", "gelu"]))
def test_feed_forward(code_path, shape, activation):
    torch.manual_seed(0)
    with use_code_path(code_path):
        assert_matches_formula(
            partial(run_feed_forward, activation=activation),
            lambda x, w1, b1, *second: F.linear(getattr(F, activation)(F.linear(x, w1, b1)), *second),
            *create_feed_forward_inputs(*shape),
        )


@on_each_code_path
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_dropout(code_path, reentrant):
    inputs, gradients = create_feed_forward_inputs(5, 4, 3, 9), []
    for run in (run_feed_forward, partial(checkpoint, run_feed_forward, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaves = [x.clone().requires_grad_() for x in inputs]
        with use_code_path(code_path):
            run(*leaves, 0.5).square().sum().backward()
        gradients.append([x.grad for x in leaves])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@given(shape=st.tuples(sizes, sizes, sizes, st.integers(1, 30)))
def test_slices_share_one_draw_of_dropout(shape):
    def compute_actual(*inputs):
        torch.manual_seed(1)
        return run_feed_forward(*inputs, 0.5)

    def compute_expected(x, w1, b1, *second):
        torch.manual_seed(1)
        dropout_mask, scale = draw_dropout_mask(x, (*x.shape[:2], len(w1)), 0.5)
        return F.linear(F.gelu(F.linear(x, w1, b1)) * dropout_mask * scale, *second)

    torch.manual_seed(0)
    with use_code_path("sliced"):
        assert_matches_formula(compute_actual, compute_expected, *create_feed_forward_inputs(*shape))


@on_each_code_path
def test_a_result_may_change_in_place(code_path):
    inputs = torch.randn(3, 5, 4), torch.randn(6, 4), torch.randn(6)
    with use_code_path(code_path):
        assert_matches_formula(lambda *x: run_projection(*x).mul_(2), lambda *x: 2 * F.linear(*x), *inputs)


@on_each_code_path
def test_a_weight_changed_in_place_is_read_again(code_path):
    x, weight = torch.randn(3, 5, 4), torch.randn(6, 4)
    with use_code_path(code_path):
        before = run_projection(x, weight, None)
        weight.data.neg_()
        assert_close(run_projection(x, weight, None), -before)


@on_each_code_path
def test_an_ensemble_runs_under_vmap(code_path):
    x, weights = torch.randn(3, 5, 4), torch.randn(2, 6, 4)
    with use_code_path(code_path):
        assert_close(torch.vmap(lambda weight: project(x, Affine(weight, None)))(weights), x @ weights[:, None].mT)


@on_each_code_path
@pytest.mark.parametrize(
    ("weight", "cause"),
    [(torch.ones(6, 3), "shapes"), (torch.ones(6, 4).double(), "dtype"), (torch.ones(6, 4).bfloat16(), "dtype")],
)
def test_a_mismatch_gets_the_error_of_pytorch(code_path, weight, cause):
    with use_code_path(code_path), pytest.raises(RuntimeError, match=cause):
        run_projection(torch.randn(3, 5, 4), weight, None)


def test_linear_maps_take_pytorchs_matmul_where_mkl_is_faster(monkeypatch):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", False)
    with use_code_path("sliced"), torch.profiler.profile() as profile:
        assert_matches_formula(run_projection, F.linear, torch.randn(5, 9, 6), torch.randn(4, 6), torch.randn(4))
    called = {event.key for event in profile.key_averages()}
    assert "tsfast::onednn_projection_backward" in called
    assert not any("mkldnn" in name or "conv" in name for name in called)


@needs_onednn
@pytest.mark.parametrize("enabled", [False, True])
def test_onednn_can_be_switched_off(monkeypatch, enabled):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
    with torch.profiler.profile() as profile:
        assert_matches_formula(
            run_projection, F.linear, torch.randn(1, 96, 256), torch.randn(400, 256), torch.randn(400)
        )
    assert any("mkldnn" in event.key for event in profile.key_averages()) == enabled


@pytest.mark.parametrize("width", [1, 3])
def test_a_projection_of_few_wide_rows(width):
    inputs = torch.randn(1, 96, 256), torch.randn(400, 256, width), torch.randn(400)
    assert_matches_formula(run_projection, lambda x, weight, bias: F.conv1d(x.mT, weight, bias).mT, *inputs)


@needs_onednn
@pytest.mark.parametrize("batch", [1, 15])
def test_one_thread_still_projects_with_onednn(batch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    project = partial(run_projection, bias=None)  # with 15 samples, the weight's gradient is a convolution's
    inputs = torch.randn(batch, 96, 256), torch.randn(400, 256)
    with torch.profiler.profile() as profile:
        assert_matches_formula(project, F.linear, *inputs)
    called = {event.key for event in profile.key_averages()}
    assert "mkldnn::_linear_pointwise" in called
    assert not any("slow_conv" in name for name in called)


def test_a_large_circular_convolution():
    inputs = torch.randn(230, 300, 64), torch.randn(48, 64, 3), torch.randn(48)
    assert_matches_formula(partial(run_projection, padding=1), partial(run_convolution, padding=1), *inputs)
