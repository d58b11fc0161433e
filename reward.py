"""The reward model: one score for a whole response.

    reward_model = RewardModel.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    scores = reward_model.score(["How was the queue?"], ["Lovely!"])

It reads text, through its own tokenizer, so it need not be related to the policy. A decoder is
scored at its last real token, and an encoder by its own classifier. This file needs only torch and
transformers.
"""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import cached_file

Messages = list[dict[str, str]]  # [{"role": "user", "content": "..."}, ...]
Encoding = dict[str, list[int]]  # input_ids, and token_type_ids for some encoders
TEXT_FORMATS = ("chat", "pair", "response", "concat")
BREAK = "\ud800"  # half of a character, and so in no text: the tokenizer never reads across it
# All but cuDNN's attention, which plans anew for every length and has given wrong results.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class RewardModel(nn.Module):
    def __init__(self, backbone: Any, tokenizer: Any = None, head: nn.Module | None = None) -> None:
        """`backbone` is a transformer without its LM head. It gets a new score head by default."""
        super().__init__()
        self.backbone, self.tokenizer = backbone, tokenizer
        width = backbone.get_input_embeddings().weight.shape[1]
        self.head = head or compute_in_float32(nn.Linear(width, 1, bias=False, device=backbone.device))
        self.is_encoder = isinstance(self.head, nn.Identity)  # the backbone is a whole classifier
        self.label: int | None = None  # of several labels, the one whose log-odds are the score
        has_template = getattr(tokenizer, "chat_template", None)
        self.text_format = "chat" if has_template else "pair" if self.is_encoder else "concat"
        self.template_kwargs: dict[str, Any] = {}  # for the chat template
        self.rows_cut = 0  # how many texts have not fitted the context

    @classmethod
    def from_pretrained(
        cls, name: str, label: str | None = None, text_format: str | None = None, **kwargs: Any
    ) -> Self:
        """A frozen scorer from a sequence-classification checkpoint or adapter."""
        kwargs = {"dtype": torch.float32, "trust_remote_code": False, **kwargs}
        shared = {key: kwargs[key] for key in ("revision", "trust_remote_code") if key in kwargs}
        find = functools.partial(cached_file, name, **shared, _raise_exceptions_for_missing_entries=False)
        load = functools.partial(AutoModelForSequenceClassification.from_pretrained, output_loading_info=True)
        try:
            classifier, report = load(name, **kwargs)
            if getattr(classifier.config, "value_head_prefix", "score") != "score":
                raise RuntimeError
        except RuntimeError:  # OpenRLHF's models and LoRA adapters have a one-row head, and do not say so
            classifier, report = load(name, num_labels=1, key_mapping={"^value_head": "score"}, **kwargs)
        adapter = getattr(classifier, "peft_config", {}).get("default")
        base = adapter.base_model_name_or_path if adapter else name
        if adapter and not adapter.modules_to_save:  # the head must be the base model's
            report = load(base, trust_remote_code=False)[1]
        elif adapter and transformers.__version__.startswith("5.17."):
            raise ValueError("transformers 5.17 does not load an adapter's score head: install a newer one")
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{name} has no trained score head: it lacks {', '.join(missing[:4])}")
        if (arguments := find("training_args.bin")) and b"RewardConfig" in Path(arguments).read_bytes():
            classifier.config.trained_by_trl = True
        tokenizer = AutoTokenizer.from_pretrained(name if find("tokenizer_config.json") else base, **shared)
        return cls.from_classifier(classifier, tokenizer, label, text_format).requires_grad_(False)

    @classmethod
    def from_classifier(
        cls, classifier: Any, tokenizer: Any, label: str | None = None, text_format: str | None = None
    ) -> Self:
        for part in classifier.children():
            if part is not classifier.base_model:
                compute_in_float32(part)
        if hasattr(classifier, "score"):  # transformers' name for a decoder's head
            self = cls(classifier.base_model, tokenizer, classifier.score)
        else:
            self = cls(classifier, tokenizer, nn.Identity())
        if classifier.config.num_labels > 1 or label is not None:
            self.label = find_label(classifier.config.id2label, label)
            self.text_format = "chat" if self.text_format == "chat" else "response"
        self.text_format = text_format or self.text_format
        if self.text_format not in TEXT_FORMATS:
            raise ValueError(f"text_format must be one of {TEXT_FORMATS}, not {text_format!r}")
        return self.eval()

    @sdpa_kernel(ATTENTION)
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, per_token: bool = False, **extra: Tensor
    ) -> Tensor:
        """float32 scores [B], whatever side the padding is on; or [B, T], one after every token."""
        lengths = attention_mask.sum(-1).long()
        if not torch.compiler.is_exporting() and not lengths.all():
            raise ValueError("cannot score a row that is all padding")
        if per_token and self.is_encoder:
            raise ValueError("only a decoder has a score for every token")
        # Move all padding to the right, so that positions start at 0 and an encoder's [CLS] is first.
        columns = torch.ones_like(input_ids).cumsum(-1)
        order = columns.where(attention_mask.bool(), columns + columns[:, -1:]).argsort(-1)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **extra}
        inputs = {name: tensor.gather(1, order) for name, tensor in inputs.items()}
        if self.is_encoder:
            return self.to_scores(self.backbone(**inputs).logits)
        hidden = self.backbone(
            **inputs, position_ids=columns - 1, use_cache=False
        ).last_hidden_state  # [B, T, H]
        if per_token:
            scores = self.to_scores(self.head(hidden)).gather(1, order.argsort(-1))
            return scores.where(attention_mask.bool(), 0)
        last = (lengths - 1)[:, None, None].expand(-1, 1, hidden.shape[-1])
        return self.to_scores(self.head(hidden.gather(1, last)[:, 0]))

    def to_scores(self, logits: Tensor) -> Tensor:
        """An output as it is or, where labels compete, its log-odds: log p - log(1 - p)."""
        label = self.label or 0
        independent = self.backbone.config.problem_type in ("regression", "multi_label_classification")
        if logits.shape[-1] == 1 or independent:
            return logits[..., label]
        others = torch.cat([logits[..., :label], logits[..., label + 1 :]], dim=-1)
        return logits[..., label] - others.logsumexp(-1)

    @torch.no_grad()
    def score(
        self, prompts: Sequence[str | Messages], responses: Sequence[str], batch_tokens: int = 4096
    ) -> Tensor:
        """float32 scores [B] for text. Rows of similar length are batched together."""
        rows = [self.encode(*pair) for pair in zip(prompts, responses, strict=True)]
        waiting = sorted(range(len(rows)), key=lambda i: -len(rows[i]["input_ids"]))
        scores = torch.zeros(len(rows), device=self.backbone.device)
        while waiting:
            size = max(1, batch_tokens // len(rows[waiting[0]]["input_ids"]))
            batch, waiting = waiting[:size], waiting[size:]
            scores[batch] = self(**self.pad([rows[i] for i in batch]))
        return scores

    def encode(self, prompt: str | Messages, response: str) -> Encoding:
        """Tokens that fit the model's context. The longer of prompt and response is cut first."""
        messages, limit = as_messages(prompt), self.context()
        if may_fit(messages, response, limit):
            encoding = self.tokenize(messages, response)
            if len(encoding["input_ids"]) <= limit:
                return encoding

        def fits(messages: Messages, response: str, limit: int = limit) -> bool:
            return may_fit(messages, response, limit) and count(messages, response) <= limit

        def count(messages: Messages, response: str) -> int:
            return len(self.tokenize(messages, response)["input_ids"])

        def start_of_response(messages: Messages, limit: int) -> str:
            return response[: most(len(response), lambda kept: fits(messages, response[:kept], limit))]

        half = start_of_response(as_messages(""), (limit + count(as_messages(""), "")) // 2)
        short = shorten(messages, lambda messages: fits(messages, half))
        kept = start_of_response(short, limit)
        self.rows_cut += kept != response or (short != messages and self.text_format != "response")
        return self.tokenize(short, kept)

    def context(self) -> int:
        stated = getattr(self.backbone.config.get_text_config(), "max_position_embeddings", None) or 10**9
        table = getattr(getattr(self.backbone.base_model, "embeddings", None), "position_embeddings", None)
        unused = 0 if (pad := getattr(table, "padding_idx", None)) is None else pad + 1  # RoBERTa's
        return min(stated - unused, self.tokenizer.model_max_length)

    def tokenize(self, messages: Messages, response: str) -> Encoding:
        tokenizer, config, prompt = self.tokenizer, self.backbone.config, plain_text(messages)
        if self.text_format == "chat":
            conversation = [*messages, {"role": "assistant", "content": response}]
            text = render_chat(tokenizer, conversation, **self.template_kwargs)
        elif self.is_encoder or self.text_format == "pair":
            formats = {"pair": [prompt, response], "response": [response], "concat": [prompt + response]}
            # As a batch of one, because a single call drops an empty second text with its separator.
            texts = ([text] for text in formats[self.text_format])
            batch = tokenizer(*texts, split_special_tokens=True, verbose=False)
            names = ("input_ids", "token_type_ids") if self.is_encoder else ("input_ids",)
            return {name: batch[name][0] for name in names if name in batch}
        elif self.text_format == "concat" and special_tokens(tokenizer).match(prompt):
            text = prompt + as_text(tokenizer, response)  # the prompt is in a template of the user's own
        else:
            text = as_text(tokenizer, response if self.text_format == "response" else prompt + response)

        # A decoder is scored where its trainer scored it.
        if hasattr(config, "value_head_prefix"):  # OpenRLHF: at a final EOS
            text = text.rstrip("\n")
            text += "" if text.endswith(tokenizer.eos_token) else " " + tokenizer.eos_token
            return {"input_ids": to_ids(tokenizer, text, templated=True)}
        if self.text_format != "chat" and getattr(config, "trained_by_trl", False):
            text += tokenizer.eos_token
        ids = to_ids(tokenizer, text, templated=self.text_format == "chat") or [tokenizer.eos_token_id]
        while len(ids) > 1 and ids[-1] == config.get_text_config().pad_token_id:
            ids.pop()  # transformers: before any final pad ids, even where the pad id is the EOS id
        return {"input_ids": ids}

    def pad(self, rows: Sequence[Encoding], device: Any = None) -> dict[str, Tensor]:
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        columns = {name: [torch.tensor(row[name], device="cpu") for row in rows] for name in rows[0]}
        pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
        return {name: pad(column).to(device or self.backbone.device) for name, column in columns.items()}


def compute_in_float32(head: nn.Module) -> nn.Module:
    """In bfloat16, scores near 8 would come in steps of 0.06."""
    for layer in head.float().modules():
        if isinstance(layer, nn.Linear):
            layer.forward = functools.partial(float32_linear, layer)  # type: ignore[method-assign]
    return head


def float32_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.float()
        return nn.functional.linear(inputs.float(), layer.weight.float(), bias)


def find_label(id2label: dict[int, str], wanted: str | None) -> int:
    for index, name in id2label.items():
        if name.lower() in (("positive", "pos") if wanted is None else (wanted.lower(),)):
            return index
    raise ValueError(f"choose the label to reward from: {', '.join(id2label.values())}")


# Text helpers. The policy's prompts go through these too.


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def plain_text(messages: Messages) -> str:
    return "\n\n".join(message["content"] for message in messages)


@functools.lru_cache(maxsize=8)
def special_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Matches the first character of each. Some models do not mark a token such as <|User|> as special."""
    added = tokenizer.added_tokens_decoder.values()
    tokens = [token.content for token in added if token.special or re.match("<[|｜]", token.content)]
    return re.compile(f"(?={'|'.join(map(re.escape, tokens)) or '(?!)'}).")


def as_text(tokenizer: Any, text: str) -> str:
    """Breaks up special tokens that the text spells. A policy could otherwise learn to forge turns."""
    return special_tokens(tokenizer).sub(lambda match: match[0] + BREAK, text)


def render_chat(tokenizer: Any, messages: Messages, **kwargs: Any) -> str:
    messages = [message | {"content": as_text(tokenizer, message["content"])} for message in messages]
    return tokenizer.apply_chat_template(messages, tokenize=False, **kwargs)


def to_ids(tokenizer: Any, text: str, templated: bool) -> list[int]:
    """A text that already has its special tokens gets no second BOS."""
    add = not (templated or (tokenizer.bos_token and text.startswith(tokenizer.bos_token)))
    ids = []
    for i, piece in enumerate(text.split(BREAK)):
        ids += tokenizer.encode(piece, add_special_tokens=add and i == 0, verbose=False)
    return ids


def may_fit(messages: Messages, response: str, limit: int) -> bool:
    """Spares tokenizing megabytes of which little is kept: no real text has 32 characters a token."""
    return len(response) + sum(len(message["content"]) + 1 for message in messages) <= 32 * limit


def shorten(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """Cuts a conversation from the left until it fits: old turns first, the system prompt last."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [len(system)]
    first = bisect.bisect_left(starts[:-1], True, key=lambda start: fits(system + messages[start:]))
    messages = system + messages[starts[first] :]
    for i in [*range(len(system), len(messages)), *range(len(system))]:
        if fits(messages):
            break

        def keeping(kept: int, i: int = i, old: Messages = messages) -> Messages:
            text = old[i]["content"]
            return [*old[:i], old[i] | {"content": text[len(text) - kept :]}, *old[i + 1 :]]

        messages = keeping(most(len(messages[i]["content"]), lambda kept: fits(keeping(kept))))
    return messages


def most(length: int, fits: Callable[[int], bool]) -> int:
    """How many of `length` characters can be kept: none if nothing fits."""
    return length - bisect.bisect_left(range(length, 0, -1), True, key=fits)
