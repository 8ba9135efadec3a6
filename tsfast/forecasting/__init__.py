"""From a table to a trained Informer or Autoformer, its scores and its forecasts."""

from importlib.util import find_spec

if _missing_packages := [
    name for name in ("pandas", "charset_normalizer", "safetensors", "filelock", "tqdm") if not find_spec(name)
]:
    raise ModuleNotFoundError(
        f'forecasting needs {", ".join(_missing_packages)}: run pip install ".[forecast]" in the tsfast checkout'
    )

from tsfast.forecasting.diagnostics import InputError
from tsfast.forecasting.evaluation import Evaluation, evaluate
from tsfast.forecasting.exporting import export
from tsfast.forecasting.io.reading import read_series
from tsfast.forecasting.runs import Explanation, Run
from tsfast.forecasting.settings import Settings
from tsfast.forecasting.training.protocol import train

__all__ = ["Evaluation", "Explanation", "InputError", "Run", "Settings", "evaluate", "export", "read_series", "train"]
