"""Children for the probes of layers. No two of them commute and none is an identity, so a change of order shows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsfast.hosts.adapter import ProbeCase, RunHost
from tsfast.hosts.signatures import CallTemplate
from tsfast.hosts.verification.errors import MismatchError

D_MODEL = 6
_LENGTH, _SOURCE_LENGTH = 12, 9  # in the first layer case
_EXTRA_KEYWORD = "any_other_keyword"


class ElementwiseStub(nn.Module):
    """Replaces a dropout module or an activation."""

    # What the real child may be if the host and the adapter call it with different axis orders.
    equivalent_types = (
        *(nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.ELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.Tanh, nn.Sigmoid),
        *(F.relu, F.gelu, F.elu, F.silu, F.mish, F.leaky_relu, torch.relu, torch.tanh, torch.sigmoid),
    )

    def __init__(self, frequency: float) -> None:
        super().__init__()
        self.frequency = frequency

    def forward(self, x: Tensor) -> Tensor:
        return x / 2 + torch.sin(self.frequency * x)


class AttentionStub(nn.Module):
    """Logs its arguments. Its result mixes time steps, and gives each tensor argument a different gradient."""

    def __init__(self, returns_tensor: bool = False) -> None:
        super().__init__()
        self.projection, self.returns_tensor = nn.Linear(D_MODEL, D_MODEL), returns_tensor
        self.call_log: list[tuple[Any, Any]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.call_log.append((args, kwargs))
        queries, *sources = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        context = sum(torch.sin((index + 1) * x).mean(1, keepdim=True) for index, x in enumerate(sources))
        output = self.projection(queries.flip(1) + context)
        return output if self.returns_tensor else (output, output.sum(2))


def generate_layer_cases(
    forwarded_names: Sequence[str], attributes: Mapping[str, Any], has_source: bool
) -> Iterator[ProbeCase]:
    """Calls with all, none and each of the arguments that a layer only forwards. Each holds its own name."""

    def generate_inputs(batch: int, length: int, source_length: int) -> dict[str, Tensor]:
        x, source = torch.randn(batch, length, D_MODEL), torch.randn(batch, source_length, D_MODEL)
        return {"x": x, "source": source} if has_source else {"x": x}

    forwarded = {name: name for name in forwarded_names} | {"extra_kwargs": {_EXTRA_KEYWORD: "extra_kwargs"}}
    yield ProbeCase(generate_inputs(5, _LENGTH, _SOURCE_LENGTH) | forwarded, attributes)
    yield ProbeCase(generate_inputs(1, 1, 1), attributes)
    yield ProbeCase(generate_inputs(2, 5, 23), attributes)
    for name in forwarded_names:
        yield ProbeCase({**generate_inputs(1, 3, 3), name: name}, attributes)


def infer_call_templates(case: ProbeCase, run_host: RunHost) -> dict[str, CallTemplate]:
    """How the host calls each of its attention modules. `case` is the first of `generate_layer_cases`."""

    def convert_argument(value: Any) -> Any:
        if isinstance(value, Tensor):
            value = "x" if value.shape[1:2] == (_LENGTH,) else "source"
        if isinstance(value, str) and value not in case.arguments:
            raise MismatchError("it calls its attention with an argument of its own")
        return value

    module_copy, _ = run_host(case)
    templates = {}
    for name, child in module_copy.named_children():
        if isinstance(child, AttentionStub):
            if len(child.call_log) != 1:
                raise MismatchError(f"it calls `{name}` {len(child.call_log)} times")
            ((args, kwargs),) = child.call_log
            template_kwargs = {key: convert_argument(value) for key, value in kwargs.items() if key != _EXTRA_KEYWORD}
            templates[name] = CallTemplate(
                tuple(map(convert_argument, args)), template_kwargs, _EXTRA_KEYWORD in kwargs
            )
    return templates
