"""Run a model stock and patched, side by side."""

import copy
import functools
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tsfast.benchmarking import memory
from tsfast.benchmarking.precision import use_full_precision
from tsfast.benchmarking.timing import measure_seconds
from tsfast.cuda_graphs import use_cuda_graphs
from tsfast.hosts.patching import patch, require_module, unpatch
from tsfast.hosts.report import PatchReport, format_table
from tsfast.ops.auto_correlation_stages import record_ties
from tsfast.ops.backend import backend_for

_ROUNDING_TOLERANCE = 1e-5  # relative to the largest element of the result
_DROPOUT_ATTRIBUTES = ("dropout", "activation_dropout", "attention_dropout")  # transformers stores them as floats


@dataclass(frozen=True, repr=False)
class Comparison:
    name: str
    max_difference: float
    stock_seconds: float
    patched_seconds: float
    stock_peak_bytes: int
    patched_peak_bytes: int
    backend: str
    device: str
    report: PatchReport
    ties: int = 0  # delay selections with tied lags, counted only if the difference exceeds rounding error
    stock_spread: float | None = None  # with ties: the change in the stock result if its weights change by 2 ulp

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.patched_seconds

    def __repr__(self) -> str:
        return format_comparisons([self])


def format_comparisons(comparisons: list[Comparison]) -> str:
    header = (
        "model",
        "largest difference",
        "stock ms",
        "patched ms",
        "speed-up",
        "stock MB",
        "patched MB",
        "backend",
        "device",
    )
    rows = [
        (
            row.name,
            f"{row.max_difference:.1e}",
            f"{row.stock_seconds * 1e3:.1f}",
            f"{row.patched_seconds * 1e3:.1f}",
            f"{row.speedup:.2f}x",
            f"{row.stock_peak_bytes / 1e6:.1f}",
            f"{row.patched_peak_bytes / 1e6:.1f}",
            row.backend,
            row.device,
        )
        for row in comparisons
    ]
    return "\n".join([format_table([header, *rows]), *(_format_tie_note(row) for row in comparisons if row.ties)])


def _format_tie_note(row: Comparison) -> str:
    spread = row.stock_spread or 0.0
    cause = "comes from ties" if spread >= row.max_difference / 10 else "may come from ties"
    return (
        f"{row.name}: the difference {cause}. In {row.ties} choice(s) of delays, tsfast took the shortest tied lags, "
        f"where the stock code goes by rounding. Its own result moves by {spread:.1e} when its weights move by 2 ulp."
    )


@torch.no_grad()
def _perturb_parameters(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.layout == torch.strided:
            parameter.mul_(1 + torch.randn_like(parameter).sign() * (2 * torch.finfo(parameter.dtype).eps))
    return model


def _get_max_difference(actual: Tensor, expected: Tensor) -> float:
    return (actual.cpu().double() - expected.cpu().double()).abs().max().item()


def _copy_without_dropout(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for module in model.modules():
        for name in ("p",) if isinstance(module, nn.Dropout) else _DROPOUT_ATTRIBUTES:
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def compare(
    model: nn.Module, step: Callable[[nn.Module], Tensor], *, repeats: int = 3, trust_probe: bool = False
) -> Comparison:
    """Run `step` on a stock and a patched copy of `model`. `model` is not modified.

    The difference is between the tensors that `step` returns from one seed, with dropout off, since the copies generate
    different masks, and with TF32 off, whose rounding would dominate it. Time and memory use the model's and the
    process's own settings. The time is the median of `repeats` steps after a warm-up, which on a GPU includes the
    capture of CUDA graphs. The peak memory includes their pools.
    """
    require_module(model)
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}")
    stock, patched = copy.deepcopy(model), copy.deepcopy(model)
    unpatch(stock)
    report = patch(patched, trust_probe=trust_probe)

    def run_step(model_copy: nn.Module) -> Tensor:
        result = step(model_copy)
        if not isinstance(result, Tensor):
            raise TypeError(f"step must return a tensor, got {type(result).__name__}")
        return result.detach()

    def run_seeded_step(model_copy: nn.Module) -> Tensor:
        torch.manual_seed(0)
        return run_step(model_copy)

    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        with use_full_precision(), use_cuda_graphs(False), record_ties() as tie_counts:
            expected = run_seeded_step(_copy_without_dropout(stock))
            difference = _get_max_difference(run_seeded_step(_copy_without_dropout(patched)), expected)
            ties = sum(tie_counts) if difference > _ROUNDING_TOLERANCE * expected.abs().max() else 0
            stock_spread = None
            if ties:
                perturbed = _perturb_parameters(_copy_without_dropout(stock))
                stock_spread = _get_max_difference(run_seeded_step(perturbed), expected)

        sample = next(model.parameters(), expected)
        device = sample.device
        calls = [functools.partial(run_step, model_copy) for model_copy in (stock, patched)]
        graph_bytes = [memory.warm_up(call, device) for call in calls]
        stock.zero_grad()
        patched.zero_grad()
        peak_bytes = [memory.measure_peak_bytes(call, device) for call in calls]
        rounds = [[measure_seconds(call, device) for call in calls] for _ in range(repeats)]
    stock_seconds, patched_seconds = map(statistics.median, zip(*rounds, strict=True))
    stock_peak_bytes, patched_peak_bytes = map(operator.add, graph_bytes, peak_bytes)
    return Comparison(
        name=type(model).__name__,
        max_difference=difference,
        stock_seconds=stock_seconds,
        patched_seconds=patched_seconds,
        stock_peak_bytes=stock_peak_bytes,
        patched_peak_bytes=patched_peak_bytes,
        backend=backend_for(sample),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        report=report,
        ties=ties,
        stock_spread=stock_spread,
    )
