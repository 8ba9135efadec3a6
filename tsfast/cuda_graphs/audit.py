"""Show that a module's `forward` is a pure function of its arguments and of state that can be guarded.

The audit follows every name that the code looks up, and guards each value on the way. It does not need to know what the
code computes. Branches on tensor data, and changes to guarded containers, show in the observed call instead.
"""

import builtins
import dataclasses
import functools
from argparse import Namespace
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from tsfast import _compat
from tsfast.cuda_graphs import library
from tsfast.cuda_graphs.bytecode import Lookup, summarize_code
from tsfast.cuda_graphs.conditions import NotReplayableError
from tsfast.cuda_graphs.guards import MISSING, Guards
from tsfast.cuda_graphs.signature import CONSTANT_TYPES, TENSOR_TYPES

_REPLAY_WRAPPER_MODULE = "tsfast.cuda_graphs.modules"


def _is_namespace(value: Any) -> bool:
    """An object that only holds attributes, such as a parsed command line."""
    if type(value) in (Namespace, SimpleNamespace):
        return True
    has_operators = callable(value) or any(hasattr(value, name) for name in ("__getitem__", "__iter__", "__enter__"))
    return dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not has_operators


class Audit:
    """Fills `guards` with all that the result of `run` depends on, whether it passes or raises."""

    def __init__(self, guards: Guards, *, allows_hooks: bool = False) -> None:
        self._guards, self._allows_hooks = guards, allows_hooks
        self._visited: set[tuple[Any, ...]] = set()
        # Code may hold any of these objects in a local variable, and read any of these attributes from it.
        self._reached_objects: list[Any] = []
        self._unresolved_attributes: set[str] = set()

    def run(self, module: nn.Module, forward: Any) -> None:
        """Raise `NotReplayableError` unless `forward(module, ...)` is pure. The module's own hooks run outside it."""
        try:
            self._visit_function(forward, module)
            self._resolve_attributes()
        except NotReplayableError:
            raise
        except Exception as error:  # unknown objects may raise anything when inspected, and the call must still run
            raise NotReplayableError(f"its code cannot be audited ({type(error).__name__}: {error})") from error

    def _resolve_attributes(self) -> None:
        previous_counts = None
        while previous_counts != (counts := (len(self._reached_objects), len(self._unresolved_attributes))):
            previous_counts = counts
            for owner in list(self._reached_objects):
                for name in self._unresolved_attributes & self._list_own_attributes(owner):
                    self._visit_attributes(owner, (name,))

    def _is_first_visit(self, purpose: str, *values: Any) -> bool:
        key = (purpose, *map(id, values))
        is_first = key not in self._visited
        self._visited.add(key)
        return is_first

    @staticmethod
    def _list_own_attributes(owner: Any) -> set[str]:
        classes = [base for base in type(owner).__mro__ if not library.is_pure_library_code(base)]
        registries = _compat.get_registries(owner) if isinstance(owner, nn.Module) else ()
        return set(vars(owner)).union(*map(vars, classes), *registries)

    def _add_unresolved_attributes(self, names: Any) -> None:
        for name in names:
            if name in library.IMPURE_ATTRIBUTES or name.startswith(library.IMPURE_ATTRIBUTE_PREFIXES):
                raise NotReplayableError(f"its code uses `{name}`")
            self._unresolved_attributes.add(name)

    def _visit_value(self, value: Any) -> None:
        if value is MISSING or type(value) in CONSTANT_TYPES or isinstance(value, np.number | np.bool_):
            return
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            self._visit_function(value.__func__, value.__self__)
        elif library.is_pure_callable(value) or not self._is_first_visit("value", value):
            return
        elif type(value) in TENSOR_TYPES:
            if value.layout is not torch.strided or not value.is_leaf:
                raise NotReplayableError("it holds a sparse tensor, or one that autograd has computed")
            self._guards.add_tensor(value)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif type(value) in (tuple, frozenset, list, dict):
            if isinstance(value, list | dict):
                self._guards.add_container(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._visit_value(item)
        elif isinstance(value, FunctionType):
            self._visit_function(value, None)
        elif isinstance(value, functools.partial):
            for item in (value.func, value.args, value.keywords):
                self._visit_value(item)
        elif _is_namespace(value):
            self._reached_objects.append(value)
        elif not (isinstance(value, type) and library.is_pure_library_code(value)):
            name = getattr(value, "__qualname__", None) or getattr(value, "__name__", f"a {type(value).__name__}")
            raise NotReplayableError(f"its code uses {name}, which is not known to be free of side effects")

    def _visit_module(self, module: nn.Module) -> None:
        """For a module that the code may call."""
        name, attributes = type(module).__name__, vars(module)
        self._reached_objects.append(module)
        self._guards.add_name(module, "__class__")
        for hook_attribute in _compat.CALL_HOOK_ATTRIBUTES:
            self._guards.add_container(self._guards.add_name(attributes, hook_attribute))
        if not self._allows_hooks and _compat.has_call_hooks(module):
            raise NotReplayableError(f"a hook observes its {name}")
        has_own_call = self._guards.add_name(type(module), "__call__") is not nn.Module.__call__
        if has_own_call or self._guards.add_name(attributes, _compat.COMPILED_CALL_ATTRIBUTE) not in (None, MISSING):
            raise NotReplayableError(f"its {name} is compiled, or overrides `__call__`")
        self._visit_attributes(module, ("forward",))

    def _visit_library_module(self, module: nn.Module) -> None:
        """For a module that runs pure library code, which may read any of its attributes."""
        if not self._is_first_visit("library", module):
            return
        if isinstance(module, library.STATEFUL_MODULE_TYPES) or getattr(module, "is_trusted", False):
            raise NotReplayableError(f"its {type(module).__name__} may have state that no guard sees")
        self._guards.add_container(vars(module))
        for name, value in vars(module).items():
            if not name.startswith("_") and (callable(value) or isinstance(value, list | tuple | torch.Tensor)):
                self._visit_value(value)
        for registry in self._guard_registries(module):
            for value in registry.values():
                self._visit_value(value)
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and module.training:
            self._guards.batch_norm_buffers += module.buffers(recurse=False)
        # A patched module's host code has had an audit of its own, which these guards keep valid.
        for owner, name in getattr(module, "get_guarded_values", tuple)():
            self._guards.add_name(owner, name)
        if not getattr(module, "check_guards", lambda: True)():
            raise NotReplayableError(f"its {type(module).__name__} has changed since `patch`, and runs the host's code")
        audited_classes = getattr(module, "host_class", object).__mro__
        library_classes = [base for base in type(module).__mro__ if library.is_pure_library_code(base)]
        for subclass in type(module).__mro__:
            if subclass not in library_classes and subclass not in audited_classes:
                for name, value in vars(subclass).items():
                    is_override = any(name in vars(base) for base in library_classes) and not hasattr(nn.Module, name)
                    if isinstance(value, property) or (is_override and not name.startswith("__")):
                        self._visit_attributes(module, (name,))

    def _guard_registries(self, module: nn.Module) -> _compat.Registries:
        registries = _compat.get_registries(module)
        self._guards.add_parameter_dict(registries.parameters)
        self._guards.add_container(registries.buffers)
        self._guards.add_container(registries.modules)
        return registries

    def _visit_attributes(self, owner: Any, names: tuple[str, ...]) -> None:
        """Follow `owner.names[0].names[1]...`."""
        if not names:
            self._visit_value(owner)
        elif isinstance(owner, ModuleType):
            self._visit_attributes(self._guards.add_name(owner, names[0]), names[1:])
        elif isinstance(owner, nn.Module) or _is_namespace(owner):
            self._visit_instance_attribute(owner, names[0], names[1:])
        else:
            self._visit_value(owner)
            self._add_unresolved_attributes(names)

    def _visit_instance_attribute(self, owner: Any, name: str, remaining_names: tuple[str, ...]) -> None:
        owner_class = type(owner)
        has_own_lookup = getattr(owner_class, "__getattr__", nn.Module.__getattr__) is not nn.Module.__getattr__
        if has_own_lookup or isinstance(owner_class.__getattribute__, FunctionType):
            raise NotReplayableError(f"its {owner_class.__name__} overrides attribute lookup")
        class_value, value = self._guards.add_name(owner_class, name), self._guards.add_name(vars(owner), name)
        if isinstance(class_value, property):
            self._visit_function(class_value.fget, owner)
            self._add_unresolved_attributes(remaining_names)
        elif value is MISSING and isinstance(class_value, FunctionType):
            is_static = any(isinstance(vars(base).get(name), staticmethod) for base in owner_class.__mro__)
            self._add_unresolved_attributes(remaining_names if name == "forward" else (name, *remaining_names))
            self._visit_function(class_value, None if is_static else owner)
        else:
            value = class_value if value is MISSING else value
            if value is MISSING and isinstance(owner, nn.Module):
                value = next(
                    (registry[name] for registry in self._guard_registries(owner) if name in registry), MISSING
                )
            self._visit_attributes(value, remaining_names)

    def _visit_function(self, function: Any, instance: Any) -> None:
        """`instance` is the first argument of a method, or None."""
        if not isinstance(function, FunctionType):
            raise NotReplayableError(f"its code calls a {type(function).__name__}")
        if not self._is_first_visit("function", function, instance):
            return
        if library.get_defining_module(function) == _REPLAY_WRAPPER_MODULE:
            self._visit_function(self._guards.add_name(*function.eager_source), instance)  # type: ignore[attr-defined]
            return
        if library.is_pure_library_code(function):
            if isinstance(instance, nn.Module):
                self._visit_library_module(instance)
            return
        summary = summarize_code(self._guards.add_name(function, "__code__"))
        if summary.stores:
            raise NotReplayableError(f"{function.__qualname__} assigns or imports `{summary.stores[0].argval}`")
        self._visit_value(self._guards.add_name(function, "__defaults__"))
        self._visit_value(self._guards.add_name(function, "__kwdefaults__"))
        self._add_unresolved_attributes(summary.unresolved_attributes)
        for lookup in sorted(summary.lookups):
            self._visit_lookup(lookup, function, instance)

    def _visit_lookup(self, lookup: Lookup, function: FunctionType, instance: Any) -> None:
        code = function.__code__
        if lookup.scope == "global":
            value = self._guards.add_name(function.__globals__, lookup.root)
            value = getattr(builtins, lookup.root, MISSING) if value is MISSING else value
            self._visit_attributes(value, lookup.attributes)
        elif lookup.scope == "super":
            bases = [base for base in type(instance).__mro__ if lookup.root in vars(base) and base is not nn.Module]
            if not bases:
                raise NotReplayableError(f"{function.__qualname__} uses `super().{lookup.root}`")
            for base in bases:
                self._visit_function(self._guards.add_name(base, lookup.root), instance)
        elif lookup.root in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(lookup.root)]
            self._visit_attributes(self._guards.add_name(cell, "cell_contents"), lookup.attributes)
        elif instance is not None and (not code.co_argcount or lookup.root == code.co_varnames[0]):
            if not code.co_argcount or not lookup.attributes:
                raise NotReplayableError(f"{function.__qualname__} passes its module to other code")
            self._visit_attributes(instance, lookup.attributes)
        else:
            self._add_unresolved_attributes(lookup.attributes)
