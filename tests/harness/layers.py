"""Each fused layer op, forward and backward, on meta tensors at NeuralForecast's default widths."""

import torch

from tsfast_kernels import layers as kernels


def _create_meta_tensor(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def _create_seed():
    return _create_meta_tensor(dtype=torch.int64)


def _run_both_passes(name, *arguments):
    result, saved_tensors = getattr(kernels, name)(*arguments)
    getattr(kernels, f"{name}_backward")(result, saved_tensors, (True,) * len(arguments), *arguments)


def run_norms(dtype, batch=1024, length=96, heads=4, width=32):
    x, weight = (
        _create_meta_tensor(batch, length, heads * width, dtype=dtype),
        _create_meta_tensor(heads * width, dtype=dtype),
    )
    _run_both_passes("residual_norm", x, x, weight, weight, weight, 1e-5, 0.05, _create_seed())
    _run_both_passes("layer_norm", x, weight, weight, 1e-5)
    _run_both_passes("seasonal_norm", x, weight, weight, 1e-5)


def run_feed_forward(dtype, batch=1024, length=96, heads=4, width=32, hidden=32, tf32=True, norm=True, has_biases=True):
    """In one kernel where it fits, and otherwise the activation alone. `tf32` is cuDNN's switch."""
    channels = heads * width
    x, vector, bias = (
        _create_meta_tensor(*shape, dtype=dtype) for shape in ((batch, length, channels), (channels,), (hidden,))
    )
    weights = (
        _create_meta_tensor(hidden, channels, 1, dtype=dtype),
        bias,
        _create_meta_tensor(channels, hidden, 1, dtype=dtype),
        vector,
    )
    weights = weights if has_biases else (weights[0], None, weights[2], None)
    arguments = (x, *weights, "gelu", 0.05, 0.05, *[vector if norm else None] * 2, 1e-5)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        if kernels.supports_feed_forward_block(*arguments):
            _run_both_passes("feed_forward_block", *arguments, _create_seed())
        else:
            _run_both_passes(
                "activate", _create_meta_tensor(batch, length, hidden, dtype=dtype), bias, "gelu", 0.05, _create_seed()
            )


def run_distilling(dtype, batch=1024, length=96, heads=4, width=32):
    x, vector = (
        _create_meta_tensor(batch, length, heads * width, dtype=dtype),
        _create_meta_tensor(heads * width, dtype=torch.float32),
    )
    _run_both_passes("pad_circular", x, 1)
    _run_both_passes("batch_norm_elu_max_pool", x, vector, vector, vector, vector, 1e-5, True)


def run_projections(dtype, batch=1024, length=96, heads=4, width=32, inputs=1):
    channels = heads * width
    x, calendar = (
        _create_meta_tensor(batch, length, inputs, dtype=dtype),
        _create_meta_tensor(batch, length, channels, dtype=dtype),
    )
    square, filters = (
        _create_meta_tensor(channels, channels, dtype=dtype),
        _create_meta_tensor(channels, inputs, 3, dtype=dtype),
    )
    _run_both_passes("embed", x, filters, square[0], calendar[:1], calendar.requires_grad_(), 1, 0.05, _create_seed())
    _run_both_passes("narrow_convolution", calendar, _create_meta_tensor(inputs, channels, 3, dtype=dtype), None, 1)
    _run_both_passes("linear", calendar, square, square[0])
    _run_both_passes("compose", square.T, square, square[0], None, square[0], 1.0)


WORKLOADS = [run_norms, run_feed_forward, run_distilling, run_projections]
