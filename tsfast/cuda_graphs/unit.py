"""Decide for each call of a module whether to run it eagerly, to capture it or to replay it."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import _compat
from tsfast.backends.reference.precision import get_autocast_dtype
from tsfast.cuda_graphs.audit import Audit
from tsfast.cuda_graphs.autograd import ReplayedCall
from tsfast.cuda_graphs.capture import Capture, GradientMask
from tsfast.cuda_graphs.conditions import NotReplayableError, check_thread_state
from tsfast.cuda_graphs.driver import DRIVER_CLASSES, get_driver
from tsfast.cuda_graphs.eager import EagerCall, enter_unit
from tsfast.cuda_graphs.guards import Guards
from tsfast.cuda_graphs.observer import CallObserver
from tsfast.cuda_graphs.samples import SampleRequest, SampleTable
from tsfast.cuda_graphs.signature import Template, get_signature, join_tensors, split_tensors
from tsfast.ops.backend import get_requested_backend
from tsfast.ops.precompile import precompile_kernels
from tsfast.ops.sampling import draw_cpu_sample, use_sampler

UNIT_ATTRIBUTE = "_tsfast_replay_unit"
MAX_STATES = 4  # of one module: training and eval mode, and room for two more
MAX_CAPTURES = 8  # for each state
MAX_SIGNATURES = 256  # for each state, with or without a capture
MAX_RECOMPUTATIONS = 2  # of one signature, after which replay would cost more than it saves
REPLAYS_PER_CAPTURE = 20  # about as many as repay one capture
INITIAL_CAPTURE_CREDIT = 12  # captures that a unit may take before replays have paid for any

_calling_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@dataclass
class ReplaySummary:
    replay_count: int = 0
    eager_reason: str | None = None  # of the latest call that was not replayed


_process_summary = ReplaySummary()


def get_process_summary() -> ReplaySummary:
    """Over all units of this process, including those that no longer exist."""
    return _process_summary


class ReplayWarning(UserWarning):
    """A capture failed, or its first replay differed from an eager call, so the module runs eagerly."""


@dataclass
class _SignatureEntry:
    """The first call warms up, the second is observed and sets `eager_call`, and the third sets `capture`."""

    is_warm: bool = False
    eager_call: EagerCall | None = None
    capture: Capture | None = None
    obstacle: str | None = None
    gradient_mask: GradientMask | None = None
    recomputation_count: int = 0

    def record_recomputation(self, mask: GradientMask) -> None:
        self.recomputation_count += 1
        if self.recomputation_count > MAX_RECOMPUTATIONS:
            self.capture, self.obstacle = None, "its backward pass is repeated, differentiated or batched"
        elif self.capture is not None and mask != self.capture.gradient_mask:
            self.capture, self.gradient_mask = None, mask


@dataclass
class _State:
    """One guarded state of the module, with its signatures from the least to the most recently used."""

    module_class: type[nn.Module]
    forward: Callable[..., Any]
    guards: Guards
    obstacle: str | None
    entries: dict[Hashable, _SignatureEntry] = field(default_factory=dict)

    def get_entry(self, signature: Hashable) -> _SignatureEntry:
        entry = self.entries.pop(signature, None) or _SignatureEntry()
        self.entries[signature] = entry
        if len(self.entries) > MAX_SIGNATURES:
            del self.entries[next(iter(self.entries))]
        return entry


@dataclass
class _Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    template: Template


class ReplayUnit:
    """The graphs of one module. It lives in the module's `__dict__`, and copies and pickles get None in its place."""

    def __init__(self, module: nn.Module) -> None:
        self.get_module = weakref.ref(module, lambda _: self.release_graphs())
        self.replay_count = 0
        self.eager_reason: str | None = None  # of the latest call, if that was not replayed
        self._states: list[_State] = []  # the most recently used first
        self._failure: str | None = None
        self._get_latest_call: Callable[[], ReplayedCall | None] = lambda: None
        self._lock = threading.Lock()
        self._capture_count = 0
        self._audit_streak = self._calls_until_audit = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def release_graphs(self, *, only_moved: bool = False) -> None:
        self._states = [state for state in self._states if only_moved and not state.guards.has_moved_tensors()]

    def run(self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_locked = self._lock.acquire(blocking=False)
        try:
            try:
                if not is_locked:
                    raise NotReplayableError("another thread is calling it")
                run_call = self._plan_call(module, forward, args, kwargs)
            except NotReplayableError as obstacle:
                self.eager_reason = _process_summary.eager_reason = str(obstacle)
                run_call = None
            if run_call is not None:
                return run_call()
        finally:
            if is_locked:
                self._lock.release()
        return forward(module, *args, **kwargs)  # smaller units inside it may still replay

    def _plan_call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
        """The function that serves this call. Nothing that the user can observe has happened yet if this raises."""
        inputs: list[Tensor] = []
        template = split_tensors((args, kwargs), inputs)
        call = _Call(module, args, kwargs, inputs, template)
        if not inputs or inputs[0].device.type not in DRIVER_CLASSES:
            raise NotReplayableError("its inputs are not on a CUDA device")
        if self._failure:
            raise NotReplayableError(self._failure)
        _calling_threads.add(threading.current_thread())
        try:
            check_thread_state()
            get_driver(inputs[0].device).check_stream()
        except NotReplayableError as obstacle:  # it holds for the units inside this one too
            return functools.partial(self._run_eagerly, call, forward, str(obstacle))
        state = self._find_state(module, forward)
        entry = state.get_entry(get_signature(template, inputs))
        if entry.obstacle:
            raise NotReplayableError(entry.obstacle)
        if not entry.is_warm:
            entry.is_warm = True
            return lambda: self._warm_up(call, state)
        if entry.eager_call is None:
            return lambda: self._observe(call, state, entry)
        if (latest_call := self._get_latest_call()) is not None and latest_call.owns_activations:
            return lambda: self._run_eagerly(call, state.forward, "an earlier call still waits for its backward pass")
        if entry.capture is None and (reason := self._find_capture_obstacle()):
            return lambda: self._run_eagerly(call, state.forward, reason)
        capture = entry.capture or self._capture(call, state, entry, entry.eager_call)
        return lambda: self._replay(call, capture, entry)

    def _find_state(self, module: nn.Module, forward: Callable[..., Any]) -> _State:
        for index, state in enumerate(self._states):
            if state.module_class is type(module) and state.forward is forward and state.guards.check():
                self._states.insert(0, self._states.pop(index))
                self._audit_streak = self._calls_until_audit = 0
                break
        else:
            state = self._audit_state(module, forward)
        if state.obstacle:
            raise NotReplayableError(state.obstacle)
        return state

    def _audit_state(self, module: nn.Module, forward: Callable[..., Any]) -> _State:
        """Audits back off exponentially while no state recurs, since each takes milliseconds."""
        if self._calls_until_audit:
            self._calls_until_audit -= 1
            raise NotReplayableError("its attributes change from call to call")
        self._audit_streak += 1
        self._calls_until_audit = 2 ** min(self._audit_streak, 10) // 8
        guards, obstacle = Guards(), None
        try:
            Audit(guards).run(module, forward)
        except NotReplayableError as error:
            obstacle = str(error)
        guards.take_snapshot()
        self.release_graphs(only_moved=True)
        self._states = [_State(type(module), forward, guards, obstacle), *self._states][:MAX_STATES]
        return self._states[0]

    def _run_eagerly(self, call: _Call, forward: Callable[..., Any], reason: str) -> Any:
        self.eager_reason = _process_summary.eager_reason = reason
        with enter_unit():
            return forward(call.module, *call.args, **call.kwargs)

    def _warm_up(self, call: _Call, state: _State) -> Any:
        with enter_unit():
            precompile_kernels(call.module, call.args, call.kwargs, state.forward)
        return self._run_eagerly(call, state.forward, "it is the first call with these shapes and settings")

    def _observe(self, call: _Call, state: _State, entry: _SignatureEntry) -> Any:
        """Run the call eagerly, and find out whether it can be captured and which key samples it draws."""
        guards, device, requests = state.guards, call.inputs[0].device, []
        writable_ids = set(map(id, guards.batch_norm_buffers))
        observer = CallObserver(device, [x for x in (*call.inputs, *guards.tensors) if id(x) not in writable_ids])

        def record_sample(
            key_count: int, shape: tuple[int, ...], sample_device: torch.device, seed: int | None
        ) -> Tensor:
            observer.is_paused = True
            with torch.inference_mode(False):
                sample = draw_cpu_sample(key_count, shape, sample_device, seed)
            observer.is_paused = False
            requests.append(SampleRequest(key_count, shape, None if seed is None else sample))
            return sample

        with observer, use_sampler(record_sample):
            result = self._run_eagerly(call, state.forward, "it is the second call with these shapes and settings")
        entry.obstacle = observer.obstacle or _find_side_effect(call, guards)
        entry.eager_call = EagerCall(
            state.forward,
            guards,
            call.template,
            SampleTable(requests, device),
            device,
            get_autocast_dtype(call.inputs[0]),
            get_requested_backend(),
            guards.get_trainable_parameters() if torch.is_grad_enabled() else [],
        )
        return result

    def _find_capture_obstacle(self) -> str | None:
        """Why no graph is captured now, although a later call might."""
        if self._capture_count >= INITIAL_CAPTURE_CREDIT + self.replay_count // REPLAYS_PER_CAPTURE:
            return "its shapes or settings change too often for captures to pay"
        # During a capture, a draw from the CUDA generator raises in every other thread.
        if sum(thread.is_alive() for thread in _calling_threads) > 1:
            return "several threads run models"
        return None

    def _capture(self, call: _Call, state: _State, entry: _SignatureEntry, eager_call: EagerCall) -> Capture:
        captured_entries = [other for other in state.entries.values() if other.capture is not None]
        if len(captured_entries) >= MAX_CAPTURES:
            captured_entries[0].capture = None
        captures = (other.capture for other_state in self._states for other in other_state.entries.values())
        pool_owner = next((capture.forward_graph for capture in captures if capture is not None), None)
        self._capture_count += 1
        for submodule in call.module.modules():
            if submodule is not call.module and (unit := find_unit(submodule)):
                unit.release_graphs()
        try:
            with _compat.allow_synchronization(eager_call.device):
                entry.capture = Capture(call.module, eager_call, call.inputs, entry.gradient_mask, pool_owner)
        except NotReplayableError as error:
            entry.obstacle = str(error)
        except torch.OutOfMemoryError:
            entry.obstacle = "its capture ran out of memory"
        except Exception as error:  # the eager call that follows raises what is the user's to see
            cause = str(error).partition("\n")[0]
            self._failure = f"its capture failed ({type(error).__name__}: {cause})"
            self.release_graphs()
            warnings.warn(
                f"tsfast runs {type(call.module).__name__} eagerly: {self._failure}", ReplayWarning, stacklevel=2
            )
        if entry.capture is None:
            raise NotReplayableError(self._failure or entry.obstacle)
        return entry.capture

    def _replay(self, call: _Call, capture: Capture, entry: _SignatureEntry) -> Any:
        self.replay_count, self.eager_reason = self.replay_count + 1, None
        _process_summary.replay_count += 1
        if not any(capture.is_differentiable):
            with torch.no_grad():
                outputs = capture.replay_forward(call.inputs, capture.call.sample_table.draw_samples())
            return join_tensors(capture.output_template, outputs)
        replayed_call = ReplayedCall(call.module, capture, call.inputs, entry.record_recomputation)
        self._get_latest_call = weakref.ref(replayed_call)
        return join_tensors(capture.output_template, replayed_call.run())


def find_unit(module: nn.Module) -> ReplayUnit | None:
    """A shallow copy of a module starts with the unit of the original, which is not its own."""
    unit = vars(module).get(UNIT_ATTRIBUTE)
    return unit if unit is not None and unit.get_module() is module else None


def _find_side_effect(call: _Call, guards: Guards) -> str | None:
    """Describe what the call has changed outside its results, or depends on in a way that replay cannot follow."""
    inputs: list[Tensor] = []
    try:
        template = split_tensors((call.args, call.kwargs), inputs)
    except NotReplayableError:
        return "it changes its arguments"
    if template != call.template or list(map(id, inputs)) != list(map(id, call.inputs)):
        return "it changes its arguments"
    if not guards.check():
        return "it changes its own attributes"
    parameter_ids = set(map(id, guards.get_trainable_parameters()))
    if any(x.requires_grad and id(x) not in parameter_ids for x in guards.tensors):
        return "it reads a tensor that requires a gradient and is no module's parameter"
    return None
