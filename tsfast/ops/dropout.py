"""Dropout. Every draw is a PyTorch call outside the hand-written passes, so seeds and checkpointing reproduce it."""

import torch
from torch import Tensor

from tsfast._compat import is_tracing
from tsfast.backends.pytorch import dropout as pytorch
from tsfast.backends.pytorch.chunks import is_compiling_for_cpu
from tsfast.backends.reference import dropout as reference
from tsfast.ops.backend import select_backend
from tsfast.ops.definition import Implementation, Op, Schema

# The compiler's own random numbers take ten times as long on a CPU. A seed has no other form of this mask.
draw_in_bulk_op = Op(
    "draw_in_bulk",
    reference=pytorch.draw_in_bulk,
    pytorch=Implementation(lambda seed, shape, dropout_p: (pytorch.draw_in_bulk(seed, shape, dropout_p), ())),
    schema=Schema("(Tensor seed, SymInt[] shape, float dropout_p) -> Tensor", pytorch.allocate_mask),
)


def draw_seed(like: Tensor, dropout_p: float) -> Tensor | None:
    """What a kernel hashes its masks from, or None without dropout."""
    return reference.draw_seed(like.device) if dropout_p else None


def draw_dropout_mask(
    like: Tensor, shape: tuple[int, ...], dropout_p: float, as_seed: bool = False
) -> tuple[Tensor | None, float]:
    """A mask of the elements that dropout keeps, and the factor for them; (None, 1) if `dropout_p` is 0.

    With `as_seed`, the kernels get a seed in place of the mask.
    """
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout_p}")
    if dropout_p == 0:
        return None, 1.0
    backend, scale = select_backend(like), reference.get_dropout_scale(dropout_p)
    if backend == "triton" and as_seed:
        return draw_seed(like, dropout_p), scale
    if backend == "triton":
        return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout_p), scale
    if backend == "pytorch" and not is_tracing():
        return pytorch.draw_dropout_mask(like, shape, dropout_p), scale
    if backend == "pytorch" and is_compiling_for_cpu(like) and pytorch.supports_bulk_draw(dropout_p):
        return draw_in_bulk_op.run_on(backend, reference.draw_seed("cpu"), list(shape), dropout_p), scale
    return reference.draw_dropout_mask(like, shape, dropout_p), scale


def _apply_dropout_composite(x: Tensor, dropout_p: float, dropout_mask: Tensor | None = None) -> Tensor:
    if is_compiling_for_cpu(x):
        return pytorch.multiply_by_mask(x, draw_dropout_mask(x, x.shape, dropout_p)[0], dropout_p)
    return reference.apply_dropout(x, dropout_p, dropout_mask)


# On a GPU, PyTorch's own dropout is a single kernel already.
dropout_op = Op(
    "dropout",
    reference=reference.apply_dropout,
    pytorch=Implementation(
        pytorch.dropout,
        pytorch.dropout_backward,
        pytorch.supports_dropout,
        draw_mask=lambda x, dropout_p, dropout_mask=None: pytorch.draw_dropout_mask(x, x.shape, dropout_p),
    ),
    composite=_apply_dropout_composite,
    unsaved_args=(0,),
)


def apply_dropout(x: Tensor, dropout_p: float) -> Tensor:
    """Training-mode dropout."""
    return dropout_op(x, dropout_p, None) if dropout_p else x
