import hashlib
import json
from pathlib import Path

import pytest
import torch
from judging import CPU

from attncheck import Case
from attncheck.kernels import tiled
from attncheck.properties import inputs
from attncheck.properties.calling import layouts
from attncheck.properties.calling.call import Call
from attncheck.properties.observer import UNOBSERVED
from attncheck.reference import fields
from attncheck.reference.features.storage.quantised import USUAL
from attncheck.reference.noise import Noise

# A stored case keeps its inputs for good. Add entries to this file; never change one.
DIGESTS = json.loads((Path(__file__).parents[1] / "input_digests.json").read_text())


class Recorded(Exception):
    pass


def digest(case, device):
    """Of everything that a kernel is given: values, strides, page tables and dO."""
    problem, hashed = inputs.build(Case.parse(case), device), hashlib.sha256()

    def record(q, k, v, **keywords):
        given = {"q": q, "k": k, "v": v, **keywords, "dout": problem.dout}
        if keywords["cp_world_size"] == 1:  # it only repeats the lengths
            del given["cp_seqlens_k"]
        for name, value in sorted(given.items()):
            if isinstance(value, torch.Tensor):
                strides = [
                    n for n, size in zip(value.stride(), value.shape, strict=True) if size > 1
                ]
                hashed.update(f"{name} {list(value.shape)} {strides}".encode())
                flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                hashed.update(flat.view(torch.uint8).numpy().tobytes())
        raise Recorded

    recorder = type(tiled.attention)(**vars(tiled.attention) | {"function": record})
    with pytest.raises(Recorded):
        Call(recorder, problem, UNOBSERVED).run()
    return hashed.hexdigest()[:16]


@pytest.mark.parametrize("case", DIGESTS)
def test_a_case_gives_the_same_bits_everywhere(case, device):
    assert digest(case, device) == DIGESTS[case]


def test_the_digests_cover_every_recipe():
    cases = [Case.parse(each) for each in DIGESTS]
    assert {case.values for case in cases} == {*fields.MODEL_VALUES, *fields.EXTREME_VALUES}
    assert {case.mask for case in cases} == set(fields.MASKS)
    assert {case.bias for case in cases} == set(fields.BIASES)
    assert {case.bidirectional_ranges for case in cases} == set(fields.RANGES)
    assert {case.tree_mask for case in cases} == set(fields.TREES)
    assert {case.block_mask for case in cases} == set(fields.BLOCK_MASKS)
    assert {case.quantised for case in cases} >= set(USUAL)
    assert {case.layout_k for case in cases} == set(fields.LAYOUTS)


def test_normal_noise_is_standard_and_uncorrelated():
    noise = Noise(3, CPU)
    x, y = (noise.normal(label, (2, 2, 256, 256)) for label in "xy")
    assert abs(x.mean()) < 0.01
    assert abs(x.std() - 1) < 0.01
    for other in (y, *(x.roll(1, axis) for axis in range(4))):
        assert abs((x * other).mean()) < 0.012


def test_elements_keep_their_values_when_a_case_shrinks():
    large = inputs.build(Case(batch=2, heads_q=3, seq_q=40, head_dim=16, seed=5), CPU)
    small = inputs.build(Case(seq_q=7, head_dim=8, seed=5), CPU)
    assert torch.equal(small.k, large.k[:1, :1, :7, :8])


def test_topk_indices_are_distinct_keys_of_their_own_sequence():
    case = Case(seq_q=9, seq_k=(3, 40, 0), varlen="packed", mask="topk", topk=8)
    for rows, length in zip(inputs.build(case, CPU).topk_indices, case.seq_k, strict=True):
        for row in rows[0].tolist():
            chosen = [each for each in row if each >= 0]
            assert len(set(chosen)) == len(chosen) == min(8, length)
            assert all(each < length for each in chosen)


@pytest.mark.parametrize(
    ("layout", "strides", "offset"),
    [
        ("contiguous", (120, 40, 8, 1), 0),
        ("transposed", (120, 8, 24, 1), 0),
        ("sliced", (384, 96, 16, 1), 0),
        ("offset", (120, 40, 8, 1), 8),
        ("fused", (360, 8, 72, 1), 24),
        ("broadcast_heads", (40, 0, 8, 1), 0),
        ("broadcast_batch", (0, 40, 8, 1), 0),
        ("unaligned", (135, 45, 9, 1), 1),
        ("column_major", (120, 40, 1, 5), 0),
    ],
)
def test_layouts_keep_the_values_and_change_the_strides(layout, strides, offset):
    values = inputs.build(Case(batch=2, heads_q=3, seq_q=5, head_dim=8, layout_q=layout), CPU).q
    laid = layouts.lay_out(values, layout, head_axis=1, token_axis=2)
    assert torch.equal(laid, values)
    assert (laid.stride(), laid.storage_offset()) == (strides, offset)
