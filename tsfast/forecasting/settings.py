"""The settings of a training run. The command line builds its flags from these fields."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from tsfast.forecasting.diagnostics import InputError, format_flag, format_list

_MAX_LAYERS = 1000
_DAILY_FEATURES = ("weekday", "day", "day of year")
# The time features for each value of `freq`.
TIME_FEATURES = {
    "s": ("second", "minute", "hour", *_DAILY_FEATURES),
    "t": ("minute", "hour", *_DAILY_FEATURES),
    "h": ("hour", *_DAILY_FEATURES),
    "d": _DAILY_FEATURES,
    "b": _DAILY_FEATURES,
    "w": ("day", "week"),
    "m": ("month",),
    "a": ("month",),
}


def _make_field(
    default: Any, help: str, *, choices: tuple[str, ...] | None = None, minimum: int | None = None, maximum: int = 10**9
) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "minimum": minimum, "maximum": maximum})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are the papers'. None stands for a default that depends on the model or the data."""

    model: str = _make_field("autoformer", "architecture", choices=("autoformer", "informer", "informer-stack"))
    seq_len: int = _make_field(96, "steps of history that the model reads", minimum=2)
    label_len: int | None = _make_field(
        None, "known steps that start the decoder (default: half of --seq-len)", minimum=0
    )
    pred_len: int = _make_field(96, "steps to forecast", minimum=1)
    features: str | None = _make_field(
        None, "many-to-many, many-to-one or single series (default: M, or MS with --target)", choices=("M", "MS", "S")
    )
    target: str | tuple[str, ...] | None = _make_field(
        None, "a column that MS and S forecast; repeat it for several (default: the last)"
    )
    missing: tuple[float, ...] | None = _make_field(
        None, "numbers that stand for a missing value, or none if all are data (default: well-known codes)"
    )
    season: int | None = _make_field(
        None, "steps that the seasonal baseline repeats (default: a day, week or year)", minimum=1
    )
    split: str = _make_field("ratio", "70/10/20, or the ETT data's 12/4/4 months", choices=("ratio", "ett"))

    d_model: int = _make_field(512, "model width", minimum=2)
    n_heads: int = _make_field(8, "attention heads", minimum=1)
    e_layers: int = _make_field(2, "encoder layers", minimum=1, maximum=_MAX_LAYERS)
    s_layers: tuple[int, ...] = _make_field((3, 2, 1), "informer-stack: layers of each encoder")
    d_layers: int = _make_field(1, "decoder layers", minimum=1, maximum=_MAX_LAYERS)
    d_ff: int = _make_field(2048, "feed-forward width", minimum=1)
    factor: int | None = _make_field(None, "delays or queries kept per ln(length) (default: 3; Informer: 5)", minimum=1)
    dropout: float = _make_field(0.05, "dropout probability")
    activation: str = _make_field("gelu", "feed-forward activation", choices=("gelu", "relu"))
    embed: str = _make_field("timeF", "calendar embedding", choices=("timeF", "fixed", "learned", "none"))
    freq: str | None = _make_field(None, "calendar features (default: by the time step)", choices=tuple(TIME_FEATURES))
    moving_avg: int = _make_field(25, "Autoformer: window of the trend", minimum=1)
    attn: str = _make_field("prob", "Informer: self-attention", choices=("prob", "full"))
    measure: str = _make_field("sampled", "Informer: sparsity measure", choices=("sampled", "exact"))
    distil: bool = _make_field(True, "Informer: halve the length between encoder layers")
    mix: bool = _make_field(True, "Informer: mix heads in the decoder")

    epochs: int | None = _make_field(None, "maximum number of epochs (default: 10; Informer: 6)", minimum=0)
    patience: int = _make_field(3, "stop after this many epochs without a better validation loss", minimum=1)
    batch_size: int = _make_field(32, "windows per step, over all processes together", minimum=1)
    learning_rate: float = _make_field(1e-4, "Adam's learning rate in epochs 1 and 2")
    lr_decay: float = _make_field(0.5, "factor on the learning rate in each later epoch")
    seed: int = _make_field(0, "seed of the weights, the shuffling and dropout", minimum=0, maximum=2**63)
    precision: str = _make_field("fp32", "mixed precision for training steps", choices=("fp32", "bf16", "fp16"))
    compile: bool = _make_field(
        False, "run training steps through torch.compile; not needed for CUDA graphs, which the model replays by itself"
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, choices, minimum = (
                getattr(self, setting.name),
                setting.metadata["choices"],
                setting.metadata["minimum"],
            )
            if isinstance(value, np.generic):  # not serialisable as JSON
                value = value.item()
                object.__setattr__(self, setting.name, value)
            if value is None and setting.default is None:
                continue
            if choices and value not in choices:
                raise InputError(f"{format_flag(setting.name)} must be one of {format_list(choices)}, not {value!r}")
            if minimum is not None and not (isinstance(value, int) and value >= minimum):
                raise InputError(f"{format_flag(setting.name)} must be an integer of at least {minimum}, not {value!r}")
            if minimum is not None and value > setting.metadata["maximum"]:
                raise InputError(
                    f"{format_flag(setting.name)} must be at most {setting.metadata['maximum']}, not {value}"
                )

        if isinstance(self.target, list | tuple):
            names = tuple(dict.fromkeys(map(str, self.target)))
            object.__setattr__(self, "target", names if len(names) > 1 else next(iter(names), None))
        if self.missing is not None:
            object.__setattr__(self, "missing", tuple(map(float, self.missing)))
        is_autoformer = self.model == "autoformer"
        defaults = {
            "label_len": self.seq_len // 2,
            "features": "M" if self.target is None else "MS",
            "factor": 3 if is_autoformer else 5,
            "epochs": 10 if is_autoformer else 6,
        }
        for name, default in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        object.__setattr__(self, "s_layers", tuple(self.s_layers))

        rules = {
            "--label-len cannot exceed --seq-len": (self.label_len or 0) <= self.seq_len,
            "--n-heads cannot exceed --d-model": self.n_heads <= self.d_model,
            "--target needs --features MS or S": self.target is None or self.features != "M",
            "--s-layers must all be at least 1": min(self.s_layers, default=0) >= 1,
            f"--s-layers must add up to at most {_MAX_LAYERS}": sum(self.s_layers) <= _MAX_LAYERS,
            "--missing must be finite": all(map(math.isfinite, self.missing or ())),
            "--dropout must be at least 0 and below 1": 0 <= self.dropout < 1,
            "--learning-rate must be positive and finite": 0 < self.learning_rate < math.inf,
            "--lr-decay must be above 0 and at most 1": 0 < self.lr_decay <= 1,
        }
        for message, is_satisfied in rules.items():
            if not is_satisfied:
                raise InputError(message)

    @property
    def targets(self) -> list[str]:
        """The columns named by `target`."""
        if self.target is None:
            return []
        return list(self.target) if isinstance(self.target, tuple) else [str(self.target)]

    @property
    def target_slice(self) -> slice:
        """Selects the forecast columns, which come last, from the inputs and from the model's output alike."""
        return slice(None) if self.features == "M" else slice(-max(len(self.targets), 1), None)
