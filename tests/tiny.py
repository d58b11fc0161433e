"""Tiny models and tokenizers, and the slow, obvious computations that the tests compare with."""

import json
import os
import string
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, processors

from ppo_demo import PPO, train
from ppo_support.options import Options, flag
from ppo_support.run.arguments import parse_arguments, resolve_options
from ppo_support.run.setup import set_up
from ppo_support.text.episodes import Episode
from ppo_support.text.prompts import Prompt
from ppo_support.training.batches import Batch
from ppo_support.training.hardware import Hardware

ROOT = Path(__file__).resolve().parents[1]
CPU, CASES = torch.device("cpu"), ROOT / "tests" / "cases"
PAD, EOS, BOS, UNK, SEP = range(5)
TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>", "<sep>", *string.ascii_letters, *string.digits, *" .,?!:[]\n"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
ALTERNATING = "{% for m in messages %}{{ raise_exception(0) if m.role == (loop.previtem or {}).role }}"
ALTERNATING += "{% endfor %}"
FAMILIES = ["qwen2", "qwen3", "llama", "gpt2", "gpt_neox", "mistral", "gemma2", "phi", "opt", "bloom"]
SPECIAL_SIZES = {
    "gpt2": {"intermediate_size": None, "num_key_value_heads": None},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 24, "init_std": 0.2},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 2.0},
    "distilbert": {"hidden_dim": 48},
}


def tokenizer(template=TEMPLATE, bos=True, **kwargs):
    """One token per character."""
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    if bos:
        core.post_processor = processors.TemplateProcessing(
            "<bos> $A", "<bos> $A <sep> $B:1", [("<bos>", BOS), ("<sep>", SEP)]
        )
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk", "sep")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **names, **kwargs
    )


def config(family="llama", **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": len(TOKENS)}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 160}
    sizes |= {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS, "initializer_range": 0.2}
    sizes = {
        key: value for key, value in (sizes | SPECIAL_SIZES.get(family, {})).items() if value is not None
    }
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def language_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config(family, **changes)).eval()


def classifier(family="llama", num_labels=1, **changes):
    torch.manual_seed(1)
    sizes = config(family, num_labels=num_labels, **changes)
    return transformers.AutoModelForSequenceClassification.from_config(sizes).eval()


def save(folder, model, text=None):
    model.save_pretrained(folder)
    (text or tokenizer()).save_pretrained(folder)
    return str(folder)


def episodes(lengths=((3, 2), (6, 9), (4, 5), (6, 1)), seed=0, prefix=(7, 8)):
    """Random episodes with these prompt and response lengths, whose prompts start alike."""
    generator = torch.Generator().manual_seed(seed)

    def ids(count):
        return torch.randint(len(TOKENS), (count,), generator=generator).tolist()

    def score():
        return torch.randn((), generator=generator).item()

    return [Episode(Prompt("", {}), [*prefix, *ids(p)], ids(r), "", r % 2 == 0, score()) for p, r in lengths]


def batch_of(rows, budget=4096, device=CPU):
    return Batch.of(rows, Hardware(torch.device(device), torch.float32, budget))


def batch(*args, budget=4096, **kwargs):
    return batch_of(episodes(*args, **kwargs), budget)


def plain_log_probs(model, rows, temperature=1.0):
    """Each row alone, unpadded, through the model's own forward: log-probs and entropies [B, A]."""
    log_probs, entropies = [], []
    for row in rows:
        ids = torch.tensor([row.prompt_ids + row.response_ids], device=model.device)
        logits = model(ids).logits[0, len(row.prompt_ids) - 1 : -1].double()
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        log_probs.append(distribution.log_prob(ids[0, len(row.prompt_ids) :]))
        entropies.append(distribution.entropy())
    return [
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).float() for rows in (log_probs, entropies)
    ]


def gradient(loss, module):
    parameters = [p for p in module.parameters() if p.requires_grad]
    parts = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([part.flatten().float() for part in parts])


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def arguments(**settings):
    switches = [flag(k if v else f"no_{k}") for k, v in settings.items() if isinstance(v, bool)]
    return switches + [f"{flag(k)}={v}" for k, v in settings.items() if not isinstance(v, bool | None)]


def options(options_class=Options, **settings):
    return resolve_options(options_class, parse_arguments(options_class, arguments(**settings)))[0]


def task(**settings):
    return set_up(*resolve_options(Options, settings), CPU, datetime.now())[1]


def run(algorithm=PPO, **settings):
    return train(algorithm, **settings).folder


def build(settings, algorithm=PPO, **changes):
    """The algorithm as a run builds it, just before its first update."""

    class Built(Exception):
        pass

    class Stopping(algorithm):
        def learn(self, batch, step, generator):
            self.__class__ = algorithm
            raise Built(self, batch)

    try:
        train(Stopping, **settings | changes)
    except Built as built:
        built.args[0].first_batch = built.args[1]
        return built.args[0]


def learn(algorithm, batch, step=1):
    return algorithm.learn(batch, step, torch.Generator().manual_seed(0))


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def log(folder, name="metrics.jsonl"):
    rows = [json.loads(line) for line in Path(folder, name).read_text().splitlines()]
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def python(*command, cwd=ROOT, check=True, **env):
    command = [sys.executable, *map(str, command)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=280)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
