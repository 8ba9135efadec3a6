"""The normalisations of large inputs, a chunk at a time, so that a residual sum is normalised while it is in cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors, accumulate_grads
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.chunks import allocate_result, is_eager_on_cpu, map_batch
from tsfast.backends.pytorch.dropout import add_with_dropout, apply_mask
from tsfast.backends.reference.dropout import get_dropout_scale


def _differentiate_layer_norm(
    grad: Tensor, x: Tensor, statistics: Sequence[Tensor], weight: Tensor, bias: Tensor | None,
    needs_parameter_grad: Sequence[bool], parameter_grads: list[Tensor | None],
) -> Tensor:  # fmt: skip
    """Return one chunk's input gradient, and add its part to `parameter_grads`."""
    dx, *partial_grads = torch.ops.aten.native_layer_norm_backward.default(
        grad, x, weight.shape, *statistics, weight, bias, [True, *needs_parameter_grad]
    )
    accumulate_grads(parameter_grads, partial_grads)
    return dx


def supports_seasonal_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> bool:
    is_large = x.numel() >= max(1, thresholds.MIN_FUSED_NORM)
    return is_eager_on_cpu(x) and is_large and x.dim() == 3 and x.dtype == weight.dtype


def seasonal_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, SavedTensors]:
    def normalize_chunk(x: Tensor, out: Tensor) -> Sequence[Tensor]:
        normalized, *statistics = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        torch.sub(normalized, normalized.mean(1, keepdim=True), out=out)
        return statistics

    out = allocate_result(x, x.shape)
    return out, map_batch(normalize_chunk, x, out)


def seasonal_norm_backward(
    grad: Tensor, statistics: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float,
) -> Gradients:  # fmt: skip
    parameter_grads: list[Tensor | None] = [None, None]

    def differentiate_chunk(grad: Tensor, x: Tensor, *statistics: Tensor) -> tuple[Tensor]:
        grad = grad - grad.mean(1, keepdim=True)
        return (_differentiate_layer_norm(grad, x, statistics, weight, bias, needs_input_grad[1:3], parameter_grads),)

    (dx,) = map_batch(differentiate_chunk, grad, x, *statistics)
    return dx, *parameter_grads


def supports_residual_norm(
    x: Tensor, update: Tensor, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dropout_p: float, dropout_mask: Tensor | None = None,
) -> bool:  # fmt: skip
    """On a CPU, the projection adds its own bias."""
    is_same_layout = x.shape == update.shape and x.dtype == torch.result_type(x, update)
    return is_same_layout and update_bias is None and supports_seasonal_norm(x, weight, bias, eps)


def residual_norm(
    x: Tensor, update: Tensor, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dropout_p: float, dropout_mask: Tensor | None = None,
) -> tuple[Tensor, SavedTensors]:  # fmt: skip
    """The sum is never stored: the backward pass computes it again."""

    def normalize_chunk(x: Tensor, update: Tensor, dropout_mask: Tensor | None) -> Sequence[Tensor]:
        return torch.native_layer_norm(
            add_with_dropout(x, update, dropout_mask, get_dropout_scale(dropout_p)), weight.shape, weight, bias, eps
        )

    out, *statistics = map_batch(normalize_chunk, x, update, dropout_mask)
    return out, statistics


def residual_norm_backward(
    grad: Tensor, statistics: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, update: Tensor, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dropout_p: float, dropout_mask: Tensor | None = None,
) -> Gradients:  # fmt: skip
    parameter_grads: list[Tensor | None] = [None, None]
    scale = get_dropout_scale(dropout_p)

    def differentiate_chunk(
        grad: Tensor,
        x: Tensor,
        update: Tensor,
        dropout_mask: Tensor | None,
        dupdate: Tensor | None,
        *statistics: Tensor,
    ) -> tuple[Tensor]:
        total = add_with_dropout(x, update, dropout_mask, scale)
        dx = _differentiate_layer_norm(grad, total, statistics, weight, bias, needs_input_grad[3:5], parameter_grads)
        if dropout_mask is not None:
            apply_mask(dx, dropout_mask, scale, out=dupdate)
        return (dx,)

    dupdate = None if dropout_mask is None else allocate_result(grad, grad.shape)
    (dx,) = map_batch(differentiate_chunk, grad, x, update, dropout_mask, dupdate, *statistics)
    return dx, dx if dupdate is None else dupdate, None, *parameter_grads
