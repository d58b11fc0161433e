import json

import pytest
import torch
import transformers

import tiny
from actor import Generation
from ppo_support import optimist
from ppo_support.errors import UserError
from ppo_support.prompts import Prompt, load_prompts, read_prompts
from ppo_support.task import Task

TEXTS = ["Hello, café", 'Say "hi"; now']
CHAT = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Hi"}]


def read(tmp_path, name, content, field="prompt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(str(tmp_path / name), field)


@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text, lambda text: f"\n{text}\n\n".replace("\n", "\r\n")]
)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n\n".join(TEXTS)),
        ("a.jsonl", "\n \n".join(json.dumps({"Prompt": text, "n": 1}) for text in TEXTS)),
        ("a.json", json.dumps([{"prompt": text} for text in TEXTS], indent=1)),
        ("a.JSON", json.dumps(TEXTS)),
        ("a.csv", 'n,prompt\n1,"Hello, café"\n,\n2,"Say ""hi""; now"'),
        ("a.csv", 'PROMPT ;n;\nHello, café;1;\n\n"Say ""hi""; now";2;'),
        ("a.csv", 'prompt\nHello, café\n"Say ""hi""; now"'),
        ("a.tsv", 'n\tprompt\n1\tHello, café\n2\tSay "hi"; now'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, saved):
    assert [prompt.content for prompt in read(tmp_path, name, saved(content))] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", '{"question": "a"}', "line 1: no field 'prompt', only 'question'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}', "line 2: 'prompt' must be a string"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "role and content"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "a"}]}', "assistant's turn"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: 'prompt' holds half"),
        ("a.json", '[\n"a",\n]', "a.json, line 3"),
        ("a.json", '["a", 5]', "item 2"),
        ("a.csv", 'prompt,n\n"a\nb",1\nc,d,2', "a.csv, line 4: 3 cells"),
        ("a.csv", 'prompt,n\na,1\n"b,2\nc,3', "line 3: a quote"),
        ("a.csv", "prompt,n\n ,1", "line 2: 'prompt' is empty"),
        ("a.csv", "question;n\na;1", "only 'question', 'n'"),
        ("a.csv", "prompt,prompt\na,b", "twice"),
        ("a.csv", "", "no prompts"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_bad_files_are_named_with_their_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_messages_and_other_columns(tmp_path):
    assert read(tmp_path, "a.jsonl", json.dumps({"q": CHAT, "n": 1}), "q") == [Prompt(CHAT, {"n": 1})]


def test_parquet_and_data_sets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.Dataset.from_list([{"prompt": CHAT, "n": 1}]).to_parquet(tmp_path / "set" / "test.parquet")
    for source in (f"{tmp_path}/set/test.parquet", f"{tmp_path}/set::test"):
        assert read_prompts(source) == [Prompt(CHAT, {"n": 1})]


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        read_prompts("some/data")


def test_held_out_prompts_never_train(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"p{i % 30}"} for i in range(90)])
    training, held_out = ([p.content for p in part] for part in load_prompts(tiny.options(prompts=path)))
    assert (len(training), len(held_out)) == (81, 3) and not set(training) & set(held_out)
    training, held_out = (
        set(optimist.prompts(t)) for t in (optimist.TRAINING_TOPICS, optimist.HELD_OUT_TOPICS)
    )
    assert len(held_out) >= 100 and not training & held_out


def test_every_prompt_comes_once_an_epoch_with_its_samples_adjacent(settings):
    task = Task(tiny.options(**settings | {"samples_per_prompt": 2}))
    order = [prompt.columns["n"] for step in range(1, 19) for prompt in task.prompts_for(step)]
    first, second = order[:72:2], order[72::2]
    assert (
        order[::2] == order[1::2]
        and len(set(first)) == 36
        and sorted(first) == sorted(second)
        and first != second
    )


@pytest.mark.parametrize(
    ("changes", "prompt", "expected"),
    [
        ({}, "Hi", "<bos>[u]Hi<eos>[a]"),
        ({"system_prompt": "Obey"}, "Hi", "<bos>[s]Obey<eos>[u]Hi<eos>[a]"),
        ({"system_prompt": "Obey"}, CHAT, "<bos>[s]Be kind<eos>[u]Hi<eos>[a]"),
        ({"chat_template": False}, CHAT, "<bos>Be kind\n\nHi"),
        ({"chat_template": False}, "<bos>Hi", "<bos>Hi"),
        ({"max_prompt_tokens": 11}, "a long start, END", "<bos>[u]END<eos>[a]"),
        ({"max_prompt_tokens": 4, "chat_template": False}, "a long start, END", "<bos>END"),
    ],
)
def test_what_the_policy_reads(settings, changes, prompt, expected):
    task = Task(tiny.options(**settings | changes))
    assert task.tokenizer.decode(task.prompt_ids(Prompt(prompt, {}))[0]) == expected


def test_the_run_says_how_many_prompts_were_cut(settings, capsys):
    Task(tiny.options(**settings | {"max_prompt_tokens": 17, "steps": 9}))
    assert "6 of the 40 prompts" in capsys.readouterr().out


def test_responses_keep_their_tokens_and_lose_stop_strings(settings):
    task = Task(tiny.options(**settings | {"stop": "?!"}))
    a, b, ask, bang = task.tokenizer.convert_tokens_to_ids(list("ab?!"))
    rows = [[a, 9999, tiny.EOS], [a, b, ask, bang], [a, b, a, b]]
    batch = tiny.Batch.of([tiny.Episode(None, [5], row, "", True) for row in rows], "cpu")
    episodes = task.decode(
        [None] * 3, Generation(batch.sequences, batch.attention_mask, batch.action_mask), [tiny.EOS]
    )
    assert [(e.response, e.finished) for e in episodes] == [("a", True), ("ab", True), ("abab", False)]
    assert [e.response_ids for e in episodes] == rows
    assert task.should_stop(torch.tensor(rows[1:])).tolist() == [True, False]


def test_an_id_without_a_token_has_no_text(settings):
    task = Task(tiny.options(**settings))
    task.tokenizer = transformers.ByT5Tokenizer()  # written in Python, so it does not skip such ids itself
    assert task.text([40, 10**7]) == task.tokenizer.decode([40]) != ""
