"""Translate between a host's signatures and an adapter's: a module's own arguments, and those it passes to a child."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tsfast.hosts.verification.errors import VerificationError

type Arguments = dict[str, Any]  # under the adapter's names. `extra_kwargs` holds the host's **kwargs.


class Binding(NamedTuple):
    """The signature of a host's forward."""

    positional: tuple[str, ...]
    adapter_names: dict[str, str]  # the adapter's name for each parameter that it knows
    defaults: Arguments
    unknown_defaults: dict[str, Any]  # the other parameters, which must keep their defaults
    has_var_keyword: bool
    argument_count: int  # of a complete call


def create_binding(forward: Callable[..., Any], arguments: Sequence[str], keywords: Sequence[str]) -> Binding:
    """`arguments` are matched by position and `keywords` by name. The host may lack trailing mask arguments."""
    _, *parameters = inspect.signature(forward).parameters.values()
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    positional = tuple(item.name for item in named if item.kind is not item.KEYWORD_ONLY)
    missing = dict.fromkeys(arguments[len(positional) :])
    if not all(name.endswith("mask") for name in missing):
        raise VerificationError(f"its forward takes only {len(positional)} argument(s)")
    adapter_names = {item.name: item.name for item in named if item.name in keywords}
    adapter_names.update(zip(positional, arguments, strict=False))
    host_defaults = {item.name: item.default for item in named if item.default is not item.empty}
    for item in named:
        if item.name not in adapter_names and item.name not in host_defaults:
            raise VerificationError(f"its forward needs `{item.name}`")
    return Binding(
        positional,
        adapter_names,
        defaults={adapter_names[name]: host_defaults[name] for name in host_defaults if name in adapter_names}
        | missing,
        unknown_defaults={name: default for name, default in host_defaults.items() if name not in adapter_names},
        has_var_keyword=any(item.kind is item.VAR_KEYWORD for item in parameters),
        argument_count=len(adapter_names) + len(missing),
    )


def bind_arguments(
    binding: Binding, args: Sequence[Any], kwargs: Mapping[str, Any], accepts_extra_kwargs: bool
) -> Arguments | None:
    """None for a call that only the host supports, or that the host would reject."""
    if len(args) > len(binding.positional) and args[-1] is None:  # our layers pass a mask even if the host takes none
        args = args[:-1]
    host_arguments = dict(zip(binding.positional, args, strict=False), **kwargs)
    if len(host_arguments) != len(args) + len(kwargs):
        return None
    arguments, extra_kwargs, adapter_names = dict(binding.defaults), {}, binding.adapter_names
    for name, value in host_arguments.items():
        if name in adapter_names:
            arguments[adapter_names[name]] = value
        elif name in binding.unknown_defaults:
            if value is not binding.unknown_defaults[name]:
                return None
        elif binding.has_var_keyword and (accepts_extra_kwargs or value is None):
            extra_kwargs[name] = value
        else:
            return None
    if len(arguments) != binding.argument_count:
        return None
    if accepts_extra_kwargs:
        arguments["extra_kwargs"] = extra_kwargs
    return arguments


class CallTemplate(NamedTuple):
    """How a layer calls a child. A string stands for the layer's argument of that name; other values are constants."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    passes_extra_kwargs: bool


def build_call_arguments(template: CallTemplate, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    args = [arguments[item] if isinstance(item, str) else item for item in template.args]
    kwargs = {name: arguments[item] if isinstance(item, str) else item for name, item in template.kwargs.items()}
    return args, {**kwargs, **arguments["extra_kwargs"]} if template.passes_extra_kwargs else kwargs
