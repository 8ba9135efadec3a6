"""Select the backend of a call."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from tsfast._compat import is_exporting_to_onnx, is_torchscript_tracing, is_tracing, is_transformed
from tsfast.backends.pytorch import thresholds
from tsfast.backends.reference.precision import get_autocast_dtype


class _LazyKernels:
    """`tsfast_kernels`, which is imported on first use because it needs Triton."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_import_kernels(), name)


if TYPE_CHECKING:
    import tsfast_kernels as kernels
else:
    kernels = _LazyKernels()

type Backend = Literal["triton", "pytorch", "reference"]

_BACKEND_NAMES = ("auto", "triton", "pytorch", "reference")
_ORDINARY_TENSOR_TYPES = frozenset((Tensor, nn.Parameter))
_ALWAYS_SUPPORTED_DTYPES = frozenset((torch.float32, torch.int64, torch.bool))
CONSTANT_TYPES = frozenset((type(None), bool, int, float, str))  # `isinstance(x, Tensor)` is slow where it is false

_override: str | None = None  # not per thread, since autograd and DataParallel call from threads of their own
_failures: dict[torch.device, str] = {}  # why `auto` no longer selects the kernels on a device


class _ThreadOverride(threading.local):
    name: str | None = None


_thread_override = _ThreadOverride()


class BackendWarning(UserWarning):
    """The kernels could not be built or loaded, so `auto` selected the `pytorch` backend."""


def _check_backend_name(name: str, source: str) -> str:
    if name not in _BACKEND_NAMES:
        raise ValueError(f"{source} must be one of {', '.join(_BACKEND_NAMES)}, got {name!r}")
    return name


class use_backend:
    """Choose `auto`, `triton`, `pytorch` or `reference` for this process, overriding `TSFAST_BACKEND`.

    The choice takes effect at once. In a `with` statement, it ends with the block.
    """

    def __init__(self, name: str) -> None:
        global _override
        self._previous, _override = _override, _check_backend_name(name, "name")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _override
        _override = self._previous


@contextlib.contextmanager
def use_backend_in_thread(name: str) -> Iterator[None]:
    """Select a backend for tsfast's own eager calls, without affecting models in other threads."""
    previous, _thread_override.name = _thread_override.name, name
    try:
        yield
    finally:
        _thread_override.name = previous


def _get_process_backend() -> str:
    return _override or _check_backend_name(os.environ.get("TSFAST_BACKEND") or "auto", "TSFAST_BACKEND")


def get_requested_backend() -> str:
    """The backend name in effect for eager calls in this thread, which may be `auto`."""
    return _thread_override.name or _get_process_backend()


def requires_aten_graph() -> bool:
    """True while a graph is traced that may hold nothing but PyTorch's own operators."""
    return is_tracing() and (_get_process_backend() == "reference" or is_transformed() or is_exporting_to_onnx())


@functools.cache
def _import_kernels() -> Any:
    """The package `tsfast_kernels`, or None without Triton."""
    try:
        importlib.import_module("triton")
    except ImportError:
        return None
    return importlib.import_module("tsfast_kernels")


def _get_unsupported_reason(x: Tensor, head_dim: int) -> str | None:
    package, device = _import_kernels(), x.device
    if package is None:
        return "Triton is not installed"
    if not package.supports(device):
        return f"the kernels do not run on {device}" + (" without TRITON_INTERPRET=1" if x.is_cpu else "")
    if not package.supports_dtype(device, x.dtype):
        return f"the kernels take float32, float16 and (from sm_80) bfloat16, not {x.dtype}"
    if head_dim > package.MAX_HEAD_DIM:
        return f"the kernels take heads up to {package.MAX_HEAD_DIM} wide, not {head_dim}"
    return None


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def select_backend(x: Tensor, head_dim: int = 0) -> Backend:
    """The backend for a call on `x`. In a traced graph, `pytorch` stands for both fast ones."""
    if is_tracing():
        return "reference" if requires_aten_graph() else "pytorch"
    if is_torchscript_tracing():  # it would record no kernel, and give a program with wrong results
        raise RuntimeError("tsfast does not support torch.jit.trace; use torch.export.export")
    name = get_requested_backend()
    if name == "reference" or is_transformed():
        return "reference"
    if name == "pytorch" or (name == "auto" and (not _is_on_gpu(x) or (_failures and x.device in _failures))):
        return "reference" if x.is_meta else "pytorch"
    reason = _get_unsupported_reason(x, head_dim)
    if reason is None:
        return "triton"
    if x.is_meta:
        return "reference"
    if name == "triton":
        raise RuntimeError(f"the triton backend was asked for, but {reason}")
    return "pytorch"


def are_kernel_operands(args: Sequence[Any]) -> bool:
    """Whether every tensor is a non-empty, ordinary tensor on the first one's device, of a dtype that kernels take."""
    supports_dtype, device = _import_kernels().supports_dtype, args[0].device
    autocast_dtype = get_autocast_dtype(args[0])
    for x in args:
        if type(x) in _ORDINARY_TENSOR_TYPES:
            if x.device != device or not x.numel():
                return False
            if x.dtype not in _ALWAYS_SUPPORTED_DTYPES and not supports_dtype(device, x.dtype):
                return False
        elif type(x) not in CONSTANT_TYPES and isinstance(x, Tensor):
            return False
    return autocast_dtype is None or supports_dtype(device, autocast_dtype)


def is_too_small(x: Tensor, size: int, workload: str) -> bool:
    """Whether `auto` gives a CPU call to simpler code, because the tuned path's overhead exceeds its gain."""
    if not x.is_cpu or is_tracing() or size >= thresholds.MIN_TUNED[workload]:
        return False
    return get_requested_backend() == "auto"


def handle_kernel_error(backend: Backend, error: Exception, device: torch.device) -> None:
    """Raise `error`, unless it says that a kernel cannot be built or loaded and `auto` can select another backend."""
    is_build_error = backend == "triton" and _import_kernels() is not None and isinstance(error, kernels.KernelError)
    if not is_build_error or _get_process_backend() == "triton":
        raise error
    is_first_failure, _failures[device] = not _failures, str(error)
    if is_first_failure:
        message = f"tsfast takes the pytorch backend on {device} from here on, because {error}"
        warnings.warn(message, BackendWarning, stacklevel=2)


def backend_for(x: Tensor) -> str:
    """`"triton"`, `"pytorch"` or `"reference"`: the backend that an operator takes for a tensor like `x`."""
    return select_backend(x)
