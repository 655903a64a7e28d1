"""The AITER adapters, on stand-ins. Nothing here is a measurement of AMD's kernels."""

import itertools

import pytest
from amd_stand_ins import (
    DENSE,
    HEADS,
    LENGTHS,
    PACKED,
    RAGGED,
    Earlier,
    Later,
    loaded,
)
from judging import CPU, drawn, judge, tried
from signatures import real_parameters, require_same

from attncheck.kernels import registry


def altered(name, change):
    """`Later`, with some arguments of one function replaced."""
    sound = getattr(Later, name)

    def function(*tensors, **options):
        return sound(*tensors, **options | change(options))

    function.__wrapped__ = sound
    return type("Library", (Later,), {name: function})


TABLE = f"{PACKED} paging=block_table page_size=128"
CSR = f"{PACKED} paging=csr"
SINKS = "window_left=2 sink_tokens=3 sink_logits=true"
FP8 = f"{HEADS} head_dim=128 {LENGTHS} varlen=packed paging=csr"
ANY_RELEASE = [
    ("aiter/attention:dense", f"{DENSE} window_left=0 window_right=2 value_dim=8 scale=0.3", ""),
    ("aiter/attention:dense", f"{DENSE} bias=normal bias_dims=qk dropout_p=0.5", ""),
    ("aiter/attention:dense", f"{DENSE} alibi=true causal=true", "lse"),
    ("aiter/attention:dense", f"{DENSE} alibi=true causal=true window_left=3", ""),
    ("aiter/attention:varlen", f"{PACKED} softcap=5 dropout_p=0.5", ""),
    ("aiter/attention:varlen", f"{RAGGED} varlen=strided", ""),
    ("aiter/attention:paged", f"{TABLE} softcap=5", ""),
    ("aiter/prefill:prefill", f"{CSR} page_size=1 softcap=5 dropout_p=0.5", ""),
    ("aiter/prefill:prefill", f"{CSR} page_size=1 alibi=true", "lse"),
]
WITH_SINKS = [
    ("aiter/attention:dense", f"{DENSE} {SINKS}"),
    ("aiter/attention:varlen", f"{PACKED} {SINKS}"),
    ("aiter/attention:paged", f"{TABLE} {SINKS}"),
    ("aiter/prefill:prefill", f"{CSR} page_size=16 {SINKS}"),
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
    kernel = loaded(f"aiter/fp8:{function}", architecture)
    assert kernel.choices.allowed["fp8"] == (fp8,)
    result = judge(kernel, f"{case} fp8={fp8} fp8_operands=qkv")
    assert result.status == "pass", result.message


def test_scales_by_page_follow_their_pages():
    case = f"{FP8} page_size=16 fp8=e4m3fnuz fp8_operands=qkv fp8_scale=page"
    result = tried(loaded("aiter/fp8:prefill"), case, "page-order")
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    ("place", "name", "change", "case"),
    [
        (
            "aiter/attention:dense",
            "flash_attn_func",
            lambda given: {"window_size": (*given["window_size"][:2], 0)},
            f"{DENSE} {SINKS}",
        ),
        (
            "aiter/attention:varlen",
            "flash_attn_varlen_func",
            lambda given: {"cu_seqlens_k_padded": None},
            f"{RAGGED} varlen=strided",
        ),
        (
            "aiter/prefill:prefill",
            "mha_batch_prefill_func",
            lambda given: {"sink_ptr": given["sink_ptr"] * given["softmax_scale"]},
            f"{CSR} page_size=16 {SINKS}",
        ),
        (
            "aiter/fp8:prefill",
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
        ("aiter/attention:dense", f"{DENSE} bias=normal bias_dims=qk alibi=true"),
        ("aiter/attention:varlen", f"{PACKED} softcap=5 alibi=true"),
        ("aiter/prefill:prefill", f"{CSR} softcap=5 alibi=true"),
    ],
)
def test_what_aiter_lacks_is_declined(place, case):
    assert judge(loaded(place), case).status == "declined"


@pytest.mark.parametrize(("page_size", "status"), [(1, "fail"), (16, "declined")])
def test_a_missing_kernel_is_excused_only_for_larger_pages(page_size, status):
    def missing(_):
        raise RuntimeError("invalid argument for batch_prefill")

    kernel = loaded("aiter/prefill:prefill", library=altered("mha_batch_prefill_func", missing))
    assert judge(kernel, f"{CSR} page_size={page_size}").status == status


@pytest.mark.parametrize(
    ("place", "setting", "message"),
    [
        ("aiter/fp8:dense", {"library": Earlier}, "no FP8 descales"),
        ("aiter/fp8:dense", {"architecture": "gfx90a"}, "no FP8 format"),
        ("aiter/attention:dense", {"environment": {"ENABLE_CK": "0"}}, "Triton"),
        ("aotriton/sdpa:varlen", {"environment": {"ATTNCHECK_AOTRITON_VERSION": "new"}}, "0.11b"),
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


@pytest.mark.parametrize("place", [*dict(WITH_SINKS), "aiter/fp8:dense", "aiter/fp8:prefill"])
def test_cases_can_be_drawn_within_the_claims(place):
    kernel = registry.resolve(loaded(place), CPU)
    cases = [*itertools.islice(drawn(kernel), 5)]
    assert [kernel.choices.refusal(each) for each in cases] == [None] * 5


@pytest.mark.parametrize(
    ("place", "more"),
    [("aiter/prefill:prefill", ""), ("aiter/fp8:prefill", "fp8=e4m3fnuz fp8_operands=qkv")],
)
@pytest.mark.parametrize(
    ("layout", "status"),
    [
        ("layout_k=transposed", "declined"),
        ("layout_v=broadcast_heads", "declined"),
        ("layout_k=fused", "pass"),
    ],
)
def test_strides_that_batch_prefill_refuses_are_declined(place, more, layout, status):
    assert judge(loaded(place), f"{FP8} page_size=16 {layout} {more}").status == status


def test_a_release_that_cannot_take_a_block_table_says_so():
    def generator(q, k, v, max_seqlen_q, block_table=None):
        raise UnboundLocalError("filter_fwd")

    faulty = type("Library", (Later,), {"cmdGenFunc_mha_varlen_fwd": generator})
    assert loaded("aiter/attention:NEEDS") == {}
    for library in (faulty, Earlier):
        assert "UnboundLocalError" in loaded("aiter/attention:NEEDS", library=library)["paged"]


@pytest.mark.parametrize(
    ("more", "status"),
    [
        ("", "declined"),
        ("window_left=0", "declined"),
        ("window_left=1", "pass"),
        ("dtype=fp16", "pass"),
    ],
)
def test_a_table_is_kept_from_the_assembly_kernels(more, status):
    case = TABLE.replace("head_dim=16", "head_dim=128")
    assert judge(loaded("aiter/attention:paged"), f"{case} {more}").status == status
