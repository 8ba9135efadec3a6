"""What the three attention operators have in common."""

from typing import Any

from torch import Tensor, nn

AttentionOutput = tuple[Tensor, Tensor | None]


class AttentionOperator(nn.Module):
    """The authors' five constructor arguments. Each operator reads those that its original reads."""

    ignores_masks = False  # set in patched modules, whose hosts accept a mask and do nothing with it

    def __init__(
        self,
        mask_flag: bool = True,
        factor: float = 5,
        scale: float | Tensor | None = None,
        attention_dropout: float = 0.1,
        output_attention: bool = False,
    ) -> None:
        super().__init__()
        self.mask_flag = mask_flag
        self.factor = factor
        self.scale = scale
        self.output_attention = output_attention
        self.dropout = nn.Dropout(attention_dropout)

    def reject_mask(self, attn_mask: Any, reason: str) -> None:
        if attn_mask is not None and not self.ignores_masks:
            raise ValueError(
                f"attn_mask must be None, as it would have no effect: {reason}. "
                "FullAttention and tsfast.ops.sparse_attention take masks"
            )
