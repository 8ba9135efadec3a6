"""The `pytorch` backend's dropout, norms and chunks."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.accuracy import assert_close, assert_matches_formula
from tsfast.backends.pytorch import dropout as pytorch
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.chunks import get_chunk_size
from tsfast.backends.reference import norm as reference
from tsfast.ops.norm import Norm, residual_norm, seasonal_norm

shapes = st.tuples(st.integers(1, 9), st.integers(2, 9), st.integers(5, 40))


@pytest.fixture
def threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    return torch.set_num_threads


@pytest.mark.parametrize("dropout_p", [0.001, 1 / 256, 0.0077, 0.05, 0.5, 0.993, 0.999])
def test_a_bulk_mask_has_the_exact_rate_and_independent_elements(dropout_p):
    dropped = ~pytorch.draw_dropout_mask(torch.empty(0), (2, 1 << 21), dropout_p)
    for events, probability in (
        (dropped, dropout_p),
        (dropped[0] & dropped[1], dropout_p**2),
        (dropped.view(-1, 2).all(1), dropout_p**2),
    ):
        error = (probability * (1 - probability) / events.numel()) ** 0.5
        assert abs(events.double().mean() - probability) < 6 * error + 4 / events.numel()


def test_slices_grow_with_the_threads_and_masks_stay_the_same(threads):
    sizes, masks = [], []
    for count in (1, 2, 8, 64):
        threads(count)
        torch.manual_seed(0)
        sizes.append(get_chunk_size(torch.empty(0)))
        masks.append(pytorch.draw_dropout_mask(torch.empty(0), (3 << 20,), 0.1))
    assert sizes == [thresholds.THREAD_CHUNK, 2 * thresholds.THREAD_CHUNK, thresholds.MAX_CHUNK, thresholds.MAX_CHUNK]
    assert all(torch.equal(mask, masks[0]) for mask in masks)


def create_norm_inputs(shape, terms):
    torch.manual_seed(0)
    return *torch.randn(terms, *shape), *torch.randn(2, shape[2])


def run_residual_norm(x, update, weight, bias, dropout_p=0.3):
    torch.manual_seed(1)
    return residual_norm(x, update, dropout_p, Norm(weight, bias, 1e-5))


def run_seasonal_norm(x, weight, bias):
    return seasonal_norm(x, Norm(weight, bias, 1e-5))


@pytest.mark.parametrize("each_code_path", ["large inputs"], indirect=True)
class TestInChunks:
    @given(shape=shapes, dropout_p=st.sampled_from([0.0, 0.3]), biased=st.booleans())
    def test_residual_norm(self, each_code_path, shape, dropout_p, biased):
        def compute_expected(x, update, weight, bias=None):
            torch.manual_seed(1)
            dropout_mask = pytorch.draw_dropout_mask(x, x.shape, dropout_p) if dropout_p else 1
            return F.layer_norm(x + update * dropout_mask / (1 - dropout_p), weight.shape, weight, bias)

        def compute_actual(x, update, weight, bias=None):
            return run_residual_norm(x, update, weight, bias, dropout_p)

        assert_matches_formula(compute_actual, compute_expected, *create_norm_inputs(shape, 2)[: 3 + biased])

    @given(shape=shapes)
    def test_seasonal_norm(self, each_code_path, shape):
        assert_matches_formula(
            run_seasonal_norm, partial(reference.seasonal_norm, eps=1e-5), *create_norm_inputs(shape, 1)
        )

    def test_a_half_precision_update_joins_an_fp32_sum(self, each_code_path):
        x, update, weight, bias = create_norm_inputs((5, 9, 16), 2)
        results = []
        for dtype in (torch.bfloat16, torch.float32):
            leaf = update.bfloat16().to(dtype).requires_grad_()
            out = run_residual_norm(x, leaf, weight, bias)
            results.append((out, *torch.autograd.grad(out.sin().sum(), leaf)))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected)

    @pytest.mark.parametrize(("norm", "terms"), [(run_residual_norm, 2), (run_seasonal_norm, 1)])
    def test_second_derivatives(self, each_code_path, norm, terms):
        leaves = [x.double().requires_grad_() for x in create_norm_inputs((2, 3, 4), terms)]
        assert torch.autograd.gradcheck(norm, leaves)
        assert torch.autograd.gradgradcheck(norm, leaves)
