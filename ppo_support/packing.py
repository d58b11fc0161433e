"""Runs a backbone without computing padding, or the same prefix twice. Applied from outside.

On the CPU, a batch becomes one row that holds its prefix tree, depth first:

    rows     S Y a b      packed row   S Y a b c d
             S Y a c      positions    0 1 2 3 3 2
             S Y d        ends         6 6 5 4 5 6      token i sees j if j <= i < ends[j]

So a system prompt, or a prompt with several samples, is computed once, gradients included. The row is
then cut into blocks, and blocks that see equally many tokens go through attention together.

Building the tree needs the tokens on the host, which would stall a GPU. There the padding moves to
the right instead, where causal attention needs no mask and can use its fastest kernel.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

BLOCK = 64  # queries that share a list of keys: few enough that most of the packed row is out of sight
MAX_WIDTH = 1024  # longer rows go to SDPA, which does not store its attention weights
grouped_sdpa = functools.partial(scaled_dot_product_attention, enable_gqa=True)


def speed_up(backbone: Any, device: torch.device) -> None:
    """Replaces the forward of a float32 backbone, if a trial shows that the result is the same."""
    input_ids = torch.tensor([[0, 1, 2, 3, 1, 0], [1, 2, 0, 3, 2, 1], [0, 0, 3, 2, 2, 0]])
    mask = torch.tensor([[0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    inputs = {"input_ids": input_ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).relu()}
    can_pack = device.type == "cpu" and backbone.config._attn_implementation == "sdpa"
    fast: Any = packed_forward if can_pack else right_padded_forward
    with torch.no_grad():
        expected = backbone(**inputs, use_cache=False).last_hidden_state[mask.bool()]
        try:
            actual = fast(backbone, **inputs, use_cache=False).last_hidden_state[mask.bool()]
        except Exception:  # such as attention of the model's own, which rejects the packed row
            return
    if (actual - expected).norm() <= 1e-3 * expected.norm():
        backbone.forward = functools.partial(fast, backbone)


def is_packed(backbone: Any) -> bool:
    return getattr(backbone.forward, "func", None) is packed_forward


def right_padded_forward(model: Any, input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    plain = functools.partial(type(model).forward, model)
    if attention_mask is None or kwargs.get("use_cache"):
        return plain(input_ids, attention_mask=attention_mask, **kwargs)
    order = attention_mask.argsort(dim=-1, descending=True, stable=True)
    # transformers reads any other mask on the host. This one stands for "causal, and nothing more".
    config = model.config
    is_plain = config._attn_implementation == "sdpa" and input_ids.shape[1] <= window(config)
    marked = {"attention_mask": unused_mask(attention_mask), "causal": True} if is_plain else {}
    positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    output = plain(input_ids.gather(1, order), position_ids=positions, use_cache=False, **marked)
    output.last_hidden_state = output.last_hidden_state.take_along_dim(order.argsort(-1)[..., None], 1)
    return output


def unused_mask(like: Tensor) -> Tensor:
    """transformers passes a 4D mask on, instead of building one."""
    return like.new_ones(1, 1, 1, 1, dtype=torch.bool)


def window(config: Any) -> float:
    """How far back every layer sees."""
    return min(getattr(config, name, None) or math.inf for name in ("sliding_window", "attention_chunk_size"))


@dataclass
class Packing:
    index: Tensor  # [B, T] where each token of the batch is in the packed row
    keys: Tensor  # the tokens that any query of a block sees, one block after another
    masks: list[Tensor]  # for each run of blocks of one shape: [blocks, 1, Q, K], 0 or minus infinity
    cache: Any  # an empty KV cache to fill in the batch's own layout, or None


def packed_forward(model: Any, input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    plain = functools.partial(type(model).forward, model)
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    too_wide = input_ids.shape[1] > min(MAX_WIDTH, window(model.config))
    decoding = cache is not None and (cache.is_compileable or cache.get_seq_length() > 0)
    if attention_mask is None or too_wide or decoding:
        return plain(input_ids, attention_mask=attention_mask, **kwargs)

    tokens, positions, ends, index = prefix_tree(input_ids, attention_mask.bool())
    order, keys, visible = attention_blocks(ends)
    new_place = order.argsort()
    masks = [mask[:, None].to(model.dtype).log() for mask in visible]
    packing = Packing(new_place[index], new_place[keys], masks, cache)
    inputs = {"attention_mask": unused_mask(attention_mask), "position_ids": positions[None, order]}
    output = plain(tokens[None, order], **inputs, use_cache=False, packing=packing)
    output.last_hidden_state = spread(output.last_hidden_state[0], packing.index)
    return output


def prefix_tree(input_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = [ids[real].tolist() for ids, real in zip(input_ids, mask, strict=True)]
    tokens: list[int] = []
    positions: list[int] = []
    path: list[int] = []  # where the previous row's tokens are
    index, ends = torch.zeros_like(input_ids), input_ids.new_zeros(input_ids.numel())
    for row in sorted(range(len(rows)), key=rows.__getitem__):  # sorted rows are in depth-first order
        shared = shared_length(rows[row], [tokens[i] for i in path])
        new = rows[row][shared:]
        path = path[:shared] + list(range(len(tokens), len(tokens) + len(new)))
        tokens += new
        positions += range(shared, shared + len(new))
        index[row, mask[row]] = index.new_tensor(path)
        ends[index.new_tensor(path)] = len(tokens)
    return index.new_tensor(tokens), index.new_tensor(positions), ends[: len(tokens)], index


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


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' SDPA, unless the call comes from one of the forwards above."""
    packing = kwargs.get("packing")
    if packing is None:
        mask = None if kwargs.pop("causal", False) else attention_mask
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)

    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))  # [N, heads, D]
    if packing.cache is not None:
        rows = (spread(states, packing.index).transpose(1, 2) for states in (key, value))
        packing.cache.update(*rows, module.layer_idx)

    def in_runs(states: Tensor, axis: int) -> list[Tensor]:  # each [blocks, heads, Q or K, D]
        shapes = [(len(mask), mask.shape[axis]) for mask in packing.masks]
        runs = states.split(list(map(math.prod, shapes)))
        return [run.unflatten(0, shape).transpose(1, 2) for run, shape in zip(runs, shapes, strict=True)]

    keys, values = (in_runs(spread(states, packing.keys), 3) for states in (key, value))
    attend = attention_by_products if query.dtype == torch.bfloat16 else grouped_sdpa
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    runs = zip(in_runs(query, 2), keys, values, packing.masks, strict=True)
    return torch.cat([attend(*run, scale=scale).transpose(1, 2).flatten(0, 1) for run in runs])[None], None


def attention_by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """SDPA's result. In bfloat16 on a CPU this is several times as fast, above all in backward."""
    keys, by_head = key.flatten(0, 1).mT, (*query.shape[:3], -1)
    queries = query.reshape(len(keys), -1, query.shape[-1])  # the heads that share keys, stacked
    with torch.no_grad():  # a first look finds each top score, so that those near it round finely
        top = (queries @ keys).view(by_head).add_(mask).amax(-1, keepdim=True) * scale
    shift = (mask - top).view(*queries.shape[:2], -1)
    weights = torch.baddbmm(shift, queries, keys, alpha=scale).softmax(-1)
    return (weights @ value.flatten(0, 1)).view(by_head)


AttentionInterface.register("sdpa", attention)
