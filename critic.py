"""The value function: the reward still to come, estimated before each action.

    critic = Critic.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    values = critic(sequences, attention_mask, num_actions)

Prompts are padded on the left and responses on the right, so the actions are the last A columns.
This file needs only torch and transformers.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel

# All but cuDNN's attention, which plans anew for every length and has given wrong results.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Critic(nn.Module):
    def __init__(self, backbone: Any) -> None:
        """`backbone` is a decoder without its LM head, as `AutoModel` loads it."""
        super().__init__()
        self.backbone = backbone
        width = backbone.get_input_embeddings().weight.shape[1]
        self.value_head = nn.Linear(width, 1, device=backbone.device, dtype=torch.float32)
        # A random head would drown the first advantages in noise.
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self.eval()

    @classmethod
    def from_pretrained(cls, name: str, **kwargs: Any) -> Self:
        """Loads float32 unless `dtype` says otherwise: in bfloat16, small updates round to nothing."""
        kwargs = {"dtype": torch.float32, "trust_remote_code": False, **kwargs}
        return cls(AutoModel.from_pretrained(name, **kwargs))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # dropout would make old and new values differ by chance

    @sdpa_kernel(ATTENTION)
    def forward(self, sequences: Tensor, attention_mask: Tensor, num_actions: int) -> Tensor:
        """V(s_t) as float32 [B, A], zero at padding."""
        # The state s_t ends one token before action t, so the last token is not fed.
        input_ids, mask = sequences[:, :-1], attention_mask[:, :-1]
        position_ids = (mask.cumsum(-1) - 1).clamp(min=0)  # padding must not shift positions
        hidden = self.backbone(
            input_ids=input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False
        ).last_hidden_state[:, -num_actions:]  # [B, A, H]
        # A product and a sum stay in float32 even under autocast, where a Linear would not.
        values = (hidden.float() * self.value_head.weight).sum(-1) + self.value_head.bias
        return values.where(attention_mask[:, -num_actions:].bool(), 0)
