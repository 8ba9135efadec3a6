"""The four projections that wrap an attention operator."""

import math

import torch
from torch import Tensor, nn

from tsfast.nn import children
from tsfast.nn.padding import fill_padding
from tsfast.ops.validation import require_floats, require_positive, require_shape


class ProjectedAttention(nn.Module):
    """Holds the projections under the authors' parameter names."""

    def __init__(self, d_model: int, n_heads: int, d_keys: int | None, d_values: int | None) -> None:
        super().__init__()
        require_positive("n_heads", n_heads)
        d_keys, d_values = d_keys or d_model // n_heads, d_values or d_model // n_heads
        if not d_keys or not d_values:
            raise ValueError(f"d_model must be at least n_heads ({n_heads}), got {d_model}")
        self.query_projection = nn.Linear(d_model, d_keys * n_heads)
        self.key_projection = nn.Linear(d_model, d_keys * n_heads)
        self.value_projection = nn.Linear(d_model, d_values * n_heads)
        self.out_projection = nn.Linear(d_values * n_heads, d_model)
        self.n_heads = n_heads

    def check_inputs(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        require_floats("queries", queries, "BLC")
        if keys is not queries or values is not queries:
            require_shape("keys", keys, "BSC", (queries.shape[0], None, None))
            require_shape("values", values, "BSC", (queries.shape[0], keys.shape[1], None))

    def zero_input_padding(
        self, queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor | None, key_lengths: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Zero the padding, since NaN there would reach the projections' gradients. Identical inputs stay identical."""
        q = fill_padding(queries, lengths)
        k = q if keys is queries and key_lengths is lengths else fill_padding(keys, key_lengths, name="key_lengths")
        return q, k, k if values is keys else fill_padding(values, key_lengths, name="key_lengths")

    def project_inputs(self, queries: Tensor, keys: Tensor, values: Tensor, together: bool = False) -> list[Tensor]:
        """[B,L,H,E], [B,S,H,E] and [B,S,H,D]. With `together`, projections of the same input may share one matmul."""
        to_q, to_k, to_v = self.query_projection, self.key_projection, self.value_projection
        if not together or keys is not values:
            projected = [children.call_linear(*pair) for pair in ((to_q, queries), (to_k, keys), (to_v, values))]
        elif queries is keys:
            projected = [*children.call_linears((to_q, to_k, to_v), queries)]
        else:
            projected = [children.call_linear(to_q, queries), *children.call_linears((to_k, to_v), keys)]
        head_shape = (self.n_heads, -1)
        return [torch.unflatten(x, 2, head_shape) for x in projected]

    def project_output(self, out: Tensor, length: int) -> Tensor:
        """Merge the heads by index order, as the authors do: a head-major `out` has its steps and heads scrambled."""
        channel_count = math.prod(out.shape[1:]) // length  # -1 would be ambiguous in an empty batch
        return children.call_linear(self.out_projection, out.reshape(out.shape[0], length, channel_count))
