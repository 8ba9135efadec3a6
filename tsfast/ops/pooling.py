"""What follows the convolution in Informer's distilling layer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.pytorch import pooling as pytorch
from tsfast.backends.pytorch.chunks import is_compiling_for_cpu
from tsfast.backends.reference import pooling as reference
from tsfast.ops.backend import kernels, select_backend
from tsfast.ops.definition import Implementation, Op, Schema

elu_max_pool_op = Op(
    "elu_max_pool",
    reference=reference.elu_max_pool,
    pytorch=Implementation(pytorch.elu_max_pool, pytorch.elu_max_pool_backward, pytorch.supports_elu_max_pool),
    # Inductor's own backward pass takes four times as long on a CPU.
    schema=Schema(
        "(Tensor x) -> Tensor",
        lambda x: x.new_empty(x.shape[0], (x.shape[1] + 1) // 2, x.shape[2]),
        applies=is_compiling_for_cpu,
    ),
)
batch_norm_elu_max_pool_op = Op(
    "batch_norm_elu_max_pool",
    reference=reference.batch_norm_elu_max_pool,
    triton=lambda: Implementation(
        kernels.layers.batch_norm_elu_max_pool,
        kernels.layers.batch_norm_elu_max_pool_backward,
        kernels.layers.supports_batch_norm_elu_max_pool,
    ),
)


class BatchNorm(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor
    bias: Tensor
    training: bool
    momentum: float
    eps: float


def elu_max_pool(x: Tensor) -> Tensor:
    """ELU, then max pooling of width 3, stride 2 and padding 1, on [B,L,C]."""
    return elu_max_pool_op(x)


def should_defer_bias(x: Tensor, norm: BatchNorm) -> bool:
    """Whether to leave the bias of the convolution of `x` to `batch_norm_elu_max_pool`, where it cancels.

    cuDNN would take one pass over the result to add it, and one over the gradient to sum that.
    """
    return norm.training and select_backend(x) == "triton"


def batch_norm_elu_max_pool(x: Tensor, norm: BatchNorm, input_bias: Tensor | None = None) -> Tensor:
    """Batch norm over the channels of [B,L,C] `x + input_bias`, then `elu_max_pool`.

    Training updates the running statistics.
    """
    backend, rows = select_backend(x), x.flatten(0, 1)
    if input_bias is not None and not (should_defer_bias(x, norm) and len(rows) > 1):
        return batch_norm_elu_max_pool(x + input_bias.to(x.dtype), norm)
    if backend != "triton" or len(rows) <= 1:  # PyTorch refuses to train on one row
        return elu_max_pool(F.batch_norm(rows, *norm).view(x.shape))
    mean, variance, bias = norm.running_mean, norm.running_var, norm.bias
    if norm.training:
        mean, variance = torch.batch_norm_update_stats(rows.detach(), mean, variance, norm.momentum)
    if input_bias is not None:
        # Like PyTorch's own update of the statistics, `data` leaves their version counter alone.
        norm.running_mean.data.add_(input_bias.detach(), alpha=norm.momentum)
        bias = torch.add(bias, input_bias, alpha=0)  # its gradient is zero, and DistributedDataParallel waits for it
    return batch_norm_elu_max_pool_op.run_on(backend, x, mean, variance, norm.weight, bias, norm.eps, norm.training)
