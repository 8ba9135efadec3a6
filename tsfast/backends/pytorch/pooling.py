"""Informer's pooling. It runs in chunks, and again in the backward pass, so that no int64 indices are stored."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.chunks import is_eager_on_cpu, map_batch
from tsfast.backends.reference import pooling as reference
from tsfast.backends.reference.pooling import WINDOW
from tsfast.backends.reference.projection import view_as_image, view_as_series


def supports_elu_max_pool(x: Tensor) -> bool:
    return is_eager_on_cpu(x) and x.numel() > thresholds.MAX_CHUNK


def elu_max_pool(x: Tensor) -> tuple[Tensor, SavedTensors]:
    return map_batch(lambda x: (reference.elu_max_pool(x),), x)[0], ()


def elu_max_pool_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool], x: Tensor
) -> Gradients:
    def differentiate_chunk(x: Tensor, grad: Tensor) -> tuple[Tensor]:
        aten, image = torch.ops.aten, view_as_image(x)
        pooled, indices = F.max_pool2d(image, *WINDOW, return_indices=True)
        grad = aten.elu_backward(view_as_image(grad), 1, 1, 1, False, pooled)
        return (view_as_series(aten.max_pool2d_with_indices_backward(grad, image, *WINDOW, [1, 1], False, indices)),)

    return map_batch(differentiate_chunk, x, grad)
