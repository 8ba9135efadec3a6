"""The assumptions of a match. Every call checks them, and runs the host's code if one no longer holds."""

from argparse import Namespace
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from tsfast._compat import has_call_hooks

ABSENT = object()
NOT_NONE = object()
SETTING_TYPES = (Real, str, type(None), torch.device, torch.dtype)
NAMESPACE_TYPES = (Namespace, SimpleNamespace)  # research code keeps its parsed command line in an attribute


class Guards(NamedTuple):
    # (name, function) for the methods of the module that its forward reaches.
    methods: tuple[tuple[str, Any], ...] = ()
    # (owner, name, value) for attributes of classes, functions, closure cells and Python modules.
    members: tuple[tuple[Any, str, Any], ...] = ()
    # (namespace, name, value). The value is ABSENT for a builtin, which a new global would shadow.
    globals: tuple[tuple[dict[str, Any], str, Any], ...] = ()
    # (attribute path, value) for the settings that the host reads and the adapter does not.
    settings: tuple[tuple[tuple[str, ...], Any], ...] = ()
    # Instance attributes that must not exist, such as those that the adapter would read and the host would not.
    absent_attributes: tuple[str, ...] = ()
    # (name, None | True | False | NOT_NONE) for attributes whose other values no probe exercised.
    fixed_attributes: tuple[tuple[str, Any], ...] = ()
    # (name, allowed classes and functions) for children that the host and the adapter call with different layouts.
    child_types: tuple[tuple[str, tuple[Any, ...]], ...] = ()


# The checks are plain loops: they run in every call, and `torch.compile` turns each comparison into a guard.


def is_code_unchanged(guards: Guards, module_class: type[nn.Module]) -> bool:
    for name, method in guards.methods:
        if getattr(module_class, name, None) is not method:
            return False
    for owner, name, member in guards.members:
        if getattr(owner, name, ABSENT) is not member:
            return False
    for namespace, name, value in guards.globals:  # noqa: SIM110
        if namespace.get(name, ABSENT) is not value:
            return False
    return True


def find_unverified_attribute(guards: Guards, module: nn.Module) -> str | None:
    """The name of an attribute or child whose present value the probes do not cover."""
    for name, expected in guards.fixed_attributes:
        value = getattr(module, name, None)
        if value is None if expected is NOT_NONE else value is not expected:
            return name
    for name, allowed in guards.child_types:
        child = getattr(module, name, None)
        if isinstance(child, nn.Module):
            if type(child) not in allowed or has_call_hooks(child) or "forward" in child.__dict__:
                return name
        elif child not in allowed:
            return name
    return None


def check_guards(guards: Guards, module: nn.Module) -> bool:
    instance_attributes = module.__dict__
    is_compiling = torch.compiler.is_compiling()
    for name, _ in guards.methods:
        if name in instance_attributes:
            return False
        if is_compiling:
            getattr(module, name)  # Dynamo guards a look-up against a later instance attribute, but not an `in` test
    for name in guards.absent_attributes:
        if name in instance_attributes:
            return False
    for path, expected in guards.settings:
        value: Any = module
        for name in path:
            value = getattr(value, name, ABSENT)
        if type(value) is not type(expected) or value != expected:
            return False
    return find_unverified_attribute(guards, module) is None and is_code_unchanged(guards, type(module))


def get_guarded_values(guards: Guards, module: nn.Module) -> list[tuple[Any, str]]:
    """The (owner, name) pairs that `check_guards` reads outside the instance `__dict__` of `module`."""
    pairs: list[tuple[Any, str]] = [(type(module), name) for name in ("guards", *dict(guards.methods))]
    pairs += [(owner, name) for owner, name, _ in (*guards.members, *guards.globals)]
    for name, *nested_names in (*dict(guards.settings), *zip(dict(guards.fixed_attributes))):
        if name not in module.__dict__:
            pairs.append((type(module), name))
        pairs += [(getattr(module, name, None), nested_name) for nested_name in nested_names]
    return pairs
