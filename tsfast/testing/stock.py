"""Find stock code: installed packages, and the authors' checkouts in the directory that TSFAST_HOSTS names."""

import importlib
import os
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tsfast import models
from tsfast.testing import examples


class MissingHostError(Exception):
    """A package or a checkout is not installed."""


class _OperatorLocation(NamedTuple):
    neuralforecast_path: str
    checkout_name: str
    checkout_path: str


_CHECKOUT_NAMES = {"informer": "Informer2020", "autoformer": "Autoformer"}
_OPERATOR_LOCATIONS = {
    "prob_attention": _OperatorLocation("models.informer.ProbAttention", "Informer2020", "models.attn.ProbAttention"),
    "auto_correlation": _OperatorLocation(
        "models.autoformer.AutoCorrelation", "Autoformer", "layers.AutoCorrelation.AutoCorrelation"
    ),
    "decomposition": _OperatorLocation(
        "common._modules.SeriesDecomp", "Autoformer", "layers.Autoformer_EncDec.series_decomp"
    ),
}
_CLASS_NAMES = {"informer": "Informer", "autoformer": "Autoformer", "dlinear": "DLinear"}


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def require_packages(*packages: str) -> None:
    if missing := [package for package in packages if not is_installed(package)]:
        raise MissingHostError(f"needs {', '.join(missing)}")


def _find_checkout(name: str) -> Path | None:
    directory = os.environ.get("TSFAST_HOSTS")
    return Path(directory, name) if directory and Path(directory, name).is_dir() else None


def _require_checkout(name: str) -> Path:
    if (checkout := _find_checkout(name)) is None:
        raise MissingHostError(f"needs {name} in TSFAST_HOSTS")
    return checkout


def find_operator_host(operator: str) -> str | None:
    """Where the stock operator comes from: "neuralforecast", else "authors", else None."""
    if is_installed("neuralforecast"):
        return "neuralforecast"
    return "authors" if _find_checkout(_OPERATOR_LOCATIONS[operator].checkout_name) else None


def _import_attribute(path: str) -> Any:
    module_name, _, attribute = path.rpartition(".")
    return getattr(importlib.import_module(module_name), attribute)


def import_operator_class(operator: str, host: str | None) -> Any:
    location = _OPERATOR_LOCATIONS[operator]
    if host == "neuralforecast":
        return _import_attribute(f"neuralforecast.{location.neuralforecast_path}")
    if host is None:
        raise MissingHostError(f"needs neuralforecast, or {location.checkout_name} in TSFAST_HOSTS")
    with examples.use_checkout(_require_checkout(location.checkout_name)):
        return _import_attribute(location.checkout_path)


def make_importable(model_name: str) -> AbstractContextManager[None]:
    """`torch.compile` imports a model's modules by name, and the authors' checkouts are not on `sys.path`."""
    host, _, architecture = model_name.partition("_")
    checkout = _find_checkout(_CHECKOUT_NAMES[architecture]) if host == "authors" else None
    return nullcontext() if checkout is None else examples.use_checkout(checkout)


def _build_tsfast_example(class_name: str, sizes: examples.Sizes) -> examples.Example:
    options = {name: value for name, value in vars(sizes).items() if value is not None and name != "batch"}
    if class_name == "Informer":
        options["eval_seed"] = None  # sample keys as the authors' model does
    model = getattr(models, class_name)(7, 7, 7, **options)
    return examples.Example(
        model, examples.generate_research_inputs(sizes, 7), lambda model, inputs: model(*inputs.values())
    )


def build_example(model_name: str, sizes: examples.Sizes) -> examples.Example:
    """`model_name` is `<host>_<architecture>`. The hosts are nf, hf, authors, and models for `tsfast.models`."""
    host, architecture = model_name.split("_")
    class_name = _CLASS_NAMES[architecture]
    if host == "models":
        return _build_tsfast_example(class_name, sizes)
    if host == "nf":
        require_packages("neuralforecast")
        return examples.build_neuralforecast_example(class_name, sizes)
    if host == "hf":
        require_packages("transformers")
        # With LayerDrop, steps would differ in their amount of work.
        return examples.build_huggingface_example(class_name, sizes, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    return examples.build_research_example(_require_checkout(_CHECKOUT_NAMES[architecture]), class_name, sizes)
