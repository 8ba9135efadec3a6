"""Linear maps [O,C] and convolutions [O,C,width] of [B,L,C] through oneDNN, and their gradients.

PyTorch's own fp32 matmul calls MKL, which uses no AVX-512 on AMD processors, so oneDNN is about twice as fast there.
On Intel processors, and without AVX-512, MKL is the faster one, and linear maps take PyTorch's matmul.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast import _compat
from tsfast.backends.derivatives import Gradients
from tsfast.backends.pytorch.chunks import prefetch
from tsfast.backends.reference.projection import view_as_image, view_as_series

ONEDNN = torch.backends.mkldnn.is_available()
# On one thread, PyTorch keeps undilated width-1 filters from oneDNN. Dilating their single row changes no result.
_DILATION = [2, 1]
_IS_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # no other vendor implements SSE4a
PREFERS_ONEDNN = _IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"


def view_as_filters(weight: Tensor) -> Tensor:
    return view_as_image(weight[:, None] if weight.dim() == 2 else weight.mT)


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None) -> Tensor:
    """Unlike a convolution, this reads the weight where it lies, so it suits few rows too. `addend` replaces `bias`."""
    if not PREFERS_ONEDNN or x.dtype != torch.float32:  # PyTorch gives half types to oneDNN itself
        return F.linear(x, weight, bias) if addend is None else addend + F.linear(x, weight)
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    if addend is not None:
        return _compat.onednn_linear_add(x, weight, addend)
    return _compat.onednn_linear(x, weight, None if bias is None else bias.contiguous())


def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2:
        return _apply_linear(x, weight, bias)
    return view_as_series(F.conv2d(view_as_image(x), view_as_filters(weight), bias))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs_input_grad: list[bool], dx: Tensor | None = None
) -> Gradients:
    """The needed ones of (dx, dweight, dbias). A linear map adds its term to a `dx` that it is given."""
    grad = grad.contiguous()
    dbias = grad.sum((0, 1)) if needs_input_grad[2] else None  # four times as fast as oneDNN's sum, and it prefetches
    grad = grad if needs_input_grad[2] else prefetch(grad)
    if weight.dim() == 3:
        return *_convolution_backward(grad, x, weight, needs_input_grad[:2]), dbias
    dx = _apply_linear(grad, weight.T, None, dx) if needs_input_grad[0] else None
    return dx, _compute_weight_gradient(grad, x, weight) if needs_input_grad[1] else None, dbias


def _compute_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    """A matmul has to transpose the rows on one side, and a convolution has to repack the result."""
    if not PREFERS_ONEDNN and x.dtype == torch.float32:
        return grad.flatten(0, 1).T @ x.flatten(0, 1)
    rows, (outputs, channels) = x.shape[0] * x.shape[1], weight.shape
    if rows > max(outputs, channels):
        return _convolution_backward(grad, x, weight, [False, True])[1]
    if rows > channels:
        return _apply_linear(x.flatten(0, 1).T.contiguous(), grad.flatten(0, 1).T).T
    return _apply_linear(grad.flatten(0, 1).T.contiguous(), x.flatten(0, 1).T)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, needs_input_grad: list[bool]) -> Gradients:
    if not any(needs_input_grad):
        return None, None
    geometry = (None, [1, 1], [0, 0], _DILATION, False, [0, 0], 1)
    dx, dfilters, _ = torch.ops.aten.convolution_backward.default(
        view_as_image(grad), view_as_image(x), view_as_filters(weight), *geometry, [*needs_input_grad, False]
    )
    dweight = dfilters.view(weight.shape) if needs_input_grad[1] else None
    return view_as_series(dx) if needs_input_grad[0] else None, dweight
