"""Every option, with its default and its limits, the same from the shell and from Python."""

import copy
import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ppo_support.errors import UserError
from ppo_support.text import optimist

RELATIVE_KL_COEF = 0.1  # of the scores' spread


def option(default: Any, help: str, low: float | None = None, high: float = math.inf, group: str = "") -> Any:
    """`group` starts a section of --help."""
    metadata = {"help": help, "limits": (low, high), "group": group, "default": default}
    return field(default_factory=lambda: copy.copy(default), metadata=metadata)


@dataclass
class Options:
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "hub id, folder or adapter", group="task")
    reward: list[str] = option([optimist.SENTIMENT], "hub id, folder, state dict, file.py:f or module:f")
    reward_weights: list[float] = option([], "one for each --reward; otherwise all 1", -math.inf)
    reward_label: str | None = option(None, "the label to reward, if a classifier has no 'positive'")
    reward_format: Literal["auto", "chat", "pair", "response", "concat"] = option(
        "auto", "what a reward model reads"
    )
    reward_base: str | None = option(None, "the base model of a bare state dict")
    prompts: str | None = option(None, ".txt .jsonl .json .csv .tsv .parquet, or hub id[:config[:split]]")
    prompt_field: str = option("prompt", "the column that holds the prompt")
    eval_prompts: str | None = option(None, "held-out prompts; otherwise a tenth, up to 128, is set aside")
    system_prompt: str | None = option(None, "for prompts that have none of their own")
    chat_template: bool = option(True, "use the model's chat template, if it has one")
    chat_template_kwargs: dict[str, Any] = option({}, 'JSON for the template, as {"enable_thinking": false}')
    max_prompt_tokens: int | None = option(
        None, "cut prompts to this; otherwise those over 512 are left out", 1
    )

    batch_size: int = option(32, "responses per step, over all processes", 1, group="sampling")
    samples_per_prompt: int = option(4, "responses to each prompt, which are compared", 1)
    max_new_tokens: int = option(256, "the length cap of a response", 1)
    temperature: float = option(1.0, "for sampling and scoring alike", 1e-6)
    stop: list[str] = option([], "strings that end a response, and are cut from its text")

    kl_coef: float | None = option(
        None,
        f"beta, the price of a nat of KL; otherwise {RELATIVE_KL_COEF} of the scores' spread",
        0,
        group="rewards",
    )
    kl_target: float = option(0.0, "adapt beta toward this KL a response; 0 keeps it fixed", 0)
    score_clip: float = option(0.0, "clip scores to plus or minus this; 0 is off", 0)
    scale_scores: bool = option(False, "put beta and the penalty in standard deviations of all scores")
    unfinished_penalty: float = option(0.0, "taken from the score of a response that is cut off", 0)
    normalize: Literal["scores", "advantages"] = option("scores", "compare scores, or whiten advantages")
    gamma: float = option(1.0, "the discount", 0, 1)
    lam: float = option(1.0, "lambda of GAE", 0, 1)

    steps: int = option(200, "rollouts to learn from", 1, group="updates")
    epochs: int = option(1, "passes over each rollout", 1)
    minibatches: int = option(1, "optimizer steps per epoch", 1)
    clip: float = option(0.2, "epsilon of the policy loss", 1e-6)
    value_clip: float = option(0.2, "epsilon of the value loss", 1e-6)
    lr: float | None = option(None, "the actor's learning rate; otherwise found from the gradient", 0)
    critic_lr: float | None = option(None, "the critic's; otherwise 3 times the actor's", 0)
    critic_layers: int | Literal["all"] = option(4, "of the model that the critic keeps, or 'all'", 1)
    schedule: Literal["constant", "linear", "cosine"] = option("constant", "how both rates fall")
    warmup_steps: int = option(0, "steps in which both rates rise", 0)
    adam_beta2: float = option(0.999, "AdamW's second beta", 0, 0.999999)
    max_grad_norm: float = option(1.0, "each model's gradient is clipped to this", 1e-6)
    lora_rank: int = option(0, "train adapters of this rank; 0 trains all weights", 0)
    lora_alpha: int = option(32, "adapters are scaled by alpha / rank", 1)

    device: str = option("auto", "cuda, mps or cpu", group="hardware")
    precision: Literal["auto", "bf16", "fp32"] = option("auto", "of the compute; weights stay float32")
    micro_batch_tokens: int = option(0, "tokens per pass; 0 chooses by the memory", 0)
    gradient_checkpointing: bool = option(False, "recompute layers to save memory")
    compile: bool = option(False, "also fuse decoding's kernels with torch.compile, for long runs")
    plain: bool = option(False, "run without the fast paths")

    out: str = option("", "the run's folder; otherwise a new one under runs/", group="run")
    resume: bool = option(False, "continue the run in --out")
    seed: int = option(0, "decides data order, samples and minibatches", 0, 2**32 - 1)
    eval_every: int = option(50, "steps between evaluations, besides first and last; 0 is none", 0)
    save_every: int | None = option(
        None, "steps between checkpoints, 0 for none; otherwise about 2 minutes", 0
    )
    report_to: Literal["none", "tensorboard", "wandb"] = option("none", "also log the metrics there")

    def __post_init__(self) -> None:
        for item in fields(self):
            value, (low, high) = getattr(self, item.name), item.metadata["limits"]
            for each in value if isinstance(value, list) else [value]:
                if (
                    low is not None
                    and each not in (None, "all")
                    and not (low <= each <= high and abs(each) < 1e30)
                ):
                    allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise UserError(f"{flag(item.name)} must be finite and {allowed}, not {each}")
        mistakes = {
            "--batch-size counts responses, so --samples-per-prompt must divide it": (
                self.batch_size % self.samples_per_prompt
            ),
            f"--minibatches {self.minibatches} is more than --batch-size": self.minibatches > self.batch_size,
            "--batch-size 1 leaves no score to compare with": self.batch_size == 1
            and self.normalize == "scores",
            "--kl-target multiplies --kl-coef, which therefore cannot be 0": self.kl_target
            and self.kl_coef == 0,
            "--lora-alpha needs --lora-rank": self.lora_alpha != 32 and not self.lora_rank,
            "--stop strings cannot be empty": "" in self.stop,
            "--reward needs a value": not self.reward,
            "--reward-weights needs one for each --reward": len(self.reward_weights)
            not in (0, len(self.reward)),
            "--compile is a fast path, which --plain leaves out": self.compile and self.plain,
        }
        for message, is_made in mistakes.items():
            if is_made:
                raise UserError(message)

    @property
    def first_kl_coef(self) -> float:
        return RELATIVE_KL_COEF if self.kl_coef is None else self.kl_coef

    @property
    def actor_betas(self) -> tuple[float, float]:
        return 0.0 if self.lr is None else 0.9, self.adam_beta2  # found_rate says why

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other options."""
        samples = math.gcd(cls().samples_per_prompt, given.get("batch_size", 0))
        defaults: dict[str, Any] = {"samples_per_prompt": samples}
        if given.get("prompts") is None:
            defaults |= optimist.PROMPT_SETTINGS | ({} if "reward" in given else optimist.REWARD_SETTINGS)
        return defaults


@dataclass
class NoCriticOptions(Options):
    """For the algorithms in examples/."""

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        names = ("critic_lr", "critic_layers", "value_clip", "gamma", "lam", "normalize")
        if unused := [flag(name) for name in names if name in given and given[name] != getattr(cls(), name)]:
            raise UserError(f"this algorithm has no critic, and so no {', '.join(unused)}")
        return super().defaults_for(given)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
