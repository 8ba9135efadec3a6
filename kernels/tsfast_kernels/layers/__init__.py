"""The fused ops of a layer around its attention operator."""

from .activation import activate, activate_backward, supports_activate
from .convolution import narrow_convolution, narrow_convolution_backward, supports_narrow_convolution
from .embedding import embed, embed_backward, supports_embed
from .feed_forward import feed_forward_block, feed_forward_block_backward, supports_feed_forward_block
from .folding import compose, compose_backward, supports_compose
from .norm import (
    layer_norm,
    layer_norm_backward,
    residual_norm,
    residual_norm_backward,
    supports_layer_norm,
    supports_residual_norm,
)
from .norm_seasonal import seasonal_norm, seasonal_norm_backward, supports_seasonal_norm
from .pooling import batch_norm_elu_max_pool, batch_norm_elu_max_pool_backward, supports_batch_norm_elu_max_pool
from .projection import (
    fork_and_project,
    fork_and_project_backward,
    linear,
    linear_backward,
    pad_circular,
    pad_circular_backward,
    project_together,
    project_together_backward,
    supports_fork_and_project,
    supports_linear,
    supports_pad_circular,
    supports_project_together,
)

__all__ = [
    "activate",
    "activate_backward",
    "batch_norm_elu_max_pool",
    "batch_norm_elu_max_pool_backward",
    "compose",
    "compose_backward",
    "embed",
    "embed_backward",
    "feed_forward_block",
    "feed_forward_block_backward",
    "fork_and_project",
    "fork_and_project_backward",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "narrow_convolution",
    "narrow_convolution_backward",
    "pad_circular",
    "pad_circular_backward",
    "project_together",
    "project_together_backward",
    "residual_norm",
    "residual_norm_backward",
    "seasonal_norm",
    "seasonal_norm_backward",
    "supports_activate",
    "supports_batch_norm_elu_max_pool",
    "supports_compose",
    "supports_embed",
    "supports_feed_forward_block",
    "supports_fork_and_project",
    "supports_layer_norm",
    "supports_linear",
    "supports_narrow_convolution",
    "supports_pad_circular",
    "supports_project_together",
    "supports_residual_norm",
    "supports_seasonal_norm",
]
