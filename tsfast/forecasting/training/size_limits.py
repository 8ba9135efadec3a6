"""Reject, before training, the model sizes that would run out of memory during it."""

import os

import numpy as np
import torch

from tsfast.forecasting.diagnostics import InputError
from tsfast.forecasting.settings import Settings

_BYTES_PER_WEIGHT = 20  # the weight, its gradient, Adam's two moments and the best epoch's copy


def _get_total_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else np.inf


def check_model_size(settings: Settings, row_count: int, device: torch.device) -> None:
    """The memory estimate is a lower bound: it counts only the weights and each layer's widest activation."""
    max_moving_avg = max(2 * (settings.seq_len + settings.pred_len), 1000) + 1
    if settings.model == "autoformer" and settings.moving_avg > max_moving_avg:
        raise InputError(f"--moving-avg must be at most {max_moving_avg} for these lengths, not {settings.moving_avg}")
    d_model, d_ff = settings.d_model, settings.d_ff
    layer_count = settings.d_layers + (
        sum(settings.s_layers) if settings.model == "informer-stack" else settings.e_layers
    )
    weight_count = 4 * d_model**2 * (layer_count + settings.d_layers) + 2 * d_model * d_ff * layer_count
    activation_count = min(settings.batch_size, row_count) * settings.seq_len * max(d_model, d_ff)
    required_bytes, total_bytes = _BYTES_PER_WEIGHT * weight_count + 4 * activation_count, _get_total_memory(device)
    if required_bytes > total_bytes:
        raise InputError(
            f"training needs at least {required_bytes / 1e9:,.0f} GB, and {device} has {total_bytes / 1e9:,.0f}; "
            "lower --d-model, --d-ff, --batch-size or the number of layers"
        )
