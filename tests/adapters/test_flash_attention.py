"""The FlashAttention adapters, on stand-ins that follow each library's conventions."""

import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from judging import judge, tried
from signatures import require_same, source_of

from attncheck.kernels import adapters, tiled


def compute(q, k, v, scale, causal, window, softcap, **more):
    assert isinstance(softcap, float)
    if q.ndim == 4:
        q = q.transpose(1, 2)
    if k.ndim == 4 and more.get("block_table") is None:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    out, lse = tiled.attention(
        q, k, v, scale=scale, causal=causal, window=window, softcap=softcap or None, **more
    )
    return out.transpose(1, 2) if out.ndim == 4 else out, lse


def from_minus_one(window):
    return tuple(None if side < 0 else side for side in window)


def located(side, cumulative, used):
    if cumulative is None or used is None:
        return {f"cu_seqlens_{side}": cumulative, f"seqlens_{side}": used}
    return {f"seq_starts_{side}": cumulative[:-1], f"seqlens_{side}": used}


def raising_in_backward(out, error):
    def hook(_):
        raise error

    if out.requires_grad:
        out.register_hook(hook)


# fmt: off
class Two:
    __version__ = "2.0"

    @staticmethod
    def flash_attn_func(
        q, k, v, *, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    ):
        return Two.run(
            q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
            return_attn_probs,
        )

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, block_table,
    ):
        assert (max_seqlen_q, max_seqlen_k) == (max(cu_seqlens_q.diff()), max(cu_seqlens_k.diff()))
        return Two.run(
            q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
            return_attn_probs, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
            block_table=block_table, seqlens_k=None if block_table is None else cu_seqlens_k.diff(),
        )

    @staticmethod
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, *, cache_seqlens, block_table, softmax_scale, causal, window_size,
        softcap, alibi_slopes, num_splits, return_softmax_lse,
    ):
        return Two.run(
            q, k_cache, v_cache, softmax_scale, causal, window_size, softcap, alibi_slopes, 0.0,
            return_softmax_lse, seqlens_k=cache_seqlens, block_table=block_table,
            num_splits=num_splits,
        )[:2]

    @staticmethod
    def run(q, k, v, scale, causal, window, softcap, slopes, dropout_p, with_lse, **more):
        if softcap and dropout_p:
            raise RuntimeError("Softcapping does not support dropout for now")
        out, lse = compute(
            q, k, v, scale, causal, from_minus_one(window), softcap, alibi_slopes=slopes,
            dropout_p=dropout_p, seed=int(torch.randint(2**31, ())) if dropout_p else 0, **more,
        )
        if slopes is not None and causal and window[0] < 0:
            lse = lse + slopes[:, None] * torch.arange(lse.shape[-1])
        return (out, lse, None) if with_lse else out


class Three:
    @staticmethod
    def flash_attn_func(
        q, k, v, *, softmax_scale, causal, q_descale, k_descale, v_descale, window_size, softcap,
        num_splits,
    ):
        return compute(
            q, k, v, softmax_scale, causal, from_minus_one(window_size), softcap,
            num_splits=num_splits, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        )[0]

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, seqused_q, seqused_k,
        softmax_scale, causal, q_descale, k_descale, v_descale, window_size, softcap, num_splits,
    ):
        return compute(
            q, k, v, softmax_scale, causal, from_minus_one(window_size), softcap,
            num_splits=num_splits, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
            **located("q", cu_seqlens_q, seqused_q), **located("k", cu_seqlens_k, seqused_k),
        )[0]

    @staticmethod
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, q_descale,
        k_descale, v_descale, softmax_scale, causal, window_size, softcap, num_splits,
        return_softmax_lse,
    ):
        assert return_softmax_lse
        assert (cu_seqlens_q is None) == (max_seqlen_q is None)
        return *compute(
            q, k_cache, v_cache, softmax_scale, causal, from_minus_one(window_size), softcap,
            num_splits=num_splits, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
            cu_seqlens_q=cu_seqlens_q, seqlens_k=cache_seqlens, block_table=page_table,
        ), None, None


class Four:
    __version__ = "4.0"

    @staticmethod
    def flash_attn_func(
        q, k, v, *, softmax_scale, causal, window_size, learnable_sink, softcap, num_splits,
        return_lse,
    ):
        out, lse = compute(
            q, k, v, softmax_scale, causal, window_size, softcap, sink_logits=learnable_sink,
            num_splits=num_splits,
        )
        if q.shape[-2] != k.shape[-2] and q.shape[-1] != v.shape[-1]:
            refusal = "SM90 GQA backward requires head_dim == head_dim_v"
            raising_in_backward(out, ValueError(refusal))
        return out, lse if return_lse else None

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k,
        page_table, softmax_scale, causal, window_size, learnable_sink, softcap, num_splits,
        return_lse,
    ):
        for cumulative, tokens in ((cu_seqlens_q, q), (cu_seqlens_k, k)):
            assert cumulative is None or cumulative.dtype == torch.int32
            assert cumulative is None or cumulative[-1] == len(tokens)
        if page_table is not None:
            assert cu_seqlens_k is None
            assert q.shape[-1] % 16 == 0, "Paged KV does not support irregular head dim"
        out, lse = compute(
            q, k, v, softmax_scale, causal, window_size, softcap, sink_logits=learnable_sink,
            num_splits=num_splits, block_table=page_table,
            **located("q", cu_seqlens_q, seqused_q), **located("k", cu_seqlens_k, seqused_k),
        )
        if page_table is not None:
            raising_in_backward(out, NotImplementedError("Paged KV backward is not supported"))
        return out, lse if return_lse else None
# fmt: on


def adapter(version, **replaced):
    """Loaded over the stand-in, with some of its functions replaced. It leaves no trace."""
    library = type("Library", ({2: Two, 3: Three, 4: Four}[version],), replaced)
    name = "flash_attn_interface" if version == 3 else "flash_attn"
    path = Path(adapters.__file__).parent / f"flash_attention/version_{version}.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        found = types.SimpleNamespace(cute=library) if version == 4 else library
        patch.setitem(sys.modules, name, found)
        spec.loader.exec_module(module)
    return module.attention


SMALL = "heads_q=4 heads_kv=2 head_dim=16"
DENSE = f"{SMALL} batch=2 seq_q=9 seq_k=20"
RAGGED = f"{SMALL} seq_q=7,0,3 seq_k=12,5,30 causal=true"
CACHE = f"{SMALL} seq_q=2 seq_k=12,30 causal=true"
PAGED = "paging=block_table page_size=256"
EVERY = [
    (f"{DENSE} window_left=0 window_right=2 softcap=5 scale=0.3", ""),
    (f"{RAGGED} varlen=packed window_left=4", ""),
    (f"{DENSE} {PAGED}", "gradients"),
    (f"{RAGGED} varlen=packed {PAGED}", "gradients"),
]


@pytest.mark.parametrize(
    ("version", "case", "unchecked"),
    [
        *((version, *each) for version in (2, 4) for each in EVERY),
        *((3, case, unchecked or "lse") for case, unchecked in EVERY),
        (2, f"{DENSE} alibi=true", ""),
        (2, f"{DENSE} alibi=true causal=true", "lse"),
        (2, f"{DENSE} alibi=true causal=true window_left=3", ""),
        (2, f"{DENSE} dropout_p=0.5", "lse"),
        (2, f"{DENSE} num_splits=2", "gradients"),
        (2, f"{CACHE} varlen=padded", "gradients"),
        (3, f"{RAGGED} varlen=padded num_splits=2", "lse"),
        (3, f"{DENSE} fp8=e4m3fn fp8_scale=head", "lse"),
        (3, f"{CACHE} varlen=padded fp8=e4m3fn {PAGED}", ""),
        (4, f"{DENSE} sink_logits=true shared_kv=true", ""),
        (4, f"{DENSE} grad=false", ""),
        (4, f"{DENSE} value_dim=8", "gradients"),
        (4, f"{RAGGED} varlen=padded sink_logits=true", ""),
        (4, f"{RAGGED} varlen=strided", ""),
        (4, f"{RAGGED} varlen=strided {PAGED}", "gradients"),
    ],
)
def test_each_form_passes(version, case, unchecked):
    result = judge(adapter(version), case)
    assert result.status == "pass", result.message
    assert " ".join(dict(result.unchecked)) == unchecked


def test_the_wrapped_passes_of_version_4_survive_every_trial():
    result = tried(adapter(4), f"{DENSE} sink_logits=true", "state", "memory")
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    ("version", "case"),
    [
        (2, f"{DENSE} softcap=5 dropout_p=0.5"),
        (2, f"{DENSE} dropout_p=0.5 {PAGED}"),
        (2, f"{RAGGED} varlen=padded"),
        (2, f"{RAGGED} varlen=packed num_splits=2"),
        (3, f"{RAGGED} varlen=padded {PAGED}"),
        (4, f"seq_q=4 head_dim=24 {PAGED}"),
    ],
)
def test_what_the_library_lacks_is_declined(version, case):
    assert judge(adapter(version), case).status == "declined"


@pytest.mark.parametrize("version", [2, 3, 4])
def test_another_window_convention_is_rejected(version):
    def exclusive(q, k, v, *, window_size, **more):
        sound = {2: Two, 3: Three, 4: Four}[version].flash_attn_func
        return sound(q, k, v, window_size=(window_size[0] - 1, window_size[1]), **more)

    result = judge(adapter(version, flash_attn_func=exclusive), f"{DENSE} window_left=3")
    assert (result.status, result.tensor) == ("fail", "out")


@pytest.mark.parametrize("version", [2, 3, 4])
def test_another_error_is_a_failure(version):
    def broken(*_, **__):
        raise (ValueError if version == 4 else RuntimeError)("this is not supported")

    assert judge(adapter(version, flash_attn_func=broken), DENSE).status == "fail"


def test_another_error_in_the_backward_pass_of_version_4_is_a_failure():
    def broken(*tensors, **more):
        out, lse = Four.flash_attn_func(*tensors, **more)
        raising_in_backward(out, NotImplementedError("this is not supported"))
        return out, lse

    assert judge(adapter(4, flash_attn_func=broken), DENSE).status == "fail"


def test_version_3_gives_its_lse_where_the_release_can():
    def later(q, k, v, *, softmax_scale, return_attn_probs=False, **_):
        results = compute(q, k, v, softmax_scale, False, (None, None), 0.0)
        return results if return_attn_probs else results[0]

    result = judge(adapter(3, flash_attn_func=later), DENSE)
    assert result.status == "pass"
    assert not result.unchecked


@pytest.mark.parametrize(
    ("library", "module"),
    [
        (Two, "flash_attn.flash_attn_interface"),
        (Three, "flash_attn_interface"),
        (Four, "flash_attn.cute.interface"),
    ],
)
def test_the_stand_ins_have_the_real_signatures(library, module):
    if library is Four:
        source_of("flash_attn.cute.cache_utils")  # version 2 ships an early draft of `cute`
    for name in vars(library):
        if name.startswith("flash_attn"):
            require_same(getattr(library, name), module, name)
