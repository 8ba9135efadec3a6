"""The result of `tsfast.profile` and `tsfast profile`."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tsfast.benchmarking.op_profile import OpProfile
from tsfast.benchmarking.results import format_optional
from tsfast.hosts.report import format_table

_GPU_BOUND_UTILIZATION = 0.8
_MAX_LISTED_NAMES = 3


@dataclass(repr=False)
class ProfileReport:
    """Times are per step. `skipped` and `not_replayed` map module names to reasons, and `replayed` to replay counts."""

    model_name: str
    device_name: str
    backend: str
    wall_seconds: float
    replayed: dict[str, int]
    not_replayed: dict[str, str]
    skipped: dict[str, str] = field(default_factory=dict)
    gpu_seconds: float | None = None
    launch_count: int | None = None
    copy_bandwidth: float | None = None
    ops: list[OpProfile] = field(default_factory=list)
    trace_path: Path | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def bound_by(self) -> str | None:
        """Either "GPU" or "Python", or None if GPU time was not measured."""
        if self.gpu_seconds is None:
            return None
        return "GPU" if self.gpu_seconds >= _GPU_BOUND_UTILIZATION * self.wall_seconds else "Python"

    def _format_times(self) -> str:
        wall_time = f"Step: {self.wall_seconds * 1e3:.2f} ms wall time"
        if self.gpu_seconds is None:
            return f"{wall_time}."
        limit = "the GPU" if self.bound_by == "GPU" else "Python"
        return (
            f"{wall_time}, {self.gpu_seconds * 1e3:.2f} ms GPU time in {self.launch_count} launches. "
            f"It is bound by {limit}: the GPU is busy for {min(self.gpu_seconds / self.wall_seconds, 1):.0%} of it."
        )

    def _format_ops(self) -> str:
        total_seconds = self.gpu_seconds or self.wall_seconds
        time_label = "ms" if self.gpu_seconds is None else "GPU ms"
        bandwidth_label = f"of copy bandwidth ({(self.copy_bandwidth or 0) / 1e9:,.0f} GB/s)"
        rows = [("op", "calls", time_label, "of step", "MB", bandwidth_label)]
        for op in self.ops:
            time_cells = f"{op.seconds * 1e3:.3f}", f"{op.seconds / total_seconds:.0%}"
            traffic_cells = f"{op.traffic_bytes / 1e6:.1f}", format_optional(op.bandwidth_share, "{:.0%}")
            rows.append((op.name, f"{op.call_count:g}", *time_cells, *traffic_cells))
        other_seconds = max(total_seconds - sum(op.seconds for op in self.ops), 0)
        rows.append(("other", "", f"{other_seconds * 1e3:.3f}", f"{other_seconds / total_seconds:.0%}", "", ""))
        return format_table(rows)

    def __repr__(self) -> str:
        lines = [f"{self.model_name} on {self.device_name}, {self.backend} backend", self._format_times()]
        if self.ops:
            lines += ["", self._format_ops(), ""]
        if self.replayed:
            lines.append(f"Replayed as CUDA graphs: {_format_names(list(self.replayed))}")
        lines += _format_reasons("Not replayed", self.not_replayed) + _format_reasons("Not patched", self.skipped)
        if self.trace_path is not None:
            lines.append(f"Trace for https://ui.perfetto.dev: {self.trace_path}")
        return "\n".join([*lines, *self.notes]).rstrip()


def _format_names(names: list[str]) -> str:
    listed = ", ".join(name or "(model)" for name in names[:_MAX_LISTED_NAMES])
    return listed if len(names) <= _MAX_LISTED_NAMES else f"{listed} and {len(names) - _MAX_LISTED_NAMES} more"


def _format_reasons(label: str, reasons: dict[str, str]) -> list[str]:
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    return [f"{label}: {_format_names(names)}: {reason}" for reason, names in names_by_reason.items()]
