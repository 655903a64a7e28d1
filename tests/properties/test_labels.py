"""A rounding is called imprecise and is given its own cause. A wrong answer never is."""

import dataclasses
import itertools

import pytest
import torch
from judging import CPU, judge, scaled_gradient, tiled_with, tried

import attncheck
from attncheck import Arithmetic, Case
from attncheck.kernels import faults, sound, tiled
from attncheck.kernels.fault_truths import TRUTHS
from attncheck.properties.triage.causes import Cause, Causes
from attncheck.properties.verdict.result import Result
from attncheck.suites.selftest import OURS, Selftest

LOWEST = "dtype=fp16 batch=3 heads_q=2 seq_q=46 head_dim=128 causal=true window_left=1 grad=false"
LONG = "seq_q=2 head_dim=16 grad=false"


def offered(kernel, result):
    return {key for each in result.fits for key in each.looser_than(kernel.arithmetic)}


# Each of these also fits some shortcut that the kernel does not take.
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("undeclared_eager", "seq_q=4 seq_k=900 head_dim=40 values=spikes seed=435"),
        ("undeclared_eager", f"{LOWEST} bias=lowest bias_dims=hk values=signs seed=645"),
        ("undeclared_eager", "seq_q=64 head_dim=64 scale=0.125 values=peaked"),
        ("undeclared_prescaled", "seq_q=4 seq_k=900 head_dim=40 values=spikes seed=435"),
        ("undeclared_truncating", "seq_q=200 values=uniform grad=false"),
        ("undeclared_flushing", "dtype=fp16 heads_q=2 seq_q=163 scale=0.02 values=sunken seed=387"),
        ("undeclared_bias_in_base_2", "seq_q=40 bias=large grad=false"),
        (
            "undeclared_narrow_accumulator",
            "dtype=fp16 seq_q=6 seq_k=4200 head_dim=16 values=offset",
        ),
    ],
)
def test_only_the_shortcut_that_a_kernel_takes_is_offered(name, case):
    kernel = getattr(faults, name)
    result = judge(kernel, case)
    assert (result.kind, offered(kernel, result)) == ("imprecise", {TRUTHS[name].shortcuts})
    assert not judge(dataclasses.replace(kernel, arithmetic=result.fits[0]), case).failed


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("last_partition_lost", f"{LONG} seq_k=20000"),
        ("last_partition_lost", f"{LONG} seq_k=32768 dtype=fp16 values=rising"),
        ("partition_reads_earlier_keys", f"{LONG} seq_k=16384 values=peaked"),
        ("scale_slightly_off", "dtype=fp16 heads_q=2 seq_q=2 seq_k=900 head_dim=32 values=sharp"),
        ("epsilon_in_denominator", "heads_q=64 heads_kv=1 seq_q=4 seq_k=3 values=outliers"),
        ("epsilon_in_denominator", "heads_q=8 seq_q=17 head_dim=128 values=offset"),
    ],
)
def test_a_wrong_answer_is_offered_nothing(name, case):
    result = judge(getattr(faults, name), case)
    assert (result.status, result.kind, result.fits) == ("fail", "wrong", ())


def test_the_message_starts_with_the_worst_tensor():
    def change(arguments):
        return {"k": scaled_gradient(arguments["k"], 30)}

    result = judge(tiled_with(change, lambda out, lse: (out * 1.05, lse)), "seq_q=64")
    assert (result.message[:5], result.worst_tensor, result.tensor) == ("dk at", "dk", "out")
    assert "Also failing: out" in result.message


@pytest.mark.parametrize("covers_the_first", [True, False])
def test_a_cause_keeps_an_earlier_shortcut_only_if_it_is_still_needed(covers_the_first):
    first, second = Arithmetic(partials="input"), Arithmetic(accumulator="input")

    def failure(case, *fits):
        return Result(kernel="k", case=case, status="fail", kind="imprecise", fits=fits)

    def check(case, like):
        return failure(case, second if covers_the_first else first)

    cause = Cause(failure(Case(seq_q=1), first), minimal=True, fits=(first,))
    causes = Causes(dataclasses.replace(tiled.attention, arithmetic=Arithmetic()), check, [cause])
    assert causes.explaining(failure(Case(seq_q=2), second)) is cause
    both = Arithmetic(partials="input", accumulator="input")
    assert cause.fits == (second if covers_the_first else both,)


def test_a_fault_of_strides_is_not_laid_to_the_width_of_offsets():
    case = "batch=2 heads_q=2 seq_q=8 head_dim=32"
    strides = tried(faults.dout_taken_for_contiguous, case, "offsets:heads-32")
    assert (strides.failed, strides.broken) == (True, None)
    assert "at small offsets" in strides.message
    assert tried(faults.head_offset_uint32, case, "offsets:heads-32").broken == "offsets"


def test_a_stateless_fault_is_not_laid_to_stale_state():
    def forgets_causal(q, k, v, *, causal):
        return tiled.attention(q, k, v)[0]

    def says(kernel, case):
        with pytest.raises(attncheck.CheckFailed) as caught:
            attncheck.check_case(kernel, case, properties="stale", device="cpu")
        return str(caught.value)

    assert "stale property" not in says(forgets_causal, "seq_q=9")
    assert "stale property" in says(faults.plan_misses_scale, "seq_q=19 seq_k=23")


def with_a_narrow_accumulator(q, k, v, *, scale):
    weights = (scores := q.float() @ k.float().mT * scale).sub(scores.amax(3, True)).exp()
    parts = zip(weights.split(128, 3), v.float().split(128, 2), strict=True)
    total, out = 0, torch.zeros_like(q)
    for tile, values in parts:
        before, total = total, total + tile.sum(3, True)
        out = ((out.float() * before + tile @ values) / total).to(q.dtype)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("values", ["flat", "rising"])
def test_the_tighter_arithmetic_rejects_a_narrow_accumulator_at_long_context(values):
    case = f"dtype=fp16 seq_q=8 seq_k=131072 head_dim=64 values={values} grad=false"
    tighter = Arithmetic(normalised_weights=False)
    assert judge(attncheck.kernel(with_a_narrow_accumulator, arithmetic=tighter), case).failed
    assert judge(dataclasses.replace(sound.online, arithmetic=tighter), case).status == "pass"
    assert not judge(sound.fp32_softmax, case).failed


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "is_suggested"), [("online", True), ("fp32_softmax", False)])
def test_the_tighter_arithmetic_is_suggested_to_a_kernel_that_fits_it(
    kernel, is_suggested, command, tmp_path
):
    case = "dtype=fp16 seq_q=8 seq_k=131072 head_dim=64 values=flat grad=false"
    (tmp_path / "long.toml").write_text(f"cases = 0\ninclude = ['{case}']")
    options = "--in-process --device cpu --property values"
    code, out, _ = command(f"run long.toml --kernel attncheck.kernels.sound:{kernel} {options}")
    assert (code, "normalised_weights=False" in out) == (0, is_suggested)


@pytest.mark.slow
def test_selftest_grades_the_label_and_the_cause(monkeypatch):
    def grade():
        names, rules = ["undeclared_flushing"], [OURS]
        test = Selftest(names=names, rules=rules, seeds=[0], cases=20, device=CPU, workers=1)
        test.run()
        return test.outcomes[0].grade

    monkeypatch.setattr("attncheck.suites.selftest.labels.FURTHER_CASES", 2)
    assert dataclasses.astuple(grade()) == (None, None, False)
    monkeypatch.setitem(TRUTHS, "undeclared_flushing", TRUTHS["keys_past_the_end"])
    assert (found := grade()).is_excused
    assert "less accurate" in found.label


def test_an_error_that_comes_and_goes_is_no_rounding():
    def rounding_when(is_due):
        calls = itertools.count()

        def attention(q, k, v, *, scale):
            kernel = sound.narrow_accumulator if is_due(next(calls)) else tiled.attention
            results = kernel(q, k, v, scale=scale)
            return results if isinstance(results, torch.Tensor) else results[0]

        return judge(attention, "seq_q=16 seq_k=4096 head_dim=32 values=offset grad=false").kind

    assert rounding_when(lambda call: True) == "imprecise"
    assert rounding_when(lambda call: call % 2 == 0) == "wrong"


@pytest.mark.parametrize(("repeats", "is_named"), [("confirmed", True), ("flaky", False)])
def test_a_flaky_failure_is_not_laid_to_the_trial_that_it_struck(repeats, is_named):
    result = Result(
        kernel="k", case=Case(), status="fail", kind="wrong", trial="stale:seed", repeats=repeats
    )
    assert ("stale" in result.title) == is_named


@attncheck.kernel(accepts={"dtype": "bf16"})  # in fp16 it would be far off
def shrinking(q, k, v, *, scale):
    return (tiled.attention(q.float(), k.float(), v.float(), scale=scale)[0] * 0.993).to(q.dtype)


def with_unmasked_padding(q, k, v, *, scale):
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, -x.shape[2] % 128)) for x in (k, v))
    return tiled.attention(q, k, v, scale=scale)[0]


def with_a_wrong_scale(kernel):
    return lambda q, k, v, *, scale: kernel(q, k, v, scale=scale * 1.01)


def prescaling(q, k, v, *, scale):
    return tiled.attention(q * scale, k, v, scale=1.0)[0]


def with_narrow_scores(q, k, v, *, scale):
    return ((q.float() @ k.float().mT * scale).to(q.dtype).float().softmax(3) @ v.float()).to(q)


PEAKED = "seq_q=64 seq_k=200 head_dim=128 values=peaked grad=false"


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (shrinking, "seq_q=64 seq_k=200 head_dim=32 values=uniform grad=false"),
        (with_unmasked_padding, "seq_q=64 seq_k=4097 head_dim=32 values=uniform grad=false"),
        (with_a_wrong_scale(prescaling), PEAKED),
        (with_a_wrong_scale(with_narrow_scores), PEAKED),
    ],
)
def test_a_wrong_answer_that_looks_like_a_rounding_or_comes_with_one_is_wrong(kernel, case):
    assert judge(kernel, case).kind == "wrong"


@pytest.mark.parametrize(
    ("kernel", "case", "shortcut"),
    [
        (prescaling, PEAKED.replace("peaked", "sharp"), "prescaled"),
        (with_narrow_scores, PEAKED, "scores"),
        (
            with_a_narrow_accumulator,
            "dtype=fp16 seq_q=40 seq_k=3500 head_dim=128 values=uniform grad=false",
            "accumulator",
        ),
    ],
)
def test_the_rounding_alone_is_offered_its_declaration(kernel, case, shortcut):
    kernel = attncheck.kernel(kernel)
    assert offered(kernel, judge(kernel, case)) == {shortcut}


@pytest.mark.parametrize(("keys", "lost"), [(16384, 64), (16384, 512), (65536, 128), (65536, 2048)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stored_tensors_with_lost_keys_are_offered_nothing(keys, lost, dtype):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 1, n, 32, generator=generator).to(dtype) for n in (4, keys, keys))
    out = tiled.attention(q, k[:, :, :-lost], v[:, :, :-lost])[0]
    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.assert_attention_close(out, q, k, v)
    assert "Arithmetic" not in str(caught.value)
