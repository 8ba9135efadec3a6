"""Compile the kernels of a module's call in parallel, ahead of the call. A dry run lists the launches."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import _compat
from tsfast.ops.backend import kernels, select_backend
from tsfast.ops.dry_run import list_tensors, run_without_effects

_logger = logging.getLogger("tsfast")


@dataclass
class _Backoff:
    """A dry run costs several eager calls, so dry runs become exponentially rarer while they find nothing new."""

    useless_run_count: int = 0
    skip_count: int = 0

    def should_run(self) -> bool:
        self.skip_count -= 1
        return self.skip_count < 0

    def record_run(self, compilation_count: int) -> None:
        self.useless_run_count = 0 if compilation_count else self.useless_run_count + 1
        self.skip_count = 2**self.useless_run_count // 8


_backoffs: defaultdict[tuple[Any, ...], _Backoff] = defaultdict(_Backoff)


def _can_precompile(x: Tensor) -> bool:
    if not x.is_cuda or torch.cuda.is_current_stream_capturing():
        return False
    if any(is_active() for _, is_active in _compat.OPERATOR_OBSERVERS) or select_backend(x) != "triton":
        return False
    return not kernels.device.INTERPRETED and kernels.common.count_workers() > 0


def _submit_kernels(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, x: Tensor) -> int:
    """Return the number of binaries that were missing."""
    kernels.common.start_hashing_triton()
    with kernels.common.record_launches() as calls:
        try:
            run_without_effects(module, forward, args, kwargs, x)
        except Exception:  # the launches up to this point are still useful
            _logger.debug("The dry run of %s stopped", type(module).__name__, exc_info=True)
    return kernels.common.submit_compilations(calls)


def precompile_kernels(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Callable[..., Any] | None = None
) -> None:
    """Start compiling the kernels that `forward(module, *args, **kwargs)` and its backward pass will launch.

    `forward` defaults to that of the module's class, and must store nothing outside the module. This function neither
    waits nor raises: each launch waits for its own kernel, or compiles it if the dry run missed it.
    """
    x = next((x for x in list_tensors((args, kwargs)) if x.is_floating_point()), None)
    try:
        if x is None or not _can_precompile(x):
            return
        flags = _compat.get_kernel_selection_flags(x.device.type)
        backoff = _backoffs[type(module), module.training, x.device, x.dtype, flags]
        if backoff.should_run():
            backoff.record_run(_submit_kernels(module, forward or type(module).forward, args, kwargs, x))
    except Exception:  # the real call raises what the user has to see
        _logger.debug("The kernels of %s compile on demand", type(module).__name__, exc_info=True)
