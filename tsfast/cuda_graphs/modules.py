"""Route a module's `forward` through its `ReplayUnit`: by a decorator for our classes, by a subclass for a host's."""

import contextlib
import copyreg
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, Self

import torch
from torch import nn

from tsfast import _compat
from tsfast.cuda_graphs.audit import Audit
from tsfast.cuda_graphs.conditions import NotReplayableError
from tsfast.cuda_graphs.driver import has_active_device
from tsfast.cuda_graphs.eager import thread_state
from tsfast.cuda_graphs.guards import Guards
from tsfast.cuda_graphs.unit import UNIT_ATTRIBUTE, ReplayUnit, find_unit


def call_with_replay(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`forward(module, *args, **kwargs)`, replayed where that gives the same result. `forward` is a plain function."""
    if (
        torch.compiler.is_compiling()
        or not has_active_device()
        or thread_state.is_inside_unit
        or _compat.is_replica(module)
    ):
        return forward(module, *args, **kwargs)
    unit = find_unit(module)
    if unit is None:
        unit = vars(module)[UNIT_ATTRIBUTE] = ReplayUnit(module)
    return unit.run(module, forward, args, kwargs)


def _create_wrapper(forward: Callable[..., Any], owner: Any = None) -> Any:
    """The wrapper looks the eager function up at each call: `owner.forward`, or by default its own `__wrapped__`."""

    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        eager_forward = forward if owner is None else owner.forward
        if torch.compiler.is_compiling():
            return eager_forward(self, *args, **kwargs)
        return call_with_replay(self, eager_forward, args, kwargs)

    # Dynamo limits the recompilations of each code object, so unrelated classes must not share one.
    wrapper.__code__ = wrapper.__code__.replace(co_qualname=forward.__qualname__)
    functools.update_wrapper(wrapper, forward)
    vars(wrapper)["eager_source"] = (wrapper, "__wrapped__") if owner is None else (owner, "forward")
    return wrapper


def replay_forward[F: Callable[..., Any]](forward: F) -> F:
    """Decorate the `forward` of a `ReplayedModule`."""
    return _create_wrapper(forward)


class ReplayedModule(nn.Module):
    """Frees its graphs when `.to()` or a similar method moves its tensors."""

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        result = super()._apply(*args, **kwargs)
        if not torch.compiler.is_compiling() and (unit := find_unit(self)):
            unit.release_graphs(only_moved=True)
        return result


class _ReplayedHost(ReplayedModule):
    """The first base of the subclass that `enable_replay` gives a module."""

    eager_class: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduction = super().__reduce_ex__(max(protocol, 2))
        if isinstance(reduction, tuple) and reduction[:2] == (vars(copyreg)["__newobj__"], (type(self),)):
            return restore_module, (self.eager_class,), *reduction[2:]
        return reduction


_replayed_classes: dict[type[nn.Module], type[nn.Module]] = {}


def _get_replayed_class(eager_class: type[nn.Module]) -> type[nn.Module]:
    if eager_class not in _replayed_classes:
        namespace = {
            "__module__": eager_class.__module__,
            "__qualname__": eager_class.__qualname__,
            "__doc__": eager_class.__doc__,
            "__init__": eager_class.__init__,
            "eager_class": eager_class,
            "forward": _create_wrapper(eager_class.forward, eager_class),
        }
        metaclass: Any = type(eager_class)
        _replayed_classes[eager_class] = metaclass(eager_class.__name__, (_ReplayedHost, eager_class), namespace)
    return _replayed_classes[eager_class]


def restore_module(eager_class: type[nn.Module]) -> nn.Module:
    """An empty module for unpickling. Pickles refer to this function, so its name and argument must stay."""
    return object.__new__(_get_replayed_class(eager_class))


def find_static_obstacle(module: nn.Module) -> str | None:
    """Why the code of `module` could not be replayed even without hooks."""
    try:
        Audit(Guards(), allows_hooks=True).run(module, type(module).forward)
    except NotReplayableError as error:
        return str(error)
    return None


def enable_replay(module: nn.Module) -> None:
    """Give `module` a subclass of its class that replays graphs, unless its code rules that out."""
    forward = type(module).forward
    has_forward = isinstance(forward, FunctionType) and forward is not nn.Module.forward
    if has_forward and not isinstance(module, ReplayedModule) and find_static_obstacle(module) is None:
        with contextlib.suppress(TypeError):  # the class forbids subclasses, or requires arguments for them
            module.__class__ = _get_replayed_class(type(module))


def disable_replay(module: nn.Module) -> None:
    """Free the graphs of `module`, and undo `enable_replay` unless its class has been replaced again since."""
    if unit := find_unit(module):
        unit.release_graphs()
    vars(module).pop(UNIT_ATTRIBUTE, None)
    if "eager_class" in vars(type(module)):
        module.__class__ = vars(type(module))["eager_class"]
