"""A reward function that asks a Triton Inference Server, which serves what export_triton wrote.

    pip install 'tritonclient[http]'
    export TRITON_MODEL=repository/reward TRITON_URL=localhost:8000
    python ppo_demo.py --reward examples/triton_reward.py:reward

TRITON_MODEL is the exported folder. Only its name and its tokenizer/ are read here.
"""

import functools
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ppo_support.errors import require
from ppo_support.own import RewardModel

TIMEOUT, ATTEMPTS, FIRST_WAIT = 60.0, 4, 1.0  # seconds; the wait doubles after each failure
http = require("tritonclient.http", "'tritonclient[http]'")


@functools.cache
def text_encoder(folder: Path) -> tuple[RewardModel, int]:
    """The served model without weights, for its own way of turning text into tokens."""
    settings = json.loads((folder / "client.json").read_bytes())
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        empty = AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    model = RewardModel.from_classifier(empty, tokenizer, settings["label"], settings["text_format"])
    return model, settings["max_batch_size"]


def infer(url: str, name: str, tensors: dict[str, torch.Tensor]) -> list[float]:
    inputs = [http.InferInput(key, list(tensor.shape), "INT64") for key, tensor in tensors.items()]
    for request, tensor in zip(inputs, tensors.values(), strict=True):
        request.set_data_from_numpy(tensor.numpy())
    for attempt in range(ATTEMPTS):
        time.sleep(attempt and FIRST_WAIT * 2 ** (attempt - 1))
        try:
            with http.InferenceServerClient(
                url, connection_timeout=TIMEOUT, network_timeout=TIMEOUT
            ) as client:
                return client.infer(name, inputs).as_numpy("score")[:, 0].tolist()
        except Exception as error:  # the client has no common class for network failures
            failure = error
            if isinstance(error, http.InferenceServerException) and error.status() in ("400", "404"):
                break  # the request itself is wrong
    raise ConnectionError(f"no scores from {url} after {attempt + 1} attempts: {failure}")


def reward(prompts: list[Any], completions: list[Any], **other_columns: Any) -> list[float]:
    folder, url = Path(os.environ["TRITON_MODEL"]).resolve(), os.environ.get("TRITON_URL", "localhost:8000")
    model, size = text_encoder(folder / "tokenizer")
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]  # text, or messages
    rows = [model.encode(prompt, text) for prompt, text in zip(prompts, texts, strict=True)]
    batches = (model.pad(rows[start : start + size], "cpu") for start in range(0, len(rows), size))
    return [score for batch in batches for score in infer(url, folder.name, batch)]
