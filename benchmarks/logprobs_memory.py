"""Memory of log-probs with backward, for 8,192 tokens at Qwen2.5-0.5B's vocabulary.

python -m benchmarks.logprobs_memory
"""

import torch

from benchmarks.bfloat16 import emulate_if_absent
from benchmarks.measure import peak_gb
from logprobs import log_probs_from_hidden
from ppo_support.training.hardware import choose_device

if __name__ == "__main__":
    with choose_device(), emulate_if_absent():
        weight = torch.empty(151936, 896, dtype=torch.bfloat16).normal_(0, 0.02).requires_grad_()
        before = peak_gb()
        hidden = torch.randn(8192, 896, dtype=torch.bfloat16, requires_grad=True)
        log_probs_from_hidden(hidden, weight, None, torch.randint(151936, (8192,))).sum().backward()
    print(f"{peak_gb() - before - weight.nbytes / 1e9:.2f} GB beyond the weights and their gradient")
