"""Whatever autograd offers on an eager call gives the same result on a replayed one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsfast
from tests.cuda_graphs.support import ModelPair, SmallModel, count_replays, get_eager_reason, run_training_step
from tsfast.cuda_graphs import enable_replay


@pytest.fixture(params=["correlation", "probsparse"])
def pair(request, device):
    has_dropout = request.param == "correlation" or device.type == "cuda"
    return ModelPair(SmallModel(request.param, 0.2 * has_dropout), device)


def run_gradient_penalty(model, x):
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    grad.square().sum().backward()
    return grad


def differentiate_one_parameter(model, x):
    return torch.autograd.grad(model(x).square().sum(), model.head.weight)


def compute_batched_gradients(model, x):
    output = model(x)
    return torch.autograd.grad(output, x, torch.randn(2, *output.shape, device=x.device), is_grads_batched=True)


def change_everything_between_backward_passes(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    other = model(x.detach().flip(1).requires_grad_())
    model.eval()
    model.gain += 1
    output.square().sum().backward()
    other.sum().backward()
    model.train()
    model.gain -= 1
    return output


@pytest.mark.parametrize(
    "action", [differentiate_one_parameter, compute_batched_gradients, change_everything_between_backward_passes]
)
def test_unusual_backward_passes(pair, action):
    pair.check_until_replayed(action, requires_grad=True)


def test_second_derivatives(pair):
    """Recomputation sums the paths through the forward pass in another order, so the results differ by rounding."""
    for _ in range(3):
        pair.check(requires_grad=True)
    results = []
    for model in (pair.eager, pair.replayed):
        torch.manual_seed(0)
        model.zero_grad()
        x = torch.randn(2, 12, 3).to(pair.device).requires_grad_()
        with tsfast.use_cuda_graphs(model is pair.replayed):
            results.append((run_gradient_penalty(model, x), x.grad, model.embedding.weight.grad))
    assert count_replays(pair.replayed) == 2
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


def test_a_signature_that_is_always_recomputed_becomes_eager(pair):
    for _ in range(7):
        pair.check(compute_batched_gradients, requires_grad=True)
    assert "backward pass is repeated" in get_eager_reason(pair.replayed)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(pair, use_reentrant):
    def run_checkpointed_step(model, x):
        return run_training_step(lambda x: checkpoint(model, x, use_reentrant=use_reentrant), x)

    for _ in range(4):
        pair.check(run_checkpointed_step, requires_grad=True)


def test_outputs_and_gradients_are_fresh_tensors(pair):
    pair.check_until_replayed()
    model, x = pair.replayed, torch.randn(2, 12, 3, device=pair.device)
    model.zero_grad()
    results = [run_training_step(model, x).detach(), model.head.weight.grad]
    expected = [result.clone() for result in results]
    model.zero_grad()
    run_training_step(model, x + 1)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_errors_of_autograd_are_kept(pair):
    pair.check_until_replayed()
    model, x = pair.replayed, torch.randn(2, 12, 3, device=pair.device)
    with pytest.raises(RuntimeError, match="a second time"):
        run_training_step(model, x).sum().backward()
    output = model(x)
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        return {"first": self.first(x), "second": [self.second(x), None], "index": x.argmax(1)}


def test_an_unused_output_leaves_its_parameters_without_gradients(device):
    pair = ModelPair(TwoHeads(), device)
    for _ in range(8):
        pair.check(lambda model, x: run_training_step(lambda x: model(x)["first"], x))
    assert pair.replayed.second.weight.grad is None
    assert get_eager_reason(pair.replayed) is None

    def differentiate_heads_separately(model, x):
        result = model(x)
        result["first"].sum().backward()
        result["second"][0].sum().backward()
        return result

    pair.check(differentiate_heads_separately)


def test_distributed_data_parallel(device, tmp_path):
    pair = ModelPair(SmallModel(), device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        wrappers = {
            model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            for model in (pair.eager, pair.replayed)
        }
        pair.check_until_replayed(lambda model, x: run_training_step(wrappers[model], x))
    finally:
        dist.destroy_process_group()


def test_tied_parameters(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    ModelPair(model, device).check_until_replayed()


def test_a_compiled_model_is_traced_without_replay(device):
    model, x = SmallModel().to(device).eval(), torch.randn(2, 12, 3, device=device)
    expected = model(x)
    enable_replay(model)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    assert count_replays(model) == 0
