import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tsfast
from tests import formulas
from tests.accuracy import assert_matches_formula
from tests.kernels.support import (
    DEVICE,
    apply_layout,
    assert_matches,
    compute_reference,
    dtypes,
    each_dtype,
    each_layout,
    get_dropout_mask,
    layouts,
    randint,
    randn,
    seeds,
    spread_beyond_int32,
)
from tests.ops.attention_support import use_reference
from tsfast import ops
from tsfast.ops.full_attention import dense_attention
from tsfast_kernels import prob_attention as kernels
from tsfast_kernels.common.config import partition_rows
from tsfast_kernels.common.device import get_hardware
from tsfast_kernels.prob_attention.backward import get_backward_format
from tsfast_kernels.prob_attention.measure import get_gather_config
from tsfast_kernels.prob_attention.tiles import count_key_splits

each_form = pytest.mark.parametrize("form", ["per_query", "shared", "exact"])
each_fill = pytest.mark.parametrize("running_sum", [False, True])


def create_inputs(length, key_length=None, head_dim=8, value_dim=None, batch=1, heads=2, dtype=torch.float32):
    key_length, value_dim = key_length or length, value_dim or head_dim
    shapes = [(length, head_dim), (key_length, head_dim), (key_length, value_dim)]
    return [randn(batch, rows, heads, columns, dtype=dtype) for rows, columns in shapes]


def draw_active_queries(q, count):
    batch, length, heads, _ = q.shape
    return torch.rand(batch, heads, length).argsort()[..., :count].to(DEVICE)


def run_attention(grad, *args):
    """The output and (dq, dk, dv), for `grad` in the layout of the output."""
    out, saved_tensors = kernels.sparse_attention(*args)
    return out, kernels.sparse_attention_backward(grad, saved_tensors, [True] * 3 + [False] * 2, *args)[:3]


def check_measure(q, k, form, sample_count=5, layout="contiguous"):
    sample = randint(0, k.shape[1], q.shape[1], sample_count)
    sample = {"per_query": sample, "shared": sample[0], "exact": None}[form]
    actual = kernels.sparsity_measure(*(apply_layout(x, layout) for x in (q, k, sample)))[0]
    scale = (q.double().norm(dim=3).nan_to_num().max() * k.double().norm(dim=3).nan_to_num().max()).item()
    assert_matches(actual, formulas.sparsity_measure(q, k, sample), scale=scale)


def check_attention(
    q, k, v, count, causal=False, running_sum=False, bias=None, dropout=False, head_major=False,
    layout="contiguous", grad=None,
):  # fmt: skip
    batch, length, heads, head_dim = q.shape
    active, scale = draw_active_queries(q, count), head_dim**-0.5
    dropout_mask, dropout_scale = (get_dropout_mask(batch, heads, count, k.shape[1]), 1.25) if dropout else (None, 1.0)
    grad = randn(batch, length, heads, v.shape[3], dtype=v.dtype) if grad is None else grad
    (expected,), expected_grads = compute_reference(
        lambda *qkv: formulas.sparse_attention(
            *qkv, active, scale, causal, running_sum, bias, dropout_mask, dropout_scale
        ),
        [q, k, v],
        [grad],
    )

    tensors = [apply_layout(x, layout) for x in (q, k, v, active, bias, dropout_mask)]
    grad = apply_layout(grad.transpose(1, 2) if head_major else grad, layout)
    out, grads = run_attention(grad, *tensors, scale, dropout_scale, causal, running_sum, head_major)
    assert_matches(out, expected.transpose(1, 2) if head_major else expected, v.dtype)
    for actual_grad, expected_grad in zip(grads, expected_grads, strict=True):
        # With few keys a score's gradient is the small difference of terms of order one.
        assert_matches(actual_grad, expected_grad, v.dtype, max(expected_grad.nan_to_num().abs().max().item(), 2))


@each_form
@pytest.mark.parametrize(
    ("length", "key_length", "head_dim", "sample_count"),
    [(1, 1, 1, 1), (97, 97, 5, 6), (64, 32, 20, 3), (130, 33, 64, 2), (20, 20, 256, 3), (3, 70, 16, 70)],
)
def test_measure(form, length, key_length, head_dim, sample_count):
    check_measure(*create_inputs(length, key_length, head_dim)[:2], form, sample_count)


@each_form
@each_dtype
def test_measure_in_each_dtype(form, dtype):
    check_measure(*create_inputs(20, batch=2, dtype=dtype)[:2], form)


@each_form
@each_layout
def test_measure_with_strides(form, layout):
    check_measure(*create_inputs(20, batch=2)[:2], form, layout=layout)


def test_one_program_measures_several_blocks(override):
    override(get_gather_config, BLOCK_L=32)
    override(partition_rows, 64)
    check_measure(*create_inputs(100)[:2], "per_query")


@each_form
def test_measure_of_negative_scores_ignores_padding(form):
    q, k, _ = create_inputs(9)
    check_measure(q.abs(), -k.abs(), form)


@each_form
def test_measure_propagates_nan(form):
    q, k, _ = create_inputs(9)
    q[0, 2, 0, 1] = k[0, 0, 1, 3] = torch.nan
    check_measure(q, k, form)


@pytest.mark.parametrize("shape", [(9, 4), (4,)])
def test_sampled_keys_out_of_range_count_as_the_last(shape):
    q, k, _ = create_inputs(9)
    sample = torch.tensor([-1, 9, 2**31, 3], device=DEVICE).expand(shape)
    expected = formulas.sparsity_measure(q, k, torch.tensor([8, 8, 8, 3], device=DEVICE))
    assert_matches(kernels.sparsity_measure(q, k, sample)[0], expected)


def test_tf32_follows_pytorch(tf32):
    q, k, _ = create_inputs(32, head_dim=64)
    if not get_hardware(q.get_device()).has_tf32:
        pytest.skip("fp32 products are always exact on this GPU")
    error = kernels.sparsity_measure(q, k, None)[0] - formulas.sparsity_measure(q, k, None)
    assert 1e-4 < error.abs().max() < 0.1


@each_fill
@pytest.mark.parametrize("split_count", [1, 2])
def test_the_fill_and_its_gradient_keep_fp32_accuracy_under_tf32(tf32, override, split_count, running_sum):
    override(count_key_splits, split_count)
    q, k, v = create_inputs(100, heads=1)
    v, grad, active = v + 3, randn(1, 100, 1, 8) + 3, torch.tensor([[[0]]], device=DEVICE)
    grad[:, 0] = 0  # so that dv is the fill's gradient alone
    (expected,), (_, _, expected_dv) = compute_reference(
        lambda *qkv: formulas.sparse_attention(*qkv, active, 0.5, running_sum=running_sum), [q, k, v], [grad]
    )
    out, grads = run_attention(grad, q, k, v, active, None, None, 0.5, 1.0, False, running_sum, False)
    assert_matches(out[:, 1:], expected[:, 1:])
    assert_matches(grads[2], expected_dv)


@pytest.mark.parametrize(
    ("length", "key_length", "head_dim", "value_dim", "count"),
    [
        (1, 1, 1, 1, 1),
        (1, 9, 4, 4, 1),
        (9, 1, 4, 4, 3),
        (97, 97, 5, 20, 25),
        (64, 33, 20, 5, 31),  # leaves one slot of the tile spare
        (65, 32, 8, 8, 32),
        (70, 20, 8, 8, 64),  # two blocks of queries forward, one backward
        (70, 40, 8, 8, 70),
        (20, 20, 256, 256, 18),
    ],
)
def test_attention(length, key_length, head_dim, value_dim, count):
    check_attention(*create_inputs(length, key_length, head_dim, value_dim), count)


@each_dtype
@each_fill
@pytest.mark.parametrize("causal", [False, True])
def test_masks_and_fills(dtype, causal, running_sum):
    check_attention(*create_inputs(70, heads=1, dtype=dtype), 9, causal, running_sum)


@each_dtype
def test_bias_dropout_and_head_major_output(dtype):
    bias = randn(2, 1, 20, 35, dtype=dtype)
    check_attention(*create_inputs(20, 35, batch=2, dtype=dtype), 6, bias=bias, dropout=True, head_major=True)


@pytest.mark.parametrize(
    ("length", "split_count", "count", "running_sum"),
    [(130, 3, 7, False), (130, 3, 7, True), (70, 3, 2, False), (67, 2, 67, True)],
)
def test_split_keys(override, length, split_count, count, running_sum):
    override(count_key_splits, split_count)
    bias = randn(1, 1, length, length)
    check_attention(*create_inputs(length), count, running_sum, running_sum, bias, dropout=True, head_major=running_sum)


@pytest.mark.parametrize(("length", "key_length"), [(140, 9), (9, 140)])
def test_split_cross_attention(override, length, key_length):
    override(count_key_splits, 2)
    check_attention(*create_inputs(length, key_length, batch=2, heads=1), 5)


@each_dtype
def test_running_sum_with_several_query_blocks(dtype):
    check_attention(*create_inputs(80, heads=1, dtype=dtype), 70, causal=True, running_sum=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gradients_without_tensor_cores(override, dtype):
    override(get_backward_format, "fp32")
    check_attention(*create_inputs(40, heads=1, dtype=dtype), 9, causal=True, running_sum=True)


@pytest.mark.parametrize("split_count", [1, 2])
@pytest.mark.parametrize("blocked", [-torch.inf, torch.finfo(torch.float32).min])
def test_bias_that_blocks_whole_tiles(override, split_count, blocked):
    override(count_key_splits, split_count)
    bias = torch.zeros(1, 1, 5, 70, device=DEVICE)
    bias[..., :66] = blocked
    check_attention(*create_inputs(5, 70), 3, bias=bias)


@pytest.mark.parametrize("split_count", [1, 2])
@pytest.mark.parametrize("blocked", [-torch.inf, torch.finfo(torch.float32).min])
def test_fully_blocked_rows_are_nan_or_uniform_as_in_softmax(override, split_count, blocked):
    override(count_key_splits, split_count)
    bias = torch.zeros(1, 1, 5, 70, device=DEVICE)
    bias[:, :, 2] = blocked
    check_attention(*create_inputs(5, 70, heads=1), 5, bias=bias)


@each_layout
def test_attention_with_strides(layout):
    check_attention(*create_inputs(12, batch=2), 4, True, True, randn(2, 1, 12, 12), dropout=True, layout=layout)


@pytest.mark.parametrize(("split_count", "count"), [(1, 5), (2, 5), (1, 70)])
def test_gradients_are_column_blocks_of_one_packed_buffer(override, split_count, count):
    override(count_key_splits, split_count)
    heads, grad = randn(2, 70, 3, 1, 8).unbind(2), randn(2, 70, 1, 8)
    options = (draw_active_queries(heads[0], count), None, None, 0.5, 1.0, True, True, False)
    _, packed = run_attention(grad, *heads, *options)
    assert len({x.untyped_storage().data_ptr() for x in packed}) == 1
    torch.testing.assert_close(packed, run_attention(grad, *[x.contiguous() for x in heads], *options)[1])


@each_fill
def test_expanded_bias_and_gradient(running_sum):
    bias, grad = randn(12).expand(2, 1, 12, 12), randn(1).expand(2, 12, 2, 8)
    check_attention(*create_inputs(12, batch=2), 4, running_sum=running_sum, bias=bias, grad=grad)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_beyond_32_bits(axis):
    x = spread_beyond_int32(randn(3, 4, 3, 3, dtype=torch.float16), axis)
    check_measure(x, x, "per_query", 2)
    check_measure(x, x, "shared")
    check_attention(x, x, x, 2, running_sum=True, grad=x)


def test_large_fp16_scores_stay_finite():
    x = torch.full((1, 720, 1, 64), 10.0, dtype=torch.float16, device=DEVICE)
    v = randn(1, 720, 1, 64, dtype=torch.float16)
    check_measure(x, x, "shared", 35)
    check_attention(x, x, v, 35)


@each_fill
def test_nan_in_a_key_or_query_does_not_reach_the_lazy_rows(running_sum):
    q, k, v = create_inputs(20)
    active = draw_active_queries(q, 4)
    k[0, 3, 0, 0] = q[0, active[0, 1, 0], 1, 0] = v[0, 10, 1, 2] = torch.nan
    out = kernels.sparse_attention(q, k, v, active, None, None, 0.5, 1.0, False, running_sum, False)[0]
    assert_matches(out, formulas.sparse_attention(q, k, v, active, 0.5, running_sum=running_sum))


@pytest.mark.parametrize("split_count", [1, 2])
def test_active_rows_out_of_range_are_left_out(override, split_count):
    override(count_key_splits, split_count)
    q, k, v = create_inputs(9, heads=1)
    active, grad = torch.tensor([[[4, -1, 9, 2**32 + 1]]], device=DEVICE), randn(1, 9, 1, 8)
    (expected,), expected_grads = compute_reference(
        lambda *qkv: formulas.sparse_attention(*qkv, active[..., :1], 0.5), [q, k, v], [grad]
    )
    out, grads = run_attention(grad, q, k, v, active, None, None, 0.5, 1.0, False, False, False)
    for actual, expected_result in zip([out, *grads], [expected, *expected_grads], strict=True):
        assert_matches(actual, expected_result)


@pytest.mark.parametrize("split_count", [1, 2])
def test_logsumexp_is_in_natural_units(override, split_count):
    override(count_key_splits, split_count)
    q, k, v = create_inputs(9, 70)
    active = draw_active_queries(q, 3)
    logsumexp = kernels.sparse_attention(q, k, v, active, None, None, 0.5, 1.0, False, False, False)[1][1]
    scores = 0.5 * torch.einsum("blhe,bshe->bhls", q.double(), k.double())
    assert_matches(logsumexp, scores.logsumexp(3).gather(2, active))


@settings(max_examples=15)
@given(st.integers(1, 80), st.integers(1, 24), st.integers(1, 24), dtypes, layouts, seeds, st.data())
def test_any_case(length, head_dim, value_dim, dtype, layout, seed, data):
    torch.manual_seed(seed)
    causal, running_sum, dropout, head_major = (data.draw(st.booleans()) for _ in range(4))
    key_length = length if causal or running_sum else data.draw(st.integers(1, 80))
    q, k, v = create_inputs(length, key_length, head_dim, value_dim, heads=1, dtype=dtype)
    check_measure(q, k, data.draw(st.sampled_from(["per_query", "shared", "exact"])), layout=layout)
    count = data.draw(st.integers(1, length))
    check_attention(q, k, v, count, causal, running_sum, None, dropout, head_major, layout)


@pytest.mark.parametrize("factor", [0.01, 0.6, 5])
def test_per_sample_counts_follow_the_rule(factor):
    lengths = torch.tensor([1, 2, 3, 7, 8, 20, 21, 54, 55, 148, 149], device=DEVICE)
    active, _ = kernels.top_queries(randn(11, 1, 149), ops.sparse_count(149, factor), lengths, factor)
    assert (active >= 0).sum(2).flatten().tolist() == [ops.sparse_count(n, factor) for n in lengths.tolist()]
    assert (active < lengths[:, None, None]).all()


@pytest.mark.parametrize(("is_sparse", "causal"), [(True, False), (True, True), (False, True)])
def test_split_keys_in_a_padded_batch_with_a_learned_bias(override, is_sparse, causal):
    override(count_key_splits, 2)
    lengths, bias = torch.tensor([67, 9], device=DEVICE), randn(1, 1, 70, 70)
    active = torch.tensor([[[3, 66, 8]], [[-1, 8, 0]]], device=DEVICE)
    options = {"causal": causal, "lengths": lengths}

    def compute_attention(q, k, v, bias):
        if is_sparse:
            return ops.sparse_attention(q, k, v, active, bias=bias, fill="mean", **options)
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return dense_attention(*heads, bias=bias, scale=0.3, key_lengths=lengths, **options)

    inputs = create_inputs(70, batch=2, heads=1)
    with tsfast.use_backend("triton"):
        assert_matches_formula(compute_attention, use_reference(compute_attention), *inputs, bias)
