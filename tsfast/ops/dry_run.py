"""Run a module's forward and backward passes for their sequence of calls alone, and discard the results.

Generators, parameters, buffers, inputs and gradients stay as they are, and no hook runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import _compat
from tsfast.backends.reference.precision import get_autocast_dtype

aten = torch.ops.aten

_ALLOCATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_RANDOM_FACTORIES = (aten.rand, aten.randn, aten.randint)
_DISABLED_DROPOUT_ARGUMENTS = {"train": False, "dropout_p": 0.0}


class DryRunError(Exception):
    """The dry run stops, because an operator would have a side effect or would read a meaningless value."""


def list_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _get_storage_addresses(value: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in list_tensors(value) if x.numel()}


class _DryRunMode(_compat.DispatchMode):
    """Runs operators without drawing random numbers, and without writing to a tensor that existed before.

    New tensors are zeroed, so that the output of a skipped kernel is a valid index.
    """

    def __init__(self) -> None:
        super().__init__()
        self._writable_addresses: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        if torch.Tag.data_dependent_output in operator.tags:
            raise DryRunError(f"{operator} reads tensor data on the CPU")
        written = _compat.get_written_arguments(operator, args, kwargs)
        if not _get_storage_addresses(written) <= self._writable_addresses:
            raise DryRunError(f"{operator} writes to a tensor that existed before the dry run")
        if torch.Tag.nondeterministic_seeded in operator.tags:
            result = _run_without_generator(operator, args, kwargs, written)
        else:
            result = operator(*args, **kwargs)
        if operator.overloadpacket in _ALLOCATORS:
            result.zero_()
        self._writable_addresses |= _get_storage_addresses(result) - _get_storage_addresses((args, kwargs))
        return result


def _run_without_generator(operator: Any, args: Any, kwargs: dict[str, Any], written: Sequence[Any]) -> Any:
    """A result of the right layout. Restoring a generator instead would repeat the draws of other threads."""
    names = _compat.list_argument_names(operator)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    if written:
        return written[0].zero_()
    if operator.overloadpacket in _RANDOM_FACTORIES:
        dtype = arguments.get("dtype") or (torch.int64 if operator.overloadpacket is aten.randint else None)
        return torch.zeros(arguments["size"], dtype=dtype, device=arguments.get("device"))
    if overrides := {name: value for name, value in _DISABLED_DROPOUT_ARGUMENTS.items() if name in names}:
        return operator(**arguments | overrides)
    raise DryRunError(f"{operator} draws random numbers")


def _detach_tensors(value: Any) -> Any:
    """`value` with each tensor replaced by an alias that is a leaf and has no hooks."""
    if isinstance(value, nn.Parameter):
        return nn.Parameter(value.detach(), value.requires_grad)
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    if type(value) in (list, tuple):
        return type(value)(map(_detach_tensors, value))
    return {key: _detach_tensors(item) for key, item in value.items()} if type(value) is dict else value


def _replicate_module(module: nn.Module) -> nn.Module:
    """A replica without hooks, which has aliases of the parameters and copies of the buffers."""
    replica = _compat.create_replica(module)
    vars(replica).update({name: {} for name in _compat.CALL_HOOK_ATTRIBUTES})
    vars(replica).pop(_compat.COMPILED_CALL_ATTRIBUTE, None)  # it is bound to the original
    source, target = _compat.get_registries(module), _compat.get_registries(replica)
    target.parameters.update({name: _detach_tensors(x) for name, x in source.parameters.items()})
    target.buffers.update({name: None if x is None else x.detach().clone() for name, x in source.buffers.items()})
    target.modules.update({name: None if x is None else _replicate_module(x) for name, x in source.modules.items()})
    return replica


def run_without_effects(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, x: Tensor) -> None:
    """Run `forward` and its backward pass in this thread, with the autocast state of the device of `x`."""
    autocast_dtype = get_autocast_dtype(x)
    with _DryRunMode(), torch.autograd.set_multithreading_enabled(False):
        replica, args, kwargs = _replicate_module(module), _detach_tensors(args), _detach_tensors(kwargs)
        with torch.autocast(x.device.type, autocast_dtype, autocast_dtype is not None, cache_enabled=False):
            result = forward(replica, *args, **kwargs)
        outputs = [output for output in list_tensors(result) if output.grad_fn is not None]
        leaves = [leaf for leaf in (*replica.parameters(), *list_tensors((args, kwargs))) if leaf.requires_grad]
        if outputs and leaves:
            # Passing the gradients as `grad_outputs` would import SymPy, which takes about a second.
            losses = [(output.new_zeros(output.shape) * output).sum() for output in outputs]
            with _compat.disable_autocast():
                torch.autograd.grad(losses, leaves, allow_unused=True)
