"""Adapters for series decomposition, in the research code bases and in the libraries."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsfast import nn as native
from tsfast import ops
from tsfast._compat import get_registries
from tsfast.hosts.adapter import Adapter, Dialect, Options, ProbeCase
from tsfast.nn.children import get_biased_linear_parameters, is_fusable, is_unmodified
from tsfast.nn.decomposition import blend_trends
from tsfast.ops import backend


def _generate_series(axes: str, *sizes: tuple[int, int, int]) -> list[Tensor]:
    """One random series for each (B, L, C), with its axes in the order `axes`."""
    return [torch.randn([size["BLC".index(axis)] for axis in axes]) for size in sizes]


def _find_children_of_type(module: nn.Module, module_class: type[nn.Module]) -> list[str]:
    return [name for name, child in module.named_children() if isinstance(child, module_class)]


class _Pooling(Adapter):
    """A module that pads a series with its edge values and averages it. It is probed at its own window."""

    extra_allowed_names = "avg_pool1d"
    axes = "BLC"
    pads_more_at_end = False  # for an even window; `ops.series_decomp` pads more at the start
    window: int
    pool_name: str | None
    pad_name: str | None
    pad_widths: tuple[int, int]

    def has_standard_children(self) -> bool:
        if self.pad_name is not None:
            pad = getattr(self, self.pad_name)
            if not is_unmodified(pad, nn.ReplicationPad1d) or pad.padding != self.pad_widths:
                return False
        if self.pool_name is None:
            return True
        pool = getattr(self, self.pool_name)
        expected = ((self.window,), (1,), (0,))
        return is_unmodified(pool, nn.AvgPool1d) and (pool.kernel_size, pool.stride, pool.padding) == expected

    def get_fusable_window(self) -> int | None:
        return (
            self.window if self.axes == "BLC" and not self.pads_more_at_end and self.has_standard_children() else None
        )

    def split_series(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """(seasonal, trend), or None if the host's code must run."""
        if x.dim() != len(self.axes) or x.numel() == 0 or not x.is_floating_point() or not self.has_standard_children():
            return None
        if self.axes != "BLC" and x.dtype == torch.float32 and backend.is_too_small(x, x.numel(), "series"):
            # The host's operations, in fewer calls. These layouts never feed Auto-Correlation, so ties do not matter.
            widths = self.window // 2, (self.window - 1) // 2
            padded = F.pad(x, widths[::-1] if self.pads_more_at_end else widths, "replicate")
            trend = F.avg_pool1d(padded, self.window, 1)
            return x - trend, trend
        series = x if self.axes == "BLC" else x.reshape(-1, x.shape[-1], 1)
        seasonal, trend = ops.series_decomp(series.flip(1) if self.pads_more_at_end else series, self.window)
        if self.pads_more_at_end:
            seasonal, trend = seasonal.flip(1), trend.flip(1)
        return (seasonal, trend) if self.axes == "BLC" else (seasonal.reshape(x.shape), trend.reshape(x.shape))

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        pools, pads = _find_children_of_type(module, nn.AvgPool1d), _find_children_of_type(module, nn.ReplicationPad1d)
        if (
            max(len(pools), len(pads)) > 1
            or len(pools + pads) != len(get_registries(module).modules)
            or get_registries(module).parameters
        ):
            return None
        window = getattr(module, pools[0]).kernel_size[0] if pools else getattr(module, "kernel_size", None)
        if not hasattr(window, "__index__") or window < 1:  # type: ignore[operator]
            return None
        return {
            "window": int(window),  # type: ignore[arg-type]
            "pool_name": pools[0] if pools else None,
            "pad_name": pads[0] if pads else None,
            "pad_widths": getattr(module, pads[0]).padding if pads else (0, 0),
            "own_attributes": (*pools, *pads),
        }

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        window = options["window"]
        children = {
            options["pool_name"]: nn.AvgPool1d(window, 1),
            options["pad_name"]: nn.ReplicationPad1d(options["pad_widths"]),
        }
        attributes = {name: child for name, child in children.items() if name is not None}
        sizes = (5, 9, 6), (2, 4 * window + 6, 3), (1, 3, 1), (2, 1, 2)
        return [ProbeCase({"x": x}, attributes) for x in _generate_series(options.get("axes", cls.axes), *sizes)]


class MovingAverage(_Pooling):
    def fast_forward(self, x: Tensor) -> Tensor | None:
        components = self.split_series(x)
        return None if components is None else components[1]


class EvenMovingAverage(MovingAverage):
    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        options = super().get_instance_options(module)
        return options if options and options["window"] % 2 == 0 else None


class PooledDecomposition(_Pooling, native.SeriesDecomp):
    """A decomposition whose pooling module is its own child."""

    fast_forward = _Pooling.split_series


class _MovingAverageStub(MovingAverage):
    forward = fusable_forward = MovingAverage.fast_forward
    pool_name = pad_name = None

    def __init__(self, window: int, axes: str = "BLC") -> None:
        super().__init__()
        self.window, self.axes = window, axes


def _get_unpatched_child_reason(*averages: Any) -> str | None:
    return None if all(isinstance(child, MovingAverage) for child in averages) else "its moving average is not patched"


class Decomposition(Adapter, native.SeriesDecomp):
    """x minus the result of a moving-average child."""

    child_name: str

    def fast_forward(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        average = getattr(self, self.child_name)
        return average.split_series(x) if is_fusable(average, MovingAverage) else None

    def get_fusable_window(self) -> int | None:
        average = getattr(self, self.child_name)
        return average.get_fusable_window() if is_fusable(average, MovingAverage) else None

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        if len(get_registries(module).modules) != 1 or get_registries(module).parameters:
            return None
        ((name, child),) = get_registries(module).modules.items()
        if not isinstance(child, MovingAverage) and name.lower().replace("_", "") != "movingavg":
            return None
        return {"child_name": name, "child_axes": getattr(child, "axes", "BLC"), "own_attributes": (name,)}

    @classmethod
    def get_skip_reason(cls, module: Any, dialect: Dialect, options: Options) -> str | None:
        return _get_unpatched_child_reason(getattr(module, options["child_name"]))

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        attributes = {options["child_name"]: _MovingAverageStub(5, options["child_axes"])}
        return [ProbeCase({"x": x}, attributes) for x in _generate_series(options["child_axes"], (5, 23, 6), (1, 6, 1))]


class GatedDecomposition(Adapter):
    """FEDformer's blend of several trends, weighted for each element by softmax(a x + b)."""

    moving_avg: list[nn.Module]
    layer: Any

    def fast_forward(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        if (
            x.dim() != 3
            or get_biased_linear_parameters(self.layer) is None
            or self.layer.out_features != len(self.moving_avg)
        ):
            return None
        if len(self.moving_avg) == 1:  # the weight is 1, but DistributedDataParallel expects gradients for `layer`
            trend = self.moving_avg[0](x) + 0 * (self.layer.weight.sum() + self.layer.bias.sum())
        else:
            trend = blend_trends(x, [average(x) for average in self.moving_avg], self.layer.weight, self.layer.bias)
        return x - trend, trend

    @classmethod
    def get_skip_reason(cls, module: Any, dialect: Dialect, options: Options) -> str | None:
        is_list = isinstance(module.moving_avg, list | nn.ModuleList)
        return _get_unpatched_child_reason(*module.moving_avg) if is_list else "it has no list of windows"

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        return [
            ProbeCase(
                {"x": x}, {"moving_avg": [*map(_MovingAverageStub, windows)], "layer": nn.Linear(1, len(windows))}
            )
            for x in _generate_series("BLC", (5, 23, 6), (1, 6, 1))
            for windows in ([5], [3, 5, 7, 9, 11])
        ]
