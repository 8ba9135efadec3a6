"""Run a unit's Python code: for the user's eager calls, for capture, and again for a backward pass."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tsfast.cuda_graphs.driver import get_driver
from tsfast.cuda_graphs.guards import Guards
from tsfast.cuda_graphs.samples import SampleTable
from tsfast.cuda_graphs.signature import Template, join_tensors, split_tensors
from tsfast.ops.backend import use_backend_in_thread
from tsfast.ops.sampling import use_sampler


class _ThreadState(threading.local):
    is_inside_unit = False


thread_state = _ThreadState()


@contextlib.contextmanager
def enter_unit() -> Iterator[None]:
    """Units inside a larger pure unit run eagerly, so that only the largest one captures graphs."""
    previous, thread_state.is_inside_unit = thread_state.is_inside_unit, True
    try:
        yield
    finally:
        thread_state.is_inside_unit = previous


@dataclass
class EagerCall:
    """All that is needed to repeat a call with one signature, but the module and the tensors."""

    forward: Callable[..., Any]
    guards: Guards
    template: Template
    sample_table: SampleTable
    device: torch.device
    autocast_dtype: torch.dtype | None
    backend: str
    parameters: list[nn.Parameter]  # those that require a gradient

    def run(
        self, module: nn.Module, inputs: Sequence[Tensor], parameters: list[Tensor], samples: Tensor
    ) -> tuple[list[Tensor], Template]:
        """Call `forward` with `parameters` in place of the module's own. Return the outputs and their template."""
        args, kwargs = join_tensors(self.template, inputs)
        is_autocast_enabled = self.autocast_dtype is not None
        with (
            enter_unit(),
            self.guards.substitute_parameters(self.parameters, parameters),
            use_sampler(self.sample_table.create_sampler(samples)),
            use_backend_in_thread(self.backend),
            torch.autocast(self.device.type, self.autocast_dtype, is_autocast_enabled, cache_enabled=False),
        ):
            result = self.forward(module, *args, **kwargs)
        outputs: list[Tensor] = []
        return outputs, split_tensors(result, outputs)

    @contextlib.contextmanager
    def discard_side_effects(self) -> Iterator[None]:
        """Undo what a block does to the device's generator and to batch norm's statistics."""
        generator = get_driver(self.device).generator
        # Unlike `detach`, `data` has a version counter of its own, so that earlier autograd graphs stay valid.
        buffers = [buffer.data for buffer in self.guards.batch_norm_buffers]
        generator_state, values = generator.get_state(), [buffer.clone() for buffer in buffers]
        try:
            yield
        finally:
            generator.set_state(generator_state)
            for buffer, value in zip(buffers, values, strict=True):
                buffer.copy_(value)


def compute_gradients(
    outputs: Sequence[Tensor],
    leaves: Sequence[Tensor],
    grad_outputs: Sequence[Tensor | None],
    create_graph: bool = False,
) -> list[Tensor | None]:
    """The gradient of each leaf, or None. The pass runs in the calling thread, which a capture belongs to."""
    pairs = [(output, grad) for output, grad in zip(outputs, grad_outputs, strict=True) if grad is not None]
    if not pairs:
        return [None] * len(leaves)
    used_outputs, used_grads = zip(*pairs, strict=True)
    differentiable_leaves = [leaf for leaf in leaves if leaf.requires_grad]
    with torch.autograd.set_multithreading_enabled(False), torch.autocast(outputs[0].device.type, enabled=False):
        gradients = iter(
            torch.autograd.grad(
                used_outputs, differentiable_leaves, used_grads, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(gradients) if leaf.requires_grad else None for leaf in leaves]
