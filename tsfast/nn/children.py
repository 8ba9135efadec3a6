"""Run a block's child modules on channels-last [B,L,C].

A child is replaced by a fused op only while it is unmodified: of exactly the expected class, with no hook,
parametrisation or adapter. Otherwise it is called as the authors call it. Each `get_` function returns None for a child
that must be called.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tsfast._compat import get_parameter_dict, has_call_hooks
from tsfast.nn.padding import pad_circular_by_length
from tsfast.ops.dropout import apply_dropout
from tsfast.ops.norm import Norm, layer_norm
from tsfast.ops.pooling import BatchNorm
from tsfast.ops.projection import Affine, project, project_together

_ORDINARY_TENSOR_TYPES = (nn.Parameter, Tensor)
_FUSED_CLASSES = (
    *(nn.Linear, nn.Conv1d, nn.LayerNorm, nn.BatchNorm1d, nn.Dropout, nn.ELU, nn.ReLU),
    *(nn.AvgPool1d, nn.MaxPool1d, nn.ReplicationPad1d),
)


def _list_call_methods(module_class: type[nn.Module]) -> tuple[tuple[str, Any], ...]:
    """The methods that a call runs, by name. One that was replaced before tsfast's import is listed as None."""
    methods = {name: getattr(module_class, name, None) for name in ("forward", "_conv_forward", "_check_input_dim")}
    return tuple(
        (name, method if method.__globals__["__name__"].startswith("torch.nn.") else None)
        for name, method in methods.items()
        if method is not None
    )


_CALL_METHODS = {module_class: _list_call_methods(module_class) for module_class in _FUSED_CLASSES}


def is_unobserved(module: nn.Module) -> bool:
    """Whether a call of `module` runs its class's `forward` and nothing else."""
    return not (
        has_call_hooks(module) or "forward" in module.__dict__ or type(module).__call__ is not nn.Module.__call__
    )


def is_unmodified(module: Any, module_class: type[nn.Module]) -> bool:
    if type(module) is not module_class:
        return False
    instance_attributes = module.__dict__
    for name, method in _CALL_METHODS[module_class]:
        if getattr(module_class, name) is not method or name in instance_attributes:
            return False
    return module_class.__call__ is nn.Module.__call__ and not has_call_hooks(module)


def is_fusable(module: Any, base_class: Any) -> bool:
    """Whether `module` is a tsfast module or a patched one, of `base_class`, whose `forward` is not overridden."""
    module_class = type(module)
    if not isinstance(module, base_class) or module_class.forward is not module_class.fusable_forward:
        return False
    return is_unobserved(module) and (not hasattr(module_class, "check_guards") or module.check_guards())


def _get_weight_and_bias(module: Any, module_class: type[nn.Module]) -> tuple[Tensor, Tensor | None] | None:
    """Quantised, sharded and sparse weights are excluded, since they have matmuls of their own."""
    if not is_unmodified(module, module_class):
        return None
    # `Module.__getattr__` takes four times as long, and is needed only if a plain tensor has replaced a parameter.
    parameters = get_parameter_dict(module)
    weight = parameters["weight"] if "weight" in parameters else module.weight  # noqa: SIM401
    bias = parameters["bias"] if "bias" in parameters else module.bias  # noqa: SIM401
    if type(weight) not in _ORDINARY_TENSOR_TYPES and (weight is None or not torch.compiler.is_compiling()):
        return None
    return (weight, bias) if weight.layout == torch.strided else None


def get_linear_parameters(module: Any) -> Affine | None:
    parameters = _get_weight_and_bias(module, nn.Linear)
    return None if parameters is None else Affine(*parameters)


def get_biased_linear_parameters(*modules: Any) -> list[Affine] | None:
    """None unless all `modules` are unmodified and have a bias."""
    affines = []
    for module in modules:
        affine = get_linear_parameters(module)
        if affine is None or affine.bias is None:
            return None
        affines.append(affine)
    return affines


def get_convolution_parameters(conv: Any, max_padding: int) -> Affine | None:
    """For a dense convolution of stride 1, with no padding or with circular padding of up to `max_padding` steps."""
    parameters = _get_weight_and_bias(conv, nn.Conv1d)
    if parameters is None or not (conv.stride == conv.dilation == (1,) and conv.groups == 1):
        return None
    padding = conv.padding
    if padding == (0,) or (
        isinstance(padding, tuple) and conv.padding_mode == "circular" and padding[0] <= max_padding
    ):
        return Affine(*parameters)
    return None


def get_norm_parameters(norm: Any) -> Norm | None:
    parameters = _get_weight_and_bias(norm, nn.LayerNorm)
    return Norm(*parameters, norm.eps) if parameters is not None and len(norm.normalized_shape) == 1 else None


def get_batch_norm_parameters(norm: Any) -> BatchNorm | None:
    """For an affine batch norm that tracks its running statistics with a fixed momentum."""
    weight, bias = _get_weight_and_bias(norm, nn.BatchNorm1d) or (None, None)
    if weight is None or bias is None or not norm.track_running_stats or norm.momentum is None:
        return None
    mean, variance = norm.running_mean, norm.running_var
    if mean is None or variance is None or norm.num_batches_tracked is None:
        return None
    return BatchNorm(mean, variance, weight, bias, norm.training, norm.momentum, norm.eps)


def get_dropout_p(dropout: Any) -> float | None:
    if is_unmodified(dropout, nn.Dropout):
        return dropout.p if dropout.training else 0.0
    return None


def get_circular_padding(conv: Any) -> int:
    """The padding of a circular convolution that preserves the length, as padded batches require."""
    padding = getattr(conv, "padding", None)
    if (
        not isinstance(padding, tuple)
        or getattr(conv, "padding_mode", None) != "circular"
        or conv.stride != (1,)
        or conv.dilation[0] * (conv.kernel_size[0] - 1) != 2 * padding[0]
    ):
        raise ValueError(f"lengths requires a Conv1d with circular padding that preserves the length, got {conv}")
    return int(padding[0])


def clone_if_frozen(x: Tensor, weight: Tensor) -> Tensor:
    """`x`, or a copy of it if `weight` is frozen.

    PyTorch's own modules do not save `x` for the backward pass then, so callers may modify it in place. Fused ops do.
    """
    return x.clone() if not weight.requires_grad and x.requires_grad and torch.is_grad_enabled() else x


def call_linear(module: Any, x: Tensor) -> Tensor:
    affine = get_linear_parameters(module)
    return module(x) if affine is None else project(clone_if_frozen(x, affine.weight), affine)


def call_linears(modules: tuple[Any, ...], x: Tensor) -> tuple[Tensor, ...]:
    """Several projections of one input. The results may share memory, so they must not reach user code."""
    affines = get_biased_linear_parameters(*modules) if len(modules) > 1 else None
    if affines is None:
        return tuple([call_linear(module, x) for module in modules])
    return project_together(clone_if_frozen(x, affines[0].weight), *affines)


def call_convolution(conv: Any, x: Tensor) -> Tensor:
    affine = get_convolution_parameters(conv, x.shape[1]) if x.dim() == 3 else None
    return conv(x.mT).mT if affine is None else project(x, affine, conv.padding[0])


def call_convolution_by_length(conv: Any, x: Tensor, lengths: Tensor) -> Tensor:
    """A circular convolution over each sample's valid steps. The result's padding is finite, but not zero."""
    padding = get_circular_padding(conv)
    padded, affine = pad_circular_by_length(x, lengths, padding), get_convolution_parameters(conv, padding)
    return conv(padded.mT).mT.narrow(1, padding, x.shape[1]) if affine is None else project(padded, affine)


def call_layer_norm(norm: Any, x: Tensor) -> Tensor:
    parameters = get_norm_parameters(norm) if isinstance(x, Tensor) and x.dim() == 3 else None
    return norm(x) if parameters is None else layer_norm(x, parameters)


def call_dropout(dropout: Any, x: Tensor) -> Tensor:
    dropout_p = get_dropout_p(dropout)
    return dropout(x) if dropout_p is None else apply_dropout(x, dropout_p)


def defer_dropout(dropout: Any, x: Tensor) -> tuple[Tensor, float]:
    """`x` and the `dropout_p` for a fused op to apply; or, if the module must be called, its result and 0."""
    dropout_p = get_dropout_p(dropout)
    return (dropout(x), 0.0) if dropout_p is None else (x, dropout_p)
