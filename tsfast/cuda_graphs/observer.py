"""Watch the operators of one eager call for what a CUDA graph cannot hold."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tsfast import _compat

_INDEXING_OPERATORS = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def get_storage_address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _find_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _find_tensors(value)


class _ThreadObserver(threading.local):
    observer: "CallObserver | None" = None


_thread_observer = _ThreadObserver()


def report_obstacle(reason: str) -> None:
    """Rule out the capture of the call that is being observed, if there is one."""
    if not torch.compiler.is_compiling() and (observer := _thread_observer.observer) is not None:
        observer.obstacle = observer.obstacle or reason


class CallObserver(_compat.DispatchMode):
    """`obstacle` describes the first operator that rules capture out. Operators are not checked while `is_paused`."""

    def __init__(self, device: torch.device, read_only_tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.is_paused = False
        self._device = device
        self._read_only_addresses = {get_storage_address(x) for x in read_only_tensors if x.numel()}

    def __enter__(self) -> Any:
        _thread_observer.observer = self
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _thread_observer.observer = None
        super().__exit__(*exception)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if self.obstacle is None and not self.is_paused:
            self.obstacle = self._find_obstacle(operator, args, kwargs or {}, result)
        return result

    def _find_obstacle(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> str | None:
        if operator.overloadpacket is torch.ops.aten.lift_fresh:
            return "it builds a tensor from Python values" if result.numel() else None
        if operator.overloadpacket in _INDEXING_OPERATORS:
            synchronizes = any(index.dtype in (torch.bool, torch.uint8) for index in _find_tensors(args[1]))
        else:
            synchronizes = not _SYNCHRONIZING_TAGS.isdisjoint(operator.tags)
        if synchronizes:
            return f"{operator} reads tensor data on the CPU"
        inputs, outputs = list(_find_tensors((*args, *kwargs.values()))), list(_find_tensors((result,)))
        if any(x.layout is not torch.strided or x.is_nested for x in inputs + outputs):
            return f"{operator} uses a sparse or nested tensor"
        # Fused attention returns its random seed on the CPU beside its result, and autograd takes a view of it.
        if not operator.is_view and any(x.device != self._device for x in inputs + outputs[:1]):
            return f"{operator} uses a tensor that is not on {self._device}"
        written = _find_tensors(_compat.get_written_arguments(operator, args, kwargs))
        if any(get_storage_address(x) in self._read_only_addresses for x in written):
            return f"{operator} changes an input, a parameter or a buffer in place"
        return None
