"""`enable` and `disable`: patch every module that the process builds or unpickles in between.

A module can be recognised only once its constructor has returned, and PyTorch has no hook for that. `sys.monitoring`
reports it without modifying any class: when `nn.Module.__init__` returns, the subclass constructor that called it is
on the stack, and is monitored in turn.
"""

import copy
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tsfast.hosts.adapter import Adapter
from tsfast.hosts.patching import patch_module
from tsfast.hosts.recognition import Skip, get_children, has_operator_name, is_host_module, walk_modules
from tsfast.hosts.report import PatchWarning
from tsfast.hosts.verification.isolation import is_probing

_MONITORING_TOOL_IDS = (4, 3)  # Python reserves the others for debuggers, coverage tools, profilers and optimisers
_RETURN_EVENT = sys.monitoring.events.PY_RETURN


def _get_first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _iterate_callers(frame: FrameType) -> Iterator[FrameType]:
    return (caller for caller, _ in traceback.walk_stack(frame) if caller is not frame)


def _contains_operator(model: nn.Module) -> bool:
    return any(
        module.dialect.operator if isinstance(module, Adapter) else has_operator_name(module)
        for _, module in walk_modules(model)
    )


class AutoPatcher:
    """`patched_counts` counts modules by dialect, and `skipped_counts` by class name and reason."""

    def __init__(self) -> None:
        self.patched_counts: Counter[str] = Counter()
        self.skipped_counts: Counter[tuple[str, str]] = Counter()
        self._visited_modules = WeakIdKeyDictionary()
        self._monitored_code: set[CodeType] = set()
        self._set_state_code = nn.Module.__setstate__.__code__
        tool_id = next((index for index in _MONITORING_TOOL_IDS if sys.monitoring.get_tool(index) is None), None)
        if tool_id is None:
            raise RuntimeError(f"tsfast.enable needs one of the sys.monitoring tool ids {_MONITORING_TOOL_IDS}")
        self._tool_id = tool_id

    def start_monitoring(self) -> None:
        sys.monitoring.use_tool_id(self._tool_id, "tsfast")
        sys.monitoring.register_callback(self._tool_id, _RETURN_EVENT, self._handle_return)
        self._monitor_code(nn.Module.__init__.__code__)
        self._monitor_code(self._set_state_code)

    def stop_monitoring(self) -> None:
        for code in self._monitored_code:
            sys.monitoring.set_local_events(self._tool_id, code, sys.monitoring.events.NO_EVENTS)
        sys.monitoring.register_callback(self._tool_id, _RETURN_EVENT, None)
        sys.monitoring.free_tool_id(self._tool_id)

    def _monitor_code(self, code: CodeType) -> None:
        self._monitored_code.add(code)
        sys.monitoring.set_local_events(self._tool_id, code, _RETURN_EVENT)

    def _handle_return(self, code: CodeType, instruction_offset: int, result: object) -> None:
        frame = sys._getframe(1)
        module = _get_first_argument(frame)
        if is_probing() or not isinstance(module, nn.Module):
            return
        if not is_host_module(module) and not isinstance(module, nn.Sequential):
            return
        for caller in _iterate_callers(frame):
            if code is self._set_state_code and caller.f_code is copy.deepcopy.__code__:
                return  # a copy stays as its original is
            if caller.f_code.co_name == "__init__" and _get_first_argument(caller) is module:
                self._monitor_code(caller.f_code)
                return
        self._patch_new_modules(module)

    def _patch_new_modules(self, module: nn.Module) -> None:
        if module in self._visited_modules:
            return
        self._visited_modules[module] = True
        for _, child in get_children(module):
            self._patch_new_modules(child)
        if isinstance(module, Adapter):
            return
        result = patch_module(module)
        if isinstance(result, str):
            self.patched_counts[result] += 1
        elif result is not None and result.should_warn:
            self._report_skip(module, result)

    def _report_skip(self, module: nn.Module, skip: Skip) -> None:
        """Layers of unrelated models resemble a dialect by their attribute names, and get no warning."""
        key = type(module).__name__, skip.reason
        self.skipped_counts[key] += 1
        if self.skipped_counts[key] == 1 and (skip.error is not None or _contains_operator(module)):
            warnings.warn(f"tsfast skipped {type(module).__name__}: {skip.reason}", PatchWarning, stacklevel=2)


_auto_patcher: AutoPatcher | None = None


class enable:
    """Patch, as `patch` would, every module that this process builds or loads from now on.

    It takes effect at once. In a `with` statement it ends with the block, and the models stay patched.
    """

    def __init__(self) -> None:
        global _auto_patcher
        self._was_enabled = _auto_patcher is not None
        if _auto_patcher is None:
            _auto_patcher = AutoPatcher()
            _auto_patcher.start_monitoring()
        self.auto_patcher = _auto_patcher

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()


def disable() -> None:
    """End `enable`. Patched models stay patched."""
    global _auto_patcher
    if _auto_patcher is not None:
        _auto_patcher.stop_monitoring()
        _auto_patcher = None
