"""Code whose effects a replay would lose runs eagerly, and a change to anything that pure code reads takes effect."""

import math
import random
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tsfast
from tests.cuda_graphs.support import ModelPair, count_replays, get_eager_reason, run_training_step

OFFSET = 1.0


def add_offset(x, factor=2):
    return x + OFFSET * factor


def create_model(forward):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.linear, model.history, model.call_count = nn.Linear(3, 3), [], 0
    model.register_buffer("total", torch.zeros(()))
    return model


def count_calls(self, x):
    self.call_count += 1
    return self.linear(x) * self.call_count


def append_history(self, x):
    self.history.append(1)
    return self.linear(x) * len(self.history)


def branch_on_data(self, x):
    return self.linear(x) if x.sum() > 0 else -self.linear(x)


def update_buffer(self, x):
    self.total.data.add_(1)
    return self.linear(x) + self.total


def edit_input(self, x):
    return self.linear(x.mul_(2))


def register_gradient_hook(self, x):
    output = self.linear(x)
    output.register_hook(torch.neg)
    return output


def return_intermediate(self, x):
    hidden = self.linear(x)
    return hidden.tanh(), hidden


def create_forward_with_empty_cell():
    deleted = None

    def forward(self, x):
        return self.linear(x) if x.dim() else deleted

    del forward.__closure__[0].cell_contents
    return forward


IMPURE_FORWARDS = {
    "cannot be audited": create_forward_with_empty_cell(),
    "sparse or nested": lambda self, x: self.linear(x.to_sparse().to_dense()),
    "assigns or imports `call_count`": count_calls,
    "changes its own attributes": append_history,
    "reads tensor data": branch_on_data,
    "add_.Tensor changes an input, a parameter or a buffer": update_buffer,
    "mul_.Tensor changes an input, a parameter or a buffer": edit_input,
    "uses `register_hook`": register_gradient_hook,
    "computed from another output": return_intermediate,
    "shares memory with an input": lambda self, x: (self.linear(x), x[:, 1:]),
    "Random.random": lambda self, x: self.linear(x) * random.random(),
    "rand": lambda self, x: self.linear(x) * np.random.rand(),
    "print": lambda self, x: print(end="") or self.linear(x),
    "getattr": lambda self, x: getattr(self.linear, "wei" + "ght"[: x.dim()]) * x[..., :3, :],
    "passes its module": lambda self, x: branch_on_data(self, x),
    "builds a tensor from Python values": lambda self, x: self.linear(x) + torch.tensor([1.0, 2, 3], device=x.device),
}


@pytest.mark.parametrize(("reason", "forward"), IMPURE_FORWARDS.items(), ids=list(IMPURE_FORWARDS))
def test_impure_code_runs_eagerly(reason, forward, device):
    def run_seeded(model, x):
        random.seed(pair.seed)
        np.random.seed(pair.seed)
        return model(x)

    pair, reasons = ModelPair(create_model(forward), device), []
    for _ in range(5):
        pair.check(run_seeded)
        reasons.append(get_eager_reason(pair.replayed))
    assert count_replays(pair.replayed) == 0
    if forward is append_history:  # no state recurs, so none is observed
        reason = "change from call to call"
    assert any(reason in actual for actual in reasons), reasons


class Base(nn.Module):
    exponent = 1

    def forward(self, x):
        return x**self.exponent


class Configurable(Base):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.layers[0].weighting = self.layers[1].weighting = 1.0
        self.options, self.scales, self.activation = Namespace(shift=0.0), [1.0], F.relu

    @property
    def shift(self):
        return self.options.shift

    def apply_layers(self, x):
        for layer in self.layers:
            x = layer(x) * layer.weighting
        return x

    def forward(self, x):
        x = self.activation(self.apply_layers(super().forward(x))) * math.prod(scale for scale in self.scales)
        return add_offset(x) + self.shift + (self.extra if hasattr(self, "extra") else 0)


EDITS = {
    "namespace": lambda model, patch: setattr(model.options, "shift", 2.0),
    "list": lambda model, patch: model.scales.append(3.0),
    "function attribute": lambda model, patch: setattr(model, "activation", torch.tanh),
    "new attribute": lambda model, patch: setattr(model, "extra", 5),
    "attribute of a loop variable": lambda model, patch: setattr(model.layers[1], "weighting", 2.0),
    "removed child": lambda model, patch: model.layers.pop(0),
    "parameter data": lambda model, patch: setattr(model.layers[0].weight, "data", model.layers[0].weight.data * 2),
    "instance forward": lambda model, patch: setattr(model.layers[0], "forward", torch.sin),
    "class attribute": lambda model, patch: patch.setattr(Base, "exponent", 2),
    "method": lambda model, patch: patch.setattr(Configurable, "apply_layers", lambda self, x: self.layers[0](x)),
    "forward": lambda model, patch: patch.setattr(Configurable, "forward", Configurable.apply_layers),
    "inherited forward": lambda model, patch: patch.setattr(Base, "forward", lambda self, x: -x),
    "library forward": lambda model, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight),
    "global": lambda model, patch: patch.setattr(sys.modules[__name__], "OFFSET", 4.0),
    "default": lambda model, patch: patch.setattr(add_offset, "__defaults__", (7,)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=list(EDITS))
def test_an_edit_takes_effect_and_replay_resumes(edit, device, monkeypatch):
    pair = ModelPair(Configurable(), device)
    pair.check_until_replayed()
    pair.apply(lambda model: edit(model, monkeypatch))
    pair.check_until_replayed()


def test_an_equal_setting_keeps_the_graphs(device):
    pair = ModelPair(Configurable(), device)
    pair.check_until_replayed()
    pair.replayed.options.shift = float("0")
    pair.check()
    assert get_eager_reason(pair.replayed) is None


OBSERVERS = {
    "a profiler": lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "hook on saved tensors": torch.autograd.graph.save_on_cpu,
    "a function mode": lambda: torch.device("cpu"),
    "global module hook": lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
    "turned off": lambda: tsfast.use_cuda_graphs(False),
}


@pytest.mark.parametrize(("reason", "create_observer"), OBSERVERS.items(), ids=list(OBSERVERS))
def test_observers_get_eager_calls(reason, create_observer, device):
    pair = ModelPair(Configurable(), device)
    pair.check_until_replayed()
    with create_observer():
        run_training_step(pair.replayed, torch.randn(2, 12, 3, device=device))
    assert reason in get_eager_reason(pair.replayed)
