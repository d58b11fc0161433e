"""Fits a reward model to preference pairs with the Bradley-Terry loss, -log sigmoid(chosen - rejected).

    python -m ppo_tools.train_reward --model HuggingFaceTB/SmolLM2-135M-Instruct --pairs pairs.jsonl --out rm

A row has `prompt`, `chosen` and `rejected`, as strings or messages; or only `chosen` and `rejected`,
as two whole conversations. The result is an ordinary sequence-classification checkpoint.
"""

import json
import math
import random
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ppo_support.errors import UserError, exit_with_message, explained
from ppo_support.precision import MasterWeights, choose_device, choose_dtype, keep_freed_memory, place
from ppo_support.prompts import checked_prompt, checked_text, get_column, hold_out
from ppo_support.readers import find_column, read_rows
from ppo_support.report import say
from ppo_support.rewards import prepare_reward_model
from ppo_tools import common
from reward import Encoding, Messages, RewardModel, as_messages

MAX_HELD_OUT_PROMPTS = 1000
HEAD_RATE_FACTOR = 20  # a new head has much further to go than pretrained weights
Side = tuple[Messages, str]  # a prompt and a response
Pair = tuple[Side, Side]  # chosen, rejected


def read_side(row: Any, field: str, where: str) -> Side:
    value = checked_text(get_column(row, field, where)[1], where, field)
    has_prompt = find_column(row, "prompt") is not None
    if isinstance(value, str) and has_prompt:
        value = [{"role": "assistant", "content": value}]
    elif isinstance(value, str):  # a transcript, as in Anthropic's HH data
        parts = re.split(r"(?:^|\n\n)(Human|Assistant): ?", value.strip())
        if parts[0] or len(parts) < 5:
            raise UserError(f"{where}: without a 'prompt', {field!r} must be a whole conversation")
        roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[1::2]]
        value = [{"role": role, "content": text} for role, text in zip(roles, parts[2::2], strict=True)]
    if value[-1]["role"] != "assistant":
        raise UserError(f"{where}: {field!r} must end with the assistant's turn")
    if value[0]["role"] == "assistant":  # it continues the prompt
        value = as_messages(checked_prompt(get_column(row, "prompt", where)[1], where, "prompt")) + value
    return value[:-1], value[-1]["content"]


def read_pairs(source: str) -> list[Pair]:
    rows = read_rows(source, "chosen")
    pairs = [(read_side(row, "chosen", where), read_side(row, "rejected", where)) for where, row in rows]
    if ties := sum(chosen == rejected for chosen, rejected in pairs):
        say(f"{ties} pairs in {source} have two equal sides, and are left out.")
    if ties == len(pairs):
        raise UserError(f"{source} holds no pairs to learn from")
    return [(chosen, rejected) for chosen, rejected in pairs if chosen != rejected]


def split_by_prompt(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    keys = [str(chosen[0]) for chosen, _ in pairs]
    if not (aside := hold_out(keys, MAX_HELD_OUT_PROMPTS)):
        raise UserError("all pairs have one prompt, so none can be held out: give --eval-pairs")
    keyed = list(zip(keys, pairs, strict=True))
    return [pair for key, pair in keyed if key not in aside], [pair for key, pair in keyed if key in aside]


def load_classifier(name: str) -> tuple[Any, Any]:
    with explained(f"cannot load the model {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        classifier, report = AutoModelForSequenceClassification.from_pretrained(
            name,
            num_labels=1,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # a head with several labels is replaced
            trust_remote_code=False,
            output_loading_info=True,
        )
    backbone = classifier.base_model_prefix + "."
    if missing := [key for key in report["missing_keys"] if key.startswith(backbone) and "pooler" not in key]:
        raise UserError(f"{name} lacks weights of its backbone, such as {missing[0]}")
    if "score.weight" in report["missing_keys"]:
        torch.nn.init.zeros_(classifier.score.weight)  # start without a preference
    # transformers reads a decoder's score before any trailing pad ids, so a final EOS must not be one.
    if tokenizer.pad_token in (None, tokenizer.eos_token):
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
    if len(tokenizer) > len(classifier.get_input_embeddings().weight):
        classifier.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    classifier.config.pad_token_id = tokenizer.pad_token_id
    return classifier, tokenizer


def scored(model: RewardModel, pairs: list[list[Encoding]], budget: int) -> Iterator[Tensor]:
    """Scores [pairs, 2], a micro-batch at a time."""

    def length(side: Encoding) -> int:
        return len(side["input_ids"])

    by_length = sorted(pairs, key=lambda pair: max(map(length, pair)))
    for batch in common.by_token_budget(by_length, length, budget):
        yield model(**model.pad(batch)).view(-1, 2)


def bradley_terry_loss(scores: Tensor) -> Tensor:
    """[pairs]: the negative log-likelihood that the first of each pair is preferred."""
    return -torch.nn.functional.logsigmoid(scores[:, 0] - scores[:, 1])


def fit(model: RewardModel, weights: MasterWeights, pairs: list[list[Encoding]], arguments: Any) -> None:
    rng, size = random.Random(arguments.seed), arguments.batch_size
    epochs = [rng.sample(pairs, len(pairs)) for _ in range(arguments.epochs)]
    batches = [epoch[start : start + size] for epoch in epochs for start in range(0, len(pairs), size)]
    body = set(model.backbone.base_model.parameters())
    groups: list[dict] = [{"params": [], "lr": arguments.lr * factor} for factor in (1, HEAD_RATE_FACTOR)]
    for master, parameter in zip(weights.float32, weights.working, strict=True):
        groups[0 if parameter in body else 1]["params"].append(master)
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for step, batch in enumerate(bar := tqdm(batches, unit="step")):
        total = 0.0
        for scores in scored(model, batch, arguments.batch_tokens):
            loss = bradley_terry_loss(scores).sum() / len(batch)
            loss.backward()
            total += loss.item()
        weights.collect_gradients()
        if not math.isfinite(total + torch.nn.utils.clip_grad_norm_(weights.float32, 1.0).item()):
            raise UserError(f"step {step + 1}: the loss or gradient is not finite. Try a lower --lr.")
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        weights.copy_to_model()
        bar.set_postfix_str(f"loss {total:.3f}", refresh=False)


def train_reward(arguments: Any) -> dict[str, float]:
    with common.new_folder(arguments.out) as folder:
        device = choose_device(arguments.device)
        pairs = read_pairs(arguments.pairs)
        splits = (pairs, read_pairs(arguments.eval_pairs)) if arguments.eval_pairs else split_by_prompt(pairs)
        torch.manual_seed(arguments.seed)
        classifier, tokenizer = load_classifier(arguments.model)
        model = RewardModel.from_classifier(classifier, tokenizer)
        with explained("the model cannot read a pair"):
            training, held_out = (
                [[model.encode(*side) for side in pair] for pair in part] for part in splits
            )

        prepare_reward_model(model, device, torch.float32)
        weights = MasterWeights(model)
        place(classifier.base_model, device, choose_dtype(arguments.precision, device))
        keep_freed_memory()
        fit(model, weights, training, arguments)

        with torch.no_grad():
            scores = torch.cat(list(scored(model, held_out, arguments.batch_tokens)))
        results = {
            "accuracy": (scores[:, 0] > scores[:, 1]).float().mean().item(),
            "loss": bradley_terry_loss(scores).mean().item(),
            "held_out_pairs": len(held_out),
            "training_pairs": len(training),
        }
        with weights.in_model():
            classifier.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "results.json").write_text(json.dumps(results | {"options": vars(arguments)}, indent=2))
    say(f"Held-out accuracy: {results['accuracy']:.1%} of {len(held_out)} pairs. Saved in {arguments.out}")
    return results


def parse_arguments(argv: list[str] | None = None) -> Any:
    parser = common.new_parser(__doc__)
    parser.add_argument("--model", required=True, help="a decoder or an encoder: hub id or folder")
    parser.add_argument("--pairs", required=True, help="a file or data set, as for --prompts")
    parser.add_argument("--eval-pairs", help="otherwise the pairs of a tenth of the prompts are held out")
    parser.add_argument("--out", required=True, help="a new folder")
    parser.add_argument("--epochs", type=common.positive(int), default=1, help="passes over the pairs")
    parser.add_argument("--batch-size", type=common.positive(int), default=16, help="pairs per step")
    about_lr = f"falls linearly to zero; the head's is {HEAD_RATE_FACTOR} times as high"
    parser.add_argument("--lr", type=common.positive(float), default=5e-5, help=about_lr)
    parser.add_argument("--seed", type=int, default=0, help="of the order of the pairs")
    common.add_compute_arguments(parser)
    return parser.parse_args(argv)


if __name__ == "__main__":
    with exit_with_message("Lower --batch-tokens."):
        train_reward(parse_arguments())
