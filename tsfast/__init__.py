"""Fused kernels and drop-in modules for Informer and Autoformer."""

import importlib
from types import ModuleType

from tsfast import models, nn, ops
from tsfast.benchmarking.compare import compare
from tsfast.benchmarking.profiling import profile
from tsfast.cuda_graphs import ReplayWarning, get_replay_report, use_cuda_graphs
from tsfast.hosts import PatchWarning, disable, enable, is_patched, patch, unpatch
from tsfast.ops.backend import BackendWarning, backend_for, use_backend

__version__ = "0.2.0"

__all__ = [
    "BackendWarning",
    "PatchWarning",
    "ReplayWarning",
    "backend_for",
    "compare",
    "disable",
    "enable",
    "get_replay_report",
    "is_patched",
    "models",
    "nn",
    "ops",
    "patch",
    "profile",
    "unpatch",
    "use_backend",
    "use_cuda_graphs",
]


def __getattr__(name: str) -> ModuleType:
    if name != "forecasting":
        raise AttributeError(f"module 'tsfast' has no attribute {name!r}")
    return importlib.import_module("tsfast.forecasting")  # on first use, since it needs pandas
