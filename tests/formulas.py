"""The `reference` backend on float64 copies of its inputs: the oracle for the other two."""

from tsfast.backends.reference import auto_correlation as correlation
from tsfast.backends.reference import decomposition, prob_attention


def sparsity_measure(q, k, sample=None):
    return prob_attention.sparsity_measure(q.double(), k.double(), sample)


def sparse_attention(
    q, k, v, active, scale, causal=False, running_sum=False, bias=None, dropout_mask=None, dropout_scale=1.0
):
    inputs = (x.double() for x in (q, k, v))
    return prob_attention.sparse_attention(
        *inputs, active, bias, dropout_mask, scale, dropout_scale, causal, running_sum
    )


def lag_scores(q, k, length=None):
    length = length or q.shape[1]
    return correlation.lag_scores(q.double().flatten(2), k[:, :length].double().flatten(2), length)


def aggregate_delays(v, delays, weights, length=None):
    """v is [B,S,G,D]; delays and weights are [B,G,K], or [B,K] for all groups alike."""
    length = length or v.shape[1]
    if delays.dim() == 2:
        delays, weights = delays[:, None].expand(-1, v.shape[2], -1), weights[:, None]
    return correlation.aggregate_delays(v[:, :length].double(), delays, weights.double(), length)


def auto_correlation(q, k, v, delays):
    """The operator for given [B,K] delays."""
    return aggregate_delays(v, delays, lag_scores(q, k).gather(1, delays).softmax(-1), q.shape[1])


def series_decomp(x, window):
    return decomposition.decompose(x.double(), None, None, 1.0, window, True)
