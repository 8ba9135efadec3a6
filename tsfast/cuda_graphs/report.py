"""What has been replayed in a model, and why anything has not."""

from dataclasses import dataclass, field

from torch import nn

from tsfast.cuda_graphs.modules import ReplayedModule, find_static_obstacle
from tsfast.cuda_graphs.unit import find_unit


@dataclass(repr=False)
class ReplayReport:
    """By qualified module name: `replayed` counts the replayed calls, and `eager` says why the latest call was not."""

    replayed: dict[str, int] = field(default_factory=dict)
    eager: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"{name or '(model)'}: {count} call(s) replayed" for name, count in self.replayed.items()]
        lines += [f"{name or '(model)'}: eager, because {reason}" for name, reason in self.eager.items()]
        return "\n".join(lines)


def get_replay_report(model: nn.Module) -> ReplayReport:
    """Say which modules of `model` replay CUDA graphs. Modules that only ran inside a larger unit are left out."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    report = ReplayReport()
    if not isinstance(model, ReplayedModule):
        report.eager[""] = find_static_obstacle(model) or "tsfast.patch has not enabled replay for it"
    elif find_unit(model) is None:
        report.eager[""] = "it has not been called on a CUDA device outside torch.compile"
    for name, module in model.named_modules():
        if unit := find_unit(module):
            if unit.replay_count:
                report.replayed[name] = unit.replay_count
            if unit.eager_reason:
                report.eager[name] = unit.eager_reason
    return report
