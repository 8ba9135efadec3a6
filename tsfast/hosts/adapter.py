"""A patched module's class derives from an adapter and from the host's class. The instance is otherwise unchanged."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from tsfast.cuda_graphs import ReplayedModule, call_with_replay, report_obstacle
from tsfast.cuda_graphs.conditions import NotReplayableError, check_thread_state
from tsfast.cuda_graphs.driver import DRIVER_CLASSES
from tsfast.hosts.signatures import Binding, bind_arguments
from tsfast.hosts.verification.guards import Guards, check_guards, get_guarded_values
from tsfast.nn.selection import is_recording
from tsfast.ops.backend import backend_for

type Options = Mapping[str, Any]

# `unpatch` sets this instance attribute where restoring the host's class would discard a later change to the class.
DISABLED_FLAG = "_tsfast_disabled"
# Each set in this list collects the backends of eager calls to patched modules.
backend_logs: list[set[str]] = []


class ProbeCase(NamedTuple):
    """One small call, which runs in training and in eval mode."""

    arguments: Mapping[str, Any]  # under the adapter's names; omitted ones take their default, or None
    attributes: Mapping[str, Any]  # the children and other attributes of the private module copy
    optional: bool = False  # the host may raise, and the adapter may decline
    unreachable_bounds: tuple[int, ...] = ()  # arguments of `min` that no count exceeds in a call the adapter accepts


type RunHost = Callable[[ProbeCase], tuple[nn.Module, Any]]  # returns the module copy that ran, and its result


class Adapter(nn.Module):
    """Reimplements one host forward. It is the first base of a patched class, and has no instance state."""

    arguments: ClassVar[tuple[str, ...]] = ("x",)  # the adapter's names for the leading parameters of the forward
    keywords: ClassVar[tuple[str, ...]] = ()  # further parameters that `fast_forward` gets, if the host has them
    accepts_extra_kwargs: ClassVar[bool] = False  # `fast_forward` gets the host's **kwargs as `extra_kwargs`
    extra_allowed_names: ClassVar[str] = ""  # additions to the audit's allowlist, separated by spaces
    checked_attributes: ClassVar[tuple[str, ...]] = ()  # `fast_forward` declines unless these have the probed values
    guarded_flags: ClassVar[tuple[str, ...]] = ()  # if nothing else matches, probe and guard with these set to False

    # Set for each patched class.
    dialect: ClassVar["Dialect"]
    host_class: ClassVar[type[nn.Module]]
    host_binding: ClassVar[Binding]
    is_trusted: ClassVar[bool]  # the match was accepted without the audit
    guards: ClassVar[Guards] = Guards()
    fast_forward: Callable[..., Any]  # returns the host's result, or None to leave the call to the host

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        """Calls that together take every branch of the host's code both ways."""
        raise NotImplementedError

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        """Hashable options that follow from the attributes of `module`, or None if the adapter does not apply."""
        return {}

    @classmethod
    def infer_options(cls, options: Options, run_host: RunHost) -> dict[str, Any]:
        """Options that follow from a run of the host's code."""
        return {}

    @classmethod
    def get_skip_reason(cls, module: Any, dialect: "Dialect", options: Options) -> str | None:
        """Why this instance cannot be patched, whatever its code."""
        return None

    def is_too_small(self, x: Tensor) -> bool:
        """True if the host's code is at least as fast for the first argument `x`."""
        return False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Adapter):  # a wrapper kept this bound method, and `unpatch` has been called since
            return type(self).forward(self, *args, **kwargs)
        x = args[0] if args else kwargs.get(self.host_binding.positional[0])
        if type(x) is Tensor:
            if self.is_too_small(x) and not is_recording():
                return self.host_class.forward(self, *args, **kwargs)
            if not torch.compiler.is_compiling():
                for backends in backend_logs:
                    backends.add(backend_for(x))
        elif isinstance(x, torch.fx.Proxy):  # `symbolic_trace` cannot follow the fast path's branches on shapes
            return self.host_class.forward(self, *args, **kwargs)
        result = self.try_fast_forward(args, kwargs) if check_guards(self.guards, self) else None
        if result is not None:
            return result
        report_obstacle("a patched module leaves this call to the host's own code")
        return self.host_class.forward(self, *args, **kwargs)

    def try_fast_forward(self, args: Sequence[Any], kwargs: Mapping[str, Any], **adapter_kwargs: Any) -> Any:
        arguments = bind_arguments(self.host_binding, args, kwargs, self.accepts_extra_kwargs)
        return None if arguments is None else self.fast_forward(**arguments, **adapter_kwargs)

    def check_guards(self) -> bool:
        return check_guards(self.guards, self)

    def get_guarded_values(self) -> list[tuple[Any, str]]:
        """What `check_guards` reads outside this instance's `__dict__`, as (owner, name) pairs.

        An owner is a dict, which is indexed, or an object, whose attribute is read. The name may be absent from it.
        """
        return get_guarded_values(self.guards, self)

    def extra_repr(self) -> str:
        marker = f"tsfast={self.dialect.name!r}" if is_module_patched(self) else ""
        return ", ".join(filter(None, [super().extra_repr(), marker]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapter":
        """A copy keeps its class, whereas an unpickled module is recognised again."""
        # The `__getstate__` of a parametrised class raises, to prevent pickling.
        state = self.host_class.__getstate__(self) if is_parametrized(self) else self.__getstate__()
        module_copy = memo[id(self)] = object.__new__(type(self))
        module_copy.__setstate__(copy.deepcopy(state, memo))
        return module_copy


class ReplayedAdapter(Adapter, ReplayedModule):
    """The adapter of a layer, which replays its own CUDA graphs if no enclosing module does."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(self, Adapter):
            return Adapter.forward(self, *args, **kwargs)
        return self.dispatch_call(args, kwargs)

    def dispatch_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if DISABLED_FLAG in self.__dict__:
            return Adapter.forward(self, *args, **kwargs)
        return call_with_replay(self, Adapter.forward, args, kwargs)


def may_replay(x: Any) -> bool:
    """False if a call on `x` in this thread is certain to run eagerly."""
    if not isinstance(x, Tensor) or x.device.type not in DRIVER_CLASSES:
        return False
    try:
        check_thread_state()
    except NotReplayableError:
        return False
    return True


def is_module_patched(module: nn.Module) -> bool:
    """For `module` itself, regardless of its children."""
    return isinstance(module, Adapter) and DISABLED_FLAG not in module.__dict__


@dataclass(frozen=True, eq=False)
class Dialect:
    """One host's variant of a module: an adapter, and the options that it gets as class attributes."""

    name: str
    adapter: type[Adapter]
    attributes: str  # those that the adapter reads and the probes set, separated by spaces
    options: Options = field(default_factory=dict)
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # options whose values are tried in order
    renamed: Mapping[str, str] = field(default_factory=dict)  # the host's names for some of the attributes
    quirks: tuple[str, ...] = ()  # for the report: where the host departs from the papers
    host_calls: str = ""  # for the report: the calls that go to the host's own forward
    operator: bool = False  # `trust_probe` may accept it, and skipping it gives a warning
    layer: bool = False  # skipping it gives a warning

    def get_host_attributes(self) -> list[str]:
        return [self.renamed.get(name, name) for name in self.attributes.split()]


def _create_alias(name: str) -> property:
    return property(lambda module: getattr(module, name))


def _create_forward(host_class: type[nn.Module], dialect: Dialect) -> Callable[..., Any]:
    """A copy of the adapter's forward that reports the host's signature, which `torch.fx` and `inspect` read."""
    forward = ReplayedAdapter.forward if issubclass(dialect.adapter, ReplayedAdapter) else Adapter.forward
    return functools.update_wrapper(FunctionType(forward.__code__, forward.__globals__), host_class.forward, updated=())


def create_patched_class(host_class: type[nn.Module], dialect: Dialect, options: Options) -> type[Adapter]:
    namespace = {
        **{name: _create_alias(host_name) for name, host_name in dialect.renamed.items()},
        **options,
        "__init__": host_class.__init__,
        "__module__": __name__,
        "__qualname__": host_class.__qualname__,
        "dialect": dialect,
        "host_class": host_class,
        "forward": _create_forward(host_class, dialect),
    }
    if hasattr(host_class, "__deepcopy__"):
        namespace["__deepcopy__"] = host_class.__deepcopy__
    patched_class: Any = type(host_class.__name__, (dialect.adapter, host_class), namespace)
    patched_class.fusable_forward = patched_class.forward  # the host's `__init_subclass__` may have wrapped it
    return patched_class
