"""Every private or version-dependent PyTorch call. `tests/test_compat.py` tests each one."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as module_registry
from torch.utils._python_dispatch import TorchDispatchMode

_MODE_KEYS = torch._C._TorchDispatchModeKey
_TRACING_MODE_KEYS = (_MODE_KEYS.PROXY, _MODE_KEYS.FUNCTIONAL, _MODE_KEYS.FAKE)

# The dictionaries of a module, and of the process, that hold hooks on a module's call.
CALL_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_CALL_HOOKS = tuple(getattr(module_registry, f"_global{name}") for name in CALL_HOOK_ATTRIBUTES)

COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"  # set by `Module.compile`

any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_torchscript_tracing: Callable[[], bool] = torch._C._is_tracing
# By backend and operator. The public attributes cannot set ("mkldnn", "all"): theirs sets ("generic", "all").
get_fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
set_fp32_precision: Callable[[str, str, str], Any] = torch._C._set_fp32_precision_setter
is_profiler_enabled: Callable[[], bool] = torch.autograd._profiler_enabled


def has_call_hooks(module: nn.Module) -> bool:
    """Whether a hook would run in a call of `module`. Attribute syntax is what `torch.compile` turns into guards."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_registry._global_forward_hooks
        or module_registry._global_forward_pre_hooks
        or module_registry._global_backward_hooks
        or module_registry._global_backward_pre_hooks
    )


def is_tracing() -> bool:
    """True under `torch.compile`, `torch.export`, `make_fx` and `aot_function`, where Python may not read data."""
    if torch.compiler.is_compiling():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODE_KEYS)


def is_symbolic(x: Tensor) -> bool:
    """True where a call on `x` has no data to run on."""
    return is_tracing() or isinstance(x, FakeTensor)


def _mark_constant[F: Callable[[], bool]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, which takes a second to import: Dynamo calls `function` as it traces."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_mark_constant
def is_exporting() -> bool:
    """Dynamo in torch 2.11 would take the public function for true under `torch.compile` too."""
    return torch.compiler.is_exporting()


@_mark_constant
def is_exporting_to_onnx() -> bool:
    """Dynamo would take the public function for false."""
    return torch.onnx.is_in_onnx_export()


def is_statically_true(condition: Any) -> bool:
    """Whether a comparison of sizes holds for all sizes that a traced graph accepts. It adds no guard."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def create_autograd_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """The `apply` of an autograd function whose node is named after `name` in profiles and error messages."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # `Function.apply` wraps this in Python code for `torch.func`, which costs a third of a call. Callers exclude those.
    return super(torch.autograd.Function, function).apply


def disable_autocast() -> AbstractContextManager[None]:
    """For all devices at once, in a tenth of the time that `torch.autocast` takes."""
    return torch._C._DisableAutocast()


def is_view(x: Tensor) -> bool:
    return x._is_view()


def is_transformed() -> bool:
    """True inside a `torch.func` transform, and in forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_inside_autograd_function() -> bool:
    """True in the `forward` of an autograd function, which disables forward mode. `no_grad` leaves that enabled."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_batched_gradient(grad: Tensor) -> bool:
    """`jacobian(vectorize=True)` and `is_grads_batched` pass such tensors to a backward pass."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


# Unlike `scaled_dot_product_attention`, they run outside autograd and expose the log-sum-exp of each row.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def onednn_linear_add(x: Tensor, weight: Tensor, other: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.binary(x, other, weight, None, "add")


@functools.cache
def _silence_beta_warning() -> None:
    """PyTorch announces once that CSR is in beta. Filtering at every call would make the user's own warnings repeat."""
    with warnings.catch_warnings(action="ignore"):
        torch.sparse_csr_tensor([0, 1], [0], [0.0], device="cpu")


def compute_sampled_dots(rows: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """rows @ table.T at the columns `index` of each row, on a CPU.

    A CSR pattern is meant to have sorted, distinct columns. The CPU takes them one by one, and needs neither.
    """
    _silence_beta_warning()
    starts = torch.arange(0, index.numel() + 1, index.shape[1], dtype=index.dtype, device="cpu")
    parts = starts, index.reshape(-1), rows.new_zeros(index.numel())
    pattern = torch.sparse_csr_tensor(*parts, (rows.shape[0], table.shape[0]), device="cpu", check_invariants=False)
    return torch.sparse.sampled_addmm(pattern, rows, table.T, beta=0, out=pattern).values()


def compute_bag_weight_gradients(rows: Tensor, table: Tensor, index: Tensor, offsets: Tensor, owners: Tensor) -> Tensor:
    """The gradient of a summing `embedding_bag` for its weights."""
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(rows, table, index, offsets, owners, 0)


# Capture and replay of CUDA graphs

# What must see the individual operators of a call, by description.
OPERATOR_OBSERVERS: tuple[tuple[str, Callable[[], Any]], ...] = (
    ("a dispatch mode", torch._C._len_torch_dispatch_stack),
    ("a function mode, such as a default device,", torch._C._is_torch_function_mode_enabled),
    ("torch.jit.trace", is_torchscript_tracing),
    ("a profiler", is_profiler_enabled),
    ("anomaly detection", torch.is_anomaly_enabled),
    ("a torch.func transform or forward mode", is_transformed),
    (
        "checkpointing or another hook on saved tensors",
        lambda: torch._C._autograd._top_saved_tensors_default_hooks(True),
    ),
    ("a backward pass", lambda: torch._C._current_graph_task_id() != -1),
    ("a global module hook", lambda: any(GLOBAL_CALL_HOOKS)),
)

_KERNEL_FLAG_GETTERS: tuple[Callable[[], Any], ...] = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    torch.are_deterministic_algorithms_enabled,
    functools.partial(get_fp32_precision, "cuda", "matmul"),
    functools.partial(get_fp32_precision, "cuda", "conv"),
    torch._C._get_cudnn_enabled,
    torch._C._get_cudnn_benchmark,
    torch._C._get_cudnn_deterministic,
    torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
    torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
    torch._C._get_cublas_allow_fp16_accumulation,
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
)

is_graph_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Registries(NamedTuple):
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    modules: dict[str, Any]


def get_registries(module: nn.Module) -> Registries:
    return Registries(module._parameters, module._buffers, module._modules)


def get_parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def create_replica(module: nn.Module) -> nn.Module:
    """A shallow copy with registries of its own, and no parameters in them."""
    return module._replicate_for_data_parallel()


def is_replica(module: nn.Module) -> bool:
    """True for the copies that `DataParallel` makes at every call."""
    return "_is_replica" in vars(module)


def get_kernel_selection_flags(device_type: str) -> tuple[Any, ...]:
    """The global and thread-local flags by which PyTorch and tsfast select kernels."""
    autocast_dtype = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return autocast_dtype, *[get_flag() for get_flag in _KERNEL_FLAG_GETTERS]


def list_tensor_functions() -> list[Any]:
    """The functions in `torch` that bind ATen operators."""
    functions = torch._C._VariableFunctions
    return [getattr(functions, name) for name in dir(functions) if not name.startswith("_")]


def list_argument_names(aten_operator: Any) -> list[str]:
    return [argument.name for argument in aten_operator._schema.arguments]


def get_written_arguments(aten_operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator's schema declares as written."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(aten_operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def get_versions(tensors: Sequence[Tensor]) -> list[int]:
    """The counters that in-place operations increment."""
    return [x._version for x in tensors]


def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(destinations), list(sources))


def clone_tensors(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Floating-point tensors, with one kernel for many."""
    return torch._foreach_mul(list(tensors), 1.0)


def end_allocation_to_pool(device: torch.device, pool: Any) -> None:
    """What `CUDAGraph.capture_end` leaves undone if it raises. If it has returned, this does nothing."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


@contextlib.contextmanager
def allow_synchronization(device: torch.device) -> Iterator[None]:
    """Suspend `torch.cuda.set_sync_debug_mode`, a prototype feature, for a block."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def suspend_transforms() -> Iterator[None]:
    """Leave batched gradients, `torch.func` and forward mode for a block, which may then draw random numbers."""
    vmap_mode = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    level, forward_ad._current_level = forward_ad._current_level, -1
    try:
        with torch._C._ExcludeDispatchKeyGuard(vmap_mode), temporarily_clear_interpreter_stack():
            yield
    finally:
        forward_ad._current_level = level
