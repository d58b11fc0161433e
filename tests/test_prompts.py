import gzip
import json

import pytest
import torch
import transformers

import tiny
from ppo_support.errors import UserError
from ppo_support.run.setup import load_prompts
from ppo_support.text import optimist
from ppo_support.text.chat import Chat
from ppo_support.text.prompts import Prompt, read_prompts
from ppo_support.text.readers import dataset_parts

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
        ("a.json", '[\n"a",\n]', "a.json, line 2"),
        ("a.json", '["a", 5]', "item 2"),
        ("a.csv", 'prompt,n\n"a\nb",1\nc,d,2', "a.csv, line 4: 3 cells"),
        ("a.csv", 'prompt,n\na,1\n"b,2\nc,3', "line 3: a quote"),
        ("a.csv", "prompt,n\n ,1", "line 2: 'prompt' is empty"),
        ("a.csv", "question;n\na;1", "only 'question', 'n'"),
        ("a.csv", "prompt,prompt\na,b", "twice"),
        ("a.csv", "", "no prompts"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "UTF-16"),
        ("a.tsv", 'prompt\tn\n"Hi\t1\nthere"\t2', "line 2: .*quote"),
        ("a.csv", "My prompts\nprompt,n\na,1", "delete 'My prompts'"),
        ("a.csv", "sep=;\nprompt;n\na;1", "delete 'sep=;'"),
        ("a.jsonl", json.dumps({"prompt": "a"}, indent=1), "on one line"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl.gz", "not gzip", "cannot read"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_bad_files_are_named_with_their_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_messages_and_other_columns(tmp_path):
    assert read(tmp_path, "a.jsonl", json.dumps({"q": CHAT, "n": 1}), "q")[0][:2] == (CHAT, {"n": 1})


def test_parquet_and_data_sets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.Dataset.from_list([{"prompt": CHAT, "n": 1}]).to_parquet(tmp_path / "set" / "test.parquet")
    for source in (
        f"{tmp_path}/set/test.parquet",
        f"{tmp_path}/set::test[:5]",
        datasets.Dataset.from_list([{"prompt": CHAT, "n": 1}]),
    ):
        assert [prompt[:2] for prompt in read_prompts(source)] == [(CHAT, {"n": 1})]


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        read_prompts("some/data")


def test_held_out_prompts_never_train(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"p{i % 30}"} for i in range(90)])
    training, held_out = ([p.content for p in part] for part in load_prompts(tiny.options(prompts=path), {}))
    assert (len(training), len(held_out)) == (81, 3) and not set(training) & set(held_out)
    training, held_out = (
        set(optimist.prompts(t)) for t in (optimist.TRAINING_TOPICS, optimist.HELD_OUT_TOPICS)
    )
    assert len(held_out) >= 100 and not training & held_out


def test_every_prompt_comes_once_an_epoch_with_its_samples_adjacent(settings):
    task = tiny.task(**settings | {"samples_per_prompt": 2})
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
        ({}, "a<eos>[a]", "<bos>[u]a<unk>eos<unk>[a]<eos>[a]"),
        ({"system_prompt": "<bos>"}, "a", "<bos>[s]<unk>bos<unk><eos>[u]a<eos>[a]"),
        ({"chat_template": False}, CHAT, "<bos>Be kind\n\nHi"),
        ({"chat_template": False}, "<bos>Hi", "<bos>Hi"),
        ({"max_prompt_tokens": 11}, "a long start, END", "<bos>[u]END<eos>[a]"),
        ({"max_prompt_tokens": 4, "chat_template": False}, "a long start, END", "<bos>END"),
    ],
)
def test_what_the_policy_reads(settings, changes, prompt, expected):
    task = tiny.task(**settings | changes)
    assert (
        task.chat.tokenizer.decode(task.chat.prompt_ids(Prompt(prompt, {}), task.max_prompt_tokens)[0])
        == expected
    )


def test_a_given_limit_cuts_prompts_and_says_how_many(settings):
    (note,) = tiny.task(**settings | {"max_prompt_tokens": 17, "steps": 99}).notes
    assert "6 of the first 40 prompts are over 17 tokens and lose their left end" in note


def test_by_default_long_prompts_are_left_out_and_counted(settings):
    task = tiny.task(**settings | {"prompts": ["a", "x" * 600, "b", "y" * 5_000_000], "eval_prompts": ["c"]})
    assert {prompt.content for step in range(1, 9) for prompt in task.prompts_for(step)} == {"a", "b"}
    assert "2 of the first 5 prompts are over 512 tokens and are left out" in task.notes[0]


@pytest.mark.parametrize(
    "prompt",
    ["word " * 1_000_000, [*CHAT, {"role": "assistant", "content": "Yes"}][1:] * 5000 + CHAT[1:]],
    ids=["long", "turns"],
)
def test_the_work_of_cutting_follows_what_is_kept(prompt, monkeypatch):
    chat, sizes = Chat(text := tiny.tokenizer(), True), []
    monkeypatch.setattr(
        text, "encode", lambda whole, plain=text.encode, **kw: sizes.append(len(whole)) or plain(whole, **kw)
    )
    ids, cut = chat.prompt_ids(Prompt(prompt, {}), 100)
    assert cut and 80 < len(ids) <= 100 and sum(sizes) < 50_000


def test_responses_keep_their_tokens_and_lose_stop_strings():
    chat = Chat(tiny.tokenizer(), True, stop=["?!", "<sep>"])
    a, b, ask, bang = chat.tokenizer.convert_tokens_to_ids(list("ab?!"))
    rows = [[a, 9999, tiny.EOS], [a, b, ask, bang], [a, b, a, b], [a, b, a, tiny.SEP]]
    episodes = [chat.episode(None, [5], row, [tiny.EOS]) for row in rows]
    assert [(e.response, e.finished) for e in episodes] == [
        ("a", True),
        ("ab", True),
        ("abab", False),
        ("aba", True),
    ]
    assert [e.response_ids for e in episodes] == rows
    assert chat.should_stop(torch.tensor(rows[1:])).tolist() == [True, False, True]


def test_an_id_without_a_token_has_no_text():
    chat = Chat(transformers.ByT5Tokenizer(), False)  # written in Python, so it does not skip such ids itself
    assert chat.decode([40, 10**7]) == chat.tokenizer.decode([40]) != ""


def test_the_layouts_that_people_have(tmp_path):
    alpaca = json.loads((tiny.CASES / "alpaca.json").read_bytes())
    for row, prompt in zip(alpaca, read_prompts(str(tiny.CASES / "alpaca.json")), strict=True):
        assert prompt.content == f"{row['instruction']}\n\n{row['input']}".strip()
    turns = [
        ("system", "Be kind"),
        ("Human", [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]),
        ("gpt", "Yes"),
    ]
    rows = {
        "share.jsonl": json.dumps({"conversations": [{"from": role, "value": said} for role, said in turns]}),
        "lines.json": json.dumps({"messages": [{"role": role, "content": said} for role, said in turns]})
        + "\n",
        "cell.csv": 'prompt\n"' + json.dumps(CHAT).replace('"', '""') + '"',
        "a.jsonl.gz": gzip.compress(json.dumps({"prompt": CHAT}).encode()),
    }
    for name, content in rows.items():
        assert [prompt.content for prompt in read(tmp_path, name, content)] == [CHAT]
    for name in ("sharegpt.jsonl", "parts.jsonl", "lines.json"):
        prompts = read_prompts(str(tiny.CASES / name))
        assert len(prompts) == len((tiny.CASES / name).read_bytes().splitlines())
    with pytest.raises(UserError, match="line 1: '(tools|tool_calls)'"):
        read_prompts(str(tiny.CASES / "tool_prompts.jsonl"))
    assert dataset_parts("name:config:train[:5]") == ["name", "config", "train[:5]"]
    assert dataset_parts("C:\\data\\set") == ["C:\\data\\set", "", ""]


def test_what_a_template_would_garble_is_refused_with_its_line(settings):
    chatml = "{% for m in messages if m.role != 'critic' %}"
    chatml += "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    text = tiny.tokenizer(
        tiny.ALTERNATING + chatml + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    text.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    settings |= {"model": tiny.language_model(), "tokenizer": text}
    for prompts, message in [
        (tiny.CASES / "templated.jsonl", "line 1: .*--no-chat-template"),
        (["a", CHAT + CHAT[1:]], "row 2: the chat template refuses"),
        ([[{"role": "critic", "content": "a"}, *CHAT[1:]]], "row 1: .*drops the turn with the role 'critic'"),
        (["a"], "past the model's 76 embeddings"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.task(**settings | {"prompts": prompts})


def test_held_out_prompts_are_matched_by_column_and_left_out_of_training(settings):
    def reward(completions, answer):
        return answer

    rows = [{"prompt": f"Say {i}", "answer": i} for i in range(3)]
    settings |= {"prompts": rows, "reward": reward, "eval_every": 1}
    copy = [{"role": "user", "content": "Say  1 "}]
    task = tiny.task(**settings | {"eval_prompts": [{"prompt": copy, "Answer": 7}]})
    assert [prompt.content for prompt in task.training.prompts] == ["Say 0", "Say 2"] and task.is_held_out
    assert task.held_out[0].columns["answer"] == 7
    assert not tiny.task(**settings | {"eval_prompts": rows}).is_held_out
    with pytest.raises(UserError, match="lacks the column 'answer'"):
        tiny.task(**settings | {"eval_prompts": ["Other"]})


def test_the_built_in_topic_reward():
    prompts = ["Describe a flat tire in one short sentence."] * 2
    assert optimist.off_topic(prompts, ["Tires are fun!", "One short, lovely sentence."]) == [False, True]
