"""Runs a backbone without computing padding, or the same prefix twice. Applied from outside.

On the CPU, a batch becomes one row that holds its prefix tree, depth first:

    rows     S Y a b      packed row   S Y a b c d
             S Y a c      positions    0 1 2 3 3 2
             S Y d        ends         6 6 5 4 5 6      token i sees j if j <= i < ends[j]

So a system prompt, or a prompt with several samples, is computed once, gradients included. Building
the tree needs the tokens on the host, which would stall a GPU. There the padding moves to the
right instead, where causal attention needs no mask and can use its fastest kernel.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

BLOCK = 96  # queries per attention call: few enough that most keys are out of their sight


def speed_up(backbone: Any, device: torch.device) -> None:
    """Replaces the forward of a float32 backbone, if a trial shows that the result is the same."""
    fast = packed_forward if device.type == "cpu" else right_padded_forward
    input_ids = torch.tensor([[0, 1, 2, 3, 1, 0], [1, 2, 0, 3, 2, 1], [0, 0, 3, 2, 2, 0]])
    mask = torch.tensor([[0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    inputs = {"input_ids": input_ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).relu()}
    with torch.no_grad():
        expected = backbone(**inputs, use_cache=False).last_hidden_state[mask.bool()]
        try:
            actual = fast(backbone, **inputs, use_cache=False).last_hidden_state[mask.bool()]
        except Exception:  # such as attention of the model's own, which rejects the packed row
            return
    if (actual - expected).norm() <= 1e-4 * expected.norm():
        backbone.forward = functools.partial(fast, backbone)


def is_packed(backbone: Any) -> bool:
    return getattr(backbone.forward, "func", None) is packed_forward


def right_padded_forward(model: Any, input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    plain = functools.partial(type(model).forward, model)
    if attention_mask is None or kwargs.get("use_cache"):
        return plain(input_ids, attention_mask=attention_mask, **kwargs)
    order = attention_mask.argsort(dim=-1, descending=True, stable=True)
    output = plain(input_ids.gather(1, order), use_cache=False)
    output.last_hidden_state = output.last_hidden_state.take_along_dim(order.argsort(-1)[..., None], 1)
    return output


@dataclass
class Packing:
    index: Tensor  # [B, T] where each token of the batch is in the packed row
    keys: list[Tensor]  # for each block of queries, the tokens that any of them sees
    masks: list[Tensor]  # for each block, [queries, keys]: 0 or minus infinity
    cache: Any  # an empty KV cache to fill in the batch's own layout, or None


def packed_forward(model: Any, input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    plain, config = functools.partial(type(model).forward, model), model.config
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    if (
        attention_mask is None
        or config._attn_implementation != "sdpa"
        or any(window and window < input_ids.shape[1] for window in windows)
        or (cache is not None and (cache.is_compileable or cache.get_seq_length() > 0))
    ):
        return plain(input_ids, attention_mask=attention_mask, **kwargs)

    tokens, positions, ends, index = prefix_tree(input_ids, attention_mask.bool())
    packing = Packing(index, [], [], cache)
    everything = torch.arange(len(tokens), device="cpu")
    for queries in everything.split(BLOCK):
        keys = everything[(everything <= queries[-1]) & (ends > queries[0])]
        visible = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
        packing.keys.append(keys)
        packing.masks.append(visible.float().log())
    unused_mask = attention_mask.new_ones(1, 1, 1, 1, dtype=torch.bool)  # 4D, so that none is built
    output = plain(
        tokens[None], attention_mask=unused_mask, position_ids=positions[None], use_cache=False, packing=packing
    )
    output.last_hidden_state = spread(output.last_hidden_state[0], index)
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


def shared_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def spread(packed: Tensor, index: Tensor) -> Tensor:
    """packed[index]. Unlike indexing, index_select sums its gradient in a repeatable order."""
    return packed.index_select(0, index.flatten()).unflatten(0, index.shape)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, packing: Packing | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' SDPA, unless the call comes from `packed_forward`. Inputs are [1, heads, N, D]."""
    if packing is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)  # [N, heads, D]
    if packing.cache is not None:
        packing.cache.update(*(spread(x, packing.index).transpose(1, 2) for x in (key, value)), module.layer_idx)
    # In float32, because the CPU's bfloat16 attention has a much slower backward.
    seen, sizes = torch.cat(packing.keys), [len(keys) for keys in packing.keys]
    keys, values = (spread(x.float(), seen).transpose(0, 1)[None].split(sizes, 2) for x in (key, value))
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, scale=kwargs.get("scaling"), enable_gqa=True
    )
    blocks = map(attend, query.float().split(BLOCK, 2), keys, values, packing.masks)
    return torch.cat([block.transpose(1, 2) for block in blocks], 1).to(query.dtype), None


AttentionInterface.register("sdpa", attention)
