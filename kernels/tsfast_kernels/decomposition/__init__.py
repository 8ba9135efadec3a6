"""Series decomposition."""

from .moving_average import decompose, decompose_backward

__all__ = ["decompose", "decompose_backward"]
