"""The faults that attncheck finds in AOTriton's Triton source. See showing.py for how to run it.

ATTNCHECK_AOTRITON_SOURCE names a checkout of 0.11b to 0.12b. The calls go through the wrapper that
its own tests use.
"""

import os
import sys
from pathlib import Path
from unittest import mock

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


@fault(control="heads first", trigger="tokens first")
def fused_backward_reads_dout_with_the_strides_of_out(layout):
    q, k, v = qkv(4, 4, heads=2, **HALF)
    dout = v if layout == "heads first" else v.transpose(1, 2).contiguous().transpose(1, 2)
    function, kernel = aotriton._attention, aotriton.bare_bwd_kernel_fuse

    def launch(*tensors, run=kernel.run, **others):
        if "hdim_qk" in kernel.arg_names:  # 0.12b's wrapper still has the parameters of 0.11b
            others |= dict.fromkeys(("hdim_qk", "hdim_vo"), others.pop("head_dim"))
            others |= dict.fromkeys(("seq_strides_q", "seq_strides_k"), others["cu_seqlens_q"])
        return run(*tensors, **others)

    with (
        mock.patch.object(function, "backward", function.backward_fused),
        mock.patch.object(kernel, "run", launch),
    ):
        got = gradient(lambda v: attend(q, k, v), v, dout)
    return error(got, gradient(lambda v: exact(q, k, v), v, dout))


@fault(control=0, trigger=128)
def a_tile_without_keys_ends_its_workgroups_work(empty_rows):
    """There are more tiles than workgroups. New memory is filled with NaN."""
    q, k, v = qkv(empty_rows + 128, 128, heads=1 if without_rocm.INTERPRETED else 1024, **HALF)
    options = aotriton.AttentionExtraArgs(fillnan=True, is_testing=False)
    got = aotriton.attention(q, k, v, None, (256, -empty_rows), 0.125, 0.0, options)[0]
    return error(got, exact(q, k, v, visible=band(q, k)))


@fault(control=32, trigger=24)
def rows_without_keys_are_written_too_wide(dim):
    q, k, v = qkv(256, 1, dim, **HALF)
    return without_rocm.written_past(lambda: attend(q, k, v, window=(0, 0)))


@fault(control=1, trigger=0)
def writes_past_the_lse_of_a_packed_sequence_without_keys(keys):
    """From 0.12b. The wrapper's dense launch is changed to one of two packed sequences."""
    q, k, v = qkv(41, 41, **HALF)
    ends = torch.tensor([[0, 40, 41, 0], [0, 40, 40 + keys, 0]], dtype=torch.int32, device=q.device)
    packed = {"Num_seqlens": 2, "Batch": 2, "cu_seqlens_q": ends[0], "cu_seqlens_k": ends[1]}
    packed |= {"Max_seqlen_q": 40, "Max_seqlen_k": 40, "grid": (1, 1, 2)}
    packed |= dict.fromkeys(("Window_left", "Window_right"), -2147483646)  # bottom-right
    run = aotriton.bare_attn_fwd.run
    if "seq_strides_q" not in aotriton.bare_attn_fwd.arg_names:
        return None
    with mock.patch.object(aotriton.bare_attn_fwd, "run", lambda *x, **y: run(*x, **y | packed)):
        return without_rocm.written_past(lambda: attend(q, k, v, window=True))


if __name__ == "__main__":
    main(f"{SOURCE.name}, {without_rocm.WHERE}")
