"""What the scripts in this folder share. They need torch and one library, and not attncheck.

A fault is a function of one argument. It is called with a `control`, which must give a right
answer, and then with a `trigger`. `python SCRIPT` runs each fault in a process of its own, and
`python SCRIPT NAME` runs one.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

FAULTS = {}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fault(*, control, trigger, of=()):
    """With `of`, the function first takes each of those, and is a fault of each."""

    def register(function):
        if not of:
            FAULTS[function.__name__] = function, control, trigger
        for each in of:
            name = f"{function.__name__}:{each.__name__}"
            FAULTS[name] = (lambda x, each=each: function(each, x)), control, trigger
        return function

    return register


def qkv(queries, keys, dim=64, *, batch=1, heads=1, heads_kv=None, dtype=torch.bfloat16):
    """As (batch, heads, tokens, dim)."""
    shapes = (heads, queries), (heads_kv or heads, keys), (heads_kv or heads, keys)
    return [torch.randn(batch, *shape, dim, device=DEVICE).to(dtype) for shape in shapes]


def band(q, k, left=None, right=0, *, top_left=False):
    """The keys that each query sees. By default it is causal, and aligned bottom-right."""
    queries, keys = q.shape[2], k.shape[2]
    diagonal = 0 if top_left else keys - queries
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    visible = visible if right is None else visible.tril(diagonal + right)
    return visible if left is None else visible.triu(diagonal - left)


def exact(q, k, v, scale=0.125, visible=None, bias=0):
    """Attention in float64. A query that sees no key gives 0."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * scale + bias
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v


def gradient(attend, tensor, dout):
    tensor = tensor.detach().requires_grad_()
    out = attend(tensor)
    return torch.autograd.grad(out, tensor, dout.to(out.dtype))[0]


def error(got, expected, allowed=0.05):
    """Says how far off it is, if by more than that share of the largest value."""
    worst, largest = (got - expected).abs().max().item(), expected.abs().max().item()
    return None if worst <= allowed * largest else f"off by {worst:.3g} in values to {largest:.3g}"


def far_apart(tensors, axis, stride):
    """Copies with that stride, in NaN. Offsets that wrap still fall inside their memory."""
    size = 2**31 + tensors[0].shape[axis] * stride
    memory = torch.full((size,), torch.nan, device=DEVICE, dtype=tensors[0].dtype)
    return [
        memory.as_strided(
            x.shape, (*x.stride()[:axis], stride, *x.stride()[axis + 1 :]), 2**31 + n * 2**16
        ).copy_(x)
        for n, x in enumerate(tensors)
    ]


def show(name):
    function, control, trigger = FAULTS[name]

    def outcome(argument):
        torch.manual_seed(0)
        try:
            return function(argument)
        except Exception as raised:
            return f"raises {type(raised).__name__}: {' '.join(str(raised).split())[:200]}"

    if found := outcome(control):
        print(f"shows nothing, since the control fails too: {found}")
        return
    print(f"right with {control}; with {trigger}:", end=" ", flush=True)
    print(outcome(trigger) or "right too")


def main(versions):
    if sys.argv[1:]:
        return show(sys.argv[1])
    print(f"{versions}, {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'no GPU'}")

    def alone(name):
        ran = subprocess.run([sys.executable, sys.argv[0], name], stdout=subprocess.PIPE, text=True)
        died = f" the process died with status {ran.returncode}" if ran.returncode else ""
        return f"{name}: {ran.stdout.strip()}{died}"

    with ThreadPoolExecutor(min(4, os.cpu_count())) as pool:  # some take 16 GiB of the GPU
        for line in pool.map(alone, FAULTS):
            print(line)
