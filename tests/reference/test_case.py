import dataclasses

import pytest
import torch
from hypothesis import given, settings

from attncheck import Case, InputError, strategies
from attncheck.reference.choices import Choices


@pytest.mark.slow
@settings(max_examples=200)
@given(strategies.cases())
def test_the_text_form_reads_back(case):
    assert Case.parse(str(case)) == case
    assert hash(Case.parse(str(case))) == hash(case)


def test_omitted_fields_follow_the_others():
    case = Case.parse("heads_q=4 seq_q=3,0,5 varlen=packed head_dim=32")
    assert (case.batch, case.heads_kv, case.seq_k, case.value_dim) == (3, 4, (3, 0, 5), 32)
    with pytest.raises(dataclasses.FrozenInstanceError):
        case.batch = 2


@pytest.mark.parametrize(
    "text",
    [
        "dtype=fp16 seq_q=7 causal=true",
        "\ufeff DTYPE=Float16\r\n  Seq_Q = 7\tcausal=True \r\n",
        "dtype=torch.float16, seq-q=7, causal=1",
        "\u201cdtype=half\u00a0seq_q=7 causal=yes\u201d",
        "dtype=fp16 \\\n  seq_q=7\\\r\n  causal=true \\",
        "version=1 causal=true seq_q=7 dtype=fp16",
    ],
)
def test_spellings_read_alike(text):
    assert Case.parse(text) == Case(dtype=torch.float16, seq_q=7, causal=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the case is empty"),
        ("seq_qq=3", "did you mean seq_q"),
        ("causal", "expected field=value"),
        ("seq_q=3 seq_q=4", "seq_q twice"),
        ("seq_q=-1", "seq_q: expected a whole number"),
        ("seq_q=" + "9" * 5000, "seq_q: expected a whole number"),
        ("seq_q=1" + ",1" * 500_000, "may have 500,000 characters"),
        ("seq_q=4,096", "write 4096"),
        ("seq_q=0", "at least one query"),
        ("scale=nan", "scale: expected a number"),
        ("dropout_p=1", "dropout_p: expected a probability"),
        ("dtype=e5m2", "write fp8=e5m2"),
        ("heads_q=3 heads_kv=2", "not a multiple"),
        ("seq_q=3,4", "need varlen"),
        ("batch=3 seq_q=3,4 varlen=packed", "lists 2 lengths"),
        ("page_size=4", "means nothing with paging=none"),
        ("fp8=e5m2 fp8_scale=page", "needs paging"),
        ("fp8=e5m2 fp8_operands=qkv dtype=fp16", "needs dtype=bf16"),
        ("shared_kv=true value_dim=128", "cannot exceed head_dim"),
        ("version=2 seq_q=1", "needs a newer attncheck"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_cases_name_their_cause(text, message):
    with pytest.raises(InputError, match=message):
        Case.parse(text)


def test_switching_a_feature_off_resets_what_qualifies_it():
    paged = Case(paging="csr", page_size=3, page_layout="hnd")
    assert paged.replace(paging="none") == Case()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (range(8, 577), range(8, 1025, 8)),
        (range(3, 100, 6), range(1, 90, 4)),
        (range(50, 60), range(1, 51)),
        (range(2, 50, 2), range(1, 50, 2)),
        (range(1, 9), [4, 16]),
    ],
)
def test_choices_intersect_like_sets(first, second):
    for one, other in ((first, second), (second, first)):
        both = Choices({"head_dim": one}) & Choices({"head_dim": other})
        assert set(both.allowed["head_dim"]) == set(first) & set(second)
