"""The faults that attncheck finds in FlashAttention 2.8's Triton kernels for AMD. See showing.py.

ATTNCHECK_FLASH_ATTN_SOURCE names a checkout.
"""

import importlib
import os
from pathlib import Path

import torch
import without_rocm
from showing import error, exact, fault, gradient, main, qkv

SOURCE = Path(os.environ["ATTNCHECK_FLASH_ATTN_SOURCE"])
os.environ["FLASH_ATTENTION_TRITON_AMD_ENABLE"] = "TRUE"
without_rocm.package("flash_attn", SOURCE / "flash_attn")
with without_rocm.importing():
    flash_attn = importlib.import_module("flash_attn.flash_attn_interface")
for name in ("forward", "backward", "varlen_forward"):  # its operators are only for a GPU
    setattr(
        flash_attn, f"_wrapped_flash_attn_{name}", vars(flash_attn)[f"_flash_attn_{name}"]._init_fn
    )

HALF = {"dtype": torch.float16}


def attend(q, k, v, scale=0.125, causal=False):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return flash_attn.flash_attn_func(q, k, v, softmax_scale=scale, causal=causal).transpose(1, 2)


def like_out(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


@fault(control="tokens first", trigger="heads first")
def backward_reads_dout_with_the_strides_of_out(layout):
    q, k, v = qkv(4, 4, heads=2, **HALF)
    dout = like_out(v) if layout == "tokens first" else v
    got = gradient(lambda q: attend(q, k, v), q, dout)
    return error(got, gradient(lambda q: exact(q, k, v), q, dout))


@fault(control=0.125, trigger=-0.125)
def scale_of_0_or_less(scale):
    q, k, v = qkv(2, 2, **HALF)
    return error(attend(q, k, v, scale), exact(q, k, v, scale))


@fault(control=-0.1, trigger=-4)
def backward_overflows_beside_low_scores(key):
    """Keys that fill a tile score 0, which is far above LSE."""
    q, k, v = qkv(2, 2, **HALF)
    q, k, dout = torch.full_like(q, 4), torch.full_like(k, key) + k / 8, like_out(v)
    got = gradient(lambda q: attend(q, k, v), q, dout)
    return None if got.isfinite().all() else "dQ is not finite"


@fault(control=32, trigger=24)
def rows_without_keys_are_written_too_wide(dim):
    q, k, v = qkv(65, 1, dim, heads=2, **HALF)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    ends = (torch.tensor([0, x], dtype=torch.int32, device=q.device) for x in (65, 0))
    return without_rocm.written_past(
        lambda: flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], *ends, 65, 1, causal=True),
    )


@fault(control=1, trigger=0)
def writes_past_the_lse_of_a_sequence_without_keys(keys):
    q, k, v = (x[0].transpose(0, 1) for x in qkv(41, 41, **HALF))
    ends = torch.tensor([[0, 40, 41], [0, 40, 40 + keys]], dtype=torch.int32, device=q.device)
    return without_rocm.written_past(
        lambda: flash_attn.flash_attn_varlen_func(q, k, v, *ends, 40, 40, causal=True)
    )


if __name__ == "__main__":
    main(f"{SOURCE.name}, {without_rocm.WHERE}")
