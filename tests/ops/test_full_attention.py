import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.accuracy import assert_close, assert_matches_formula
from tests.ops.attention_support import assert_as_accurate_as_reference, create_heads, use_reference
from tsfast.nn import FullAttention
from tsfast.ops.full_attention import dense_attention, dense_attention_op


@settings(max_examples=8)
@given(data=st.data(), length=st.sampled_from([1, 17, 70]), causal=st.booleans(), is_half=st.booleans())
def test_matches_the_formula(device, data, length, causal, is_half):
    key_length = length if causal else data.draw(st.integers(1, 40))
    options = {"dtype": torch.bfloat16 if is_half else torch.float32, "device": device}
    inputs = [x.transpose(1, 2) for x in create_heads(1, length, key_length, 2, 5, 20, **options)]
    if not causal and data.draw(st.booleans()):
        inputs.append(torch.randn(length, key_length, **options))

    def compute_attention(q, k, v, bias=None):
        return dense_attention(q, k, v, bias=bias, scale=0.4, causal=causal)

    assert_matches_formula(compute_attention, use_reference(compute_attention), *inputs)


@pytest.mark.parametrize("level", [1e-6, 3, 30, 1e3, 1e8])
@pytest.mark.parametrize("causal", [False, True])
def test_gradients_are_as_accurate_as_the_formula_at_any_level(device, level, causal):
    heads = (level * (1 + 0.3 * x) for x in create_heads(1, 40, 40, 2, 8, 8, device=device))
    module = FullAttention(causal, attention_dropout=0.0)
    assert_as_accurate_as_reference(lambda *x: module(*x)[0], *heads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cpu_flash_attention_takes_strided_inputs_and_gradients(dtype):
    def compute_attention(packed):
        return FullAttention(attention_dropout=0.0)(*packed.unbind(2))[0].mT

    assert_matches_formula(
        compute_attention, use_reference(compute_attention), torch.randn(2, 19, 3, 2, 8, dtype=dtype)
    )


@pytest.mark.parametrize("level", [1, 1e6])
@pytest.mark.parametrize("is_seed", [False, True])
def test_dropout_uses_one_mask_in_both_passes(device, level, is_seed):
    heads = (level * x for x in create_heads(2, 20, 24, 2, 8, 8, device=device))
    mask = torch.tensor(2**40 + 5, device=device) if is_seed else torch.rand(2, 2, 20, 24, device=device) > 0.3
    assert_as_accurate_as_reference(
        lambda *x: dense_attention_op(*x, None, mask, 0.4, 1 / 0.7, False, None, None), *heads
    )


def test_reentrant_checkpointing_repeats_the_dropout_mask(device):
    q, k, v = create_heads(1, 9, 9, 1, 4, 4, device=device, requires_grad=True)
    module = FullAttention(False, attention_dropout=0.5)
    loss = checkpoint(lambda *x: module(*x)[0].sum(), q, k, v, use_reentrant=True)
    loss.backward()
    assert_close((v * v.grad).sum(), loss, floor=1)  # the output is linear in v


@pytest.mark.parametrize("causal", [False, True])
def test_second_derivatives_use_the_same_dropout_mask(device, causal):
    heads = create_heads(1, 12, 12, 2, 8, 8, device=device, requires_grad=True)
    loss = FullAttention(causal, attention_dropout=0.3)(*heads)[0].square().sum()
    expected_grads = torch.autograd.grad(loss, heads, retain_graph=True)
    for actual, expected in zip(torch.autograd.grad(loss, heads, create_graph=True), expected_grads, strict=True):
        assert actual.requires_grad
        assert_close(actual, expected)


def test_opcheck():
    heads, bias = create_heads(2, 6, 7, 2, 4, 3, requires_grad=True), torch.randn(2, 2, 6, 7, requires_grad=True)
    results = torch.library.opcheck(
        torch.ops.tsfast.dense_attention.default, (*heads, bias, None, 0.5, 1.0, False, None, None)
    )
    assert set(results.values()) == {"SUCCESS"}
