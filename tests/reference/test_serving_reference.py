"""The serving features' reference against mpmath, and what their inputs are like."""

import dataclasses
import math

import mpmath
import pytest
import scalar_attention as scalar
import torch
from hypothesis import given, settings
from judging import CPU, problem_of
from torch.utils._python_dispatch import TorchDispatchMode

from attncheck import Arithmetic, Case, InputError, strategies
from attncheck.properties import inputs
from attncheck.reference import fields, rotation
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.band import Band
from attncheck.reference.base_case import features_of
from attncheck.reference.expected import expect
from attncheck.reference.features import FEATURES
from attncheck.reference.problem import Functions

MASKS = {
    "attention_chunk": ["none", 1, 2, 3, 5],
    "bidirectional_ranges": fields.RANGES,
    "tree_mask": fields.TREES,
    "block_mask": fields.BLOCK_MASKS,
    "block_rows": [1, 2],
    "block_keys": [1, 3],
    "cp_world_size": [1, 2, 3],
}
TINY = {"batch": [1, 2], "heads_q": [1, 2, 4], "seq_q": range(7), "seq_k": range(10), "head_dim": 4}
TINY |= {"value_dim": 4, "page_size": 2, "topk": 3, "bias": ["none", "neg_inf"], "values": "normal"}


def values_of(problem, **options):
    return {x: y.value for x, y in expect(problem, Arithmetic(), **options).tensors.items()}


@pytest.mark.slow
@settings(max_examples=200)
@given(strategies.cases(**TINY, **MASKS))
def test_masks_match_the_scalar_reference(case):
    problem = problem_of(case)
    values, x = values_of(problem, block_rows=2), scalar.numbers(problem)
    for index in scalar.rows(case):
        out, lse = scalar.row(problem, x, *index)
        assert values["out"][index].tolist() == pytest.approx(list(map(float, out)), abs=1e-10)
        assert values["lse"][index].item() == pytest.approx(float(lse), rel=1e-13, abs=1e-13)


@given(strategies.cases(max_elements=40_000, **MASKS | {"attention_chunk": ["none", 7, 32]}))
def test_no_key_beyond_the_bands_reach_is_visible(case):
    visible, band = Visibility(problem_of(case)).visible(slice(None)), Band.of(case)
    rows, keys = visible.any(0).any(0).nonzero().T
    reach = band.reach()
    assert ((keys - rows >= reach.start) & (keys - rows < reach.stop) | (keys < band.sinks)).all()


def test_a_score_mods_gradients_match_finite_differences():
    table = torch.tensor([[0.5, -1.0], [2.0, 0.25]])

    def ours(score, b, h, i, j):
        return torch.sin(score * table[b][h]) * (1 + i) - j

    def theirs(score, b, h, i, j):
        return mpmath.sin(score * table[b, h].item()) * (1 + i) - j

    case = Case.parse("batch=2 heads_q=2 heads_kv=1 seq_q=3 seq_k=5 head_dim=3 causal=true")
    problem = problem_of(case.replace(softcap=2, bias="normal", alibi=True, score_mod=True))
    problem = dataclasses.replace(problem, functions=Functions(score_mod=ours))
    values, x, step = values_of(problem), scalar.numbers(problem), mpmath.mpf(10) ** -25
    for name in ("q", "k", "v", "bias"):
        direction = torch.randn(values[f"d{name}"].shape, generator=torch.manual_seed(1)).double()
        moved = {k: v + step * direction[k[1]].item() if k[0] == name else v for k, v in x.items()}
        slope = (scalar.loss(problem, moved, theirs) - scalar.loss(problem, x, theirs)) / step
        assert (values[f"d{name}"] * direction).sum().item() == pytest.approx(
            float(slope), abs=1e-8
        )


def test_the_tables_are_cos_and_sin_at_large_positions():
    cos, sin = rotation.tables(140_000, 8, 10_000.0)
    for position in (0, 1, 355, 139_999):
        angles = [position * float(torch.tensor(10_000.0 ** (-m / 4))) for m in range(4)]
        assert cos[position].tolist() == pytest.approx([*map(math.cos, angles)], abs=1e-9)
        assert sin[position].tolist() == pytest.approx([*map(math.sin, angles)], abs=1e-9)


@pytest.mark.parametrize(
    ("pairing", "pairs"), [("half", [(0, 2), (1, 3)]), ("interleaved", [(0, 1), (2, 3)])]
)
def test_q_and_the_new_keys_turn_at_their_positions(pairing, pairs):
    case = Case(
        seq_q=2, seq_k=(7, 4), head_dim=6, paging="csr", append=True, rotary=pairing, rotary_dim=4
    )
    problem = inputs.build(case, CPU)
    for name, b, row in [(x, b, i) for x in "qk" for b in (0, 1) for i in (0, 1)]:
        position, given = case.lengths_k[b] - 2 + row, problem.unturned(name)[b, 0, row].tolist()
        wanted = [*given]
        for m, (first, second) in enumerate(pairs):
            turn = complex(
                *(problem[x][0, 0, position, m].item() for x in ("rotary_cos", "rotary_sin"))
            )
            turned = complex(given[first], given[second]) * turn
            wanted[first], wanted[second] = turned.real, turned.imag
        real = problem.real(name)[b, 0, row if name == "q" else position]
        assert real.tolist() == pytest.approx(wanted, abs=1e-14)
    assert torch.equal(problem.real("k")[0, 0, :5], problem.k[0, 0, :5].double())


@pytest.mark.parametrize("recipe", fields.TREES[1:])
def test_a_tree_is_closed_under_ancestors(recipe):
    trees = inputs.build(Case(batch=3, seq_q=70, tree_mask=recipe), CPU).tree_mask[:, 0]
    assert trees.diagonal(0, 1, 2).all()
    assert not trees.triu(1).any()
    assert torch.equal(trees.float() @ trees.float() > 0, trees)
    assert trees.sum(2).max() > 3
    assert (~trees).tril().any()


def test_ranges_are_disjoint_and_some_are_unused():
    case = Case(batch=300, seq_q=40, seq_k=200, bidirectional_ranges="spans")
    first, last = inputs.build(case, CPU).bidirectional_ranges[:, 0].unbind(2)
    keys = torch.arange(200)
    assert ((first[..., None] <= keys) & (keys <= last[..., None])).sum(1).max() == 1
    assert 0.1 < (first > last).float().mean() < 0.4
    assert (last[first <= last] < 200).all()
    assert (last == 191).sum() > 10  # on the edge of a tile


@pytest.mark.parametrize(
    "fields",
    ["attention_chunk=512", "bidirectional_ranges=spans", "block_mask=sparse", "cp_world_size=4"],
)
def test_a_long_case_has_no_dense_mask(fields):
    class Largest(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            found = function(*args, **kwargs or {})
            if isinstance(found, torch.Tensor):
                self.most = max(self.most, found.untyped_storage().nbytes())
            return found

    case = Case.parse(f"seq_q=16384 head_dim=2 causal=true sample_rows=32 grad=false {fields}")
    with Largest() as largest:
        expect(inputs.build(case, CPU), Arithmetic())
    assert 0 < largest.most < case.scores / 32


@given(strategies.cases(max_elements=3000))
def test_the_strategies_draw_no_serving_feature_unless_asked(case):
    assert not features_of(case) & {each.field for each in FEATURES if each.needs_claim}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seq_q=5 seq_k=3 tree_mask=random", "seq_k cannot be less than seq_q"),
        ("append=true layout_k=broadcast_heads", "cannot be broadcast"),
        ("rotary=half rotary_dim=66", "even and from 2 to 64"),
        ("rotary=half rotary_dim=7", "even and from 2 to 64"),
        ("rotary=half seq_q=5 seq_k=3", "no angle before key 0"),
        ("rotary=half shared_kv=true", "would turn V too"),
        ("rotary_dim=8", "rotary_dim means nothing"),
        ("cp_world_size=2 cp_rank=2", "less than cp_world_size=2"),
        ("seq_q=3 cp_world_size=4 cp_rank=3", "would hold no key"),
        ("fp8_backward=true", "fp8_backward means nothing"),
        ("score_mod=true dropout_p=0.5", "dropout mask cannot be read"),
        ("out_dtype=fp16", "expected input, fp32 or an FP8 format"),
    ],
)
def test_an_impossible_case_is_named(text, message):
    with pytest.raises(InputError, match=message):
        Case.parse(text)
