"""The Triton kernels through the harness: on a GPU if there is one, else in the interpreter."""

import pytest
import torch
from compiling import compiling
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import judge, tried

pytest.importorskip("triton")

import triton
import triton.language as tl
import triton_compile

from attncheck import Case, Unsupported, strategies
from attncheck.kernels import registry, tiled
from attncheck.kernels.triton import attention, hardware
from attncheck.suites.workers import devices

DEVICE = devices.available()[0]
# The interpreter's numpy warns of what a GPU does silently, such as -inf times 0 in a dead lane.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GQA = "heads_q=2 heads_kv=1 head_dim=24"
RAGGED = f"{GQA} seq_q=9,0,40 seq_k=70,5,0"
PAGED = f"{GQA} seq_k=70,0,33 page_size=8"
TRAINING = [
    "seq_q=130 seq_k=200 causal=true head_dim=8",
    "seq_q=140 seq_k=70 causal=true dtype=fp16 head_dim=72 value_dim=40",
    "seq_q=70 seq_k=140 causal=true align=top_left head_dim=187",
    "seq_q=330 window_left=70 window_right=3 sink_tokens=4 head_dim=8",
    "seq_q=20 seq_k=40 dtype=fp32 head_dim=256 sink_logits=true",
    f"{GQA} seq_q=3 seq_k=300 num_splits=3 sink_logits=true window_left=200 sink_tokens=2",
    f"{GQA} seq_q=40 mask=block bias=normal bias_dims=hk softcap=5 alibi=true",
    f"{GQA} seq_q=40 bias=lowest bias_dtype=fp32 causal=true",
    f"{GQA} batch=2 seq_q=20 dropout_p=0.3 sink_logits=true",
    f"{GQA} seq_q=20 scale=-0.3 causal=true",
    f"{GQA} seq_q=20 layout_q=fused layout_k=column_major layout_v=unaligned layout_do=sliced",
    f"{GQA} seq_q=20 shared_kv=true value_dim=16",
    f"{RAGGED} varlen=packed causal=true sink_logits=true",
    f"{RAGGED} varlen=padded bias=normal",
    f"{RAGGED} varlen=strided window_left=20",
]
INFERENCE = [
    f"{PAGED} seq_q=1 paging=block_table num_splits=2 sink_logits=true",
    f"{PAGED} seq_q=20,3,0 varlen=packed paging=csr page_layout=hnd causal=true",
    f"{PAGED} seq_q=3 paging=block_table mask=topk topk=40 causal=true num_splits=2",
    "heads_q=16 heads_kv=1 seq_q=1 seq_k=70 head_dim=576 value_dim=512 shared_kv=true paging=csr",
    "heads_q=18 heads_kv=1 seq_q=2 seq_k=70 head_dim=576 value_dim=512 mask=topk",
    # The combination that Composable Kernel got wrong.
    f"{GQA} seq_q=140,9 seq_k=140,70 varlen=packed paging=csr fp8=e4m3fn causal=true "
    "window_left=30 sink_tokens=4",
    f"{PAGED} seq_q=1 paging=csr fp8=e5m2 fp8_scale=page dtype=fp16",
    f"{PAGED} seq_q=20 paging=csr fp8=e4m3fn fp8_operands=qkv fp8_scale=page values=rising",
    # Pages whose descales lie far apart, so that weights which carry them underflow FP8.
    "heads_q=32 heads_kv=8 seq_q=65 causal=true window_left=2 paging=block_table page_size=2 "
    "fp8=e4m3fn fp8_operands=qkv fp8_scale=page layout_k=broadcast_heads values=outliers seed=135",
    f"{GQA} batch=2 seq_q=40 fp8=e4m3fnuz fp8_operands=qkv fp8_scale=head values=peaked",
]


@pytest.mark.slow
@pytest.mark.parametrize("case", TRAINING)
def test_forward_and_backward(case):
    result = judge("triton", case, DEVICE)
    assert (result.status, result.unchecked) == ("pass", {}), result.message
    assert {"out", "lse", "dq", "dk"} <= result.measurements.keys()


@pytest.mark.slow
@pytest.mark.parametrize("case", INFERENCE)
def test_forward_only(case):
    if Case.parse(case).fp8 not in ("none", *hardware.of(DEVICE).fp8_formats):
        pytest.skip("this GPU lacks the format")
    result = judge("triton", f"{case} grad=false", DEVICE)
    assert result.status == "pass", result.message


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU runs its own tiles")
@pytest.mark.parametrize("case", [TRAINING[0], TRAINING[3], TRAINING[-1]])
def test_hoppers_tiles_and_tensor_descriptors(case, monkeypatch):
    monkeypatch.setattr(hardware, "of", lambda device: hardware.Hardware("sm90", 132))
    assert judge("triton", case, DEVICE).status == "pass"


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data())
def test_drawn_cases(data):
    kernel = registry.resolve("triton", DEVICE)
    sizes = {"batch": range(1, 3), "heads_q": range(1, 4), "max_elements": 15_000}
    result = judge(kernel, data.draw(strategies.cases(claimed_by=kernel, **sizes)), DEVICE)
    assert not result.failed, result.message


def randn(*shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, torch.float16)


def out_and_gradients(q, k, v, **keywords):
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    out = attention(*leaves, **keywords)[0]
    return out, *torch.autograd.grad(out, leaves, randn(*out.shape, seed=9))


@pytest.mark.slow
@pytest.mark.parametrize("by_mask", [False, True])
def test_hidden_tiles_are_not_visited(by_mask):
    q, k, v = randn(1, 1, 8, 16), randn(1, 1, 512, 16, seed=1), randn(1, 1, 512, 16, seed=2)
    keywords = {"window": (20, 0), "sink_tokens": 2, "num_splits": 1}
    if by_mask:
        keywords = {"mask": torch.arange(512, device=DEVICE) % 500 < 3, "num_splits": 1}
    clean = out_and_gradients(q, k, v, **keywords)
    k[:, :, 128:384] = v[:, :, 128:384] = torch.nan  # a visit would give 0 times NaN
    assert all(map(torch.equal, clean, out_and_gradients(q, k, v, **keywords)))


@pytest.mark.slow
def test_dropout_follows_its_seed_and_differs_between_heads():
    q, v = randn(2, 2, 16, 16) * 0, torch.eye(16).to(DEVICE, torch.float16).expand(2, 2, 16, 16)
    first, again, other = (attention(q, q, v, dropout_p=0.5, seed=n)[0] for n in (1, 1, 2**40 + 1))
    assert torch.equal(first, again)
    masks = torch.cat([first, other]).flatten(0, 1).flatten(1) != 0
    agreement = (masks[:, None] == masks).float().mean(2) - torch.eye(8, device=DEVICE) / 2
    assert (agreement - 0.5).abs().max() < 0.15


def test_keys_are_split_unasked_only_where_it_fills_the_gpu(monkeypatch):
    from attncheck.kernels.triton import launch

    launched = []
    monkeypatch.setattr(hardware, "of", lambda device: hardware.Hardware("sm80", 100))
    monkeypatch.setattr(launch, "run", lambda kernel, programs, *_: launched.append(programs))
    for batch in (1, 200):
        k = randn(1, 1, 4096, 8).expand(batch, -1, -1, -1)
        attention(k[:, :, :1], k, k)
    assert launched == [8, 1, 200]


def test_forward_only_features_refuse_a_backward_pass():
    result = judge("triton", "seq_q=1 seq_k=9 head_dim=8 paging=csr", DEVICE)
    assert result.status == "pass"
    assert "forward only" in result.unchecked["gradients"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda x: {"k": x[..., :8]}, "same head dim"),
        (lambda x: {"v": x[:, :, :3]}, "may differ only in their last dim"),
        (lambda x: {"q": x[:, :1]}, "multiple of k's"),
        (lambda x: {"q": x[0]}, r"q must be \(batch, heads, tokens, dim\)"),
        (lambda x: {"q": x.expand(2, -1, -1, -1)}, "same number of sequences"),
        (lambda x: {"q": x.float()}, "must all be"),
        (lambda x: {"bias": x[0, 0, :, :3]}, "does not broadcast"),
        (lambda x: {"mask": x[0, 0, :, :4]}, "mask must be bool"),
        (lambda x: {"sink_logits": x[0, 0, 0]}, r"must have shape \(2,\)"),
        (lambda x: {"bias": x[0, 0, :, :4] > 0}, "pass a bool one as mask"),
        (lambda x: {"kv_indices": x[0, 0, 0].int()}, "go together"),
        (lambda x: {"window": (-1, -1)}, "None is unbounded"),
        (lambda x: {"k_descale": x[0, 0, 0, 0]}, "descales are for FP8"),
        (lambda x: {"block_table": x[0, 0].int()}, "with seqlens_k"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(changes, message):
    x = randn(1, 2, 4, 16)
    with pytest.raises(ValueError, match=message):
        attention(**{"q": x, "k": x, "v": x} | changes(x))


def int32(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def test_a_mask_must_reach_the_last_paged_key():
    q, pool = randn(1, 1, 1, 8), randn(2, 4, 1, 8)
    paged = {"block_table": int32([0, 1]), "mask": int32(*[1] * 6).bool()}
    assert attention(q, pool, pool, seqlens_k=int32(6), **paged)[0].isfinite().all()
    with pytest.raises(ValueError, match="does not broadcast"):
        attention(q, pool, pool, seqlens_k=int32(7), **paged)


def test_seqlens_shorten_packed_sequences():
    q, k = randn(2, 1, 8), randn(9, 1, 8, seed=1)
    used = {"cu_seqlens_k": int32(0, 9), "seqlens_k": int32(4)}
    short = attention(q, k[:4], k[:4], cu_seqlens_q=int32(0, 2), cu_seqlens_k=int32(0, 4))[0]
    assert torch.equal(attention(q, k, k, cu_seqlens_q=int32(0, 2), **used)[0], short)


@pytest.mark.parametrize("function", [attention, tiled.attention], ids=["triton", "tiled"])
def test_a_mask_that_changes_before_backward_is_noticed(function):
    q, mask = randn(1, 1, 4, 8).requires_grad_(), int32(1, 0, 1, 1).bool()
    with torch.inference_mode():
        function(q, q, q)
    out = function(q, q, q, mask=mask)[0]
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.slow
def test_a_dout_that_is_broadcast_along_the_tokens():
    q = randn(1, 2, 150, 64).requires_grad_()
    out, dout = attention(q, q, q)[0], randn(1, 2, 1, 64, seed=1).expand_as(q)
    broadcast, dense = (
        torch.autograd.grad(out, q, each, retain_graph=True)[0]
        for each in (dout, dout.contiguous())
    )
    assert torch.equal(broadcast, dense)


def test_dims_past_the_limit_are_declined():
    with pytest.raises(Unsupported, match="end at 576"):
        attention(*[randn(1, 1, 1, 640)] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{}, {"softcap": 9.0}])
def test_gradients_repeat_bit_for_bit(keywords):
    tensors = randn(2, 8, 1000, 128), randn(2, 2, 1000, 128, seed=1), randn(2, 2, 1000, 128, seed=2)
    first, second = (out_and_gradients(*tensors, causal=True, **keywords) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{}, {"softcap": 9.0}])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(axis, keywords):
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB")
    x = randn(2, 2, 33, 64)
    strides = list(x.stride())
    strides[axis] = 2**32 // (x.shape[axis] - 1) + 2**16
    far = x.new_empty(2**32 + 2**22).as_strided(x.shape, strides).copy_(x)
    results = (out_and_gradients(each, each, each, **keywords) for each in (x, far))
    assert all(map(torch.equal, *results))


@pytest.mark.slow
@pytest.mark.parametrize("target", triton_compile.TARGETS)
def test_each_kernel_compiles_and_fits(target):
    built = {line.split()[1] for line in compiling("triton_compile.py", target).splitlines()}
    assert built == {"attend", "merge_splits", "along_keys", "along_queries", "write_rows"}


@pytest.mark.slow
def test_sizes_strides_and_windows_share_one_variant():
    cases = [
        "seq_q=64 head_dim=128",
        "seq_q=17 seq_k=1 head_dim=72 value_dim=8 causal=true layout_k=sliced",
        "batch=3 heads_q=32 heads_kv=2 seq_q=33 head_dim=99 window_left=1 layout_q=broadcast_heads",
        "seq_q=5,48 varlen=strided head_dim=128 sink_logits=true layout_v=unaligned",
    ]
    code = f"import triton_compile as t; print(len(list(t.build('sm90', {cases}))))"
    assert compiling("-c", code) == "3\n"  # forward, and the two of backward


@pytest.mark.parametrize("case", ["seq_q=20 seq_k=70 causal=true", f"{RAGGED} varlen=packed"])
def test_the_gradient_of_lse(case):
    result = tried("triton", case, "lse-gradient", device=DEVICE)
    assert (result.status, result.trials) == ("pass", ("lse-gradient",))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "trials"),
    [
        (f"{RAGGED} varlen=packed causal=true sink_logits=true", "tokens nan sequences max-seqlen"),
        (f"{RAGGED} varlen=padded bias=normal bias_dims=bh", "tokens sequences"),
        (f"{PAGED} seq_q=1 paging=block_table num_splits=3", "sequences pages max-seqlen"),
        (f"{PAGED} seq_q=2,1,0 varlen=strided paging=csr", "tokens sequences pages max-seqlen"),
    ],
)
def test_spare_room(case, trials):
    result = tried("triton", case, "spare-room", device=DEVICE)
    assert result.status == "pass", result.message
    assert [each.partition(":")[2] for each in result.trials] == trials.split()


@pytest.mark.slow
def test_masks_may_be_spread():
    case = f"{GQA} batch=2 seq_q=3 seq_k=9 mask=random bias=normal bias_dtype=fp32"
    result = tried("triton", case, "offsets:masks-31", device=DEVICE)
    assert (result.status, result.trials) == ("pass", ("offsets:masks-31",))


@triton.jit
def _copy_heads(source, target, stride: tl.int64, size: tl.constexpr):
    head, at = tl.program_id(0), tl.arange(0, size)
    tl.store(target + head * size + at, tl.load(source + head * stride + at))


@pytest.mark.slow
def test_offsets_do_not_fail_a_kernel_for_the_interpreters_integers():
    def widened(q, k, v):
        packed = q.new_empty(q.shape)
        _copy_heads[(q.shape[1],)](q, packed, q.stride(1), q.shape[2] * q.shape[3])
        return tiled.attention(packed, k, v)

    case = "dtype=fp16 heads_q=4 seq_q=4 head_dim=32 grad=false"
    result = tried(widened, case, "offsets:heads-31", device=DEVICE)
    assert result.status == "pass", result.message
    assert ("offsets" in result.unchecked) != ("offsets:heads-31" in result.trials)
