"""Make Triton's interpreter match a GPU: bf16 arithmetic, TF32 rounding, and silent NaN arithmetic."""

import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

TF32_MASK = np.uint32(0xFFFFE000)


def _is_bf16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _convert_bf16_to_fp32(handle):
    """The interpreter keeps bf16 as raw 16-bit integers, and would do arithmetic on those."""
    if not _is_bf16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bf16(values):
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _truncate_to_tf32(handle):
    return TensorHandle((np.ascontiguousarray(handle.data).view(np.uint32) & TF32_MASK).view(np.float32), tl.float32)


def _cast_values(original, builder, source, target):
    source = _convert_bf16_to_fp32(source)
    return _round_to_bf16(source.data) if target.scalar == tl.bfloat16 else original(builder, source, target)


def _apply_binary_op(original, builder, left, right, op):
    result = original(builder, _convert_bf16_to_fp32(left), _convert_bf16_to_fp32(right), op)
    return _round_to_bf16(result.data) if _is_bf16(left) and result.data.dtype != bool else result


def _compute_dot(original, builder, left, right, accumulator, precision, *args):
    convert = (
        _truncate_to_tf32 if left.dtype.scalar == tl.float32 and precision.name == "TF32" else _convert_bf16_to_fp32
    )
    return original(builder, convert(left), convert(right), accumulator, precision, *args)


def _patch_tensor(original, tensor, scope):
    """Triton 3.6 cannot use a run-time loop bound under numpy 2.4."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _reduce_min_max(original, reduction, values, val_reduce_op, idx_reduce_op=None):
    """A GPU's maximum skips NaN as numpy's `nanmax` does, but does not warn about a row of only NaN."""
    silent_reductions = {np.nanmax: np.fmax.reduce, np.nanmin: np.fmin.reduce}
    return original(reduction, values, silent_reductions.get(val_reduce_op, val_reduce_op), idx_reduce_op)


_patched_modules = set()


def _launch_kernel(original, executor, *args, **kwargs):
    _patched_modules.clear()
    with np.errstate(all="ignore"):
        return original(executor, *args, **kwargs)


def _call_device_function(original, function, *args, **kwargs):
    """Triton patches its whole language again at every call, which is most of the run time. Once a launch is enough."""
    if function.fn.__module__ in _patched_modules:
        return function.rewrite()(*args, **kwargs)
    _patched_modules.add(function.fn.__module__)
    return original(function, *args, **kwargs)


def wrap_method(owner, name, wrapper):
    """A replacement for `owner.name` that calls `wrapper` with the original as its first argument."""
    original = getattr(owner, name)
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


@functools.cache
def install():
    """Patch the interpreter for the rest of the process. Further calls do nothing."""
    for owner, name, wrapper in [
        (InterpreterBuilder, "cast_impl", _cast_values),
        (InterpreterBuilder, "binary_op", _apply_binary_op),
        (InterpreterBuilder, "create_dot", _compute_dot),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
        (interpreter.ReduceOps, "min_max", _reduce_min_max),
        (GridExecutor, "__call__", _launch_kernel),
        (InterpretedFunction, "__call__", _call_device_function),
    ]:
        setattr(owner, name, wrap_method(owner, name, wrapper))
    InterpreterBuilder.get_bf16 = lambda builder, value: _round_to_bf16([value])
