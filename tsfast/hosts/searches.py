"""NeuralForecast's `Auto` models, which build a new model for each trial, sometimes in another process."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from tsfast.hosts.recognition import OPERATOR_NAME


class Builder:
    """Replaces a search's `cls_model`. It can be pickled, and so reaches Ray's workers.

    `kind` is the model class, and `prepare` is called on each new model. Stored pickles contain these names.
    """

    def __init__(self, kind: type[nn.Module], prepare: Callable[[nn.Module], object]) -> None:
        self.kind, self.prepare = kind, prepare

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = self.kind(*args, **kwargs)
        self.prepare(model)
        return model

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` look up special methods before `kind` is set.
        if name == "kind" or (name.startswith("__") and name != "__name__"):
            raise AttributeError(name)
        return getattr(self.kind, name)


def get_builder(module: nn.Module) -> Builder | None:
    builder = vars(module).get("cls_model")
    return builder if isinstance(builder, Builder) else None


def is_supported_search(module: nn.Module) -> bool:
    """Class names suffice here, since each model that the search builds is recognised like any other."""
    model_class = vars(module).get("cls_model")
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        return False
    names = (name for base in model_class.__mro__ for name in dir(sys.modules.get(base.__module__)))
    return any(map(OPERATOR_NAME.search, names))
