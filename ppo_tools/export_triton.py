"""Writes a reward model into a model repository for NVIDIA's Triton Inference Server.

    python -m ppo_tools.export_triton --reward my-reward-model --out repository --name reward

    repository/reward/config.pbtxt
    repository/reward/1/model.onnx/     the float32 graph and its weights; batch and length are free
    repository/reward/tokenizer/        what a client needs to turn text into the graph's inputs

The graph takes int64 [B, T] inputs, padded on either side, and gives `score`, float32 [B, 1].
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppo_support.errors import UserError, exit_with_message, explained, require, say
from ppo_support.own import RewardModel
from ppo_support.text.reward_models import load_reward_model
from ppo_tools import common

TOLERANCE = 1e-3


class Served(nn.Module):
    def __init__(self, model: RewardModel, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True)))[:, None]  # Triton needs a dim


def trial_texts(count: int) -> tuple[list[str], list[str]]:
    return ["How was it?"] * count, ["Good, then bad. " * (1 + 2 * i) + "Fine." for i in range(count)]


def trial_inputs(model: RewardModel, count: int) -> dict[str, Tensor]:
    return model.pad([model.encode(*texts) for texts in zip(*trial_texts(count), strict=True)])


def export_graph(model: RewardModel, path: Path) -> list[str]:
    """Returns the names of the graph's inputs."""
    inputs = trial_inputs(model, 2)
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    with explained("cannot export this model to ONNX"):
        torch.onnx.export(
            Served(model, list(inputs)).eval(),
            (list(inputs.values()),),
            path,
            input_names=list(inputs),
            output_names=["score"],
            dynamic_shapes=([free] * len(inputs),),
            external_data=True,
            verbose=False,
        )
    return list(inputs)


def largest_error(model: RewardModel, path: Path) -> float:
    """onnxruntime on other shapes and padding than the traced ones, against PyTorch on each row alone."""
    session = require("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for count, left, right in [(1, 0, 0), (3, 0, 0), (4, 3, 0), (3, 2, 5)]:
        expected = model.score(*trial_texts(count), batch_tokens=1)
        inputs = trial_inputs(model, count)
        feed = {name: nn.functional.pad(tensor, (left, right)).numpy() for name, tensor in inputs.items()}
        actual = torch.from_numpy(session.run(["score"], feed)[0])[:, 0]
        errors.append((actual - expected).abs() / expected.abs().clamp(min=1))
    return torch.cat(errors).max().item()


def config_text(name: str, input_names: list[str], max_batch_size: int) -> str:
    lines = [f'name: "{name}"', 'backend: "onnxruntime"', f"max_batch_size: {max_batch_size}"]
    lines += [f'input {{ name: "{each}" data_type: TYPE_INT64 dims: [-1] }}' for each in input_names]
    return "\n".join([*lines, 'output { name: "score" data_type: TYPE_FP32 dims: [1] }', ""])


def export(arguments: Any) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", arguments.name):
        raise UserError("--name becomes a folder and part of a URL: use letters, digits, '_', '.' and '-'")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx onnxscript onnxruntime")
    with common.new_folder(Path(arguments.out, arguments.name)) as folder:
        names = (arguments.reward, arguments.reward_label, arguments.reward_format, arguments.reward_base)
        model = load_reward_model(*names, revision=arguments.revision)
        if any(name.endswith("experts") for name, _ in model.named_modules()):
            raise UserError("this model is a mixture of experts, whose routing cannot be exported to ONNX")
        graph = folder / "1" / "model.onnx" / "model.onnx"
        graph.parent.mkdir(parents=True)
        say("Exporting the graph...")
        input_names = export_graph(model, graph)
        say("Comparing it with PyTorch...")
        with explained("the exported graph does not run"):
            error = largest_error(model, graph)
        if not error <= TOLERANCE:
            raise UserError(f"the exported graph is off by {error:.2g}, so nothing was written")

        config = config_text(arguments.name, input_names, arguments.max_batch_size)
        (folder / "config.pbtxt").write_text(config)
        model.tokenizer.save_pretrained(folder / "tokenizer")
        model.backbone.config.save_pretrained(folder / "tokenizer")
        label = None if model.label is None else model.backbone.config.id2label[model.label]
        client = {
            "label": label,
            "text_format": model.text_format,
            "max_batch_size": arguments.max_batch_size,
        }
        (folder / "tokenizer" / "client.json").write_text(json.dumps(client))
    say(f"Wrote {Path(arguments.out, arguments.name)}. Its scores are within {error:.1g} of PyTorch's.")


def parse_arguments(argv: list[str] | None = None) -> Any:
    parser = common.new_parser(__doc__)
    common.add_reward_arguments(parser)
    parser.add_argument("--out", required=True, help="the repository, which may hold other models")
    parser.add_argument("--name", default="reward", help="of the model on the server")
    parser.add_argument("--max-batch-size", type=common.positive(int), default=64, help="rows per request")
    return parser.parse_args(argv)


if __name__ == "__main__":
    with exit_with_message("The export holds the whole model in float32."):
        export(parse_arguments())
