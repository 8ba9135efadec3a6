"""The base class of both models."""

from torch import Tensor

from tsfast.cuda_graphs import ReplayedModule
from tsfast.nn import Encoder
from tsfast.ops.validation import require_floats, require_positive, require_shape

__all__ = ["Encoder", "Forecaster"]  # pickles name `tsfast.models.stacks.Encoder`


class Forecaster(ReplayedModule):
    """A model from `seq_len` steps to `pred_len` steps, whose decoder starts from `label_len` known ones."""

    def __init__(
        self, enc_in: int, seq_len: int, label_len: int, pred_len: int, embed: str | None, **sizes: int
    ) -> None:
        super().__init__()
        for name, size in {"enc_in": enc_in, "seq_len": seq_len, "pred_len": pred_len, **sizes}.items():
            require_positive(name, size)
        if not 0 <= label_len <= seq_len:
            raise ValueError(f"label_len must be between 0 and seq_len ({seq_len}), got {label_len}")
        self.enc_in, self.seq_len, self.label_len, self.pred_len = enc_in, seq_len, label_len, pred_len
        self.needs_marks = embed is not None

    def check_inputs(self, x_enc: Tensor, x_mark_enc: Tensor | None, x_mark_dec: Tensor | None, dec_len: int) -> None:
        require_floats("x_enc", x_enc, "BLC")
        require_shape("x_enc", x_enc, "BLC", (None, None, self.enc_in))
        for name, features, length in (("x_mark_enc", x_mark_enc, x_enc.shape[1]), ("x_mark_dec", x_mark_dec, dec_len)):
            if (features is not None) != self.needs_marks:
                expected = "a tensor, unless the model is built" if self.needs_marks else "None, as the model was built"
                raise ValueError(f"{name} must be {expected} with embed=None")
            if features is not None:
                require_shape(name, features, "BLF", (x_enc.shape[0], length, None))
