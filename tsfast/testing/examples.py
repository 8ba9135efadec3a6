"""Build the hosts' own models with random inputs, for tests, benchmarks and the demo."""

import contextlib
import importlib
import io
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_RESEARCH_PACKAGES = ("layers", "models", "utils")


@dataclass(frozen=True)
class Sizes:
    """Sizes left as None take the host's default."""

    batch: int = 3
    seq_len: int = 48
    label_len: int = 24
    pred_len: int = 12
    d_model: int | None = 16
    n_heads: int | None = 2
    d_ff: int | None = 24
    dropout: float | None = 0.0

    def get_host_options(self, **names: str) -> dict[str, Any]:
        """The sizes that are not None, by a host's parameter names. `names` maps those to field names."""
        return {name: size for name, field in names.items() if (size := getattr(self, field)) is not None}


class Example(NamedTuple):
    """`forecast(model, inputs)` runs `model`, or a copy of it, and returns one tensor."""

    model: nn.Module
    inputs: dict[str, Tensor]
    forecast: Callable[[Any, dict[str, Tensor]], Tensor]


def build_neuralforecast_example(name: str, sizes: Sizes, **options: Any) -> Example:
    from neuralforecast import models

    logging.getLogger("lightning_fabric.utilities.seed").setLevel(logging.WARNING)
    if name != "DLinear":
        options |= sizes.get_host_options(
            hidden_size="d_model", n_head="n_heads", conv_hidden_size="d_ff", dropout="dropout"
        )
    model = getattr(models, name)(h=sizes.pred_len, input_size=sizes.seq_len, **options)
    inputs = {"insample_y": torch.randn(sizes.batch, sizes.seq_len, 1)}
    return Example(model, inputs, lambda model, inputs: model({**inputs, "futr_exog": None}))


def build_huggingface_example(name: str, sizes: Sizes, **options: Any) -> Example:
    transformers = importlib.import_module("transformers")
    names = {
        "d_model": "d_model",
        "dropout": "dropout",
        "attention_dropout": "dropout",
        "activation_dropout": "dropout",
    }
    for side in ("encoder", "decoder"):
        names |= {f"{side}_attention_heads": "n_heads", f"{side}_ffn_dim": "d_ff"}
    if name == "Autoformer":
        names["label_length"] = "label_len"
    settings = sizes.get_host_options(context_length="seq_len", prediction_length="pred_len", **names)
    config = getattr(transformers, f"{name}Config")(num_time_features=2, **settings | options)
    past_length = sizes.seq_len + max(config.lags_sequence)
    inputs = {
        "past_values": torch.randn(sizes.batch, past_length),
        "past_time_features": torch.randn(sizes.batch, past_length, 2),
        "past_observed_mask": torch.ones(sizes.batch, past_length),
        "future_values": torch.randn(sizes.batch, sizes.pred_len),
        "future_time_features": torch.randn(sizes.batch, sizes.pred_len, 2),
    }
    model = getattr(transformers, f"{name}ForPrediction")(config)
    return Example(model, inputs, lambda model, inputs: torch.stack(model(**inputs).params))


@contextlib.contextmanager
def use_checkout(checkout: Path) -> Iterator[None]:
    """Resolve `layers`, `models` and `utils` in `checkout`. All research code bases use these package names."""

    def remove_research_modules() -> dict[str, ModuleType]:
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _RESEARCH_PACKAGES
        }

    previous_modules = remove_research_modules()
    for name in _RESEARCH_PACKAGES:  # empty packages, since an `__init__` may import every model's dependencies
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(checkout / name)]
    try:
        yield
    finally:
        remove_research_modules()
        sys.modules.update(previous_modules)


def generate_research_inputs(sizes: Sizes, channels: int) -> dict[str, Tensor]:
    """The four arguments of the authors' models, in order."""
    decoder_length = sizes.label_len + sizes.pred_len
    return {
        "x_enc": torch.randn(sizes.batch, sizes.seq_len, channels),
        "x_mark_enc": torch.rand(sizes.batch, sizes.seq_len, 4) - 0.5,
        "x_dec": torch.randn(sizes.batch, decoder_length, channels),
        "x_mark_dec": torch.rand(sizes.batch, decoder_length, 4) - 0.5,
    }


def build_research_example(checkout: Path, name: str, sizes: Sizes, channels: int = 7, **options: Any) -> Example:
    """`models/<name>.py` of a checkout, or Informer2020's class of that name, with the papers' settings."""
    settings: dict[str, Any] = {
        **dict.fromkeys(("enc_in", "dec_in", "c_out"), channels),
        "d_model": 512,
        "n_heads": 8,
        "d_ff": 2048,
        "dropout": 0.05,
        "e_layers": 2,
        "d_layers": 1,
        "factor": 5 if "Informer" in name else 3,
        "embed": "timeF",
        "freq": "h",
        "activation": "gelu",
        "distil": True,
        **sizes.get_host_options(
            **{key: key for key in ("seq_len", "label_len", "pred_len", "d_model", "n_heads", "d_ff", "dropout")}
        ),
        "output_attention": False,
        **options,
    }
    with use_checkout(checkout), contextlib.redirect_stdout(io.StringIO()):
        if (checkout / "models" / "attn.py").exists():
            settings["out_len"] = settings.pop("pred_len")
            model = getattr(importlib.import_module("models.model"), name)(**settings)
        else:
            fork_settings = {
                "task_name": "long_term_forecast",
                "embed_type": 0,
                "individual": False,
                "wavelet": 0,
                "moving_avg": 25,
            }
            fourier_settings = {"version": "Fourier", "mode_select": "low", "modes": 8, "L": 1, "base": "legendre"}
            model = importlib.import_module(f"models.{name}").Model(
                SimpleNamespace(**fork_settings | fourier_settings | settings)
            )
    inputs = generate_research_inputs(sizes, channels)
    argument_count = model.forward.__code__.co_argcount - 1  # some DLinears take the series alone
    return Example(model, inputs, lambda model, inputs: model(*list(inputs.values())[:argument_count]))
