"""A layer's feed-forward block. A large one on a CPU takes each chunk through both projections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tsfast import _compat
from tsfast.backends.derivatives import Gradients, SavedTensors, accumulate_grads
from tsfast.backends.pytorch import matmul
from tsfast.backends.pytorch.chunked_matmul import cast_for_autocast, get_chunk_budget
from tsfast.backends.pytorch.chunks import map_batch, prefetch
from tsfast.backends.pytorch.dropout import apply_mask
from tsfast.backends.pytorch.projection import should_use_onednn
from tsfast.backends.reference.dropout import get_dropout_scale
from tsfast.backends.reference.feed_forward import ACTIVATIONS


def _apply_activation(hidden: Tensor, dropout_mask: Tensor | None, activation: str, dropout_p: float) -> Tensor:
    out = ACTIVATIONS[activation](hidden)
    return out if dropout_mask is None else apply_mask(out, dropout_mask, get_dropout_scale(dropout_p), out=out)


def _differentiate_activation(
    grad: Tensor, hidden: Tensor, dropout_mask: Tensor | None, activation: str, dropout_p: float
) -> Tensor:
    """The gradient of `_apply_activation`, written over `grad`."""
    if dropout_mask is not None:
        apply_mask(grad, dropout_mask, get_dropout_scale(dropout_p), out=grad)
    if activation == "gelu":
        return torch.ops.aten.gelu_backward.grad_input(grad, hidden, grad_input=grad)
    return torch.ops.aten.threshold_backward.grad_input(grad, hidden, 0, grad_input=grad)


def _get_chunk_options(x: Tensor, weight1: Tensor) -> dict[str, Any]:
    return {"sample_size": x.shape[1] * max(weight1.shape), "budget": get_chunk_budget(x, weight1)}


def supports_feed_forward_update(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    activation: str, hidden_dropout_p: float, dropout_mask: Tensor | None = None,
) -> bool:  # fmt: skip
    is_pointwise = weight1.shape[2:] in ((), (1,)) and weight2.shape[1:] == (weight1.shape[0], *weight1.shape[2:])
    return is_pointwise and weight1.dtype == weight2.dtype and should_use_onednn(x, weight1)


def feed_forward_update(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    activation: str, hidden_dropout_p: float, dropout_mask: Tensor | None = None,
) -> tuple[Tensor, SavedTensors]:  # fmt: skip
    """It saves the hidden layer chunk by chunk, before the activation, so that it is never concatenated."""
    saves_hidden = _compat.is_inside_autograd_function()
    x, weight1, bias1, weight2, bias2 = cast_for_autocast(x, weight1.flatten(1), bias1, weight2.flatten(1), bias2)
    hidden_chunks: list[Tensor] = []

    def run_chunk(x: Tensor, dropout_mask: Tensor | None) -> tuple[Tensor]:
        hidden = matmul.forward(x, weight1, bias1)
        if saves_hidden:
            hidden_chunks.append(hidden)
        return (matmul.forward(_apply_activation(hidden, dropout_mask, activation, hidden_dropout_p), weight2, bias2),)

    (out,) = map_batch(run_chunk, x, dropout_mask, **_get_chunk_options(x, weight1))
    return out, hidden_chunks


def feed_forward_update_backward(
    grad: Tensor, hidden_chunks: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    activation: str, hidden_dropout_p: float, dropout_mask: Tensor | None = None,
) -> Gradients:  # fmt: skip
    parameters = (weight1, bias1, weight2, bias2)
    x, weight1, weight2 = cast_for_autocast(x, weight1.flatten(1), weight2.flatten(1))
    parameter_grads: list[Tensor | None] = [None] * 4
    remaining_chunks = iter(hidden_chunks)

    def differentiate_chunk(x: Tensor, dropout_mask: Tensor | None, grad: Tensor) -> Gradients:
        hidden = next(remaining_chunks)
        activated = _apply_activation(hidden, dropout_mask, activation, hidden_dropout_p)
        dhidden, *second_grads = matmul.backward(grad, activated, weight2, [True, *needs_input_grad[3:5]])
        del activated
        assert dhidden is not None
        dhidden = _differentiate_activation(dhidden, hidden, dropout_mask, activation, hidden_dropout_p)
        dx, *first_grads = matmul.backward(dhidden, prefetch(x), weight1, [*needs_input_grad[:3]])
        accumulate_grads(parameter_grads, first_grads + second_grads)
        return (dx,)

    # The thread count, and with it the default chunk size, may have changed since the forward pass.
    (dx,) = map_batch(differentiate_chunk, x, dropout_mask, grad, chunk_batch_size=len(hidden_chunks[0]))
    pairs = zip(parameter_grads, parameters, strict=True)
    return dx, *[None if grad is None or parameter is None else grad.reshape_as(parameter) for grad, parameter in pairs]
