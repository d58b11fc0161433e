import pytest
import torch

import tiny
from reward import RewardModel, shorten
from tiny import BOS, FAMILIES, close

PROMPTS, RESPONSES = ["Hi", "How is the long queue?", "Well?"], ["Hello there.", "Fine", ""]
SENTIMENT = {"num_labels": 3, "id2label": {0: "NEGATIVE", 1: "POSITIVE", 2: "other"}}


def load(folder, model, text=None, **kwargs):
    return RewardModel.from_pretrained(tiny.save(folder, model, text), **kwargs)


def logits(model, ids, **extra):
    model.config.pad_token_id = (
        None if hasattr(model, "score") else 0
    )  # so a decoder reads its very last token
    return model(torch.tensor([ids]), **extra).logits[0]


@pytest.mark.parametrize("family", [*FAMILIES, "distilbert", "bert"])
def test_any_padding_gives_the_unpadded_score(family):
    model, row = tiny.classifier(family), [5, 0, 1, 8, 0]  # pad and EOS ids as real tokens
    scorer = RewardModel.from_classifier(model, tiny.tokenizer())
    ids = torch.tensor([[9] * left + row + [9] * (4 - left) for left in (0, 4, 1)])
    close(scorer(ids, ids != 9), logits(model, row).expand(3))
    with pytest.raises(ValueError, match="all padding"):
        scorer(ids, torch.zeros_like(ids))


def test_a_chat_model_reads_its_own_template_with_one_bos(tmp_path):
    model, text = tiny.classifier(), tiny.tokenizer()
    rows = [text.encode(f"[u]{p}<eos>[a]{r}<eos>") for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    assert all(row.count(BOS) == 1 for row in rows)
    scorer = load(tmp_path, model)
    for budget in (1, 4096):
        close(scorer.score(PROMPTS, RESPONSES, budget), torch.cat([logits(model, row) for row in rows]))
    close(scorer.score([[{"role": "user", "content": "Hi"}]], RESPONSES[:1]), logits(model, rows[0]))
    assert not any(p.requires_grad for p in scorer.parameters())


def test_a_decoder_without_a_template_reads_the_plain_text(tmp_path):
    model, text = tiny.classifier("gpt2"), tiny.tokenizer(None)
    scores = load(tmp_path, model, text).score(["Hi ", "<bos>Hi "], ["you", "you"])
    close(scores, logits(model, text.encode("Hi you")).expand(2))


def test_a_one_logit_encoder_reads_a_pair(tmp_path):
    model = tiny.classifier("bert")
    text = tiny.tokenizer(None, model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    expected = model(**text(PROMPTS, RESPONSES, padding=True, return_tensors="pt")).logits[:, 0]
    close(load(tmp_path, model, text).score(PROMPTS, RESPONSES), expected)


@pytest.mark.parametrize(("label", "index"), [(None, 1), ("Other", 2)])
def test_several_labels_give_log_odds_of_the_response(tmp_path, label, index):
    model, text = tiny.classifier("distilbert", **SENTIMENT), tiny.tokenizer(None)
    chances = torch.stack([logits(model, text.encode(r)).softmax(-1)[index] for r in RESPONSES])
    close(load(tmp_path, model, text, label=label).score(PROMPTS, RESPONSES), chances.logit())


def test_an_unclear_label_or_a_missing_head_is_refused(tmp_path):
    with pytest.raises(ValueError, match="LABEL_0, LABEL_1"):
        load(tmp_path / "unclear", tiny.classifier("distilbert", 2))
    with pytest.raises(ValueError, match="no trained score head"):
        load(tmp_path / "headless", tiny.language_model())


def test_overlong_text_keeps_the_template_and_the_response(tmp_path):
    scorer = load(tmp_path, tiny.classifier(max_position_embeddings=24))

    def seen(prompt, response):
        return scorer.tokenizer.decode(scorer.encode(prompt, response)["input_ids"])

    assert seen("x" * 500 + "end", "the answer") == "<bos>[u]xxend<eos>[a]the answer<eos>"
    assert seen("question", "abcdefghijklmnopqrstuvwxyz") == "<bos>[u]<eos>[a]abcdefghijklmno<eos>"


@pytest.mark.parametrize(
    ("limit", "kept"), [(20, "SSS aaaa bb ccc"), (11, "SSS ccc"), (5, "SSS cc"), (2, "SS ")]
)
def test_conversations_lose_old_turns_first(limit, kept):
    turns = [("system", "SSS"), ("user", "aaaa"), ("assistant", "bb"), ("user", "ccc")]
    messages = [{"role": role, "content": content} for role, content in turns]
    short = shorten(messages, lambda messages: sum(len(m["content"]) for m in messages) <= limit)
    assert " ".join(m["content"] for m in short) == kept


@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_the_head_computes_in_float32(tmp_path, family):
    scorer = load(tmp_path, tiny.classifier(family), dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        scores = scorer.score(PROMPTS, RESPONSES)
    assert scores.dtype == torch.float32 and not torch.equal(scores, scores.bfloat16().float())


def test_a_new_head_trains_and_scores_every_token():
    scorer, ids = RewardModel(tiny.language_model().base_model), torch.tensor([[9, 5, 6, 7, 9]])
    each = scorer(ids, ids != 9, per_token=True)
    prefixes = [scorer(ids[:, 1:end], torch.ones(1, end - 1)) for end in (2, 3, 4)]
    close(each[0], torch.cat([torch.zeros(1), *prefixes, torch.zeros(1)]))
    assert tiny.gradient(each.sum(), scorer.head).any()
