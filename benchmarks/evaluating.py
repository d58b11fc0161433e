"""ppo_tools.evaluate against a plain `generate` loop at its best batch size.

python -m benchmarks.evaluating [MAX_NEW_TOKENS]
"""

import contextlib
import io
import sys
import tempfile

import transformers

from benchmarks.measure import Stopwatch, in_new_process, now
from benchmarks.workloads import SMOL
from ppo_support.text import optimist
from ppo_support.training.hardware import choose_device, choose_dtype
from ppo_tools import evaluate


def run_tool(tokens: int) -> float:
    (clock := Stopwatch()).watch(evaluate.Policy, "respond", "seconds")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        evaluate.evaluate(
            [f"--reward={optimist.SENTIMENT}", f"--max-new-tokens={tokens}", f"--out={folder}/a"]
        )
    return clock["seconds"]


def run_loop(tokens: int, size: int) -> float:
    device = choose_device()
    dtype, prompts = choose_dtype("auto", device), optimist.prompts(optimist.HELD_OUT_TOPICS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype).to(device)
    scorer = transformers.pipeline("text-classification", optimist.SENTIMENT, dtype=dtype, device=device)
    started = now()
    for start in range(0, len(prompts), size):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + size]]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs.to(device), do_sample=True, top_k=0, max_new_tokens=tokens)
        scorer(
            tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True),
            batch_size=size,
        )
    return now() - started


if __name__ == "__main__":
    cap = int(sys.argv[1]) if sys.argv[1:] else 64
    ours, (theirs, best) = (
        in_new_process(run_tool, cap),
        min((in_new_process(run_loop, cap, n), n) for n in (32, 128)),
    )
    print(
        f"evaluate {ours:.1f} s; the loop {theirs:.1f} s at batch size {best}: {theirs / ours:.1f}x as fast"
    )
