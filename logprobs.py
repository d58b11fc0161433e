"""Log-probabilities of chosen tokens, and entropies, without a full softmax in memory.

    z = logits / temperature
    log p(label) = z[label] - logsumexp(z)
    entropy      = logsumexp(z) - E[z]          where E averages under p = softmax(z)

logsumexp and E[z] can be built from pieces, so the vocabulary is visited one chunk at a time, in
float32. Backward recomputes each chunk instead of storing it. On CUDA a Triton kernel does a
chunk's arithmetic in one pass. This file needs only torch.
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU_CHUNK, GPU_CHUNK = 1024, 8192  # vocabulary entries at a time; the CPU's stays in its cache
FLOOR = -1e30  # stands in for minus infinity, whose product with a zero probability is NaN


def log_probs_from_logits(
    logits: Tensor, labels: Tensor, temperature: float = 1.0, return_entropy: bool = False
) -> Any:
    """logits [..., V], labels [...] -> float32 log-probs [...], or (log-probs, entropies)."""
    return log_probs_from_hidden(logits, None, None, labels, temperature, return_entropy)


def log_probs_from_hidden(
    hidden: Tensor,  # [..., H]
    weight: Tensor | None,  # [V, H]; None means that `hidden` already holds the logits
    bias: Tensor | None,  # [V]
    labels: Tensor,  # [...]
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> Any:
    """The same for the logits `hidden @ weight.T + bias`, which never exist all at once."""
    if hidden.shape[:-1] != labels.shape:
        raise ValueError(f"labels {list(labels.shape)} do not match inputs {list(hidden.shape)}")
    kernels = cuda_kernels() if hidden.is_cuda else TORCH_KERNELS
    rows = hidden.reshape(-1, hidden.shape[-1])
    log_probs, entropy = ChunkedLogProbs.apply(
        rows, weight, bias, labels.flatten(), temperature, return_entropy, kernels
    )
    log_probs = log_probs.view(labels.shape)
    return (log_probs, entropy.view(labels.shape)) if return_entropy else log_probs


def shifted_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, shift: Tensor) -> Tensor:
    """hidden @ weight.T + bias - shift, for a shift [N] per row, which a softmax ignores.

    The shift comes off before the product is rounded. That matters in bfloat16: GPT-2's logits lie
    near -100, where it has steps of 0.5.
    """
    logits = torch.addmm(-shift[:, None], hidden, weight.T)
    return logits if bias is None else logits.add_(bias)


def logit_chunks(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None, shift: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    size = CPU_CHUNK if hidden.is_cpu else GPU_CHUNK
    for start in range(0, hidden.shape[1] if weight is None else len(weight), size):
        ids = slice(start, start + size)
        if weight is None:
            yield ids, hidden[:, ids]
        else:
            yield ids, shifted_logits(hidden, weight[ids], bias if bias is None else bias[ids], shift)


class ChunkedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        hidden, weight, bias, labels, temperature, with_entropy, kernels = inputs
        if weight is None:
            label_logit = hidden.gather(1, labels[:, None])[:, 0].float()  # [N]
            shift = torch.zeros_like(label_logit)
        else:
            label_logit = (hidden.float() * weight[labels].float()).sum(-1)
            label_logit += 0 if bias is None else bias[labels]
            shift = label_logit.to(hidden.dtype)  # puts the likely tokens near 0, where steps are fine

        lse, mean = torch.full_like(label_logit, -torch.inf), torch.zeros_like(label_logit)  # mean: E[z]
        with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
            for _, logits in logit_chunks(hidden, weight, bias, shift):
                chunk_lse, chunk_mean = kernels.reduce(logits, temperature, with_entropy)
                mean = mean.lerp(chunk_mean, (chunk_lse - lse).sigmoid())  # by the chunk's share of p
                lse = lse.logaddexp(chunk_lse)

        ctx.save_for_backward(hidden, weight, bias, labels, shift, lse, mean)
        ctx.settings = temperature, with_entropy, kernels
        return (label_logit - shift) / temperature - lse, lse - mean

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_log_prob: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, shift, lse, mean = ctx.saved_tensors
        temperature, with_entropy, kernels = ctx.settings
        per_row = torch.stack([lse, mean, d_log_prob, d_entropy])  # [4, N]
        d_hidden = torch.zeros_like(hidden, dtype=None if weight is None else torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for ids, logits in logit_chunks(hidden, weight, bias, shift):
            d_logits = kernels.gradient(logits, labels - ids.start, per_row, temperature, with_entropy)
            if weight is None:
                d_hidden[:, ids] = d_logits
            else:
                d_hidden += d_logits @ weight[ids]
            if d_weight is not None:
                d_weight[ids] = d_logits.T @ hidden
            if d_bias is not None:
                d_bias[ids] = d_logits.sum(0)
        return d_hidden, d_weight, d_bias, None, None, None, None


# The arithmetic on one chunk of logits [N, C]: first in PyTorch, then the same in Triton.


class Kernels(NamedTuple):
    reduce: Callable[..., Tensor]
    gradient: Callable[..., Tensor]


def torch_reduce(logits: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """[2, N]: the chunk's own logsumexp(z) and E[z]."""
    z = logits.to(torch.float32, copy=True).div_(temperature).clamp_(min=FLOOR)
    top = z.amax(-1)
    z -= top[:, None]
    weights = z.exp() if with_entropy else z.exp_()  # in place, once z is no longer needed
    total = weights.sum(-1)
    mean = top + z.mul_(weights).sum(-1) / total if with_entropy else torch.zeros_like(top)
    return torch.stack([top + total.log(), mean])


def torch_gradient(
    logits: Tensor, labels: Tensor, per_row: Tensor, temperature: float, with_entropy: bool
) -> Tensor:
    """[N, C]: d log p(label) / dz = onehot(label) - p, and d entropy / dz = -p (z - E[z])."""
    lse, mean, d_log_prob, d_entropy = per_row[:, :, None]  # each [N, 1]
    z = logits.to(torch.float32, copy=True).div_(temperature)
    scale = d_log_prob + d_entropy * (z.clamp(min=FLOOR) - mean) if with_entropy else d_log_prob
    d_logits = z.sub_(lse).exp_().mul_(-scale / temperature)
    column = labels[:, None].clamp(0, logits.shape[1] - 1)
    in_chunk = column == labels[:, None]
    return d_logits.scatter_add_(1, column, in_chunk * d_log_prob / temperature).to(logits.dtype)


TORCH_KERNELS = Kernels(torch_reduce, torch_gradient)

if importlib.util.find_spec("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def load_row(logits, row_stride, stride, width, temperature, BLOCK: tl.constexpr):
        row = tl.program_id(0).to(tl.int64)  # 64 bits, since offsets can pass 2^31
        columns = tl.arange(0, BLOCK).to(tl.int64)
        z = tl.load(logits + row * row_stride + columns * stride, columns < width, -float("inf"))
        return row, columns, tl.maximum(z.to(tl.float32) / temperature, -1e30, tl.PropagateNan.ALL)

    @triton.jit
    def reduce_kernel(logits, out, row_stride, stride, width, temperature, BLOCK: tl.constexpr):
        row, _, z = load_row(logits, row_stride, stride, width, temperature, BLOCK)
        top = tl.max(z)
        weights = tl.exp(z - top)
        total = tl.sum(weights)
        tl.store(out + row, top + tl.log(total))
        tl.store(out + tl.num_programs(0) + row, tl.sum(weights * z) / total)

    @triton.jit
    def gradient_kernel(
        logits, labels, per_row, out, row_stride, stride, width, temperature, BLOCK: tl.constexpr
    ):
        row, columns, z = load_row(logits, row_stride, stride, width, temperature, BLOCK)
        n = tl.num_programs(0)
        lse, mean = tl.load(per_row + row), tl.load(per_row + n + row)
        d_log_prob, d_entropy = tl.load(per_row + 2 * n + row), tl.load(per_row + 3 * n + row)
        d_z = tl.where(columns == tl.load(labels + row), d_log_prob, 0.0)
        d_z -= tl.exp(z - lse) * (d_log_prob + d_entropy * (z - mean))
        tl.store(out + row * width + columns, d_z / temperature, columns < width)


LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


def launch(kernel: Any, logits: Tensor, *tensors: Tensor, temperature: float) -> Tensor:
    """Runs one program per row, and returns the last tensor, which the kernel fills."""
    rows, width = logits.shape
    with torch.cuda.device_of(logits):
        sizes = (*logits.stride(), width, float(temperature), triton.next_power_of_2(width))
        kernel[(rows,)](logits, *tensors, *sizes, **LAUNCH_OPTIONS)
    return tensors[-1]


def triton_reduce(logits: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    out = logits.new_empty(2, len(logits), dtype=torch.float32)
    return launch(reduce_kernel, logits, out, temperature=temperature)


def triton_gradient(
    logits: Tensor, labels: Tensor, per_row: Tensor, temperature: float, with_entropy: bool
) -> Tensor:
    out = logits.new_empty(logits.shape)
    return launch(gradient_kernel, logits, labels, per_row, out, temperature=temperature)


TRITON_KERNELS = Kernels(triton_reduce, triton_gradient)


@functools.cache
def cuda_kernels(device: str = "cuda") -> Kernels:
    """The Triton kernels, if at first use they build here and agree with PyTorch."""
    logits = torch.arange(3 * 1001.0, device=device).view(3, 1001).sin() * 9
    labels = torch.tensor([0, 500, 1000], device=device)

    def results(kernels: Kernels) -> tuple[Tensor, Tensor]:
        reduced = kernels.reduce(logits, 0.7, True)
        per_row = torch.cat([reduced, torch.ones_like(reduced)])
        return reduced, kernels.gradient(logits, labels, per_row, 0.7, True)

    try:
        torch.testing.assert_close(results(TRITON_KERNELS), results(TORCH_KERNELS), atol=1e-4, rtol=0)
    except Exception as error:  # Triton missing, no C compiler, an old GPU, or a wrong result
        warnings.warn(f"The Triton log-prob kernel failed; PyTorch takes over: {error}", stacklevel=2)
        return TORCH_KERNELS
    return TRITON_KERNELS
