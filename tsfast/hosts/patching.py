"""`patch`, `unpatch` and `is_patched`, and the pickling of patched modules."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from tsfast.cuda_graphs import disable_replay, enable_replay
from tsfast.hosts.adapter import DISABLED_FLAG, Adapter, create_patched_class, is_module_patched
from tsfast.hosts.recognition import Match, Skip, is_host_module, recognise_module, walk_modules
from tsfast.hosts.report import PatchReport, PatchWarning
from tsfast.hosts.searches import Builder, get_builder, is_supported_search

_SEARCH_DESCRIPTION = "each model that it builds"  # a search's entry in the report, in place of a dialect
_TRUSTED = "trusted"
# By `id(match)`. Each entry keeps its match alive.
_patched_classes: dict[int, tuple[Match, type[Adapter]]] = {}
# The attributes that each patched class was created with.
_class_snapshots: dict[type, dict[str, Any]] = {}


class _NamedModule(NamedTuple):
    name: str  # in the report
    name_in_model: str  # without the prefix that identifies one model of a `NeuralForecast` object
    module: nn.Module


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _is_forecaster(model: object) -> bool:
    """True for a `NeuralForecast` object, which trains `models` and copies `models_init` to restart training."""
    return not isinstance(model, nn.Module) and hasattr(model, "models") and hasattr(model, "models_init")


def _get_models(model: Any) -> dict[str, nn.Module]:
    """The top-level modules, by the prefix of their names in the report."""
    if not _is_forecaster(model):
        require_module(model)
        return {"": model}
    groups = ("models", "models_init")
    return {f"{group}.{index}": member for group in groups for index, member in enumerate(getattr(model, group))}


def _list_modules(model: Any) -> list[_NamedModule]:
    """Children before their parents."""
    visited: set[int] = set()
    return [
        _NamedModule(".".join(filter(None, (prefix, name))), name, module)
        for prefix, root in _get_models(model).items()
        for name, module in walk_modules(root, visited=visited)
    ]


def _matches_pattern(name: str, pattern: str) -> bool:
    """True if `pattern` matches the module `name` or one of its ancestors."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _check_patterns(parameter: str, patterns: str | Iterable[str], modules: Sequence[_NamedModule]) -> tuple[str, ...]:
    patterns = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    has_search = any(_is_search(entry.module) for entry in modules)  # whose models do not exist yet
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{parameter} must be a module name or a list of them, got {type(pattern).__name__}")
        if not has_search and not any(_matches_pattern(entry.name_in_model, pattern) for entry in modules):
            raise ValueError(f"{parameter} pattern {pattern!r} matches no name in model.named_modules()")
    return patterns


def _is_search(module: nn.Module) -> bool:
    return get_builder(module) is not None or is_supported_search(module)


def _get_class_attributes(patched_class: type) -> dict[str, Any]:
    """Without special names, which Python adds by itself (`__slotnames__`, `__annotations__`)."""
    return {name: value for name, value in vars(patched_class).items() if callable(value) or name[:2] != "__"}


def _get_patched_class(host_class: type[nn.Module], match: Match) -> type[Adapter]:
    if id(match) not in _patched_classes:
        options = {**match.options, "__reduce_ex__": _reduce_module}
        patched_class = create_patched_class(host_class, match.dialect, options)
        _patched_classes[id(match)] = match, patched_class
        _class_snapshots[patched_class] = _get_class_attributes(patched_class)
    _, patched_class = _patched_classes[id(match)]
    return patched_class


def patch_module(
    module: nn.Module, trust_probe: bool = False, patch_trial: Callable[[nn.Module], object] | None = None
) -> str | Skip | None:
    """Patch `module` alone, after its children. Returns the dialect's name, or why no dialect applies.

    A module that only contains patched ones replays CUDA graphs, if its code allows that.
    If `module` is a search, it will call `patch_trial` (by default, `patch`) on each model that it builds.
    """
    if isinstance(module, Adapter):
        vars(module).pop(DISABLED_FLAG, None)
        return module.dialect.name
    if _is_search(module):
        if get_builder(module) is None:
            vars(module)["cls_model"] = Builder(vars(module)["cls_model"], patch_trial or patch)
        return _SEARCH_DESCRIPTION
    if is_host_module(module):
        disable_replay(module)  # recognition needs the host's own class
    result = recognise_module(module, trust_probe)
    if not isinstance(result, Match):
        if any(is_module_patched(descendant) for _, descendant in walk_modules(module)):
            enable_replay(module)
        return result
    module.__class__ = _get_patched_class(type(module), result)
    return result.dialect.name


def patch(
    model: Any,
    trust_probe: bool = False,
    *,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
) -> PatchReport:
    """Run the recognised modules of `model` on tsfast, in place, with the host's own results.

    A module is recognised if probes show a known behaviour, and its code contains nothing that they could miss.

    Args:
        model: a module or a `NeuralForecast` object.
        trust_probe: accept operators on the probes alone, without the audit of their code.
        include: patch only these modules and their descendants. Each entry is a name from `named_modules()` or a
            shell-style pattern, such as `"encoder"` or `"*.self_attention"`.
        exclude: leave these modules and their descendants as they are, even if `include` matches them.
    """
    if _is_forecaster(model) and not all(map(is_patched, model.models_init)):
        model.models_init = copy.deepcopy(model.models_init)  # the originals are the caller's own objects
    modules = _list_modules(model)
    include = ("*",) if include is None else _check_patterns("include", include, modules)
    exclude = _check_patterns("exclude", exclude, modules)
    patch_trial = functools.partial(patch, trust_probe=trust_probe, include=include, exclude=exclude)
    report, names_to_warn_about = PatchReport(), []
    for name, name_in_model, module in modules:
        matches_name = functools.partial(_matches_pattern, name_in_model)
        is_selected = any(map(matches_name, include)) and not any(map(matches_name, exclude))
        result = patch_module(module, trust_probe, patch_trial) if is_selected or _is_search(module) else None
        if isinstance(result, str):
            report.patched[name] = result
        elif result is not None:
            report.skipped[name] = result.reason
            if result.error is not None:
                report.errors[name] = result.error
            if result.should_warn:
                names_to_warn_about.append(name)
    if names_to_warn_about:
        name = next(iter(report.errors or names_to_warn_about))
        message = f"tsfast.patch skipped {len(names_to_warn_about)} operator(s) or layer(s), among them "
        warnings.warn(f"{message}{name or 'the model'}: {report.skipped[name]}", PatchWarning, stacklevel=2)
    elif not report.patched:
        warnings.warn(f"tsfast.patch found nothing to patch in {type(model).__name__}", PatchWarning, stacklevel=2)
    return report


def unpatch(model: Any) -> None:
    """Make every patched module of `model` run the host's code again.

    A module gets the host's class back. If its class was subclassed, parametrised or modified after `patch`, it keeps
    that class, with the adapter disabled.
    """
    for _, _, module in _list_modules(model):
        disable_replay(module)
        if isinstance(module, Adapter):
            if _class_snapshots.get(type(module)) == _get_class_attributes(type(module)):
                vars(module).pop(DISABLED_FLAG, None)
                module.__class__ = module.host_class  # type: ignore[assignment]
            else:
                vars(module)[DISABLED_FLAG] = True
        elif builder := get_builder(module):
            vars(module)["cls_model"] = builder.kind


def is_patched(model: Any) -> bool:
    """True if any module of `model` is patched, or is a search whose trials will be."""
    return any(is_module_patched(entry.module) or get_builder(entry.module) for entry in _list_modules(model))


def _reduce_module(module: Adapter, protocol: int) -> str | tuple[Any, ...]:
    """A patched class has no importable name, so a pickle names the host's class and `restore`."""
    if type(module) not in _class_snapshots:  # a subclass, which is pickled under its own name
        return object.__reduce_ex__(module, protocol)
    state = dict(module.__getstate__())
    if state.pop(DISABLED_FLAG, False):
        return object.__new__, (module.host_class,), state
    return restore, (module.host_class, module.dialect.name, _TRUSTED if module.is_trusted else None), state


@functools.cache
def _create_loading_class(host_class: Any, trust_probe: bool) -> type[nn.Module]:
    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = host_class
        module.__setstate__(state)
        result = patch_module(module, trust_probe)
        if not isinstance(result, str):
            reason = result.reason if result else "it is no longer recognised"
            warnings.warn(f"{host_class.__name__} loads unpatched: {reason}", PatchWarning, stacklevel=2)

    return type(host_class.__name__, (host_class,), {"__setstate__": set_state})


def restore(host_class: Any, dialect_name: str, verification: str | None) -> nn.Module:
    """An empty module for unpickling, which is recognised again once it has its state.

    Stored pickles refer to this function, so its name and positional arguments must stay.
    """
    return object.__new__(_create_loading_class(host_class, verification == _TRUSTED))
