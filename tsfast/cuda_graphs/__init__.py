"""Capture a module's forward and backward passes as CUDA graphs, and replay them wherever that equals an eager call."""

from tsfast.cuda_graphs.conditions import use_cuda_graphs
from tsfast.cuda_graphs.modules import ReplayedModule, call_with_replay, disable_replay, enable_replay, replay_forward
from tsfast.cuda_graphs.observer import report_obstacle
from tsfast.cuda_graphs.report import ReplayReport, get_replay_report
from tsfast.cuda_graphs.unit import ReplayWarning, get_process_summary

__all__ = [
    "ReplayReport",
    "ReplayWarning",
    "ReplayedModule",
    "call_with_replay",
    "disable_replay",
    "enable_replay",
    "get_process_summary",
    "get_replay_report",
    "replay_forward",
    "report_obstacle",
    "use_cuda_graphs",
]
