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
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig

from ppo_support import ranks
from ppo_support.errors import UserError, exit_with_message, explained, require
from ppo_support.packing import is_packed
from ppo_support.precision import choose_device, choose_dtype, keep_freed_memory
from ppo_support.prompts import checked_prompt, checked_text, get_column
from ppo_support.readers import read_jsonl
from ppo_support.report import say
from ppo_support.rewards import load_reward_model, prepare_reward_model
from ppo_support.storage import replacing
from ppo_tools import common
from reward import Messages, RewardModel

JOB_VERSION = 1
WINDOW = 256  # rows that are sorted and written together, and so the most that a kill can cost
Row = tuple[dict[str, Any], str | Messages, str]  # all fields, the prompt, the output


def read_input(arguments: Any) -> Iterator[Row]:
    for where, row in read_jsonl(arguments.input, "prompt"):
        prompt = checked_prompt(get_column(row, "prompt", where)[1], where, "prompt")
        output = checked_text(get_column(row, "output", where)[1], where, "output")
        if not isinstance(output, str):
            raise UserError(f"{where}: 'output' must be a string")
        if taken := row.keys() & new_fields(arguments):
            raise UserError(f"{where} already has {min(taken)!r}: name the new one with --field")
        yield row, prompt, output


def new_fields(arguments: Any) -> list[str]:
    field = arguments.field
    return [field, f"{field}_per_token", f"{field}_token_ids"] if arguments.per_token else [field]


def load_model(arguments: Any, device: torch.device, dtype: torch.dtype) -> RewardModel:
    extra = {"revision": arguments.revision}
    if arguments.tensor_parallel:
        extra |= {"dtype": dtype, "distributed_config": tensor_parallel_plan(arguments)}
    names = (arguments.reward, arguments.reward_label, arguments.reward_format, arguments.reward_base)
    model = load_reward_model(*names, **extra)
    if arguments.per_token and model.is_encoder:
        raise UserError("--per-token needs a decoder, and this reward model is an encoder")
    if not arguments.tensor_parallel:
        prepare_reward_model(model, device, dtype, pack=not arguments.compile)
    if arguments.int8:
        if not any(isinstance(module, torch.nn.Linear) for module in model.backbone.base_model.modules()):
            raise UserError("--int8 converts Linear layers, and this model has none")
        torchao = require("torchao.quantization", "torchao")
        torchao.quantize_(model.backbone.base_model, torchao.Int8WeightOnlyConfig())
    if arguments.compile:
        model.backbone.forward = torch.compile(model.backbone.forward, dynamic=True)
    return model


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


def rows_already_done(arguments: Any, model: RewardModel, dtype: torch.dtype) -> int:
    """Starts the output, or checks that it belongs to this job and drops a torn last line."""
    output, reward = Path(arguments.output), Path(arguments.reward)
    hub_version = [arguments.reward, getattr(model.backbone.config, "_commit_hash", arguments.revision)]
    job = {
        "version": JOB_VERSION,
        "input": digest(Path(arguments.input)),
        "reward": [digest(reward) if reward.exists() else hub_version, model.label, model.text_format],
        "precision": [str(dtype), arguments.int8],
        "fields": new_fields(arguments),
    }
    job_file = output.with_name(output.name + ".job.json")
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(job_file) as partial:
            partial.write_text(json.dumps(job))
        output.touch()
    if not job_file.exists():
        raise UserError(f"{output} exists, and this tool did not write it: choose another --output")
    with explained(f"cannot read {job_file}"):
        saved = json.loads(job_file.read_bytes())
    if changed := [key for key in job if job[key] != saved.get(key)]:
        raise UserError(f"{output} was started with another {changed[0]}: choose another --output")

    done = size = 0
    with output.open("rb") as file:
        for line, (row, _, _) in itertools.zip_longest(file, read_input(arguments), fillvalue=(0, 0, 0)):
            if not isinstance(line, bytes) or not line.endswith(b"\n"):
                break
            # A written row starts with all its input fields, `idx` and `sample_idx` among them.
            if not line.startswith(json.dumps(row).encode()[:-1] + b", "):
                raise UserError(f"{output}, line {done + 1} is not the input's row {done + 1}")
            done, size = done + 1, size + len(line)
    os.truncate(output, size)
    return done


@torch.no_grad()
def score_window(model: RewardModel, rows: list[Row], arguments: Any) -> tuple[list[list[Any]], int]:
    """The new fields' values for each row, and the number of tokens."""
    with explained("the reward model cannot read a row"):
        encoded = [model.encode(prompt, output) for _, prompt, output in rows]
    lengths = [len(encoding["input_ids"]) for encoding in encoded]
    # Where a shared prompt is computed once, its rows stay together, as far as they fit in a batch.
    groups = defaultdict(list)
    for i in sorted(range(len(rows)), key=lengths.__getitem__):
        groups[str(rows[i][1]) if is_packed(model.backbone) else i].append([i])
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
    return [results[i] for i in range(len(rows))], sum(lengths)


def score_file(arguments: Any) -> float:
    """Returns the seconds spent scoring."""
    device = choose_device(arguments.device)
    dtype = choose_dtype(arguments.precision, device)
    ranks.start(device)
    if Path(arguments.input).exists() and not Path(arguments.input).is_file():
        raise UserError(f"{arguments.input} must be a regular file, since it is read more than once")
    total = sum(1 for _ in read_input(arguments))  # also checks every row before the long work
    model = load_model(arguments, device, dtype)
    done = ranks.on_first(lambda: rows_already_done(arguments, model, dtype))
    keep_freed_memory()

    waiting, tokens, started = itertools.islice(read_input(arguments), done, None), 0, time.perf_counter()
    with tqdm(total=total, initial=done, unit="row", disable=ranks.rank() > 0) as bar:
        while window := list(itertools.islice(waiting, WINDOW)):
            results, count = score_window(model, window, arguments)
            if ranks.rank() == 0:
                with open(arguments.output, "a", encoding="utf-8", newline="\n") as file:
                    for (row, _, _), values in zip(window, results, strict=True):
                        print(
                            json.dumps(row | dict(zip(new_fields(arguments), values, strict=False))),
                            file=file,
                        )
            tokens += count
            bar.update(len(window))
    seconds = time.perf_counter() - started
    say(
        f"All {total} rows are in {arguments.output}: {total - done} new, at {tokens / seconds:.0f} tokens/s."
    )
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
