"""Inputs and comparisons for the kernel tests."""

import pytest
import torch
from hypothesis import strategies as st

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "reversed_axes", "sliced", "misaligned"]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_layout = pytest.mark.parametrize("layout", LAYOUTS[1:])
dtypes, layouts, seeds = st.sampled_from(DTYPES), st.sampled_from(LAYOUTS), st.integers(0, 2**16)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def randint(low, high, *shape):
    return torch.randint(low, high, shape).to(DEVICE)


def get_dropout_mask(*shape):
    return (torch.rand(shape) < 0.8).to(DEVICE)


def apply_layout(x, layout):
    """The same values with other strides."""
    if x is None or layout == "contiguous":
        return x
    if layout == "reversed_axes":
        axes = list(reversed(range(x.dim())))
        return x.permute(axes).contiguous().permute(axes)
    if layout == "sliced":
        return x.new_zeros([2 * size + 1 for size in x.shape])[(slice(1, None, 2),) * x.dim()].copy_(x)
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def spread_beyond_int32(x, axis):
    """The same values, with the last index of one axis 2^31 elements in. The memory between is never touched."""
    strides = list(x.contiguous().stride())
    strides[axis] = -(-(2**31) // (x.shape[axis] - 1))
    storage = torch.UntypedStorage((strides[axis] * (x.shape[axis] - 1) + x.numel()) * x.itemsize, device=x.device)
    return x.new_empty(0).set_(storage, 0, x.shape, strides).copy_(x)


def compute_reference(formula, inputs, upstream):
    """The formula's float64 results, and its gradients for `upstream`, whose entries may be None."""
    inputs = [x.double().requires_grad_() for x in inputs]
    results = formula(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((result * grad).sum() for result, grad in zip(results, upstream, strict=True) if grad is not None)
    return [result.detach() for result in results], torch.autograd.grad(loss, inputs)


def assert_matches(actual, expected, dtype=torch.float32, scale=None):
    """`actual` is contiguous, of `dtype`, and within rounding of the float64 `expected`, with NaN in the same places.

    Errors are measured against the largest expected value, or `scale` where a result is a difference of larger terms.
    Half precision is allowed two units of its rounding; fp32, which also does the accumulating, thirty-two.
    """
    assert actual.dtype == dtype
    assert actual.is_contiguous()
    if scale is None:
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = torch.finfo(dtype).eps * (32 if dtype == torch.float32 else 2)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * scale, equal_nan=True)
