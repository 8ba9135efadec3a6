"""Auto-Correlation. Time indices wrap at `length`, and a series with fewer rows counts as padded with zeros.

A series is one of the `group_count` groups of channels of one sample. With `lengths` [B], a sample's indices wrap at
its own length, and it has floor(`factor` * ln length) of the `count` delays. `key_lengths` [B] limits keys and values.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.precision import matmul_fp32, upcast_half
from tsfast.backends.reference.sample_lengths import get_row_mask, zero_padding

TIE_TOLERANCE = 1e-6  # relative to the largest finite magnitude of a score


def pad_rows(x: Tensor, length: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, length - x.shape[1]))


def get_valid_key_counts(lengths: Tensor | None, key_lengths: Tensor | None) -> Tensor | None:
    """Keys beyond a sample's own length are truncated."""
    if lengths is None or key_lengths is None:
        return lengths if key_lengths is None else key_lengths
    return torch.minimum(lengths, key_lengths)


def get_periods(lengths: Tensor, length: int, group_count: int = 1) -> Tensor:
    """[B*G]: the index at which each series wraps."""
    return lengths.clamp(1, length)[:, None].expand(-1, group_count).flatten()


def to_series(x: Tensor, group_count: int) -> Tensor:
    """[B,rows,C] as [B*G,rows,C/G]."""
    return x if group_count == 1 else x.unflatten(2, (group_count, -1)).transpose(1, 2).flatten(0, 1)


def _correlate_series(q: Tensor, k: Tensor, length: int, periods: Tensor | int) -> Tensor:
    gram = matmul_fp32(k, pad_rows(q, length).transpose(1, 2))
    query_rows = (torch.arange(k.shape[1], device=k.device)[:, None] + torch.arange(length, device=k.device)) % periods
    return gram.gather(2, query_rows.expand(q.shape[0], -1, -1)).sum(1) / q.shape[2]


def lag_scores(q: Tensor, k: Tensor, length: int) -> Tensor:
    """[B,length]: R(d) = mean over channels of sum_t q[t+d] k[t], for [B,rows,C] inputs."""
    return _correlate_series(q, k, length, length)


def compute_series_scores(
    q: Tensor, k: Tensor, length: int, group_count: int, lengths: Tensor | None, key_lengths: Tensor | None
) -> Tensor:
    """[B*G,length]: the lag scores of each series. Those from its period on are meaningless."""
    q, k = zero_padding(q, lengths), zero_padding(k, get_valid_key_counts(lengths, key_lengths))
    periods = length if lengths is None else get_periods(lengths, length, group_count)[:, None, None]
    return _correlate_series(to_series(q, group_count), to_series(k, group_count), length, periods)


def count_delays(periods: Tensor, factor: float, max_count: int) -> Tensor:
    """floor(factor * ln period), within [1, min(period, max_count)]."""
    logarithms = periods.to(torch.float32 if periods.is_mps else torch.float64).log()  # MPS has no float64
    return torch.minimum((factor * logarithms).long(), periods).clamp(1, max_count)


def rank_lags(scores: Tensor, count: int, shared: bool, counts: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The `count` lags with the highest scores, and a mask of all lags that are tied with the last selected one.

    With `shared` the scores are the batch's means. With `counts`, each row selects only that many lags.
    """
    ranked = (scores.mean(0, keepdim=True) if shared else scores).detach()
    top_scores, top_lags = ranked.topk(count)
    cutoff = top_scores[:, -1:] if counts is None else top_scores.gather(1, counts[:, None] - 1)
    margin = TIE_TOLERANCE * ranked.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    return top_lags, ((ranked - cutoff).abs() <= margin) | (ranked == cutoff)


def select_lags(scores: Tensor, count: int, shared: bool, counts: Tensor | None = None) -> Tensor:
    """[N,count]: the lags with the highest scores, of each row or of the batch. NaN ranks highest.

    Lags that are tied with the last selected one follow the others, shortest first. Slots from `counts` on hold 0.
    """
    (top_lags, is_tied), length = rank_lags(scores, count, shared, counts), scores.shape[1]
    tied_lags = torch.where(is_tied, torch.arange(length, device=scores.device), length)
    shortest_lags = tied_lags.topk(count, largest=False).values
    untied_counts = zero_padding((~is_tied.gather(1, top_lags)).long(), counts).sum(1, keepdim=True)
    tied_slots = torch.arange(count, device=scores.device) - untied_counts
    lags = torch.where(tied_slots < 0, top_lags, shortest_lags.gather(1, tied_slots.clamp(min=0)))
    return zero_padding(lags, counts).expand(scores.shape[0], -1)


def mask_scores(scores: Tensor, counts: Tensor | None) -> Tensor:
    """`scores` [N,M] with -inf in each row's columns from `counts` [N] on."""
    return scores if counts is None else torch.where(get_row_mask(counts, scores), scores, -torch.inf)


def compute_weights(scores: Tensor, delays: Tensor, counts: Tensor | None = None) -> Tensor:
    """[N,K]: the softmax of each row's own scores at its delays. Slots from `counts` on hold 0."""
    return mask_scores(scores.gather(1, delays), counts).softmax(1)


def get_series_limits(
    length: int, count: int, group_count: int, lengths: Tensor | None, factor: float
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The period and the number of delays of each series of a padded batch."""
    if lengths is None:
        return None, None
    periods = get_periods(lengths, length, group_count)
    return periods, count_delays(periods, factor, count)


def top_delays(
    q: Tensor, k: Tensor, length: int, count: int, shared: bool,
    group_count: int = 1, lengths: Tensor | None = None, key_lengths: Tensor | None = None, factor: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(weights, delays), each [B*G,count]."""
    scores = compute_series_scores(q, k, length, group_count, lengths, key_lengths)
    periods, counts = get_series_limits(length, count, group_count, lengths, factor)
    delays = select_lags(mask_scores(scores, periods), count, shared, counts)
    return compute_weights(scores, delays, counts), delays


def reweight_delays(
    delays: Tensor, q: Tensor, k: Tensor, length: int, count: int, shared: bool,
    group_count: int = 1, lengths: Tensor | None = None, key_lengths: Tensor | None = None, factor: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`top_delays` with the selection given, for derivatives that must not repeat it."""
    scores = compute_series_scores(q, k, length, group_count, lengths, key_lengths)
    _, counts = get_series_limits(length, count, group_count, lengths, factor)
    return compute_weights(scores, delays, counts), delays


def aggregate_delays(
    v: Tensor, delays: Tensor, weights: Tensor, length: int,
    lengths: Tensor | None = None, key_lengths: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """out[t] = sum_i weights_i v[t + delays_i], for v [B,S,G,D] and [B,G,K] delays and weights."""
    periods = length if lengths is None else get_periods(lengths, length)[:, None, None, None]
    steps = torch.arange(length, device=v.device)[:, None, None]
    rows = ((steps + delays.transpose(1, 2)[:, None]) % periods)[..., None].expand(-1, -1, -1, -1, v.shape[3])
    values = pad_rows(upcast_half(zero_padding(v, get_valid_key_counts(lengths, key_lengths))), length)
    rolled = values.gather(1, rows.flatten(1, 2)).view(rows.shape)  # [B,L,K,G,D]
    return zero_padding((rolled * weights.transpose(1, 2)[:, None, :, :, None]).sum(2), lengths).to(v.dtype)
