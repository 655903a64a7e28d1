"""Serving features from end to end: trials, diagnoses, reproducers, and users' functions."""

import dataclasses
import tomllib
from functools import partial
from pathlib import Path

import pytest
import torch
from judging import CPU, judge, tiled_like, tiled_with, tried
from test_diagnosis import explained

import attncheck
from attncheck import Case, InputError
from attncheck.kernels import faults, tiled
from attncheck.kernels.faults import PLANTED
from attncheck.kernels.sound import SOUND
from attncheck.properties.check import Setup, check_case
from attncheck.properties.script import Writer
from attncheck.properties.selection import VALUES_ONLY, TrialSelection
from attncheck.properties.trials import TRIALS, serving

WITNESSES = tomllib.loads((Path(__file__).parents[1] / "witnesses.toml").read_text())
SERVING_FAULTS = [x for x, y in PLANTED.items() if ".serving." in y.kernel.function.__module__]
DENSE = "batch=2 heads_q=4 heads_kv=2 seq_q=5 seq_k=41 head_dim=16 causal=true"
PAGED = "heads_q=4 heads_kv=2 seq_q=5 seq_k=41,20 head_dim=16 paging=block_table page_size=4"
PAGED += " causal=true"
PACKED = "heads_q=2 seq_q=5,0,7 seq_k=41,3,9 head_dim=16 varlen=packed causal=true"
LATENT = "heads_q=2 heads_kv=1 head_dim=192 value_dim=128 shared_kv=true quantised=kv:mla656"
CASES = [
    f"{DENSE} attention_chunk=13 bidirectional_ranges=spans window_left=3 sink_tokens=1",
    f"{PACKED} tree_mask=deep block_mask=random block_rows=2 block_keys=4",
    f"{PAGED} append=true rotary=half rotary_dim=8 out_buffer=sliced",
    f"{PACKED} append=true rotary=interleaved rotary_dtype=input fp8=e4m3fn fp8_scale=head",
    "seq_q=4 seq_k=9,2,0 head_dim=16 varlen=padded append=true rotary=half",
    f"{PAGED} quantised=kv:int4:1x8:zero append=true page_layout=hnd",
    f"{PAGED} quantised=k:int8:2xall+v:e5m2:allx1",
    f"{PACKED} quantised=q:int8:4xall+kv:nvfp4",
    f"{DENSE} quantised=q:mxfp8+k:int4:16x4:zero8+v:int8:1xall",
    f"{LATENT} seq_q=2 seq_k=9,20 paging=csr append=true",
    f"{DENSE} out_dtype=e4m3fn max_logit=true sink_logits=true out_buffer=fused",
    f"{PACKED} out_dtype=fp32 max_logit=true",
    f"{PAGED} fp8=e4m3fn fp8_operands=qkv fp8_backward=true",
    f"{PAGED} cp_world_size=3 cp_rank=1 cp_interleave=2 alibi=true bias=normal",
    f"{DENSE} cp_world_size=2 cp_rank=1 append=true quantised=kv:int8:1xall",
]


def test_a_huge_pool_gets_no_explicit_gradients():
    case = f"{PAGED} fp8=e4m3fn fp8_operands=qkv fp8_backward=true"
    result = tried("tiled", case, "offsets:pages-31")
    assert (result.status, "offsets:pages-31" in result.trials) == ("pass", True)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_tiled_passes_every_trial(case, device):
    result = tried("tiled", case, "all", "reject-or-be-right", device=device)
    assert result.status == "pass", result.message
    assert {"inputs", "guards", "repeat", "mask:out", "stale:contents"} <= {*result.trials}


@pytest.mark.slow
def test_every_serving_trial_accepts_a_sound_kernel():
    invariant = attncheck.kernel(
        partial(tiled.attention, batch_invariant=True), batch_invariant="tokens"
    )
    runs = [(tiled.attention, x) for x in (DENSE, PACKED, CASES[13], f"{PACKED} paging=csr")]
    runs += [(invariant, x) for x in (PAGED, PACKED, f"{DENSE} sink_logits=true softcap=5")]
    runs += [(tiled.attention, PAGED), (SOUND["int8_inside"], "seq_q=150 causal=true")]
    runs += [(SOUND["one_rank"], "seq_q=9 causal=true cp_world_size=2 cp_rank=1")]
    results = [tried(kernel, case, *serving.TRIALS) for kernel, case in runs]
    assert [each.message for each in results if each.status != "pass"] == []
    assert serving.TRIALS.keys() - {x for each in results for x in each.trials} == set()
    assert [*TRIALS][-len(serving.TRIALS) :] == [*serving.TRIALS]


def shows(kernel, failure, sound):
    """Whether the script for that failure fails with the kernel, and with a sound one."""
    kernel = dataclasses.replace(kernel, address="attncheck.kernels:tiled")
    answer = Writer(failure, []).check_case(Setup(kernel, CPU), failure.case, VALUES_ONLY)
    assert answer.status == "pass", answer.message
    code, names = answer.message, {"__name__": "script"}
    exec(code[code.index("def shows_the_failure") :], names)
    return [names["shows_the_failure"](x, names["EXACT_INPUTS"]) for x in (kernel, sound)]


def altered(name):
    """`tiled`, with one result or what it writes to one cache made wrong."""

    def function(q, k, v, **keywords):
        found = tiled.attention(q, k, v, **keywords)
        if not isinstance(found, dict):
            found = dict(zip(("out", "lse", "max_logit"), found, strict=False))
        if name == "k_cache":
            tiled.attention(q, k, v, **keywords | {"k_new": -keywords["k_new"], "out": None})
        else:
            wrong = (found[name].float() * -2).clamp(-400, 400).to(found[name].dtype)
            found[name] = (
                wrong if keywords["out"] is None or name != "out" else found[name].copy_(wrong)
            )
        return found

    return dataclasses.replace(tiled.attention, function=function)


_WRONG = [("out", x) for x in CASES] + [("k_cache", x) for x in CASES if "append" in x]
_WRONG += [("max_logit", CASES[10]), ("max_logit", CASES[11]), ("dk", CASES[12]), ("dq", CASES[12])]


@pytest.mark.parametrize(("name", "case"), _WRONG)
def test_the_scripts_reference_has_every_feature(name, case):
    kernel = altered(name)
    failure = tried(kernel, case, "values")
    assert failure.tensor == name
    assert shows(kernel, failure, tiled.attention) == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVING_FAULTS)
def test_each_fault_has_a_reproducer(name):
    kernel, witness = PLANTED[name].kernel, WITNESSES[name]
    failure = tried(kernel, witness["case"], witness.get("trial", "values"))
    case, records = failure.case, failure.case.records
    told = {"rotary_interleaved": case.rotary == "interleaved", "return_max_logit": case.max_logit}
    told["quantised"] = {x: dataclasses.asdict(y) for x, y in records.items()}
    told["out_dtype"] = {"fp32": torch.float32, "e4m3fn": torch.float8_e4m3fn}.get(case.out_dtype)

    def sound(*operands, **keywords):
        if case.out_dtype == "fp32":  # as it declares, it does not round the weights
            operands = [each.float() for each in operands]
        return tiled_like(kernel)(*operands, **told | keywords)

    assert shows(kernel, failure, sound) == [True, False]


def changed(**changes):
    return tiled_with(lambda given: {name: change(given) for name, change in changes.items()})


def other_pairing(q, k, v, *, causal, k_new, v_new, rotary_cos, rotary_sin):
    keywords = {"k_new": k_new, "v_new": v_new, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    return tiled.attention(q, k, v, **keywords, causal=causal, rotary_interleaved=True)


def swapped(stored):
    return stored >> 4 | stored << 4


SMALL = "seq_q=6 seq_k=21 head_dim=64 causal=true grad=false"


@pytest.mark.parametrize(
    ("kernel", "case", "said"),
    [
        (changed(attention_chunk=lambda x: None), "attention_chunk=8", "lie in other chunks"),
        (changed(attention_chunk=lambda x: None), "attention_chunk=8", "ignores attention_chunk"),
        (changed(tree_mask=lambda x: None), "tree_mask=binary", "not its ancestor"),
        (changed(tree_mask=lambda x: x["tree_mask"].mT), "tree_mask=deep", "transposed tree_mask"),
        (changed(block_mask=lambda x: None), "block_mask=sparse block_keys=4", "block_mask hides"),
        (
            faults.range_leaves_out_its_end,
            "bidirectional_ranges=prefix seed=2",
            "Both ends are inclusive",
        ),
        (faults.rank_is_left_out_of_the_position, "cp_world_size=2 cp_rank=1", "in its future"),
        (faults.mask_mod_counts_within_a_tile, "seq_k=140", "its mask_mod hides"),
        (faults.score_mod_gets_the_kv_head, "heads_q=2 heads_kv=1", "gets the KV head"),
        (other_pairing, "rotary=half", 'declare @attncheck.kernel(rotary="interleaved")'),
        (
            changed(k_scales=lambda x: x["k_scales"] ** 0),
            "quantised=k:int8:1xall",
            "ignores the scales of k",
        ),
        (
            changed(v_zero_points=lambda x: x["v_zero_points"] * 0),
            "quantised=v:int4:zero",
            "ignores v_zero_points",
        ),
        (changed(k=lambda x: swapped(x["k"])), "quantised=k:mxfp4", "swapped nibbles"),
        (changed(out_descale=lambda x: None), "out_dtype=e5m2", "ignores out_descale"),
        (changed(out=lambda x: None), "out_buffer=true", "read from the buffer"),
        (faults.append_stays_in_its_page, "seq_k=65 seq_q=2 seed=912", "holds the old key 16"),
        (faults.padded_slot_is_written, "seq_k=3", "belongs to no token"),
        (
            attncheck.kernel(SOUND["narrow_rotation"], arithmetic={}),
            "rotary=half seq_q=90 seq_k=90",
            'rotation="input"',
        ),
        (
            attncheck.kernel(SOUND["microscaled"], arithmetic={}),
            "quantised=kv:int4:1x32 values=sharp seq_q=90",
            "less accurate than declared",
        ),
    ],
)
def test_the_diagnosis_says_what_is_wrong(kernel, case, said):
    fields = dict(each.split("=") for each in f"{SMALL} {case}".split())
    assert said in explained(kernel, Case(**fields))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "kernel", "said"),
    [
        ("attention_chunk=10005", changed(attention_chunk=lambda x: 10004), "another chunk"),
        ("tree_mask=binary", changed(tree_mask=lambda x: x["tree_mask"] | True), "ancestor"),
    ],
)
def test_the_read_back_names_one_wrong_key_among_many(fields, kernel, said):
    case = f"seq_q=3 seq_k=20000 head_dim=32 causal=true values=uniform grad=false {fields}"
    assert said in explained_by(kernel, case)


def explained_by(kernel, case):
    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check_case(kernel, case, device="cpu", properties="mask")
    return caught.value.report.text


def with_functions(**functions):
    def attention(q, k, v, *, causal, bias):
        return tiled.attention(q, k, v, causal=causal, bias=bias, **functions)

    return attncheck.kernel(attention, **functions)


_TABLE = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))


def _in_place(score, b, h, i, j):
    score = score.clone()
    score *= 2
    return score


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "score_mod",
    [
        lambda score, b, h, i, j: 30 * torch.tanh(score / 30),
        lambda score, b, h, i, j: 5 * (2 * torch.sigmoid(2 * score / 5) - 1),
        lambda score, b, h, i, j: score + _TABLE.bfloat16()[h, j] * 0.3,
        lambda score, b, h, i, j: torch.where(j % 3 != i % 3, score, -torch.inf),
        lambda score, b, h, i, j: torch.where(i > 1, score, -torch.inf),
        lambda score, b, h, i, j: score.relu().square(),
        lambda score, b, h, i, j: (score + 1000) - 1000,
        lambda score, b, h, i, j: score.bfloat16().float(),
        lambda score, b, h, i, j: score - torch.exp2(-(h + 1) * 8.0 / 4) * (i - j),
        lambda score, b, h, i, j: (i - j).float() / 8,
        _in_place,
    ],
)
def test_a_score_mod_is_accepted_and_a_slightly_different_one_is_not(score_mod, dtype):
    kernel, case = with_functions(score_mod=score_mod), f"{DENSE} dtype={dtype} bias=neg_inf"
    kernel = attncheck.kernel(kernel, dtypes=[dtype], head_dims=[16])
    result = judge(kernel, case)
    assert result.status == "pass", result.message
    other = attncheck.kernel(kernel, score_mod=lambda *given: score_mod(*given) * 1.03)
    assert judge(other, case).failed


def test_a_function_may_index_one_axis_at_a_time():
    def attention(q, k, v):
        return tiled.attention(q, k, v, mask=(_TABLE[:, None, : k.shape[2]] > 0)[None])

    kernel = attncheck.kernel(attention, mask_mod=lambda b, h, i, j: _TABLE[h][j] > 0)
    assert judge(kernel, "heads_q=4 seq_q=5 seq_k=41").status == "pass"
    assert judge(attncheck.kernel(attention, mask_mod=lambda *_: True), "heads_q=4 seq_q=9").failed


def documents(b, h, i, j):
    return _TABLE[0][i] == _TABLE[0][j]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"mask_mod": documents}, "mask_mod documents raised .*out of bounds"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "mask_mod <lambda> must return a bool"),
        ({"mask_mod": lambda b, h, i: i > 0}, "mask_mod <lambda> raised TypeError"),
        (
            {"score_mod": lambda s, *_: torch.stack([s, s])},
            r"one float for each score.*shape \(2,\)",
        ),
        ({"score_mod": lambda s, *_: s if s > 0 else -s}, "score_mod <lambda> raised"),
        ({"score_mod": lambda s, *_: None}, "score_mod <lambda>"),
        ({"score_mod": lambda s, *_: s.log()}, "score_mod <lambda> gave NaN"),
    ],
)
def test_a_function_that_cannot_be_used_is_a_usage_error(declaration, message):
    kernel = attncheck.kernel(lambda q, k, v: tiled.attention(q, k, v), **declaration)
    workers = int("documents" in message)  # the error crosses from a worker too
    with pytest.raises(InputError, match=message):
        attncheck.check(kernel, device="cpu", cases=10, workers=workers, properties="values")


def test_bad_metadata_is_tried_only_where_it_is_named_or_declared():
    case = Case.parse("seq_q=2 seq_k=40,9 paging=block_table")
    trusting = attncheck.kernel(faults.trusts_max_seqlen, rejects_bad_metadata=False)
    assert check_case(Setup(trusting, CPU), case, TrialSelection()).status == "pass"
    assert tried(trusting, str(case), "reject-or-be-right").broken == "reject-or-be-right"
    assert check_case(Setup(faults.trusts_max_seqlen, CPU), case, TrialSelection()).failed


def test_bits_are_compared_only_for_a_kernel_that_declares_it():
    case, kernel = "batch=2 heads_q=8 seq_q=9 seq_k=50 head_dim=16", faults.decode_has_its_own_order
    assert tried(kernel, case, "batch-invariance").trial == "batch-invariance:decode"
    by_sequence = tried(attncheck.kernel(kernel, batch_invariant=True), case, "batch-invariance")
    assert (by_sequence.status, len(by_sequence.trials)) == ("pass", 3)
    assert (
        tried(attncheck.kernel(kernel, batch_invariant=False), case, "batch-invariance").trials
        == ()
    )


def test_a_write_beside_the_new_slots_fails_without_any_trial():
    def function(q, k, v, **keywords):
        found = tiled.attention(q, k, v, **keywords)
        keywords["v_scales"][0, 1, 3] *= 1.0001
        return found

    kernel = dataclasses.replace(tiled.attention, function=function)
    result = judge(kernel, f"{DENSE} append=true quantised=kv:int8:1xall")
    assert (result.kind, result.tensor) == ("overwrite", "v_cache")
    assert "v_scales" in result.message
    assert "old key 3 of sequence 0" in result.message


KNOWN = """
[[entry]]
kind = "defect"
kernel = "*cache_keeps_the_unturned_key"
when.append = true
when.rotary = "Interleaved"
when.quantised = { not = "KV:INT8:1xALL" }
symptoms = ["wrong"]
tensors = ["k_cache"]
accepted = true
reason = "It is turned later."
"""


@pytest.mark.slow
def test_adiffs_the_gate_and_the_report_know_the_new_fields_and_results(command):
    line = "--kernel attncheck.kernels.faults:cache_keeps_the_unturned_key --device cpu --cases 40"
    line += " --in-process --property values --no-steer"
    assert command(f"run {line} --out first")[0] == 1
    assert command("adiffs record first --accept-defects --reason 'It is turned later.'")[0] == 0
    (recorded,) = Path("adiffs").iterdir()
    assert "when.rotary" in recorded.read_text()
    assert "k_cache" in recorded.read_text()
    recorded.write_text(KNOWN)
    code, out, _ = command(f"run {line} --out second")
    assert (code, "known" in out) == (0, True)
    assert command("gate second --baseline first")[0] == 0
    assert command("report second --format md")[0] == 0


@pytest.mark.parametrize("dtype", [torch.float32, None])
def test_a_fill_with_the_lowest_float_leaves_the_budget_tight(dtype):
    def causal(score, b, h, i, j):
        return torch.where(i >= j, score, torch.finfo(dtype or score.dtype).min)

    assert judge(with_functions(score_mod=causal), "seq_q=64").status == "pass"
    assert judge(attncheck.kernel(with_functions(), score_mod=causal), "seq_q=64").failed


@pytest.mark.parametrize("fields", ["cp_world_size=2 append=true", "cp_world_size=12"])
@pytest.mark.parametrize(
    ("fill", "is_sound"), [(-torch.inf, True), (torch.inf, True), (-1e4, True), (0, False)]
)
def test_a_rank_without_keys_gets_no_share_where_ranks_are_not_merged(fields, fill, is_sound):
    def function(q, k, v, **keywords):
        out, lse = tiled.attention(q, k, v, **keywords)
        return out, lse.masked_fill(lse.isinf(), fill)

    kernel = dataclasses.replace(tiled.attention, function=function, empty_lse=None)
    result = tried(kernel, f"seq_q=24 causal=true cp_rank=1 {fields} grad=false", "merge")
    assert (result.failed, "merge:empty" in result.trials) == (not is_sound, True)
    assert is_sound or shows(kernel, result, tiled.attention) == [True, False]


@pytest.mark.parametrize("case", [DENSE, PAGED, "seq_q=5 seq_k=41"])
def test_one_rank_is_told_its_lengths(case):
    def function(q, k, v, **keywords):
        lengths, own = keywords["cp_seqlens_k"], keywords["seqlens_k"]
        assert keywords["cu_seqlens_q"] is not None or lengths.shape == (len(q),)
        assert own is None or keywords["cp_world_size"] > 1 or lengths.equal(own)
        return tiled.attention(q, k, v, **keywords)

    kernel = dataclasses.replace(tiled.attention, function=function)
    assert tried(kernel, case, "all").status == "pass"


def test_a_misspelt_result_is_named():
    def attention(q, k, v):
        return dict(zip(("out", "LSE"), tiled.attention(q, k, v), strict=True))

    assert "LSE" in judge(attncheck.kernel(attention), "seq_q=4").message


@pytest.mark.parametrize(
    ("fields", "functions", "trials"),
    [
        ("append=true", {}, "alone crowded decode last-chunk first-chunk"),
        ("append=true rotary=half", {}, "alone crowded decode last-chunk first-chunk"),
        ("attention_chunk=13", {}, "alone crowded decode last-chunk first-chunk"),
        ("", {"score_mod": lambda s, b, h, i, j: s - (i - j + b).abs() / 8}, "alone first-chunk"),
    ],
)
def test_batch_invariance_is_tried_with_other_features(fields, functions, trials):
    declared = attncheck.kernel(tiled.attention, batch_invariant="tokens", **functions)
    sound = partial(tiled.attention, batch_invariant=True, **functions)

    def broken(q, k, v, **keywords):
        out, lse = sound(q, k, v, **keywords)
        return out, lse * (1 + 2.0**-23 * (q.shape[2] < 5))

    results = [
        tried(dataclasses.replace(declared, function=x), f"{PAGED} {fields}", "batch-invariance")
        for x in (sound, broken)
    ]
    assert [each.failed for each in results] == [False, True], results[0].message
    assert [each.partition(":")[2] for each in results[0].trials] == trials.split()


PROMISING = """
import attncheck
from attncheck.kernels import tiled

@attncheck.kernel(rejects_bad_metadata=True, batch_invariant="tokens", accepts={"seq_q": 1})
def decode(q, k, v, *, k_new, v_new):
    return tiled.attention(q, k, v, k_new=k_new, v_new=v_new, batch_invariant=True)
"""


@pytest.mark.slow
def test_a_declaration_that_got_no_trial_is_in_the_verdict(command):
    Path("promising.py").write_text(PROMISING)
    said = 'no trial of the declared batch_invariant="tokens" or rejects_bad_metadata'
    line = "run --kernel promising.py:decode --device cpu --cases 25 --in-process"
    assert said in " ".join(command(f"{line} --out first")[1].split())
    assert said in " ".join(command("gate first --baseline first")[1].split())
    assert "no trial of" not in command(f"{line} --property values")[1]
