"""Whatever a kernel newly claims is noticed, and gets cases that have it."""

import json

import pytest
from judging import CPU

from attncheck.kernels import registry
from attncheck.reference.choices import Choices
from attncheck.suites.claims import claims_of, new_claims
from attncheck.suites.drawing.claim_cases import cases_for
from attncheck.suites.suite import load

TILED = registry.resolve("tiled", CPU)
NARROWER = {
    **{name: [off] for name, off in TILED.choices.schema.off.items() if "_mod" not in name},
    "dtype": ["bf16"],
    "batch": [1],
    "heads_q": range(1, 9),
    "group": [1, 2],
    "seq_q": [1],
    "seq_k": range(1, 4097),
    "head_dim": range(8, 257, 8),
    "align": ["top_left"],
    "page_size": [16],
    "page_layout": ["nhd"],
    "bias_dtype": ["input"],
    "mask_dims": ["qk"],
    "fp8_operands": ["kv"],
    "fp8_scale": ["tensor"],
    "unequal_lengths": [False],
    "ragged_q": [False],
    "grad": [False],
    "values": ["normal"],
}


@pytest.mark.parametrize("field", NARROWER)
def test_every_field_that_a_kernel_widens_gets_cases(field):
    before = TILED.choices & Choices({field: NARROWER[field]})
    new = [*new_claims(before, TILED.choices)]
    assert {each.field for each in new} == {field}
    assert [*new_claims(TILED.choices, before)] == []
    for cases in cases_for(new, TILED, load("smoke"), 0).values():
        assert len(cases) >= 4
        assert all(before.refusal(x) and not TILED.choices.refusal(x) for x in cases)


@pytest.mark.parametrize("name", ["tiled", "sdpa-math", "sdpa-flash"])
def test_claims_read_back_and_a_later_feature_was_not_claimed(name):
    claims = registry.resolve(name, CPU).choices
    written = json.loads(json.dumps(claims.written()))
    assert claims_of({"claims": written}).allowed == claims.allowed
    del written["bias"]
    assert {x.field for x in new_claims(claims_of({"claims": written}), claims)} == {"bias"}
