"""A replayed call as one autograd node, whose inputs are the call's tensors and the module's real parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import _compat
from tsfast.backends.derivatives import Gradients, needs_reference_backward
from tsfast.cuda_graphs.capture import Capture, GradientMask
from tsfast.cuda_graphs.eager import compute_gradients

_IN_PLACE_MESSAGE = "one of the variables needed for gradient computation has been modified by an inplace operation"


class ReplayedCall:
    """One replay with gradients. While `owns_activations`, no other graph of its memory pool may run."""

    def __init__(
        self, module: nn.Module, capture: Capture, inputs: list[Tensor], on_recompute: Callable[[GradientMask], None]
    ) -> None:
        self.owns_activations = True
        self._module, self._capture, self._on_recompute = module, capture, on_recompute
        self._inputs = inputs
        self._input_values: list[Tensor] = []
        self._samples = capture.call.sample_table.draw_samples()
        self._generator_state = capture.driver.generator.get_state()
        self._input_versions = _compat.get_versions([x for x in inputs if x.requires_grad])
        self._saved_versions = _compat.get_versions(capture.saved_tensors)

    def run(self) -> Sequence[Tensor]:
        leaves = (*self._inputs, *self._capture.call.parameters)
        return _apply(self, *[leaves[index] for index in self._capture.leaf_indices])

    def replay_forward(self, ctx: Any) -> tuple[Tensor, ...]:
        outputs = self._capture.replay_forward(self._inputs, self._samples)
        ctx.call, ctx.is_differentiable = self, self._capture.is_differentiable
        ctx.set_materialize_grads(False)
        if not all(flags := self._capture.is_differentiable):
            ctx.mark_non_differentiable(*[output for output, flag in zip(outputs, flags, strict=True) if not flag])
        return tuple(outputs)

    def compute_backward(
        self, grad_outputs: Gradients, mask: GradientMask, may_run_again: bool
    ) -> Sequence[Tensor | None]:
        capture = self._capture
        if _compat.get_versions(capture.saved_tensors) != self._saved_versions:
            raise RuntimeError(f"{_IN_PLACE_MESSAGE}: a parameter or buffer of {type(self._module).__name__}")
        can_replay = (
            self.owns_activations and mask == capture.gradient_mask and not needs_reference_backward(*grad_outputs)
        )
        if self.owns_activations and (may_run_again or not can_replay):
            self._input_values = [x.clone() for x in capture.static_inputs]
        try:
            if can_replay:
                return capture.replay_backward(grad_outputs)
            self._on_recompute(mask)
            return self._recompute_gradients(grad_outputs)
        finally:
            self.owns_activations = False

    def _recompute_gradients(self, grad_outputs: Gradients) -> list[Tensor | None]:
        """Run the forward pass eagerly from the saved inputs, samples and generator state, and differentiate it."""
        capture, call, create_graph = self._capture, self._capture.call, torch.is_grad_enabled()
        inputs = self._inputs
        if create_graph and _compat.get_versions([x for x in inputs if x.requires_grad]) != self._input_versions:
            raise RuntimeError(f"{_IN_PLACE_MESSAGE}: an input of {type(self._module).__name__}")
        samples = call.sample_table.allocate_device_buffer()
        if self._samples is not None:
            samples.copy_(self._samples)
        with call.guards.restore_snapshot(), call.discard_side_effects(), torch.enable_grad():
            # Views connect second derivatives to the real tensors, and keep their hooks from running twice.
            input_aliases = [
                x.view_as(x) if create_graph and x.requires_grad else value.detach().requires_grad_(x.requires_grad)
                for x, value in zip(inputs, self._input_values, strict=True)
            ]
            parameter_aliases = [parameter.view_as(parameter) for parameter in call.parameters]
            capture.driver.generator.set_state(self._generator_state)
            with _compat.suspend_transforms():
                outputs, _ = call.run(self._module, input_aliases, parameter_aliases, samples)
            leaves = [(*input_aliases, *parameter_aliases)[index] for index in capture.leaf_indices]
            return compute_gradients(outputs, leaves, grad_outputs, create_graph)


def _run_backward(ctx: Any, *grad_outputs: Tensor | None) -> Gradients:
    call, mask = ctx.call, tuple([grad is not None for grad in grad_outputs])
    if not any(mask):
        return (None,) * len(ctx.needs_input_grad)
    if call is None:
        raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
    # Another backward pass may also start from the outputs that this one leaves out.
    may_run_again = _compat.is_graph_retained() or mask != ctx.is_differentiable
    if not may_run_again:
        ctx.call = None  # a loss that outlives the step must not keep the module and its graphs alive
    return None, *call.compute_backward(grad_outputs, mask, may_run_again)


_apply = _compat.create_autograd_function(
    "replayed_call", lambda ctx, call, *leaves: call.replay_forward(ctx), _run_backward
)
