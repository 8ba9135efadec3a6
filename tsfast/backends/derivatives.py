"""Hand-written backward passes give first derivatives only. All others come from differentiating the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tsfast import _compat
from tsfast.backends.reference.precision import upcast_half

type Gradients = tuple[Tensor | None, ...]
type SavedTensors = Sequence[Any]  # tensors, or None


def needs_reference_backward(*grads: Tensor | None) -> bool:
    """True in a backward pass that is itself differentiated, or that runs on a batch of gradients."""
    for grad in grads:
        if grad is not None and _compat.is_batched_gradient(grad):
            return True
    return torch.is_grad_enabled() or _compat.is_transformed()


def compute_vjp(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    grads: Gradients,
    needs_input_grad: Sequence[bool] | None = None,
) -> Gradients:
    """The gradients of `function(*inputs)` where `needs_input_grad`, by default all. They are differentiable."""
    needs_input_grad = [True] * len(inputs) if needs_input_grad is None else needs_input_grad
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A node of its own for each input. Autograd would otherwise add up the paths from one input to another.
        zero = torch.zeros((), device="cpu", requires_grad=True)
        inputs = [x + zero if is_needed else x for x, is_needed in zip(inputs, needs_input_grad, strict=True)]
        outputs = function(*inputs)
    pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), grads, strict=False)
    used_pairs = [(out, grad) for out, grad in pairs if grad is not None and out is not None and out.requires_grad]
    differentiable_inputs = [x for x, is_needed in zip(inputs, needs_input_grad, strict=True) if is_needed]
    gradients = iter(
        torch.autograd.grad(
            [out for out, _ in used_pairs],
            differentiable_inputs,
            [grad for _, grad in used_pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return tuple(next(gradients) if is_needed else None for is_needed in needs_input_grad)


def accumulate_grads(totals: list[Tensor | None], terms: Sequence[Tensor | None]) -> None:
    """Add one chunk's partial gradients to the gradients of the parameters, in fp32 or wider."""
    for i, (total, term) in enumerate(zip(totals, terms, strict=True)):
        if term is not None:
            totals[i] = upcast_half(term) if total is None else total.add_(term)
