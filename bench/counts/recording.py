"""Run code on meta tensors as a GPU would run it, and record its launches instead of running them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

import tsfast
import tsfast_kernels
from tests.harness.driver import use_fake_gpu
from tsfast.benchmarking.op_profile import count_tensor_bytes, iterate_tensors

aten = torch.ops.aten
_NO_LAUNCH = {  # besides the calls that PyTorch marks as views
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes),
}
_CONVOLUTIONS = {aten.convolution: slice(0, 2), aten.convolution_backward: slice(1, 3)}  # their input and weight


class Launch(NamedTuple):
    name: str
    byte_count: int


def _count_bytes(values: Any) -> int:
    return sum(map(count_tensor_bytes, iterate_tensors(values)))


def _is_on_device(values: Any) -> bool:
    return any(x.device.type == "meta" for x in iterate_tensors(values))


def _to_cudnn_layout(result: Any, operands: tuple[Tensor, ...]) -> Any:
    """cuDNN returns channels-last results for channels-last operands. Contiguous meta results would add copies."""
    if all(suggest_memory_format(x) != torch.channels_last for x in operands):
        return result
    return tree_map_only(Tensor, lambda x: x.to(memory_format=torch.channels_last) if x.dim() == 4 else x, result)


class _AtenRecorder(TorchDispatchMode):
    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet, kwargs = operator.overloadpacket, kwargs or {}
        if packet is aten._local_scalar_dense and _is_on_device(args):
            return args[0].new_ones((), device="cpu").item()  # stock code reads a delay, or that a check has passed
        if packet is aten.batch_norm_update_stats:  # it has no meta kernel
            result = args[1].new_empty(args[1].shape), args[2].new_empty(args[2].shape)
        else:
            result = operator(*args, **kwargs)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        is_upload = packet is aten._to_copy and not _is_on_device(args)
        if _is_on_device(result) and not (is_view or is_upload or packet in _NO_LAUNCH):
            self.launches.append(Launch(operator.name(), _count_bytes((args, kwargs, result))))
        if packet in _CONVOLUTIONS:
            return _to_cudnn_layout(result, args[_CONVOLUTIONS[packet]])
        return result


def _apply_fused_dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _apply_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """The memory-efficient kernel, which PyTorch selects for fp32."""
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = bias.expand(*query.shape[:3], key.shape[2])
    fused = aten._scaled_dot_product_efficient_attention
    return fused(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


class _FusedFunctions(TorchFunctionMode):
    """On other devices than a GPU, PyTorch decomposes these two. Rebinding them would fail patched modules' guards."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fused = {F.dropout: _apply_fused_dropout, F.scaled_dot_product_attention: _apply_fused_attention}
        return fused.get(function, function)(*args, **(kwargs or {}))


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Yields the list of launches, with the launch configurations of an H100."""
    launches: list[Launch] = []

    def record_kernel(kernel: Any, *args: Any, **options: Any) -> None:
        if not options["warmup"]:
            # A launcher repeats a tensor in place of an optional one, which the kernel then does not access.
            tensors = {id(x): x for x in iterate_tensors((args, options))}
            launches.append(Launch(kernel.fn.__name__, _count_bytes(list(tensors.values()))))

    with (
        use_fake_gpu("sm_90", build=False),
        mock.patch.object(JITFunction, "run", record_kernel),
        mock.patch.object(InterpretedFunction, "run", record_kernel),
        mock.patch.object(tsfast_kernels, "supports", lambda device: True),
        _FusedFunctions(),
        tsfast.use_backend("triton"),
        _AtenRecorder(launches),
    ):
        yield launches
