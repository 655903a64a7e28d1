"""Time the Triton kernels beside SDPA's flash and cuDNN backends, and print Markdown tables.

    python benchmarks/triton_speed.py

Each figure is the median of several rounds of back-to-back calls of the public function, so it
includes whatever host time the GPU has to wait for. The GPU should be otherwise idle.
"""

import itertools
import statistics
from functools import partial

import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck.kernels.triton import attention

TOKENS, HIDDEN = 16384, 2048  # in a batch, and heads times dim, as in FlashAttention's papers


def seconds(call, rounds=5, calls=8):
    call()
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # so that the GPU is busy when the clock starts
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls / 1000)
    return statistics.median(times)


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def dense_problem(dim, length, causal):
    """Q, K, V and dout, and the forward pass's floating-point operations."""
    tensors = [randn(TOKENS // length, HIDDEN // dim, length, dim) for _ in range(4)]
    return tensors, 4 * TOKENS * HIDDEN * length / (2 if causal else 1)


def ours(q, k, v, causal):
    return attention(q, k, v, causal=causal)[0]


def sdpa(backend, q, k, v, causal):
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def both_passes(function, q, k, v, dout, causal):
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    torch.autograd.grad(function(*leaves, causal), leaves, dout)


def decode_problem(dim=128, page=16, batch=64, keys=8192, heads_q=32, heads_kv=8):
    """A call of paged decode with shuffled pages, and the bytes of K and V that it reads."""
    pages = batch * keys // page
    q, k, v = randn(batch, heads_q, 1, dim), *(randn(pages, page, heads_kv, dim) for _ in "kv")
    table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(batch, -1)
    lengths = torch.full((batch,), keys, device="cuda", dtype=torch.int32)
    return partial(attention, q, k, v, block_table=table, seqlens_k=lengths), k.nbytes + v.nbytes


def copy_bandwidth():
    """Bytes read and written in a second."""
    source, target = randn(2**29), randn(2**29)
    return 2 * source.nbytes / seconds(partial(target.copy_, source))


def main():
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n"
    )
    functions = (
        ours,
        *(partial(sdpa, each) for each in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)),
    )
    print("| Dim | Causal | Tokens | Forward: ours | flash | cuDNN | ours / flash ", end="")
    print("| Both passes: ours | flash | cuDNN | ours / flash |\n" + "|---" * 11 + "|")
    for dim, causal, length in itertools.product(
        (64, 128), (False, True), (2048, 4096, 8192, 16384)
    ):
        (q, k, v, dout), work = dense_problem(dim, length, causal)
        forward = [work / seconds(partial(each, q, k, v, causal)) for each in functions]
        # Backward counts as five products to forward's two, whatever a kernel recomputes.
        both = [
            3.5 * work / seconds(partial(both_passes, each, q, k, v, dout, causal))
            for each in functions
        ]
        cells = [dim, "yes" if causal else "no", f"{length // 1024}k"]
        for rates in (forward, both):
            cells += [*(f"{rate / 1e12:.0f}" for rate in rates), f"{rates[0] / rates[1]:.2f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    copy = copy_bandwidth()
    print(
        f"\nA copy moves {copy / 1e9:,.0f} GB/s.\n\n"
        "| Dim | Page | GB/s | Of a copy |\n|---|---|---|---|"
    )
    for dim, page in itertools.product((64, 128), (16, 256)):
        call, size = decode_problem(dim, page)
        rate = size / seconds(call)
        print(f"| {dim} | {page} | {rate / 1e9:,.0f} | {rate / copy:.0%} |", flush=True)


if __name__ == "__main__":
    main()
