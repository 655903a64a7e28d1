"""The faults that attncheck finds in AOTriton's Triton source. See showing.py for how to run it.

ATTNCHECK_AOTRITON_SOURCE names a checkout of 0.11b to 0.12b. The calls go through the wrapper that
its own tests use.
"""

import os
import sys
from pathlib import Path

import torch
import without_rocm
from showing import band, error, exact, fault, gradient, main, qkv

SOURCE = Path(os.environ["ATTNCHECK_AOTRITON_SOURCE"])
sys.path.insert(0, str(SOURCE / "tritonsrc"))
with without_rocm.importing():
    import attn_torch_function as aotriton

aotriton.print = lambda *_, **__: None
HALF = {"dtype": torch.float16}


def attend(q, k, v, bias=None, scale=0.125, window=False):
    """A window is (left, right) from the top-left diagonal."""
    q, k, v = (x if x.requires_grad else x.detach().requires_grad_() for x in (q, k, v))
    return aotriton.attention(q, k, v, bias, window, scale, 0.0)[0]


@fault(control=2, trigger=1)
def grouped_heads_read_another_bias(heads_kv):
    q, k, v = qkv(16, 16, heads=2, heads_kv=heads_kv, **HALF)
    bias, dout = torch.randn_like(q[..., :16]), torch.randn_like(q)
    got = gradient(lambda v: attend(q, k, v, bias), v, dout)
    return error(got, gradient(lambda v: exact(q, k, v, bias=bias), v, dout))


@fault(control=0.125, trigger=-0.125)
def backward_with_a_negative_scale(scale):
    q, k, v = qkv(2, 2, **HALF)
    got = gradient(lambda q: attend(q, k, v, scale=scale), q, q)
    return error(got, gradient(lambda q: exact(q, k, v, scale), q, q))


@fault(control=0.125, trigger=0.0)
def backward_with_a_bias_and_a_scale_of_0(scale):
    q, k, v = qkv(2, 2, **HALF)
    bias = torch.randn_like(q[..., :2])
    got = gradient(lambda v: attend(q, k, v, bias, scale), v, q)
    return error(got, gradient(lambda v: exact(q, k, v, scale, bias=bias), v, q))


if __name__ == "__main__":
    main(f"{SOURCE.name}, {without_rocm.WHERE}")
