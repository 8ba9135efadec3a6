import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tsfast
from tests import formulas
from tests.accuracy import assert_close, assert_matches_formula
from tests.ops.attention_support import assert_as_accurate_as_reference, create_heads, draw_active_queries
from tsfast import ops
from tsfast.backends.pytorch.gather import compute_bag_dots, gather_dot
from tsfast.ops.counts import is_delay_count_unclamped

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@given(data=st.data(), length=st.integers(1, 90), keys=st.integers(1, 90), dtype=st.sampled_from(DTYPES))
def test_measure_matches_the_formula(device, data, length, keys, dtype):
    q, k, _ = create_heads(2, length, keys, 1, data.draw(st.sampled_from([1, 5, 20])), 1, dtype=dtype, device=device)
    size = data.draw(st.integers(1, 8))
    shape = data.draw(st.sampled_from([(length, size), (size,), None]))
    sample = shape and torch.randint(keys, shape, device=device)
    assert_close(ops.sparsity_measure(q, k, sample), formulas.sparsity_measure(q, k, sample))


@pytest.mark.parametrize("products", [gather_dot, compute_bag_dots])
@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("keys", [3, 5, 9])
def test_gathered_products_take_unsorted_and_repeated_rows(products, checked, keys):
    rows, table, index = torch.randn(7, 4), torch.randn(keys, 4), torch.randint(keys, (7, 5))
    with torch.sparse.check_sparse_tensor_invariants(checked):
        assert_close(products(rows, table, index).view(7, 5), (rows @ table.T).gather(1, index))


@given(
    data=st.data(),
    length=st.integers(1, 70),
    causal=st.booleans(),
    head_major=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_attention_matches_the_formula(device, data, length, causal, head_major, dtype):
    keys = length if causal else data.draw(st.integers(1, 70))
    sizes = [data.draw(st.sampled_from(choices)) for choices in ([1, 2], [5, 20], [3, 16])]
    q, k, v = create_heads(data.draw(st.integers(1, 2)), length, keys, *sizes, dtype=dtype, device=device)
    active = draw_active_queries(q, data.draw(st.integers(1, length)))

    def compute_attention(q, k, v):
        out = ops.sparse_attention(q, k, v, active, causal=causal, head_major=head_major)
        assert out.is_contiguous()
        assert out.dtype == dtype
        return out.transpose(1, 2) if head_major else out

    scale = q.shape[-1] ** -0.5
    assert_matches_formula(
        compute_attention, lambda *x: formulas.sparse_attention(*x, active, scale, causal, causal), q, k, v
    )


def test_dropout_keeps_the_expectation():
    q, k, v = (x.expand(4000, -1, -1, -1) for x in create_heads(1, 6, 6, 1, 4, 4))
    active = torch.tensor([1, 4]).expand(4000, 1, -1)
    dropped = ops.sparse_attention(q, k, v, active, dropout=0.3)
    assert dropped[:, 1].std(0).min() > 0.05
    assert_close(dropped.mean(0), ops.sparse_attention(q, k, v, active)[0], tolerance=0.05)


@pytest.mark.parametrize("measure", ["sampled", "shared", "exact"])
def test_the_selected_queries_are_a_top_set(device, measure):
    q, k, v = create_heads(2, 60, 45, 2, 8, 8, device=device)
    torch.manual_seed(3)
    _, active = ops.prob_attention(q, k, v, 3, measure=measure)
    torch.manual_seed(3)
    sample = None if measure == "exact" else torch.randint(45, (60, 12) if measure == "sampled" else (12,)).to(device)
    scores = formulas.sparsity_measure(q, k, sample)
    assert active.shape == (2, 2, 15)
    assert_close(scores.gather(2, active).sort(descending=True).values, scores.topk(15).values, tolerance=1e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("chunk", [40_000, 400_000], ids=["by heads", "by samples"])
def test_large_batches_in_slices(causal, chunk, monkeypatch):
    monkeypatch.setattr("tsfast.backends.pytorch.thresholds.THREAD_CHUNK", chunk)
    q, k, v = create_heads(5, 300, 300, 5, 64, 8)
    sample, active = torch.randint(300, (300, 20)), draw_active_queries(q, 20)
    for key_sample in (sample, sample[:, 0]):
        assert_close(ops.sparsity_measure(q, k, key_sample), formulas.sparsity_measure(q, k, key_sample))
    assert_matches_formula(
        lambda *x: ops.sparse_attention(*x, active, causal=causal, head_major=causal).transpose(1, 1 + causal),
        lambda *x: formulas.sparse_attention(*x, active, 0.125, causal, causal),
        *(q, k, v),
    )


def test_the_exact_measure_in_tiles():
    q, k, _ = create_heads(1, 1100, 1100, 4, 4, 1)
    assert_close(ops.sparsity_measure(q, k), formulas.sparsity_measure(q, k))


@pytest.mark.parametrize("causal", [False, True])
def test_gradcheck(causal):
    inputs = create_heads(2, 9, 9, 2, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda *x: ops.prob_attention(*x, 1, causal=causal, measure="exact")[0], inputs)


def test_half_precision_with_large_scores(device):
    q = torch.full((1, 720, 1, 64), 10.0, dtype=torch.float16, device=device)
    v = torch.randn_like(q)
    out, _ = ops.prob_attention(q, q, v, 1, measure="shared")
    assert_close(out, v.double().mean(1, keepdim=True).expand_as(v))


@pytest.mark.parametrize(("length", "keys", "factor"), [(1, 1, 5), (1, 9, 5), (9, 1, 5), (6, 6, 1000), (30, 30, 0.01)])
def test_counts_stay_between_one_and_the_length(device, length, keys, factor):
    q, k, v = create_heads(1, length, keys, 1, 4, 4, device=device)
    out, active = ops.prob_attention(q, k, v, factor)
    assert active.shape[-1] == (1 if factor < 1 else length)
    assert_close(out, formulas.sparse_attention(q, k, v, active, 0.5))


@given(length=st.integers(2, 10**6) | st.sampled_from([2, 7, 20, 54, 148, 403, 1096, 2980]), factor=st.integers(1, 9))
def test_counts_follow_the_papers(length, factor):
    assert ops.sparse_count(length, factor) == min(factor * math.ceil(math.log(length)), length)
    assert ops.sparse_count(length, factor, log1p=True) == min(factor * math.ceil(math.log1p(length)), length)
    assert ops.delay_count(length, factor) == max(1, min(int(factor * math.log(length)), length))


@given(length=st.integers(1, 300), factor=st.floats(0.01, 40))
def test_the_hosts_delay_count_is_only_trusted_where_it_is_legal(length, factor):
    if is_delay_count_unclamped(length, factor):
        assert 1 <= int(factor * math.log(length)) < length
    else:
        assert length <= factor or not 1 <= int(factor * math.log(length)) < length


def test_a_nan_stays_in_its_sample(device):
    q, k, v = create_heads(2, 40, 40, 1, 4, 4, device=device)
    q[0, 7, 0, 0] = torch.nan
    out, active = ops.prob_attention(q, k, v, 1)
    assert 7 in active[0]
    assert out[0, 7].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize(("length", "keys"), [(20, 20), (12, 20), (20, 12)])
def test_the_map_reproduces_the_output(length, keys):
    q, k, v = create_heads(2, length, keys, 2, 4, 4)
    out, attention = tsfast.nn.ProbAttention(False, 2, output_attention=True)(q, k, v, None)
    assert attention.shape == (2, 2, max(length, keys), keys)
    assert_close(out, (attention[:, :, :length] @ v.transpose(1, 2)).transpose(1, 2))


def test_the_seeded_sample_is_fixed_and_uniform():
    state, cpu = torch.get_rng_state(), torch.device("cpu")
    sample = ops.sample_keys(50, (400, 25), cpu, seed=0)
    assert torch.equal(state, torch.get_rng_state())
    assert sample[0, :6].tolist() == [47, 45, 5, 26, 25, 39]  # stored models forecast with this sample
    assert not torch.equal(sample, ops.sample_keys(50, (400, 25), cpu, seed=1))
    assert ((sample.flatten().bincount(minlength=50) - 200) ** 2 / 200).sum() < 90  # chi-squared, 49 degrees


@pytest.mark.parametrize("level", [1e-6, 3, 30, 1e3, 1e8])
@pytest.mark.parametrize("causal", [False, True])
def test_gradients_are_as_accurate_as_the_formula_at_any_level(device, level, causal):
    q, k, v = (level * (1 + 0.3 * x) for x in create_heads(1, 40, 40, 2, 8, 8, device=device))
    active = draw_active_queries(q, 12)
    assert_as_accurate_as_reference(lambda *x: ops.sparse_attention(*x, active, causal=causal), q, k, v)


@pytest.mark.parametrize("module_class", [tsfast.nn.ProbAttention, tsfast.nn.FullAttention])
def test_a_parameter_as_scale_gets_its_gradient(device, module_class):
    q, k, v = create_heads(2, 9, 9, 2, 4, 4, device=device)
    module = module_class(False, 100, torch.nn.Parameter(torch.tensor([0.7], device=device)), 0.0)
    scale = module.scale.detach().double().requires_grad_()
    scores = torch.einsum("blhe,bshe->bhls", q.double(), k.double()) * scale
    torch.einsum("bhls,bshd->blhd", scores.softmax(3), v.double()).square().sum().backward()
    module(q, k, v)[0].square().sum().backward()
    assert_close(module.scale.grad, scale.grad)


@pytest.mark.parametrize("measure", ["sampled", "shared", "exact"])
def test_selective_checkpointing_may_save_matmuls(each_code_path, measure):
    inputs = create_heads(3, 30, 30, 2, 4, 4, requires_grad=True)
    create_contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])

    def compute_loss(*heads):
        return ops.prob_attention(*heads, 3, causal=True, measure=measure, seed=0)[0].square().sum()

    loss = checkpoint(compute_loss, *inputs, use_reentrant=False, context_fn=create_contexts)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), torch.autograd.grad(compute_loss(*inputs), inputs))
