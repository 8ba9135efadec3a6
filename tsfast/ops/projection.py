"""Projections of channels-last [B,L,C]: linear maps [O,C], and convolutions over time [O,C,width]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors, compute_vjp
from tsfast.backends.pytorch import chunked_matmul
from tsfast.backends.pytorch import projection as pytorch
from tsfast.backends.reference import projection as reference
from tsfast.backends.reference.precision import use_autocast_dtype
from tsfast.backends.reference.projection import add_embeddings
from tsfast.ops.backend import kernels, select_backend
from tsfast.ops.definition import Implementation, Op, Schema
from tsfast.ops.dropout import apply_dropout, draw_seed

__all__ = ["Affine", "add_embeddings", "compose", "embed", "fork_and_project", "project", "project_together"]


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


# The schema keeps these matmuls on oneDNN in a compiled graph, which would give them to MKL.
onednn_projection_op = Op(
    "onednn_projection",
    reference=reference.project,
    pytorch=Implementation(chunked_matmul.onednn_projection, chunked_matmul.onednn_projection_backward),
    schema=Schema(
        "(Tensor x, Tensor weight, Tensor? bias, int padding=0) -> Tensor", chunked_matmul.allocate_projection
    ),
    unsaved_args=(2,),
)
linear_op = Op(
    "linear",
    reference=reference.project,
    triton=lambda: Implementation(
        kernels.layers.linear, kernels.layers.linear_backward, kernels.layers.supports_linear
    ),
    unsaved_args=(2,),
)
pad_circular_op = Op(
    "pad_circular",
    reference=reference.pad_circular,
    triton=lambda: Implementation(
        kernels.layers.pad_circular, kernels.layers.pad_circular_backward, kernels.layers.supports_pad_circular
    ),
    unsaved_args=(0,),
)


def _project_with_cudnn(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> Tensor:
    return reference.project(pad_circular_op(x, padding), weight, bias)


circular_convolution_op = Op(
    "circular_convolution",
    reference=reference.project,
    triton=lambda: Implementation(
        kernels.layers.narrow_convolution,
        kernels.layers.narrow_convolution_backward,
        kernels.layers.supports_narrow_convolution,
    ),
    composite=_project_with_cudnn,
    unsaved_args=(2,),
)


def project(x: Tensor, affine: Affine, padding: int = 0) -> Tensor:
    """`padding` is a convolution's circular padding at each end."""
    backend = select_backend(x)
    if backend == "pytorch" and x.is_cpu:
        return pytorch.project(x, *affine, padding, onednn_projection_op)
    if backend == "triton" and padding:
        return circular_convolution_op.run_on(backend, x, *affine, padding)
    if backend == "triton" and affine.weight.dim() == 2 and torch.is_grad_enabled():
        return linear_op.run_on(backend, x, *affine, padding)
    return reference.project(x, *affine, padding)


def _project_separately(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    return tuple([project(x, Affine(*pair)) for pair in zip(parameters[::2], parameters[1::2], strict=True)])


project_together_op = Op(
    "project_together",
    reference=reference.project_together,
    pytorch=Implementation(
        chunked_matmul.project_together, chunked_matmul.project_together_backward, pytorch.supports_project_together
    ),
    triton=lambda: Implementation(
        kernels.layers.project_together,
        kernels.layers.project_together_backward,
        kernels.layers.supports_project_together,
    ),
    composite=_project_separately,
    unsaved_args=(2, 4, 6),
    materializes_grads=True,
)


def project_together(x: Tensor, *affines: Affine) -> tuple[Tensor, ...]:
    """Up to three linear maps of one input. The results may be views of one tensor: never change them in place."""
    return project_together_op(x, *[parameter for affine in affines for parameter in affine])


def _fork_and_project_composite(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    return x, *project_together_op(x, *parameters)


fork_and_project_op = Op(
    "fork_and_project",
    reference=reference.fork_and_project,
    triton=lambda: Implementation(
        kernels.layers.fork_and_project,
        kernels.layers.fork_and_project_backward,
        kernels.layers.supports_fork_and_project,
    ),
    composite=_fork_and_project_composite,
    unsaved_args=(2, 4, 6),
    materializes_grads=True,
)


def fork_and_project(x: Tensor, *affines: Affine) -> tuple[Tensor, ...]:
    """An alias of `x`, and then the results of `project_together`.

    The backward pass overwrites the alias's gradient. So the alias may only go to an op that allocates that gradient.
    """
    return fork_and_project_op(x, *[parameter for affine in affines for parameter in affine])


def _compose_with_projection(
    outer: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, unused_parameter: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    outer = outer if scale == 1 else outer * scale
    with use_autocast_dtype(None, outer):
        composed_weight = project(outer[None], Affine(weight.T, None)).squeeze(0)
        return composed_weight, reference.compose_bias(outer, bias, shift, unused_parameter)


compose_op = Op(
    "compose",
    reference=reference.compose,
    triton=lambda: Implementation(
        kernels.layers.compose, kernels.layers.compose_backward, kernels.layers.supports_compose
    ),
    composite=_compose_with_projection,
    materializes_grads=True,
)


def compose(
    outer: Tensor,
    inner: Affine,
    *,
    shift: Tensor | None = None,
    unused_parameter: Tensor | None = None,
    scale: float = 1.0,
) -> Affine:
    """The map x -> scale * outer inner(x) + shift, in the dtype of the parameters.

    `unused_parameter` has cancelled out. It gets a zero gradient, since DistributedDataParallel waits for one.
    """
    assert inner.bias is not None
    return Affine(*compose_op(outer, inner.weight, inner.bias, shift, unused_parameter, scale))


def _embed_composite(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, calendar: Tensor | None,
    padding: int, dropout_p: float, seed: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return apply_dropout(add_embeddings(project(x, Affine(weight, bias), padding), positions, calendar), dropout_p)


def _differentiate_embedding(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool], *args: Any, **kwargs: Any
) -> Gradients:
    """The kernel saves a copy of the input in place of the input, which users may refill before the backward pass."""
    return compute_vjp(reference.embed, (*saved_tensors, *args[1:]), (grad,), needs_input_grad)


embed_op = Op(
    "embed",
    reference=reference.embed,
    triton=lambda: Implementation(
        kernels.layers.embed,
        kernels.layers.embed_backward,
        kernels.layers.supports_embed,
        draw_mask=lambda x, weight, bias, positions, calendar, padding, dropout_p, seed=None: draw_seed(x, dropout_p),
    ),
    composite=_embed_composite,
    reference_backward=_differentiate_embedding,
    unsaved_args=(0, 3, 4),
)


def embed(
    x: Tensor, affine: Affine, padding: int, positions: Tensor | None, calendar: Tensor | None, dropout_p: float
) -> Tensor:
    """dropout(convolution(x) + positions + calendar)."""
    return embed_op(x, *affine, positions, calendar, padding, dropout_p, None)
