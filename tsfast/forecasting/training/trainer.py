"""Training steps and scoring.

On a GPU the models replay CUDA graphs. That requires steps of one shape and no module hooks, and it is fastest if no
step synchronises with the device.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from tsfast.forecasting.data.windows import Batch, Windows
from tsfast.forecasting.diagnostics import InputError
from tsfast.forecasting.runs import Run
from tsfast.forecasting.training.workers import Workers

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# Reading the loss synchronises, so the progress bar and the check for NaN see it only this often.
_STEPS_PER_SYNC = 50


class Scores(NamedTuple):
    mse: float
    mae: float
    baseline_mse: float
    baseline_mae: float
    seasonal_mse: float
    seasonal_mae: float


def _compute_errors(prediction: Tensor, batch: Batch) -> Tensor:
    """Zero wherever the target was filled in."""
    return (prediction.float() - batch.targets) * batch.observed


@torch.no_grad()
def compute_scores(run: Run, windows: Windows, workers: Workers, season: int = 1) -> Scores:
    """Mean errors over every observed target, in fp32, and those of repeating the last value and the last season."""
    run.model.eval()
    workers.broadcast_buffers(run.model)
    sums = torch.zeros(len(windows), len(Scores._fields), device=run.device)
    for indices in windows.split_indices(run.settings.batch_size)[workers.rank :: workers.world_size]:
        batch = windows[indices]
        baselines = [windows.target_values[windows.get_baseline_rows(indices, period)] for period in (1, season)]
        prediction = run.model(*batch.inputs)[..., run.target_slice]
        errors = [_compute_errors(values, batch) for values in (prediction, *baselines)]
        losses = [loss(error).sum((1, 2)) for error in errors for loss in (torch.square, torch.abs)]
        sums[indices] = torch.stack(losses, dim=1)
    totals = workers.sum_over_ranks(sums).cpu().double().sum(0)
    return Scores(*(totals / int(windows.target_counts.sum())).tolist())


class Trainer:
    """Adam on the mean squared error, with each batch divided among the workers."""

    def __init__(self, run: Run, windows: Windows, workers: Workers) -> None:
        settings = run.settings
        self.run, self.windows, self.workers = run, windows, workers
        self.batch_size = min(settings.batch_size, len(windows))
        if self.batch_size < workers.world_size:
            raise InputError(
                f"a batch of {self.batch_size} windows cannot be divided among {workers.world_size} processes; "
                "raise --batch-size, or start fewer"
            )
        self.model: Any = workers.wrap_model(run.model)
        self.compiles_to_graphs = settings.compile and run.device.type == "cuda"
        if settings.compile:
            self.model = torch.compile(self.model, mode="reduce-overhead" if self.compiles_to_graphs else "default")
        trainable = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(trainable, settings.learning_rate, fused=True)
        self.loss_scaler = torch.amp.GradScaler(run.device.type, enabled=settings.precision == "fp16")
        self.shuffle_generator = torch.Generator().manual_seed(settings.seed)

    def train_step(self, indices: Tensor) -> Tensor:
        """Train on the windows at `indices`. Returns this worker's term of the loss."""
        # A compiled graph's replay overwrites the previous prediction and gradients, so only the loss outlives a step.
        self.optimizer.zero_grad()
        if self.compiles_to_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        batch = self.windows[indices[self.workers.rank :: self.workers.world_size]]
        dtype = _DTYPES[self.run.settings.precision]
        with torch.autocast(self.run.device.type, dtype, enabled=dtype is not None):
            prediction = self.model(*batch.inputs)[..., self.run.target_slice]
        # Counting the targets of all workers makes the gradient independent of how the batch is divided.
        target_count = self.windows.target_counts[indices].sum().clamp(min=1)
        loss = _compute_errors(prediction, batch).square().sum() / target_count
        self.loss_scaler.scale(loss * self.workers.world_size).backward()
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        return loss.detach()

    def train_epoch(self, epoch: int, progress: bool) -> float:
        """`epoch` counts from 1. Drops the last partial batch. Returns the mean loss, early if it is not finite."""
        settings = self.run.settings
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * settings.lr_decay ** max(epoch - 2, 0)
        self.model.train()
        step_count = len(self.windows) // self.batch_size
        order = torch.randperm(len(self.windows), generator=self.shuffle_generator)[: step_count * self.batch_size]
        batches = order.to(self.run.device).view(step_count, self.batch_size)
        loss_sum, mean_loss = torch.zeros((), device=self.run.device), math.nan
        with tqdm(batches, f"epoch {epoch}", leave=False, unit="step", disable=None if progress else True) as bar:
            for step, indices in enumerate(bar, start=1):
                loss_sum += self.train_step(indices)
                if step % _STEPS_PER_SYNC == 0 or step == step_count:
                    mean_loss = self.workers.sum_over_ranks(loss_sum).item() / step
                    if not math.isfinite(mean_loss):
                        break
                    bar.set_postfix(loss=mean_loss, refresh=False)
        return mean_loss
