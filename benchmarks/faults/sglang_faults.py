"""The faults that attncheck finds in SGLang's Triton kernels. See showing.py for how to run it.

It takes the installed package, or the unpacked wheel in ATTNCHECK_SGLANG_SOURCE.
"""

import importlib
import importlib.metadata
import os
import sys
from types import SimpleNamespace

import torch
from showing import DEVICE, band, error, exact, far_apart, fault, main, qkv

if folder := os.environ.get("ATTNCHECK_SGLANG_SOURCE"):
    sys.path.insert(0, folder)
    for name in ("", ".srt", ".kernels", ".kernels.ops", ".kernels.ops.attention"):
        place = f"{folder}/sglang{name.replace('.', '/')}"
        sys.modules[f"sglang{name}"] = SimpleNamespace(__path__=[place], __spec__=None)
    platform = SimpleNamespace(is_cuda=DEVICE == "cuda", is_hip=False)
    detecting = SimpleNamespace(detect=lambda: platform)
    sys.modules["sglang.kernels.spec"] = SimpleNamespace(PlatformInfo=detecting)
    questions = "is_hip", "is_gfx95_supported", "is_gfx1250_supported", "get_device_core_count"
    sys.modules["sglang.srt.utils"] = SimpleNamespace(**dict.fromkeys(questions, lambda *_: 0))
extending, decoding = (
    importlib.import_module(f"sglang.kernels.ops.attention.{each}_attention")
    for each in ("extend", "decode")
)


def halves(*sizes, **options):
    """In fp16, which Triton's interpreter gets right too."""
    return qkv(*sizes, **options, dtype=torch.float16)


def tokens(*tensors):
    return [each[0].transpose(0, 1) for each in tensors]


def ends(length):
    return torch.tensor([0, length], device=DEVICE)


def slots(length):
    return ends(length).int(), torch.arange(length, device=DEVICE)


def results(q):
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def extend(q, k, v, scale=0.125, **options):
    """It is causal, and gives out and LSE."""
    q, k, v = tokens(q, k, v)
    prefix, (out, lse) = len(k) - len(q), results(q)
    tensors = q, k[prefix:].contiguous(), v[prefix:].contiguous(), out, k, v, ends(len(q))
    rest = None, True, None, len(q), 1.0, 1.0, scale
    extending.extend_attention_fwd(*tensors, *slots(prefix), *rest, lse_extend=lse, **options)
    return out.transpose(0, 1)[None], lse


def unified(q, k, v, scale=0.125, **options):
    q, k, v = tokens(q, k, v)
    out, lse = results(q)
    sizes = ends(len(q)), *slots(len(k)), ends(len(k) - len(q))[1:], len(q)
    options |= {"sm_scale": scale, "lse": lse}
    extending.extend_attention_fwd_unified(q, out, k, v, 1.0, 1.0, *sizes, **options)
    return out.transpose(0, 1)[None], lse


def decode(q, k, v, scale=0.125, k_scale=1.0):
    q, k, v = tokens(q, k, v)
    out, lse = results(q)
    parts = lse.new_empty(*lse.shape, 1, v.shape[2]), lse.new_empty(*lse.shape, 1), ends(1)[1:], 1
    decoding.decode_attention_fwd(q, k, v, out, *slots(len(k)), *parts, scale, k_scale, 1.0)
    return out.transpose(0, 1)[None], lse


def grouped_decode(q, k, v):
    out, lse = decode(q.repeat_interleave(2, 1), k, v)
    return out[:, ::2], lse


EXTENDS = extend, unified


@fault(control=1e-9, trigger=0.0, of=EXTENDS)
def scale_of_0_becomes_the_default(attend, scale):
    q, k, v = halves(1, 4)
    return error(attend(q, k, v, scale)[0], exact(q, k, v, scale))


@fault(control=1, trigger=0, of=EXTENDS)
def window_of_0_is_ignored(attend, left):
    q, k, v = halves(4, 8)
    got, _ = attend(q, k, v, sliding_window_size=left)
    return error(got, exact(q, k, v, visible=band(q, k, left)))


@fault(control=-80, trigger=-96, of=EXTENDS)
def sink_overflows_lse(attend, score):
    """The sink, of 0, stays out of the running maximum."""
    q, k, v = halves(1, 1)
    q[:], k[:] = 1, score / 8
    _, lse = attend(q, k, v, sinks=torch.zeros(1, device=DEVICE))
    return None if lse.abs().item() < 1e-3 else f"LSE is {lse.item()}, and should be 0"


@fault(control=1.0, trigger=2.0**-14)
def products_overflow_fp16(descale):
    """Without grouped heads, decode multiplies Q by K's codes in Q's dtype."""
    q, k, v = halves(1, 4)
    q[..., 0], k[..., 0] = 2, 3
    k, v = (k.clamp(-3, 3).float() / descale).to(torch.float8_e5m2), v.to(torch.float8_e5m2)
    return error(decode(q, k, v, k_scale=descale)[0], exact(q, k.double() * descale, v))


@fault(control=256, trigger=192)
def fp8_loses_the_last_32_channels(dim):
    """On sm90, ptxas 12.8, which Triton 3.6 brings, leaves their matrix descriptor uninitialised.

    Set TRITON_PTXAS_PATH to a later one, and it is right.
    """
    q, k, v = halves(1, 2, dim)
    q[:], k[:] = 1, 0
    k[:, :, 0, -32:] = 1
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    return error(unified(q, k, v)[0], exact(q, k, v))


@fault(control=2**28, trigger=2**29, of=(*EXTENDS, decode, grouped_decode))
def head_offsets_wrap(attend, stride):
    q, k, v = halves(1, 4, heads=5)
    k, v = far_apart([k, v], 1, stride)
    return error(attend(q, k, v)[0], exact(q, k, v))


@fault(control=65535, trigger=65536, of=(*EXTENDS, decode))
def too_many_heads(attend, heads):
    q, k, v = halves(1, 2, heads=heads)
    return error(attend(q, k, v)[0], exact(q, k, v))


if __name__ == "__main__":
    main(f"sglang {importlib.metadata.version('sglang')}")
