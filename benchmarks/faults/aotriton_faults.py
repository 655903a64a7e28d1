"""The faults that attncheck finds in AOTriton's Triton source. See showing.py for how to run it.

ATTNCHECK_AOTRITON_SOURCE names a checkout of 0.11b to 0.12b. The calls go through the wrapper that
its own tests use.
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import without_rocm
from showing import DEVICE, band, error, exact, fault, gradient, main, qkv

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


@contextlib.contextmanager
def packed(ends_q, ends_k, **forward):
    """Changes the wrapper's dense launches to those of packed sequences."""
    tables = {"cu_seqlens_q": ends_q, "cu_seqlens_k": ends_k}
    tables = {x: torch.tensor(y, dtype=torch.int32, device=DEVICE) for x, y in tables.items()}
    count = len(ends_q) - 1
    changes = {
        aotriton.bare_attn_fwd: {"Num_seqlens": count, "Batch": count, **tables, **forward},
        aotriton.bare_bwd_kernel_dk_dv: {"num_seqlens": count, **tables},
    }
    with contextlib.ExitStack() as stack:
        for kernel, changed in changes.items():

            def launch(*tensors, run=kernel.run, changed=changed, **others):
                return run(*tensors, **others | changed)

            stack.enter_context(mock.patch.object(kernel, "run", launch))
        yield


@fault(control=1, trigger=0)
def a_sequence_without_keys_sees_a_tile_of_others(keys):
    q, k, v = qkv(128, 128, **HALF)
    with packed([0, 128], [0, keys]):
        got = attend(q, k, v)
    return error(got, exact(q, k[:, :, :keys], v[:, :, :keys]))


@fault(control=128, trigger=0)
def a_sequence_without_queries_gets_gradients_from_a_tile_of_others(queries):
    q, k, v = qkv(128, 128, **HALF)
    dout, v = torch.randn_like(q), v.requires_grad_()
    out = attend(q, k, v)
    with packed([0, queries], [0, 128]):
        got = torch.autograd.grad(out, v, dout)[0]
    return error(got, gradient(lambda v: exact(q[:, :, :queries], k, v), v, dout[:, :, :queries]))


@fault(control=1, trigger=0)
def writes_past_the_lse_of_a_packed_sequence_without_keys(keys):
    """From 0.12b, whose LSE is packed too."""
    if "seq_strides_q" not in aotriton.bare_attn_fwd.arg_names:
        return None
    q, k, v = qkv(41, 41, **HALF)
    forward = dict.fromkeys(("Window_left", "Window_right"), -2147483646)  # bottom-right
    forward |= {"Max_seqlen_q": 40, "Max_seqlen_k": 40, "grid": (1, 1, 2)}
    with packed([0, 40, 41], [0, 40, 40 + keys], **forward):
        return without_rocm.written_past(lambda: attend(q, k, v, window=True))


if __name__ == "__main__":
    main(f"{SOURCE.name}, {without_rocm.WHERE}")
