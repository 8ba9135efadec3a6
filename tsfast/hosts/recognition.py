"""Find the dialect, if any, that reproduces a module."""

import itertools
import math
import re
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from tsfast._compat import get_registries
from tsfast.hosts.adapter import Dialect, Options
from tsfast.hosts.dialects import DIALECTS
from tsfast.hosts.verification.errors import InternalError, MismatchError, VerificationError
from tsfast.hosts.verification.guards import (
    NAMESPACE_TYPES,
    SETTING_TYPES,
    find_unverified_attribute,
    is_code_unchanged,
)
from tsfast.hosts.verification.probe import get_declared_attributes, probe_module

# Class and attribute names decide only whether an unknown module is reported.
OPERATOR_NAME = re.compile(
    r"prob(sparse)?_?attention|auto_?correlation$|(series|movingaverage)_?decomp|moving_?av", re.I
)
_OPERATOR_ATTRIBUTES = ("_prob_QK", "time_delay_agg_training", "autocorrelation_factor")


class Match(NamedTuple):
    dialect: Dialect
    options: Options


class Skip(NamedTuple):
    reason: str
    should_warn: bool  # the module is an operator or a layer, or tsfast failed
    error: InternalError | None = None


_match_cache: dict[tuple[Any, ...], Match | str] = {}  # equivalent modules are probed once per process
_probe_lock = threading.RLock()  # probes suspend the process's global module hooks


def get_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children`, and the modules that hosts keep in plain lists."""
    children = list(module.named_children())
    for attribute, value in vars(module).items():
        if isinstance(value, list) and value and isinstance(value[0], nn.Module):
            children += [(f"{attribute}.{i}", item) for i, item in enumerate(value) if isinstance(item, nn.Module)]
    return [(name, child) for name, child in children if "_modules" in vars(child)]  # empty while it is unpickled


def walk_modules(module: nn.Module, name: str = "", visited: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    """Qualified names and modules, with children before their parents."""
    visited = set() if visited is None else visited
    if id(module) in visited:
        return
    visited.add(id(module))
    for child_name, child in get_children(module):
        yield from walk_modules(child, f"{name}.{child_name}" if name else child_name, visited)
    yield name, module


def is_host_module(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in ("torch", "tsfast")


def _get_candidates(module: nn.Module) -> list[Match]:
    """The dialects whose attributes the module has, each with its instance options."""
    if not is_host_module(module):
        return []
    names = {
        *vars(module),
        *get_registries(module).modules,
        *get_registries(module).buffers,
        *get_registries(module).parameters,
    }
    return [
        Match(dialect, options)
        for dialect in DIALECTS
        if names.issuperset(dialect.get_host_attributes())
        and (options := dialect.adapter.get_instance_options(module)) is not None
    ]


def has_operator_name(module: nn.Module) -> bool:
    # A module that only averages a list of decompositions needs no adapter, since those are patched.
    if not is_host_module(module) or isinstance(getattr(module, "series_decomp", None), list | nn.ModuleList):
        return False
    module_class = type(module)
    return bool(OPERATOR_NAME.search(module_class.__name__)) or any(
        hasattr(module_class, name) or name in vars(module) for name in _OPERATOR_ATTRIBUTES
    )


def _find_name_clash(module: nn.Module, dialect: Dialect, options: Options) -> str | None:
    """An attribute of `module` that the adapter would shadow, or would mistake for one of its options."""
    added_names = {*dir(dialect.adapter), *options, *dialect.renamed, "dialect"}
    added_names -= {*dir(nn.Module), *dialect.get_host_attributes()}
    return min((name for name in added_names if not name.startswith("__") and hasattr(module, name)), default=None)


def _find_first_match(module: nn.Module, candidates: list[Match], trust_probe: bool) -> Match | str:
    """The first match, or the rejection of the candidate that came closest. An internal error outranks a rejection."""
    rejections: list[tuple[float, str]] = []  # (passed probe count, reason)
    internal_errors: list[InternalError] = []
    candidates_with_flags_off = [
        Match(dialect, {**options, "disabled_flags": flags})
        for dialect, options in candidates
        if (flags := dialect.adapter.guarded_flags) and all(vars(module).get(name) is False for name in flags)
    ]
    for dialect, instance_options in (*candidates, *candidates_with_flags_off):
        for values in itertools.product(*dialect.choices.values()):
            options = {**dialect.options, **instance_options, **dict(zip(dialect.choices, values, strict=True))}
            if name := _find_name_clash(module, dialect, options):
                rejections.append((-1, f"its attribute `{name}` clashes with one of tsfast's"))
                break
            try:
                return Match(dialect, probe_module(module, dialect, options, trust_probe))
            except InternalError as error:
                internal_errors.append(error)
            except MismatchError as error:
                closest = f"as {dialect.name}, " if error.passed_count else ""
                rejections.append((error.passed_count, f"no probe matches it: {closest}{error}"))
            except VerificationError as error:
                rejections.append((math.inf, str(error)))
                break
    if internal_errors:
        raise internal_errors[0]
    _, reason = max(rejections, key=lambda rejection: rejection[0])
    return reason


def _summarize_attribute(value: Any) -> Any:
    """The hashable part of an attribute's value that an audit can depend on."""
    if isinstance(value, NAMESPACE_TYPES):
        return tuple((name, item) for name, item in vars(value).items() if isinstance(item, SETTING_TYPES))
    return type(value), value if isinstance(value, SETTING_TYPES) else None


def _get_cache_key(module: nn.Module, candidates: list[Match], trust_probe: bool) -> tuple[Any, ...]:
    set_by_probes = {"training"} | set.intersection(*(get_declared_attributes(*match) for match in candidates))
    set_by_probes -= {name for dialect, _ in candidates for name in dialect.adapter.guarded_flags}
    settings = [(name, _summarize_attribute(vars(module)[name])) for name in vars(module) if name not in set_by_probes]
    methods = [value.__code__ for value in vars(type(module)).values() if isinstance(value, FunctionType)]
    dialects = [(dialect, *options.items()) for dialect, options in candidates]
    return type(module), trust_probe, *methods, *dialects, *settings, *get_registries(module).modules


def _match_module(module: nn.Module, candidates: list[Match], trust_probe: bool) -> Match | str:
    """A match, or the reason why there is none. An `InternalError` propagates, and so is never cached."""
    key = _get_cache_key(module, candidates, trust_probe)
    with _probe_lock:
        result = _match_cache.get(key)
        is_stale = isinstance(result, Match) and not is_code_unchanged(result.options["guards"], type(module))
        if result is None or is_stale:
            result = _match_cache[key] = _find_first_match(module, candidates, trust_probe)
    if isinstance(result, Match) and (name := find_unverified_attribute(result.options["guards"], module)):
        return f"no probe covers how it uses `{name}` with its present value"
    return result


def recognise_module(module: nn.Module, trust_probe: bool = False) -> Match | Skip | None:
    """None for a module that resembles no dialect."""
    candidates, is_operator = _get_candidates(module), has_operator_name(module)
    if not candidates:
        return Skip("its host is not supported", True) if is_operator else None
    skip_reasons = [dialect.adapter.get_skip_reason(module, dialect, options) for dialect, options in candidates]
    if all(skip_reasons):  # the child that is the cause has had its own warning, if it needs one
        return Skip(str(skip_reasons[0]), is_operator)
    candidates = [match for match, reason in zip(candidates, skip_reasons, strict=True) if not reason]
    operators = [match for match in candidates if match.dialect.operator]
    result: Match | str = "its `forward` was replaced on the instance"
    if "forward" not in vars(module):
        try:
            result = _match_module(module, candidates, trust_probe=False)
            if isinstance(result, str) and trust_probe and operators:
                result = _match_module(module, operators, trust_probe=True)
        except InternalError as error:
            return Skip(str(error), True, error)
    if isinstance(result, Match):
        return result
    if is_operator or any(dialect.layer for dialect, _ in candidates):
        return Skip(result, True)
    # A single shared attribute name does not suggest an edited copy.
    return Skip(result, False) if any(len(get_declared_attributes(*match)) > 1 for match in candidates) else None
