"""Inputs and comparisons for the tests of ProbSparse and dense attention."""

import torch

import tsfast


def create_heads(batch_size, length, key_length, head_count, head_dim, value_dim, **options):
    shapes = [(length, head_dim), (key_length, head_dim), (key_length, value_dim)]
    return [torch.randn(batch_size, step_count, head_count, size, **options) for step_count, size in shapes]


def draw_active_queries(q, count):
    return torch.rand(q.shape[0], q.shape[2], q.shape[1], device=q.device).argsort(-1)[..., :count]


def use_reference(function):
    def call_on_reference(*args):
        with tsfast.use_backend("reference"):
            return function(*args)

    return call_on_reference


def compute_output_and_gradients(function, inputs, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad.to(out))


def assert_as_accurate_as_reference(function, q, k, v):
    """The output and each gradient are within 10x of the fp32 formula's distance from float64, or 1e-4."""
    grad = torch.randn(*q.shape[:3], v.shape[3])
    actual = compute_output_and_gradients(function, (q, k, v), grad)
    baseline = compute_output_and_gradients(use_reference(function), (q, k, v), grad)
    expected = compute_output_and_gradients(use_reference(function), (q.double(), k.double(), v.double()), grad)
    for name, result, baseline_result, exact in zip(("out", "dq", "dk", "dv"), actual, baseline, expected, strict=True):
        assert (result - exact).norm() <= max(10 * (baseline_result - exact).norm(), 1e-4 * exact.norm()), name
