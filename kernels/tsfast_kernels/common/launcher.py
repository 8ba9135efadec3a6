"""The one function that launches a kernel.

At each launch, Triton's dispatch finds the binary for the arguments again, which takes longer than a small kernel runs.
Here it runs once for each distinct call, and later calls go straight to the driver's launcher.
"""

import contextlib
import marshal
import threading
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from .compilation import KernelCall, compile_and_launch
from .device import INTERPRETED, get_triton_driver

MAX_CACHED_CALLS = 4096  # calls differ in their sizes, so they far outnumber the binaries

_HAS_SEVERAL_GPUS = torch.cuda.device_count() > 1
_IS_AMD = bool(torch.version.hip)
_runtime_knobs = triton.knobs.runtime

_cached_calls: dict[tuple[Any, ...], tuple[Any, ...]] = {}
_pointer_counts: dict[int, int] = {}  # by `id(kernel)`: how many leading arguments are tensors or None


class _ThreadState(threading.local):
    recorded_calls: list[KernelCall] | None = None


_thread_state = _ThreadState()


def get_strides(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tensor.stride()


@contextlib.contextmanager
def record_launches() -> Iterator[list[KernelCall]]:
    """List this thread's launches instead of executing them. Their outputs stay unwritten."""
    calls: list[KernelCall] = []
    previous, _thread_state.recorded_calls = _thread_state.recorded_calls, calls
    try:
        yield calls
    finally:
        _thread_state.recorded_calls = previous


def _count_pointers(kernel: Any, args: tuple[Any, ...]) -> int:
    count = next((i for i, x in enumerate(args) if x is not None and not isinstance(x, Tensor)), len(args))
    if any(isinstance(x, Tensor) for x in args[count:]):
        raise TypeError(f"the tensor arguments of {kernel.__name__} must precede its other arguments")
    return _pointer_counts.setdefault(id(kernel), count)


def _launch_and_cache(key: tuple[Any, ...], call: KernelCall) -> None:
    binary = compile_and_launch(call)
    if binary is None:  # one of Triton's hooks skipped the compilation
        return
    if len(_cached_calls) >= MAX_CACHED_CALLS:
        _cached_calls.clear()
    parameters = call.kernel.params[len(call.args) :]
    constants = tuple(call.options.get(parameter.name, parameter.default) for parameter in parameters)
    handles = (binary.function, binary.packed_metadata, None, None, None)  # no launch metadata, and no hooks
    # The entry refers to the driver and, through the binary, to the kernel, so their ids in `key` stay unique.
    _cached_calls[key] = binary.run, handles, constants, binary, get_triton_driver()


def _launch_on_current_device(
    kernel: Any, grid: tuple[int, ...], device_index: int, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    if _thread_state.recorded_calls is not None:
        _thread_state.recorded_calls.append(KernelCall(kernel, grid, device_index, args, options).drop_tensors())
        return
    if INTERPRETED:
        KernelCall(kernel, grid, device_index, args, options).run(warmup=False)
        return
    if _IS_AMD:  # a binary also depends on the sizes of the storages
        compile_and_launch(KernelCall(kernel, grid, device_index, args, options))
        return

    pointer_count = _pointer_counts.get(id(kernel)) or _count_pointers(kernel, args)
    scalars = (args[pointer_count:], options)
    try:
        # Equality would take 2 for 2.0, 1 for True and 0.0 for -0.0. Format 2 does not depend on object identity.
        scalar_key: bytes | str = marshal.dumps(scalars, 2)
    except ValueError:  # such as a named tuple or a `tl.dtype`
        scalar_key = repr(scalars)
    driver = get_triton_driver()
    pointer_keys = [x is not None and (x.dtype, x.data_ptr() & 15) for x in args[:pointer_count]]
    key = (id(kernel), id(driver), device_index, scalar_key, *pointer_keys)
    cached_call = _cached_calls.get(key)
    if cached_call is None:
        _launch_and_cache(key, KernelCall(kernel, grid, device_index, args, options))
        return

    run, handles, constants, binary, _ = cached_call
    grid = (*grid, 1, 1)[:3]
    # Each hook is a chain with a list of `calls`, unless the user has replaced it by a function or None.
    enter_hook, exit_hook = _runtime_knobs.launch_enter_hook, _runtime_knobs.launch_exit_hook
    if getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook):
        binary[grid](*args, *constants)
    else:
        run(*grid, driver.get_current_stream(device_index), *handles, *args, *constants)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument, and in that device's current stream.

    `args` are the tensors, each of which may be None, and then the scalars and tuples. `options` are the remaining
    `tl.constexpr` parameters and Triton's compilation options.
    """
    device_index = args[0].get_device()
    if _HAS_SEVERAL_GPUS and device_index != torch.cuda.current_device():
        with torch.cuda.device(device_index):
            _launch_on_current_device(kernel, grid, device_index, args, options)
    else:
        _launch_on_current_device(kernel, grid, device_index, args, options)
