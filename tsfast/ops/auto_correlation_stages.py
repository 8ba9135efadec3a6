"""Auto-Correlation, as one call and by stages. Keys and values are truncated or zero-padded to the queries' length."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tsfast import _compat
from tsfast.backends.reference import auto_correlation as reference
from tsfast.backends.reference.precision import get_accumulator_dtype, get_autocast_dtype, upcast_half
from tsfast.backends.reference.sample_lengths import zero_padding
from tsfast.ops.auto_correlation_ops import (
    DelayRule,
    aggregate_delays_op,
    auto_correlation_op,
    lag_scores_op,
    run_stages,
    split_channels,
    top_delays_op,
)
from tsfast.ops.backend import Backend, select_backend
from tsfast.ops.counts import delay_count
from tsfast.ops.validation import (
    check_heads,
    check_lengths,
    require_count,
    require_device,
    require_floats,
    require_indices,
    require_positive,
    require_shape,
)

Granularity = Literal["sample", "head", "channel"]

_GRANULARITIES = get_args(Granularity)
# The time of a FLOP in the small `compose` kernel, relative to a large fp32 matmul and to one on tensor cores
_FP32_FOLD_COST, _TENSOR_CORE_FOLD_COST = 3, 16
_tie_recordings: list[list[int]] = []


class Delays(NamedTuple):
    """Delays in descending order of score, and their weights: [B,K], or [B,H,K] per head, or [B,H,E,K] per channel.

    Delays are circular, so d and d - `length` are the same. In a padded batch, each sample's own length takes the
    place of `length`, and the slots that a sample does not use have delay 0 and weight 0.
    """

    delays: Tensor
    weights: Tensor
    length: int


def require_granularity(granularity: str) -> None:
    if granularity not in _GRANULARITIES:
        raise ValueError(f"granularity must be 'sample', 'head' or 'channel', got {granularity!r}")


def truncate_time(x: Tensor, length: int) -> Tensor:
    if torch.compiler.is_compiling():
        return x.narrow(1, 0, min(x.shape[1], length))
    return x[:, :length] if x.shape[1] > length else x


def has_min_length(x: Tensor, length: int) -> bool:
    """Whether `x` needs no padding to `length`. In a compiled graph, that must hold for all sizes that it accepts."""
    is_long_enough = x.shape[1] >= length
    return _compat.is_statically_true(is_long_enough) if torch.compiler.is_compiling() else bool(is_long_enough)


def should_fold_weights(x: Tensor, weight: Tensor) -> bool:
    """Whether to fold another weight into this [O,C] one, which takes as many FLOPs as projecting C rows of `x`."""
    output_count, channel_count = weight.shape
    if output_count < channel_count or _compat.is_tracing():
        return bool(output_count >= channel_count)
    rows_per_channel = x.shape[0] * x.shape[1] / channel_count
    if 1 < rows_per_channel <= _TENSOR_CORE_FOLD_COST and select_backend(x) == "triton":
        is_fp32 = x.dtype == torch.float32 and get_autocast_dtype(x) is None
        return is_fp32 and rows_per_channel > _FP32_FOLD_COST and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return rows_per_channel > 1


def _select_backend(x: Tensor) -> Backend:
    return select_backend(x) if x.shape[0] else "reference"  # only the reference accepts an empty batch


def lag_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[B,L]: R(d) = sum over t of queries[t+d] * keys[t], circular in time and averaged over heads and channels."""
    q, k = check_heads(queries, keys)
    length = q.shape[1]
    return lag_scores_op.run_on(_select_backend(q), q.flatten(2), truncate_time(k, length).flatten(2), length)


def top_delays(queries: Tensor, keys: Tensor, count: int, *, shared: bool = False) -> Delays:
    """The `count` best lags of each sample, or of the batch's mean scores if `shared`. The shortest wins a tie.

    The weights are the softmax of each sample's own scores at those lags, and carry the gradient.
    """
    q, k = check_heads(queries, keys)
    length = q.shape[1]
    require_count(count, length)
    q, k = q.flatten(2), truncate_time(k, length).flatten(2)
    weights, delays = top_delays_op.run_on(_select_backend(q), q, k, length, count, shared)
    return Delays(delays, weights, length)


def aggregate_delays(values: Tensor, delays: Tensor, weights: Tensor, length: int | None = None) -> Tensor:
    """[B,length,H,D]: out[t] = sum over i of weights[i] * values[(t + delays[i]) mod length].

    `delays` and `weights` are [B,K], or [B,H,K] per head, or [B,H,D,K] per channel. `length` defaults to the values'.
    """
    require_floats("values", values, "BSHD")
    batch_size, value_count, head_count, head_dim = values.shape
    length = value_count if length is None else length
    require_positive("length", length)
    group_axes = {3: "H", 4: "HD"}.get(delays.dim(), "")
    axes, group_shape = f"B{group_axes}K", values.shape[2 : 2 + len(group_axes)]
    require_shape("delays", delays, axes, (batch_size, *group_shape, None))
    require_indices("delays", delays)
    require_floats("weights", weights, axes)
    require_shape("weights", weights, axes, tuple(delays.shape))
    require_device("delays", delays, "values", values)
    require_device("weights", weights, "values", values)
    delays, weights = (x.unsqueeze(1).flatten(1, -2) for x in (delays, weights.to(get_accumulator_dtype(values))))
    v = split_channels(truncate_time(values, length), delays.shape[1])
    output = aggregate_delays_op.run_on(_select_backend(v), v, delays, weights, length)
    return output.view(batch_size, length, head_count, head_dim)


def _has_short_inverse(rule: DelayRule) -> bool:
    return rule.short_inverse and rule.length % 2 == 1


def _compute_adjusted_scores(rule: DelayRule, lag_bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
    """[B*G,lags]: the scores of q and k [B,rows,C] after the short inverse FFT and `lag_bias`."""
    q, k = reference.to_series(q, rule.group_count), reference.to_series(k, rule.group_count)
    scores = lag_scores_op.run_on(_select_backend(q), q, k, rule.length)
    if _has_short_inverse(rule) and q.shape[0]:  # the spectrum of an odd number of lags, read as that of one fewer
        scores = torch.fft.irfft(torch.fft.rfft(scores))
    if lag_bias is None:
        return scores
    return (torch.unflatten(scores, 0, (-1, rule.group_count)) + lag_bias.to(scores.dtype).unsqueeze(-2)).flatten(0, 1)


def _select_adjusted_delays(
    rule: DelayRule, lag_bias: Tensor | None, q: Tensor, k: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    """A replacement for `top_delays_op`. The short inverse mixes all lags, so every lag needs a gradient."""
    scores = _compute_adjusted_scores(rule, lag_bias, q, k)
    delays = reference.select_lags(scores, rule.count, rule.shared)
    return reference.compute_weights(scores, delays), delays


def correlate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rule: DelayRule,
    lag_bias: Tensor | None = None,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> tuple[Tensor, Delays]:
    """The whole operator, on checked [B,rows,...] inputs with at most `rule.length` rows. Delays are [B*G,K].

    `lag_bias` [B,lags] is added to the scores before the delays are selected. It does not apply to padded batches.
    """
    is_padded = lengths is not None or key_lengths is not None
    if is_padded and rule.short_inverse:
        raise ValueError("short_inverse must be False with lengths or key_lengths")
    backend, args = _select_backend(q), (q, k, v, lengths, key_lengths, rule)
    if _has_short_inverse(rule) or lag_bias is not None:
        select_delays = functools.partial(_select_adjusted_delays, rule, lag_bias)
        aggregate = functools.partial(aggregate_delays_op.run_on, backend)
        output, weights, delays = run_stages(select_delays, aggregate, *args)
    else:
        output, weights, delays = auto_correlation_op.run_on(backend, *args)
    for tie_counts in () if is_padded else _tie_recordings:
        tie_counts.append(_count_ties(q, k, rule, lag_bias))
    return output, Delays(delays, weights, rule.length)


@torch.no_grad()
def _count_ties(q: Tensor, k: Tensor, rule: DelayRule, lag_bias: Tensor | None) -> int:
    scores = _compute_adjusted_scores(rule, lag_bias, q.flatten(2), k.flatten(2))
    top_lags, is_tied = reference.rank_lags(scores, rule.count, rule.shared)
    return int((is_tied.sum(1) > is_tied.gather(1, top_lags).sum(1)).sum())


@contextmanager
def record_ties() -> Iterator[list[int]]:
    """For each eager call without `lengths` inside the block, how many selections had more tied lags than slots."""
    tie_counts: list[int] = []
    _tie_recordings.append(tie_counts)
    try:
        yield tie_counts
    finally:
        _tie_recordings[:] = [other for other in _tie_recordings if other is not tie_counts]


def check_sample_lengths(
    queries: Tensor, keys: Tensor, lengths: Tensor | None, key_lengths: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    return (
        None if lengths is None else check_lengths("lengths", lengths, queries),
        None if key_lengths is None else check_lengths("key_lengths", key_lengths, keys),
    )


def auto_correlation(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    factor: float = 1,
    *,
    shared: bool = False,
    short_inverse: bool = False,
    granularity: Granularity = "sample",
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> tuple[Tensor, Delays]:
    """Autoformer's operator: `top_delays`, then `aggregate_delays`. Returns the [B,L,H,D] output and the delays.

    Args:
        shared: select one set of delays for the batch, as the authors do in training.
        short_inverse: reproduce the code bases whose inverse FFT has L-1 points at odd L.
        granularity: select delays for each "sample", "head" or "channel". The last needs D = E.
        lengths: [B], the number of valid queries in each sample of a padded batch. Each sample gets the result that it
            would get alone. Padding may hold anything, and gets zeros in the output and in the gradients.
        key_lengths: [B], the number of valid keys and values. It defaults to `lengths`.
    """
    q, k, v = check_heads(queries, keys, values)
    lengths, key_lengths = check_sample_lengths(q, k, lengths, key_lengths)
    require_granularity(granularity)
    if shared and (granularity != "sample" or lengths is not None or key_lengths is not None):
        raise ValueError("shared must be False with lengths, key_lengths or a granularity other than 'sample'")
    batch_size, length, head_count, head_dim = q.shape
    if granularity == "channel" and v.shape[3] != head_dim:
        raise ValueError(f"granularity 'channel' needs values with D = E = {head_dim}, got D = {v.shape[3]}")
    group_count = 1 if granularity == "sample" else head_count if granularity == "head" else head_count * head_dim
    rule = DelayRule(length, delay_count(length, factor), shared, short_inverse, False, group_count, factor)
    k, v = truncate_time(k, length), truncate_time(v, length)
    output, selection = correlate(q, k, v, rule, None, lengths, key_lengths)
    if granularity != "sample":
        group_shape = (head_count,) if granularity == "head" else (head_count, head_dim)
        shape = (batch_size, *group_shape, rule.count)
        selection = Delays(selection.delays.view(shape), selection.weights.view(shape), length)
    return output if output.dtype == values.dtype else output.to(values.dtype), selection


def correlation_map(
    queries: Tensor,
    keys: Tensor,
    *,
    short_inverse: bool = False,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """[B,L,H,E]: the authors' map, the correlation of each channel at each lag, in fp32 or wider."""
    q, k = check_heads(queries, keys)
    lengths, key_lengths = check_sample_lengths(q, k, lengths, key_lengths)
    length = q.shape[1]
    k = zero_padding(truncate_time(k, length), reference.get_valid_key_counts(lengths, key_lengths))
    if lengths is None:
        return correlate_channels(q, k, length, short_inverse=short_inverse)
    if short_inverse:
        raise ValueError("short_inverse must be False with lengths")
    # With two periods of each sample's queries, no lag below its length wraps around.
    steps = torch.arange(2 * length, device=q.device) % reference.get_periods(lengths, length)[:, None]
    periodic_q = q.gather(1, steps[..., None, None].expand(-1, -1, *q.shape[2:]))
    return zero_padding(correlate_channels(periodic_q, k, 2 * length)[:, :length], lengths)


def correlate_channels(q: Tensor, k: Tensor, length: int, *, short_inverse: bool = False) -> Tensor:
    if not q.shape[0]:  # the FFT rejects an empty batch
        lag_count = length - length % 2 if short_inverse else length
        return (upcast_half(q[:, :1]) * k[:, :1]).repeat(1, lag_count, 1, 1)
    spectrum = torch.fft.rfft(upcast_half(q), n=length, dim=1) * torch.fft.rfft(upcast_half(k), n=length, dim=1).conj()
    return torch.fft.irfft(spectrum, n=None if short_inverse else length, dim=1)
