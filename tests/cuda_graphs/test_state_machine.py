"""After any sequence of the things that training loops do, a replayed model equals the eager one bit for bit."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.cuda_graphs.support import WARMUP_CALLS, ModelPair, SmallModel, count_replays, run_training_step
from tsfast.cuda_graphs import unit


def run_inference(model, x):
    with torch.inference_mode():
        return model(x).clone()


def run_without_gradients(model, x):
    with torch.no_grad():
        return model(x)


def run_autocast_step(model, x):
    scaler = torch.amp.GradScaler(x.device.type, init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with torch.autocast(x.device.type, torch.bfloat16):
        output = model(x)
    scaler.scale(output.float().square().sum()).backward()
    scaler.step(optimizer)
    return output


def run_two_forward_passes(model, x):
    first, second = model(x), model(x.flip(1))
    (first * second).sum().backward()
    return first, second


def run_inference_before_backward(model, x):
    output, other = model(x), run_without_gradients(model, x.flip(1))
    output.square().sum().backward()
    return output, other


def run_two_backward_passes(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()
    return output


def run_with_in_place_edits(model, x):
    """The embedding saves its input, so an eager call tolerates a refill only after the backward pass."""
    window = x.detach().clone()
    output = model(window).mul_(3)
    output.square().sum().backward()
    window.zero_()
    return output


CALLS = [
    run_training_step,
    run_inference,
    run_without_gradients,
    run_autocast_step,
    run_two_forward_passes,
    run_inference_before_backward,
    run_two_backward_passes,
    run_with_in_place_edits,
]


class TrainingLoop(RuleBasedStateMachine):
    def __init__(self, operator, device, replay_counts):
        super().__init__()
        torch.manual_seed(0)
        # On a CPU, key samples and dropout share one generator, so their order would differ under replay.
        self.allows_dropout = operator == "correlation" or device.type == "cuda"
        self.pair = ModelPair(SmallModel(operator, 0.2 * self.allows_dropout), device)
        self.hooks, self.replay_counts = [], replay_counts
        self.pair.check_until_replayed()

    def change_models(self, action):
        self.pair.apply(action)
        self.pair.check()

    @rule(call=st.sampled_from(CALLS), batch_size=st.sampled_from([2, 2, 3]), requires_grad=st.booleans())
    def call_repeatedly(self, call, batch_size, requires_grad):
        for _ in range(WARMUP_CALLS + 1):
            self.pair.check(call, batch_size, requires_grad)

    @rule()
    def clip_and_step(self):
        def update_parameters(model):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()

        self.change_models(update_parameters)

    @rule(name=st.sampled_from(["", "layer.dropout", "distil.norm"]), is_training=st.booleans())
    def set_mode(self, name, is_training):
        self.change_models(lambda model: model.get_submodule(name).train(is_training))

    @rule(assign=st.booleans())
    def load_state_dict(self, assign):
        state = {name: x * 0.5 if x.is_floating_point() else x for name, x in self.pair.eager.state_dict().items()}
        self.change_models(lambda model: model.load_state_dict(copy.deepcopy(state), assign=assign))

    @rule()
    def move_tensors(self):
        self.change_models(lambda model: model.to("cpu", torch.float64).to(self.pair.device, torch.float32))

    @rule()
    def continue_with_deep_copies(self):
        self.remove_hooks()
        self.replay_counts.append(count_replays(self.pair.replayed))
        self.pair.eager, self.pair.replayed = copy.deepcopy((self.pair.eager, self.pair.replayed))
        self.pair.check()

    @rule(name=st.sampled_from(["", "head", "layer.conv1"]))
    def add_forward_hook(self, name):
        def register_hook(model):
            self.hooks.append(model.get_submodule(name).register_forward_hook(lambda _, args, output: output + 1))

        self.change_models(register_hook)

    @rule()
    def add_gradient_hook(self):
        self.change_models(lambda model: self.hooks.append(model.head.weight.register_hook(lambda grad: grad * 2)))

    @rule()
    def remove_hooks(self):
        while self.hooks:
            self.hooks.pop().remove()
        self.pair.check()

    @rule(name=st.sampled_from(["embedding", "layer"]), requires_grad=st.booleans())
    def freeze_parameters(self, name, requires_grad):
        self.change_models(lambda model: model.get_submodule(name).requires_grad_(requires_grad))

    @rule(dropout_p=st.sampled_from([0.0, 0.5]), gain=st.sampled_from([2.0, 3.0]))
    def change_settings(self, dropout_p, gain):
        def assign_settings(model):
            model.layer.dropout.p, model.gain = dropout_p * self.allows_dropout, gain

        self.change_models(assign_settings)

    def teardown(self):
        self.replay_counts.append(count_replays(self.pair.replayed))


@pytest.mark.parametrize("operator", ["correlation", "probsparse"])
def test_replay_equals_eager_calls(operator, device, monkeypatch):
    monkeypatch.setattr(unit, "INITIAL_CAPTURE_CREDIT", 100)
    replay_counts, example_count = [], 6
    run_state_machine_as_test(
        lambda: TrainingLoop(operator, device, replay_counts),
        settings=settings(max_examples=example_count, stateful_step_count=16, phases=["generate"]),
    )
    assert sum(replay_counts) > 4 * example_count
