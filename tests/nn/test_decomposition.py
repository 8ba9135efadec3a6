import pytest
import torch

from tests import formulas
from tests.accuracy import assert_close
from tsfast import nn

WINDOWS = [3, 8, 25]


@pytest.mark.parametrize("variant", ["mean", "gated", "gated with a hook"])
def test_several_windows_match_the_formula(variant):
    module, x = nn.MultiSeriesDecomp(WINDOWS, gated=variant != "mean").double(), torch.randn(2, 30, 4).double()
    if variant == "gated with a hook":
        module.layer.register_forward_hook(lambda module, args, output: 2 * output)
    trends = torch.stack([formulas.series_decomp(x, window)[1] for window in WINDOWS], 3)
    expected = trends.mean(3) if variant == "mean" else (trends * module.layer(x[..., None]).softmax(3)).sum(3)
    seasonal, trend = module(x)
    assert_close(trend, expected)
    assert_close(seasonal, x - expected)
    assert list(module.state_dict()) == ([] if variant == "mean" else ["layer.weight", "layer.bias"])


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: nn.SeriesDecomp(5),
        lambda: nn.MultiSeriesDecomp(WINDOWS),
        lambda: nn.MultiSeriesDecomp(WINDOWS, gated=True),
        lambda: nn.SeasonalNorm(4),
    ],
    ids=["one window", "mean", "gated", "norm"],
)
def test_each_padded_sample_gets_its_own_result(create_module):
    module, x = create_module().double(), torch.randn(2, 30, 4).double()
    x[1, 11:] = torch.nan
    x.requires_grad_()
    actual, expected = module(x, lengths=torch.tensor([30, 11])), module(x[1:, :11])
    actual, expected = (torch.cat(y, 2) if isinstance(y, tuple) else y for y in (actual, expected))
    assert_close(actual[1:, :11], expected)
    assert not actual[1, 11:].any()
    inputs = [x, *module.parameters()]
    actual_grads = torch.autograd.grad(actual[1:].sin().sum(), inputs)
    torch.testing.assert_close(actual_grads, torch.autograd.grad(expected.sin().sum(), inputs))


@pytest.mark.parametrize("kernel_size", [[], 25, [3, 0]])
def test_invalid_windows(kernel_size):
    with pytest.raises(ValueError, match="kernel_size must be"):
        nn.MultiSeriesDecomp(kernel_size)
