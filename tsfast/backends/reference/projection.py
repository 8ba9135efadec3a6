"""Linear maps [O,C], and convolutions over time [O,C,width], of channels-last [B,L,C]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.dropout import apply_dropout
from tsfast.backends.reference.precision import use_autocast_dtype


def view_as_image(x: Tensor) -> Tensor:
    """[B,L,C] seen as a channels-last [B,C,1,L], which convolutions and pools take with no transposed copy."""
    return x.contiguous().unsqueeze(1).permute(0, 3, 1, 2)


def view_as_series(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def pad_circular(x: Tensor, padding: int) -> Tensor:
    """Circular padding of `padding` steps at both ends."""
    return torch.cat([x[:, -padding:], x, x[:, :padding]], dim=1) if padding else x


def project(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> Tensor:
    if weight.dim() == 2:
        return F.linear(x, weight, bias)
    # A convolution of width 1 stays a convolution, since cuDNN and matmul have separate TF32 switches.
    return view_as_series(
        F.conv2d(view_as_image(pad_circular(x, padding)), view_as_image(weight.transpose(1, 2)), bias)
    )


def project_together(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    """Several linear maps of one input. `parameters` holds each one's weight, then its bias."""
    return tuple(F.linear(x, weight, bias) for weight, bias in zip(parameters[::2], parameters[1::2], strict=True))


def fork_and_project(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    """`x` itself, and then the results of `project_together`."""
    return x, *project_together(x, *parameters)


def compose(
    outer: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, unused_parameter: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The weight and bias of the map x -> scale * outer (weight x + bias) + shift + 0 * unused_parameter."""
    outer = outer * scale
    with use_autocast_dtype(None, outer):  # the stock code has no such matmul, so autocast must not round it
        return outer @ weight, compose_bias(outer, bias, shift, unused_parameter)


def compose_bias(outer: Tensor, bias: Tensor, shift: Tensor | None, unused_parameter: Tensor | None) -> Tensor:
    bias = outer @ bias if shift is None else outer @ bias + shift
    return bias if unused_parameter is None else torch.add(bias, unused_parameter.sum(), alpha=0)


def embed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    calendar: Tensor | None,
    padding: int,
    dropout_p: float,
    seed: Tensor | None = None,
) -> Tensor:
    """dropout(convolution(x) + positions + calendar)."""
    return apply_dropout(add_embeddings(project(x, weight, bias, padding), positions, calendar), dropout_p, seed)


def add_embeddings(values: Tensor, *others: Tensor | None) -> Tensor:
    return sum((other for other in others if other is not None), values)
