"""Fits a reward model to preference pairs with the Bradley-Terry loss, -log sigmoid(chosen - rejected).

    python -m ppo_tools.train_reward --model HuggingFaceTB/SmolLM2-135M-Instruct --pairs pairs.jsonl --out rm

A row has `prompt`, `chosen` and `rejected`, as strings or messages; or only `chosen` and `rejected`,
as two whole conversations. The result is an ordinary sequence-classification checkpoint.
"""

import json
import random
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ppo_support.errors import Stopped, UserError, exit_with_message, explained, say
from ppo_support.fast import accelerate
from ppo_support.own import Encoding, Messages, RewardModel, text
from ppo_support.run.signals import Signals
from ppo_support.run.storage import check_disk
from ppo_support.text.chat import check_turns
from ppo_support.text.prompts import checked_prompt, checked_text, get_column, hold_out, wording
from ppo_support.text.readers import find_column, read_rows
from ppo_support.text.reward_models import check_embedded
from ppo_support.training.hardware import choose_device, choose_dtype, place
from ppo_support.training.optimizer import Optimizer
from ppo_tools import common

MAX_HELD_OUT_PROMPTS = 1000
HEAD_RATE_FACTOR = 20  # a new head has much further to go than pretrained weights
Side = tuple[Messages, str]  # a prompt and a response
Pair = tuple[Side, Side, str]  # chosen, rejected, and their file and line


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
        value = [{"role": role, "content": said} for role, said in zip(roles, parts[2::2], strict=True)]
    if value[-1]["role"] != "assistant":
        raise UserError(f"{where}: {field!r} must end with the assistant's turn")
    if value[0]["role"] == "assistant":  # it continues the prompt
        value = text.as_messages(checked_prompt(get_column(row, "prompt", where)[1], where, "prompt")) + value
    return value[:-1], value[-1]["content"]


def read_pairs(source: str) -> list[Pair]:
    rows = read_rows(source, "chosen")
    return [
        (read_side(row, "chosen", where), read_side(row, "rejected", where), where) for where, row in rows
    ]


def split_by_prompt(pairs: list[Pair], given: list[Pair] | None) -> tuple[list[Pair], list[Pair], bool]:
    """Pairs for training and for evaluation, and whether the latter are held out."""
    keys = [wording(pair[0][0]) for pair in pairs]
    aside = hold_out(keys, MAX_HELD_OUT_PROMPTS) if given is None else {wording(pair[0][0]) for pair in given}
    if not aside:
        raise UserError("no pair can be held out: give pairs with several prompts, or --eval-pairs")
    training = [pair for key, pair in zip(keys, pairs, strict=True) if key not in aside]
    if given and 0 < len(training) < len(pairs):
        say(
            f"{len(pairs) - len(training)} pairs have a prompt of --eval-pairs, and are left out of training."
        )
    return (
        training or pairs,
        given or [p for key, p in zip(keys, pairs, strict=True) if key in aside],
        bool(training),
    )


def encode_pairs(model: RewardModel, pairs: list[Pair], kind: str) -> list[list[Encoding]]:
    encoded, model.rows_cut = [], 0
    for *sides, where in pairs:
        for prompt, _ in sides if model.text_format == "chat" else []:
            check_turns(model.tokenizer, [*prompt, {"role": "assistant"}], where)
        with explained(f"{where}: the model cannot read this pair"):
            encoded.append([model.encode(*side) for side in sides])
    kept = [[chosen, rejected] for chosen, rejected in encoded if chosen != rejected]
    if model.rows_cut:
        say(f"{model.rows_cut} sides of {kind} pairs are cut to fit the model.")
    if not kept:
        raise UserError(f"there are no {kind} pairs whose sides differ in what the model reads")
    if len(kept) < len(pairs):
        say(f"{len(pairs) - len(kept)} {kind} pairs have sides that read the same, and are left out.")
    top = max(max(side["input_ids"]) for pair in kept for side in pair)
    check_embedded([top], model.tokenizer, model.backbone.get_input_embeddings().num_embeddings)
    return kept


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
    classifier.config.pad_token_id = classifier.config.get_text_config().pad_token_id = tokenizer.pad_token_id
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


def fit(model: RewardModel, optimizer: Optimizer, pairs: list[list[Encoding]], arguments: Any) -> None:
    rng, size = random.Random(arguments.seed), arguments.batch_size
    epochs = [rng.sample(pairs, len(pairs)) for _ in range(arguments.epochs)]
    batches = [epoch[start : start + size] for epoch in epochs for start in range(0, len(pairs), size)]
    body = set(model.backbone.base_model.parameters())
    groups: list[dict] = [{"params": [], "factor": factor} for factor in (1, HEAD_RATE_FACTOR)]
    for name, weight in optimizer.working.items():
        groups[0 if weight in body else 1]["params"].append(optimizer.float32[name])
    optimizer.adam = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    with Signals() as signals:
        for step, batch in enumerate(bar := tqdm(batches, unit="step")):
            total = 0.0
            for scores in scored(model, batch, arguments.batch_tokens):
                loss = bradley_terry_loss(scores).sum() / len(batch)
                loss.backward()
                total += loss.item()
                if signals.received:
                    raise Stopped(signals.received)
            optimizer.step(arguments.lr * (1 - step / len(batches)))
            bar.set_postfix_str(f"loss {total:.3f}", refresh=False)


def train_reward(arguments: Any) -> dict[str, float]:
    with common.new_folder(arguments.out) as folder:
        device = choose_device(arguments.device)
        given = read_pairs(arguments.eval_pairs) if arguments.eval_pairs else None
        training_pairs, evaluation_pairs, is_held_out = split_by_prompt(read_pairs(arguments.pairs), given)
        torch.manual_seed(arguments.seed)
        classifier, tokenizer = load_classifier(arguments.model)
        check_disk(folder, 4 * classifier.num_parameters(), "Choose another --out.")
        model = RewardModel.from_classifier(classifier, tokenizer)
        training = encode_pairs(model, training_pairs, "training")
        evaluation = encode_pairs(model, evaluation_pairs, "evaluation")
        optimizer = Optimizer(model, device)
        place(classifier.base_model, device, choose_dtype(arguments.precision, device))
        accelerate(model.to(device))

        results: dict[str, float] = {"training_pairs": len(training)}
        stop: BaseException | None = None
        try:
            fit(model, optimizer, training, arguments)
            with torch.no_grad(), Signals(lambda: True):
                scores = torch.cat(list(scored(model, evaluation, arguments.batch_tokens)))
            results["accuracy"] = (scores[:, 0] > scores[:, 1]).float().mean().item()
            results["loss"] = bradley_terry_loss(scores).mean().item()
            results["held_out_pairs"] = len(evaluation) * is_held_out
        except BaseException as error:
            if not optimizer.steps_begun:
                raise
            stop, results["stopped_after_step"] = error, optimizer.steps_begun
        with Signals(), optimizer.float32_in_model(), explained(f"cannot write {arguments.out}"):
            classifier.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            (folder / "results.json").write_text(json.dumps(results | {"options": vars(arguments)}, indent=2))
    if stop:
        say(f"Stopped after step {optimizer.steps_begun}. What was trained is in {arguments.out}")
        raise stop
    kind = "Held-out accuracy" if is_held_out else "Accuracy on prompts that it was trained on"
    say(f"{kind}: {results['accuracy']:.1%} of {len(evaluation)} pairs. Saved in {arguments.out}")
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
