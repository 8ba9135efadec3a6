"""Read which queries and delays the operators selected."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from tsfast.cuda_graphs import use_cuda_graphs
from tsfast.ops import Delays

type Selection = Tensor | Delays
_recordings: list[tuple[dict[nn.Module, str], dict[str, Selection]]] = []


@contextmanager
def record_selection(model: nn.Module) -> Iterator[dict[str, Selection]]:
    """Collect each operator's latest selection under its qualified name, for eager calls inside the block.

    ProbSparse gives its active queries [B,H,u]; Auto-Correlation gives `Delays`.
    """
    selections: dict[str, Selection] = {}
    _recordings.append(({module: name for name, module in model.named_modules()}, selections))
    try:
        with use_cuda_graphs(False):  # a replay would not call `store_selection`
            yield selections
    finally:
        _recordings[:] = [(names, others) for names, others in _recordings if others is not selections]


def is_recording() -> bool:
    return bool(_recordings)


def store_selection(module: nn.Module, selection: Selection) -> None:
    for names, selections in _recordings:
        if module in names:
            if isinstance(selection, Delays):
                selection = selection._replace(weights=selection.weights.detach())
            selections[names[module]] = selection
