"""Recognise another library's modules, and run them on tsfast in place."""

from tsfast.hosts.adapter import Adapter, Dialect, ProbeCase
from tsfast.hosts.auto_patching import disable, enable
from tsfast.hosts.dialects import register
from tsfast.hosts.patching import is_patched, patch, unpatch
from tsfast.hosts.report import PatchReport, PatchWarning

__all__ = [
    "Adapter",
    "Dialect",
    "PatchReport",
    "PatchWarning",
    "ProbeCase",
    "disable",
    "enable",
    "is_patched",
    "patch",
    "register",
    "unpatch",
]
