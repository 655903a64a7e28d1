"""Long sequences: the keys that the reference skips, sampled rows, and the accumulation term."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from judging import CPU, judge, measure, problem_of, scaled_gradient, tiled_with, tried
from torch.utils._python_dispatch import TorchDispatchMode

import attncheck
from attncheck import Arithmetic, Case, strategies
from attncheck.kernels import tiled
from attncheck.properties import inputs
from attncheck.properties.verdict import precision
from attncheck.reference.attention import blocks
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.expected import expect

SIZES = {"seq_q": range(20, 140), "seq_k": range(140), "head_dim": 8, "value_dim": 8}
FEW = {"batch": [1, 2], "heads_q": [1, 2], **SIZES}


@pytest.mark.slow
@given(strategies.cases(window_left=range(40), **FEW))
def test_skipping_hidden_keys_changes_nothing(case):
    problem, arithmetic = problem_of(case), Arithmetic(rounded_sum=True, prescaled=True)
    skipping = expect(problem, arithmetic, 8).tensors
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_keys_between", lambda *_: blocks.EVERY)
        whole = expect(problem, arithmetic, 8).tensors
    for name, each in whole.items():
        off = (skipping[name].value - each.value).nan_to_num(0).abs()
        assert (off <= 1e-4 * each.sigma.nan_to_num(posinf=1e300)).all()
        torch.testing.assert_close(skipping[name].sigma, each.sigma, rtol=1e-2, atol=0)


class Work(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.elements += result.numel()
        return result


@pytest.mark.slow
def test_with_a_window_the_work_grows_as_the_length_does():
    def work(length):
        case = Case(seq_q=length, head_dim=8, causal=True, window_left=64, sink_tokens=4)
        with Work() as counted:
            expect(inputs.build(case, CPU), Arithmetic())
        return counted.elements

    assert work(4096) < 2.3 * work(2048)


def test_the_sample_has_the_edges_and_as_many_rows_as_were_asked_for():
    case = Case.parse("seq_q=100000 causal=true window_left=777 num_splits=3 sample_rows=96")
    rows = sampled_rows(case)
    assert len(set(rows)) == 96
    assert {0, 99999, 127, 128, 99968, 776, 777, 778, 33333, 33334} <= {*rows}
    assert rows != sampled_rows(case.replace(seed=1))
    assert sampled_rows(case.replace(seq_q=96)) == range(96)


@given(strategies.cases(sample_rows=16, **FEW))
def test_sampled_rows_are_judged_as_they_are_among_all(case):
    problem, rows = problem_of(case), list(sampled_rows(case))
    sampled = expect(problem, Arithmetic()).tensors
    unsampled = type(problem)(**vars(problem) | {"case": case.replace(sample_rows=None)})
    for name, each in expect(unsampled, Arithmetic()).tensors.items():
        part = (..., rows, slice(None)) if name in ("out", "lse", "dq") else ...
        off = (sampled[name].value - each.value)[part].nan_to_num(0).abs()
        assert (off <= 1e-4 * each.sigma[part].nan_to_num(posinf=1e300)).all()
        assert (sampled[name].sigma[part] <= 1.01 * each.sigma[part]).all()
    assert sampled["out"].sigma.isfinite().any(3).sum(2).max() <= 16


@pytest.mark.slow
@settings(max_examples=12)
@given(strategies.cases(sample_rows=16, claimed_by=tiled.attention, **FEW))
def test_a_sound_kernel_passes_every_property_on_a_sample(case):
    assert not tried("tiled", str(case)).failed


def wrong_in_row(row):
    return tiled_with(finish=lambda out, lse: (out.index_fill(2, torch.tensor(row), 0), lse))


def test_a_sample_finds_a_fault_at_an_edge_or_in_a_sum_and_says_that_it_sampled(command):
    case = "seq_q=1000 head_dim=16 causal=true sample_rows=32"
    missed = next(row for row in range(1000) if row not in sampled_rows(Case.parse(case)))
    found = [judge(wrong_in_row(row), case).tensor for row in (999, 128, missed)]
    assert found == ["out", "out", None]
    assert judge(tiled_with(lambda x: {"k": scaled_gradient(x["k"], 1.1)}), case).tensor == "dk"
    code, out, _ = command(f"replay '{case}' --kernel tiled --device cpu --in-process")
    assert (code, "Not checked: most queries; sample_rows chose 32 of them." in out) == (0, True)


def in_tiles(accumulator, lost=None):
    """Over tiles of 128 keys, with a fixed maximum."""

    def attention(q, k, v, *, scale):
        scores = q.float() @ k.float().mT * scale
        weights = (scores - scores.amax(3, True)).exp()
        if lost is not None:
            weights[..., lost : lost + 128] = 0
        total = torch.zeros_like(q, dtype=accumulator)
        for p, values in zip(weights.split(128, 3), v.split(128, 2), strict=True):
            total = (total + p.to(q.dtype).float() @ values.float()).to(accumulator)
        return (total / weights.sum(3, True)).to(q.dtype)

    return attncheck.kernel(attention, gradients=[])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_at_128k_keys_a_16_bit_accumulator_and_a_lost_tile_both_fail(dtype, monkeypatch):
    monkeypatch.setattr(precision, "fitting", lambda *_: ())  # it takes a reference for each try
    case = Case(dtype=dtype, seq_q=8, seq_k=2**17, head_dim=32, grad=False)
    narrow = torch.bfloat16 if dtype == "bf16" else torch.float16
    kernels = in_tiles(torch.float32), in_tiles(narrow), in_tiles(torch.float32, lost=2**16)
    assert [judge(each, case, CPU).status for each in kernels] == ["pass", "fail", "fail"]


@pytest.mark.slow
@pytest.mark.parametrize(("roundings_a_step", "passes"), [(1.6, True), (4.0, False)])
def test_a_million_terms_of_one_sign_may_lose_what_a_matrix_unit_does(roundings_a_step, passes):
    case = Case(seq_q=1, seq_k=2**20, head_dim=8, values="uniform", grad=False)
    few = expect(inputs.build(case, CPU), Arithmetic()).tensors["out"]
    many = few.mapped(lambda x: x.repeat(1, 1, 256, 32))  # where the mean's limit is lowest
    got = many.value * (1 - roundings_a_step * 2.0**-24 * case.max_k / 16)
    assert measure("out", got, many, case.replace(seq_q=256)).passed == passes


@pytest.mark.slow
def test_fp32_sums_declared_not_to_drift_show_32_values_lost_among_128k(monkeypatch):
    monkeypatch.setattr(precision, "fitting", lambda *_: ())
    case = "dtype=fp32 seq_q=8 seq_k=131072 head_dim=16 values=uniform grad=false"
    broken = tiled_with(lambda x: {"v": x["v"].index_fill(2, torch.arange(32), 0)})
    undeclared = dataclasses.replace(broken, arithmetic=Arithmetic())
    found = [judge(each, case).status for each in ("tiled", broken, undeclared)]
    assert found == ["pass", "fail", "pass"]


@pytest.mark.parametrize(
    ("fields", "matmul", "is_tighter"),
    [
        ("dtype=fp32", "ieee", True),
        ("dtype=fp32", "tf32x3", False),
        ("dtype=fp16", "ieee", False),
    ],
)
def test_sums_that_do_not_drift_tighten_only_ieee_fp32(fields, matmul, is_tighter):
    problem = inputs.build(Case.parse(f"{fields} seq_q=3 seq_k=2000 head_dim=8"), CPU)
    default, tight = (Arithmetic(matmul=matmul, drifting_sums=each) for each in (True, False))
    assert (tight.looser_than(default), [*default.looser_than(tight)]) == ({}, ["drifting_sums"])
    before, after = (expect(problem, each).tensors for each in (default, tight))
    for name, each in before.items():
        assert (after[name].sigma <= each.sigma).all()
        assert torch.equal(after[name].sigma, each.sigma) != is_tighter
