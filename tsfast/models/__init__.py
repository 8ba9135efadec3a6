"""The two forecasting models. They load the authors' checkpoints with a plain `load_state_dict`."""

from tsfast.models.autoformer import Autoformer
from tsfast.models.informer import Informer, InformerStack

__all__ = ["Autoformer", "Informer", "InformerStack"]
