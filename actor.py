"""The policy: samples responses, and gives the log-probability of each sampled token (an action).

    actor = Actor.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sequences, attention_mask, action_mask = actor.generate(input_ids, prompt_mask, max_new_tokens=32)
    log_probs = actor(sequences, attention_mask, action_mask.shape[1])

Prompts are padded on the left and responses on the right, so the actions are the last A columns:

    sequences        pad  Hi   !   | Hello  EOS  pad      [B, T]
    attention_mask    0   1    1   |   1     1    0       [B, T]
    action_mask                    |   1     1    0       [B, A]

PPO needs samples from exactly the distribution that it scores. So there is no dropout, and the
checkpoint's top-k, top-p and repetition penalty are ignored. This file needs only logprobs.py.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache

from logprobs import log_probs_from_hidden, log_probs_from_logits, shifted_logits

# All but cuDNN's attention, which plans anew for every length and has given wrong results.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Generation(NamedTuple):
    sequences: Tensor  # [B, T] prompt, then response
    attention_mask: Tensor  # [B, T] 1 at real tokens
    action_mask: Tensor  # [B, A] True at sampled tokens, the stop token included


class Actor(nn.Module):
    def __init__(
        self, model: Any, temperature: float = 1.0, eos_token_ids: Iterable[int] | int | None = None
    ) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"temperature must be above 0, not {temperature}")
        self.model = model
        self.temperature = temperature
        named = [getattr(c, "eos_token_id", None) for c in (model.config, model.generation_config)]
        stops: list[Any] = named if eos_token_ids is None else [eos_token_ids]
        lists = [[ids] if isinstance(ids, int) else ids for ids in stops if ids is not None]
        self.eos_token_ids = sorted({token for ids in lists for token in ids})
        self.eval()
        self.linear_head = has_linear_head(model)
        self.new_decoder: Callable[[Actor, int], Decoder] = Decoder

    @classmethod
    def from_pretrained(
        cls, name: str, temperature: float = 1.0, eos_token_ids: list[int] | None = None, **kwargs: Any
    ) -> Self:
        """Loads float32 unless `dtype` says otherwise: in bfloat16, small updates round to nothing."""
        kwargs = {"dtype": torch.float32, "trust_remote_code": False, **kwargs}
        return cls(AutoModelForCausalLM.from_pretrained(name, **kwargs), temperature, eos_token_ids)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # dropout would make a policy differ from itself

    @sdpa_kernel(ATTENTION)
    def forward(
        self, sequences: Tensor, attention_mask: Tensor, num_actions: int, return_entropy: bool = False
    ) -> Any:
        """log pi(a_t | s_t) as float32 [B, A], zero at padding; or (log-probs, entropies)."""
        actions, action_mask = sequences[:, -num_actions:], attention_mask[:, -num_actions:].bool()
        # The output at one position predicts the token at the next, so the last token is not fed.
        inputs = model_inputs(sequences[:, :-1], attention_mask[:, :-1]) | {"use_cache": False}
        # Padding is skipped on the CPU. A GPU would have to stop and count it, which costs more.
        at = action_mask if sequences.is_cpu else slice(None)
        if head := self.bare_head():
            hidden = self.model.get_decoder()(**inputs).last_hidden_state[:, -num_actions:]  # [B, A, H]
            results = log_probs_from_hidden(
                hidden[at], head.weight, head.bias, actions[at], self.temperature, return_entropy
            )
        else:
            logits = self.model(**inputs, logits_to_keep=num_actions).logits[:, -num_actions:]
            results = log_probs_from_logits(logits[at], actions[at], self.temperature, return_entropy)

        def padded(values: Tensor) -> Tensor:
            out = values.new_zeros(actions.shape)
            out[at] = values
            return out.where(action_mask, 0)

        return tuple(map(padded, results)) if return_entropy else padded(results)

    def bare_head(self) -> nn.Linear | None:
        """The LM head, if using its weights in place of the model's own forward would skip nothing."""
        head = self.model.get_output_embeddings()
        skipped = set(self.model.modules()) - set(self.model.get_decoder().modules())
        is_changed = has_hooks(skipped) or any("forward" in vars(module) for module in skipped)
        return head if self.linear_head and type(head) is nn.Linear and not is_changed else None

    @torch.no_grad()
    @sdpa_kernel(ATTENTION)
    def generate(
        self,
        input_ids: Tensor,  # [B, P] padded on the left
        attention_mask: Tensor,  # [B, P]
        max_new_tokens: int = 256,
        generator: torch.Generator | None = None,
        should_stop: Callable[[Tensor], Tensor] | None = None,  # responses so far [B, t] -> bool [B]
    ) -> Generation:
        if not attention_mask[:, -1].all():
            raise ValueError("prompts must not be empty, and must be padded on the left")
        (rows, width), sequences = input_ids.shape, input_ids
        dice = 1 - torch.rand(
            rows, max_new_tokens, generator=generator, device=(generator or sequences).device
        )
        dice, stop_ids = dice.to(sequences.device), sequences.new_tensor(self.eos_token_ids)
        running = sequences.new_ones(rows, 1, dtype=torch.bool)
        next_logits = self.new_decoder(self, max_new_tokens)

        for t in range(max_new_tokens):
            tokens = sample(next_logits(sequences, attention_mask), self.temperature, dice[:, t])[:, None]
            sequences = torch.cat([sequences, tokens.where(running, 0)], dim=1)
            attention_mask = torch.cat([attention_mask, running], dim=1)  # never derived from the pad id
            running &= (tokens != stop_ids).all(-1, keepdim=True)
            if should_stop is not None:
                running &= ~should_stop(sequences[:, width:])[:, None]
            if (running.is_cpu or t % 8 == 7) and not running.any():  # asking stalls a GPU
                break

        end = width + int(attention_mask[:, width:].sum(1).max())
        return Generation(sequences[:, :end], attention_mask[:, :end], attention_mask[:, width:end].bool())


def sample(logits: Tensor, temperature: float, dice: Tensor) -> Tensor:
    """The first token whose cumulative probability reaches the dice, in (0, 1]. Faster than multinomial."""
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)  # [B, V]
    tokens = torch.searchsorted(cumulative, dice[:, None] * cumulative[:, -1:])[:, 0]
    return tokens.clamp(max=logits.shape[-1] - 1)  # NaN logits must reach the loss, which reports them


def model_inputs(input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
    position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)  # padding must not shift positions
    return {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}


class Decoder:
    """[B, V] logits for the next token of sequences that grow. A KV cache remembers what it has read."""

    def __init__(self, actor: Actor, max_new_tokens: int) -> None:
        self.model, self.head, self.columns_read = actor.model, actor.bare_head(), 0
        accepted = inspect.signature(type(self.model.get_decoder()).forward).parameters
        self.cache_name = next((name for name in ("cache", "past_key_values") if name in accepted), "")
        self.cache = DynamicCache(config=self.model.config)

    def __call__(self, sequences: Tensor, attention_mask: Tensor) -> Tensor:
        inputs = model_inputs(sequences, attention_mask)
        if not self.cache_name:  # a model without a KV cache reads the whole sequence again
            return self.last_logits(**inputs, use_cache=False)
        inputs |= {name: inputs[name][:, self.columns_read :] for name in ("input_ids", "position_ids")}
        self.columns_read = sequences.shape[1]
        return self.last_logits(**inputs, **{self.cache_name: self.cache}, use_cache=True)

    def last_logits(self, **inputs: Any) -> Tensor:
        if self.head is None:
            return self.model(**inputs, logits_to_keep=1).logits[:, -1]
        hidden = self.model.get_decoder()(**inputs).last_hidden_state[:, -1]
        return shifted_logits(hidden, self.head.weight, self.head.bias, shift=hidden @ self.head.weight[0])


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether the user watches or changes any of these. transformers' own hooks do not count."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    hooks = [hook for module in modules for kind in kinds for hook in getattr(module, kind).values()]
    theirs = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]
    return bool(theirs or nn.modules.module._has_any_global_hook())


@torch.no_grad()
def has_linear_head(model: Any) -> bool:
    """Whether the logits are just Linear(last hidden state). Some models cap or scale them.

    Asks the model itself: large logits are planted at its head, and must come out unchanged.
    """
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return False
    tokens = torch.arange(2, device=head.weight.device)[None]
    planted = torch.linspace(-500, 500, head.out_features, device=tokens.device).to(head.weight.dtype)
    head_inputs = []

    def plant(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        head_inputs.append(inputs[0])
        return torch.zeros_like(output) + planted

    with head.register_forward_hook(plant, prepend=True):
        logits = model(input_ids=tokens, use_cache=False).logits[0, -1]
    hidden = getattr(model.get_decoder()(input_ids=tokens, use_cache=False), "last_hidden_state", None)
    unchanged = torch.equal(logits.float(), planted.float())
    return unchanged and hidden is not None and torch.equal(head_inputs[0], hidden)
