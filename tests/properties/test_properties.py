"""Each trial accepts a sound kernel, and rejects a broken one that the values alone let through."""

import dataclasses
import itertools

import pytest
import torch
from judging import CPU, drawn, judge, tiled_with, tried

import attncheck
from attncheck.kernels import faults, tiled
from attncheck.kernels.sound import SOUND
from attncheck.properties.check import Setup, check_case
from attncheck.properties.operators import delta_rule
from attncheck.properties.selection import PROPERTIES, TrialSelection, property_of
from attncheck.properties.trials import TRIALS, serving

DENSE = "batch=2 heads_q=4 heads_kv=2 seq_q=9 seq_k=40 head_dim=32"
PAGED = "heads_q=2 seq_q=3 seq_k=30,5,17 head_dim=32 paging=block_table page_size=8"
RAGGED = "heads_q=2 seq_q=9,0,20 seq_k=30,5,27 head_dim=32"
DROPOUT = "batch=2 heads_q=4 heads_kv=2 seq_q=24 seq_k=130 dropout_p=0.17"
TALL = "batch=4 heads_q=4 seq_q=2 seq_k=520 head_dim=32 causal=true"


def doubled_when(condition):
    return tiled_with(lambda given: {"scale": given["scale"] * (1 + bool(condition(given)))})


def mixing(axis):
    """A millionth of the neighbour's values leaks in, and more when they are large."""

    def change(given):
        v = given["v"]
        return {"v": v + (v.roll(1, axis).detach() / 64) ** 3}

    return tiled_with(change)


def additive_mask(given):
    hidden = torch.ones(given["q"].shape[2], given["k"].shape[2]).triu(32)
    return {"causal": False, "bias": (hidden * -1e4)[None, None]}


def pages_in_order(given):
    """It assumes that the pages of the first case it saw are where they were."""
    return {"block_table": TABLES.setdefault(given["k"].shape, given["block_table"])}


def shares_a_page(given):
    return len(given["block_table"][:, 0].unique()) < len(given["block_table"])


def is_a_view(name):
    return lambda given: not given[name].is_contiguous()


def needs_one_gradient(given):
    return sum(given[name].requires_grad for name in "qkv") == 1


@attncheck.kernel
def drops_with_a_short_row_stride(q, k, v, *, dropout_p, seed):
    rows, keys = q.shape[2], k.shape[2]
    draws = torch.rand(*q.shape[:2], rows**2 + keys, generator=torch.Generator().manual_seed(seed))
    keep = draws[..., torch.arange(rows)[:, None] * rows + torch.arange(keys)] >= dropout_p
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    weights = (q.float() @ k.mT * q.shape[3] ** -0.5).softmax(-1)
    return (weights * keep / (1 - dropout_p) @ v).to(q.dtype)


TABLES = {}
BROKEN = [
    ("dropout:positions", faults.dropout_same_for_each_head, DROPOUT, "heads 1 apart"),
    ("dropout:positions", faults.dropout_same_for_each_batch, DROPOUT, "sequences 1 apart"),
    ("dropout:positions", faults.dropout_same_for_each_tile, DROPOUT, "keys 64 apart"),
    ("dropout:seed", faults.dropout_ignores_seed, DROPOUT, "seeds 0 and 1"),
    ("hidden-keys", tiled_with(additive_mask), f"{DENSE} causal=true values=sharp", "not see"),
    ("other-sequences:batch", mixing(0), DENSE, "other sequences"),
    ("other-sequences:heads", mixing(1), DENSE, "other KV heads"),
    ("page-order:order", tiled_with(pages_in_order), PAGED, "other pages"),
    ("page-order:size", doubled_when(lambda x: x["k"].shape[1] != 8), PAGED, "page_size="),
    ("dropout:high-seed", tiled_with(lambda x: {"seed": x["seed"] % 2**16}), DROPOUT, "16777216"),
    ("dropout:positions", drops_with_a_short_row_stride, DROPOUT, "at keys 24 earlier"),
    ("page-order:shared", doubled_when(shares_a_page), PAGED, "shared a page"),
    ("views:masks", doubled_when(is_a_view("bias")), f"{DENSE} bias=normal", "bias sliced"),
    ("views:table", doubled_when(is_a_view("block_table")), PAGED, "block_table sliced"),
    ("views:wide-table", doubled_when(lambda x: x["block_table"].shape[1] > 4), PAGED, "spare"),
    ("one-gradient", doubled_when(needs_one_gradient), DENSE, "required a gradient"),
    ("inference", doubled_when(lambda x: not x["q"].requires_grad), DENSE, "no input required"),
    ("splits", doubled_when(lambda x: x["num_splits"] > 1), DENSE, "num_splits="),
    (
        "decode:last",
        doubled_when(lambda x: x["q"].shape[2] == 1),
        f"{DENSE} causal=true window_left=4",
        "decoding",
    ),
    ("decode:first", faults.one_query_skips_mask, f"{DENSE} causal=true align=top_left", "first"),
    ("packing:alone", doubled_when(lambda x: len(x["q"]) == 1), DENSE, "of its own"),
    ("packing:varlen", doubled_when(lambda x: x["seqlens_q"] is not None), DENSE, "varlen="),
    ("packing:paging", doubled_when(lambda x: x["block_table"] is None), PAGED, "paging="),
    ("merge", doubled_when(lambda x: x["k"].shape[2] == 20), f"{DENSE} causal=true", "by LSE"),
    ("padding", faults.page_tail_leaks, PAGED, "page tails"),
    ("padding", faults.padding_leaks_into_dq, "seq_q=4 seq_k=9,5 varlen=padded", "padding"),
    ("guards", faults.reads_past_row_end, "seq_q=5 head_dim=40", "between its rows"),
    ("guards", faults.reads_past_sink_logits, "heads_q=3 seq_q=5 sink_logits=true", "after each"),
    ("guards", faults.writes_beside_query, "seq_q=5", "beside its input q"),
    ("guards", faults.writes_past_output, "seq_q=5", "bytes 0 to 127 after a bfloat16"),
    ("inputs", faults.masks_bias_in_place, "seq_q=5 causal=true bias=normal", "its input bias"),
    ("inputs", faults.clears_page_tails, PAGED, "its input v"),
    ("repeat", faults.dq_added_with_atomics, "dtype=fp16 seq_k=300", "other bits in dq"),
    ("stale:scale", faults.plan_misses_scale, DENSE, "scale=0.3"),
    ("stale:window-left", faults.plan_misses_window, f"{DENSE} window_left=2", "window_left=13"),
    ("stale:lengths", faults.plan_misses_lengths, "seq_q=4 seq_k=9,5 varlen=padded", "seq_k=5,9"),
    ("stale:layout-k", faults.plan_misses_strides, DENSE, "layout_k=transposed"),
    ("stale:contents", faults.keys_cached_by_address, DENSE, "refilled"),
    ("stale:seed", faults.lse_kept_in_workspace, DENSE, "came between"),
    ("stale:causal", faults.output_buffer_reused, f"{DENSE} grad=false", "came between"),
    ("offsets:batch-31", faults.batch_offset_int32, TALL, "2^31"),
    ("offsets:heads-32", faults.head_offset_uint32, TALL, "2^32"),
    ("offsets:tokens-31", faults.token_offset_int32_in_backward, TALL, "dq"),
    ("offsets:pages-31", faults.page_offset_int32, PAGED, "page numbers from"),
    ("offsets:pages-32", faults.page_offset_uint32, PAGED, "page numbers from"),
    ("offsets:heads-31", faults.output_offset_int32, DENSE, "2^31"),
    (
        "offsets:masks-16",
        doubled_when(lambda x: x["mask"].stride(0) > 2**15),
        f"{DENSE} mask=block",
        "2^16",
    ),
    ("offsets:masks-31", faults.mask_row_offset_int32, f"{DENSE} mask=random", "seq_q=258"),
    ("offsets:masks-32", faults.bias_head_offset_uint32, f"{DENSE} bias=normal", "2^32"),
    ("offsets:table-16", faults.table_row_offset_int16, PAGED, "2^16"),
    (
        "offsets:results-16",
        doubled_when(lambda x: x["q"].numel() > 2**16),
        "seq_k=9 seq_q=128",
        "9 copies",
    ),
    (
        "spare-room:tokens",
        faults.one_sequence_fills_the_buffer,
        "seq_q=5 varlen=packed",
        "in k and v",
    ),
    ("spare-room:nan", faults.spare_queries_reach_dk, f"{RAGGED} varlen=packed", "NaN in"),
    ("spare-room:sequences", doubled_when(lambda x: len(x["q"]) > 3), PAGED, "spare sequence"),
    ("spare-room:pages", faults.last_pages_run_to_the_end, f"{DENSE} paging=csr", "kv_indices"),
    (
        "spare-room:max-seqlen",
        faults.lengths_taken_from_max_seqlen,
        f"{DENSE} paging=block_table",
        "too high",
    ),
]


@pytest.mark.parametrize(("trial", "kernel", "case", "says"), BROKEN, ids=[x[0] for x in BROKEN])
def test_a_trial_rejects_what_the_values_let_through(trial, kernel, case, says):
    assert judge(kernel, case).status == "pass"
    failure = tried(kernel, case, trial)
    assert (failure.status, failure.trial) == ("fail", trial)
    assert says in failure.message
    sound = tried("tiled", case, trial)
    assert (sound.status, sound.trials) == ("pass", (trial,))


@pytest.mark.slow
def test_every_trial_can_be_made_and_accepts_tiled(device):
    cases = [
        f"{TALL} sink_logits=true bias=normal",
        f"{PAGED} fp8=e4m3fnuz fp8_scale=page window_left=3 sink_tokens=2",
        f"{PAGED} shared_kv=true value_dim=16 page_layout=hnd",
        f"{RAGGED} varlen=strided mask=topk topk=4",
        f"{RAGGED} varlen=padded causal=true align=top_left layout_k=fused",
        "heads_q=2 seq_q=12 head_dim=8 dropout_p=0.5",
        "seq_q=2,1,0,2 seq_k=9,5,3,1 head_dim=8 varlen=packed paging=block_table",
        "seq_q=128 seq_k=9",
    ]
    results = [tried("tiled", case, device=device) for case in cases]
    assert [each.message for each in results] == [""] * len(cases)
    made = {trial for each in results for trial in each.trials}
    rare = {"graphs", "offsets:results-31", "offsets:results-32", *serving.TRIALS}
    assert {*TRIALS} - made <= {*rare, *(x for x in TRIALS if "32" in x and device != CPU)}
    assert {*map(property_of, TRIALS | delta_rule.TRIALS), "inputs", "autotune"} == {*PROPERTIES}


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in SOUND if SOUND[x].op == "attention"])
def test_sound_kernels_hold_every_property(name):
    kernel, selection = SOUND[name], TrialSelection(most=4)
    widest = max(64, min(kernel.choices.allowed["head_dim"]))
    small = (x for x in drawn(kernel, 3, "stress") if x.scores < 3000 and x.head_dim <= widest)
    results = [
        check_case(Setup(kernel, CPU), case, selection) for case in itertools.islice(small, 8)
    ]
    assert [each.message for each in results if each.failed] == []
    assert len({trial for each in results for trial in each.trials}) > 5


def blind_to(key, *, in_forward=True):
    def attention(q, k, v, *, causal, k_descale=None, v_descale=None):
        mask = (torch.arange(k.shape[2]) != key)[None, None, None]
        options = {"causal": causal, "k_descale": k_descale, "v_descale": v_descale}
        blind = tiled.attention(q, k, v, mask=mask, **options)[0]
        if in_forward:
            return blind
        right = tiled.attention(q.detach(), k, v, **options)[0]
        only_dq = tiled.attention(q, k.detach(), v.detach(), mask=mask, **options)[0]
        return right + (only_dq - only_dq.detach())

    return attncheck.kernel(attention, accepts={"fp8": ["none", "e4m3fn"]})


@pytest.mark.slow
@pytest.mark.parametrize("fp8", ["none", "e4m3fn"])
def test_one_key_among_128k_is_named(fp8):
    case = f"seq_q=1 seq_k=131072 head_dim=32 values=flat grad=false fp8={fp8}"
    failure = tried(blind_to(7_777), case, "mask")
    assert failure.trial == "mask:out"
    assert "query 0 misses key 7777." in failure.message
    assert failure.key_map.cells == "#" * 32 + "-" + "#" * 31


@pytest.mark.slow
def test_one_key_is_named_in_the_pass_for_dq():
    case = "seq_q=1 seq_k=30000 head_dim=32 values=offset seed=1"
    failure = tried(blind_to(20_001, in_forward=False), case, "mask")
    assert failure.trial == "mask:dq"
    assert "in the pass for dQ, query 0 misses key 20001." in failure.message


@pytest.mark.slow
def test_read_back_does_not_need_exact_products():
    result = tried(SOUND["inexact_products"], "seq_q=2 seq_k=9000 head_dim=16 causal=true", "mask")
    assert (result.status, len(result.trials)) == ("pass", 4)


def test_unwritten_memory_fails_every_time_and_is_named():
    for _ in range(3):
        failure = tried(faults.empty_rows_unwritten, "seq_q=70 seq_k=3 causal=true", "freed")
        assert (failure.kind, failure.trial) == ("nan", "freed")


def test_a_dense_kernel_may_read_masked_keys_and_another_may_be_exempt():
    assert "padding" not in tried("tiled", f"{DENSE} mask=random", "memory").trials
    exempt = attncheck.kernel(faults.page_tail_leaks, exempt="padding")
    assert {*tried(exempt, PAGED, "memory").trials} == {"inputs", "freed", "guards"}
    with pytest.raises(attncheck.InputError, match="did you mean padding"):
        attncheck.check(attncheck.kernel(faults.page_tail_leaks, exempt="paddings"))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_tensor_that_out_grows_has_not_been_overrun():
    def change(given):
        torch.mul(given["q"].detach(), 2, out=torch.empty(1, dtype=given["q"].dtype))
        return {}

    assert tried(tiled_with(change), DENSE, "guards").status == "pass"


def test_other_bits_are_a_fault_only_where_determinism_is_declared():
    case = "dtype=fp16 seq_k=300"
    for promise in ("none", "forward"):
        kernel = dataclasses.replace(faults.dq_added_with_atomics, deterministic=promise)
        assert tried(kernel, case, "repeat").trials == ("repeat",)
        assert tried(kernel, case, "repeat").status == "pass"


def test_a_kernel_that_copies_the_whole_pool_is_not_tried_on_a_huge_one():
    copying = tiled_with(lambda given: {"k": given["k"].clone()})
    result = tried(copying, f"{PAGED} grad=false", "offsets:pages-32", "padding")
    assert (result.status, result.trials) == ("pass", ("padding",))


def test_an_error_in_a_trial_is_the_kernels_and_a_refusal_is_not():
    def raising(error):
        def change(given):
            if given["q"].shape[2] == 1:
                raise error
            return {}

        return tried(tiled_with(change), DENSE, "decode")

    failure = raising(ValueError("no decode"))
    assert (failure.kind, failure.trial, failure.variant.seq_q) == ("error", "decode:last", 1)
    declined = raising(attncheck.Unsupported())
    assert (declined.status, declined.trials) == ("pass", ())


@pytest.mark.gpu
def test_a_cuda_graph_is_replayed_on_new_contents():
    kept = {}

    def sound(q, k, v):
        return (q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1).to(q.dtype) @ v

    def stale(q, k, v):
        if not torch.cuda.is_current_stream_capturing():
            kept["v"] = v.clone()
        return sound(q, k, kept["v"])

    def waiting(q, k, v):
        return sound(q, k, v * bool(v.any()))

    found = [
        tried(
            attncheck.kernel(
                each, gqa=False, cuda_graphs=True, gradients=[] if each is stale else None
            ),
            "seq_q=9",
            "graphs",
            device=torch.device("cuda:0"),
        )
        for each in (sound, stale, waiting, sound)
    ]
    assert [(x.kind, x.trials) for x in found] == [
        (kind, ("graphs",)) for kind in (None, "wrong", "error", None)
    ]
