"""The adapters for FlexAttention, varlen_attn, causal_lower_right and JAX."""

import contextlib
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from judging import drawn, judge, tried
from signatures import require_same, source_of

from attncheck.kernels import adapters, tiled


def load(name, modules=()):
    path = Path(adapters.__file__).parent / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"adapter_{name}", path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ), pytest.MonkeyPatch.context() as patch:
        for each, stand_in in dict(modules).items():
            patch.setitem(sys.modules, each, stand_in)
        spec.loader.exec_module(module)
    return module


def require_pass(result):
    assert result.status == "pass", result.message


@pytest.fixture(scope="module")
def flex():
    """Traced by dynamo as on a GPU, and then run by torch's unfused implementation."""
    if torch.__version__ < "2.9":
        pytest.skip("the adapter needs torch 2.9")
    module = load("pytorch/flex")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
        patch.setitem(sys.modules, module.__name__, module)
        compile_ = functools.partial(torch.compile, module._fused, fullgraph=True, backend="eager")
        module._compiled = functools.cache(lambda is_dynamic: compile_(dynamic=is_dynamic))
        yield module
    torch._dynamo.reset()


@pytest.mark.slow
def test_flex_compiles_once_for_other_lengths_windows_and_caps(flex):
    shared = "dtype=fp32 batch=2 heads_q=4 heads_kv=2 head_dim=16 bias=normal bias_dims=hk"
    graphs = []
    for case in (
        "seq_q=9 seq_k=9 causal=true softcap=1 alibi=true",
        "seq_q=7 seq_k=20 window_left=3 window_right=1 sink_tokens=2",
        "seq_q=12 seq_k=5 window_left=2 align=top_left softcap=5",
    ):
        require_pass(judge(flex.dynamic, f"{shared} {case}"))
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[-1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("varlen", ["packed", "padded"])
def test_flex_keeps_sequences_apart_whatever_the_recompile_limit(flex, varlen):
    case = (
        f"dtype=fp32 heads_q=2 head_dim=16 seq_q=5,0,9 seq_k=7,3,4 varlen={varlen} causal=true "
        "window_left=2 sink_tokens=1 alibi=true mask=random bias=normal"
    )
    with torch._dynamo.config.patch(recompile_limit=0):
        require_pass(judge(flex.static, case))


@pytest.mark.slow
def test_flex_takes_spare_tokens_and_sequences(flex):
    case = "dtype=fp32 head_dim=16 seq_q=5,0,9 seq_k=7,3,4 varlen=packed mask=random bias=normal"
    result = tried(flex.dynamic, case, "spare-room")
    require_pass(result)
    assert result.trials == ("spare-room:tokens", "spare-room:sequences")


@pytest.mark.slow
def test_flex_takes_a_v_that_is_part_of_a_sliced_k(flex, monkeypatch):
    compiled = torch.compile(flex._fused, fullgraph=True, dynamic=True, backend="aot_eager")
    monkeypatch.setattr(flex, "_compiled", lambda is_dynamic: compiled)
    case = "heads_q=4 heads_kv=2 seq_q=9 value_dim=24 shared_kv=true layout_k=sliced grad=false"
    assert judge(flex.mods, case).status == "pass"


def test_flex_declines_rather_than_run_eagerly(flex):
    with torch.compiler.set_stance("force_eager"):
        assert judge(flex.static, "seq_q=3").status == "declined"


def test_flex_draws_many_lengths_in_one_configuration(flex):
    cases = list(itertools.islice(drawn(flex.dynamic), 20))
    assert len({(x.dtype, x.heads_q, x.head_dim, x.scale) for x in cases}) == 1
    assert len({x.max_k for x in cases}) > 3


MODS = "dtype=fp32 batch=2 heads_q=10 heads_kv=5 head_dim=16 score_mod=true mask_mod=true"


@pytest.mark.slow
def test_flex_mods_pass_and_compile_once_past_the_ends_of_the_table(flex):
    graphs = []
    for case in (
        "seq_q=9 seq_k=140 causal=true softcap=1 alibi=true",
        "seq_q=100 seq_k=270 window_left=90 window_right=70 sink_tokens=2 values=peaked",
        "seq_q=70 seq_k=130 align=top_left window_left=2",
    ):
        result = judge(flex.mods, f"{MODS} {case}")
        require_pass(result)
        assert not result.unchecked
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[-1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tensor", "change"),
    [
        ("score_mod", "out", lambda mod: lambda score, b, h, i, j: mod(score, b, h // 2, i, j)),
        ("score_mod", "out", lambda mod: lambda score, b, h, i, j: mod(score, b, h, i, j + 1)),
        ("score_mod", "dq", lambda mod: lambda x, *at: mod(x.detach(), *at) + (x - x.detach())),
        ("mask_mod", "out", lambda mod: lambda b, h, i, j: mod(b, h, i, j + 1)),
        ("mask_mod", "out", lambda mod: lambda b, h, i, j: mod(b * 0, h, i, j)),
    ],
    ids=["kv head", "next distance", "no slope", "next key", "first sequence"],
)
def test_flex_mods_with_a_changed_function_are_rejected(flex, monkeypatch, name, tensor, change):
    def attend(q, k, v, scale, score_mod, mask_mod, *others, sound=flex._attend, **options):
        mods = {"score_mod": score_mod, "mask_mod": mask_mod}
        mods[name] = change(mods[name])
        return sound(q, k, v, scale, *mods.values(), *others, **options)

    monkeypatch.setattr(flex, "_attend", attend)
    result = judge(flex.mods, f"{MODS} seq_q=9 seq_k=140")
    assert (result.status, result.tensor) == ("fail", tensor), result.message


def test_flex_mods_have_full_partial_and_empty_blocks(flex):
    blocks = flex.create_block_mask(flex.banded, 1, 1, 128, 384, device="cpu")
    assert (blocks.full_kv_num_blocks.item(), blocks.kv_num_blocks.item()) == (1, 1)


def test_flex_mods_draw_both_functions_in_one_configuration(flex):
    cases = list(itertools.islice(drawn(flex.mods), 20))
    assert all(x.score_mod and x.mask_mod for x in cases)
    assert len({(x.dtype, x.batch, x.heads_q, x.head_dim, x.scale) for x in cases}) == 1


def test_lower_right():
    kernel = load("pytorch/lower_right").attention
    require_pass(tried(kernel, "heads_q=2 heads_kv=1 seq_q=5 seq_k=9 causal=true", "memory"))
    require_pass(judge(kernel, "seq_q=5 seq_k=9 value_dim=24 causal=true dropout_p=0.5"))
    assert "empty rows" in judge(kernel, "seq_q=9 seq_k=5 causal=true").unchecked


def test_upper_left_is_rejected():
    module = load("pytorch/lower_right")
    module.causal_lower_right = torch.nn.attention.bias.causal_upper_left
    assert judge(module.attention, "seq_q=5 seq_k=9 causal=true").status == "fail"


# fmt: off
def varlen_2_13(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux, scale, window_size,
    enable_gqa, num_splits, seqused_k=None, block_table=None, align="bottom_right",
):
    assert return_aux.lse
    assert enable_gqa or query.shape[-2] == key.shape[-2]
    assert (max_q, max_k) == (max(cu_seq_q.diff()), max(cu_seq_k.diff()))
    assert block_table is None or not query.requires_grad
    return tiled.attention(
        query, key, value, scale=scale, window=tuple(None if x < 0 else x for x in window_size),
        cu_seqlens_q=cu_seq_q, cu_seqlens_k=cu_seq_k, seqlens_k=seqused_k, block_table=block_table,
        num_splits=num_splits, align=align,
    )


def varlen_2_11(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux, scale, window_size
):
    return varlen_2_13(
        query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, return_aux=return_aux, scale=scale,
        window_size=window_size, enable_gqa=True, num_splits=1,
    )


def dot_product_attention(
    query, key, value, bias, mask, *, scale, is_causal, query_seq_lengths, key_value_seq_lengths,
    local_window_size, implementation, return_residual,
):
    assert all(each.is_contiguous() for each in (query, key, value))
    assert local_window_size is None or None not in local_window_size
    if implementation == "cudnn":
        if local_window_size and local_window_size[1]:
            raise ValueError("cuDNN doesn't support right window: 9 when causal mask is not used.")
        if query.requires_grad and query.shape[1] % 2:
            raise NotImplementedError("Unsupported sequence length Q 5, KV 8.")
    out, lse = tiled.attention(
        *(each.transpose(1, 2) for each in (query, key, value)), bias=bias, mask=mask, scale=scale,
        causal=is_causal, seqlens_q=query_seq_lengths, seqlens_k=key_value_seq_lengths,
        window=local_window_size or (None, None), align="top_left",
    )
    out, lse = out.transpose(1, 2), lse.transpose(1, 2).to(query.dtype)
    return (out, lse) if return_residual else out
# fmt: on


def varlen_kernel(function):
    module = types.SimpleNamespace(varlen_attn=function, AuxRequest=types.SimpleNamespace)
    return load("pytorch/varlen", {"torch.nn.attention.varlen": module}).attention


PACKED = "heads_q=4 heads_kv=2 seq_q=5,0,9 seq_k=7,3,20 varlen=packed"


@pytest.mark.parametrize("function", [varlen_2_11, varlen_2_13])
@pytest.mark.parametrize("features", ["causal=true", "window_left=2", "window_right=1 scale=0.3"])
def test_varlen(function, features):
    require_pass(judge(varlen_kernel(function), f"{PACKED} {features}"))


def test_varlen_claims_pages_and_splits_only_where_torch_has_them():
    case = f"{PACKED} paging=block_table page_size=256 num_splits=2"
    require_pass(judge(varlen_kernel(varlen_2_13), case))
    older = varlen_kernel(varlen_2_11).choices
    assert not older.allows("paging", "block_table")
    assert not older.allows("num_splits", 2)


def test_varlen_on_rocm_has_a_padded_lse_and_no_splits_or_pages(monkeypatch):
    def function(*given, enable_gqa, num_splits=None, block_table=None, **more):
        assert num_splits is block_table is None
        out, lse = varlen_2_13(*given, enable_gqa=enable_gqa, num_splits=1, **more)
        rows = lse.T.split(given[3].diff().tolist())
        return out, torch.nn.utils.rnn.pad_sequence(rows, True, torch.nan).mT

    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.0")
        kernel = varlen_kernel(function)
    require_pass(judge(kernel, PACKED))
    assert not kernel.choices.allows("paging", "block_table")
    assert not kernel.choices.allows("num_splits", 2)


def test_varlen_with_another_diagonal_is_rejected():
    kernel = varlen_kernel(functools.partial(varlen_2_13, align="top_left"))
    assert judge(kernel, f"{PACKED} causal=true").status == "fail"


def test_varlen_binds_to_the_installed_torch():
    real = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
    require_same(varlen_2_11, "torch.nn.attention.varlen", "varlen_attn")
    with mock.patch.object(torch.ops.torch_attn, "_varlen_attn", side_effect=KeyError("reached")):
        assert "reached" in judge(varlen_kernel(real), PACKED).message


def vjp(function, *primals, has_aux):
    leaves = [None if each is None else each.detach().requires_grad_() for each in primals]
    with torch.enable_grad():
        out, aux = function(*leaves)

    def pullback(dout):
        found = iter(torch.autograd.grad(out, [x for x in leaves if x is not None], dout))
        return [None if each is None else next(found) for each in leaves]

    return out.detach(), pullback, None if aux is None else aux.detach()


def jax_adapter(function=dot_product_attention):
    """Its arrays are tensors."""
    jax = types.SimpleNamespace(
        __version__="0.11",
        jit=lambda function, static_argnums=None: function,
        vjp=vjp,
        block_until_ready=lambda results: results,
        default_matmul_precision=contextlib.nullcontext,
        dlpack=types.SimpleNamespace(from_dlpack=torch.from_dlpack),
        nn=types.SimpleNamespace(dot_product_attention=function),
    )
    return load("jax/attention", {"jax": jax})


JAX_CASES = [
    "dtype=fp32 heads_q=4 heads_kv=2 seq_q=6 seq_k=9 window_left=2 bias=normal bias_dims=hk",
    "seq_q=9 seq_k=6 window_right=1 scale=0.3 grad=false",
    "heads_q=2 seq_q=6,3 seq_k=8,20 varlen=padded causal=true window_left=4",
    "heads_q=2 seq_q=4 seq_k=40 mask=random",
]


@pytest.mark.parametrize("case", JAX_CASES)
def test_jax_xla(case):
    require_pass(judge(jax_adapter().xla, case))


def test_jax_cudnn_declines_only_what_is_refused():
    kernel = jax_adapter().cudnn
    require_pass(judge(kernel, JAX_CASES[2]))
    assert judge(kernel, "seq_q=8 window_left=2").status == "declined"
    odd = judge(kernel, "seq_q=5 seq_k=8")
    require_pass(odd)
    assert "Unsupported sequence length" in str(odd.unchecked)


def test_jax_with_an_exclusive_window_is_rejected():
    def broken(*arrays, local_window_size, **options):
        left, right = local_window_size
        return dot_product_attention(*arrays, local_window_size=(left - 1, right), **options)

    assert judge(jax_adapter(broken).xla, JAX_CASES[0]).status == "fail"


def test_jax_binds_to_the_real_function():
    require_same(dot_product_attention, "jax._src.nn.functions", "dot_product_attention")


def test_the_real_jax(tmp_path):
    source_of("jaxlib")
    code = (
        "import attncheck; from attncheck.kernels.adapters.jax.attention import xla\n"
        f"attncheck.check_case(xla, {JAX_CASES[0]!r}, device='cpu', properties=['values'])"
    )
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)
