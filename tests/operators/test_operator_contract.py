"""What a kernel of another family claims, and what it is told when families are mixed up."""

import itertools
from pathlib import Path

import pytest
from judging import drawn

import attncheck
from attncheck import InputError
from attncheck.kernels.delta_rule import chunked
from attncheck.reference.family import FAMILIES, parse_case, stored_case
from attncheck.suites import suite


def plain(q, k, v, g, beta):
    return chunked(q, k, v, g, beta)


def some(kernel, name="stress", count=60):
    return list(itertools.islice(drawn(kernel, name=name), count))


def test_only_what_is_named_is_drawn():
    cases = some(attncheck.kernel(plain, op="delta_rule"))
    assert {x.gate for x in cases} == {"head"}
    assert not any(x.initial_state or x.normalise or x.scale or x.unequal_dims for x in cases)
    assert {(x.varlen, x.pool, x.state_layout, x.chunk) for x in cases} == {
        ("none", "none", "kv", None)
    }
    assert {63, 64, 65} <= {
        x.seq for x in some(attncheck.kernel(plain, op="delta_rule"), count=200)
    }


def test_a_kernel_without_gradients_claims_none_of_the_final_state():
    forward = attncheck.kernel(plain, op="delta_rule", accepts={"grad": False})
    assert not forward.choices.allows("final_grad", True)
    assert attncheck.kernel(plain, op="delta_rule").choices.allows("final_grad", True)


def test_storage_is_always_on_unless_its_keyword_has_a_default():
    always = attncheck.kernel(lambda q, k, v, g, beta, *, cu_seqlens: 0, op="delta_rule")
    either = attncheck.kernel(lambda q, k, v, g, beta, *, cu_seqlens=None: 0, op="delta_rule")
    assert {x.varlen for x in some(always)} == {"packed"}
    assert {x.varlen for x in some(either)} == {"packed", "none"}
    assert any(0 in x.lengths for x in some(always))


def test_a_built_in_value_is_drawn_and_adopted():
    def transposed(q, k, v, g, beta, *, initial_state):
        return chunked(q, k, v, g, beta, initial_state=initial_state, state_layout="vk")

    kernel = attncheck.kernel(transposed, op="delta_rule", accepts={"state_layout": "vk"})
    assert {x.state_layout for x in some(kernel)} == {"vk"}
    case = "op=delta_rule seq=3 head_dim=32 initial_state=true"
    assert "state_layout=vk" in attncheck.check_case(kernel, case, properties="values").text


@pytest.mark.parametrize(
    ("function", "declarations", "message"),
    [
        (plain, {}, 'g is a parameter of op=delta_rule, and not of op=attention.*op="delta_rule"'),
        (lambda q, k, v, *, initial_state: 0, {}, "initial_state is a parameter of op=delta_rule"),
        (lambda x, weight: 0, {}, "x is a parameter of op=rms_norm"),
        (
            lambda q, k, v, g, beta, *, causal: 0,
            {"op": "delta_rule"},
            "causal is a parameter of op=attention",
        ),
        (lambda q, k, v, g, beta, *, scael: 0, {"op": "delta_rule"}, "did you mean scale"),
        (lambda q, k, v: 0, {"op": "delta_rule"}, "must start with q, k, v, g, beta"),
        (
            lambda q, k, v, g, beta, *, state_pool: 0,
            {"op": "delta_rule"},
            "also needs state_indices",
        ),
        (plain, {"op": "delta"}, "op: unknown op 'delta'"),
        (plain, {"op": "delta_rule", "layout": "bshd"}, "layout is a declaration of op=attention"),
        (
            plain,
            {"op": "delta_rule", "accepts": {"causal": True}},
            "causal is a case field of op=attention",
        ),
        (
            plain,
            {"op": "delta_rule", "accepts": {"initial_state": True}},
            "must name initial_state",
        ),
        (plain, {"op": "delta_rule", "gradients": ["bias"]}, "gradients: unknown value"),
    ],
)
def test_a_wrong_declaration_says_why(function, declarations, message):
    with pytest.raises(InputError, match=message):
        attncheck.kernel(function, **declarations)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "replay seq_q=3 --kernel delta-rule",
            "kernel of op=delta_rule, and the case is of op=attention",
        ),
        ("replay seq=3 --kernel delta-rule", "seq is a case field of op=delta_rule"),
        (
            "replay 'op=rope seq=3' --kernel tiled",
            "kernel of op=attention, and the case is of op=rope",
        ),
        ("replay 'op=rope causal=true' --kernel rope", "causal is a case field of op=attention"),
        ("run release --kernel delta-rule", "the suite release is of op=attention"),
        ("run decode --kernel rms-norm", "the suite decode is of op=attention"),
        ("run own.toml --kernel tiled", "the suite own.toml is of op=delta_rule"),
        ("replay 'op=delta_rule seq=3,4' --kernel delta-rule", "need varlen=packed"),
        ("replay 'op=delta_rule heads_k=2 heads_v=3' --kernel delta-rule", "multiple of heads_k"),
    ],
)
def test_a_case_or_suite_of_another_family_is_a_usage_error(command, line, message):
    Path("own.toml").write_text('op = "delta_rule"\ncases = 2')
    code, _, error = command(line)
    assert (code, message in error) == (2, True), error


@pytest.mark.parametrize("name", ["smoke", "stress", "nightly"])
@pytest.mark.parametrize("op", ["delta_rule", "rope", "rms_norm"])
def test_the_general_suites_serve_every_family_within_their_size(name, op):
    kernel = attncheck.kernels.registry.resolve(op, "cpu")
    own = suite.load(name).of(op)
    for case in some(kernel, name, 40):
        assert case.size <= own.max_elements
        assert parse_case(str(case)) == stored_case(str(case)) == case


def test_no_field_of_another_family_is_by_chance_an_attribute_of_a_case():
    """An adiffs entry reads any field from any case, and must get None for another family's."""
    every = {name for each in FAMILIES.values() for name in each.case.schema.facts}
    for each in FAMILIES.values():
        foreign = every - each.case.schema.facts.keys() - {"group"}
        assert [name for name in foreign if hasattr(each.case, name)] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('op = "rope"\n[rope]\nmax_elements = 9', "of op=rope already"),
        ("[gpu.rms_norm]\nmax_elements = 9", "rms_norm belongs at the top"),
        ("[rope]\ncases = 9", "cases is for the whole suite"),
        ("[rope]\ndraw.causal = true", "causal is a case field of op=attention"),
        ('include = ["op=rope"]', "it is of op=rope, and the suite of op=attention"),
    ],
)
def test_a_suite_with_a_table_in_the_wrong_place_says_so(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        suite.load(tmp_path / "s.toml")


def test_a_suite_serves_the_families_that_it_names(tmp_path):
    (tmp_path / "s.toml").write_text('op = "rope"\n[attention]\ndraw.seq_q = 3')
    found = suite.load(tmp_path / "s.toml")
    assert [op for op in FAMILIES if found.serves(op)] == ["attention", "rope"]
    assert found.of("attention").draw.allowed == {"seq_q": (3,)}
