"""Test a dialect by running small private copies of a module through the host's code and through the adapter."""

import contextlib
import copy
import inspect
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tsfast._compat import get_registries
from tsfast.hosts.adapter import DISABLED_FLAG, Dialect, Options, ProbeCase, create_patched_class
from tsfast.hosts.signatures import create_binding
from tsfast.hosts.verification.allowlist import is_library_code
from tsfast.hosts.verification.audit import Audit
from tsfast.hosts.verification.errors import (
    HostError,
    InternalError,
    MismatchError,
    VerificationError,
    format_exception,
)
from tsfast.hosts.verification.guards import ABSENT, Guards
from tsfast.hosts.verification.isolation import isolate_probe

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3}
_COMMON_SETTINGS = ("mask_flag", "scale", "output_attention", "mix")  # users set these on modules that lack them
# The host's code reaches these only through stubs or the audit, so an error in them is not the host's.
_INTERNAL_MODULES = (
    *("tsfast.ops", "tsfast.backends", "tsfast._compat"),
    *("tsfast.hosts.verification.instrumentation", "tsfast.hosts.verification.source"),
)


class _Observation(NamedTuple):
    values: list[Any]  # the result, the arguments and buffers afterwards, stubs' logs, the generator and the gradients
    child_inputs: dict[str, list[Tensor]]


def get_declared_attributes(dialect: Dialect, options: Options) -> set[str]:
    """The attributes that the adapter reads and the probes set, under the host's names."""
    return {*dialect.get_host_attributes(), *options.get("own_attributes", ())}


def _flatten_value(value: Any) -> Iterator[Any]:
    """The leaves of `value`, with a marker for each container. Objects such as caches count as their attributes."""
    if isinstance(value, tuple | list | dict):
        yield type(value), list(value) if isinstance(value, dict) else len(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flatten_value(item)
    elif hasattr(value, "__dict__") and not isinstance(value, Tensor | type):
        yield from _flatten_value(vars(value))
    else:
        yield value


def _find_tensors(value: Any) -> list[Tensor]:
    return [x for x in _flatten_value(value) if isinstance(x, Tensor)]


def _is_close(actual: Any, expected: Any, tolerance: float | None) -> bool:
    """If `tolerance` is None, tensors are compared by shape and dtype only."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return type(actual) is type(expected) and actual == expected
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if tolerance is None or torch.equal(actual, expected):
        return True
    scale = max(float(expected.detach().nan_to_num(0, 0, 0).abs().max()), 1)
    return expected.is_floating_point() and torch.allclose(actual, expected, 0, tolerance * scale, equal_nan=True)


def _are_close(actual: list[Any], expected: list[Any], tolerance: float | None) -> bool:
    return len(actual) == len(expected) and all(
        _is_close(*pair, tolerance) for pair in zip(actual, expected, strict=True)
    )


def _is_internal_error(error: Exception) -> bool:
    """For an exception from a run of the host's code. Ops reject bad arguments with ValueError or TypeError."""
    module_names = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ValueError | TypeError) and module_names[-1].startswith("tsfast.ops"):
        return False
    return any(name.startswith(_INTERNAL_MODULES) for name in module_names)


def _record_child_inputs(module: nn.Module, child_names: Iterable[str]) -> dict[str, list[Tensor]]:
    """Install hooks that collect the tensors which each named child is called with."""
    child_inputs: dict[str, list[Tensor]] = {name: [] for name in child_names}
    for name, inputs in child_inputs.items():

        def record_inputs(_: nn.Module, args: Any, kwargs: Any, inputs: list[Tensor] = inputs) -> None:
            inputs.extend(x.detach().clone() for x in (*args, *kwargs.values()) if isinstance(x, Tensor))

        module.get_submodule(name).register_forward_pre_hook(record_inputs, with_kwargs=True)
    return child_inputs


def _randomize_parameters(case: ProbeCase) -> None:
    """A new norm's ones and zeros would hide errors, and while a model is loaded new parameters may be on `meta`."""
    for attribute in case.attributes.values():
        for module in attribute.modules() if isinstance(attribute, nn.Module) else ():
            for name, parameter in get_registries(module).parameters.items():
                if parameter is not None:
                    get_registries(module).parameters[name] = nn.Parameter(
                        torch.randn(parameter.shape, dtype=parameter.dtype) / 3
                    )


def _get_host_methods(host_class: type[nn.Module]) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (name, method)
        for name, method in inspect.getmembers(host_class, inspect.isfunction)
        if name not in ("forward", "__init__") and not is_library_code(method)
    )


class _Probe:
    def __init__(
        self, module: nn.Module, dialect: Dialect, options: Options, trust_probe: bool, generator: torch.Generator
    ) -> None:
        adapter = dialect.adapter
        self.module, self.host_class, self.dialect, self.generator = module, type(module), dialect, generator
        self.passed_count = 0
        self.child_types: dict[str, tuple[Any, ...]] = {}
        with self.catch_host_errors():
            self.binding = create_binding(self.host_class.forward, adapter.arguments, adapter.keywords)
        self.options = {**options, "host_binding": self.binding, "is_trusted": trust_probe}
        self.disabled_flags = dict.fromkeys(options.get("disabled_flags", ()), False)
        self.audit = None
        if not trust_probe:
            declared = get_declared_attributes(dialect, options)
            varied = declared - {*adapter.checked_attributes, *self.disabled_flags}
            self.audit = Audit(module, declared, varied, adapter.extra_allowed_names, options.get("window", 0))

    @contextlib.contextmanager
    def catch_host_errors(self) -> Iterator[None]:
        """Unknown code may raise any exception, which only means that the dialect does not match."""
        try:
            yield
        except VerificationError:
            raise
        except Exception as error:
            if _is_internal_error(error):
                raise
            raise HostError(f"it raised {format_exception(error)}", self.passed_count) from error

    def create_module_copy(self, module_class: type[nn.Module], case: ProbeCase, training: bool) -> nn.Module:
        """The module's plain attributes and the case's, with none of the module's hooks, tensors or children."""
        attributes = copy.deepcopy(case.attributes)
        attributes = {self.dialect.renamed.get(name, name): value for name, value in attributes.items()}
        with self.catch_host_errors():  # the host may override `__setattr__` or `train`
            module_copy = object.__new__(module_class)
            nn.Module.__init__(module_copy)
            excluded = {*vars(module_copy), *attributes, "_compiled_call_impl", "gradient_checkpointing"}
            for name, value in vars(self.module).items():
                if name not in excluded and not isinstance(value, Tensor):
                    vars(module_copy)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
            for name, value in (attributes | self.disabled_flags).items():
                if hasattr(self.module, name):
                    setattr(module_copy, name, value)
            module_copy.train(training)
        return module_copy

    def create_arguments(self, case: ProbeCase) -> tuple[list[Any], dict[str, Any]]:
        """Copies of the case's arguments. All fp32 tensors but masks require gradients, those in caches included."""
        arguments, binding = copy.deepcopy(dict(case.arguments)), self.binding
        for x in _find_tensors([value for name, value in arguments.items() if "mask" not in name]):
            x.requires_grad_(x.dtype == torch.float32)
        kwargs = {
            host_name: arguments.get(name, binding.defaults.get(name))
            for host_name, name in binding.adapter_names.items()
        }
        args = [kwargs.pop(name) for name in binding.positional[: len(self.dialect.adapter.arguments)]]
        return args, kwargs | (arguments.get("extra_kwargs", {}) if binding.has_var_keyword else {})

    def call_forward(self, module_copy: Any, case: ProbeCase, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self.generator.manual_seed(1)
        if type(module_copy) is not self.host_class:
            return module_copy.try_fast_forward(args, kwargs)
        if self.audit is None:
            return module_copy.forward(*args, **kwargs)
        return self.audit.run_forward(module_copy, args, kwargs, case.unreachable_bounds)

    def run_host(self, case: ProbeCase) -> tuple[nn.Module, Any]:
        module_copy, (args, kwargs) = self.create_module_copy(self.host_class, case, True), self.create_arguments(case)
        with self.catch_host_errors():
            return module_copy, self.call_forward(module_copy, case, args, kwargs)

    def observe_call(self, module_class: type[nn.Module], case: ProbeCase, training: bool) -> _Observation | None:
        """None if the call returns None, which is how an adapter declines."""
        module_copy = self.create_module_copy(module_class, case, training)
        children = dict(module_copy.named_children())
        child_inputs = _record_child_inputs(module_copy, children) if module_class is self.host_class else {}
        args, kwargs = self.create_arguments(case)
        inputs = [x for x in _find_tensors([args, kwargs]) if x.requires_grad]
        result = self.call_forward(module_copy, case, args, kwargs)
        if result is None:
            return None
        call_logs = [child.call_log for child in children.values() if hasattr(child, "call_log")]
        values = [*_flatten_value([result, args, kwargs, call_logs, [*module_copy.buffers()]])]
        values.append(self.generator.get_state())
        outputs = [x for x in _find_tensors([result, args, kwargs]) if x.requires_grad]  # caches are outputs too
        if inputs:
            grad_outputs = [torch.randn(x.shape) for x in outputs]
            inputs += module_copy.parameters()
            values += torch.autograd.grad(outputs, inputs, grad_outputs, allow_unused=True, materialize_grads=True)
        return _Observation(values, child_inputs)

    def compare_case(self, patched_class: type[nn.Module], case: ProbeCase, training: bool) -> None:
        actual = self.observe_call(patched_class, case, training)
        if actual is None:
            if case.optional:
                return
            raise MismatchError("ordinary calls would all go to its own code", self.passed_count)
        observations = self.audit.coverage.save_observations() if self.audit else ()
        tolerance = _TOLERANCES.get(next(x.dtype for x in case.arguments.values() if isinstance(x, Tensor)))
        try:
            with self.catch_host_errors():
                expected = self.observe_call(self.host_class, case, training)
        except HostError:
            if not case.optional:
                raise
            tolerance = None
        else:
            if expected is None or not _are_close(actual.values, expected.values, tolerance):
                mode = "training" if training else "eval mode"
                raise MismatchError(f"its results differ in {mode}", self.passed_count)
            if expected.child_inputs:
                self.compare_child_inputs(patched_class, case, training, expected.child_inputs, tolerance)
        if self.audit and tolerance is None:  # no values were compared
            self.audit.coverage.restore_observations(observations)

    @torch.no_grad()
    def compare_child_inputs(
        self,
        patched_class: type[nn.Module],
        case: ProbeCase,
        training: bool,
        expected_inputs: dict[str, list[Tensor]],
        tolerance: float | None,
    ) -> None:
        """A child that gets the host's inputs may be any module. The others are restricted to the probed types.

        With a hook on it, the adapter cannot fuse the child: it calls it, or it leaves the whole call to the host.
        """
        module_copy = self.create_module_copy(patched_class, case, training)
        actual_inputs = _record_child_inputs(module_copy, expected_inputs)
        if self.call_forward(module_copy, case, *self.create_arguments(case)) is not None:
            for name, inputs in actual_inputs.items():
                if not _are_close(inputs, expected_inputs[name], tolerance):
                    child = module_copy.get_submodule(name)
                    self.child_types[name] = getattr(child, "equivalent_types", (type(child),))
        elif len(expected_inputs) > 1:
            for name, inputs in expected_inputs.items():
                self.compare_child_inputs(patched_class, case, training, {name: inputs}, tolerance)

    def run_cases(self) -> dict[str, Any]:
        adapter = self.dialect.adapter
        self.options |= adapter.infer_options(self.options, self.run_host)
        with self.catch_host_errors():  # the host may have a metaclass or `__init_subclass__`
            patched_class = create_patched_class(self.host_class, self.dialect, self.options)
        for case in adapter.probe_cases(self.options):
            _randomize_parameters(case)
            for training in (True, False):
                self.compare_case(patched_class, case, training)
                self.passed_count += 1
        if self.audit and self.audit.samples_on_device:
            self.options["sample_on_device"] = True
        return self.options | {"guards": self.create_guards(patched_class)}

    def create_guards(self, patched_class: type[nn.Module]) -> Guards:
        guards = self.audit.create_guards() if self.audit else Guards(methods=_get_host_methods(self.host_class))
        for (name, *nested_names), value in guards.settings:
            if value is ABSENT and not nested_names and hasattr(patched_class, name):
                raise VerificationError(f"it looks for an attribute `{name}`, which tsfast would add")
        return guards._replace(
            members=((self.host_class, "forward", self.host_class.forward), *guards.members),
            settings=(*guards.settings, *(((name,), False) for name in self.disabled_flags)),
            absent_attributes=(DISABLED_FLAG, *(name for name in _COMMON_SETTINGS if name in self.options)),
            child_types=tuple(self.child_types.items()),
        )


def probe_module(module: nn.Module, dialect: Dialect, options: Options, trust_probe: bool) -> dict[str, Any]:
    """The class attributes with which `dialect` reproduces `module`. With `trust_probe`, the audit is skipped.

    Raises:
        VerificationError: the dialect does not reproduce the module, or the probes cannot show that it does.
        InternalError: tsfast or the adapter failed.
    """
    try:
        with isolate_probe() as generator:
            return _Probe(module, dialect, options, trust_probe, generator).run_cases()
    except VerificationError:
        raise
    except Exception as error:
        raise InternalError(dialect.name, error) from error
