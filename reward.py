"""The reward model: one score for a whole response.

    reward_model = RewardModel.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    scores = reward_model.score(["How was the queue?"], ["Lovely!"])

It reads text, through its own tokenizer, so it need not be related to the policy. A decoder is
scored at its last real token, and an encoder by its own classifier. This file needs only torch and
transformers.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

Messages = list[dict[str, str]]  # [{"role": "user", "content": "..."}, ...]
Encoding = dict[str, list[int]]  # input_ids, and token_type_ids for some encoders
TEXT_FORMATS = ("chat", "pair", "response", "concat")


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

    @classmethod
    def from_pretrained(
        cls, name: str, label: str | None = None, text_format: str | None = None, **kwargs: Any
    ) -> Self:
        """A frozen scorer from a sequence-classification checkpoint."""
        kwargs = {"dtype": torch.float32, "trust_remote_code": False, **kwargs}
        classifier, report = AutoModelForSequenceClassification.from_pretrained(
            name, output_loading_info=True, **kwargs
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{name} has no trained score head: it lacks {', '.join(missing[:4])}")
        shared = {key: kwargs[key] for key in ("revision", "trust_remote_code") if key in kwargs}
        tokenizer = AutoTokenizer.from_pretrained(name, **shared)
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
        hidden = self.backbone(**inputs, use_cache=False).last_hidden_state  # [B, T, H]
        if per_token:
            scores = self.to_scores(self.head(hidden)).gather(1, order.argsort(-1))
            return scores.where(attention_mask.bool(), 0)
        last = (lengths - 1)[:, None, None].expand(-1, 1, hidden.shape[-1])
        return self.to_scores(self.head(hidden.gather(1, last)[:, 0]))

    def to_scores(self, logits: Tensor) -> Tensor:
        """The one logit, or a label's log-odds: log p - log(1 - p)."""
        label = self.label or 0
        if logits.shape[-1] == 1 or self.backbone.config.problem_type == "multi_label_classification":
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
        """Tokens that fit the model's context. The prompt is cut first, and the response last."""
        context = getattr(self.backbone.config, "max_position_embeddings", None) or float("inf")
        limit = min(context, self.tokenizer.model_max_length)

        def fits(messages: Messages, response: str = response) -> bool:
            return len(self.tokenize(messages, response)["input_ids"]) <= limit

        messages = as_messages(prompt)
        if len((encoding := self.tokenize(messages, response))["input_ids"]) <= limit:
            return encoding
        messages = shorten(messages, fits)
        cut = least_cut(response, lambda cut: fits(messages, response[: len(response) - cut]))
        return self.tokenize(messages, response[: len(response) - cut])

    def tokenize(self, messages: Messages, response: str) -> Encoding:
        if self.text_format == "chat":
            conversation = [*messages, {"role": "assistant", "content": response}]
            texts = [self.tokenizer.apply_chat_template(conversation, tokenize=False)]
        else:
            prompt = plain_text(messages)
            formats = {"pair": [prompt, response], "response": [response], "concat": [prompt + response]}
            texts = formats[self.text_format]
        encoding = tokenize_once(self.tokenizer, *texts, templated=self.text_format == "chat")
        if not self.is_encoder:  # GPT-2 would take token types for more tokens
            return {"input_ids": encoding["input_ids"] or [self.tokenizer.eos_token_id]}
        return encoding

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


def tokenize_once(tokenizer: Any, *texts: str, templated: bool) -> Encoding:
    """Tokenizes a text or a pair. A text that already has its special tokens gets no second BOS."""
    has_bos = bool(tokenizer.bos_token) and texts[0].startswith(tokenizer.bos_token)
    add = len(texts) == 2 or not (templated or has_bos)
    # As a batch of one, because a single call drops an empty second text with its separator.
    batch = tokenizer(*([text] for text in texts), add_special_tokens=add, verbose=False)
    return {name: rows[0] for name, rows in batch.items() if name != "attention_mask"}


def shorten(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """Cuts a conversation from the left until it fits: old turns first, the system prompt last."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [len(system)]
    first = bisect.bisect_left(starts[:-1], True, key=lambda start: fits(system + messages[start:]))
    messages = system + messages[starts[first] :]
    for i in [*range(len(system), len(messages)), *range(len(system))]:

        def cut_by(cut: int, i: int = i, old: Messages = messages) -> Messages:
            return [*old[:i], old[i] | {"content": old[i]["content"][cut:]}, *old[i + 1 :]]

        messages = cut_by(least_cut(messages[i]["content"], lambda cut: fits(cut_by(cut))))
    return messages


def least_cut(text: str, fits_after: Callable[[int], bool]) -> int:
    """How many characters of the text must go: all of them if nothing fits."""
    return 0 if fits_after(0) else bisect.bisect_left(range(len(text)), True, key=fits_after)
