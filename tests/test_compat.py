"""Each private or version-dependent PyTorch call does what tsfast takes it to do, and none stands elsewhere."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import tsfast
from tsfast import _compat

ROOT = Path(__file__).parents[1]
PRIVATE_CALL = re.compile(
    r"\btorch(\.\w+)*\._[A-Za-z]|\btorch\.fx\.experimental|from torch[\w.]* import _"
    r"|(?<!common)\._(parameters|buffers|modules|base|version|schema)\b|\._(forward|backward)(_pre)?_hooks\b"
)


def test_no_other_module_makes_private_calls():
    paths = [path for path in (ROOT / "tsfast").rglob("*.py") if path.name != "_compat.py"]
    paths += (ROOT / "kernels").rglob("*.py")
    assert [(path.name, match[0]) for path in paths if (match := PRIVATE_CALL.search(path.read_text("utf-8")))] == []


class TracingFlags(nn.Module):
    def forward(self, x):
        flags = (_compat.is_tracing(), _compat.is_symbolic(x), _compat.is_exporting(), _compat.is_exporting_to_onnx())
        return x + sum([flag * 10**digit for digit, flag in enumerate(flags)])


@pytest.mark.parametrize(
    ("trace", "expected_digits"),
    [
        (lambda module, x: module, 0),
        (lambda module, x: torch.compile(module, backend="eager", fullgraph=True), 11),
        (lambda module, x: make_fx(module)(x), 11),
        (lambda module, x: torch.export.export(module, (x,)).module(), 111),
        (lambda module, x: torch.export.export(module, (x,), strict=True).module(), 111),
    ],
    ids=["eager", "compile", "make_fx", "export", "strict export"],
)
def test_tracing_flags(trace, expected_digits):
    x = torch.zeros(1)
    assert trace(TracingFlags(), x)(x).item() == expected_digits


def test_a_fake_tensor_is_symbolic_outside_its_mode():
    assert _compat.is_symbolic(FakeTensorMode().from_tensor(torch.zeros(1)))


def test_a_static_comparison_adds_no_guard():
    @torch.compile(backend="eager", fullgraph=True, dynamic=True)
    def compare_sizes(x):
        return x + _compat.is_statically_true(len(x) > 3) + 2 * _compat.is_statically_true(len(x) + 1 > len(x))

    assert compare_sizes(torch.zeros(5))[0] == 2


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_tracing_is_refused():
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(tsfast.nn.SeriesDecomp(3), torch.zeros(1, 5, 2))


@pytest.mark.parametrize("hook_type", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_call_hooks(hook_type):
    module = nn.Identity()
    assert not _compat.has_call_hooks(module)
    with getattr(module, f"register_{hook_type}_hook")(print):
        assert _compat.has_call_hooks(module)
        assert any(vars(module)[name] for name in _compat.CALL_HOOK_ATTRIBUTES)
    with getattr(nn.modules.module, f"register_module_{hook_type}_hook")(print):
        assert _compat.has_call_hooks(module)
        assert any(_compat.GLOBAL_CALL_HOOKS)


def test_module_internals():
    module = nn.Sequential(nn.BatchNorm1d(2))
    assert list(_compat.get_registries(module).modules) == ["0"]
    assert list(_compat.get_registries(module[0]).parameters) == ["weight", "bias"]
    assert "running_mean" in _compat.get_registries(module[0]).buffers
    assert _compat.is_replica(_compat.create_replica(module))
    assert _compat.get_parameter_dict(module[0])["weight"] is module[0].weight
    assert not _compat.is_replica(module)
    module.compile(backend="eager")
    assert callable(vars(module)[_compat.COMPILED_CALL_ATTRIBUTE])


def list_active_observers():
    return " ".join(description for description, is_active in _compat.OPERATOR_OBSERVERS if is_active())


class PassThroughMode(_compat.DispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs)


@pytest.mark.parametrize(
    ("create_context", "expected"), [(PassThroughMode, "dispatch mode"), (forward_ad.dual_level, "forward mode")]
)
def test_operator_observers(create_context, expected):
    """tests/cuda_graphs/test_purity.py has the others."""
    assert list_active_observers() == ""
    with create_context():
        assert expected in list_active_observers()


def test_checkpointing_is_an_observer():
    x, observers = torch.ones(1, requires_grad=True), []
    checkpoint(lambda x: observers.append(list_active_observers()) or x.sin(), x, use_reentrant=False).backward()
    assert "checkpointing" in observers[0]
    assert "backward pass" in observers[1]


@pytest.mark.parametrize(
    "create_context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        lambda: torch.backends.cudnn.flags(enabled=True, benchmark=True),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ],
)
def test_kernel_selection_flags(create_context):
    flags = _compat.get_kernel_selection_flags("cpu")
    with create_context():
        assert _compat.get_kernel_selection_flags("cpu") != flags


def test_the_matmul_precision_is_a_kernel_selection_flag():
    flags = _compat.get_kernel_selection_flags("cpu")
    previous = _compat.get_fp32_precision("cuda", "matmul")
    _compat.set_fp32_precision("cuda", "matmul", "tf32")
    try:
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        assert _compat.get_kernel_selection_flags("cpu") != flags
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous


def test_state_inside_a_backward_pass():
    observed = []

    def backward(ctx, grad):
        observed.append((_compat.is_graph_retained(), _compat.is_batched_gradient(grad)))
        with _compat.suspend_transforms():
            torch.rand(1)
        return grad

    x = torch.ones(2, requires_grad=True)
    assert _compat.any_requires_grad(None, 1, x)
    assert not _compat.any_requires_grad(None, 1, x.detach())
    output = _compat.create_autograd_function("copy_input", lambda ctx, x: x.clone(), backward)(x)
    assert output.grad_fn.name() == "CopyInputBackward"
    torch.autograd.grad(output, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    output.sum().backward()
    assert observed == [(True, True), (False, False)]


def test_an_autograd_function_is_told_from_no_grad():
    apply = _compat.create_autograd_function("add_flag", lambda _, x: x + _compat.is_inside_autograd_function(), None)
    assert apply(torch.zeros(1, requires_grad=True)).item() == 1
    for create_context in (torch.no_grad, torch.inference_mode):
        with create_context():
            assert not _compat.is_inside_autograd_function()


def test_transforms_are_detected_and_suspended():
    def check_flags(x):
        assert _compat.is_transformed()
        with _compat.suspend_transforms():
            assert not _compat.is_transformed()
        return x

    torch.vmap(check_flags)(torch.ones(2))
    with forward_ad.dual_level():
        check_flags(None)


def test_tensor_internals():
    tensors = [torch.zeros(2), torch.zeros(3)]
    assert _compat.is_view(tensors[0][:1])
    assert not _compat.is_view(tensors[0])
    _compat.copy_tensors(tensors, [torch.ones(2), torch.ones(3)])
    assert _compat.get_versions(tensors) == [1, 1]
    clones = _compat.clone_tensors(tensors)
    tensors[0].zero_()
    assert [clone.sum().item() for clone in clones] == [2, 3]


def test_operator_schemas():
    x, out = torch.ones(1), torch.ones(2)
    assert _compat.get_written_arguments(torch.ops.aten.add.Tensor, (x, x), {}) == []
    assert _compat.get_written_arguments(torch.ops.aten.add_.Tensor, (out, x), {})[0] is out
    assert _compat.get_written_arguments(torch.ops.aten.add.out, (x, x), {"out": out})[0] is out
    assert _compat.list_argument_names(torch.ops.aten.add.Tensor) == ["self", "other", "alpha"]
    functions = set(map(id, _compat.list_tensor_functions()))
    assert id(torch.cat) in functions
    assert id(torch.manual_seed) not in functions


def test_autocast_is_disabled():
    x = torch.ones(2, 2)
    assert not _compat.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert _compat.is_any_autocast_enabled()
    with torch.autocast("cpu"), _compat.disable_autocast():
        assert (x @ x).dtype == torch.float32


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86 processor")
def test_onednn_linear():
    x, weight, bias, other = torch.randn(2, 3, 4), torch.randn(5, 4), torch.randn(5), torch.randn(2, 3, 5)
    torch.testing.assert_close(_compat.onednn_linear(x, weight, bias), F.linear(x, weight, bias))
    torch.testing.assert_close(_compat.onednn_linear_add(x, weight, other), F.linear(x, weight) + other)


def test_cpu_flash_attention():
    q, k, v, grad = torch.randn(4, 1, 2, 5, 8)
    output, logsumexp = _compat.cpu_flash_attention(q, k, v, 0.0, False, scale=0.5)
    torch.testing.assert_close(logsumexp, (q @ k.mT * 0.5).logsumexp(3))
    expected, compute_expected_grads = torch.func.vjp(lambda q, k, v: (q @ k.mT * 0.5).softmax(3) @ v, q, k, v)
    grads = _compat.cpu_flash_attention_backward(grad, q, k, v, output, logsumexp, 0.0, False, scale=0.5)
    torch.testing.assert_close((output, *grads), (expected, *compute_expected_grads(grad)))


def test_sampled_matmuls_take_unsorted_and_repeated_columns():
    rows, table, index = torch.randn(2, 4), torch.randn(5, 4), torch.tensor([[4, 0, 4], [2, 2, 1]])
    expected = (rows @ table.T).gather(1, index).flatten()
    torch.testing.assert_close(_compat.compute_sampled_dots(rows, table, index), expected)
    offsets, owners = torch.tensor([0, 3]), torch.tensor([0, 0, 0, 1, 1, 1])
    torch.testing.assert_close(
        _compat.compute_bag_weight_gradients(rows, table, index.flatten(), offsets, owners), expected
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_synchronization_can_be_allowed():
    x = torch.ones(1, device="cuda")
    with contextlib.ExitStack() as stack:
        torch.cuda.set_sync_debug_mode("error")
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        with _compat.allow_synchronization(x.device):
            assert x.item() == 1
        assert torch.cuda.get_sync_debug_mode() == 2
