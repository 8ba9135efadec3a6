# mypy: allow-untyped-defs
"""ProbSparse's sparsity measure: the largest sampled score of each query, minus their sum over the key length."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import (
    CACHE_LINE_BYTES,
    MAX_HEAD_DIM,
    MIN_DOT_SIZE,
    Options,
    cache_config,
    ceil_div,
    count_resident_threads,
    count_warps,
    fit_block,
    get_dot_dtype,
    limit_registers,
    next_power_of_2,
    partition_rows,
)
from ..common.device import Hardware, get_dot_precision, get_hardware
from ..common.dropout import hash_bits
from ..common.launcher import get_strides, launch
from ..common.tiles import get_head_matrix, get_offset, get_pointers, load_tile, split_index
from .lengths import get_count_table, get_sparse_count, load_length

_SIZE_ARGUMENTS = ["head_count", "length", "padded_key_length", "sample_count", "seed"]


@cache_config
def get_gather_config(length: int, key_length: int, head_dim: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    block_e = next_power_of_2(head_dim)
    line_size = min(block_e, CACHE_LINE_BYTES // dtype.itemsize)
    # Loads are scalar unless Triton can prove that rows are aligned.
    lane_count = line_size * dtype.itemsize // 16 if head_dim % 16 == 0 else min(line_size, 8)
    thread_count = count_resident_threads(key_length * max(head_dim * dtype.itemsize, CACHE_LINE_BYTES), gpu)
    block_l = fit_block(ceil_div(length, 4), 32, thread_count // lane_count)
    return {
        "BLOCK_L": block_l,
        "BLOCK_E": block_e,
        "LINE_SIZE": line_size,
        "LANE_COUNT": lane_count,
        "num_warps": count_warps(block_l * lane_count, gpu),
        # 1,024 threads imply this limit, and ptxas spills if it is also stated.
        **(limit_registers(64, gpu) if block_l * lane_count < 1024 else {}),
    }


@cache_config
def get_dense_measure_config(head_dim: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    block_e = fit_block(head_dim, MIN_DOT_SIZE, MAX_HEAD_DIM)
    row_bytes = block_e * get_dot_dtype(dtype, gpu).itemsize
    return {
        "BLOCK_L": 128 if row_bytes <= 128 else 64 if row_bytes <= 512 else 32,
        "BLOCK_S": fit_block(8192 // row_bytes, MIN_DOT_SIZE, 64),
        "BLOCK_E": block_e,
        "num_warps": 8 if row_bytes <= 128 else 4,
        "num_stages": 3 if row_bytes <= 256 and not gpu.is_amd else 2,
    }


@triton.jit
def _hash_key_length(seed, key_length):
    return hash_bits(hash_bits(tl.cast(seed, tl.uint32)) ^ tl.cast(key_length, tl.uint32))


@triton.jit
def _bound_keys(keys, key_length, IS_PADDED: tl.constexpr):
    """Sampled keys within [0, `key_length`). As unsigned numbers, negative ones are too large as well."""
    keys = keys.to(tl.uint32)
    return keys % tl.cast(key_length, tl.uint32) if IS_PADDED else tl.minimum(keys, tl.cast(key_length - 1, tl.uint32))


@triton.jit
def _compute_partial_scores(query_lines, k_head, keys, E: tl.constexpr, LANE_COUNT: tl.constexpr):
    """[rows, LANE_COUNT]: each lane's part of the dot product of a row's query with its key, with no shuffles."""
    row_count: tl.constexpr = query_lines[0].shape[0]
    line_size: tl.constexpr = query_lines[0].shape[1]
    partial_scores = None
    for i in tl.static_range(len(query_lines)):
        columns = i * line_size + tl.arange(0, line_size)[None, :]
        products = query_lines[i] * tl.load(get_pointers(k_head, keys, columns), columns < E, other=0).to(tl.float32)
        line_scores = tl.sum(products.reshape(row_count, LANE_COUNT, line_size // LANE_COUNT), 2)
        partial_scores = line_scores if i == 0 else partial_scores + line_scores
    return partial_scores


@triton.jit
def _reduce_scatter(tiles, lanes, BIT: tl.constexpr = 1):
    """Sum each of n `tiles` [rows, n] over its lanes, and leave the j-th sum in lane j.

    Partner lanes swap so that each adds up half of the tiles. That takes n - 1 shuffles, where `tl.sum` takes n log n.
    """
    if len(tiles) == 1:
        sums = tiles[0]
    else:
        is_upper = (lanes & BIT) != 0
        reduced = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(0, len(tiles), 2):
            own = tl.where(is_upper, tiles[i + 1], tiles[i])
            sent = tl.where(is_upper, tiles[i], tiles[i + 1])
            reduced += (own + tl.gather(sent, lanes ^ BIT, 1),)
        sums = _reduce_scatter(reduced, lanes, 2 * BIT)
    return sums


@triton.jit(do_not_specialize=[*_SIZE_ARGUMENTS, "rows_per_program"])
def sparsity_measure_gather_kernel(
    q, k, sample, key_lengths, measure, q_strides, k_strides, sample_strides,
    head_count, length, padded_key_length, sample_count, seed, count_table, rows_per_program,
    E: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_E: tl.constexpr, LINE_SIZE: tl.constexpr, LANE_COUNT: tl.constexpr,
):  # fmt: skip
    """Each query has its own keys. A program stays on one head, so that the head's keys stay in its L1 cache.

    `LANE_COUNT` threads share a query. They read rows a cache line at a time, and take as many samples in each step.
    """
    pair, chunk = split_index(tl.program_id(0), tl.cdiv(length, rows_per_program))
    batch, head = split_index(pair, head_count)
    key_length = load_length(key_lengths, batch, padded_key_length)
    if count_table is not None:
        sample_count = tl.minimum(sample_count, get_sparse_count(key_length, count_table))
    q_head = get_head_matrix(q, q_strides, batch, head, length, E)
    k_head = get_head_matrix(k, k_strides, batch, head, key_length, E)
    lanes = tl.arange(0, LANE_COUNT)[None, :].broadcast_to(BLOCK_L, LANE_COUNT)

    for start in range(chunk * rows_per_program, tl.minimum((chunk + 1) * rows_per_program, length), BLOCK_L):
        rows = start + tl.arange(0, BLOCK_L)[:, None]
        query_lines = ()  # type: tuple[tl.tensor, ...]
        for column in tl.static_range(0, BLOCK_E, LINE_SIZE):
            query_lines += (load_tile(q_head, rows, column + tl.arange(0, LINE_SIZE)[None, :]).to(tl.float32),)
        if sample is not None:
            row_samples = sample + get_offset(tl.minimum(rows, length - 1), sample_strides[0])
        else:
            row_hashes = hash_bits(_hash_key_length(seed, key_length) ^ rows.to(tl.uint32))
        row_max = tl.full([BLOCK_L, LANE_COUNT], -float("inf"), tl.float32)
        total = tl.zeros([BLOCK_L, LANE_COUNT], tl.float32)
        for first in range(0, sample_count, LANE_COUNT):
            is_sampled = first + lanes < sample_count
            if sample is not None:
                keys = tl.load(row_samples + get_offset(first + lanes, sample_strides[1]), is_sampled, other=0)
            else:
                keys = hash_bits(row_hashes ^ (first + lanes).to(tl.uint32))
            keys = _bound_keys(keys, key_length, key_lengths is not None)
            partial_scores = ()  # type: tuple[tl.tensor, ...]
            for lane in tl.static_range(LANE_COUNT):
                lane_keys = tl.gather(keys, tl.full([BLOCK_L, 1], lane, tl.int32), 1)
                partial_scores += (_compute_partial_scores(query_lines, k_head, lane_keys, E, LANE_COUNT),)
            scores = _reduce_scatter(partial_scores, lanes)
            row_max = tl.maximum(row_max, tl.where(is_sampled, scores, -float("inf")))
            total += tl.where(is_sampled, scores, 0.0)  # propagates any NaN that the maximum skips
        result = tl.max(row_max, 1, keep_dims=True) - tl.sum(total, 1, keep_dims=True) / key_length
        tl.store(measure + get_offset(pair, length) + rows, result, rows < length)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def sparsity_measure_dense_kernel(
    q, k, sample, key_lengths, measure, q_strides, k_strides, sample_strides,
    head_count, length, padded_key_length, sample_count, seed, count_table,
    E: tl.constexpr, PRECISION: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """All queries share their keys, so the scores are tiles of a matmul."""
    pair, block = split_index(tl.program_id(0), tl.cdiv(length, BLOCK_L))
    batch, head = split_index(pair, head_count)
    key_length = load_length(key_lengths, batch, padded_key_length)
    if count_table is not None:
        sample_count = tl.minimum(sample_count, get_sparse_count(key_length, count_table))
    elif key_lengths is not None:
        sample_count = key_length
    rows = block * BLOCK_L + tl.arange(0, BLOCK_L)
    columns = tl.arange(0, BLOCK_E)[None, :]
    queries = load_tile(get_head_matrix(q, q_strides, batch, head, length, E), rows[:, None], columns)
    k_head = get_head_matrix(k, k_strides, batch, head, key_length, E)

    row_max = tl.full([BLOCK_L], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_L], tl.float32)
    for start in range(0, sample_count, BLOCK_S):
        keys = start + tl.arange(0, BLOCK_S)
        is_sampled = keys < sample_count
        if sample is not None:
            keys = tl.load(sample + get_offset(keys, sample_strides[0]), is_sampled, other=0)
        elif seed is not None:
            keys = hash_bits(_hash_key_length(seed, key_length) ^ keys.to(tl.uint32))
        if sample is not None or seed is not None:
            keys = _bound_keys(keys, key_length, key_lengths is not None).to(tl.int32)
        key_tile = load_tile(k_head, keys[:, None], columns, is_sampled[:, None])
        scores = tl.dot(queries, tl.trans(key_tile), input_precision=PRECISION)
        row_max = tl.maximum(row_max, tl.max(tl.where(is_sampled[None, :], scores, -float("inf")), 1))
        total += tl.sum(scores, 1)
    tl.store(measure + get_offset(pair, length) + rows, row_max - total / key_length, rows < length)


def sparsity_measure(
    q: Tensor,
    k: Tensor,
    sample: Tensor | None = None,
    key_lengths: Tensor | None = None,
    factor: float = 0.0,
    seed: int | None = None,
    seeded_shape: Sequence[int] | None = None,
) -> tuple[Tensor, tuple[()]]:
    """The fp32 measure [B,H,L] over a sample of shape [L,n] or [n], or over all keys."""
    batch_size, length, head_count, head_dim = q.shape
    key_length, pair_count, gpu = k.shape[1], batch_size * head_count, get_hardware(q.get_device())
    measure = q.new_empty((batch_size, head_count, length), dtype=torch.float32)
    sample_shape = seeded_shape if sample is None else sample.shape
    count_table = None
    if key_lengths is not None:
        key_lengths, count_table = key_lengths.contiguous(), get_count_table(factor) if sample_shape else None
    args = (
        q, k, sample, key_lengths, measure, q.stride(), k.stride(), get_strides(sample),
        head_count, length, key_length, sample_shape[-1] if sample_shape else key_length, seed, count_table,
    )  # fmt: skip
    if sample_shape and len(sample_shape) == 2:
        options = get_gather_config(length, key_length, head_dim, q.dtype, gpu)
        key_bytes = key_length * head_dim * k.itemsize
        rows_per_program = partition_rows(length, options["BLOCK_L"], pair_count, key_bytes, gpu)
        grid = (pair_count * ceil_div(length, rows_per_program),)
        launch(sparsity_measure_gather_kernel, grid, *args, rows_per_program, head_dim, **options)
    else:
        options = get_dense_measure_config(head_dim, q.dtype, gpu)
        grid = (pair_count * ceil_div(length, options["BLOCK_L"]),)
        launch(sparsity_measure_dense_kernel, grid, *args, head_dim, get_dot_precision(q.dtype, gpu), **options)
    return measure, ()
