"""Turns options into a task, a model and its hardware. The quick checks come first."""

from datetime import datetime
from typing import Any

import torch

from ppo_support.errors import UserError
from ppo_support.fast import keep_freed_memory, tune_cpu_memory
from ppo_support.options import NoCriticOptions, Options
from ppo_support.own import Actor
from ppo_support.run.reward_sources import load_rewards
from ppo_support.text import optimist
from ppo_support.text.chat import Chat
from ppo_support.text.prompts import Prompt, read_prompts, split, wording
from ppo_support.text.readers import find_column
from ppo_support.text.reward_models import check_embedded
from ppo_support.text.rewards import ModelReward, Rewards
from ppo_support.text.task import PromptOrder, Task, digest
from ppo_support.training import ranks
from ppo_support.training.hardware import (
    TRIAL_TEXT,
    Hardware,
    choose_dtype,
    policy_suits_bfloat16,
)
from ppo_support.training.memory import Plan, choose_micro_batch
from ppo_support.training.models import load_causal_lm, load_config, load_tokenizer, weights_digest

PROMPT_LIMIT = 512
CHECKED_PROMPTS = 10_000  # tokenized before training; any more are tokenized when their turn comes


def set_up(
    options: Options, objects: dict[str, Any], device: torch.device, started: datetime
) -> tuple[Any, Task, Hardware]:
    """The model is frozen, and still in float32 on the CPU."""
    if not options.plain:
        tune_cpu_memory()
    training, held_out = load_prompts(options, objects)
    config = load_config(objects.get("model", options.model))
    task = make_task(options, objects, training, held_out, device, started)
    longest = check_lengths(task, config, options.steps * options.batch_size // options.samples_per_prompt)
    scorers = [each.function.model for each in task.rewards.rewards if isinstance(each.function, ModelReward)]
    plan = Plan(
        config,
        device,
        choose_dtype(options.precision, device),
        longest + options.max_new_tokens,
        -(-options.batch_size // ranks.count()),
        options.lora_rank,
        0 if isinstance(options, NoCriticOptions) else options.critic_layers,
        options.gradient_checkpointing,
        sum(weight.nbytes for scorer in scorers for weight in scorer.parameters()),
    )
    if not options.plain:
        keep_freed_memory(not plan.crowds_host())
    hardware = Hardware(device, plan.dtype, choose_micro_batch(plan, options.micro_batch_tokens))
    model = load_policy(objects.get("model", options.model), task, hardware, options.precision)
    task.identity["--model"] = weights_digest(model)
    torch.manual_seed(options.seed)  # every process draws the same adapters
    return model, task, hardware


def load_policy(source: Any, task: Task, hardware: Hardware, precision: str) -> Any:
    model, tokenizer = load_causal_lm(source), task.chat.tokenizer
    check_embedded([task.top_token], tokenizer, model.get_input_embeddings().num_embeddings)
    ids = tokenizer.encode(TRIAL_TEXT)[: getattr(model.config, "max_position_embeddings", None)]
    is_chosen = precision == "auto" and hardware.dtype == torch.bfloat16
    if is_chosen and not policy_suits_bfloat16(Actor(model), ids):
        hardware.dtype = torch.float32
    return model


def load_prompts(options: Options, objects: dict[str, Any]) -> tuple[list[Prompt], list[Prompt]]:
    training, held_out = (
        read_prompts(objects.get(name, source), options.prompt_field) if source is not None else []
        for name, source in [("prompts", options.prompts), ("eval_prompts", options.eval_prompts)]
    )
    if not training:
        built_in = read_prompts(optimist.prompts(optimist.HELD_OUT_TOPICS))
        return read_prompts(optimist.prompts(optimist.TRAINING_TOPICS)), held_out or built_in
    return (training, held_out) if held_out else split(training)


def make_task(
    options: Options,
    objects: dict[str, Any],
    training: list[Prompt],
    held_out: list[Prompt],
    device: torch.device,
    started: datetime,
) -> Task:
    tokenizer = objects["tokenizer"] if "tokenizer" in objects else load_tokenizer(options.model)
    templated = bool(options.chat_template and tokenizer.chat_template)
    if options.chat_template_kwargs and not templated:
        raise UserError("--chat-template-kwargs needs a chat template")
    chat = Chat(
        tokenizer, templated, options.system_prompt, options.stop, options.chat_template_kwargs, started
    )
    columns = list(dict.fromkeys(name for prompt in training for name in prompt.columns))
    for prompt in training + held_out:
        chat.check(prompt)
    for prompt in held_out:  # `Answer` there is `answer` here
        matches = {name: find_column(prompt.columns, name) for name in columns}
        prompt.columns.update({name: prompt.columns[match] for name, match in matches.items() if match})
    functions, identity = load_rewards(options, objects.get("reward", {}), device, started)
    everything, vocabulary = training + held_out, sorted(tokenizer.get_vocab().items())
    identity["--prompts or --eval-prompts"] = digest(prompt.identity() for prompt in everything)
    identity["the prompts' other columns"] = digest(sorted(map(str, p.columns.items())) for p in everything)
    identity["the tokenizer or its template"] = digest([tokenizer.chat_template, vocabulary])
    rewards = Rewards(functions, columns)
    rewards.check_columns(held_out if options.eval_prompts and options.eval_every else [])

    notes, aside = [], {wording(prompt.content) for prompt in held_out}
    others = [prompt for prompt in training if wording(prompt.content) not in aside]
    if others and (overlap := len(training) - len(others)):
        notes.append(f"{overlap} prompts are also held out, and are left out of training.")
    limit = options.max_prompt_tokens or PROMPT_LIMIT
    order = PromptOrder(others or training, options.seed, chat, None if options.max_prompt_tokens else limit)
    sizes = (options.batch_size, options.samples_per_prompt, limit, options.max_new_tokens)
    return Task(order, held_out, chat, rewards, *sizes, identity, notes, is_held_out=bool(others))


def check_lengths(task: Task, config: Any, needed: int) -> int:
    """Leaves out or counts the prompts that are too long. Returns the greatest length among the rest."""
    order, limit, total = task.training, task.max_prompt_tokens, len(task.held_out)
    while order.drawn < len(order.prompts) and len(order.kept) < min(needed, CHECKED_PROMPTS):
        order.draw()
    if order.limit:
        task.held_out = [
            prompt for prompt in task.held_out if task.chat.fits(task.chat.messages(prompt), limit)
        ]
    if not (prompts := order.kept + task.held_out) or (order.drawn and not order.kept):
        raise UserError(f"every prompt is longer than {limit} tokens: set --max-prompt-tokens")
    longest, cut, seen = 0, 0, order.drawn + total
    for ids, was_cut in (task.chat.prompt_ids(prompt, limit) for prompt in prompts):
        longest, cut, task.top_token = max(longest, len(ids)), cut + was_cut, max(task.top_token, *ids)
    if count := cut or seen - len(prompts):
        fate = "lose their left end" if cut else "are left out"
        which = f"{count} of the first {seen} prompts"
        task.notes.append(f"{which} are over {limit} tokens and {fate}: see --max-prompt-tokens.")
    longest = limit if len(order.kept) < needed and order.drawn < len(order.prompts) else longest
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context and longest + task.max_new_tokens > context:
        raise UserError(
            f"a prompt of {longest} tokens and a response of {task.max_new_tokens} exceed the model's "
            f"context of {context}: lower --max-new-tokens or --max-prompt-tokens"
        )
    return longest
