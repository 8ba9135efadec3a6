"""Lengths, masks and scales as users give them to attention, converted to the arguments of its ops."""

import torch
from torch import Tensor

from tsfast.backends.reference.precision import get_accumulator_dtype
from tsfast.backends.reference.prob_attention import replace_empty_slots
from tsfast.backends.reference.prob_attention import zero_padding as zero_padding
from tsfast.ops.validation import check_lengths, get_padding_mask, require_device

FILLS = ("sum", "mean")


def check_attention_lengths(
    q: Tensor, k: Tensor, lengths: Tensor | None, key_lengths: Tensor | None, causal: bool = False
) -> tuple[Tensor | None, Tensor | None]:
    """Both as int64. `key_lengths` defaults to `lengths` if `q` and `k` have one length."""
    if causal and key_lengths is not None and key_lengths is not lengths:
        raise ValueError("causal attention takes lengths for both queries and keys, so key_lengths must be None")
    lengths = None if lengths is None else check_lengths("lengths", lengths, q)
    if key_lengths is not None:
        return lengths, check_lengths("key_lengths", key_lengths, k)
    return lengths, lengths if lengths is not None and q.shape[1] == k.shape[1] else None


def get_softmax_scale(scale: float | None, head_dim: int) -> float:
    return scale or int(head_dim) ** -0.5  # the authors read 0 as "not set"


def split_scale(q: Tensor, scale: float | Tensor | None, lengths: Tensor | None) -> tuple[Tensor, float]:
    """The queries and a constant scale. A tensor `scale` is multiplied into the queries, so that it gets a gradient."""
    if not isinstance(scale, Tensor):
        return q, get_softmax_scale(scale, q.shape[3])
    if scale.numel() != 1:
        raise ValueError(f"scale must have one element, got shape {list(scale.shape)}")
    return zero_padding(q, lengths) * scale.reshape(()), 1.0


def check_bias(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """`bias` with four axes, each of size 1 or that of [B,H,L,S]."""
    if not isinstance(bias, Tensor) or not (bias.is_floating_point() or bias.dtype == torch.bool):
        found = bias.dtype if isinstance(bias, Tensor) else type(bias).__name__
        raise TypeError(f"bias must be a boolean or floating-point tensor, got {found}")
    require_device("bias", bias, "queries", q)
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    sizes = zip(reversed(bias.shape), reversed(shape), strict=False)
    if bias.dim() > 4 or any(size != 1 and size != expected for size, expected in sizes):
        raise ValueError(f"bias must broadcast to [B, H, L, S] = {list(shape)}, got {list(bias.shape)}")
    return bias[(None,) * (4 - bias.dim())]


def gather_bias(bias: Tensor, active: Tensor, k: Tensor, lengths: Tensor | None) -> Tensor:
    """[B,H,u,S]: the active rows of a checked `bias`, as an additive mask."""
    if bias.shape[2] > 1:
        samples = torch.arange(bias.shape[0], device=bias.device).view(-1, 1, 1)
        heads = torch.arange(bias.shape[1], device=bias.device).view(-1, 1)
        bias = bias[samples, heads, replace_empty_slots(active, lengths, 0).clamp(0, bias.shape[2] - 1)]
    if bias.dtype == torch.bool:
        bias = k.new_zeros(bias.shape).masked_fill(~bias, -torch.inf)
    return bias.expand(*active.shape, k.shape[1])


def find_visible_keys(
    bias: Tensor, key_count: int, causal: bool, lengths: Tensor | None, key_lengths: Tensor | None
) -> Tensor:
    """Broadcastable to [B,H,S]: the keys that some query may attend to. -inf and `finfo.min` mask a key."""
    is_visible = bias if bias.dtype == torch.bool else ~(bias <= torch.finfo(bias.dtype).min)
    is_visible = is_visible.expand(-1, -1, -1, key_count)
    if is_visible.shape[2] > 1:
        is_visible = is_visible.tril() if causal else is_visible
        if lengths is not None:
            is_visible = is_visible & ~get_padding_mask(lengths, is_visible.shape[2])[:, None, :, None]
    is_visible = is_visible.any(2)
    return is_visible if key_lengths is None else is_visible & ~get_padding_mask(key_lengths, key_count)[:, None]


def require_fill(fill: str | None) -> None:
    if fill is not None and fill not in FILLS:
        raise ValueError(f"fill must be None or one of {', '.join(FILLS)}, got {fill!r}")


def get_fill_weights(q: Tensor, fill: str | None, causal: bool, visible_keys: Tensor | None = None) -> Tensor | None:
    """[B,H,L]: the factors for the running or total sums of the values, or None for the op's own defaults."""
    require_fill(fill)
    is_sum = causal if fill is None else fill == "sum"
    if is_sum == bool(causal) and (is_sum or visible_keys is None):
        return None
    dtype = get_accumulator_dtype(q)
    if is_sum:
        counts = q.new_ones((), dtype=dtype)
    elif visible_keys is None:
        counts = torch.arange(1, q.shape[1] + 1, dtype=dtype, device=q.device)
    else:
        counts = (visible_keys.cumsum(2) if causal else visible_keys.sum(2, keepdim=True)).clamp(min=1).to(dtype)
    return counts.reciprocal().expand(q.shape[0], q.shape[2], q.shape[1])
