"""What `train --init` starts from: a run, or a checkpoint of the authors' code."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tsfast.forecasting.diagnostics import InputError, format_flag, format_list, logger
from tsfast.forecasting.runs import Run
from tsfast.forecasting.settings import TIME_FEATURES, Settings

_NOT_INHERITED = ("epochs", "precision", "compile")
_UNRECORDED_SETTINGS = {
    "autoformer": "seq_len label_len pred_len n_heads factor activation moving_avg",
    "informer": "seq_len label_len pred_len n_heads factor activation attn mix",
}


class Checkpoint(NamedTuple):
    """Weights, the settings that they imply, and the run that they come from, if any."""

    weights: dict[str, Tensor]
    settings: dict[str, Any]
    run: Run | None


def load_checkpoint(source: Run | str | os.PathLike[str]) -> Checkpoint:
    if isinstance(source, Run) or Path(source).is_dir():
        run = source if isinstance(source, Run) else Run.load(source)
        settings = {name: value for name, value in asdict(run.settings).items() if name not in _NOT_INHERITED}
        return Checkpoint(run.model.state_dict(), settings, run)
    with open(source, "rb") as file:
        try:
            state_dict = torch.load(file, map_location="cpu", weights_only=True)
            weights = {
                key.removeprefix("module."): value.detach() for key, value in state_dict.items()
            }  # from DataParallel
            return Checkpoint(weights, _infer_settings(weights), None)
        except Exception:  # the unpickler raises many exception types for other files
            raise InputError(
                f"--init {source} is neither a run directory nor a state_dict of the authors' Informer or Autoformer; "
                "a checkpoint may hold only tensors, as from torch.save(model.state_dict(), path)"
            ) from None


def _infer_settings(weights: dict[str, Tensor]) -> dict[str, Any]:
    def count_layers(prefix: str) -> int:
        return len({match[1] for key in weights if (match := re.match(rf"{prefix}\.(\d+)\.", key))})

    d_model, channels, _ = weights["enc_embedding.value_embedding.tokenConv.weight"].shape
    settings: dict[str, Any] = {
        "model": "informer" if "projection.weight" in weights else "autoformer",
        "d_model": d_model,
        "d_ff": len(weights["decoder.layers.0.conv1.weight"]),
        "d_layers": count_layers("decoder.layers"),
        "distil": any("conv_layers" in key for key in weights),
    }
    if encoder_count := count_layers("encoder.encoders"):
        settings["model"] = "informer-stack"
        settings["s_layers"] = [count_layers(f"encoder.encoders.{i}.attn_layers") for i in range(encoder_count)]
    else:
        settings["e_layers"] = count_layers("encoder.attn_layers")
    if "projection.weight" in weights and len(weights["projection.weight"]) < channels:
        settings["features"] = "MS"

    calendar = "enc_embedding.temporal_embedding"
    if (linear := weights.get(f"{calendar}.embed.weight")) is not None:
        settings["freq"] = next(freq for freq, features in TIME_FEATURES.items() if len(features) == linear.shape[1])
    else:
        settings["embed"] = "learned" if f"{calendar}.hour_embed.weight" in weights else "fixed"
        settings["freq"] = "t" if any("minute_embed" in key for key in weights) else "h"
    return settings


def warn_of_assumptions(settings: Settings, given: dict[str, Any]) -> None:
    """A wrong value of these settings, such as `n_heads`, loads without an error and gives wrong forecasts."""
    names = [name for name in _UNRECORDED_SETTINGS[settings.model.removesuffix("-stack")].split() if name not in given]
    if names:
        assumed = ", ".join(f"{format_flag(name)} {getattr(settings, name)}" for name in names)
        logger.warning(
            "a checkpoint does not record these, so give those that it was trained with: assuming %s", assumed
        )


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    expected, actual = (
        {key: list(value.shape) for key, value in state.items()} for state in (model.state_dict(), weights)
    )
    if mismatched_keys := [key for key in expected | actual if expected.get(key) != actual.get(key)]:
        key = mismatched_keys[0]
        raise InputError(
            f"--init does not fit these columns and settings: {format_list(mismatched_keys, limit=1)} differ; "
            f"the first is {actual.get(key, 'absent')} there and {expected.get(key, 'absent')} here"
        )
    model.load_state_dict(weights)
