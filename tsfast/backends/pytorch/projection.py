"""Linear maps and convolutions over time: which of them go through oneDNN, and in what form."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast._compat import is_statically_true
from tsfast.backends.pytorch import matmul, thresholds
from tsfast.backends.pytorch.chunked_matmul import cast_for_autocast
from tsfast.backends.pytorch.chunks import is_compiling_for_cpu, is_eager_on_cpu
from tsfast.backends.reference.projection import pad_circular

type Projection = Callable[..., Tensor]  # (x, weight, bias, wrap)

_ONEDNN_DTYPES = {torch.float32, torch.bfloat16, torch.float16}


def _supports_onednn(x: Tensor, weight: Tensor) -> bool:
    """Any other call, or the error for it, is left to PyTorch."""
    if not (matmul.ONEDNN and x.dim() == 3 and weight.is_cpu and torch.backends.mkldnn.enabled):
        return False
    matching = x.shape[2] == weight.shape[1] and (x.dtype == weight.dtype or torch.is_autocast_enabled("cpu"))
    return matching and x.dtype in _ONEDNN_DTYPES and weight.dtype in _ONEDNN_DTYPES


def should_use_onednn(x: Tensor, *weights: Tensor) -> bool:
    """Whether an eager call takes the matmuls of `x` with these weights through oneDNN."""
    if (
        not is_eager_on_cpu(x)
        or x.numel() * weights[0].numel() < thresholds.MIN_ONEDNN_MULTIPLICATIONS * weights[0].shape[1]
    ):
        return False
    return x.numel() > 0 and all(_supports_onednn(x, weight) for weight in weights)


def _should_use_onednn_in_graph(x: Tensor, weight: Tensor) -> bool:
    """A dynamic size counts as large. That leaves no guard, so one graph serves all sizes."""
    if not (is_compiling_for_cpu(x) and _supports_onednn(x, weight)):
        return False
    is_small = x.shape[0] * x.shape[1] * weight.numel() < thresholds.MIN_ONEDNN_MULTIPLICATIONS
    return not is_statically_true(is_small)


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None, run_onednn: Projection) -> Tensor:
    if should_use_onednn(x, weight) or _should_use_onednn_in_graph(x, weight):
        return run_onednn(*cast_for_autocast(x, weight, bias), 0)
    return F.linear(x, weight, bias)


def _clone_if_refillable(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """The stock code saves its padded copy, so users may refill their window before the backward pass."""
    is_window = not x.requires_grad or x.shape[2] < weight.shape[0]
    return x.clone() if padding and is_window and torch.is_grad_enabled() else x


def _map_then_shift(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, run_onednn: Projection) -> Tensor:
    """A convolution as one linear map for all taps, whose results are shifted and added. It suits a narrow result."""
    outputs, _, width = weight.shape
    mapped = pad_circular(
        _apply_linear(
            _clone_if_refillable(x, weight, padding), weight.permute(2, 0, 1).flatten(0, 1), None, run_onednn
        ),
        padding,
    )
    first, *others = (_list_shifted_views(tap, width)[i] for i, tap in enumerate(mapped.split(outputs, 2)))
    out = sum(others, first)
    return out if bias is None else out + bias.to(out.dtype)


def _shift_then_map(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, run_onednn: Projection) -> Tensor:
    """A convolution as a linear map of shifted copies. It suits a narrow input."""
    return _apply_linear(
        torch.stack(_list_shifted_views(pad_circular(x, padding), weight.shape[2]), 3).flatten(2),
        weight.flatten(1),
        bias,
        run_onednn,
    )


def _list_shifted_views(x: Tensor, width: int) -> list[Tensor]:
    return [x.narrow(1, i, x.shape[1] - width + 1) for i in range(width)]


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, run_onednn: Projection) -> Tensor:
    (outputs, channels, width), rows = weight.shape, x.shape[0] * x.shape[1]
    if outputs * width <= channels:
        return _map_then_shift(x, weight, bias, padding, run_onednn)
    if channels * width <= outputs:
        return _shift_then_map(x, weight, bias, padding, run_onednn)
    if _should_use_onednn_in_graph(x, weight):
        return run_onednn(*cast_for_autocast(pad_circular(x, padding), weight, bias), 0)
    if should_use_onednn(x, weight):
        if rows > channels:
            return run_onednn(
                *cast_for_autocast(_clone_if_refillable(x, weight, padding), weight.mT.contiguous().mT, bias), padding
            )
        if rows >= thresholds.MIN_CONVOLVED_ROWS:  # transposing a few rows costs less than transposing the weights
            return F.conv1d(pad_circular(x, padding).mT, weight, bias).mT
    return _shift_then_map(x, weight, bias, padding, run_onednn)  # Inductor fails on CPU convolutions of dynamic length


def project(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, run_onednn: Projection) -> Tensor:
    """The fastest form on a CPU, in differentiable calls. `run_onednn` is the op that runs oneDNN's passes."""
    if weight.dim() == 3 and (padding or weight.shape[2] > 1):
        return _convolve(x, weight, bias, padding, run_onednn)
    return _apply_linear(x, weight.flatten(1), bias, run_onednn)


def supports_project_together(x: Tensor, *parameters: Any) -> bool:
    return should_use_onednn(x, *parameters[::2])
