"""The CPU's layout, which computes no padding and no prefix twice.

A batch becomes one row that holds its prefix tree, depth first:

    rows     S Y a b      packed row   S Y a b c d
             S Y a c      positions    0 1 2 3 3 2
             S Y d        ends         6 6 5 4 5 6      token i sees j if j <= i < ends[j]

So a system prompt, or a prompt with several samples, is computed once, gradients included. The row is
then cut into blocks, and blocks that see equally many tokens go through attention together.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

BLOCK = 64  # queries that share a list of keys: few enough that most of the packed row is out of sight
MAX_WIDTH = 1024  # longer rows go to SDPA, which does not store its attention weights
grouped_sdpa: Any = functools.partial(scaled_dot_product_attention, enable_gqa=True)


@dataclass
class Packing:
    index: Tensor  # [B, T] where each token of the batch is in the packed row
    keys: Tensor  # the tokens that any query of a block sees, one block after another
    masks: list[Tensor]  # for each run of blocks of one shape: [blocks, 1, Q, K], 0 or minus infinity
    cache: Any  # an empty KV cache to fill in the batch's own layout, or None


def pack(input_ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Tensor, Packing]:
    """The packed row's tokens and positions, and its layout."""
    tokens, positions, ends, index = prefix_tree(input_ids, mask)
    order, keys, visible = attention_blocks(ends)
    new_place = order.argsort()
    masks = [mask[:, None].bfloat16().log() for mask in visible]
    return tokens[order], positions[order], Packing(new_place[index], new_place[keys], masks, cache)


def prefix_tree(input_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = [list(compress(ids, real)) for ids, real in zip(input_ids.tolist(), mask.tolist(), strict=True)]
    tokens: list[int] = []
    positions: list[int] = []
    path: list[int] = []  # where the previous row's tokens are
    paths: dict[int, list[int]] = {}  # the same for each row
    ends: dict[int, int] = {}  # its keys arrive in order
    for row in sorted(range(len(rows)), key=rows.__getitem__):  # sorted rows are in depth-first order
        shared = shared_length(rows[row], [tokens[i] for i in path])
        new = rows[row][shared:]
        path = paths[row] = path[:shared] + list(range(len(tokens), len(tokens) + len(new)))
        tokens += new
        positions += range(shared, shared + len(new))
        ends |= dict.fromkeys(path, len(tokens))
    index = torch.zeros_like(input_ids)
    index[mask] = index.new_tensor([place for row in range(len(rows)) for place in paths[row]])
    return index.new_tensor(tokens), index.new_tensor(positions), index.new_tensor([*ends.values()]), index


def attention_blocks(ends: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The packed row in blocks, grouped by how many tokens they see: queries, keys, and who sees whom."""
    everything, by_shape = torch.arange(len(ends), device="cpu"), defaultdict(list)
    for queries in everything.split(BLOCK):
        keys = everything[(everything <= queries[-1]) & (ends > queries[0])]
        keys = pad(keys, (0, -len(keys) % BLOCK), value=-1)  # few shapes, and so few calls
        visible = (keys >= 0) & (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
        by_shape[visible.shape].append((queries, keys, visible))
    blocks = [block for run in by_shape.values() for block in run]
    masks = [torch.stack([visible for _, _, visible in run]) for run in by_shape.values()]
    return torch.cat([queries for queries, _, _ in blocks]), torch.cat([keys for _, keys, _ in blocks]), masks


def shared_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def spread(packed: Tensor, index: Tensor) -> Tensor:
    """packed[index]. Unlike indexing, index_select sums its gradient in a repeatable order."""
    return packed.index_select(0, index.flatten()).unflatten(0, index.shape)


def attend(packing: Packing, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """[1, heads, N, D] -> [1, N, heads, D]"""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))  # [N, heads, D]
    if packing.cache is not None:
        packing.cache.update(*(spread(each, packing.index).transpose(1, 2) for each in (key, value)), layer)
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotation has widened them

    def in_runs(states: Tensor, axis: int) -> list[Tensor]:  # each [blocks, heads, Q or K, D]
        shapes = [(len(mask), mask.shape[axis]) for mask in packing.masks]
        runs = states.split(list(map(math.prod, shapes)))
        return [run.unflatten(0, shape).transpose(1, 2) for run, shape in zip(runs, shapes, strict=True)]

    keys, values = (in_runs(spread(states, packing.keys), 3) for states in (key, value))
    kernel = attention_by_products if query.dtype == torch.bfloat16 else grouped_sdpa
    masks = (mask.to(query.dtype) for mask in packing.masks)
    runs = zip(in_runs(query, 2), keys, values, masks, strict=True)
    return torch.cat([kernel(*run, scale=scale).transpose(1, 2).flatten(0, 1) for run in runs])[None]


def attention_by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """SDPA's result. In bfloat16 on a CPU this is several times as fast, above all in backward."""
    keys, by_head = key.flatten(0, 1).mT, (*query.shape[:3], -1)
    queries = query.reshape(len(keys), -1, query.shape[-1])  # the heads that share keys, stacked
    with torch.no_grad():  # a first look finds each top score, so that those near it round finely
        top = (queries @ keys).view(by_head).add_(mask).amax(-1, keepdim=True) * scale
    shift = (mask - top).view(*queries.shape[:2], -1)
    weights = torch.baddbmm(shift, queries, keys, alpha=scale).softmax(-1)
    return (weights @ value.flatten(0, 1)).view(by_head)
