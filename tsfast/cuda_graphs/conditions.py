"""The state of the process and the thread that permits replay, and the switch that disables it."""

import os
import sys

from tsfast import _compat

_override: bool | None = None


class NotReplayableError(Exception):
    """A call has to run eagerly. The message is the reason that `get_replay_report` shows."""


class use_cuda_graphs:
    """Turn the replay of CUDA graphs on or off for this process, overriding `TSFAST_CUDA_GRAPHS`.

    The choice takes effect at once. In a `with` statement, it ends with the block.
    """

    def __init__(self, enabled: bool) -> None:
        global _override
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled must be True or False, got {enabled!r}")
        self._previous, _override = _override, enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _override
        _override = self._previous


def is_replay_enabled() -> bool:
    if _override is not None:
        return _override
    value = os.environ.get("TSFAST_CUDA_GRAPHS") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"TSFAST_CUDA_GRAPHS must be 0 or 1, got {value!r}")
    return value == "1"


def check_thread_state() -> None:
    """Raise if anything is active that has to see, or may change, the individual operators of a call."""
    if not is_replay_enabled():
        raise NotReplayableError("replay is turned off")
    if sys.gettrace() is not None:
        raise NotReplayableError("a debugger or another trace function is active")
    for description, is_active in _compat.OPERATOR_OBSERVERS:
        if is_active():
            raise NotReplayableError(f"{description} is active")
