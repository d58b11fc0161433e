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
from transformers import AutoModelForCausalLM, DynamicCache

from logprobs import log_probs_from_hidden, log_probs_from_logits, shifted_logits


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
        self.decoder = Decoder(model)

    @classmethod
    def from_pretrained(
        cls, name: str, temperature: float = 1.0, eos_token_ids: list[int] | None = None, **kwargs: Any
    ) -> Self:
        """Loads float32 unless `dtype` says otherwise: in bfloat16, small updates round to nothing."""
        kwargs = {"dtype": torch.float32, "trust_remote_code": False, **kwargs}
        return cls(AutoModelForCausalLM.from_pretrained(name, **kwargs), temperature, eos_token_ids)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # dropout would make a policy differ from itself

    def forward(
        self, sequences: Tensor, attention_mask: Tensor, num_actions: int, return_entropy: bool = False
    ) -> Any:
        """log pi(a_t | s_t) as float32 [B, A], zero at padding; or (log-probs, entropies)."""
        actions, action_mask = sequences[:, -num_actions:], attention_mask[:, -num_actions:].bool()
        # The output at one position predicts the token at the next, so the last token is not fed.
        inputs = model_inputs(sequences[:, :-1], attention_mask[:, :-1]) | {"use_cache": False}
        # Padding is skipped on the CPU. A GPU would have to stop and count it, which costs more.
        at = action_mask if sequences.is_cpu else slice(None)
        if self.linear_head:
            hidden = self.model.get_decoder()(**inputs).last_hidden_state[:, -num_actions:]  # [B, A, H]
            head = self.model.get_output_embeddings()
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

    def next_logits(self, **inputs: Any) -> Tensor:
        """[B, V] logits for the token that follows the inputs, up to a constant in each row."""
        if not self.linear_head:
            return self.model(**inputs, logits_to_keep=1).logits[:, -1]
        hidden = self.model.get_decoder()(**inputs).last_hidden_state[:, -1]
        head = self.model.get_output_embeddings()
        return shifted_logits(hidden, head.weight, head.bias, shift=hidden @ head.weight[0])

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,  # [B, P] padded on the left
        attention_mask: Tensor,  # [B, P]
        max_new_tokens: int = 256,
        generator: torch.Generator | None = None,
        should_stop: Callable[[Tensor], Tensor] | None = None,  # responses so far [b, t] -> bool [b]
    ) -> Generation:
        if not attention_mask[:, -1].all():
            raise ValueError("prompts must not be empty, and must be padded on the left")
        device, shape = input_ids.device, (len(input_ids), max_new_tokens)
        responses = input_ids.new_zeros(shape)
        action_mask = input_ids.new_zeros(shape, dtype=torch.bool)
        stop_ids = input_ids.new_tensor(self.eos_token_ids)
        dice = 1 - torch.rand(shape, generator=generator, device=(generator or input_ids).device)
        dice = dice.to(device)  # in (0, 1]
        rows = torch.arange(len(input_ids), device=device)  # the rows still in the decoder
        running = torch.ones_like(rows, dtype=torch.bool)  # which of those have not stopped

        logits = self.decoder.start(self.next_logits, input_ids, attention_mask, max_new_tokens)
        for t in range(max_new_tokens):
            tokens = sample(logits, self.temperature, dice[rows, t])
            responses[rows, t] = tokens.where(running, 0)
            action_mask[rows, t] = running  # from where a row stopped, never from the pad id
            running &= (tokens[:, None] != stop_ids).all(-1)
            if should_stop is not None:
                running &= ~should_stop(responses[rows, : t + 1])
            if t + 1 == max_new_tokens:
                break
            if (t + 1) % self.decoder.check_every == 0 and not running.all():
                keep = running.nonzero()[:, 0]
                if len(keep) == 0:
                    break
                rows, tokens, running = rows[keep], tokens[keep], running[keep]
                self.decoder.keep(keep)
            logits = self.decoder.step(self.next_logits, tokens)
        self.decoder.finish()

        action_mask = action_mask[:, : int(action_mask.sum(1).max())]
        sequences = torch.cat([input_ids, responses[:, : action_mask.shape[1]]], dim=1)
        return Generation(sequences, torch.cat([attention_mask, action_mask], dim=1), action_mask)


def sample(logits: Tensor, temperature: float, dice: Tensor) -> Tensor:
    """The first token whose cumulative probability reaches the dice. Far faster than multinomial."""
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)  # [B, V]
    tokens = torch.searchsorted(cumulative, dice[:, None] * cumulative[:, -1:])[:, 0]
    return tokens.clamp(max=logits.shape[-1] - 1)  # NaN logits must reach the loss, which reports them


def model_inputs(input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
    position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)  # padding must not shift positions
    return {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}


class Decoder:
    """Feeds a model one new token at a time. The KV cache remembers the earlier ones."""

    def __init__(self, model: Any) -> None:
        self.config = model.config
        accepted = inspect.signature(type(model.get_decoder()).forward).parameters
        self.cache_name = next((name for name in ("cache", "past_key_values") if name in accepted), "")

    def start(self, model: Callable, input_ids: Tensor, mask: Tensor, max_new_tokens: int) -> Tensor:
        self.check_every = 1 if input_ids.is_cpu else 8  # looking for finished rows stalls a GPU
        self.input_ids, self.mask = input_ids, mask
        self.cache: Any = self.new_cache() if self.cache_name else None
        return self.feed(model, new_tokens=input_ids.shape[1])

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.config)

    def step(self, model: Callable, tokens: Tensor) -> Tensor:
        self.input_ids = torch.cat([self.input_ids, tokens[:, None]], dim=1)
        self.mask = nn.functional.pad(self.mask, (0, 1), value=1)
        return self.feed(model, new_tokens=1)

    def feed(self, model: Callable, new_tokens: int) -> Tensor:
        inputs = model_inputs(self.input_ids, self.mask)
        if self.cache is None:  # a model without a KV cache reads the whole sequence again
            return model(**inputs, use_cache=False)
        inputs |= {name: inputs[name][:, -new_tokens:] for name in ("input_ids", "position_ids")}
        return model(**inputs, **{self.cache_name: self.cache}, use_cache=True)

    def keep(self, rows: Tensor) -> None:
        self.input_ids, self.mask = self.input_ids[rows], self.mask[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)

    def finish(self) -> None:
        self.cache = None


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
