"""Padded batches, delays per head and per channel, and empty batches."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tsfast
from tests.accuracy import assert_close, assert_matches_formula
from tsfast import ops
from tsfast.backends.reference.auto_correlation import count_delays

GRANULARITIES = ["sample", "head", "channel"]


def generate_heads(batch_size, length, key_count, device="cpu", head_dim=2):
    return [torch.randn(batch_size, count, 2, head_dim, device=device) / 2 for count in (length, key_count, key_count)]


def fill_with_nan(x, lengths):
    for sample, length in zip(x, lengths or (), strict=False):
        sample[length:] = torch.nan
    return x


def correlate_separately(q, k, v, granularity, lengths, key_lengths):
    """The reference on each unpadded sample, with one call for each head or channel."""
    output = q.new_zeros(q.shape)
    heads = [slice(None)] if granularity == "sample" else [slice(i, i + 1) for i in range(q.shape[2])]
    channels = [slice(i, i + 1) for i in range(q.shape[3])] if granularity == "channel" else [slice(None)]
    for b in range(len(q)):
        length = lengths[b] if lengths else q.shape[1]
        key_count = key_lengths[b] if key_lengths else length
        for head, channel in ((head, channel) for head in heads for channel in channels):
            inputs = [x[b : b + 1, :count, head, channel] for x, count in ((q, length), (k, key_count), (v, key_count))]
            with tsfast.use_backend("reference"):
                output[b, :length, head, channel] = ops.auto_correlation(*inputs, 1.5)[0][0]
    return output


def check_separate_results(device, length, key_count, granularity, lengths=None, key_lengths=None):
    q, k, v = generate_heads(len(lengths or key_lengths or [0, 0]), length, key_count, device)
    q, k, v = fill_with_nan(q, lengths), *(fill_with_nan(x, key_lengths or lengths) for x in (k, v))
    named_lengths = {"lengths": lengths, "key_lengths": key_lengths}
    options = {name: torch.tensor(values, device=device) for name, values in named_lengths.items() if values}
    assert_matches_formula(
        lambda *x: ops.auto_correlation(*x, 1.5, granularity=granularity, **options)[0],
        lambda *x: correlate_separately(*x, granularity, lengths, key_lengths),
        *(q, k, v),
    )


@settings(max_examples=6)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(["queries", "keys", "both"]), st.data())
def test_each_sample_gets_its_own_result(device, length, key_count, padded, data):
    lengths = data.draw(st.lists(st.integers(1, length), min_size=2, max_size=2)) if padded != "keys" else None
    key_lengths = (
        data.draw(st.lists(st.integers(1, key_count), min_size=2, max_size=2)) if padded != "queries" else None
    )
    check_separate_results(device, length, key_count, "sample", lengths, key_lengths)


def test_lengths_at_tile_boundaries(device):
    check_separate_results(device, 66, 66, "sample", [66, 64, 33, 1])


@pytest.mark.parametrize("granularity", GRANULARITIES[1:])
@pytest.mark.parametrize(("lengths", "key_lengths"), [(None, None), ([19, 7], [4, 15])])
def test_each_head_or_channel_gets_its_own_result(device, granularity, lengths, key_lengths):
    check_separate_results(device, 19, 15, granularity, lengths, key_lengths)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_chunks_and_fft_of_the_pytorch_backend(each_code_path, granularity):
    with tsfast.use_backend("pytorch"):
        check_separate_results("cpu", 41, 50, granularity, [41, 40, 9, 41, 2], [50, 3, 20, 41, 1])


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("granularity", "lengths"), [("sample", [12, 5]), ("channel", [7]), ("channel", None)])
def test_kernels_for_long_series(device, monkeypatch, granularity, lengths):
    monkeypatch.setattr("tsfast_kernels.auto_correlation.lags.get_max_gram_length", lambda dtype: 0)
    monkeypatch.setattr("tsfast_kernels.auto_correlation.lags.MAX_PER_CHANNEL_GRAM_LENGTH", 0)
    check_separate_results(device, 12, 12, granularity, lengths)


def test_unused_slots_have_no_weight(device):
    lengths = [30, 8, 2]
    inputs = generate_heads(3, 30, 30, device)
    _, (delays, weights, _) = ops.auto_correlation(*inputs, 2, lengths=torch.tensor(lengths, device=device))
    assert (weights > 0).sum(1).tolist() == [ops.delay_count(length, 2) for length in lengths]
    assert not delays[weights == 0].any()


@pytest.mark.parametrize("factor", [0.3, 1, 2.5, 3, 40])
def test_delay_counts_on_the_device_equal_those_in_python(factor):
    counts = count_delays(torch.arange(1, 3000), factor, ops.delay_count(3000, factor))
    assert counts.tolist() == [ops.delay_count(length, factor) for length in range(1, 3000)]


@pytest.mark.parametrize(("granularity", "shape"), [("head", (3, 2, 2)), ("channel", (3, 2, 4, 2))])
@pytest.mark.parametrize("short_inverse", [False, True])
def test_returned_delays_reproduce_the_output(granularity, shape, short_inverse):
    q, k, v = generate_heads(3, 13, 13, head_dim=4)
    output, (delays, weights, _) = ops.auto_correlation(q, k, v, granularity=granularity, short_inverse=short_inverse)
    scores = ops.correlation_map(q, k, short_inverse=short_inverse).movedim(1, 3)
    assert delays.shape == shape
    assert torch.equal(delays, (scores.mean(2) if granularity == "head" else scores).topk(2).indices)
    assert_close(ops.aggregate_delays(v, delays, weights), output)


def test_the_map_follows_each_length():
    q, k, _ = (fill_with_nan(x, [12, 7]) for x in generate_heads(2, 12, 12))
    actual = ops.correlation_map(q, k, lengths=torch.tensor([12, 7]), key_lengths=torch.tensor([12, 5]))
    assert_close(actual[1:, :7], ops.correlation_map(q[1:, :7], k[1:, :5]))
    assert not actual[1, 7:].any()


def test_second_derivatives_of_a_padded_batch():
    inputs, lengths = [x.double().requires_grad_() for x in generate_heads(2, 5, 5, head_dim=1)], torch.tensor([5, 3])
    assert torch.autograd.gradgradcheck(lambda *x: ops.auto_correlation(*x, 2, lengths=lengths)[0], inputs)


def test_one_compiled_graph_serves_all_lengths():
    def run_operators(q, k, v, lengths):
        output, _ = ops.auto_correlation(q, k, v, 2, granularity="head", lengths=lengths)
        output = output.flatten(2)
        return ops.residual_decomp(output, output, 5, lengths=lengths, running_trend=output)

    compiled = torch.compile(run_operators, backend="aot_eager", fullgraph=True)
    for lengths, stance in (([20, 9], "default"), ([3, 17], "fail_on_recompile")):
        lengths = torch.tensor(lengths)
        inputs = [x.requires_grad_() for x in generate_heads(2, 20, 20)]
        with torch.compiler.set_stance(stance):
            results = [run(*inputs, lengths) for run in (compiled, run_operators)]
        grads = [torch.autograd.grad((seasonal * trend).sum(), inputs) for seasonal, trend in results]
        torch.testing.assert_close((results[0], grads[0]), (results[1], grads[1]))


@pytest.mark.parametrize("options", [{"shared": True}, {"granularity": "channel", "short_inverse": True}, {}])
def test_an_empty_batch_gives_empty_results(device, options):
    inputs = [x.requires_grad_() for x in generate_heads(0, 9, 6, device)]
    output, selection = ops.auto_correlation(
        *inputs, **options, lengths=None if options else inputs[0].new_ones(0).long()
    )
    assert (output.shape, selection.delays.numel()) == ((0, 9, 2, 2), 0)
    assert [grad.shape for grad in torch.autograd.grad(output.sum(), inputs)] == [x.shape for x in inputs]
    assert ops.correlation_map(*inputs[:2]).shape == (0, 9, 2, 2)
    assert ops.aggregate_delays(inputs[2], *ops.top_delays(*inputs[:2], 2)).shape == (0, 9, 2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"granularity": "batch"}, "granularity must be 'sample', 'head' or 'channel'"),
        ({"granularity": "channel"}, "needs values with D = E = 2, got D = 1"),
        ({"granularity": "head", "shared": True}, "shared must be False"),
        ({"lengths": torch.tensor([3, 4]), "shared": True}, "shared must be False"),
        ({"lengths": torch.tensor([3, 4]), "short_inverse": True}, "short_inverse must be False"),
        ({"key_lengths": torch.tensor([3, 7])}, r"key_lengths must lie in \[1, 6\]"),
    ],
)
def test_invalid_options(options, message):
    q, k, v = generate_heads(2, 9, 6)
    with pytest.raises(ValueError, match=message):
        ops.auto_correlation(q, k, v[..., :1], **options)
