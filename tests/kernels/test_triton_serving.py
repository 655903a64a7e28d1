"""The Triton kernels' serving features: on a GPU if there is one, else in the interpreter."""

import pytest
import torch
from compiling import compiling
from judging import judge, tried

pytest.importorskip("triton")

from attncheck import Case, Unsupported
from attncheck.kernels import registry
from attncheck.kernels.triton import attention, hardware, launch
from attncheck.suites.workers import devices

DEVICE = devices.available()[0]
# The interpreter's numpy warns of what a GPU does silently, such as -inf times 0 in a dead lane.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GQA = "heads_q=2 heads_kv=1 head_dim=24"
RAGGED = "heads_q=4 heads_kv=2 head_dim=24 seq_q=9,0,20 seq_k=70,5,20"
INT8, FP8 = "quantised=kv:int8:1xall", "quantised=kv:e4m3fn:1xall"
ALL_MASKS = "attention_chunk=48 bidirectional_ranges=spans tree_mask=deep block_mask=random"
MASKED = [
    "head_dim=8 seq_q=130 seq_k=200 attention_chunk=70 sink_tokens=80 window_left=5",
    "head_dim=8 seq_q=140 seq_k=50 attention_chunk=17 num_splits=2",
    "head_dim=8 seq_q=200 causal=true bidirectional_ranges=prefix",
    f"{GQA} seq_q=70 seq_k=140 causal=true window_left=3 bidirectional_ranges=spans dtype=fp16",
    f"{GQA} seq_q=40 seq_k=90 tree_mask=random causal=true align=top_left bias=normal",
    f"{GQA} batch=2 seq_q=40 seq_k=70 block_mask=random block_rows=7 block_keys=5 dropout_p=0.2",
    f"{GQA} seq_q=20 seq_k=40 dtype=fp32 causal=true {ALL_MASKS} block_rows=4 block_keys=4",
    *(
        f"{RAGGED} varlen={each} causal=true {ALL_MASKS} block_rows=8 block_keys=16 softcap=9"
        for each in ("packed", "padded", "strided")
    ),
]
FORWARD_ONLY = [
    f"{RAGGED} varlen=packed paging=csr causal=true {ALL_MASKS} block_keys=4 fp8=e4m3fn",
    f"{GQA} seq_q=5 seq_k=70 mask=topk topk=40 causal=true {ALL_MASKS} block_keys=4",
    f"{GQA} seq_q=3 seq_k=40 append=true rotary=half layout_k=unaligned layout_v=column_major",
    f"{GQA} seq_q=3 seq_k=40 rotary=interleaved rotary_dtype=input align=top_left",
    "seq_q=3 seq_k=40 head_dim=150 value_dim=70 append=true rotary=half rotary_dim=140 dtype=fp32",
    f"{RAGGED} varlen=strided append=true rotary=interleaved rotary_dim=6 align=top_left",
    f"{GQA} seq_q=3 seq_k=40,0,2 paging=block_table page_size=2 append=true rotary=half",
    f"{RAGGED} varlen=packed paging=csr append=true rotary=half fp8=e4m3fn fp8_scale=page",
    f"{RAGGED} varlen=padded append=true fp8=e5m2 fp8_operands=qkv fp8_scale=head",
    f"{RAGGED} varlen=packed {INT8} append=true rotary=half dtype=fp16 values=outliers",
    f"{RAGGED} varlen=padded {FP8} append=true causal=true",
    f"{RAGGED} varlen=packed paging=block_table {INT8} causal=true",
    f"{RAGGED} varlen=strided paging=csr page_layout=hnd {FP8} append=true num_splits=2",
    f"{GQA} seq_q=1 seq_k=140,3 paging=csr page_size=8 {INT8} append=true rotary=half",
    f"heads_q=4 heads_kv=1 seq_q=1 seq_k=40 head_dim=576 value_dim=512 shared_kv=true {INT8} "
    "paging=csr append=true",
]


def skip_unless_claimed(case):
    if registry.resolve("triton", DEVICE).choices.refusal(Case.parse(case)):
        pytest.skip("this GPU lacks the format")


@pytest.mark.slow
@pytest.mark.parametrize("case", MASKED)
def test_masks_forward_and_backward(case):
    result = judge("triton", case, DEVICE)
    assert (result.status, result.unchecked) == ("pass", {}), result.message
    assert {"out", "lse", "dq", "dk", "dv"} <= result.measurements.keys()


@pytest.mark.slow
@pytest.mark.parametrize("case", FORWARD_ONLY)
def test_forward_only(case):
    skip_unless_claimed(case)
    result = judge("triton", f"{case} grad=false", DEVICE)
    assert result.status == "pass", result.message
    assert ("k_cache" in result.measurements) == ("append" in case)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        f"{GQA} seq_q=3,5 seq_k=9,20 varlen=packed causal=true {ALL_MASKS} block_keys=2",
        f"{GQA} seq_q=2 seq_k=9,0 paging=block_table page_size=4 append=true rotary=half {INT8}",
        f"{GQA} seq_q=2,1 seq_k=9,4 varlen=padded append=true rotary=interleaved {INT8}",
    ],
)
def test_trials(case):
    names = "spare-room", "padding", "hidden-keys", "views", "guards", "inputs"
    result = tried("triton", case, *names, device=DEVICE)
    assert result.status == "pass", result.message


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        f"seq_q=700 seq_k=1500 causal=true window_left=99 {ALL_MASKS}",
        "seq_q=300,1,64 seq_k=900,2000,64 varlen=packed block_mask=sparse block_rows=48",
        f"seq_q=1 seq_k=4097,0,513 paging=block_table append=true rotary=half {INT8}",
        f"seq_q=1 seq_k=4097,9,513 paging=csr append=true rotary=interleaved {FP8} dtype=fp16",
        f"seq_q=300,1 seq_k=900,77 varlen=packed paging=csr causal=true append=true {INT8}",
        "seq_q=4 seq_k=999,4 paging=csr append=true rotary=half fp8=e4m3fn tree_mask=random",
    ],
)
def test_servers_shapes_with_every_trial(case):
    case = f"heads_q=8 heads_kv=2 head_dim=128 {case}"
    skip_unless_claimed(case)
    result = tried("triton", case, device=DEVICE)
    assert result.status == "pass", result.message


def randn(*shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, torch.float16)


def int32(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def out_and_gradients(q, k, v, **keywords):
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    out = attention(*leaves, num_splits=1, **keywords)[0]
    return out, *torch.autograd.grad(out, leaves, randn(*out.shape, seed=9))


@pytest.mark.slow
@pytest.mark.parametrize("by_blocks", [False, True])
def test_hidden_tiles_are_not_visited(by_blocks):
    q, k, v = randn(1, 1, 8, 16), randn(1, 1, 256, 16, seed=1), randn(1, 1, 256, 16, seed=2)
    keywords = {"attention_chunk": 100}
    if by_blocks:
        keywords = {"block_mask": int32(1, 0, 0, 1).bool(), "block_shape": (8, 64)}
    clean = out_and_gradients(q, k, v, **keywords)
    k[:, :, 64:192] = v[:, :, 64:192] = torch.nan  # a visit would give 0 times NaN
    assert all(map(torch.equal, clean, out_and_gradients(q, k, v, **keywords)))


@pytest.mark.slow
def test_ranges_may_overlap_come_in_any_order_and_pass_the_ends():
    q, k, v = (randn(1, 1, 150, 8, seed=n) for n in range(3))
    ranges = [(120, 2**31 - 1), (60, 130), (9, 3), (-(2**31), 40), (70, 75)]
    j = torch.arange(150, device=DEVICE)
    mask = (j <= j[:, None]) & (j >= j[:, None] - 2)
    for first, last in ranges:
        holds = (first <= j) & (j <= last)
        mask |= holds & holds[:, None]
    band = {"causal": True, "window": (2, None)}
    by_ranges = out_and_gradients(q, k, v, bidirectional_ranges=int32(ranges), **band)
    torch.testing.assert_close(by_ranges, out_and_gradients(q, k, v, mask=mask))


def test_appended_codes_round_to_even_and_saturate():
    new = torch.tensor([0.25, 0.75, -1.25, 1.3, 63.7, 64, -64.3, -1e4]).to(randn(1, 1, 1, 8))
    k, v = ones(2, 1, 1, 2, 8, dtype=torch.int8)
    scales = {"k_scales": ones(1, 1, 2, 1) / 2, "v_scales": ones(1, 1, 2, 1) * 1e4}
    new = new.view(1, 1, 1, 8)
    attention(new, k, v, k_new=new, v_new=new, **scales)
    assert k[0, 0].tolist() == [[1] * 8, [0, 2, -2, 3, 127, 127, -128, -128]]
    assert v[0, 0].tolist() == [[1] * 8, [0] * 7 + [-1]]


def test_a_position_past_the_tables_gives_nan():
    q, k, table = randn(2, 1, 1, 8), randn(2, 1, 9, 8, seed=1), ones(4, 4)
    out = attention(q, k, k, seqlens_k=int32(4, 5), rotary_cos=table, rotary_sin=table)[0]
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


@pytest.mark.parametrize("feature", ["append", "rotary", "scales"])
def test_forward_only_features_refuse_a_backward_pass(feature):
    q, (k, v), table = randn(1, 1, 2, 8), randn(2, 1, 1, 4, 8), ones(4, 4)
    keywords = {
        "append": {"k_new": q.clone(), "v_new": q.clone()},
        "rotary": {"rotary_cos": table, "rotary_sin": table},
        "scales": dict.fromkeys(("k_scales", "v_scales"), ones(1, 1, 4, 1)),
    }[feature]
    k, v = (k.char(), v.char()) if feature == "scales" else (k, v)
    out = attention(q.requires_grad_(), k, v, **keywords)[0]
    with pytest.raises(Unsupported, match="forward only"):
        out.sum().backward()


def test_an_append_before_an_earlier_calls_backward_is_noticed():
    q, k, v = (randn(1, 1, 2, 8, seed=n) for n in range(3))
    out = attention(q.clone().requires_grad_(), k, v)[0]
    attention(q, k, v, k_new=q, v_new=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def codes(x, **more):
    return {"k": x.char(), "v": x.char(), "k_scales": ones(1, 2, 4, 1)} | more


def tables(*shape, dtype=torch.float32):
    return dict.fromkeys(("rotary_cos", "rotary_sin"), ones(*shape, dtype=dtype))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda x: {"attention_chunk": 0}, "at least 1, or None"),
        (lambda x: {"attention_chunk": 2.5}, "must be an integer"),
        (lambda x: {"bidirectional_ranges": int32([[0, 1, 2]])}, r"\(batch, ranges, 2\)"),
        (lambda x: {"bidirectional_ranges": ones(1, 1, 2)}, "must be integers"),
        (lambda x: {"bidirectional_ranges": [[0, 1]]}, "must be a tensor"),
        (lambda x: {"tree_mask": ones(1, 4, 4)}, "tree_mask must be bool"),
        (lambda x: {"tree_mask": ones(1, 3, 3).bool()}, "does not broadcast"),
        (lambda x: {"block_mask": ones(2, 2).bool()}, "go together"),
        (lambda x: {"block_mask": ones(2, 2).bool(), "block_shape": 2}, r"\(queries, keys\)"),
        (lambda x: {"block_mask": ones(2, 2).bool(), "block_shape": (2, 0)}, "at least 1"),
        (lambda x: {"block_mask": ones(2, 2).bool(), "block_shape": (2, 1)}, "not broadcast"),
        (lambda x: {"k_scales": ones(1, 2, 4, 1)}, "for INT8 or FP8"),
        (codes, "unless v is a view of k"),
        (lambda x: codes(x, v_scales=ones(1, 2, 4)), r"must have shape \(1, 2, 4, 1\)"),
        (lambda x: codes(x, v_scales=x[..., :1]), "must be float32"),
        (lambda x: codes(x, k_descale=ones(1)), "not both"),
        (lambda x: {"v_new": None}, "k_new and v_new go together"),
        (lambda x: {"k_new": x[:, :, :3]}, r"k_new must have shape \(1, 2, 4, 16\)"),
        (lambda x: {"v_new": x.float()}, "v_new must have q's dtype"),
        (lambda x: {"v": x[:, :1].expand_as(x)}, "cannot be broadcast"),
        (lambda x: {"rotary_cos": ones(4, 8)}, "go together"),
        (lambda x: tables(4, 9), "1 to 8 pairs"),
        (lambda x: tables(3, 8), "need 4 positions"),
        (lambda x: tables(4, 8, dtype=torch.bfloat16), "both be float32"),
        (lambda x: tables(4, 8) | {"rotary_sin": ones(4, 4)}, "rotary_sin must have shape"),
        (lambda x: {"alibi_slopes": ones(3)}, "alibi_slopes must have shape"),
    ],
)
def test_bad_arguments_are_refused_before_the_cache_is_written(changes, message, monkeypatch):
    monkeypatch.setattr(launch, "run", lambda *_: pytest.fail("it launched a kernel"))
    x = randn(1, 2, 4, 16)
    with pytest.raises(ValueError, match=message):
        attention(**dict.fromkeys(("q", "k", "v", "k_new", "v_new"), x) | changes(x))


def test_int8_needs_scales_and_a_q_of_16_bits():
    x = randn(1, 2, 4, 16)
    with pytest.raises(Unsupported, match="need k_scales"):
        attention(x, x.char(), x.char())
    with pytest.raises(Unsupported, match="q of 16 bits"):
        attention(x.float(), **codes(x))


def test_a_gpu_without_e4m3fn_claims_only_int8(monkeypatch):
    monkeypatch.setattr(hardware, "of", lambda device: hardware.Hardware("gfx942", 1))
    choices = registry.resolve("triton", DEVICE).choices
    assert set(choices.allowed["quantised"]) == {"none", "kv:int8:1xall"}


@pytest.mark.slow
def test_masks_share_their_variants_and_so_do_appends():
    masks = [
        "seq_q=64 attention_chunk=1",
        "seq_q=1 seq_k=48 causal=true bidirectional_ranges=prefix softcap=9",
        "seq_q=5,48 varlen=strided tree_mask=deep block_mask=sparse block_rows=1 block_keys=16",
    ]
    appends = [
        "seq_q=1 seq_k=16 attention_chunk=9 append=true layout_k=unaligned layout_v=column_major",
        "seq_q=7 seq_k=9 attention_chunk=9 append=true rotary=half head_dim=8 paging=csr",
    ]
    code = f"import triton_compile as t; print(len(list(t.build('sm90', {masks + appends}))))"
    assert compiling("-c", code) == "4\n"  # forward, the two of backward, and the one that writes


def decode_step(batch=4, pages=8):
    """Return the arguments of a paged step with append and RoPE."""
    q, k_new, v_new = (randn(batch, heads, 1, 64, seed=n) for n, heads in enumerate((8, 2, 2)))
    k, v = randn(2, batch * pages, 16, 2, 64, seed=3)
    angles = randn(pages * 16, 32, seed=4).float()
    table = torch.arange(batch * pages, device=DEVICE).int().view(batch, pages)
    keywords = {"block_table": table, "seqlens_k": int32(*[17] * batch)}
    keywords |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    return {"q": q, "k": k, "v": v, "k_new": k_new, "v_new": v_new} | keywords


@pytest.mark.gpu
def test_a_captured_step_follows_the_lengths():
    eager, captured = decode_step(), decode_step()
    attention(**decode_step())  # it compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(**captured)[0]
    for lengths in ([1, 16, 17, 128], [2, 17, 0, 5]):
        for each in (eager, captured):
            each["seqlens_k"].copy_(int32(*lengths))
        graph.replay()
        assert torch.equal(out, attention(**eager)[0])
        assert all(torch.equal(eager[name], captured[name]) for name in "kv")


@pytest.mark.gpu
def test_an_append_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB")
    near, far = decode_step(1, 2), decode_step(1, 2)
    k = near["k"]
    far["k"] = k.new_empty(2**32 + 2**22).as_strided(k.shape, (2**32, *k.stride()[1:])).copy_(k)
    assert torch.equal(attention(**near)[0], attention(**far)[0])
    assert torch.equal(near["k"], far["k"])
