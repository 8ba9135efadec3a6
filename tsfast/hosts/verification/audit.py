"""Trace a host's code through the probes, to establish that they observed everything it can do.

That holds if the code uses only allowed names, every branch went both ways, it stored nothing, and whatever else it
read keeps its value. The patched module checks the last condition in each call, with the `Guards` collected here.
"""

import builtins
import inspect
from collections.abc import Iterable, Mapping
from numbers import Real
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tsfast.hosts.verification.allowlist import (
    ALLOWED_NAMES,
    MAX_CONSTANT,
    get_defining_module,
    is_host_code,
    is_library_code,
    is_small_number,
)
from tsfast.hosts.verification.coverage import Coverage, Location
from tsfast.hosts.verification.errors import VerificationError
from tsfast.hosts.verification.guards import ABSENT, NAMESPACE_TYPES, NOT_NONE, SETTING_TYPES, Guards
from tsfast.hosts.verification.instrumentation import TRACER_NAME, instrument_function


def _unwrap_decorators(function: Any) -> Any:
    """transformers wraps forward methods for deprecations and checkpointing, which the adapters handle."""
    while hasattr(function, "__wrapped__") and get_defining_module(function).startswith("transformers."):
        function = function.__wrapped__
    return function


class Audit:
    """Runs the instrumented code of `module` on private copies of it.

    Args:
        declared_attributes: those that the adapter reads too, and the probes set.
        varied_attributes: the declared attributes that need branch coverage, because no guard fixes their value.
        extra_allowed_names: added to the allowlist, separated by spaces.
        max_constant: the largest integer setting that the probes cover.
    """

    def __init__(
        self,
        module: nn.Module,
        declared_attributes: Iterable[str],
        varied_attributes: Iterable[str],
        extra_allowed_names: str,
        max_constant: int,
    ) -> None:
        self.module = module
        self.max_constant = max(max_constant, MAX_CONSTANT)
        self.declared_attributes = {*declared_attributes, "training"}
        self.varied_attributes = frozenset({*varied_attributes, "training"})
        self.extra_allowed_names = {*extra_allowed_names.split()}
        self.coverage = Coverage()
        self.methods: dict[str, Any] = {}
        self.members: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self.settings: dict[tuple[str, ...], Any] = {}
        self.stored_sizes: dict[tuple[str, ...], int] = {}
        self.namespace_attributes: dict[int, str] = {}  # the name of the attribute that holds each namespace object
        self.samples_on_device = False

    def run_forward(
        self, module_copy: nn.Module, args: Iterable[Any], kwargs: Mapping[str, Any], unreachable_bounds: Iterable[int]
    ) -> Any:
        self.module_copy, self.unreachable_bounds = module_copy, tuple(unreachable_bounds)
        self.helper_objects: list[Any] = []
        self.tensor_devices: list[torch.device] = []
        self.loaded_attributes: dict[str, Any] = {}
        self.stored_attributes: set[str] = set()
        result = self.instrument_function(type(module_copy).forward, module_copy)(module_copy, *args, **kwargs)
        for name in self.stored_attributes:  # the host may store a size that is the same in every call
            value, path = vars(module_copy).get(name), (name,)
            if type(value) is not int or self.stored_sizes.setdefault(path, value) != value or path in self.settings:
                raise VerificationError(f"it stores `{name}`")
            self.require_setting(name, value)
        return result

    def create_guards(self) -> Guards:
        """The assumptions of the match, after all probes have run."""
        self.coverage.check_required_outcomes()
        return Guards(
            methods=tuple(self.methods.items()),
            members=tuple(self.members.values()),
            globals=tuple(self.globals.values()),
            settings=tuple((self.settings | self.stored_sizes).items()),
            fixed_attributes=self.coverage.get_fixed_attributes(),
        )

    def instrument_function(self, function: Any, instance: Any = None) -> FunctionType:
        """The instrumented copy of a function, or of a method of `instance`."""
        function = _unwrap_decorators(function)
        if not isinstance(function, FunctionType) or not is_host_code(function):
            raise VerificationError(f"it runs through {get_defining_module(function)}")
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.require_setting(f"a default of {function.__name__}", default)
        self.guard_member(function, "__code__")  # a notebook's autoreload replaces it
        varied_attributes = self.varied_attributes if instance is self.module_copy else None
        return instrument_function(function, varied_attributes, Tracer(self, function))

    def guard_member(self, owner: Any, name: str) -> None:
        self.members[id(owner), name] = owner, name, getattr(owner, name, ABSENT)

    def guard_global(self, namespace: dict[str, Any], name: str) -> None:
        self.globals[id(namespace), name] = namespace, name, namespace.get(name, ABSENT)

    def require_allowed_name(self, name: str) -> None:
        if name not in ALLOWED_NAMES and name not in self.extra_allowed_names:
            raise VerificationError(f"it uses `{name}`, whose effect a probe may miss")

    def require_setting(self, name: str, value: Any) -> None:
        if not isinstance(value, SETTING_TYPES) and value is not ABSENT:
            raise VerificationError(f"it depends on `{name}`")
        if isinstance(value, Real) and not is_small_number(float(value), self.max_constant):
            raise VerificationError(f"it depends on `{name}`, which is {value}")


class Tracer:
    """The callbacks of one instrumented function. Each returns the value of the expression that it replaces."""

    create_location = Location

    def __init__(self, audit: Audit, function: FunctionType) -> None:
        self.audit, self.coverage, self.function = audit, audit.coverage, function

    def reject_code(self, description: str) -> NoReturn:
        raise VerificationError(f"{self.function.__qualname__} contains {description}, whose effect a probe may miss")

    def trace_test(self, location: Location, value: Any) -> Any:
        for outcome in value.bool().unique().tolist() if isinstance(value, Tensor) else [bool(value)]:
            self.coverage.record_outcome(location, outcome)
        self.coverage.require_outcome(location, True, "was true in no probe")
        self.coverage.require_outcome(location, False, "was true in every probe")
        return value

    def trace_variable_test(self, location: Location, value: Any) -> Any:
        """A computed flag was traced where it was computed. Any other is an argument, or an alias of an attribute."""
        if not isinstance(value, bool | None):
            return self.trace_test(location, value)
        self.coverage.record_flag_test(location, bool(value), self._find_sources(value, value))
        return value

    def trace_none_test(self, location: Location, value: Any) -> Any:
        sources = self._find_sources(value, None if value is None else NOT_NONE)
        self.coverage.record_flag_test(location, value is None, sources)
        return value

    def _find_sources(self, value: Any, guarded_value: Any) -> frozenset[tuple[str, Any]]:
        loaded_attributes = self.audit.loaded_attributes.items()
        return frozenset((name, guarded_value) for name, loaded in loaded_attributes if loaded is value)

    def trace_positive_test(self, location: Location, is_positive: Any) -> Any:
        """Adapters accept no empty tensors, so `size > 0` need not be false in any probe."""
        if is_positive is not True:
            return self.trace_test(location, is_positive)
        self.coverage.record_outcome(location, True)
        return True

    def trace_loop(self, location: Location, items: Iterable[Any]) -> list[Any]:
        items = list(items)
        self.coverage.require_outcome(location, True, "was empty in every probe")
        self.coverage.record_outcome(location, bool(items))
        return items

    def load_name(self, name: str) -> Any:
        function, free_variables = self.function, self.function.__code__.co_freevars
        if name in free_variables:
            cell = (function.__closure__ or ())[free_variables.index(name)]
            if not is_host_code(cell.cell_contents):
                raise VerificationError(f"it depends on `{name}`")
            if name != "__class__":
                self.audit.guard_member(cell, "cell_contents")
            return cell.cell_contents
        self.audit.guard_global(function.__globals__, name)
        if name in function.__globals__:
            return self._check_global(name, function.__globals__[name])
        self.audit.require_allowed_name(name)
        return getattr(builtins, name)

    def _check_global(self, name: str, value: Any) -> Any:
        if isinstance(value, ModuleType) or name in self.audit.extra_allowed_names or is_host_code(value):
            return value
        if callable(value) and is_library_code(value):
            self.audit.require_allowed_name(getattr(value, "__name__", name))
        else:
            self.audit.require_setting(name, value)
        return value

    def load_attribute(self, owner: Any, name: str) -> Any:
        audit = self.audit
        if owner is audit.module_copy:
            return self._load_module_attribute(name)
        if id(owner) in audit.namespace_attributes:
            return self._load_setting(owner, audit.namespace_attributes[id(owner)], name)
        if isinstance(owner, super):
            return self._load_inherited_member(owner, name)
        if any(owner is helper for helper in audit.helper_objects):
            return vars(owner)[name] if name in vars(owner) else self._load_member(type(owner), name, owner)
        if is_host_code(owner):
            return self._load_member(owner, name, None)
        if isinstance(owner, nn.Module):
            raise VerificationError(f"it depends on a child's `{name}`")
        if isinstance(owner, ModuleType):
            audit.guard_member(owner, name)
            if not is_library_code(owner):
                return self._check_global(name, getattr(owner, name))
        value = getattr(owner, name)
        if not (isinstance(value, ModuleType) and name in ("nn", "functional")):
            audit.require_allowed_name(name)
        if isinstance(owner, Tensor) and name == "device":
            audit.tensor_devices.append(value)
        return value

    def _load_module_attribute(self, name: str) -> Any:
        audit, module = self.audit, self.audit.module
        if name == "training" or name in audit.stored_attributes:  # every probe case runs in both modes
            return getattr(audit.module_copy, name)
        if name in audit.declared_attributes:
            value = audit.loaded_attributes[name] = getattr(audit.module_copy, name)
            self.coverage.record_attribute(name, value)
            return value
        if isinstance(inspect.getattr_static(type(module), name, None), FunctionType | staticmethod | property):
            if name in vars(module):
                raise VerificationError(f"its `{name}` was replaced on the instance")
            audit.methods[name] = getattr(type(module), name)
            return self._bind_member(type(module), name, audit.module_copy)
        if isinstance(value := vars(module).get(name), NAMESPACE_TYPES):
            audit.namespace_attributes[id(value)] = name
            audit.settings[name, "__class__"] = type(value)
            return value
        return self._load_setting(module, name)

    def _load_setting(self, owner: Any, *path: str) -> Any:
        value = self.audit.settings[path] = getattr(owner, path[-1], ABSENT)
        self.audit.require_setting(".".join(path), value)
        return getattr(owner, path[-1])

    def _load_inherited_member(self, proxy: Any, name: str) -> Any:
        classes = type(proxy.__self__).__mro__
        for base in classes[classes.index(proxy.__thisclass__) + 1 :]:
            if name in vars(base):
                return self._load_member(base, name, proxy.__self__)
            self.audit.guard_member(base, name)
        raise AttributeError(name)

    def _load_member(self, owner: Any, name: str, instance: Any) -> Any:
        self.audit.guard_member(owner, name)
        return self._bind_member(owner, name, instance)

    def _bind_member(self, owner: Any, name: str, instance: Any) -> Any:
        member = inspect.getattr_static(owner, name)
        if isinstance(member, property):
            return self.audit.instrument_function(member.fget, instance)(instance)
        if isinstance(member, FunctionType | staticmethod):
            function = self.audit.instrument_function(getattr(owner, name), instance)
            return function if instance is None or isinstance(member, staticmethod) else MethodType(function, instance)
        self.audit.require_setting(name, member)
        return member

    def trace_store(self, owner: Any, name: str) -> Any:
        if owner is self.audit.module_copy and name not in self.audit.declared_attributes:
            self.audit.stored_attributes.add(name)
        elif not any(owner is helper for helper in self.audit.helper_objects):
            raise VerificationError(f"it stores `{name}`")
        return owner

    def trace_call(self, location: Location, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, FunctionType) and TRACER_NAME in function.__globals__:
            return function(*args, **kwargs)
        if is_host_code(function):
            if isinstance(function, type):
                return self._create_helper_object(function, args, kwargs)
            return self.audit.instrument_function(function)(*args, **kwargs)
        if function is getattr or function is hasattr:
            return self._load_optional_attribute(function, *args)
        if function is bool:
            return bool(self.trace_test(location, *args))
        if function is min or function is max:
            return self._trace_extremum(location, function, list(args if len(args) > 1 else args[0]))
        return self._trace_library_call(location, function, args, kwargs)

    def _trace_library_call(self, location: Location, function: Any, args: Any, kwargs: Any) -> Any:
        audit, name, receiver = self.audit, getattr(function, "__name__", ""), getattr(function, "__self__", None)
        tensors = [x for x in (receiver, *args, *kwargs.values()) if isinstance(x, Tensor)]
        is_elementwise_max = name == "max" and len(tensors) != 1  # a clamp
        reads_keyword = isinstance(receiver, dict) and not isinstance(args[0], int)  # which no probe passes
        if is_elementwise_max or reads_keyword:
            self.reject_code(location.description)
        if name == "randint" and (device := kwargs.get("device")) is not None:
            audit.samples_on_device = any(device is known for known in audit.tensor_devices) or str(device) != "cpu"
        result = function(*args, **kwargs)
        if name == "clamp":
            self.coverage.require_outcome(location, True, "changed nothing in any probe")
            self.coverage.record_outcome(location, not torch.equal(result.nan_to_num(), tensors[0].nan_to_num()))
        return result

    def _create_helper_object(self, helper_class: Any, args: Any, kwargs: Any) -> Any:
        """An object such as a mask. Special methods are rejected, since Python would call them uninstrumented."""
        methods = inspect.getmembers(helper_class, inspect.isfunction)
        if [name for name, _ in methods if name.startswith("__")] != ["__init__"]:
            self.reject_code(f"the class {helper_class.__name__}")
        helper = object.__new__(helper_class)
        self.audit.helper_objects.append(helper)
        self._load_member(helper_class, "__init__", helper)(*args, **kwargs)
        return helper

    def _load_optional_attribute(self, function: Any, owner: Any, name: str, *default: Any) -> Any:
        """`function` is `getattr` or `hasattr`."""
        try:
            value = self.load_attribute(owner, name)
        except AttributeError:
            return function(object(), name, *default)
        return value if function is getattr else True

    def _trace_extremum(self, location: Location, function: Any, values: list[Any]) -> Any:
        """Each argument of `min` or `max` must be the result in some probe, unless no accepted call can reach it."""
        result = function(values)
        unreachable_bounds = (1,) if function is max else self.audit.unreachable_bounds
        for index, value in enumerate(values):
            if value not in unreachable_bounds:
                self.coverage.require_outcome(location, index, "returned the same argument in every probe")
            if value == result and values.count(result) == 1:
                self.coverage.record_outcome(location, index)
        return result
