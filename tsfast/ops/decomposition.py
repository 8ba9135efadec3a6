"""Series decomposition of [B,L,C] into a seasonal part and a trend."""

from typing import Any

import torch
from torch import Tensor

from tsfast.backends.pytorch import decomposition as pytorch
from tsfast.backends.reference import decomposition as reference
from tsfast.ops.backend import kernels, select_backend
from tsfast.ops.definition import Implementation, Op, Schema
from tsfast.ops.dropout import draw_dropout_mask
from tsfast.ops.validation import check_lengths, require_device, require_floats, require_shape, require_window


def _allocate_results(
    x: Tensor, update: Any, dropout: Any, dropout_scale: float, window: int, with_trend: bool, *_: Any
) -> tuple[Tensor, Tensor | None]:
    return x.new_empty(x.shape), x.new_empty(x.shape) if with_trend else None


decompose_op = Op(
    "decompose",
    reference=reference.decompose,
    pytorch=Implementation(pytorch.decompose, pytorch.decompose_backward),
    triton=lambda: Implementation(kernels.decomposition.decompose, kernels.decomposition.decompose_backward),
    schema=Schema(
        "(Tensor x, Tensor? update, Tensor? keep, float keep_scale, int window, bool with_trend, "
        "Tensor? lengths=None, Tensor? running_trend=None) -> (Tensor, Tensor?)",
        _allocate_results,
        result_count=2,
    ),
    unsaved_args=(0, 1, 7),  # the op is linear in x, update and running_trend
    is_validated=True,
)


def decompose(
    x: Tensor,
    window: int,
    *,
    update: Tensor | None = None,
    dropout: float = 0.0,
    with_trend: bool = True,
    lengths: Tensor | None = None,
    running_trend: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """`residual_decomp` with an optional `update`, on arguments of which only `lengths` is not yet checked."""
    lengths = None if lengths is None else check_lengths("lengths", lengths, x)
    mask_or_seed, dropout_scale = draw_dropout_mask(x, x.shape, dropout, as_seed=True) if dropout else (None, 1.0)
    if update is not None and update.dtype != x.dtype:
        x = x.to(torch.promote_types(x.dtype, update.dtype))
    is_fused = running_trend is not None and (running_trend.dtype, running_trend.shape) == (x.dtype, x.shape)
    seasonal, trend = decompose_op.run_on(
        select_backend(x) if x.shape[0] else "reference",
        x, update, mask_or_seed, dropout_scale, window, with_trend, lengths, running_trend if is_fused else None,
    )  # fmt: skip
    return seasonal, trend if trend is None or running_trend is None or is_fused else running_trend + trend


def series_decomp(x: Tensor, window: int, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(x - trend, trend), where the trend is the moving average that replicates the edge values.

    An even window reaches `window // 2` steps back and one fewer ahead. With `lengths` [B], sample b ends after
    `lengths[b]` steps. Its padding may hold anything, and gets zeros in both results and in the gradient.
    """
    require_floats("x", x, "BLC")
    return decompose(x, require_window("window", window), lengths=lengths)


def _require_like(name: str, tensor: Tensor, x: Tensor) -> None:
    require_floats(name, tensor, "BLC")
    require_shape(name, tensor, "BLC", tuple(x.shape))
    require_device(name, tensor, "x", x)


def residual_decomp(
    x: Tensor,
    update: Tensor,
    window: int,
    *,
    dropout: float = 0.0,
    with_trend: bool = True,
    lengths: Tensor | None = None,
    running_trend: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`series_decomp(x + dropout(update), window, lengths=lengths)` in one pass.

    Without `with_trend` the trend is never written. With `running_trend` the second result is `running_trend + trend`.
    """
    require_floats("x", x, "BLC")
    _require_like("update", update, x)
    if running_trend is not None:
        _require_like("running_trend", running_trend, x)
    return decompose(
        x, require_window("window", window),
        update=update, dropout=dropout, with_trend=with_trend, lengths=lengths, running_trend=running_trend,
    )  # fmt: skip
