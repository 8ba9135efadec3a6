"""`Op`, the one way to define an op: a table of implementations, with dispatch, autograd and tracing around it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

import torch
from torch import Tensor

from tsfast import _compat
from tsfast.backends.derivatives import Gradients, SavedTensors, compute_vjp, needs_reference_backward
from tsfast.backends.reference.precision import get_autocast_dtype, use_autocast_dtype
from tsfast.ops.backend import CONSTANT_TYPES, Backend, are_kernel_operands, handle_kernel_error, select_backend

# backward(grad, saved_tensors, needs_input_grad, *args) returns the gradients of the leading `args`. For an op with
# several results, `grad` is a tuple with None for each result that received no gradient.
type Backward[**P] = Callable[Concatenate[Any, SavedTensors, Sequence[bool], P], Gradients]


@dataclass(frozen=True, slots=True)
class Implementation[**P, R]:
    """Hand-written passes, which run outside autograd.

    `forward` returns the result and the tensors that `backward` needs besides the arguments. An op without a gradient
    has no `backward`. `supports` says whether the passes accept the arguments. `draw_mask` replaces the last argument,
    once they do, by the dropout mask or seed in the form that they take.
    """

    forward: Callable[P, tuple[R, SavedTensors]]
    backward: Backward[P] | None = None
    supports: Callable[P, bool] | None = None
    draw_mask: Callable[P, Tensor | None] | None = None


@dataclass(frozen=True, slots=True)
class Schema:
    """Registers an op in `torch.ops.tsfast`, so that compiled and exported graphs hold it as one node.

    Exported programs store `signature`: it may only gain trailing arguments with defaults. Its outputs are the
    `result_count` results and then the saved tensors, which have one layout on all backends. `fake` allocates them.
    `applies` limits the node to some graphs, by the first argument.
    """

    signature: str
    fake: Callable[..., Any]
    result_count: int = 1
    applies: Callable[[Tensor], bool] | None = None


def requires_gradient(*args: Any) -> bool:
    return torch.is_grad_enabled() and _compat.any_requires_grad(*args)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _pad_gradients(gradients: Gradients, needs_input_grad: Sequence[bool]) -> Gradients:
    """One entry for each element of `needs_input_grad`, with None where it is false."""
    count = len(gradients)
    return tuple([gradients[i] if is_needed and i < count else None for i, is_needed in enumerate(needs_input_grad)])


class Op[**P, R]:
    """One op. All implementations have the positional arguments and the result order of `reference`.

    Args:
        name: of the profiler range `tsfast::name`, the autograd node, and the `torch.ops.tsfast` operator.
        reference: differentiable ATen calls. It also gives second derivatives and batched gradients.
        pytorch, triton: the hand-written passes. `triton` is a lambda, since Triton is imported on first use.
        composite: differentiable code for the calls that the backend's passes do not support, and for graphs without
            the op's `schema`. It defaults to `reference`.
        reference_backward: replaces differentiating `reference`, for an op that must not repeat a selection.
        saved_results: indices of the results that precede the forward pass's own saved tensors.
        unsaved_args: indices of tensor arguments whose values no gradient depends on. The backward pass gets
            uninitialised tensors of the same shape and dtype.
        head_dim_args: indices of the arguments whose last axis is a head dimension, which the kernels limit.
        is_validated: callers have checked devices, dtypes and shapes. Otherwise unusual operands go to `composite`,
            so that PyTorch handles or reports them.
        materializes_grads: the backward pass gets zeros instead of None for a result without a gradient.
    """

    def __init__(
        self,
        name: str,
        *,
        reference: Callable[P, R],
        pytorch: Implementation[P, R] | None = None,
        triton: Callable[[], Implementation[P, R]] | None = None,
        composite: Callable[P, R] | None = None,
        schema: Schema | None = None,
        reference_backward: Backward[P] | None = None,
        saved_results: tuple[int, ...] = (),
        unsaved_args: tuple[int, ...] = (),
        head_dim_args: tuple[int, ...] = (),
        is_validated: bool = False,
        materializes_grads: bool = False,
    ) -> None:
        self.name, self.reference, self.composite, self.schema = name, reference, composite or reference, schema
        self._implementations: dict[Backend, Implementation[P, R] | None] = {"pytorch": pytorch}
        self._load_triton, self._reference_backward = triton, reference_backward
        self._saved_results, self._unsaved_args = saved_results, unsaved_args
        self._head_dim_args, self._is_validated = head_dim_args, is_validated
        self._materializes_grads = materializes_grads
        self._apply = _compat.create_autograd_function(name, self._forward_eagerly, self._backward_eagerly)
        if schema is not None:
            self._register_operators(schema)
        OPS[name] = self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.run_on(self._select_backend(args), *args, **kwargs)

    def run_on(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run on a backend that the caller has selected, such as one for all stages of an operator."""
        x: Any = args[0]
        if backend == "reference":
            return self.reference(*args, **kwargs)
        # The dispatcher costs about as much as a small kernel, so only calls without real data go through it.
        if _compat.is_symbolic(x):
            if self.schema is None or not (self.schema.applies is None or self.schema.applies(x)):
                return self.composite(*args, **kwargs)
            outputs, result_count = self._forward_operator(*args), self.schema.result_count
            results: Any = tuple(outputs[:result_count]) if isinstance(outputs, tuple | list) else (outputs,)
            return results[0] if result_count == 1 else results
        try:
            implementation = self.find_implementation(backend, args)
            if implementation is None:
                return self.composite(*args, **kwargs)
            draw_mask = implementation.draw_mask
            pass_args = args if draw_mask is None else (*args[:-1], draw_mask(*args, **kwargs))
            if implementation.backward is not None and requires_gradient(*args):
                return self._apply(*pass_args, implementation)
            return self.run_pass(self.name, implementation.forward, pass_args)[0]
        except RuntimeError as error:
            handle_kernel_error(backend, error, x.device)
        return self.run_on("pytorch", *args, **kwargs)

    def is_supported(self, backend: Backend, args: Any) -> bool:
        """Whether a call would run the backend's hand-written passes."""
        try:
            return not _compat.is_symbolic(args[0]) and self.find_implementation(backend, args) is not None
        except RuntimeError as error:
            handle_kernel_error(backend, error, args[0].device)
        return False

    def get_implementation(self, backend: Backend) -> Implementation[P, R] | None:
        if backend not in self._implementations:
            self._implementations[backend] = self._load_triton() if backend == "triton" and self._load_triton else None
        return self._implementations[backend]

    def find_implementation(self, backend: Backend, args: Any) -> Implementation[P, R] | None:
        """The backend's hand-written passes, if it has any that accept `args`."""
        implementation: Any = self.get_implementation(backend)
        if implementation is None or (backend == "triton" and not self._is_validated and not are_kernel_operands(args)):
            return None
        return implementation if implementation.supports is None or implementation.supports(*args) else None

    def run_pass(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Every hand-written pass runs through here."""
        if not _compat.is_profiler_enabled():
            return function(*args)
        with torch.profiler.record_function(f"tsfast::{name}"):
            return function(*args)

    def _select_backend(self, args: Any) -> Backend:
        if not self._head_dim_args:
            return select_backend(args[0])
        return select_backend(args[0], max([args[index].shape[-1] for index in self._head_dim_args]))

    def _save_context(self, ctx: Any, args: Sequence[Any], result: Any, saved_tensors: SavedTensors) -> None:
        tensors: list[Tensor | None] = [None] * len(args)
        constants = ctx.constants = list(args)
        for index, x in enumerate(args):
            if type(x) not in CONSTANT_TYPES and isinstance(x, Tensor):
                tensors[index], constants[index] = x, None
        for index in self._unsaved_args:
            if index < len(tensors) and (x := tensors[index]) is not None:
                tensors[index] = x.new_empty_strided(x.shape, (0,) * x.dim())
        for index in self._saved_results:
            tensors.append(_as_tuple(result)[index])
        ctx.save_for_backward(*tensors, *saved_tensors)
        ctx.set_materialize_grads(self._materializes_grads)
        ctx.has_single_result = not isinstance(result, tuple)
        ctx.autocast_dtype = get_autocast_dtype(args[0])

    def _forward_eagerly(self, ctx: Any, *args_and_implementation: Any) -> Any:
        *args, implementation = args_and_implementation
        result, saved_tensors = self.run_pass(self.name, implementation.forward, args)
        self._save_context(ctx, args, result, saved_tensors)
        ctx.run_backward = implementation.backward  # the selected backend may change before the backward pass
        return result

    def _backward_eagerly(self, ctx: Any, *grads: Tensor | None) -> Gradients:
        return self._compute_gradients(ctx, grads, ctx.run_backward)

    def _compute_gradients(self, ctx: Any, grads: Gradients, backward: Callable[..., Gradients]) -> Gradients:
        if grads[0] is None and all(grad is None for grad in grads):
            return _pad_gradients((), ctx.needs_input_grad)
        saved, arg_count = ctx.saved_tensors, len(ctx.constants)
        args = [constant if saved[index] is None else saved[index] for index, constant in enumerate(ctx.constants)]
        needs_input_grad = (*ctx.needs_input_grad, *[False] * arg_count)[:arg_count]
        backward_args = (grads[0] if ctx.has_single_result else grads, saved[arg_count:], needs_input_grad, *args)
        with use_autocast_dtype(ctx.autocast_dtype, args[0]):
            if not needs_reference_backward(*grads):
                try:
                    gradients = self.run_pass(f"{self.name}_backward", backward, backward_args)
                    return _pad_gradients(gradients, ctx.needs_input_grad)
                except RuntimeError as error:
                    handle_kernel_error("triton", error, args[0].device)
            reference_backward: Any = self._reference_backward
            if reference_backward is None:
                gradients = compute_vjp(self.reference, args, grads, needs_input_grad)
            else:
                gradients = reference_backward(*backward_args)
        return _pad_gradients(gradients, ctx.needs_input_grad)

    def _register_operators(self, schema: Schema) -> None:
        """Define `torch.ops.tsfast.<name>` and, from the same arguments, `<name>_backward`."""
        defaults = [parameter.default for parameter in inspect.signature(self.reference).parameters.values()]

        def fill_defaults(args: Sequence[Any]) -> tuple[Any, ...]:
            """The dispatcher omits trailing arguments that equal their defaults."""
            return *args, *defaults[len(args) :]

        def run_pass_in_graph(args: Sequence[Any], run: Callable[[Any], Any]) -> Any:
            """A graph node has promised saved tensors, which the reference does not return."""
            if self._select_backend(args) == "triton" and (kernels := self.find_implementation("triton", args)):
                try:
                    return run(kernels)
                except RuntimeError as error:
                    handle_kernel_error("triton", error, args[0].device)
            return run(self.get_implementation("pytorch"))

        def run_forward(*args: Any) -> Any:
            args = fill_defaults(args)
            result, saved_tensors = run_pass_in_graph(args, lambda implementation: implementation.forward(*args))
            outputs = (*_as_tuple(result), *saved_tensors)
            return outputs[0] if len(outputs) == 1 else outputs

        def run_backward(grads: Any, saved_tensors: Any, needs_input_grad: Any, *args: Any) -> list[Tensor]:
            args, grad = fill_defaults(args), grads[0] if schema.result_count == 1 else tuple(grads)
            gradients = run_pass_in_graph(
                args, lambda implementation: implementation.backward(grad, saved_tensors, needs_input_grad, *args)
            )
            return _as_fresh_gradients(_pad_gradients(gradients, needs_input_grad), needs_input_grad, args, grads)

        def allocate_gradients(grads: Any, saved_tensors: Any, needs_input_grad: Any, *args: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for x, is_needed in zip(args, needs_input_grad, strict=False) if is_needed]

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            outputs = _as_tuple(output)
            results, saved_tensors = outputs[: schema.result_count], outputs[schema.result_count :]
            self._save_context(ctx, inputs, results[0] if len(results) == 1 else results, saved_tensors)
            ctx.mark_non_differentiable(*[x for x in saved_tensors if x is not None])

        def call_backward_operator(grad: Any, saved_tensors: Any, needs_input_grad: Any, *args: Any) -> Gradients:
            grads = list(_as_tuple(grad))
            gradients = iter(backward_operator(grads, list(saved_tensors), list(needs_input_grad), *args))
            return tuple(next(gradients) if is_needed else None for is_needed in needs_input_grad)

        name = f"tsfast::{self.name}"
        forward_operator = torch.library.custom_op(name, run_forward, mutates_args=(), schema=schema.signature)
        forward_operator.register_fake(lambda *args: schema.fake(*fill_defaults(args)))
        self._forward_operator = getattr(torch.ops.tsfast, self.name).default
        pytorch = self.get_implementation("pytorch")
        if pytorch is None:
            raise ValueError(f"op {self.name} has a schema, so it needs a pytorch implementation")
        if pytorch.backward is not None:
            parameters = schema.signature[1 : schema.signature.index(") ->")]
            signature = f"(Tensor?[] grads, Tensor?[] saved_tensors, bool[] needs_input_grad, {parameters}) -> Tensor[]"
            backward_operator = torch.library.custom_op(
                f"{name}_backward", run_backward, mutates_args=(), schema=signature
            )
            backward_operator.register_fake(allocate_gradients)
            forward_operator.register_autograd(
                lambda ctx, *grads: self._compute_gradients(ctx, grads[: schema.result_count], call_backward_operator),
                setup_context=setup_context,
            )


def _as_fresh_gradients(
    gradients: Gradients, needs_input_grad: Sequence[bool], args: Sequence[Any], grads: Gradients
) -> list[Tensor]:
    """The needed gradients as a custom operator must return them: contiguous, and aliasing no other tensor."""
    addresses = {grad.untyped_storage().data_ptr() for grad in grads if grad is not None}
    results = []
    for gradient, is_needed, x in zip(gradients, needs_input_grad, args, strict=True):
        if is_needed:
            gradient = x.new_zeros(x.shape) if gradient is None else gradient.sum_to_size(x.shape).to(x.dtype)
            is_fresh = gradient.is_contiguous() and gradient.untyped_storage().data_ptr() not in addresses
            if not is_fresh or gradient.storage_offset():
                gradient = gradient.clone(memory_format=torch.contiguous_format)
            addresses.add(gradient.untyped_storage().data_ptr())
            results.append(gradient)
    return results


OPS: dict[str, Op[..., Any]] = {}  # every op by name, for tests and profiles
