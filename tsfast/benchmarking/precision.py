"""Disable TF32 and bf16 arithmetic for fp32 tensors, and restore PyTorch's flags exactly.

Each `fp32_precision` flag stores a value or "none", which inherits from its parent. The public attributes return the
inherited value, so assigning what they returned would end the inheritance.
"""

import contextlib
from collections.abc import Iterator

import torch

from tsfast._compat import get_fp32_precision, set_fp32_precision

type _Flag = tuple[str, str]  # backend and operator

_ROOT = ("generic", "all")
_PARENTS = {  # parents precede their children
    ("cuda", "all"): _ROOT,
    ("mkldnn", "all"): _ROOT,
    ("cuda", "matmul"): ("cuda", "all"),
    ("mkldnn", "matmul"): ("mkldnn", "all"),
    ("mkldnn", "conv"): ("mkldnn", "all"),
    ("mkldnn", "rnn"): ("mkldnn", "all"),
}
_OPERATOR_FLAGS = [(backend, operator) for backend, operator in _PARENTS if operator != "all"]


def _read_stored_precisions() -> dict[_Flag, str]:
    """The stored value of each flag. A flag inherits if it follows a temporary change of its parent."""
    stored = {_ROOT: get_fp32_precision(*_ROOT)}
    for flag, parent in _PARENTS.items():
        precision = get_fp32_precision(*flag)
        set_fp32_precision(*parent, "tf32" if precision == "ieee" else "ieee")
        stored[flag] = precision if get_fp32_precision(*flag) == precision else "none"
        set_fp32_precision(*parent, stored[parent])
    return stored


@contextlib.contextmanager
def use_full_precision() -> Iterator[None]:
    """Compute fp32 matmuls, convolutions and RNNs in IEEE fp32.

    cuDNN is disabled, which sends its operators to matmul. Its own precision flags stay untouched, because in
    torch 2.16 no assignment restores their default state.
    """
    stored, was_cudnn_enabled = _read_stored_precisions(), torch.backends.cudnn.enabled
    for flag in _OPERATOR_FLAGS:
        set_fp32_precision(*flag, "ieee")
    # The legacy getter raises if it disagrees with the flags, but "ieee" agrees with each of its values.
    legacy_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_cudnn_enabled
        torch.set_float32_matmul_precision(legacy_precision)
        for flag in _OPERATOR_FLAGS:
            set_fp32_precision(*flag, stored[flag])
