"""Gradients that are column blocks of one tensor, as their inputs were, so that one matmul can consume them all."""

from torch import Tensor


def allocate_packed_gradients(*inputs: Tensor) -> list[Tensor]:
    """An uninitialised gradient for each of the [B,rows,...] `inputs`.

    The longest suffix of `inputs` that are column blocks of one tensor, such as q, k and v, shares one tensor.
    """
    last = inputs[-1]
    for first_index in range(0 if last.is_contiguous() else len(inputs) - 1):
        suffix = inputs[first_index:]
        widths = [x.shape[2:].numel() for x in suffix]
        if all(x.stride(1) == sum(widths) and x.shape[1] == last.shape[1] for x in suffix):
            blocks = last.new_empty(*last.shape[:2], sum(widths)).split_with_sizes(widths, 2)
            separate = [x.new_empty(x.shape) for x in inputs[:first_index]]
            return separate + [block.view(x.shape) for block, x in zip(blocks, suffix, strict=True)]
    return [x.new_empty(x.shape) for x in inputs]
