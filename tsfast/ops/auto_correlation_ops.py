"""The ops of Auto-Correlation: one for each stage, and one that runs both stages as a single autograd node."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors, compute_vjp
from tsfast.backends.pytorch import auto_correlation as pytorch
from tsfast.backends.reference import auto_correlation as reference
from tsfast.backends.reference.precision import get_accumulator_dtype
from tsfast.ops.backend import kernels
from tsfast.ops.definition import Implementation, Op, Schema


def _allocate_scores(q: Tensor, k: Tensor, length: int) -> Tensor:
    return q.new_empty(q.shape[0], length, dtype=get_accumulator_dtype(q))


lag_scores_op = Op(
    "lag_scores",
    reference=reference.lag_scores,
    pytorch=Implementation(pytorch.lag_scores, pytorch.lag_scores_backward),
    triton=lambda: Implementation(kernels.auto_correlation.lag_scores, pytorch.lag_scores_backward),
    schema=Schema("(Tensor q, Tensor k, SymInt length) -> Tensor", _allocate_scores),
    is_validated=True,
)


def _allocate_delays(
    q: Tensor, k: Tensor, length: int, count: int, shared: bool, group_count: int, *_: Any
) -> tuple[Tensor, Tensor]:
    shape = (q.shape[0] * group_count, count)
    return q.new_empty(shape, dtype=get_accumulator_dtype(q)), q.new_empty(shape, dtype=torch.int64)


def _differentiate_weights(
    grads: Any, saved_tensors: SavedTensors, needs_input_grad: Any, *args: Any, **_: Any
) -> Gradients:
    delays = saved_tensors[1]
    return compute_vjp(functools.partial(reference.reweight_delays, delays), args, grads, needs_input_grad)


top_delays_op = Op(
    "top_delays",
    reference=reference.top_delays,
    pytorch=Implementation(pytorch.top_delays, pytorch.top_delays_backward),
    triton=lambda: Implementation(
        functools.partial(kernels.auto_correlation.top_delays, tie_tolerance=reference.TIE_TOLERANCE),
        kernels.auto_correlation.top_delays_backward,
    ),
    schema=Schema(
        "(Tensor q, Tensor k, SymInt length, SymInt count, bool shared, SymInt group_count=1, Tensor? lengths=None, "
        "Tensor? key_lengths=None, float factor=1.0) -> (Tensor, Tensor)",
        _allocate_delays,
        result_count=2,
    ),
    reference_backward=_differentiate_weights,
    saved_results=(0, 1),
    is_validated=True,
)


def _allocate_output(v: Tensor, delays: Tensor, weights: Tensor, length: int, *_: Any) -> Tensor:
    return v.new_empty(v.shape[0], length, *v.shape[2:])


aggregate_delays_op = Op(
    "aggregate_delays",
    reference=reference.aggregate_delays,
    pytorch=Implementation(pytorch.aggregate_delays, pytorch.aggregate_delays_backward),
    triton=lambda: Implementation(
        kernels.auto_correlation.aggregate_delays, kernels.auto_correlation.aggregate_delays_backward
    ),
    schema=Schema(
        "(Tensor v, Tensor delays, Tensor weights, SymInt length, Tensor? lengths=None, Tensor? key_lengths=None) "
        "-> Tensor",
        _allocate_output,
    ),
    is_validated=True,
)


class DelayRule(NamedTuple):
    """How delays are selected and applied."""

    length: int
    count: int  # type: ignore[assignment]
    shared: bool  # by the whole batch
    short_inverse: bool = False
    mixed_heads: bool = False  # head h of sample b takes the delays of sample (b H + h) mod B, as in transformers
    group_count: int = 1  # groups of channels that select their own delays
    factor: float = 1.0  # gives each sample of a padded batch its number of delays


class _Call(NamedTuple):
    """The arguments of `auto_correlation_op`, and their conversion to those of its stages. Inputs are [B,rows,...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor | None
    key_lengths: Tensor | None
    rule: DelayRule

    def get_selection_args(self) -> tuple[Any, ...]:
        q, k, _, lengths, key_lengths, rule = self
        options = (rule.group_count, lengths, key_lengths, rule.factor)
        return q.flatten(2), k.flatten(2), rule.length, rule.count, rule.shared, *options

    def get_aggregation_args(self, weights: Tensor, delays: Tensor) -> tuple[Any, ...]:
        _, _, v, lengths, key_lengths, rule = self
        group_count = v.shape[2] if rule.mixed_heads else rule.group_count
        if rule.mixed_heads and group_count > 1:
            delays, weights = delays.repeat(group_count, 1), weights.repeat(group_count, 1)
        shape = (v.shape[0], group_count, delays.shape[1])
        delays, weights = delays.view(*shape), weights.view(*shape)
        return split_channels(v, group_count), delays, weights, rule.length, lengths, key_lengths


def split_channels(x: Tensor, group_count: int) -> Tensor:
    """[B,rows,...] as [B,rows,G,D]. The channels of a group have the same delays."""
    batch_size, row_count, *channel_sizes = x.shape
    return x.reshape(batch_size, row_count, group_count, math.prod(channel_sizes) // group_count)


def run_stages(
    top_delays: Callable[..., Any], aggregate_delays: Callable[..., Tensor], *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """(output, weights, delays) for the arguments of `auto_correlation_op`, from implementations of its stages."""
    call = _Call(*args)
    weights, delays = top_delays(*call.get_selection_args())
    output = aggregate_delays(*call.get_aggregation_args(weights, delays))
    return output.view(call.v.shape[0], call.rule.length, *call.v.shape[2:]), weights, delays


def _differentiate_stages(grads: Any, saved_tensors: SavedTensors, needs_input_grad: Any, *args: Any) -> Gradients:
    _, delays = saved_tensors
    top_delays = functools.partial(reference.reweight_delays, delays)
    run_reference = functools.partial(run_stages, top_delays, reference.aggregate_delays)
    return compute_vjp(run_reference, args, grads, needs_input_grad)


def _combine_stages(selection: Any, aggregation: Any, allocate_gradients: Any = None) -> Implementation[..., Any]:
    """One backend's passes of both stages. `allocate_gradients` lets dk and dv share a tensor if k and v do."""

    def forward(*args: Any) -> tuple[tuple[Tensor, Tensor, Tensor], SavedTensors]:
        output, weights, delays = run_stages(
            lambda *args: selection.forward(*args)[0], lambda *args: aggregation.forward(*args)[0], *args
        )
        return (output.detach(), weights, delays), ()  # autograd forbids in-place changes to a view

    def backward(grads: Any, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool], *args: Any) -> Gradients:
        call, (grad_output, grad_weights, _), (weights, delays) = _Call(*args), grads, saved_tensors
        selection_args, dv = call.get_selection_args(), None
        selection_backward, aggregation_backward = selection.backward, aggregation.backward
        if grad_output is not None:
            values, *aggregation_args = call.get_aggregation_args(weights, delays)
            if allocate_gradients is not None:
                dk_buffer, dv_buffer = allocate_gradients(selection_args[1], values)
                selection_backward = functools.partial(selection_backward, dk_buffer=dk_buffer)
                aggregation_backward = functools.partial(aggregation_backward, dv_buffer=dv_buffer)
            grad_output = split_channels(grad_output, values.shape[2])
            dv, _, dweights = aggregation_backward(grad_output, (), (True, False, True), values, *aggregation_args)
            if call.rule.mixed_heads:
                dweights = dweights.view(values.shape[2], *weights.shape).sum(0)
            dv, dweights = dv.view_as(call.v), dweights.view_as(weights)
            grad_weights = dweights if grad_weights is None else grad_weights + dweights
        dq, dk = selection_backward((grad_weights, None), saved_tensors, needs_input_grad, *selection_args)
        return dq.view_as(call.q), dk.view_as(call.k), dv

    return Implementation(forward, backward)


# One node halves the CPU overhead of two. Traced graphs hold the stages' operators instead.
auto_correlation_op: Op[..., tuple[Tensor, Tensor, Tensor]] = Op(
    "auto_correlation",
    reference=functools.partial(run_stages, reference.top_delays, reference.aggregate_delays),
    pytorch=_combine_stages(
        top_delays_op.get_implementation("pytorch"), aggregate_delays_op.get_implementation("pytorch")
    ),
    triton=lambda: _combine_stages(
        top_delays_op.get_implementation("triton"),
        aggregate_delays_op.get_implementation("triton"),
        kernels.auto_correlation.allocate_packed_gradients,
    ),
    composite=functools.partial(run_stages, top_delays_op, aggregate_delays_op),
    reference_backward=_differentiate_stages,
    saved_results=(1, 2),
    is_validated=True,
)
