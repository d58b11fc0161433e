"""A backbone's forward without padding in attention. On the CPU rows are packed: see packing.py.

Packing needs the tokens on the host, which would stall a GPU. There the padding moves to the right
instead, where causal attention needs no mask and can use its fastest kernel.
"""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ppo_support.errors import say
from ppo_support.fast import packing
from ppo_support.own import has_hooks

ATTENTION_NAME = "plain_ppo_sdpa"  # a new entry in transformers, which only accelerated models use
CACHE_NAMES = {"cache", "past_key_values"}


def speed_up(backbone: Any) -> None:
    """Replaces the forward, if a trial shows that both layouts give the same result."""
    if backbone.config._attn_implementation != "sdpa":
        return
    AttentionInterface.register(ATTENTION_NAME, attention)
    AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)
    ids = torch.tensor([[0, 1, 2, 3, 1, 0], [1, 2, 0, 3, 2, 1], [0, 0, 3, 2, 2, 0]], device=backbone.device)
    mask = ids.new_tensor([[0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    positions, fast, was_training = (mask.cumsum(1) - 1).relu(), FastForward(backbone), backbone.training
    backbone.eval()
    try:
        with torch.no_grad(), InFloat32():
            expected = fast.plain(ids, attention_mask=mask, position_ids=positions, use_cache=False)[0]
            backbone.config._attn_implementation = ATTENTION_NAME
            results = [fast.right_padded(ids, mask, positions)[0]]
            results += [fast.packed(ids, mask, {})[0]] if ids.device.type == "cpu" else []
        errors = [(result - expected)[mask.bool()].norm() for result in results]
        agrees = all(error <= 1e-3 * expected[mask.bool()].norm() for error in errors)
    except Exception:  # such as attention of the model's own, which rejects the packed row
        agrees = False
    backbone.train(was_training)
    if agrees:
        fast.can_pack, backbone.forward = len(results) == 2, fast
    else:
        backbone.config._attn_implementation = "sdpa"


class InFloat32(TorchFunctionMode):
    """Widens each operation's inputs, so that rounding hides no fault and no model is held twice."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

        args, kwargs = tree_map_only(Tensor, widen, (args, kwargs or {}))
        return function(*args, **kwargs)


class FastForward:
    def __init__(self, backbone: Any) -> None:
        self.backbone, self.plain, self.can_pack = backbone, backbone.forward, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids, mask, positions = (kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
        cache = {name: kwargs[name] for name in CACHE_NAMES & kwargs.keys() if kwargs[name] is not None}
        if args or ids is None or mask is None or positions is None or not self.honours(kwargs, cache):
            return self.plain(*args, **kwargs)
        if not ids.is_cpu:
            return self.plain(**kwargs) if cache else self.right_padded(ids, mask, positions)
        counts_real_tokens = ((positions == mask.cumsum(-1) - 1) | (mask == 0)).all()
        if self.can_pack and ids.shape[1] <= packing.MAX_WIDTH and counts_real_tokens and mask.any():
            return self.packed(ids, mask, cache)
        return self.plain(**kwargs)

    def honours(self, kwargs: dict[str, Any], cache: dict[str, Any]) -> bool:
        shape = kwargs["input_ids"].shape
        known = {"input_ids", "attention_mask", "position_ids", "use_cache", *CACHE_NAMES}
        return (
            kwargs.keys() <= known
            and kwargs.get("use_cache") is bool(cache)
            and not any(each.is_compileable or each.get_seq_length() > 0 for each in cache.values())
            and getattr(kwargs["attention_mask"], "shape", None) == shape == kwargs["position_ids"].shape
            and shape[1] <= self.max_width()
        )

    def max_width(self) -> float:
        """The longest rows that the model, as it now is, lets either layout take."""
        config, windows = self.backbone.config, ("sliding_window", "attention_chunk_size")
        steps_aside = (
            config._attn_implementation != ATTENTION_NAME
            or (self.backbone.training or config.output_hidden_states or config.output_attentions)
            or has_hooks(list(self.backbone.modules())[1:])  # they would see another layout
        )
        return 0 if steps_aside else min(getattr(config, name, None) or math.inf for name in windows)

    def packed(self, input_ids: Tensor, mask: Tensor, cache: dict[str, Any]) -> Any:
        tokens, positions, layout = packing.pack(input_ids, mask.bool(), next(iter(cache.values()), None))
        inputs = {"attention_mask": unused_mask(mask), "position_ids": positions[None], "use_cache": False}
        output = self.plain(tokens[None], **inputs, packing=layout)
        return type(output)(last_hidden_state=packing.spread(output[0][0], layout.index), **cache)

    def right_padded(self, input_ids: Tensor, mask: Tensor, positions: Tensor) -> Any:
        order = mask.argsort(dim=-1, descending=True, stable=True)
        inputs = {"attention_mask": unused_mask(mask), "position_ids": positions.gather(1, order)}
        output = self.plain(input_ids.gather(1, order), **inputs, use_cache=False, only_causal=True)
        return type(output)(last_hidden_state=output[0].take_along_dim(order.argsort(-1)[..., None], 1))


def packed_width(model: nn.Module) -> float:
    """The longest rows in which the model computes a shared prompt once. 0 if it never does."""
    for module in model.modules():
        if isinstance(fast := module.forward, FastForward) and fast.backbone.device.type == "cpu":
            return min(packing.MAX_WIDTH, fast.max_width()) if fast.can_pack else 0
    return 0


def unused_mask(like: Tensor) -> Tensor:
    """transformers passes a 4D mask on. Any other it reads on the host, to build one."""
    return like.new_ones(1, 1, 1, 1, dtype=torch.bool)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """transformers' SDPA, unless the call comes from one of the two layouts. Inputs are [B, heads, T, D]."""
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    if layout := kwargs.get("packing"):
        return packing.attend(layout, module.layer_idx, query, key, value, scale), None
    if not kwargs.pop("only_causal", False):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    suits_flash = not query.is_cpu and query.dtype == value.dtype == torch.bfloat16
    if suits_flash and (flash := flash_attention(query.device, query.shape[1], *key.shape[1::2])):
        rows = (states.transpose(1, 2) for states in (query, key, value))
        return flash(*rows, softmax_scale=scale, causal=True), None
    return sdpa_attention_forward(module, query, key, value, None, **kwargs)


@functools.cache
def flash_attention(device: torch.device, heads: int, key_heads: int, width: int) -> Callable | None:
    """flash-attn's kernel, if it imports and agrees with SDPA. A build for another torch does neither."""
    if not importlib.util.find_spec("flash_attn"):
        return None
    try:
        from flash_attn import flash_attn_func

        sizes = [9 * count * width for count in (heads, key_heads, key_heads)]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            numbers = (torch.arange(sum(sizes), device=device) ** 1.5).sin().bfloat16().requires_grad_()
            states = [part.view(1, 9, -1, width) for part in numbers.split(sizes)]
            expected = packing.grouped_sdpa(*(s.transpose(1, 2).float() for s in states), is_causal=True)
            results = [flash_attn_func(*states, causal=True).float(), expected.transpose(1, 2)]
            slopes = [torch.autograd.grad(r.square().sum(), numbers, retain_graph=True)[0] for r in results]
        if not all((a - b).norm() <= 0.03 * b.norm() for a, b in (results, slopes)):
            raise ValueError("it disagrees with SDPA")
    except Exception as error:
        say(f"flash-attn is installed but not used: {error!s:.200}")
        return None
    return flash_attn_func
