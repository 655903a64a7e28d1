"""The AOTriton and AITER adapters, on stand-ins. Nothing here is a measurement of AMD's kernels."""

import importlib.util
import itertools
import os
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from judging import CPU, drawn, judge, tried
from signatures import real_parameters, require_same

from attncheck import Case
from attncheck.adiffs.versions import Versions
from attncheck.kernels import adapters, registry, tiled

FORMATS = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn, "gfx90a": torch.uint8}


def compute(q, k, v, scale, causal, window, cap=0.0, dropout_p=0.0, slopes=None, **more):
    """In AITER's layout, with its window and its ALiBi."""
    assert isinstance(cap, float)
    dense = q.ndim == 4
    if dense:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    more |= {"window": tuple(None if side < 0 else side for side in window[:2])}
    more |= {"dropout_p": dropout_p, "seed": int(torch.randint(2**31, ())) if dropout_p else 0}
    out, lse = tiled.attention(
        q, k, v, scale=scale, causal=causal, softcap=cap or None, alibi_slopes=slopes, **more
    )
    if slopes is not None and causal and window[0] < 0:
        lse = lse + slopes[:, None] * torch.arange(lse.shape[-1])
    return out.transpose(1, 2) if dense else out, lse


def located(side, cumulative, padded, tokens):
    assert cumulative.dtype == torch.int32
    if padded is None:
        return {f"cu_seqlens_{side}": cumulative}
    assert (padded.dtype, padded.shape) == (torch.int32, cumulative.shape)
    assert (padded[0], padded[-1]) == (0, len(tokens))
    return {f"seq_starts_{side}": padded[:-1], f"seqlens_{side}": cumulative.diff()}


def spread(batch, heads, **descales):
    assert all(each is None or each.shape == (1,) for each in descales.values())
    return {name: x.expand(batch, heads) for name, x in descales.items() if x is not None}


# fmt: off
class Later:
    """AITER with sinks, pages of several keys and FP8 descales."""

    @staticmethod
    def flash_attn_func(
        q, k, v, *, dropout_p, softmax_scale, causal, window_size=(-1, -1, 0), bias, alibi_slopes,
        return_lse, sink_ptr=None,
    ):
        assert return_lse
        assert bias is None or bias.shape == (q.shape[1], k.shape[1])
        return compute(
            q, k, v, softmax_scale, causal, window_size, 0.0, dropout_p, alibi_slopes,
            bias=None if bias is None else bias[None, None], sink_tokens=window_size[2],
            sink_logits=sink_ptr,
        )

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, dropout_p=0.0,
        softmax_scale, logits_soft_cap, causal, window_size=(-1, -1, 0), alibi_slopes, return_lse,
        block_table=None, cu_seqlens_q_padded=None, cu_seqlens_k_padded=None, sink_ptr=None,
    ):
        assert return_lse
        assert (max_seqlen_q, max_seqlen_k) == (max(cu_seqlens_q.diff()), max(cu_seqlens_k.diff()))
        keys = located("k", cu_seqlens_k, cu_seqlens_k_padded, k)
        if block_table is not None:
            assert k.shape[1] % 128 == 0
            keys = {"block_table": block_table, "seqlens_k": cu_seqlens_k.diff()}
        return compute(
            q, k, v, softmax_scale, causal, window_size, logits_soft_cap, dropout_p, alibi_slopes,
            sink_tokens=window_size[2], sink_logits=sink_ptr, **keys,
            **located("q", cu_seqlens_q, cu_seqlens_q_padded, q),
        )

    @staticmethod
    def mha_batch_prefill_func(
        q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, *,
        dropout_p=0.0, softmax_scale, logits_soft_cap, causal, window_size, alibi_slopes=None,
        return_lse=False, kv_last_page_lens=None, q_descale=None, k_descale=None, v_descale=None,
        kv_block_descale=None, sink_ptr=None, sink_size=0,
    ):
        batch = len(cu_seqlens_q) - 1
        if k.ndim == 3:
            k, v, kv_last_page_lens = k[:, None], v[:, None], kv_indptr.new_ones(batch)
        scales = spread(
            batch, k.shape[2], q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
        )
        if kv_block_descale is not None:
            assert [*scales] == ["q_descale"]
            scales["k_page_descale"], scales["v_page_descale"] = kv_block_descale.unbind(2)
        results = compute(
            q, k, v, softmax_scale, causal, window_size, logits_soft_cap, dropout_p, alibi_slopes,
            cu_seqlens_q=cu_seqlens_q, kv_indptr=kv_indptr, kv_indices=kv_page_indices,
            kv_last_page_len=kv_last_page_lens, sink_tokens=sink_size, sink_logits=sink_ptr,
            **scales,
        )
        return results if return_lse else results[0]

    @staticmethod
    def flash_attn_fp8_pertensor_func(
        q, k, v, q_descale, k_descale, v_descale, *, causal, window_size, softmax_scale,
    ):
        scales = spread(
            len(q), k.shape[2], q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
        )
        return compute(q, k, v, softmax_scale, causal, window_size, **scales)[0]


class Earlier:
    """AITER 0.1.7, which has none of those."""

    @staticmethod
    def flash_attn_func(
        q, k, v, *, dropout_p, softmax_scale, causal, window_size=(-1, -1), bias, alibi_slopes,
        return_lse,
    ):
        return Later.flash_attn_func(**locals())

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, dropout_p=0.0,
        softmax_scale, logits_soft_cap, causal, window_size=(-1, -1), alibi_slopes, return_lse,
        block_table=None, cu_seqlens_q_padded=None, cu_seqlens_k_padded=None,
    ):
        return Later.flash_attn_varlen_func(**locals())

    @staticmethod
    def mha_batch_prefill_func(
        q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, *,
        dropout_p, softmax_scale, logits_soft_cap, causal, window_size, alibi_slopes, return_lse,
    ):
        results = Later.mha_batch_prefill_func(**locals())
        assert k.ndim == 3
        return results
# fmt: on


def loaded(place, architecture="gfx942", library=Later, environment=()):
    """An adapter, as it is declared on that GPU with that AITER. It leaves no trace."""
    file, _, function = place.partition(":")
    path = Path(adapters.__file__).with_name(f"{file}.py")
    spec = importlib.util.spec_from_file_location(file, path)
    module = importlib.util.module_from_spec(spec)
    package = types.SimpleNamespace(
        _version=types.SimpleNamespace(__version__="0.1"),
        dtypes=types.SimpleNamespace(fp8=FORMATS.get(architecture)),
    )
    gpu = types.SimpleNamespace(gcnArchName=f"{architecture}:sramecc+:xnack-")
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, environment):
        patch.setitem(sys.modules, "aiter", package)
        patch.setitem(sys.modules, "aiter.ops", types.SimpleNamespace(mha=library))
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        spec.loader.exec_module(module)
    return getattr(module, function)


def altered(name, change):
    """`Later`, with some arguments of one function replaced."""
    sound = getattr(Later, name)

    def function(*tensors, **options):
        return sound(*tensors, **options | change(options))

    function.__wrapped__ = sound
    return type("Library", (Later,), {name: function})


HEADS = "heads_q=4 heads_kv=2"
DENSE = f"{HEADS} head_dim=16 batch=2 seq_q=9 seq_k=20"
LENGTHS = "seq_q=7,0,3 seq_k=12,5,40 causal=true"
RAGGED = f"{HEADS} head_dim=16 {LENGTHS}"
PACKED = f"{RAGGED} varlen=packed"
TABLE = f"{PACKED} paging=block_table page_size=128"
CSR = f"{PACKED} paging=csr"
SINKS = "window_left=2 sink_tokens=3 sink_logits=true"
FP8 = f"{HEADS} head_dim=128 {LENGTHS} varlen=packed paging=csr"
ANY_RELEASE = [
    ("aiter_attention:dense", f"{DENSE} window_left=0 window_right=2 value_dim=8 scale=0.3", ""),
    ("aiter_attention:dense", f"{DENSE} bias=normal bias_dims=qk dropout_p=0.5", ""),
    ("aiter_attention:dense", f"{DENSE} alibi=true causal=true", "lse"),
    ("aiter_attention:dense", f"{DENSE} alibi=true causal=true window_left=3", ""),
    ("aiter_attention:varlen", f"{PACKED} softcap=5 dropout_p=0.5", ""),
    ("aiter_attention:varlen", f"{RAGGED} varlen=strided", ""),
    ("aiter_attention:paged", f"{TABLE} softcap=5", ""),
    ("aiter_prefill:prefill", f"{CSR} page_size=1 softcap=5 dropout_p=0.5", ""),
    ("aiter_prefill:prefill", f"{CSR} page_size=1 alibi=true", "lse"),
]
WITH_SINKS = [
    ("aiter_attention:dense", f"{DENSE} {SINKS}"),
    ("aiter_attention:varlen", f"{PACKED} {SINKS}"),
    ("aiter_attention:paged", f"{TABLE} {SINKS}"),
    ("aiter_prefill:prefill", f"{CSR} page_size=16 {SINKS}"),
]


@pytest.mark.parametrize("library", [Earlier, Later])
@pytest.mark.parametrize(("place", "case", "unchecked"), ANY_RELEASE)
def test_each_form_of_aiter_passes(library, place, case, unchecked):
    result = judge(loaded(place, library=library), case)
    assert result.status == "pass", result.message
    assert " ".join(dict(result.unchecked)) == unchecked


@pytest.mark.parametrize(("place", "case"), WITH_SINKS)
def test_sinks_are_claimed_only_where_the_release_has_them(place, case):
    result = judge(loaded(place), case)
    assert result.status == "pass", result.message
    earlier = loaded(place, library=Earlier).choices
    assert not earlier.allows("sink_tokens", 3)
    assert not earlier.allows("sink_logits", True)


@pytest.mark.parametrize(("architecture", "fp8"), [("gfx942", "e4m3fnuz"), ("gfx950", "e4m3fn")])
@pytest.mark.parametrize(
    ("function", "case"),
    [
        ("dense", f"{HEADS} head_dim=128 batch=2 seq_q=9 seq_k=20 window_right=1"),
        ("prefill", f"{FP8} page_size=1 softcap=5"),
        ("prefill", f"{FP8} page_size=16 fp8_scale=page {SINKS}"),
    ],
)
def test_fp8_has_the_format_of_the_architecture(architecture, fp8, function, case):
    kernel = loaded(f"aiter_fp8:{function}", architecture)
    assert kernel.choices.allowed["fp8"] == (fp8,)
    result = judge(kernel, f"{case} fp8={fp8} fp8_operands=qkv")
    assert result.status == "pass", result.message


def test_scales_by_page_follow_their_pages():
    case = f"{FP8} page_size=16 fp8=e4m3fnuz fp8_operands=qkv fp8_scale=page"
    result = tried(loaded("aiter_fp8:prefill"), case, "page-order")
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    ("place", "name", "change", "case"),
    [
        (
            "aiter_attention:dense",
            "flash_attn_func",
            lambda given: {"window_size": (*given["window_size"][:2], 0)},
            f"{DENSE} {SINKS}",
        ),
        (
            "aiter_attention:varlen",
            "flash_attn_varlen_func",
            lambda given: {"cu_seqlens_k_padded": None},
            f"{RAGGED} varlen=strided",
        ),
        (
            "aiter_prefill:prefill",
            "mha_batch_prefill_func",
            lambda given: {"sink_ptr": given["sink_ptr"] * given["softmax_scale"]},
            f"{CSR} page_size=16 {SINKS}",
        ),
        (
            "aiter_fp8:prefill",
            "mha_batch_prefill_func",
            lambda given: {"kv_block_descale": given["kv_block_descale"].flip(2)},
            f"{FP8} page_size=16 fp8=e4m3fnuz fp8_operands=qkv fp8_scale=page",
        ),
    ],
)
def test_another_convention_of_aiter_is_rejected(place, name, change, case):
    result = judge(loaded(place, library=altered(name, change)), case)
    assert (result.status, result.tensor) == ("fail", "out")


@pytest.mark.parametrize(
    ("place", "case"),
    [
        ("aiter_attention:dense", f"{DENSE} bias=normal bias_dims=qk alibi=true"),
        ("aiter_attention:varlen", f"{PACKED} softcap=5 alibi=true"),
        ("aiter_prefill:prefill", f"{CSR} softcap=5 alibi=true"),
    ],
)
def test_what_aiter_lacks_is_declined(place, case):
    assert judge(loaded(place), case).status == "declined"


@pytest.mark.parametrize(("page_size", "status"), [(1, "fail"), (16, "declined")])
def test_a_missing_kernel_is_excused_only_for_larger_pages(page_size, status):
    def missing(_):
        raise RuntimeError("invalid argument for batch_prefill")

    kernel = loaded("aiter_prefill:prefill", library=altered("mha_batch_prefill_func", missing))
    assert judge(kernel, f"{CSR} page_size={page_size}").status == status


@pytest.mark.parametrize(
    ("place", "setting", "message"),
    [
        ("aiter_fp8:dense", {"library": Earlier}, "no FP8 descales"),
        ("aiter_fp8:dense", {"architecture": "gfx90a"}, "no FP8 format"),
        ("aiter_attention:dense", {"environment": {"ENABLE_CK": "0"}}, "Triton"),
        ("aotriton_sdpa:varlen", {"environment": {"ATTNCHECK_AOTRITON_VERSION": "new"}}, "0.11b"),
    ],
)
def test_an_adapter_that_cannot_work_says_why(place, setting, message):
    with pytest.raises(ImportError, match=message):
        loaded(place, **setting)


@pytest.mark.parametrize("library", [Earlier, Later])
def test_the_stand_ins_have_the_signatures_of_aiter(library):
    parameters, _ = real_parameters("aiter.ops.mha", "mha_batch_prefill_func")
    if library is Later and not {"sink_size", "kv_block_descale"} <= parameters.keys():
        pytest.skip("this AITER is an earlier one")
    for name in vars(library):
        if name.endswith("_func"):
            require_same(getattr(library, name), "aiter.ops.mha", name)


def aotriton(function="attention", release="0.11b", architecture="gfx942"):
    environment = {"ATTNCHECK_AOTRITON_VERSION": release}
    return loaded(f"aotriton_sdpa:{function}", architecture, environment=environment)


needs_gqa = pytest.mark.skipif(torch.__version__ < "2.7", reason="the stand-in declines GQA")


@pytest.fixture
def preferences(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.backends.cuda, "preferred_rocm_fa_library", asked.append, False)
    return asked


def flash_operator(monkeypatch, *, padded_lse, align="bottom_right"):
    """A stand-in for the varlen operator, whose calls must also suit the real one's schema."""
    schema = torch.ops.aten._flash_attention_forward.default._schema

    def operator(*given, **named):
        bound = dict(zip((each.name for each in schema.arguments), given, strict=False)) | named
        assert {x.name for x in schema.arguments if not x.has_default_value()} <= bound.keys()
        assert bound.keys() <= {each.name for each in schema.arguments}
        starts = bound["cum_seq_q"]
        out, lse = compute(
            *given[:3],
            bound["scale"],
            bound["is_causal"],
            (-1, -1),
            dropout_p=bound["dropout_p"],
            cu_seqlens_q=starts,
            cu_seqlens_k=bound["cum_seq_k"],
            align=align,
        )
        if padded_lse:
            rows = lse.T.split(starts.diff().tolist())
            lse = torch.nn.utils.rnn.pad_sequence(rows, True, torch.nan).mT
        return out, lse, None, None, None

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", operator)


@pytest.mark.parametrize(
    "case",
    [f"{DENSE} causal=true", f"{DENSE} dtype=fp32 scale=0.3", f"{DENSE} bias=normal grad=false"],
)
@needs_gqa
def test_aotriton_passes_with_the_cpu_flash_kernel_in_its_place(preferences, case):
    result = judge(aotriton(), case)
    assert result.status == "pass", result.message
    assert not result.unchecked
    assert {*preferences} == {"aotriton"}


@pytest.mark.parametrize("more", ["dropout_p=0.5", "bias=normal causal=true grad=false"])
def test_aotriton_declines_and_never_falls_back_to_the_unfused_backend(preferences, more):
    assert judge(aotriton(), f"{DENSE} {more}").status == "declined"


@pytest.mark.parametrize("padded_lse", [False, True])
def test_aotriton_varlen_reads_both_forms_of_lse(monkeypatch, preferences, padded_lse):
    flash_operator(monkeypatch, padded_lse=padded_lse)
    result = judge(aotriton("varlen"), f"{PACKED} dropout_p=0.5")
    assert result.status == "pass", result.message
    assert {*preferences} == {"aotriton"}


@needs_gqa
def test_another_convention_of_aotriton_is_rejected(monkeypatch, preferences):
    flash_operator(monkeypatch, padded_lse=False, align="top_left")
    assert judge(aotriton("varlen"), PACKED).tensor == "out"
    assert judge(aotriton(release="0.10b"), DENSE).tensor == "lse"  # which is in base 2


@pytest.mark.parametrize(
    ("file", "text", "release"),
    [
        ("lib/libaotriton_v2.so.0.11.1", "", "0.11b"),
        (
            "include/aotriton/config.h",
            "#define AOTRITON_VERSION_MAJOR 0\n#define AOTRITON_VERSION_MINOR 12\n",
            "0.12b",
        ),
        ("lib/libaotriton_v2.so", "", None),
    ],
)
@pytest.mark.skipif(bool(torch.version.hip), reason="the AOTriton that is loaded comes first")
def test_the_release_of_aotriton_is_found_or_not_guessed(
    tmp_path, monkeypatch, file, text, release
):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    if release is None:
        with pytest.raises(ImportError, match="ATTNCHECK_AOTRITON_VERSION"):
            aotriton(release="")
    else:
        assert aotriton(release="").versions == {"aotriton": release}


def test_the_shipped_entries_are_about_cases_and_versions_that_aotriton_claims():
    kernels = {release: aotriton(release=release) for release in ("0.11b", "0.12b")}
    files = [*(Path(adapters.__file__).parents[2] / "adiffs").glob("gfx*.toml")]
    assert files
    for entry in (x for file in files for x in tomllib.loads(file.read_text())["entry"]):
        kernel = kernels[entry["versions"]["aotriton"]]
        assert Versions.read(entry["versions"]).hold(kernel.versions)
        for example in entry["examples"]:
            assert kernel.choices.refusal(Case.parse(example)) is None


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
def test_only_gfx90a_flushes_subnormals(architecture):
    places = ("aiter_attention:dense", "aiter_prefill:prefill")
    for kernel in (aotriton(architecture=architecture), *(loaded(x, architecture) for x in places)):
        assert kernel.arithmetic.flush_subnormals == (architecture == "gfx90a")


@pytest.mark.parametrize("place", [*dict(WITH_SINKS), "aiter_fp8:dense", "aiter_fp8:prefill"])
def test_cases_can_be_drawn_within_the_claims(place):
    kernel = registry.resolve(loaded(place), CPU)
    cases = [*itertools.islice(drawn(kernel), 5)]
    assert [kernel.choices.refusal(each) for each in cases] == [None] * 5
