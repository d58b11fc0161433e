import pytest
import torch

import logprobs
from logprobs import log_probs_from_hidden, log_probs_from_logits
from tiny import close, python


def exact(logits, labels, temperature=1.0):
    log_p = (logits.double() / temperature).log_softmax(-1)
    finite = log_p.masked_fill(log_p.isinf(), 0)
    return log_p.gather(-1, labels[..., None])[..., 0], -(log_p.exp() * finite).sum(-1)


def assert_same_with_gradients(actual, expected, inputs, tolerance=1e-4):
    close(actual, expected, tolerance)
    weights = [torch.randn_like(part) for part in actual]
    losses = [sum((w * part).sum() for w, part in zip(weights, r, strict=True)) for r in (actual, expected)]
    close(*(torch.autograd.grad(loss, inputs) for loss in losses), tolerance)


def awkward_logits(vocabulary, device="cpu"):
    """Strided both ways, with a stretch of minus infinity that covers whole chunks."""
    logits = (torch.randn(5, 2 * vocabulary + 6, device=device) * 6)[:, 3:-3:2]
    logits[1, : vocabulary - 1] = -torch.inf
    logits[2, 1::2] = -torch.inf
    labels = torch.tensor([0, vocabulary - 1, 0, vocabulary // 2, vocabulary - 1], device=device)
    return logits.requires_grad_(), labels


@pytest.mark.parametrize(("vocabulary", "temperature"), [(1, 1.0), (37, 0.7), (2049, 1.0), (5003, 1.6)])
def test_logits_match_float64(vocabulary, temperature):
    logits, labels = awkward_logits(vocabulary)
    before = logits.detach().clone()
    actual = log_probs_from_logits(logits, labels, temperature, return_entropy=True)
    assert_same_with_gradients(actual, exact(logits, labels, temperature), [logits])
    assert torch.equal(logits, before)


@pytest.mark.parametrize("seed", range(8))
def test_hidden_states_match_float64(seed, monkeypatch):
    torch.manual_seed(seed)
    batch, length, width, vocabulary, chunk = torch.randint(1, 24, (5,)).tolist()
    monkeypatch.setattr(logprobs, "CPU_CHUNK", chunk)
    shapes = [(batch, length, width), (vocabulary, width), (vocabulary,)]
    hidden, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    labels, temperature = torch.randint(vocabulary, (batch, length)), 0.5 + seed / 8
    expected = exact(hidden.double() @ weight.double().T + bias, labels, temperature)
    actual = log_probs_from_hidden(hidden, weight, bias, labels, temperature, return_entropy=seed % 2 == 0)
    assert_same_with_gradients(
        *((actual, expected) if seed % 2 == 0 else ((actual,), expected[:1])), inputs, 3e-4
    )


def test_bfloat16_logits_give_float32_results():
    logits, labels = (torch.randn(3, 7, 9001) * 8).bfloat16(), torch.randint(9001, (3, 7))
    result = log_probs_from_logits(logits, labels, 0.7)
    assert result.dtype == torch.float32
    assert (result - exact(logits, labels, 0.7)[0]).abs().max() < 1e-4


def test_a_large_common_offset_survives_bfloat16():
    hidden, weight = torch.randn(64, 64).bfloat16(), (torch.randn(3000, 64) / 4).bfloat16()
    hidden[:, 0], weight[:, 0] = 200, -1  # logits near -200, as GPT-2 has
    logits = hidden.double() @ weight.double().T
    labels = logits.argmax(-1)
    close(log_probs_from_hidden(hidden, weight, None, labels), exact(logits, labels)[0], 0.005)


def test_no_tensor_holds_all_logits():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = torch.randn(4, 50, 8, requires_grad=True), torch.randn(30_000, 8, requires_grad=True)
    with Largest() as largest:
        log_probs_from_hidden(hidden, weight, None, torch.zeros(4, 50).long(), 1.0, True)[0].sum().backward()
    assert 0 < largest.size < 4 * 50 * 30_000 / 10


def test_mismatched_labels_are_refused():
    with pytest.raises(ValueError, match="do not match"):
        log_probs_from_logits(torch.zeros(2, 3, 5), torch.zeros(3, 2).long())


def check_triton_kernels(device):
    def through_kernels(logits, labels, temperature):
        return logprobs.ChunkedLogProbs.apply(
            logits, None, None, labels, temperature, True, logprobs.TRITON_KERNELS
        )

    assert logprobs.cuda_kernels(device) is logprobs.TRITON_KERNELS
    for vocabulary, temperature in [(1, 1.0), (37, 0.7), (2049, 1.0), (9001, 1.6)]:
        logits, labels = awkward_logits(vocabulary, device)
        actual = through_kernels(logits, labels, temperature)
        assert_same_with_gradients(actual, exact(logits, labels, temperature), [logits])
        close(through_kernels(logits.bfloat16(), labels, 0.7), exact(logits.bfloat16(), labels, 0.7))
    broken = torch.tensor([[0.0, torch.nan, 1.0]], device=device)
    assert through_kernels(broken, labels[:1], 1.0)[0].isnan().all()

    storage = torch.empty(2**31 + 200, dtype=torch.float16, device=device)  # hardly touched, so not resident
    for strides in [(2**30 + 9, 1), (1, 2**30 + 9)]:  # each stride fits 32 bits, but the last offset does not
        far, labels = storage.as_strided((3, 3), strides), torch.tensor([2, 0, 1], device=device)
        far.copy_(torch.randn(3, 3)).requires_grad_()
        assert_same_with_gradients(through_kernels(far, labels, 1.0), exact(far, labels), [far], 2e-3)


def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    python(__file__, TRITON_INTERPRET="1", PYTHONPATH=".")


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["reduce_kernel", "gradient_kernel"])
def test_triton_kernels_compile(name, architecture):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    kernel = getattr(logprobs, name)
    types = {
        "logits": "*bf16",
        "labels": "*i64",
        "per_row": "*fp32",
        "temperature": "fp32",
        "BLOCK": "constexpr",
    }
    types["out"] = "*fp32" if name == "reduce_kernel" else "*bf16"
    signature = {argument: types.get(argument, "i32") for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": logprobs.GPU_CHUNK})
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), logprobs.LAUNCH_OPTIONS)
    assert f"sm_{architecture}" in compiled.asm["ptx"] and compiled.asm["cubin"]


@pytest.mark.parametrize("reduce", [lambda *args: 1 / 0, lambda *args: logprobs.torch_reduce(*args) + 0.01])
def test_a_broken_or_wrong_kernel_hands_over_and_says_so(reduce, monkeypatch):
    monkeypatch.setattr(logprobs, "TRITON_KERNELS", logprobs.Kernels(reduce, logprobs.torch_gradient))
    with pytest.warns(UserWarning, match="PyTorch takes over"):
        assert logprobs.cuda_kernels.__wrapped__("cpu") is logprobs.TORCH_KERNELS


@pytest.mark.gpu
def test_triton_kernels_on_a_gpu():
    check_triton_kernels("cuda")


if __name__ == "__main__":
    check_triton_kernels("cpu")
