"""Rewrites a causal LM as one safetensors file per transformer block, and one for the rest.

    python -m ppo_tools.split_model --model HuggingFaceTB/SmolLM2-135M-Instruct --dtype bfloat16 --out split

Plain `from_pretrained` loads the result, and `load_block` loads one block alone, as a Petals server
does. Only one output file's tensors are in memory at a time.
"""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from ppo_support.errors import UserError, exit_with_message, explained, say
from ppo_tools import common

INDEX = "model.safetensors.index.json"
NUMBERED = re.compile(r"(.+?)\.(\d+)\.")  # "model.layers.7.mlp.up_proj.weight" -> "model.layers", "7"
TOWER = re.compile(r"(^|\.)(vision|visual|audio)")


def find(model: str, name: str, revision: str | None = None) -> Any:
    """The path of one of the model's files, downloaded if need be; None if it has no such file."""
    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def read_tensor(path: str, key: str) -> Tensor:
    """The file is mapped anew for each tensor, so that what was read does not stay in memory."""
    if not path.endswith(".safetensors"):
        return read_pickle(path)[key].clone(memory_format=torch.contiguous_format)
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()


def read_pickle(path: str) -> dict[str, Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=True)  # runs no code


def locate_weights(model: str, revision: str | None) -> dict[str, str]:
    """Each weight's name, and the file that holds it."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if path := find(model, name, revision):
            keys = safe_open(path, "pt").keys() if name.endswith(".safetensors") else read_pickle(path)
            return dict.fromkeys(keys, path)
        if index := find(model, f"{name}.index.json", revision):
            shards = json.loads(Path(index).read_bytes())["weight_map"]
            paths = {shard: cached_file(model, shard, revision=revision) for shard in set(shards.values())}
            return {key: paths[shard] for key, shard in shards.items()}
    raise UserError(f"{model} has no model.safetensors or pytorch_model.bin")


def block_prefix(keys: Any) -> str:
    """The numbered list of modules that holds the most weights, outside any tower for images or sound."""
    lists = Counter(match[1] for key in keys if (match := NUMBERED.match(key)) and not TOWER.search(key))
    if not lists:
        raise UserError("this model has no numbered blocks")
    return lists.most_common(1)[0][0]


def split(arguments: Any) -> None:
    model, revision = arguments.model, arguments.revision
    with common.new_folder(arguments.out) as folder:
        with explained(f"cannot read the causal language model {model}"):
            config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(model, revision=revision, trust_remote_code=False)
            empty_model(config)
            sources = locate_weights(model, revision)
        dtype = None if arguments.dtype == "auto" else getattr(torch, arguments.dtype)
        if dtype and hasattr(config, "quantization_config"):
            raise UserError("a quantized model cannot change its dtype: leave --dtype out")

        prefix, files = block_prefix(sources), defaultdict(list)
        for key in sources:
            match = NUMBERED.match(key)
            name = f"block-{int(match[2]):05d}" if match and match[1] == prefix else "rest"
            files[f"{name}.safetensors"].append(key)
        size = sum(write_file(folder / name, keys, sources, dtype) for name, keys in tqdm(files.items()))

        weight_map = {key: name for name, keys in files.items() for key in keys}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
        config.dtype = dtype or config.dtype
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if generation := find(model, "generation_config.json", revision):
            (folder / "generation_config.json").write_bytes(Path(generation).read_bytes())
    say(f"Wrote {len(files)} weight files, {size / 1e6:.0f} MB in all, to {arguments.out}")


def write_file(path: Path, keys: list[str], sources: dict[str, str], dtype: torch.dtype | None) -> int:
    """Returns the size of the tensors in bytes."""
    tensors = {}
    for key in keys:
        tensor = tensors[key] = read_tensor(sources[key], key)
        if dtype and tensor.is_floating_point():
            tensors[key] = tensor.to(dtype)
            if key.endswith(".weight") and not torch.stack(tensors[key].aminmax()).isfinite().all():
                raise UserError(f"{key} is not finite in {dtype}: choose a wider --dtype")
    save_file(tensors, path, {"format": "pt"})
    return sum(tensor.nbytes for tensor in tensors.values())


def empty_model(config: Any) -> Any:
    with init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def load_block(model: str, index: int, revision: str | None = None) -> nn.Module:
    """Block `index` of a split model, from a folder or the hub. No other block's file is fetched."""
    weight_map = json.loads(Path(find(model, INDEX, revision)).read_bytes())["weight_map"]
    prefix = f"{block_prefix(weight_map)}.{index}"
    if not (files := {name for key, name in weight_map.items() if key.startswith(prefix + ".")}):
        raise ValueError(f"{model} has no block {index}")
    stored = {key: tensor for name in files for key, tensor in load_file(find(model, name, revision)).items()}
    empty = empty_model(AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False))
    block = next(each for each in empty.get_decoder().children() if isinstance(each, nn.ModuleList))[index]
    if missing := [key for key in block.state_dict() if f"{prefix}.{key}" not in stored]:
        raise ValueError(f"{model} stores {missing[0]} in another layout, so only the whole model loads")
    block.load_state_dict({key: stored[f"{prefix}.{key}"] for key in block.state_dict()}, assign=True)
    return block.eval()


def parse_arguments(argv: list[str] | None = None) -> Any:
    parser = common.new_parser(__doc__)
    parser.add_argument("--model", required=True, help="hub id or folder")
    parser.add_argument("--revision", help="of a hub id")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", default="auto", choices=dtypes, help="auto keeps the stored one")
    parser.add_argument("--out", required=True, help="a new folder")
    return parser.parse_args(argv)


if __name__ == "__main__":
    with exit_with_message("One block, or the embeddings and head together, must fit."):
        split(parse_arguments())
