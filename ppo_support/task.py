"""The text side of a run: which prompts come when, their tokens, the responses' text, and the reward."""

import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from actor import Generation
from ppo_support.batching import Episode, padded
from ppo_support.errors import UserError, explained
from ppo_support.options import Options
from ppo_support.precision import choose_device, choose_dtype
from ppo_support.prompts import Prompt, load_prompts
from ppo_support.report import say
from ppo_support.rewards import load_reward
from reward import Messages, as_messages, plain_text, shorten, tokenize_once

CHECKED_PROMPTS = 10_000  # tokenized before training; any more are tokenized when their turn comes
SAMPLING_FACTOR = 32  # a cached token takes far less memory than one kept for backward


def adapter_base(name: str) -> str | None:
    """The model that `name` adapts, if it is an adapter and not a whole model."""
    config = find_adapter_config_file(name)
    return json.loads(Path(config).read_bytes())["base_model_name_or_path"] if config else None


def source_of(filename: str, name: str) -> str:
    """An adapter leaves to its base model the files that it lacks."""
    base = adapter_base(name)
    lacks = base and not cached_file(name, filename, _raise_exceptions_for_missing_entries=False)
    return source_of(filename, base) if base and lacks else name


def token_budget(config: Any, device: torch.device) -> int:
    """Up to 2.5 GB of bfloat16 activations for models up to 0.5B; eight times that on a large GPU."""
    is_roomy = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 40e9
    small_model, large_model = (16384, 8192) if is_roomy else (2048, 512 if device.type == "cpu" else 1024)
    return small_model if config.hidden_size <= 768 else large_model  # whose weights leave little room


def seed_for(*parts: object) -> int:
    """All randomness derives from the seed and the step, so a checkpoint needs no generator's state."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@functools.lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> list[int]:
    generator = torch.Generator("cpu").manual_seed(seed_for("order", seed, epoch))
    return torch.randperm(count, generator=generator, device="cpu").tolist()


class Task:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.device = choose_device(options.device)
        self.dtype = choose_dtype(options.precision, self.device)
        self.training, self.held_out = load_prompts(options)
        with explained(f"cannot load the model {options.model}"):
            config = AutoConfig.from_pretrained(
                source_of("config.json", options.model), trust_remote_code=False
            )
            source = source_of("tokenizer_config.json", options.model)
            self.tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        config = config.get_text_config()
        if not hasattr(config, "num_attention_heads") or config.is_encoder_decoder:
            raise UserError(f"{options.model} is not a decoder-only transformer")
        options.micro_batch_tokens = options.micro_batch_tokens or token_budget(config, self.device)
        self.vocabulary = len(self.tokenizer)
        self.templated = bool(options.chat_template and self.tokenizer.chat_template)
        self.should_stop = self.reached_stop_string if options.stop else None
        self.context = getattr(config, "max_position_embeddings", None)
        self.check_lengths(self.context)
        columns = {name for prompt in self.training + self.held_out for name in prompt.columns}
        self.reward = load_reward(options, sorted(columns), self.device, self.dtype)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for prompt in self.training + self.held_out:
            digest.update(str(prompt.content).encode())
        return digest.hexdigest()

    def nth_prompt(self, n: int) -> Prompt:
        epoch, position = divmod(n, len(self.training))
        return self.training[shuffled(len(self.training), self.options.seed, epoch)[position]]

    def prompts_for(self, step: int) -> list[Prompt]:
        """One prompt per response. The samples of a prompt are adjacent."""
        size, samples = self.options.batch_size, self.options.samples_per_prompt
        return [self.nth_prompt(n // samples) for n in range((step - 1) * size, step * size)]

    def tokenize(self, messages: Messages) -> list[int]:
        if not self.templated:
            return tokenize_once(self.tokenizer, plain_text(messages), templated=False)["input_ids"]
        with explained(f"the chat template refuses the prompt {messages!r:.200}"):
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return tokenize_once(self.tokenizer, text, templated=True)["input_ids"]

    def prompt_ids(self, prompt: Prompt) -> tuple[list[int], bool]:
        """The tokens, and whether the prompt had to be cut."""
        messages, limit = as_messages(prompt.content), self.options.max_prompt_tokens
        if self.options.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.options.system_prompt}, *messages]
        if not (ids := self.tokenize(messages)):
            raise UserError(
                f"the tokenizer of {self.options.model} finds no tokens in {prompt.content!r:.200}"
            )
        if len(ids) <= limit:
            return ids, False
        messages = shorten(messages, lambda shorter: len(self.tokenize(shorter)) <= limit)
        if not messages[-1]["content"]:
            raise UserError(
                f"--max-prompt-tokens {limit} leaves no room beside the template and system prompt"
            )
        return self.tokenize(messages), True

    def check_lengths(self, context: int | None) -> None:
        options = self.options
        used = min(len(self.training), options.steps * options.batch_size // options.samples_per_prompt)
        prompts = [self.nth_prompt(n) for n in range(min(used, CHECKED_PROMPTS))] + self.held_out
        lengths, cut = zip(*((len(ids), cut) for ids, cut in map(self.prompt_ids, prompts)), strict=True)
        longest = max(lengths) if used <= CHECKED_PROMPTS else options.max_prompt_tokens
        if context and longest + options.max_new_tokens > context:
            raise UserError(
                f"a prompt of {longest} tokens and a response of {options.max_new_tokens} exceed the model's "
                f"context of {context}: lower --max-new-tokens or --max-prompt-tokens"
            )
        if any(cut):
            which = "prompts that this run uses" if used <= CHECKED_PROMPTS else "prompts that come first"
            say(f"{sum(cut)} of the {len(cut)} {which} lose their left end: see --max-prompt-tokens.")

    def encode(self, prompts: list[Prompt]) -> Iterator[tuple[list[Prompt], Tensor, Tensor]]:
        """Groups that fit in memory for sampling, with their left-padded ids and masks."""
        rows = [self.prompt_ids(prompt)[0] for prompt in prompts]
        length = max(map(len, rows)) + self.options.max_new_tokens
        size = max(1, SAMPLING_FACTOR * self.options.micro_batch_tokens // length)
        for start in range(0, len(rows), size):
            yield prompts[start : start + size], *padded(rows[start : start + size], "left", self.device)

    def text(self, ids: list[int]) -> str:
        """A model can have more output rows than its tokenizer has tokens. Those have no text."""
        return self.tokenizer.decode([i for i in ids if i < self.vocabulary], skip_special_tokens=True)

    def reached_stop_string(self, responses: Tensor) -> Tensor:
        tail = max(len(stop.encode()) for stop in self.options.stop) + 1  # a token has a byte or more
        texts = map(self.text, responses[:, -tail:].tolist())
        return responses.new_tensor(
            [any(stop in text for stop in self.options.stop) for text in texts]
        ).bool()

    def decode(self, prompts: list[Prompt], generation: Generation, stop_ids: list[int]) -> list[Episode]:
        sequences, attention_mask, action_mask = (tensor.cpu() for tensor in generation)
        episodes = []
        for row, prompt in enumerate(prompts):
            ids, actions = sequences[row, attention_mask[row].bool()].tolist(), int(action_mask[row].sum())
            prompt_ids, response_ids = ids[:-actions], ids[-actions:]
            finished = response_ids[-1] in stop_ids
            text = self.text(response_ids[:-1] if finished else response_ids)
            if stops := [text.index(stop) for stop in self.options.stop if stop in text]:
                text, finished = text[: min(stops)], True
            episodes.append(Episode(prompt, prompt_ids, response_ids, text, finished))
        return episodes
