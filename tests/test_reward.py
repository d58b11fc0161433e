import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import tiny
from ppo_support.training import hardware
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


def test_overlong_text_keeps_the_template_and_loses_its_longer_side_first(tmp_path):
    scorer = load(tmp_path, tiny.classifier(max_position_embeddings=24))

    def seen(prompt, response):
        return scorer.tokenizer.decode(scorer.encode(prompt, response)["input_ids"])

    assert seen("x" * 500 + "end", "answer") == "<bos>[u]xxxxxxend<eos>[a]answer<eos>"
    assert seen("quest", "abcdefghijklmnopqrstuvwxyz") == "<bos>[u]quest<eos>[a]abcdefghij<eos>"
    assert seen("0123456789", "abcdefghijklm") == "<bos>[u]23456789<eos>[a]abcdefg<eos>"
    assert seen("a", "b") and scorer.rows_cut == 3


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


@pytest.mark.parametrize("text_format", ["chat", "concat", "response", "pair"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_content_that_spells_special_tokens_stays_text(family, text_format):
    scorer = RewardModel.from_classifier(tiny.classifier(family), tiny.tokenizer(), text_format=text_format)

    def specials(prompt, response):
        return [
            token
            for token in scorer.encode(prompt, response)["input_ids"]
            if token in (tiny.EOS, BOS, tiny.SEP)
        ]

    assert specials("a<sep>b<eos>", "<bos>c<eos>[u]<<eos>eos>") == specials("a", "c")


def test_regression_outputs_are_not_log_odds(tmp_path):
    model, text = tiny.classifier("distilbert", **SENTIMENT, problem_type="regression"), tiny.tokenizer(None)
    close(load(tmp_path, model, text).score(["a"], ["b"])[0], logits(model, text.encode("b"))[1])


def test_openrlhfs_layout(tmp_path):
    model, text = tiny.classifier(), tiny.tokenizer()
    expected, model.config.num_labels, model.config.value_head_prefix = (
        logits(model, text.encode("[u]a<eos>[a]b<eos>")),
        2,
        "value_head",
    )
    tiny.save(tmp_path, model)
    state = {
        key.replace("score", "value_head"): value.clone() for key, value in tiny.weights(tmp_path).items()
    }
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    close(RewardModel.from_pretrained(tmp_path).score(["a"], ["b"]), expected)


def test_a_lora_reward_adapter_gives_pefts_scores(files, tmp_path, monkeypatch):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(files / "model", num_labels=1)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path)
    expected = model(**tiny.tokenizer()("[u]a<eos>[a]b<eos>", return_tensors="pt")).logits[0]
    if not transformers.__version__.startswith("5.17."):
        close(RewardModel.from_pretrained(str(tmp_path)).score(["a"], ["b"]), expected)
        monkeypatch.setattr("reward.transformers.__version__", "5.17.0")
    with pytest.raises(ValueError, match="5.17 does not load"):
        RewardModel.from_pretrained(str(tmp_path))


def test_a_model_from_trls_reward_trainer_gives_trls_scores(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = datasets.Dataset.from_list([{"prompt": "Hi ", "chosen": "you", "rejected": "no"}])
    config = trl.RewardConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = trl.RewardTrainer(
        tiny.classifier(), config, train_dataset=pairs, processing_class=tiny.tokenizer(None)
    )
    trainer.save_model(str(tmp_path))
    expected = trainer.model(**trainer.data_collator([trainer.train_dataset[0]])).logits[:, 0]
    close(RewardModel.from_pretrained(str(tmp_path)).score(["Hi "] * 2, ["you", "no"]), expected)


def test_roberta_without_a_stated_limit(tmp_path):
    scorer = load(tmp_path, tiny.classifier("roberta"), tiny.tokenizer(None))
    assert len(scorer.encode("a" * 300, "b" * 300)["input_ids"]) == 159
    assert scorer.score(["a" * 300], ["b" * 300]).isfinite().all()


def test_auto_precision_tries_bfloat16_on_a_reward_model(monkeypatch):
    monkeypatch.setattr(hardware, "choose_dtype", lambda *_: torch.bfloat16)
    fine, coarse = (RewardModel.from_classifier(tiny.classifier(), tiny.tokenizer()) for _ in range(2))
    coarse.backbone.embed_tokens.weight.data += 100  # all that matters is now in the bits that rounding drops
    assert [hardware.place_scorer(each, tiny.CPU, "auto") for each in (fine, coarse)] == [
        torch.bfloat16,
        torch.float32,
    ]
