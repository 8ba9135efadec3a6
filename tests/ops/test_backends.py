"""Which backend a call gets, and what happens when the kernels cannot run."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tsfast
from tests.accuracy import assert_close, assert_gradients_close, get_parameter_gradients
from tsfast.ops import backend as backend_selection

on_the_kernels = pytest.mark.parametrize("backend", ["triton"], indirect=True)


def test_a_choice_for_the_librarys_own_calls_stays_in_its_thread():
    x = torch.empty(1)
    with (
        tsfast.use_backend("reference"),
        backend_selection.use_backend_in_thread("pytorch"),
        ThreadPoolExecutor(1) as pool,
    ):
        assert (tsfast.backend_for(x), pool.submit(tsfast.backend_for, x).result()) == ("pytorch", "reference")


def test_a_parameter_that_changes_before_the_backward_pass_does_not_change_the_gradients(each_code_path):
    layer = tsfast.nn.AttentionLayer(tsfast.nn.ProbAttention(False, 2, measure="exact"), 8, 2)
    x = torch.randn(40, 30, 8, requires_grad=True)
    losses = [layer(x, x, x)[0].square().sum() for _ in range(2)]
    expected = torch.autograd.grad(losses[0], x)
    with torch.no_grad():
        layer.query_projection.bias += 1
    torch.testing.assert_close(torch.autograd.grad(losses[1], x), expected)


def run_training_step(name, device, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"factor": 1, "d_model": 4, "n_heads": 2, "d_ff": 4, "dropout": dropout, "embed": None}
    model, x = getattr(tsfast.models, name)(1, 1, 1, 8, 4, 2, **sizes).to(device), torch.randn(2, 8, 1).to(device)
    out = model(x, None, x[:, :6], None)
    out.square().sum().backward()
    return out, get_parameter_gradients(model), dict(model.named_buffers())


@pytest.fixture
def break_kernel(monkeypatch):
    """Makes one kernel fail as one that does not fit would, with `auto` taking the kernels on any device."""
    from tsfast_kernels import KernelError
    from tsfast_kernels.common import launcher

    def break_named_kernel(name):
        def launch(kernel, *arguments):
            if kernel.fn.__name__ == name:
                raise KernelError(f"{name} cannot be built or loaded")
            original_launch(kernel, *arguments)

        original_launch = launcher._launch_on_current_device
        monkeypatch.setattr(launcher, "_launch_on_current_device", launch)
        monkeypatch.setattr(backend_selection, "_is_on_gpu", lambda x: True)
        monkeypatch.setattr(backend_selection, "_failures", {})

    return break_named_kernel


@on_the_kernels
@pytest.mark.parametrize(
    ("name", "kernel", "dropout"),
    [
        ("Informer", "embed_kernel", 0.0),
        ("Informer", "sparse_attention_kernel", 0.0),
        ("Informer", "batch_norm_elu_max_pool_kernel", 0.0),
        ("Informer", "sparse_attention_backward_kernel", 0.3),
        ("Informer", "feed_forward_block_backward_kernel", 0.3),
        ("Autoformer", "lag_scores_kernel", 0.0),
        ("Autoformer", "decompose_backward_kernel", 0.3),
    ],
)
def test_auto_warns_once_and_carries_on_when_a_kernel_fails(device, break_kernel, name, kernel, dropout):
    with tsfast.use_backend("triton" if dropout else "pytorch"):  # a backward pass must find the masks again
        expected, expected_gradients, expected_buffers = run_training_step(name, device, dropout)
    break_kernel(kernel)
    with tsfast.use_backend("auto"), warnings.catch_warnings(record=True, action="always") as caught:
        out, gradients, buffers = run_training_step(name, device, dropout)
        run_training_step(name, device)
        assert tsfast.backend_for(out) == "pytorch"
    assert [kernel in str(warning.message) for warning in caught if warning.category is tsfast.BackendWarning] == [True]
    assert_close(out, expected)
    assert_gradients_close(gradients, expected_gradients)
    torch.testing.assert_close(buffers, expected_buffers)


@on_the_kernels
def test_triton_asked_for_by_name_raises_instead(device, break_kernel):
    break_kernel("decompose_kernel")
    with pytest.raises(RuntimeError, match="decompose_kernel cannot be built"):
        tsfast.ops.series_decomp(torch.ones(1, 9, 2, device=device), 3)


def test_auto_survives_a_triton_that_cannot_start(tmp_path):
    """On a GPU it lacks a C compiler here, and elsewhere a driver."""
    pytest.importorskip("triton")
    script = """
import torch, tsfast, tsfast_kernels
tsfast_kernels.supports, tsfast.ops.backend._is_on_gpu = lambda device: True, lambda x: True
x = torch.ones(1, 9, 2, device="cuda" if torch.cuda.is_available() else "cpu")
print([tsfast.nn.SeriesDecomp(3)(x)[1].mean().item() for _ in range(2)], tsfast.backend_for(x))
"""
    broken = {"TSFAST_BACKEND": "auto", "TRITON_INTERPRET": "0", "CC": "false", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | broken, text=True, capture_output=True)
    assert run.stdout == "[1.0, 1.0] pytorch\n", run.stderr
    assert run.stderr.count("BackendWarning") == 1
