"""Every option, with its default and its limits."""

import argparse
import json
import math
import time
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from transformers import HfArgumentParser

from ppo_support import optimist
from ppo_support.errors import UserError, explained

LORA_RATE_FACTOR = 10  # adapters need higher rates than whole models
# These may differ when a run resumes: they change its length, its watching, or only its rounding.
CHANGEABLE = {"out", "resume", "steps", "eval_every", "save_every", "report_to", "device", "precision"}
CHANGEABLE |= {"micro_batch_tokens", "gradient_checkpointing", "compile"}


def option(default: Any, help: str, low: float | None = None, high: float = math.inf, group: str = "") -> Any:
    """`group` starts a section of --help."""
    metadata = {"help": help, "limits": (low, high), "group": group, "shown": default}
    return (
        field(default_factory=list, metadata=metadata)
        if default == []
        else field(default=default, metadata=metadata)
    )


@dataclass
class Options:
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "hub id, folder or adapter", group="task")
    reward: str = option(optimist.REWARD, "hub id, folder, file.py:function or bare state dict")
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
    max_prompt_tokens: int = option(512, "longer prompts lose their left end", 1)

    batch_size: int = option(32, "responses per step, over all processes", 1, group="sampling")
    samples_per_prompt: int = option(1, "responses to each prompt", 1)
    max_new_tokens: int = option(256, "the length cap of a response", 1)
    temperature: float = option(1.0, "for sampling and scoring alike", 1e-6)
    stop: list[str] = option([], "strings that end a response, and are cut from its text")

    kl_coef: float = option(0.05, "beta, the price of a nat of KL", 0, group="rewards")
    kl_target: float = option(0.0, "adapt beta toward this KL a response; 0 keeps it fixed", 0)
    score_clip: float = option(0.0, "clip scores to plus or minus this; 0 is off", 0)
    scale_scores: bool = option(False, "divide scores by their running standard deviation")
    unfinished_penalty: float = option(0.0, "taken from the score of a response that is cut off", 0)
    gamma: float = option(1.0, "the discount", 0, 1)
    lam: float = option(0.95, "lambda of GAE", 0, 1)

    steps: int = option(200, "rollouts to learn from", 1, group="updates")
    epochs: int = option(2, "passes over each rollout", 1)
    minibatches: int = option(2, "optimizer steps per epoch", 1)
    clip: float = option(0.2, "epsilon of the policy loss", 1e-6)
    value_clip: float = option(0.2, "epsilon of the value loss", 1e-6)
    lr: float = option(3e-6, f"the actor's learning rate; with LoRA, {LORA_RATE_FACTOR}x the default", 0)
    critic_lr: float = option(1e-5, "the critic's learning rate; likewise", 0)
    schedule: Literal["constant", "linear", "cosine"] = option("constant", "how both rates fall")
    warmup_steps: int = option(0, "steps in which both rates rise", 0)
    adam_beta2: float = option(0.999, "AdamW's second beta", 0, 0.999999)
    max_grad_norm: float = option(1.0, "each model's gradient is clipped to this", 1e-6)
    lora_rank: int = option(0, "train adapters of this rank; 0 trains all weights", 0)
    lora_alpha: int = option(32, "adapters are scaled by alpha / rank", 1)

    device: str = option("auto", "cuda, mps or cpu", group="hardware")
    precision: Literal["auto", "bf16", "fp32"] = option("auto", "of the compute; weights stay float32")
    micro_batch_tokens: int = option(0, "padded tokens per pass; 0 chooses 512 to 16384", 0)
    gradient_checkpointing: bool = option(False, "recompute layers to save memory")
    compile: bool = option(False, "decode through a CUDA graph")

    out: str = option("", "the run's folder; otherwise a new one under runs/", group="run")
    resume: bool = option(False, "continue the run in --out")
    seed: int = option(0, "decides data order, samples and minibatches", 0, 2**32 - 1)
    eval_every: int = option(50, "steps between evaluations, besides first and last; 0 is none", 0)
    save_every: int = option(50, "steps between checkpoints, besides the last; 0 is none", 0)
    report_to: Literal["none", "tensorboard", "wandb"] = option("none", "also log the metrics there")

    def __post_init__(self) -> None:
        for item in fields(self):
            value, (low, high) = getattr(self, item.name), item.metadata["limits"]
            if low is not None and not (low <= value <= high and math.isfinite(value)):
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{flag(item.name)} must be {allowed}, not {value}")
        if self.batch_size % self.samples_per_prompt:
            raise UserError("--batch-size counts responses, so --samples-per-prompt must divide it")
        if self.minibatches > self.batch_size:
            raise UserError(f"--minibatches {self.minibatches} is more than --batch-size {self.batch_size}")
        if self.kl_target and not self.kl_coef:
            raise UserError("--kl-target multiplies --kl-coef, which therefore cannot be 0")
        if self.lora_alpha != Options.lora_alpha and not self.lora_rank:
            raise UserError("--lora-alpha needs --lora-rank")
        if "" in self.stop:
            raise UserError("--stop strings cannot be empty")

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other options."""
        defaults: dict[str, Any] = {"out": time.strftime("runs/%Y%m%d-%H%M%S")}
        if "prompts" not in given:
            defaults |= optimist.PROMPT_SETTINGS
            if given.get("reward", cls.reward) == optimist.REWARD:
                defaults |= optimist.SETTINGS
        if given.get("lora_rank", cls.lora_rank):
            for rate in ("lr", "critic_lr"):
                defaults[rate] = round(LORA_RATE_FACTOR * defaults.get(rate, getattr(cls, rate)), 12)
        return defaults


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(HfArgumentParser):
    """Groups --help, and reports only the options that were given."""

    section: Any

    def add_argument(self, *names: str, **kwargs: Any) -> Any:  # type: ignore[override]
        if "limits" in kwargs:
            group, shown, _ = kwargs.pop("group"), kwargs.pop("shown"), kwargs.pop("limits")
            self.section = self.add_argument_group(group) if group else self.section
            kwargs["help"] += "" if shown in (None, "", []) else f" (default: {shown})"
        elif names[0] == "-h":
            return super().add_argument(*names, **kwargs)
        if kwargs.get("nargs") == "+":
            kwargs["action"] = "extend"  # a second --stop adds to the first
        kwargs |= {"default": argparse.SUPPRESS, "required": False}
        return self.section.add_argument(names[-1], **kwargs)


def parse_options(argv: list[str] | None = None, options_class: Any = Options) -> Any:
    demo = " ".join(f"{flag(k)} {v}" for k, v in (optimist.PROMPT_SETTINGS | optimist.SETTINGS).items())
    description = f"Without --prompts and --reward this runs the built-in task, with the defaults {demo}."
    given = vars(Parser(options_class, description=description, allow_abbrev=False).parse_args(argv))
    for name in ("model", "reward", "reward_base", "prompts", "eval_prompts"):
        if name in given:
            given[name] = absolute(given[name])
    if not given.get("resume"):
        return options_class(**options_class.defaults_for(given) | given)

    config = Path(given.get("out", "")) / "config.json"
    if "out" not in given or not config.exists():
        raise UserError(f"--resume needs --out with a run's folder, but {config} does not exist")
    with explained(f"cannot resume from {config}"):
        saved = json.loads(config.read_text(encoding="utf-8-sig"))
        del saved["versions"]
        options_class(**saved)
    conflicts = [name for name in given if name not in CHANGEABLE and given[name] != saved.get(name)]
    if conflicts:
        was = ", ".join(f"{flag(name)} {saved.get(name)}" for name in conflicts)
        raise UserError(f"the run was started with {was}, which --resume cannot change")
    return options_class(**saved | given)


def absolute(source: str) -> str:
    """Local paths become absolute, so that a run resumes from any folder. Hub ids stay."""
    path, colon, function = source.rpartition(":") if ".py:" in source else (source, "", "")
    return f"{Path(path).resolve()}{colon}{function}" if path and Path(path).exists() else source
