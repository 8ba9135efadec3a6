"""Each operator's forward and backward passes on meta tensors, which have no values: a read on the CPU raises."""

import contextlib
from unittest import mock

import torch

import tsfast
import tsfast_kernels
from tsfast import ops


@contextlib.contextmanager
def use_kernels():
    """Select the kernels for tensors on any device."""
    with mock.patch.object(tsfast_kernels, "supports", lambda device: True), tsfast.use_backend("triton"):
        yield


def _create_tensor(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def _create_leaves(count, *shape, dtype):
    return [_create_tensor(*shape, dtype=dtype).requires_grad_() for _ in range(count)]


def _run_backward(outputs, leaves):
    torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs])


@use_kernels()
def run_measure(dtype, batch=32, length=720, heads=8, width=64, form="per_query"):
    """`form` is "per_query", "shared" or "exact"."""
    q, count = _create_tensor(batch, length, heads, width, dtype=dtype), ops.sparse_count(length, 5)
    sample = _create_tensor(length, count, dtype=torch.int64)
    scores = ops.sparsity_measure(q, q, {"per_query": sample, "shared": sample[0], "exact": None}[form])
    ops.top_queries(scores, count)


@use_kernels()
def run_attention(dtype, batch=32, length=720, heads=8, width=64, causal=False, masked=False, factor=5):
    """`masked` adds a bias and dropout."""
    leaves = _create_leaves(3, batch, length, heads, width, dtype=dtype)
    active = _create_tensor(batch, heads, ops.sparse_count(length, factor), dtype=torch.int64)
    options = {"bias": _create_tensor(batch, 1, length, length, dtype=dtype), "dropout": 0.1} if masked else {}
    _run_backward([ops.sparse_attention(*leaves, active, causal=causal, **options)], leaves)


@use_kernels()
def run_lag_scores(dtype, batch=32, length=720, heads=8, width=64):
    x = _create_tensor(batch, length, heads, width, dtype=dtype)
    ops.lag_scores(x, x)


@use_kernels()
def run_auto_correlation(dtype, batch=32, length=720, heads=8, width=64, shared=True):
    leaves = _create_leaves(3, batch, length, heads, width, dtype=dtype)
    output, _ = ops.auto_correlation(*leaves, 3, shared=shared)
    _run_backward([output], leaves)


@use_kernels()
def run_decomposition(dtype, batch=32, length=720, heads=8, width=64, window=25, residual=False):
    """`residual` adds an update and dropout."""
    leaves = _create_leaves(1 + residual, batch, length, heads * width, dtype=dtype)
    outputs = ops.residual_decomp(*leaves, window, dropout=0.1) if residual else ops.series_decomp(*leaves, window)
    _run_backward(outputs, leaves)


OPERATORS = [run_measure, run_attention, run_auto_correlation, run_decomposition]
