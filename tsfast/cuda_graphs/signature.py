"""Split arguments and results into their tensors and a hashable template, and join them again."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import _compat
from tsfast.cuda_graphs.conditions import NotReplayableError
from tsfast.ops.backend import get_requested_backend

CONSTANT_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device, torch.Size}
)
TENSOR_TYPES = (Tensor, nn.Parameter)

type Template = tuple[Any, Any]  # a type, and its value, its items or an index into the tensors


def split_tensors(value: Any, tensors: list[Tensor]) -> Template:
    """Append the distinct tensors in `value` to `tensors`, and return the template of the rest."""
    value_type = type(value)
    if value_type in TENSOR_TYPES:
        for index, tensor in enumerate(tensors):
            if tensor is value:
                return Tensor, index
        tensors.append(value)
        return Tensor, len(tensors) - 1
    if value_type in CONSTANT_TYPES:
        return value_type, value
    if value_type is tuple or value_type is list:
        return value_type, tuple([split_tensors(item, tensors) for item in value])
    if value_type is dict:
        return dict, tuple([(key, split_tensors(item, tensors)) for key, item in value.items()])
    raise NotReplayableError(f"it takes or returns a {value_type.__name__}")


def join_tensors(template: Template, tensors: Sequence[Tensor]) -> Any:
    value_type, content = template
    if value_type is Tensor:
        return tensors[content]
    if value_type is dict:
        return {key: join_tensors(item, tensors) for key, item in content}
    if value_type is tuple or value_type is list:
        return value_type([join_tensors(item, tensors) for item in content])
    return content


def get_signature(template: Template, inputs: Sequence[Tensor]) -> Hashable:
    """Everything besides the module's state and the tensors' values that selects the kernels of a call."""
    device = inputs[0].device
    for x in inputs:
        if x.device != device or x.layout is not torch.strided or x.is_nested:
            raise NotReplayableError(f"its inputs are not all dense tensors on {device}")
    layouts = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in inputs]
    return template, device, get_requested_backend(), _compat.get_kernel_selection_flags(device.type), *layouts
