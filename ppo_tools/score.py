"""Adds `reward` to each JSONL row that has `prompt` and `output`.

    python -m ppo_tools.score --reward my-reward-model --input rows.jsonl --output scored.jsonl

Rows are written in input order. After a kill, run the same command again to finish the job.
Under torchrun the processes share the rows, or with --tensor-parallel the model.
"""

import functools
import hashlib
import itertools
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from transformers import AutoConfig

from ppo_support.errors import UserError, exit_with_message, explained, require, say
from ppo_support.fast import accelerate
from ppo_support.own import Messages, RewardModel, text
from ppo_support.run.storage import locked, replacing
from ppo_support.text.chat import check_turns, fixed_date
from ppo_support.text.prompts import checked_prompt, checked_text, get_column
from ppo_support.text.readers import read_jsonl
from ppo_support.text.reward_models import is_state_dict, load_reward_model
from ppo_support.training import ranks
from ppo_support.training.hardware import choose_device, choose_dtype, place_scorer
from ppo_support.training.models import adapter_base
from ppo_tools import common

JOB_VERSION = 2
WINDOW = 256  # rows that are sorted and written together, and so the most that a kill can cost


class Row(NamedTuple):
    fields: dict[str, Any]
    prompt: str | Messages
    output: str
    where: str = ""


def read_input(arguments: Any) -> Iterator[Row]:
    for where, row in read_jsonl(arguments.input, "prompt"):
        prompt = checked_prompt(get_column(row, "prompt", where)[1], where, "prompt")
        output = checked_text(get_column(row, "output", where)[1], where, "output")
        if not isinstance(output, str):
            raise UserError(f"{where}: 'output' must be a string")
        if taken := row.keys() & new_fields(arguments):
            raise UserError(f"{where} already has {min(taken)!r}: name the new one with --field")
        yield Row(row, prompt, output, where)


def new_fields(arguments: Any) -> list[str]:
    field = arguments.field
    return [field, f"{field}_per_token", f"{field}_token_ids"] if arguments.per_token else [field]


def load_model(arguments: Any, device: torch.device, precision: str) -> tuple[RewardModel, torch.dtype]:
    extra, dtype = {"revision": arguments.revision}, choose_dtype(precision, device)
    if arguments.tensor_parallel:
        extra |= {"dtype": dtype, "distributed_config": tensor_parallel_plan(arguments)}
    names = (arguments.reward, arguments.reward_label, arguments.reward_format, arguments.reward_base)
    model = load_reward_model(*names, **extra)
    if arguments.per_token and model.is_encoder:
        raise UserError("--per-token needs a decoder, and this reward model is an encoder")
    if not arguments.tensor_parallel:
        dtype = place_scorer(model, device, precision)
        if not arguments.compile:
            accelerate(model)
    if arguments.int8:
        if not any(isinstance(module, torch.nn.Linear) for module in model.backbone.base_model.modules()):
            raise UserError("--int8 converts Linear layers, and this model has none")
        torchao = require("torchao.quantization", "torchao")
        torchao.quantize_(model.backbone.base_model, torchao.Int8WeightOnlyConfig())
    if arguments.compile:
        model.backbone.forward = torch.compile(model.backbone.forward, dynamic=True)
    return model, dtype


def tensor_parallel_plan(arguments: Any) -> Any:
    from transformers.distributed import DistributedConfig

    if ranks.count() == 1 or arguments.reward_base or arguments.int8:
        raise UserError("--tensor-parallel needs torchrun, and excludes --reward-base and --int8")
    with explained(f"cannot load the reward model {arguments.reward}"):
        config = AutoConfig.from_pretrained(
            arguments.reward, revision=arguments.revision, trust_remote_code=False
        )
    if not config.base_model_tp_plan:
        raise UserError(f"transformers has no tensor-parallel plan for {config.model_type}")
    if (heads := getattr(config, "num_key_value_heads", config.num_attention_heads)) % ranks.count():
        raise UserError(f"the model's {heads} KV heads do not divide among {ranks.count()} processes")
    return DistributedConfig(tp_size=ranks.count())


def digest(path: Path) -> str:
    """Of a file's content, or of the model files in a folder."""
    if path.is_dir():
        patterns = ("*.safetensors", "*.bin", "config.json", "tokenizer*", "*.jinja")
        files = sorted(file for pattern in patterns for file in path.glob(pattern))
        return hashlib.sha256("".join(map(digest, files)).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def job_file(arguments: Any) -> Path:
    return Path(f"{arguments.output}.job.json")


def saved_job(arguments: Any) -> dict[str, Any]:
    """That of an output which exists already."""
    if not Path(arguments.output).exists():
        return {}
    if not job_file(arguments).exists():
        raise UserError(f"{arguments.output} exists, and this tool did not write it: choose another --output")
    with explained(f"cannot read {job_file(arguments)}"):
        saved = json.loads(job_file(arguments).read_bytes())
        if saved["version"] not in (1, JOB_VERSION):  # format 1 lacks the base and the date
            raise ValueError(f"it has format {saved['version']}, but this release reads up to {JOB_VERSION}")
    return saved


def rows_already_done(arguments: Any, model: RewardModel, dtype: torch.dtype, date: str) -> int:
    """Starts the output, or checks that it belongs to this job and drops a torn last line."""
    output, reward, saved = Path(arguments.output), Path(arguments.reward), saved_job(arguments)
    hub_version = [arguments.reward, getattr(model.backbone.config, "_commit_hash", arguments.revision)]
    base = arguments.reward_base if is_state_dict(arguments.reward) else adapter_base(arguments.reward)
    job = {
        "input": digest(Path(arguments.input)),
        "reward": [digest(reward) if reward.exists() else hub_version, model.label, model.text_format],
        "reward-base": digest(Path(base)) if base and Path(base).exists() else base,
        "precision": [str(dtype), arguments.int8],
        "fields": new_fields(arguments),
    }
    if not saved:
        with replacing(job_file(arguments)) as partial:
            partial.write_text(json.dumps({"version": JOB_VERSION, "date": date} | job))
        output.touch()
    if changed := [key for key in job if job[key] != saved.get(key, job[key])]:
        raise UserError(f"{output} was started with another {changed[0]}: choose another --output")

    done = size = 0
    with output.open("rb") as file:
        for line, row in itertools.zip_longest(file, read_input(arguments)):
            if line is None or not line.endswith(b"\n"):
                break
            # A written row starts with all its input fields, `idx` and `sample_idx` among them.
            if row is None or not line.startswith(json.dumps(row.fields).encode()[:-1] + b", "):
                raise UserError(f"{output}, line {done + 1} is not the input's row {done + 1}")
            done, size = done + 1, size + len(line)
    os.truncate(output, size)
    return done


@torch.no_grad()
def score_window(model: RewardModel, rows: list[Row], arguments: Any) -> tuple[list[dict[str, Any]], int]:
    """The rows with their new fields, and the number of tokens."""
    encoded, marks = [], []
    for row in rows:
        cut_before = model.rows_cut
        with explained(f"{row.where}: the reward model cannot read this row"):
            encoded.append(model.encode(row.prompt, row.output))
        marks.append({f"{arguments.field}_truncated": True} if model.rows_cut > cut_before else {})
    lengths = [len(encoding["input_ids"]) for encoding in encoded]
    # Where a shared prompt is computed once, its rows stay together, as far as they fit in a batch.
    groups, packs = defaultdict(list), model.backbone.device.type == "cpu" and not model.is_encoder
    for i in sorted(range(len(rows)), key=lengths.__getitem__):
        groups[str(rows[i].prompt) if packs else i].append([i])
    split = functools.partial(
        common.by_token_budget, length=lengths.__getitem__, budget=arguments.batch_tokens
    )
    units = [unit for group in groups.values() for unit in split(group)]
    batches = list(split(sorted(units, key=lambda unit: lengths[unit[-1]])))

    results: dict[int, list[Any]] = {}
    for batch in batches if arguments.tensor_parallel else batches[ranks.rank() :: ranks.count()]:
        scores = model(**model.pad([encoded[i] for i in batch]), per_token=arguments.per_token).tolist()
        for i, score in zip(batch, scores, strict=True):
            each = score[: lengths[i]] if arguments.per_token else [score]
            results[i] = [each[-1], each, encoded[i]["input_ids"]]
    for others in ranks.gather(results):
        results |= others
    if not all(math.isfinite(score) for result in results.values() for score in result[1]):
        raise UserError("the reward model gave a score that is not finite: try --precision fp32")
    added = (dict(zip(new_fields(arguments), results[i], strict=False)) for i in range(len(rows)))
    return [row.fields | new | mark for row, new, mark in zip(rows, added, marks, strict=True)], sum(lengths)


def score_file(arguments: Any) -> float:
    """Returns the seconds spent scoring."""
    device, output = choose_device(arguments.device), Path(arguments.output)
    ranks.start(device)
    if Path(arguments.input).exists() and not Path(arguments.input).is_file():
        raise UserError(f"{arguments.input} must be a regular file, since it is read more than once")
    total = sum(1 for _ in read_input(arguments))  # also checks every row before the long work
    with ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(locked(output.with_name(f".{output.name}.lock"), output)))
        saved = ranks.on_first(lambda: {"date": str(datetime.now())} | saved_job(arguments))
        first_choice = {"torch.float32": "fp32", "torch.bfloat16": "bf16"}.get(
            saved.get("precision", [""])[0], "auto"
        )
        model, dtype = load_model(arguments, device, arguments.precision.replace("auto", first_choice))
        model.template_kwargs = fixed_date(model.tokenizer, datetime.fromisoformat(saved["date"]))
        for row in read_input(arguments) if model.text_format == "chat" else []:
            check_turns(model.tokenizer, [*text.as_messages(row.prompt), {"role": "assistant"}], row.where)
        done = ranks.on_first(lambda: rows_already_done(arguments, model, dtype, saved["date"]))

        waiting, tokens, started = itertools.islice(read_input(arguments), done, None), 0, time.perf_counter()
        bar = held.enter_context(tqdm(total=total, initial=done, unit="row", disable=ranks.rank() > 0))
        while window := list(itertools.islice(waiting, WINDOW)):
            scored, count = score_window(model, window, arguments)
            if ranks.rank() == 0:
                with output.open("a", encoding="utf-8", newline="\n") as file:
                    file.writelines(json.dumps(row) + "\n" for row in scored)
            tokens += count
            bar.update(len(window))
    seconds = time.perf_counter() - started
    if model.rows_cut:
        say(f"{model.rows_cut} new rows were cut to fit the model, and have {arguments.field}_truncated.")
    say(f"All {total} rows are in {output}: {total - done} new, at {tokens / seconds:.0f} tokens/s.")
    return seconds


def parse_arguments(argv: list[str] | None = None) -> Any:
    parser = common.new_parser(__doc__)
    common.add_reward_arguments(parser)
    parser.add_argument("--input", required=True, help="JSONL with `prompt` and `output`")
    parser.add_argument("--output", required=True, help="JSONL; OUTPUT.job.json records the job")
    parser.add_argument("--field", default="reward", help="the name of the new field")
    parser.add_argument("--per-token", action="store_true", help="also a score after every token")
    common.add_compute_arguments(parser)
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    parser.add_argument("--int8", action="store_true", help="int8 weights, through torchao")
    parser.add_argument("--tensor-parallel", action="store_true", help="split the model under torchrun")
    return parser.parse_args(argv)


if __name__ == "__main__":
    with exit_with_message("Lower --batch-tokens."):
        score_file(parse_arguments())
        ranks.stop()
