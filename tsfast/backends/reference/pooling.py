"""What follows the convolution in Informer's distilling layer, on [B,L,C]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.precision import upcast_half
from tsfast.backends.reference.projection import view_as_image, view_as_series

WINDOW = (1, 3), (1, 2), (0, 1)  # size, stride and padding


def elu_max_pool(x: Tensor) -> Tensor:
    """ELU, and max pooling of width 3, stride 2 and padding 1. As ELU is monotonic, it can come second."""
    return F.elu(view_as_series(F.max_pool2d(view_as_image(x), *WINDOW)))


def batch_norm_elu_max_pool(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float, training: bool
) -> Tensor:
    """Batch norm, then `elu_max_pool`. In training the statistics are those of x, and so pass a gradient to it."""
    if training:
        variance, mean = torch.var_mean(upcast_half(x), (0, 1), correction=0)
    return elu_max_pool((upcast_half(x) - mean) * (upcast_half(variance) + eps).rsqrt() * weight + bias).to(x.dtype)
