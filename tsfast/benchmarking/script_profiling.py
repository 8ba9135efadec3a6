"""Find the steps of a running script, and profile them.

A step lasts from one outermost call of a model to its next, so it includes the backward pass, the optimizer and data
loading. Module hooks cannot mark those calls, because hooks disable replay and the fused code paths.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tsfast.benchmarking.profile_report import ProfileReport
from tsfast.benchmarking.profiling import StepProfiler
from tsfast.hosts import is_patched
from tsfast.hosts.verification.isolation import is_probing

type _Mode = tuple[bool, bool]  # the module's training flag, and grad mode


class TooFewStepsError(Exception):
    """The script ended before the profile was complete."""


class _ProfileComplete(BaseException):
    """Stops the script. `except Exception` in the script does not catch it."""


def _uses_tsfast(model: nn.Module) -> bool:
    return is_patched(model) or any(type(module).__module__.startswith("tsfast.") for module in model.modules())


class _CallDepth(threading.local):
    value = 0


class _StepDetector:
    """Selects the first model that completes the warm-up in one mode, and advances its profiler at each later call."""

    def __init__(self, warmup_step_count: int, create_profiler: Callable[[nn.Module], StepProfiler]) -> None:
        self._warmup_step_count, self._create_profiler = warmup_step_count, create_profiler
        self._call_counts = WeakIdKeyDictionary()  # of a Counter by mode, or of None for other modules
        self._selection: tuple[nn.Module, _Mode] | None = None
        self._measured_steps: Generator[None] | None = None
        self.profiler: StepProfiler | None = None
        self.max_call_count = 0
        self.is_complete = False

    def record_call(self, model: nn.Module) -> None:
        if model not in self._call_counts:
            self._call_counts[model] = Counter() if _uses_tsfast(model) else None
        if (call_counts := self._call_counts[model]) is None:
            return
        mode = model.training, torch.is_grad_enabled()
        call_counts[mode] += 1
        self.max_call_count = max(self.max_call_count, call_counts[mode])
        if self._selection is None and call_counts[mode] > self._warmup_step_count:
            self._selection, self.profiler = (model, mode), self._create_profiler(model)
            self._measured_steps = self.profiler.iterate_steps()
        if self._measured_steps is not None and self._selection == (model, mode):
            try:
                next(self._measured_steps)
            except StopIteration:
                self.is_complete = True
                raise _ProfileComplete from None

    def close(self) -> None:
        if self._measured_steps is not None:
            self._measured_steps.close()


def profile_script(
    run_script: Callable[[], object], warmup_step_count: int, step_count: int, trace_path: Path | None, nvtx: bool
) -> ProfileReport:
    """Call `run_script`, and stop it when its steps are profiled. Its models must be patched as they are built."""
    detector = _StepDetector(warmup_step_count, lambda model: StepProfiler(model, step_count, trace_path, nvtx))
    call_module, depth = nn.Module.__call__, _CallDepth()

    def call_and_record(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or depth.value or is_probing():
            return call_module(module, *args, **kwargs)
        depth.value = 1
        try:
            if threading.current_thread() is threading.main_thread():
                detector.record_call(module)
            return call_module(module, *args, **kwargs)
        finally:
            depth.value = 0

    with mock.patch.object(nn.Module, "__call__", call_and_record), contextlib.closing(detector):
        try:
            run_script()
        except _ProfileComplete:
            pass
        except SystemExit as exit_request:
            if exit_request.code:
                raise
    if detector.profiler is not None and detector.is_complete:
        return detector.profiler.report
    if not detector.max_call_count:
        raise TooFewStepsError("the script called no module that tsfast has patched or provides")
    raise TooFewStepsError(
        f"the script called its model {detector.max_call_count} times in one mode, but --warmup {warmup_step_count} "
        f"and --steps {step_count} need {warmup_step_count + 2 * step_count + 1} calls"
    )
