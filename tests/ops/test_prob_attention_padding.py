"""In a padded batch, each sample gets the result that it would get alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import assert_close
from tests.ops.attention_support import compute_output_and_gradients, create_heads
from tsfast import ops
from tsfast.nn import AttentionLayer, FullAttention, ProbAttention


def pad_with_nan(x, lengths):
    return torch.stack([torch.cat([row[:n], row[n:] * torch.nan]) for row, n in zip(x, lengths, strict=True)])


def assert_matches_samples_alone(function, inputs, lengths, key_lengths=None):
    """`function(q, k, v, **lengths)` returns a tensor with the queries' batch and time axes."""
    keywords = {"lengths": lengths} | ({"key_lengths": key_lengths} if key_lengths else {})
    keywords = {name: torch.tensor(value, device=inputs[0].device) for name, value in keywords.items()}
    all_lengths = [lengths, lengths, key_lengths or lengths, key_lengths or lengths]  # of out, dq, dk and dv
    inputs = [pad_with_nan(x, x_lengths) for x, x_lengths in zip(inputs, all_lengths[1:], strict=True)]
    grad = pad_with_nan(torch.randn(*inputs[0].shape[:2], *inputs[2].shape[2:]), lengths)
    results = compute_output_and_gradients(lambda *x: function(*x, **keywords), inputs, grad)
    for i, counts in enumerate(zip(*all_lengths, strict=True)):
        sample_grad, *sample_inputs = (x[i : i + 1, :n] for x, n in zip((grad, *inputs), counts, strict=True))
        expected_results = compute_output_and_gradients(function, sample_inputs, sample_grad)
        for actual, expected, count in zip(results, expected_results, counts, strict=True):
            assert_close(actual[i, :count], expected[0], floor=1)
            assert not actual[i, count:].any()


@settings(max_examples=8)
@given(data=st.data(), causal=st.booleans(), fill=st.sampled_from([None, "sum", "mean"]), seed=st.integers(0, 2**40))
def test_prob_attention(device, data, causal, fill, seed):
    length, key_length = 40, 40 if causal else 23
    lengths = data.draw(st.lists(st.integers(1, length), min_size=2, max_size=2))
    key_lengths = None if causal else data.draw(st.lists(st.integers(3, key_length), min_size=2, max_size=2))
    options = {"causal": causal, "fill": fill, "measure": data.draw(st.sampled_from(["sampled", "shared", "exact"]))}
    torch.manual_seed(seed)
    heads = create_heads(2, length, key_length, 1, 5, 3, device=device)
    assert_matches_samples_alone(
        lambda *x, **padding: ops.prob_attention(*x, 2, seed=seed, **options, **padding)[0], heads, lengths, key_lengths
    )


@pytest.mark.parametrize("measure", ["sampled", "shared", "exact"])
def test_prob_attention_in_slices(each_code_path, measure):
    assert_matches_samples_alone(
        lambda *x, **padding: ops.prob_attention(*x, 2, measure=measure, seed=3, **padding)[0],
        create_heads(3, 60, 60, 4, 8, 8),
        [60, 9, 31],
    )


@pytest.mark.parametrize(("causal", "key_lengths"), [(True, None), (False, [5, 20])])
@pytest.mark.parametrize("output_attention", [False, True])
def test_full_attention(device, causal, key_lengths, output_attention):
    module = FullAttention(causal, attention_dropout=0.0, output_attention=output_attention)
    heads = create_heads(2, 20, 20, 1, 5, 3, device=device)
    assert_matches_samples_alone(lambda *x, **padding: module(*x, **padding)[0], heads, [17, 1], key_lengths)


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("operator", ["sparse", "head_major", "dense"])
def test_attention_layer_merges_heads_by_each_length(operator, mix):
    sparse = ProbAttention(True, 1, eval_seed=0, head_major=operator == "head_major")
    layer = AttentionLayer(FullAttention() if operator == "dense" else sparse, 6, 3, mix=mix).eval()
    assert_matches_samples_alone(lambda *x, **padding: layer(*x, **padding)[0], torch.randn(3, 3, 14, 6), [14, 8, 1])


@pytest.mark.parametrize("measure", ["sampled", "shared"])
def test_an_unpadded_sample_gets_the_random_keys_of_a_plain_call(device, measure):
    q, k, _ = create_heads(2, 30, 30, 1, 4, 4, device=device)
    selections = []
    for lengths in (None, torch.tensor([30, 11], device=device)):
        torch.manual_seed(1)
        selections.append(ops.select_queries(q, k, 2, measure=measure, lengths=lengths).sort().values)
    assert torch.equal(selections[0][0], selections[1][0])
    assert selections[1][1, 0, :2].tolist() == [-1, -1]


@pytest.mark.parametrize(("length", "key_length"), [(12, 9), (5, 9)])
def test_the_map_is_padded_with_zeros(length, key_length):
    q, k, v = create_heads(1, 16, 14, 2, 4, 4)
    module = ProbAttention(False, 1, output_attention=True, measure="exact")
    _, padded = module(q, k, v, lengths=torch.tensor([length]), key_lengths=torch.tensor([key_length]))
    _, alone = module(q[:, :length], k[:, :key_length], v[:, :key_length])
    assert_close(padded, torch.nn.functional.pad(alone, (0, 14 - alone.shape[3], 0, 16 - alone.shape[2])))


def test_other_lengths_reuse_the_compiled_graph():
    def compute_attention(q, k, v, lengths):
        out = ops.prob_attention(q, k, v, 2, causal=True, fill="mean", seed=0, lengths=lengths)[0]
        return FullAttention.forward(dense, out, k, v, lengths=lengths)[0]

    dense, heads = FullAttention(attention_dropout=0.0), create_heads(2, 20, 20, 2, 4, 4)
    compiled = torch.compile(compute_attention, backend="aot_eager", fullgraph=True)
    for lengths, stance in ((torch.tensor([20, 7]), "default"), (torch.tensor([3, 12]), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            actual = compute_output_and_gradients(lambda *x, n=lengths: compiled(*x, n), heads, heads[0])
        expected = compute_output_and_gradients(lambda *x, n=lengths: compute_attention(*x, n), heads, heads[0])
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("module_class", [ProbAttention, FullAttention])
@pytest.mark.parametrize("is_padded", [False, True])
def test_an_empty_batch_gives_empty_results(device, module_class, is_padded):
    layer = AttentionLayer(module_class(), 8, 2, mix=True).to(device)
    x = torch.randn(0, 9, 8, device=device, requires_grad=True)
    out, _ = layer(x, x, x, lengths=torch.zeros(0, dtype=torch.int64, device=device) if is_padded else None)
    assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == (0, 9, 8)


def test_invalid_lengths_are_rejected():
    heads, lengths = create_heads(2, 6, 6, 1, 4, 4), torch.tensor([6, 2])
    with pytest.raises(ValueError, match="key_lengths must be None"):
        ops.prob_attention(*heads, causal=True, lengths=lengths, key_lengths=lengths + 0)
    with pytest.raises(ValueError, match=r"lengths must lie in \[1, 6\]"):
        ops.prob_attention(*heads, lengths=lengths + 1)
    with pytest.raises(IndexError, match=r"active must lie in \[0, lengths\[b\]\)"):
        ops.sparse_attention(*heads, torch.full((2, 1, 1), 3), lengths=lengths)
