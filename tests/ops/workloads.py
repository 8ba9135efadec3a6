"""Small calls of public functions and modules, which together reach every op, and a recorder of the ops' arguments."""

from collections import defaultdict
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import tsfast
from tests.accuracy import generate_series
from tsfast import ops
from tsfast.ops.definition import OPS, Op
from tsfast.ops.dropout import apply_dropout, draw_in_bulk_op
from tsfast.ops.feed_forward import FeedForward, feed_forward_update
from tsfast.ops.pooling import elu_max_pool
from tsfast.ops.projection import Affine, compose, fork_and_project, onednn_projection_op, project

BATCH, LENGTH, HEADS, HEAD_DIM = 2, 12, 1, 8  # Triton's interpreter takes time for each sample and head
D_MODEL = HEADS * HEAD_DIM


class Workload(nn.Module):
    """`function(*modules, x, y, z)` on three series [B,L,D_MODEL]."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.modules_in_use = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        outputs = tree_leaves(self.function(*self.modules_in_use, *inputs))
        return [x for x in outputs if isinstance(x, Tensor) and x.requires_grad]


def split_heads(*inputs):
    return [x.unflatten(2, (HEADS, HEAD_DIM)) for x in inputs]


def get_lengths(x):
    return torch.tensor([LENGTH - 5, LENGTH], device=x.device)


def run_prob_attention(*inputs):
    q, k, v = split_heads(*inputs)
    active = ops.top_queries(ops.sparsity_measure(q, k), 4)
    return (
        ops.prob_attention(q, k, v, 2, measure="shared"),
        ops.prob_attention(q, k, v, 2, measure="exact", causal=True, lengths=get_lengths(q)),
        ops.sparse_attention(q, k, v, active, causal=True, fill="mean"),
    )


def run_full_attention(*inputs):
    return tsfast.nn.FullAttention(attention_dropout=0.0)(*split_heads(*inputs))


def run_auto_correlation(*inputs):
    q, k, v = split_heads(*inputs)
    delays, weights, _ = ops.top_delays(q, k, 3, shared=True)
    return (
        ops.lag_scores(q, k),
        ops.aggregate_delays(v, delays, weights),
        ops.auto_correlation(q, k, v, 1, lengths=get_lengths(q)),
        ops.auto_correlation(q[:1, ..., :2], k[:1, ..., :2], v[:1, ..., :2], 1, granularity="channel"),
    )


def create_decomposition(dropout):
    def run(x, update, _):
        lengths = get_lengths(x)
        return ops.series_decomp(x, 5), ops.residual_decomp(x, update, 4, dropout=dropout, lengths=lengths)

    return Workload(run)


def create_informer(dropout):
    def create_attention(operator):
        return tsfast.nn.AttentionLayer(operator, D_MODEL, HEADS)

    def run(layer, distilling, norm, x, cross, _):
        return norm(distilling(layer(x, cross)))[0]

    self_attention = create_attention(tsfast.nn.ProbAttention(True, 2))
    cross_attention = create_attention(tsfast.nn.FullAttention(False, attention_dropout=dropout))
    layer = tsfast.nn.InformerDecoderLayer(self_attention, cross_attention, D_MODEL, 16, dropout, "gelu")
    return Workload(run, layer, tsfast.nn.DistillingLayer(D_MODEL), tsfast.nn.Encoder([], None, nn.LayerNorm(D_MODEL)))


def create_autoformer(dropout):
    correlations = [tsfast.nn.AutoCorrelationLayer(tsfast.nn.AutoCorrelation(), D_MODEL, HEADS) for _ in range(2)]
    layer = tsfast.nn.AutoformerDecoderLayer(*correlations, D_MODEL, 2, 16, 5, dropout, "gelu")
    decoder = tsfast.nn.AutoformerDecoder([layer], tsfast.nn.SeasonalNorm(D_MODEL))
    return Workload(lambda decoder, x, cross, _: decoder(x, cross[:, :9]), decoder)


def create_embedding(dropout):
    embedding = tsfast.nn.SeriesEmbedding(3, D_MODEL, dropout=dropout)
    return Workload(lambda embedding, x, y, _: embedding(x[..., :3].detach(), y[..., :4].sin()), embedding)


def create_remaining_ops(dropout):
    """Ops that modules reach only at large sizes, in compiled graphs or with unusual children."""

    def run(first, second, conv, square, x, *_):
        first, second, conv, square = (Affine(module.weight, module.bias) for module in (first, second, conv, square))
        return (
            onednn_projection_op(x, *first, 0),
            draw_in_bulk_op.run_on("pytorch", torch.tensor(7), [3, 5], 0.25),
            apply_dropout(x, dropout),
            feed_forward_update(x, FeedForward(first, second, "gelu", dropout)),
            project(x, conv, 1),
            project(x.repeat(1, 1, 2), square),
            compose(second.weight, first, shift=second.bias, scale=0.5),
            fork_and_project(x, first, first),
            elu_max_pool(x.repeat(1, 1, 3)),
        )

    return Workload(
        run, nn.Linear(D_MODEL, 16), nn.Linear(16, D_MODEL), nn.Conv1d(D_MODEL, D_MODEL, 3), nn.Linear(16, 16)
    )


WORKLOADS = {
    "prob_attention": lambda dropout: Workload(run_prob_attention),
    "full_attention": lambda dropout: Workload(run_full_attention),
    "auto_correlation": lambda dropout: Workload(run_auto_correlation),
    "decomposition": create_decomposition,
    "informer": create_informer,
    "autoformer": create_autoformer,
    "embedding": create_embedding,
    "remaining_ops": create_remaining_ops,
}


def create_inputs(device, level=None):
    """Standard normal series, or unscaled ones at `level`."""
    shape = (3, BATCH, LENGTH, D_MODEL)
    inputs = torch.randn(shape) if level is None else generate_series(shape, level)
    return [x.to(device, copy=True).requires_grad_() for x in inputs]


def copy_arguments(args, dtype=None):
    """Leaves with the same values and `requires_grad`. Floating-point ones are converted to `dtype`."""

    def copy_tensor(x):
        target = dtype if dtype is not None and x.is_floating_point() else x.dtype
        return x.detach().to(target, copy=True).requires_grad_(x.requires_grad)

    return tree_map_only(Tensor, copy_tensor, tuple(args))


def record_calls(backend, device, dropout, level=None):
    """{op name: [args]} for the calls that the workloads make on `backend`, without repeats of a signature.

    With `dropout`, only calls of hand-written passes are recorded, since the others draw masks that cannot be shared.
    """
    calls, run_on = defaultdict(dict), Op.run_on

    def record_run_on(op, selected_backend, *args):
        if not dropout or op.find_implementation(backend, args) is not None:
            signature = repr(tree_map_only(Tensor, lambda x: (x.shape, x.dtype), args))
            calls[op.name].setdefault(signature, copy_arguments(args))
        if backend == "triton" and op.find_implementation(backend, args) is not None:
            return op.reference(*args)  # the interpreter would take most of the test's time
        return run_on(op, selected_backend, *args)

    torch.manual_seed(0)
    with tsfast.use_backend(backend), mock.patch.object(Op, "run_on", record_run_on):
        for create_workload in WORKLOADS.values():
            create_workload(dropout).to(device)(*create_inputs(device, level))
    return {name: list(calls[name].values()) for name in OPS}
