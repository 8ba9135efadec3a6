"""Masks and fills of `sparse_attention`, against a dense formula that shares no code with the backends."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import assert_close, assert_matches_formula
from tests.ops.attention_support import create_heads, draw_active_queries
from tsfast import ops


def compute_expected(q, k, v, bias, active, causal, fill):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_allowed = torch.ones(*q.shape[:3], k.shape[2], dtype=torch.bool, device=q.device)
    is_allowed = is_allowed.tril() if causal else is_allowed
    bias = torch.where(is_allowed, bias, -torch.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        dense = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    weights = (is_allowed & (bias > -torch.inf).any(2, keepdim=True)).to(v.dtype)
    weights = weights if fill == "sum" else weights / weights.sum(3, keepdim=True).clamp(min=1)
    is_active = is_allowed.new_zeros(q.shape[:3]).scatter(2, active, True)
    return torch.where(is_active[..., None], dense, weights @ v).transpose(1, 2)


@settings(max_examples=12)
@given(
    shape=st.sampled_from([(2, 1, 1, 12), (12, 12), (2, 12, 12), (2, 2, 12, 12), (12,), (2, 1, 12, 1)]),
    causal=st.booleans(),
    fill=st.sampled_from(["sum", "mean"]),
    is_boolean=st.booleans(),
    seed=st.integers(0, 99),
)
def test_masks_broadcast_and_a_learned_bias_gets_its_gradient(device, shape, causal, fill, is_boolean, seed):
    torch.manual_seed(seed)
    heads = create_heads(2, 12, 12, 2, 4, 3, device=device)
    active = draw_active_queries(heads[0], 5)
    is_allowed = (torch.rand(shape, device=device) < 0.7) & (torch.rand(shape[-1], device=device) < 0.7)
    inputs = heads if is_boolean else [*heads, torch.randn(shape, device=device)]

    def mask_bias(bias):
        return torch.where(is_allowed, bias, -torch.inf)

    def compute_actual(q, k, v, bias=None):
        mask = is_allowed if bias is None else mask_bias(bias)
        return ops.sparse_attention(q, k, v, active, causal=causal, fill=fill, bias=mask)

    def compute_formula(q, k, v, bias=0.0):
        return compute_expected(q, k, v, mask_bias(bias).double(), active, causal, fill)

    assert_matches_formula(compute_actual, compute_formula, *inputs)


@pytest.mark.parametrize("mask_value", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_padding_mask_equals_shorter_keys(device, mask_value):
    q, k, v = create_heads(1, 10, 10, 2, 4, 4, device=device)
    active, bias = draw_active_queries(q, 3), torch.zeros(10, device=device)
    bias[6:] = mask_value
    assert_close(ops.sparse_attention(q, k, v, active, bias=bias), ops.sparse_attention(q, k[:, :6], v[:, :6], active))


def test_a_causal_mean_does_not_depend_on_later_values(device):
    q, k, v = create_heads(1, 10, 10, 2, 4, 4, device=device, requires_grad=True)
    out = ops.sparse_attention(q, k, v, draw_active_queries(q, 3), causal=True, fill="mean")
    (value_grad,) = torch.autograd.grad(out[:, :6].sum(), v)
    assert value_grad[:, :6].all()
    assert not value_grad[:, 6:].any()


def test_invalid_masks_and_fills_are_rejected():
    heads, active = create_heads(2, 6, 6, 1, 4, 4), torch.zeros(2, 1, 1, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"bias must broadcast to \[B, H, L, S\] = \[2, 1, 6, 6\], got \[5, 6\]"):
        ops.sparse_attention(*heads, active, bias=torch.zeros(5, 6))
    with pytest.raises(TypeError, match="bias must be a boolean or floating-point tensor"):
        ops.sparse_attention(*heads, active, bias=torch.zeros(6, dtype=torch.int64))
    with pytest.raises(ValueError, match="fill must be None or one of sum, mean, got 'max'"):
        ops.prob_attention(*heads, fill="max")
