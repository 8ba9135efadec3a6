"""Run the same actions on a replayed model and on an eager copy."""

import copy

import torch
from torch import nn

import tsfast
from tsfast.cuda_graphs import enable_replay

WARMUP_CALLS = 2


class SmallModel(nn.Module):
    """Stands for a host's model: code that tsfast has never seen, around tsfast's layers."""

    def __init__(self, operator="correlation", dropout=0.0):
        super().__init__()
        self.gain = 2.0
        self.embedding, self.head, self.unused = nn.Linear(3, 8), nn.Linear(8, 3), nn.Linear(2, 2)
        if operator == "correlation":
            attention = tsfast.nn.AutoCorrelationLayer(tsfast.nn.AutoCorrelation(), 8, 2)
        else:
            attention = tsfast.nn.AttentionLayer(tsfast.nn.ProbAttention(False, factor=1), 8, 2)
        self.layer = tsfast.nn.InformerEncoderLayer(attention, 8, 8, dropout)
        self.distil = tsfast.nn.DistillingLayer(8)

    def forward(self, x):
        hidden, _ = self.layer(self.embedding(x))
        return self.head(self.distil(hidden))[:, -4:] * self.gain


def count_replays(model):
    return sum(tsfast.get_replay_report(model).replayed.values())


def get_eager_reason(model):
    return tsfast.get_replay_report(model).eager.get("")


def run_training_step(model, x):
    output = model(x)
    output.square().sum().backward()
    return output


def get_generator_states(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


class ModelPair:
    def __init__(self, model, device):
        self.eager, self.device, self.seed = model.to(device), device, 0
        self.replayed = copy.deepcopy(self.eager)
        enable_replay(self.replayed)

    def apply(self, action):
        """For an action that changes a model."""
        action(self.eager)
        action(self.replayed)

    def check(self, action=run_training_step, batch_size=2, requires_grad=False):
        """`action(model, x)` gives equal results, gradients, buffers and generator states on both models."""
        self.seed += 1
        outcomes = []
        for model in (self.eager, self.replayed):
            torch.manual_seed(self.seed)
            x = torch.randn(batch_size, 12, 3).to(next(model.parameters())).requires_grad_(requires_grad)
            with tsfast.use_cuda_graphs(model is self.replayed):
                result = action(model, x)
            grads = {name: parameter.grad for name, parameter in model.named_parameters()}
            outcomes.append((result, x.grad, grads, model.state_dict(), get_generator_states(self.device)))
        expected, actual = outcomes
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def check_until_replayed(self, action=run_training_step, **options):
        replay_count = count_replays(self.replayed)
        for _ in range(WARMUP_CALLS + 2):
            self.check(action, **options)
        assert count_replays(self.replayed) > replay_count, tsfast.get_replay_report(self.replayed)
