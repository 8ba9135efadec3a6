"""The forward and backward graphs of one call signature, and their static tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import _compat
from tsfast.cuda_graphs.conditions import NotReplayableError
from tsfast.cuda_graphs.driver import get_driver
from tsfast.cuda_graphs.eager import EagerCall, compute_gradients
from tsfast.cuda_graphs.observer import get_storage_address

type GradientMask = tuple[bool, ...]  # for each output, whether the backward pass gets a gradient for it

# Some of PyTorch's backward kernels add with atomics, so two eager calls differ by rounding too. A fault of a capture,
# such as a stale tensor or other random numbers, gives a relative error near 1.
_FULL_PRECISION_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 3e-2


class ReplayMismatchError(RuntimeError):
    """The first replay differs from an eager call."""


def _find_ancestor_edges(outputs: Sequence[Tensor]) -> set[tuple[Any, int]]:
    """The autograd edges below `outputs`, as (node, output index)."""
    edges: set[tuple[Any, int]] = set()
    pending = [output.grad_fn for output in outputs if output.grad_fn is not None]
    visited = set(pending)
    while pending:
        for node, index in pending.pop().next_functions:
            edges.add((node, index))
            if node is not None and node not in visited:
                visited.add(node)
                pending.append(node)
    return edges


def _is_ancestor(x: Tensor, edges: set[tuple[Any, int]]) -> bool:
    edge = torch.autograd.graph.get_gradient_edge(x)
    return (edge.node, edge.output_nr) in edges


def _check_results_match(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """A gradient that is zero in theory holds rounding noise, so the largest tensor bounds the scale from below."""
    if not expected:
        return

    def compute_norm(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x.nan_to_num(0, 0, 0), dtype=torch.promote_types(x.dtype, torch.float64))

    pairs = [
        (x, y) if y.is_floating_point() or y.is_complex() else (x.double(), y.double())
        for x, y in zip(actual, expected, strict=True)
    ]
    errors = torch.stack([compute_norm(x - y) for x, y in pairs])
    norms = torch.stack([compute_norm(y) for _, y in pairs])
    is_equally_finite = torch.stack([x.isfinite().all() == y.isfinite().all() for x, y in pairs])
    if not (is_equally_finite & (errors <= tolerance * norms.clamp(min=tolerance * norms.max()))).all():
        raise ReplayMismatchError("the first replay differs from an eager call")


class Capture:
    """Constructing it runs the call eagerly, captures it, and compares the first replay, all without side effects."""

    def __init__(
        self, module: nn.Module, call: EagerCall, inputs: Sequence[Tensor], mask: GradientMask | None, pool_owner: Any
    ) -> None:
        self.call, self.driver = call, get_driver(call.device)
        is_grad_enabled = torch.is_grad_enabled()
        # Static tensors that were created in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            self.static_inputs = [x.detach().clone() for x in inputs]
            self._static_samples = call.sample_table.allocate_device_buffer()
            samples = call.sample_table.draw_samples(torch.Generator())
            if samples is not None:
                self._static_samples.copy_(samples)
            self._requires_grad = [x.requires_grad and is_grad_enabled for x in inputs]
            with call.discard_side_effects():
                expected_outputs, expected_grads = self._run_eagerly(module, mask)
            memory_before = self.driver.release_cached_memory()
            self._capture_graphs(module, pool_owner)
            with call.discard_side_effects(), torch.no_grad():
                self._verify_replay(expected_outputs, expected_grads)
            del expected_outputs, expected_grads
            memory = self.driver.release_cached_memory()
        if 2 * (memory.reserved_bytes - memory_before.reserved_bytes) > memory.free_bytes:
            raise NotReplayableError("its graphs would leave too little memory for an eager call")

    def _create_leaves(self) -> tuple[list[Tensor], list[Tensor]]:
        """Aliases of the inputs and parameters: a parameter's own `AccumulateGrad` node belongs to another stream."""
        inputs = [
            x.detach().requires_grad_(flag) for x, flag in zip(self.static_inputs, self._requires_grad, strict=True)
        ]
        return inputs, [nn.Parameter(parameter.detach()) for parameter in self.call.parameters]

    def _run_eagerly(self, module: nn.Module, mask: GradientMask | None) -> tuple[list[Tensor], list[Tensor]]:
        """Learn the structure of the autograd graph, and return the outputs and gradients that replay must give."""
        inputs, parameters = self._create_leaves()
        leaves, saved_addresses = [*inputs, *parameters], set()

        def record_saved_tensor(x: Tensor) -> Tensor:
            saved_addresses.add(get_storage_address(x))
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda x: x):
            outputs, self.output_template = self.call.run(module, inputs, parameters, self._static_samples)
        guards = self.call.guards
        addresses = [get_storage_address(x) for x in outputs if x.numel()]
        other_addresses = {get_storage_address(x) for x in (*inputs, *guards.tensors)}
        if len(set(addresses) - other_addresses) < len(addresses):
            raise NotReplayableError("an output shares memory with an input, a parameter or another output")
        edges = _find_ancestor_edges(outputs)
        if any(output.requires_grad and _is_ancestor(output, edges) for output in outputs):
            raise NotReplayableError("an output is computed from another output")

        # Unused tensors stay out of the autograd node, where DistributedDataParallel would take them for used.
        self.leaf_indices = [index for index, x in enumerate(leaves) if x.requires_grad and _is_ancestor(x, edges)]
        saved_addresses -= {get_storage_address(buffer) for buffer in guards.batch_norm_buffers}
        self.saved_tensors = [x for x in guards.tensors if get_storage_address(x) in saved_addresses]
        self.is_differentiable = tuple(output.requires_grad for output in outputs)
        self.gradient_mask = self.is_differentiable if mask is None else mask
        self._static_grad_outputs = [
            torch.empty_like(output).uniform_(-1, 1, generator=torch.Generator(output.device)) if has_grad else None
            for output, has_grad in zip(outputs, self.gradient_mask, strict=True)
        ]
        gradients = compute_gradients(outputs, leaves, self._static_grad_outputs)
        return [output.detach().clone() for output in outputs], [grad for grad in gradients if grad is not None]

    def _capture_graphs(self, module: nn.Module, pool_owner: Any) -> None:
        inputs, parameters = self._create_leaves()
        with self.driver.capture_graph(pool_owner) as self.forward_graph:
            outputs, _ = self.call.run(module, inputs, parameters, self._static_samples)
        self._static_outputs = [output.detach() for output in outputs]
        self._static_grads: list[Tensor] = []
        if not any(self.gradient_mask):
            return
        leaves = [(*inputs, *parameters)[index] for index in self.leaf_indices]
        with self.driver.capture_graph(self.forward_graph) as self._backward_graph:
            gradients = compute_gradients(outputs, leaves, self._static_grad_outputs)
            # Dense gradients are copied by one kernel for all, and autograd then adopts the copies.
            self._static_grads = [grad.contiguous() for grad in gradients if grad is not None]
        self._has_gradient = [grad is not None for grad in gradients]

    def _verify_replay(self, expected_outputs: list[Tensor], expected_grads: list[Tensor]) -> None:
        tensors = (*self.static_inputs, *self.call.guards.tensors)
        has_halves = self.call.autocast_dtype or any(x.is_floating_point() and x.itemsize < 4 for x in tensors)
        tolerance = _HALF_PRECISION_TOLERANCE if has_halves else _FULL_PRECISION_TOLERANCE
        self.forward_graph.replay()
        _check_results_match(self._static_outputs, expected_outputs, tolerance)
        if self._static_grads:
            self._backward_graph.replay()
            _check_results_match(self._static_grads, expected_grads, tolerance)

    def replay_forward(self, inputs: Sequence[Tensor], samples: Tensor | None) -> list[Tensor]:
        """Fresh outputs. The caller has disabled gradients."""
        _compat.copy_tensors(self.static_inputs, inputs)
        if samples is not None:
            self._static_samples.copy_(samples, non_blocking=True)
        self.forward_graph.replay()
        return [output.clone() for output in self._static_outputs]

    def replay_backward(self, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Fresh gradients of the leaves at `leaf_indices`. It overwrites the forward graph's activations."""
        for static_grad, grad in zip(self._static_grad_outputs, grad_outputs, strict=True):
            if static_grad is not None and grad is not None:
                static_grad.copy_(grad)
        self._backward_graph.replay()
        gradients = iter(_compat.clone_tensors(self._static_grads))
        return [next(gradients) if has_gradient else None for has_gradient in self._has_gradient]
