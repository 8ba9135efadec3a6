import pytest
import torch

from tests.accuracy import assert_close, assert_gradients_close, get_parameter_gradients
from tsfast import nn
from tsfast.ops.auto_correlation_stages import should_fold_weights


@pytest.mark.parametrize(
    ("granularity", "d_keys"), [("sample", None), ("sample", 2), ("head", None)], ids=["folded", "unfolded", "per head"]
)
@pytest.mark.parametrize("is_cross", [False, True])
def test_a_layer_gives_each_padded_sample_its_own_result(granularity, d_keys, is_cross):
    layer = nn.AutoCorrelationLayer(nn.AutoCorrelation(factor=2, granularity=granularity), 6, 2, d_keys).double()
    lengths, key_lengths = [20, 11, 3], [7, 24, 3] if is_cross else [20, 11, 3]
    samples = [torch.randn(length, 6).double() for length in lengths]
    sources = [torch.randn(length, 6).double() for length in key_lengths] if is_cross else samples
    outputs = [layer(x[None], source[None], source[None])[0][0] for x, source in zip(samples, sources, strict=True)]
    expected = torch.nn.utils.rnn.pad_sequence(outputs, batch_first=True)
    expected.square().sum().backward()
    expected_grads = get_parameter_gradients(layer)

    layer.zero_grad()
    x = torch.nn.utils.rnn.pad_sequence(samples, True, torch.nan)
    source = torch.nn.utils.rnn.pad_sequence(sources, True, torch.nan) if is_cross else x
    options = {"key_lengths": torch.tensor(key_lengths)} if is_cross else {}
    actual, _ = layer(x, source, source, lengths=torch.tensor(lengths), **options)
    actual.square().sum().backward()
    assert_close(actual, expected)
    assert_gradients_close(get_parameter_gradients(layer), expected_grads)


@pytest.mark.parametrize(("dtype", "min_kernel_rows"), [(torch.float32, 25), (torch.float16, 129)])
def test_the_kernels_fold_weights_only_for_more_rows(backend, device, dtype, min_kernel_rows):
    weight, min_rows = torch.empty(8, 8), min_kernel_rows if backend == "triton" else 9
    x = torch.empty(1, min_rows, 8, dtype=dtype, device=device)
    assert should_fold_weights(x, weight)
    assert not should_fold_weights(x[:, 1:], weight)
    assert not should_fold_weights(x, weight[1:])


def test_a_layer_accepts_an_empty_batch():
    x = torch.randn(0, 9, 6)
    assert nn.AutoCorrelationLayer(nn.AutoCorrelation(), 6, 2)(x, x, x)[0].shape == x.shape
