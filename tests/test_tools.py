import functools
import json
import math
import os
import random
import signal
import statistics
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch._dynamo.testing import CompileCounter

import tiny
from ppo_support.errors import Stopped, UserError
from ppo_support.run.storage import locked
from ppo_support.text.reward_models import load_reward_model
from ppo_tools import evaluate, export_triton, score, split_model, train_reward
from reward import RewardModel
from test_ranks import torchrun
from test_reward import SENTIMENT
from tiny import close

EXACT = {"precision": "fp32", "device": "cpu"}
ROWS = [
    {
        "idx": i // 3,
        "sample_idx": i % 3,
        "prompt": f"Sum {i // 3}?",
        "output": "so " * (i * 7 % 9),
        "x": ["é", i],
    }
    for i in range(14)
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def plain_scores(folder, rows=ROWS):
    """Plain transformers, one row at a time."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    text = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[user(row["prompt"]), assistant(row["output"])] for row in rows]
    return torch.cat([model(**text.apply_chat_template(c, return_tensors="pt")).logits[0] for c in chats])


def score_texts(model, rows=ROWS):
    return model.score([row["prompt"] for row in rows], [row["output"] for row in rows])


# train_reward


def test_every_form_of_pair_reads_the_same(tmp_path):
    rows = [
        {"prompt": "Q", "chosen": "a", "rejected": "b"},
        {"prompt": [user("Q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        {"chosen": [user("Q"), assistant("a")], "rejected": [user("Q"), assistant("b")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("a")], "rejected": [user("Q"), assistant("b")]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: a", "rejected": "\n\nHuman: Q\n\nAssistant: b"},
    ]
    path = tmp_path / "pairs.jsonl"
    pairs = train_reward.read_pairs(tiny.write_jsonl(path, rows))
    assert [pair[:2] for pair in pairs] == [(([user("Q")], "a"), ([user("Q")], "b"))] * 5
    with pytest.raises(UserError, match="line 2: without a 'prompt'"):
        train_reward.read_pairs(tiny.write_jsonl(path, [rows[0], {"chosen": "a", "rejected": "b"}]))


def test_bradley_terry_loss_by_hand():
    assert train_reward.bradley_terry_loss(torch.tensor([[5 + math.log(3), 5]])) == pytest.approx(
        -math.log(0.75)
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_trained_reward_model_is_right_and_loads_anywhere(tmp_path, precision):
    text = tiny.tokenizer()
    text.pad_token = text.eos_token  # and its template ends with that token
    model, rng = (
        tiny.save(tmp_path / "base", tiny.language_model(initializer_range=0.05), text),
        random.Random(0),
    )
    words = [
        ["".join(rng.choices(letters, k=rng.randint(2, 6))) for letters in ("abc", "xyz")] for _ in range(200)
    ]
    rows = [{"prompt": f"Q{i // 2}", "chosen": good, "rejected": bad} for i, (good, bad) in enumerate(words)]
    pairs, out = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "out"
    argv = tiny.arguments(model=model, pairs=pairs, out=out, lr=3e-3, batch_tokens=200, precision=precision)
    results = train_reward.train_reward(train_reward.parse_arguments(argv))
    assert results["accuracy"] >= 0.95 and (results["training_pairs"], results["held_out_pairs"]) == (180, 20)
    scorer = RewardModel.from_pretrained(out)
    close(score_texts(scorer), plain_scores(out))
    assert scorer.score(["Q", "Q"], ["cab", "zyx"]).diff() < 0
    with pytest.raises(UserError, match="already exists"):
        train_reward.train_reward(train_reward.parse_arguments(argv))


@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_the_reward_head_learns_faster_than_the_backbone(tmp_path, family):
    """Adam's first step moves each weight that has a gradient by its learning rate."""
    start = tiny.classifier(family)
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Q", "chosen": "a", "rejected": "b"}])
    paths = {"model": tiny.save(tmp_path / "start", start), "pairs": pairs, "eval_pairs": pairs}
    argv = tiny.arguments(**paths, out=tmp_path / "out", lr=1e-3, precision="fp32")
    train_reward.train_reward(train_reward.parse_arguments(argv))
    end = type(start).from_pretrained(tmp_path / "out").state_dict()
    moves = {name: (end[name] - value).abs().max().item() for name, value in start.state_dict().items()}
    in_backbone = [move for name, move in moves.items() if name.startswith(start.base_model_prefix)]
    assert (max(in_backbone), max(moves.values())) == pytest.approx((1e-3, 2e-2), rel=0.01)


def fit_pairs(files, tmp_path, rows=None, **changes):
    rows = rows or [{"prompt": f"Q{i}", "chosen": "a", "rejected": "b"} for i in range(10)]
    paths = {
        "model": files / "model",
        "pairs": tiny.write_jsonl(tmp_path / "pairs.jsonl", rows),
        "out": tmp_path / "out",
    }
    return train_reward.train_reward(train_reward.parse_arguments(tiny.arguments(**paths | EXACT | changes)))


@pytest.mark.parametrize("event", ["SIGTERM", "a file appears"])
def test_a_trained_reward_model_is_never_lost(files, tmp_path, monkeypatch, event):
    def step(self, lr, plain=train_reward.Optimizer.step):
        plain(self, lr)
        if event == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            (tmp_path / "out/mine").touch()

    (tmp_path / "out").mkdir()
    monkeypatch.setattr(train_reward.Optimizer, "step", step)
    with pytest.raises(Stopped if event == "SIGTERM" else UserError) as stop:
        fit_pairs(files, tmp_path, batch_size=2)
    kept = str(tmp_path / "out") if event == "SIGTERM" else str(stop.value).split("It is in ")[1]
    assert RewardModel.from_pretrained(kept).score(["Q", "Q"], ["a", "b"]).diff() < 0
    assert (tmp_path / "out/mine").exists() == (event != "SIGTERM")


def test_pairs_that_overlap_or_read_the_same_are_left_out(files, tmp_path):
    rows = [{"prompt": f"Q {i}", "chosen": "a", "rejected": "b"} for i in range(3)]
    rows += [{"prompt": "long", "chosen": "x" * 300 + "a", "rejected": "x" * 300 + "b"}]
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", [rows[0] | {"prompt": [user("Q  0")]}])
    assert fit_pairs(files, tmp_path, rows, eval_pairs=held_out)["training_pairs"] == 2


def test_pairs_that_the_template_cannot_show_are_refused_by_line(files, tmp_path):
    model = tiny.save(
        tmp_path / "strict", tiny.language_model(), tiny.tokenizer(tiny.ALTERNATING + tiny.TEMPLATE)
    )
    for name, message in [
        ("two_turns.jsonl", r"line \d+: the chat template refuses"),
        ("tool_pairs.jsonl", "line 1: 'tool"),
    ]:
        with pytest.raises(UserError, match=message):
            fit_pairs(files, tmp_path, model=model, pairs=tiny.CASES / name, eval_pairs=tiny.CASES / name)


def nested_model():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    text = tiny.config("gemma3_text", head_dim=8, pad_token_id=None).to_dict()
    return transformers.AutoModelForCausalLM.from_config(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )


def test_a_nested_configuration_trains_and_splits(files, tmp_path):
    source = tiny.save(tmp_path / "gemma", model := nested_model())
    fit_pairs(files, tmp_path, model=source, lr=1e-2)
    trained = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    chats = [[user(row["prompt"]), assistant(row["output"])] for row in ROWS]
    padded = trained(**tiny.tokenizer().apply_chat_template(chats, padding=True, return_tensors="pt")).logits[
        :, 0
    ]
    close(score_texts(RewardModel.from_pretrained(tmp_path / "out")), padded)
    split_model.split(split_model.parse_arguments(tiny.arguments(model=source, out=tmp_path / "split")))
    close(
        split_model.load_block(str(tmp_path / "split"), 1).state_dict(),
        model.get_decoder().layers[1].state_dict(),
        0,
    )


# Older checkpoints


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("a.pt", "transformer."), ("a.bin", "model.model."), ("a.safetensors", "transformer.")],
)
def test_a_bare_state_dict(files, tmp_path, name, prefix):
    model, path = tiny.classifier(), tmp_path / name
    state = {prefix + key: value for key, value in model.model.state_dict().items()}
    state |= {"v_head.weight": model.score.weight.detach(), "model.lm_head.weight": torch.zeros(2)}

    def load(state, base=str(files / "model")):
        (save_file if name.endswith("safetensors") else torch.save)(state, path)
        return load_reward_model(str(path), base=base)

    close(score_texts(load(state)), plain_scores(files / "scorer"))
    for key in ("v_head.weight", prefix + "norm.weight"):
        with pytest.raises(UserError, match="lacks 1 weights"):
            load({k: v for k, v in state.items() if k != key})
    with pytest.raises(UserError, match="no place for"):
        load(state | {prefix + "layers.2.mlp.up_proj.weight": torch.zeros(1)})
    with pytest.raises(UserError, match="--reward-base"):
        load(state, None)


def test_no_code_in_a_state_dict_runs(files, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"v_head.weight": Payload()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="never run"):
        load_reward_model(str(tmp_path / "a.pt"), base=str(files / "model"))
    assert not (tmp_path / "ran").exists()


# score


@pytest.fixture
def job(files, tmp_path, monkeypatch):
    monkeypatch.setattr(score, "WINDOW", 5)
    paths = {"input": tiny.write_jsonl(tmp_path / "in.jsonl", ROWS), "output": tmp_path / "out.jsonl"}
    return paths | EXACT | {"reward": files / "scorer", "batch_tokens": 100}


def scored_rows(job, **changes):
    score.score_file(score.parse_arguments(tiny.arguments(**job | changes)))
    return tiny.log("", (job | changes)["output"])


def assert_scored(rows, expected, tolerance=1e-4):
    close(torch.tensor([row.pop("reward") for row in rows]), expected, tolerance)
    assert rows == ROWS


def test_score_finishes_from_any_cut(job, capsys):
    expected = plain_scores(job["reward"])
    assert_scored(scored_rows(job), expected)
    assert "tokens/s" in capsys.readouterr().out
    whole = job["output"].read_bytes()
    for size in (
        0,
        7,
        whole.index(b"\n"),
        whole.index(b"\n") + 1,
        len(whole) // 2,
        len(whole) - 1,
        len(whole),
    ):
        job["output"].write_bytes(whole[:size])
        assert_scored(scored_rows(job), expected)


@pytest.mark.parametrize("seed", range(3))
def test_score_keeps_the_budget_and_a_prompts_rows_together(job, seed):
    rng, arguments = random.Random(seed), score.parse_arguments(tiny.arguments(**job))
    prompts = rng.sample([*"abcdefgh" * 3, *"z" * 20], 44)  # the rows of z overflow one batch
    rows = [score.Row({}, prompt, "o" * rng.randrange(20)) for prompt in prompts]
    model, batches = score.load_model(arguments, tiny.CPU, "fp32")[0], []
    model.register_forward_pre_hook(lambda *call: batches.append(call[2]["input_ids"]), with_kwargs=True)
    score.score_window(model, rows, arguments)
    assert sum(map(len, batches)) == len(rows) and max(map(torch.numel, batches)) <= job["batch_tokens"]
    for prompt in "abcdefgh":  # column 4 follows <bos>[u]
        assert sum(tiny.TOKENS.index(prompt) in batch[:, 4] for batch in batches) == 1


def test_score_refuses_another_job_and_bad_rows(job, tmp_path):
    rows = scored_rows(job)
    other = tiny.save(tmp_path / "other", tiny.classifier(initializer_range=0.1))
    cases = [
        ({"input": tiny.write_jsonl(tmp_path / "b.jsonl", ROWS[::-1])}, "another input"),
        ({"reward": other}, "another reward"),
        ({"output": job["input"]}, "did not write it"),
        ({"input": job["output"], "output": tmp_path / "new"}, "already has 'reward'"),
        ({"input": tiny.write_jsonl(tmp_path / "c.jsonl", [*ROWS, {"prompt": "a"}])}, "line 15: no field"),
    ]
    for changes, message in cases:
        with pytest.raises(UserError, match=message):
            scored_rows(job, **changes)
    assert tiny.log("", job["output"]) == rows and tiny.log("", job["input"]) == ROWS
    tiny.write_jsonl(job["output"], rows[1:])
    with pytest.raises(UserError, match="line 1 is not"):
        scored_rows(job)


def test_two_jobs_never_write_one_output(job, files, tmp_path):
    with locked(tmp_path / ".out.jsonl.lock", tmp_path), pytest.raises(UserError, match="another job"):
        scored_rows(job)
    with split_model.common.new_folder(tmp_path / "split"), pytest.raises(UserError, match="another job"):
        split_model.split(
            split_model.parse_arguments(tiny.arguments(model=files / "model", out=tmp_path / "split"))
        )


def test_score_refuses_another_base(job, files, tmp_path):
    state = {
        key.replace("model.", "transformer.").replace("score", "v_head"): value
        for key, value in tiny.classifier().state_dict().items()
    }
    torch.save(state, tmp_path / "bare.pt")
    scored_rows(job, reward=tmp_path / "bare.pt", reward_base=files / "model")
    other = tiny.save(tmp_path / "other", tiny.language_model(rms_norm_eps=0.1))
    with pytest.raises(UserError, match="another reward-base"):
        scored_rows(job, reward=tmp_path / "bare.pt", reward_base=other)


def test_score_marks_the_rows_that_it_cut(job, tmp_path):
    rows = scored_rows(
        job, input=tiny.write_jsonl(tmp_path / "long.jsonl", [ROWS[0], ROWS[1] | {"output": "o" * 999}])
    )
    assert [row.get("reward_truncated") for row in rows] == [None, True]


def test_score_per_token_of_the_plain_concatenation(job):
    model = tiny.classifier()
    for row in scored_rows(job, per_token=True, reward_format="concat"):
        ids = tiny.tokenizer().encode(row["prompt"] + row["output"])
        expected = model.score(model.model(torch.tensor([ids])).last_hidden_state)[0, :, 0]
        close(torch.tensor(row["reward_per_token"]), expected)
        assert row["reward_token_ids"] == ids and row["reward"] == row["reward_per_token"][-1]


def test_score_compiled(job, monkeypatch):
    counter = CompileCounter()  # traces as usual, and skips the slow code generation
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    assert_scored(scored_rows(job, compile=True, batch_tokens=999), plain_scores(job["reward"]))
    assert counter.frame_count > 0


def test_score_int8(job):
    pytest.importorskip("torchao")
    scores = torch.tensor([row["reward"] for row in scored_rows(job, int8=True)])
    assert 1e-4 < (scores - plain_scores(job["reward"])).abs().max() < 0.15


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_score_under_torchrun(job, tmp_path):
    jobs = [
        tiny.arguments(**job),
        tiny.arguments(**job | {"output": tmp_path / "tp", "tensor_parallel": True}),
    ]
    script = tmp_path / "both.py"
    script.write_text(
        f"from ppo_tools.score import *\nfor argv in {jobs}: score_file(parse_arguments(argv))\nranks.stop()"
    )
    torchrun(script)
    for output in (job["output"], tmp_path / "tp"):
        assert_scored(tiny.log("", output), plain_scores(job["reward"]))


# export_triton


@pytest.fixture(scope="module", params=["llama", "distilbert"])
def exported(request, tmp_path_factory):
    for module in ("onnxscript", "onnxruntime", "tritonclient.http"):
        pytest.importorskip(module)
    folder, is_decoder = tmp_path_factory.mktemp("export"), request.param == "llama"
    model = tiny.classifier(request.param, num_hidden_layers=1, **({} if is_decoder else SENTIMENT))
    source = tiny.save(folder / "source", model, None if is_decoder else tiny.tokenizer(None))
    export_triton.export(
        export_triton.parse_arguments(tiny.arguments(reward=source, out=folder, max_batch_size=4))
    )
    return folder / "reward", RewardModel.from_pretrained(source)


@pytest.fixture
def server(exported, monkeypatch):
    """A stand-in on loopback that speaks Triton's HTTP protocol and runs the exported graph."""
    import numpy
    import onnxruntime

    session = onnxruntime.InferenceSession(exported[0] / "1/model.onnx/model.onnx")
    faults = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, split = (
                self.rfile.read(int(self.headers["Content-Length"])),
                "Inference-Header-Content-Length",
            )
            fault = faults.pop(0) if faults else 200
            if fault == "slow":
                return time.sleep(0.5)
            inputs = json.loads(body[: int(self.headers[split])])["inputs"]
            data = numpy.frombuffer(body[int(self.headers[split]) :], "int64").reshape(
                -1, *inputs[0]["shape"]
            )
            assert self.path == "/v2/models/reward/infer" and data.shape[1] <= 4
            scores = session.run(None, {each["name"]: data[i] for i, each in enumerate(inputs)})[0]
            output = {
                "name": "score",
                "datatype": "FP32",
                "shape": scores.shape,
                "data": scores.ravel().tolist(),
            }
            reply = json.dumps({"outputs": [output]} if fault == 200 else {"error": "no"}).encode()
            self.send_response(fault)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.02,)).start()
        monkeypatch.setenv("TRITON_URL", f"127.0.0.1:{http.server_port}")
        monkeypatch.setenv("TRITON_MODEL", str(exported[0]))
        yield faults
        http.shutdown()


def test_the_config_parses_with_nvidias_schema_and_names_the_graphs_tensors(exported):
    import onnx
    from google.protobuf import text_format

    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    config = text_format.Parse((exported[0] / "config.pbtxt").read_text(), schema.ModelConfig())
    graph = onnx.load(exported[0] / "1/model.onnx/model.onnx").graph
    assert (config.name, config.backend, config.max_batch_size) == ("reward", "onnxruntime", 4)
    for declared, real in zip([*config.input, *config.output], [*graph.input, *graph.output], strict=True):
        shape = [dim.dim_value or -1 for dim in real.type.tensor_type.shape.dim]
        assert (declared.name, [-1, *declared.dims]) == (real.name, shape)


def test_the_client_gets_the_models_scores_with_bounded_retries(exported, server, settings, monkeypatch):
    from examples import triton_reward

    monkeypatch.setattr(triton_reward, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(triton_reward, "TIMEOUT", 0.3)
    server += [503, "slow"]
    served = triton_reward.reward([row["prompt"] for row in ROWS], [row["output"] for row in ROWS])
    close(torch.tensor(served), score_texts(exported[1]))
    for faults, attempts in [([503] * 4, 4), ([400], 1)]:
        server += faults
        with pytest.raises(ConnectionError, match=f"after {attempts} attempts"):
            triton_reward.reward(["a"], ["b"])
    assert len(tiny.log(tiny.run(**settings | {"reward": f"{triton_reward.__file__}:reward"}))) == 2


def test_a_wrong_graph_or_name_is_refused(exported, tmp_path, monkeypatch):
    graph = exported[0] / "1/model.onnx/model.onnx"
    monkeypatch.setattr(
        RewardModel, "score", lambda self, prompts, *_, **__: torch.full((len(prompts),), 9.0)
    )
    assert export_triton.largest_error(exported[1], graph) > export_triton.TOLERANCE
    for name, message in [('a" backend: "x', "--name"), ("reward", "already exists")]:
        with pytest.raises(UserError, match=message):
            export_triton.export(
                export_triton.parse_arguments(
                    tiny.arguments(reward=tmp_path, out=exported[0].parent, name=name)
                )
            )


def test_a_mixture_of_experts_is_refused_by_name(tmp_path):
    pytest.importorskip("onnxscript")
    source = tiny.save(tmp_path / "moe", tiny.classifier("mixtral", num_local_experts=2))
    with pytest.raises(UserError, match="mixture of experts"):
        export_triton.export(export_triton.parse_arguments(tiny.arguments(reward=source, out=tmp_path)))


# evaluate


def test_evaluate_against_plain_transformers(settings, files, tmp_path):
    trained, out = tiny.run(**settings | {"lora_rank": 2, "lr": 0.01}), tmp_path / "responses.jsonl"
    shared = {name: settings[name] for name in ("prompts", "max_new_tokens", "reward", "precision")}
    argv = tiny.arguments(**shared, model=trained / "adapter", baseline=files / "model", greedy=True, out=out)
    results, rows = evaluate.evaluate([*argv, f"--reward={files}/scorer"]), tiny.log("", out)
    text, load = tiny.tokenizer(), transformers.AutoModelForCausalLM.from_pretrained
    models = load(trained / "model"), load(files / "model")
    for row in rows[:5]:
        ids = text.apply_chat_template(
            [user(row["prompt"])], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        said = [
            model.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.shape[1] :].tolist()
            for model in models
        ]
        assert [row["response"], row["baseline"]["response"]] == text.batch_decode(
            said, skip_special_tokens=True
        )
        episode = tiny.Episode(None, ids[0].tolist(), said[0], "", True)
        ours, theirs = (tiny.plain_log_probs(model, [episode])[0].sum().item() for model in models)
        assert row["kl"] == pytest.approx(ours - theirs, abs=1e-3)
    differences = [row["reward/scorer"] - row["baseline"]["reward/scorer"] for row in rows]
    expected = statistics.mean(differences), statistics.stdev(differences) / math.sqrt(40)
    assert results["reward/scorer, difference"] == pytest.approx(expected) and expected[0]
    with pytest.raises(UserError, match="already exists"):
        evaluate.evaluate(argv)


# split_model


@pytest.mark.parametrize(
    ("family", "stored", "dtype"),
    [("llama", "shards", "bfloat16"), ("gpt2", "one file", "auto"), ("opt", "pickle", "float32")],
)
def test_a_split_model_has_identical_logits_and_its_blocks_load_alone(tmp_path, family, stored, dtype):
    model, source, out = (
        tiny.language_model(family, num_hidden_layers=11),
        tmp_path / "source",
        tmp_path / "out",
    )
    model.save_pretrained(source, max_shard_size="90KB" if stored == "shards" else "1GB")
    tiny.tokenizer().save_pretrained(source)
    if stored == "pickle":
        (source / "model.safetensors").unlink()
        torch.save(model.state_dict(), source / "pytorch_model.bin")
    split_model.split(split_model.parse_arguments(tiny.arguments(model=source, out=out, dtype=dtype)))

    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[5, 6, 7]])
    expected = load(source, dtype=dtype)
    assert (
        torch.equal(load(out)(ids).logits, expected(ids).logits)
        and len(list(out.glob("*.safetensors"))) == 12
    )
    assert all(".1." in key for key in load_file(out / "block-00001.safetensors"))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE
    for file in out.glob("*.safetensors"):
        if file.name != "block-00001.safetensors":
            file.unlink()
    blocks = next(module for module in expected.modules() if isinstance(module, torch.nn.ModuleList))
    close(split_model.load_block(str(out), 1).state_dict(), blocks[1].state_dict(), 0)
