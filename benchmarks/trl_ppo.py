"""Runs TRL 1.12's PPOTrainer on the work that an Options describes, at its best settings."""

import contextlib
import io
import os
import warnings
from datetime import datetime
from typing import Any

import torch
import transformers

from benchmarks.measure import Stopwatch, now, peak_gb
from ppo_support.errors import require
from ppo_support.options import Options
from ppo_support.run.setup import load_prompts, make_task
from ppo_support.text.episodes import Episode
from ppo_support.training.batches import padded
from ppo_support.training.hardware import choose_device, choose_dtype


def run_trl(options: Options, micro_batch_sizes: list[int]) -> list[dict[str, float]]:
    """Figures for each step. Step i takes micro_batch_sizes[i] rows at a time; the least comes first."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.precision, device)
    task = make_task(
        options, {}, *load_prompts(options, {}), device, datetime.now()
    )  # the same text and scorer
    mixed = dtype == torch.bfloat16
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if mixed else "no"  # on a CPU, bf16=True is not enough
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    warnings.simplefilter("ignore")
    trl = require("trl.experimental.ppo.ppo_trainer", "trl==1.12.0")
    tokenizer = task.chat.tokenizer
    rows: list[dict[str, float]] = []
    clock: Any = Stopwatch()
    # TRL finds padding by its id, so that must be a token which neither prompts nor responses hold.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(tokenizer.encode("\0", add_special_tokens=False)[0])
    pad = tokenizer.pad_token_id

    def batches() -> Any:
        for step, micro in enumerate(micro_batch_sizes, 1):
            config.per_device_train_batch_size = micro
            # TRL would otherwise take one optimizer step per epoch, whatever the minibatches.
            trainer.accelerator.gradient_accumulation_steps = config.local_mini_batch_size // micro
            clock.clear()
            clock["seconds"] = -now()
            ids, mask = padded(
                [task.chat.prompt_ids(p, task.max_prompt_tokens)[0] for p in task.prompts_for(step)],
                "left",
                device,
            )
            yield {"input_ids": ids.where(mask.bool(), pad)}

    def get_reward(model: Any, sequences: torch.Tensor, pad_id: int, start: int) -> Any:
        """TRL gives the scorer the policy's token ids; ours reads text."""
        if model is not no_model:
            return get_values(model, sequences, pad_id, start)
        started, responses = now(), [[i for i in row if i != pad] for row in sequences[:, start:].tolist()]
        prompts = task.prompts_for(len(rows) + 1)
        episodes = [
            Episode(p, [], ids, task.chat.decode(ids), True)
            for p, ids in zip(prompts, responses, strict=True)
        ]
        task.rewards.score(episodes)
        scores = torch.tensor([episode.score for episode in episodes], device=sequences.device)
        clock.update(scorer=now() - started, response_tokens=sum(map(len, responses)) / len(responses))
        clock.update(reward=scores.mean().item(), update=-now())
        return (
            None,
            scores.clamp(-options.score_clip, options.score_clip) if options.score_clip else scores,
            None,
        )

    class Log(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            clock.update(seconds=now(), update=now())
            if clock["optimizer_steps"] != options.epochs * options.minibatches:
                raise RuntimeError(f"TRL took {clock['optimizer_steps']} optimizer steps: not the same work")
            rows.append(dict(clock) | {"kl": kwargs["logs"]["objective/kl"], "peak_gb": peak_gb()})

    config = trl.PPOConfig(
        output_dir=options.out,
        seed=options.seed,
        use_cpu=device.type == "cpu",
        bf16=mixed,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        kl_coef=options.kl_coef,
        total_episodes=options.batch_size * len(micro_batch_sizes),
        per_device_train_batch_size=micro_batch_sizes[0],
        gradient_accumulation_steps=options.batch_size // micro_batch_sizes[0],
        local_rollout_forward_batch_size=options.batch_size,
        num_mini_batches=options.minibatches,
        num_ppo_epochs=options.epochs,
        response_length=options.max_new_tokens,
        temperature=options.temperature,
        stop_token="eos",
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    load_policy, no_model = transformers.AutoModelForCausalLM.from_pretrained, torch.nn.Identity()
    policy = load_policy(options.model, dtype=torch.float32)
    policy.generation_config.pad_token_id = pad
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=1, dtype=torch.float32
    )
    torch.nn.init.zeros_(critic.score.weight)  # as ours starts
    unused = [{"input_ids": [0]}] * options.batch_size
    reference = load_policy(options.model, dtype=dtype)
    trainer = trl.PPOTrainer(
        config, tokenizer, policy, reference, no_model, unused, critic, callbacks=[Log()]
    )
    trainer.dataloader = batches()
    trainer.optimizer.optimizer.register_step_post_hook(lambda *_: clock.update(optimizer_steps=1))
    get_values, trl.get_reward = trl.get_reward, get_reward
    clock.watch(trl, "batch_generation", "sampling")
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return rows
