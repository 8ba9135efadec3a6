"""Contracts that all three operators share."""

import os
import subprocess
import sys

import pytest
import torch

import tsfast
from tests.accuracy import assert_close
from tsfast import ops

OPERATORS = {
    "prob_attention": lambda q, k, v: ops.prob_attention(q, k, v, 2, seed=0, causal=True)[0],
    "auto_correlation": lambda q, k, v: ops.auto_correlation(q, k, v, 2)[0],
    "series_decomp": lambda q, k, v: ops.residual_decomp(q[:, :, 0], k[:, :, 1] + v[:, :, 0], 5)[0],
}
LAYOUTS = {
    "sliced": lambda x: torch.stack([x, x], dim=-1)[..., 0],
    "transposed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}
each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


def create_inputs(length=18, **options):
    return [torch.randn(2, length, 2, 4, **options).requires_grad_() for _ in range(3)]


@each_operator
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_do_not_matter(backend, device, operator, layout):
    contiguous = create_inputs(132 if backend == "pytorch" else 18, device=device)
    strided = [layout(x.detach()).requires_grad_() for x in contiguous]
    expected, actual = operator(*contiguous), operator(*strided)
    grad_output = torch.randn_like(expected)
    assert_close(actual, expected)
    gradients = torch.autograd.grad(actual, strided, layout(grad_output.view(2, -1, 1, 4)).view(grad_output.shape))
    for actual_grad, expected_grad in zip(
        gradients, torch.autograd.grad(expected, contiguous, grad_output), strict=True
    ):
        assert_close(actual_grad, expected_grad)


@each_operator
def test_expanded_gradient_equals_a_contiguous_one(device, operator):
    leaves = create_inputs(device=device)
    out = operator(*leaves)
    expanded = torch.autograd.grad(out.sum(), leaves, retain_graph=True)
    for actual_grad, expected_grad in zip(
        expanded, torch.autograd.grad(out, leaves, torch.ones_like(out)), strict=True
    ):
        assert_close(actual_grad, expected_grad, floor=1)


@each_operator
def test_results_may_be_changed_in_place(device, operator):
    leaves = create_inputs(device=device)
    doubled = torch.autograd.grad(operator(*leaves).mul_(2).square().sum(), leaves)
    for actual_grad, single in zip(doubled, torch.autograd.grad(operator(*leaves).square().sum(), leaves), strict=True):
        assert_close(actual_grad, 4 * single)


@each_operator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_nothing(device, operator, dtype):
    leaves = create_inputs(device=device)
    with torch.autocast(device.type, dtype):
        out = operator(*leaves)
    assert torch.equal(out, operator(*leaves))


@pytest.mark.parametrize("module", [tsfast.nn.ProbAttention, tsfast.nn.AutoCorrelation, tsfast.nn.FullAttention])
def test_autocast_accepts_mixed_dtypes_and_returns_that_of_the_values(device, module):
    q, k, v = create_inputs(device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert module()(q, k, v.bfloat16(), None)[0].dtype == torch.bfloat16
        assert module()(q.bfloat16(), k.bfloat16(), v, None)[0].dtype == torch.float32


@each_operator
def test_higher_and_forward_derivatives_pass_gradcheck(operator):
    leaves = [torch.randn(1, 7, 2, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(operator, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(operator, leaves, check_fwd_over_rev=True, fast_mode=True)


@each_operator
def test_shapes_never_depend_on_data(operator):
    leaves = create_inputs(device="meta")
    assert [grad.shape for grad in torch.autograd.grad(operator(*leaves).sum(), leaves)] == [x.shape for x in leaves]


@each_operator
def test_profiler_ranges_name_both_passes(operator):
    with torch.profiler.profile() as profile:
        operator(*create_inputs()).sum().backward()
    names = {event.name for event in profile.events() if event.name.startswith("tsfast::")}
    assert {name.endswith("_backward") for name in names} == {True, False}


X = torch.zeros(2, 6, 2, 4)
ACTIVE = torch.tensor([0, 1]).expand(2, 2, 2)
BAD_CALLS = [
    (lambda: ops.prob_attention(X[0], X, X), r"queries must have .*\[B, L, H, E\], got \[6, 2, 4\]"),
    (lambda: ops.prob_attention(X, X[..., :3], X), r"keys must have shape \[B=2, S, H=2, E=4\]"),
    (lambda: ops.auto_correlation(X, X, X[:, :5]), r"values must have shape \[B=2, S=6, H=2, D\]"),
    (lambda: ops.auto_correlation(X[:, :0], X, X), "queries must have a non-empty shape"),
    (lambda: ops.auto_correlation(X, X.half(), X), "keys must have the same dtype as queries"),
    (lambda: ops.auto_correlation(X.long(), X, X), "queries must have dtype float32"),
    (lambda: ops.prob_attention(X, X, X.to("meta")), r"values must be on the same device as queries \(cpu\)"),
    (lambda: ops.prob_attention(X, X.numpy(), X), "keys must be a tensor"),
    (lambda: ops.prob_attention(X[:, :5], X, X, causal=True), r"keys as long as queries \(L=5\), got S=6"),
    (lambda: ops.prob_attention(X, X, X, 0), "factor must be above 0"),
    (lambda: ops.prob_attention(X, X, X, measure="all"), "measure must be one of sampled, shared, exact"),
    (lambda: ops.sparsity_measure(X, X, torch.tensor([6])), r"sample must lie in \[0, 6\)"),
    (lambda: ops.sparse_attention(X, X, X, ACTIVE - 1), r"active must lie in \[0, 6\)"),
    (lambda: ops.sparse_attention(X, X, X, ACTIVE * 0), "active must not name a query twice"),
    (lambda: ops.sparse_attention(X, X, X, ACTIVE.int()), "active must have dtype int64"),
    (lambda: ops.sparse_attention(X, X, X, ACTIVE, dropout=2), "dropout must be between 0 and 1"),
    (lambda: ops.top_delays(X, X, 7), "count must be between 1 and the length 6"),
    (lambda: ops.aggregate_delays(X, ACTIVE, X[:, 0]), r"weights must have shape \[B=2, H=2, K=2\]"),
    (lambda: ops.series_decomp(X, 3), r"x must have .*\[B, L, C\]"),
    (lambda: ops.series_decomp(X[0], 0), "window must be a window of at least 1"),
    (lambda: tsfast.nn.SeriesDecomp(2.5), "kernel_size must be an integer window"),
    (lambda: tsfast.use_backend("cuda"), "must be one of auto, triton, pytorch, reference"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[message[:30] for _, message in BAD_CALLS])
def test_errors_name_the_argument(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


def test_the_backend_comes_from_the_environment_unless_overridden(monkeypatch):
    monkeypatch.setenv("TSFAST_BACKEND", "fastest")
    with tsfast.use_backend("auto"):
        assert tsfast.backend_for(X) == "pytorch"
    with pytest.raises(ValueError, match="TSFAST_BACKEND must be one of"):
        tsfast.backend_for(X)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("shape", "dtype"), [((1, 4, 1, 4), torch.float64), ((1, 4, 1, 4096), torch.float32)])
def test_triton_never_falls_back_and_auto_does(device, shape, dtype):
    x = torch.ones(shape, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match="the triton backend was asked for, but the kernels take"):
        ops.prob_attention(x, x, x)
    with tsfast.use_backend("auto"):
        assert_close(ops.prob_attention(x, x, x)[0], x)


def test_runs_with_torch_and_numpy_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "pandas", "matplotlib", "transformers", "neuralforecast"]))
import torch, tsfast
x = torch.ones(1, 9, 2, device="cuda" if torch.cuda.is_available() else "cpu")
print(tsfast.backend_for(x), tsfast.nn.SeriesDecomp(3)(x)[1].mean().item())
try:
    tsfast.use_backend("triton"); tsfast.backend_for(x)
except RuntimeError as error:
    print(error)
"""
    environment = {**os.environ, "TSFAST_BACKEND": "auto"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines() == ["pytorch 1.0", "the triton backend was asked for, but Triton is not installed"]
