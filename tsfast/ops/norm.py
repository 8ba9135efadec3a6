"""The two models' normalisations of [B,L,C]."""

from typing import Any, NamedTuple

from torch import Tensor

from tsfast.backends.pytorch import norm as pytorch
from tsfast.backends.reference import norm as reference
from tsfast.backends.reference.norm import subtract_time_mean
from tsfast.ops.backend import kernels
from tsfast.ops.definition import Implementation, Op
from tsfast.ops.dropout import apply_dropout, draw_dropout_mask

__all__ = ["Norm", "layer_norm", "residual_norm", "seasonal_norm", "subtract_time_mean"]


class Norm(NamedTuple):
    """A LayerNorm over channels."""

    weight: Tensor
    bias: Tensor | None
    eps: float


def _residual_norm_composite(
    x: Tensor, update: Tensor, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dropout_p: float, dropout_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    update = update if update_bias is None else update + update_bias.to(update.dtype)
    return reference.layer_norm(x + apply_dropout(update, dropout_p), weight, bias, eps)


def _draw_update_mask(x: Tensor, update: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    *_, dropout_p, _ = args
    return draw_dropout_mask(update, update.shape, dropout_p, as_seed=True)[0]


residual_norm_op = Op(
    "residual_norm",
    reference=reference.residual_norm,
    pytorch=Implementation(
        pytorch.residual_norm, pytorch.residual_norm_backward, pytorch.supports_residual_norm, _draw_update_mask
    ),
    triton=lambda: Implementation(
        kernels.layers.residual_norm,
        kernels.layers.residual_norm_backward,
        kernels.layers.supports_residual_norm,
        _draw_update_mask,
    ),
    composite=_residual_norm_composite,
)
layer_norm_op = Op(
    "layer_norm",
    reference=reference.layer_norm,
    triton=lambda: Implementation(
        kernels.layers.layer_norm, kernels.layers.layer_norm_backward, kernels.layers.supports_layer_norm
    ),
)
seasonal_norm_op = Op(
    "seasonal_norm",
    reference=reference.seasonal_norm,
    pytorch=Implementation(pytorch.seasonal_norm, pytorch.seasonal_norm_backward, pytorch.supports_seasonal_norm),
    triton=lambda: Implementation(
        kernels.layers.seasonal_norm, kernels.layers.seasonal_norm_backward, kernels.layers.supports_seasonal_norm
    ),
)


def layer_norm(x: Tensor, norm: Norm) -> Tensor:
    return layer_norm_op(x, *norm)


def residual_norm(x: Tensor, update: Tensor, dropout_p: float, norm: Norm, update_bias: Tensor | None = None) -> Tensor:
    """norm(x + dropout(update + update_bias))."""
    return residual_norm_op(x, update, update_bias, *norm, dropout_p, None)


def seasonal_norm(x: Tensor, norm: Norm) -> Tensor:
    """norm(x), minus its own mean over time."""
    return seasonal_norm_op(x, *norm)
