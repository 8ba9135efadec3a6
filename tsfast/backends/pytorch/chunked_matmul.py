"""oneDNN's matmuls and convolutions a few samples at a time, with their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors, accumulate_grads
from tsfast.backends.pytorch import matmul, thresholds
from tsfast.backends.pytorch.chunks import get_chunk_size, map_batch, prefetch
from tsfast.backends.reference.projection import pad_circular


def cast_for_autocast(*tensors: Any) -> Sequence[Any]:
    if not torch.is_autocast_enabled("cpu"):
        return tensors
    return [None if x is None else x.to(torch.get_autocast_dtype("cpu")) for x in tensors]


def get_chunk_budget(x: Tensor, weight: Tensor) -> int:
    """Each chunk adds to the whole gradient of the weight, so wide layers take larger chunks."""
    return min(max(get_chunk_size(x), 4 * weight.numel()), thresholds.MAX_CHUNK)


def _get_chunk_options(x: Tensor, weights: Sequence[Tensor]) -> dict[str, Any]:
    """Chunks cost a copy of each result, which they win back only once it outgrows the allocator's blocks."""
    size = x.shape[1] * max([max(weight.shape[:2]) for weight in weights])
    is_one_chunk = x.shape[0] * size <= thresholds.MAX_CHUNK
    return {"sample_size": size, "budget": thresholds.MAX_CHUNK if is_one_chunk else get_chunk_budget(x, weights[0])}


def _unpad_gradient(grad: Tensor, padding: int) -> Tensor:
    """The gradient of `pad_circular`."""
    inner = grad[:, padding:-padding]
    inner[:, :padding] += grad[:, -padding:]
    inner[:, -padding:] += grad[:, :padding]
    return inner


def _project_in_chunks(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], padding: int
) -> tuple[Tensor, ...]:
    def project_chunk(x: Tensor) -> list[Tensor]:
        x = pad_circular(x, padding).contiguous()
        return [matmul.forward(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]

    return map_batch(project_chunk, x, **_get_chunk_options(x, weights))


def _differentiate_in_chunks(
    grads: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], needs_input_grad: Sequence[bool], padding: int
) -> Gradients:
    """The needed gradients of x, and of each weight and bias in turn."""
    totals: list[Tensor | None] = [None] * (2 * len(weights))

    def differentiate_chunk(x: Tensor, *grads: Tensor) -> Gradients:
        x, dx, partial_grads = pad_circular(x, padding) if padding else prefetch(x), None, []
        for i, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            dx, *parameter_grads = matmul.backward(
                grad, x, weight, [needs_input_grad[0], *needs_input_grad[2 * i + 1 : 2 * i + 3]], dx
            )
            partial_grads += parameter_grads
        accumulate_grads(totals, partial_grads)
        return (_unpad_gradient(dx, padding) if padding and dx is not None else dx,)

    return map_batch(differentiate_chunk, x, *grads, **_get_chunk_options(x, weights))[0], *totals


def onednn_projection(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> tuple[Tensor, SavedTensors]:
    return _project_in_chunks(x, [weight], [bias], padding)[0], ()


def onednn_projection_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0,
) -> Gradients:  # fmt: skip
    return _differentiate_in_chunks([grad], x, [weight], needs_input_grad, padding)


def allocate_projection(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    tap_count = weight.shape[2] if weight.dim() == 3 else 1
    return x.new_empty(x.shape[0], x.shape[1] + 2 * padding - tap_count + 1, weight.shape[0])


def project_together(x: Tensor, *parameters: Any) -> tuple[tuple[Tensor, ...], SavedTensors]:
    """The input is read once, and the terms of its gradient are summed inside the matmuls."""
    x, *cast_parameters = cast_for_autocast(x, *parameters)
    return _project_in_chunks(x, cast_parameters[::2], cast_parameters[1::2], 0), ()


def project_together_backward(
    grads: Sequence[Tensor], saved_tensors: SavedTensors, needs_input_grad: Sequence[bool], x: Tensor, *parameters: Any
) -> Gradients:
    x, *weights = cast_for_autocast(x, *parameters[::2])
    return _differentiate_in_chunks(grads, x, weights, needs_input_grad, 0)
