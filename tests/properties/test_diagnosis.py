"""A diagnosis names the fault, its remedy works, and it is silent without evidence."""

import re

import pytest
import torch
from judging import tiled_with, tried

import attncheck
from attncheck.kernels import faults, tiled


def explained(kernel, case):
    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check_case(kernel, case, device="cpu", properties="values")
    return caught.value.report.text


def top_left(q, k, v, *, causal):
    return tiled.attention(q, k, v, causal=causal, align="top_left")


def base_2(q, k, v):
    out, lse = tiled.attention(q, k, v)
    return out, lse / torch.tensor(2.0).log()


def counts_its_window(q, k, v, *, causal, window):
    left = None if window[0] is None else window[0] - 1
    return tiled.attention(q, k, v, causal=causal, window=(left, window[1]))


def interleaved(q, k, v, *, bias, sink_logits, dropout_p, seed):
    k, v = (each.repeat(1, q.shape[1] // k.shape[1], 1, 1) for each in (k, v))
    return tiled.attention(
        q, k, v, bias=bias, sink_logits=sink_logits, dropout_p=dropout_p, seed=seed
    )


def scales_its_sink(q, k, v, *, scale, sink_logits):
    sinks = None if sink_logits is None else sink_logits * scale
    return tiled.attention(q, k, v, scale=scale, sink_logits=sinks)


CONVENTIONS = [
    (top_left, "seq_q=1 seq_k=2 causal=true", 'align="top_left"'),
    (base_2, "seq_q=1", "lse_base=2"),
    (counts_its_window, "seq_q=2 causal=true window_left=0", 'exclusive_window="left"'),
    (interleaved, "heads_q=6 heads_kv=2 seq_q=5 bias=normal sink_logits=true", 'gqa="interleaved"'),
    (interleaved, "heads_q=4 heads_kv=2 seq_q=5 dropout_p=0.5", 'gqa="interleaved"'),
    (scales_its_sink, "seq_q=1 sink_logits=true", "scaled_sinks=True"),
]


@pytest.mark.parametrize(("function", "case", "declaration"), CONVENTIONS)
def test_the_declaration_that_is_given_fixes_a_convention(function, case, declaration):
    assert re.findall(r"attncheck.kernel\((.*)\)\.", explained(function, case))[-1] == declaration
    declared = eval(f"attncheck.kernel(function, {declaration})")
    assert tried(declared, case).status == "pass"
    assert attncheck.check(declared, cases=8, device="cpu").passed


def window(change):
    return lambda given: {"window": change(*given["window"])}


@pytest.mark.parametrize(
    ("change", "case", "says"),
    [
        (lambda x: {"softcap": None}, "softcap=1", "fit a kernel that ignores softcap."),
        (lambda x: {"causal": False}, "causal=true", "fit a kernel that ignores causal."),
        (lambda x: {"scale": None}, "scale=0.3", "fit a kernel that ignores scale."),
        (lambda x: {"v_descale": None}, "fp8=e5m2", "fit a kernel that ignores v_descale."),
        (
            lambda x: {"mask": x["mask"] if x["mask"] is None else ~x["mask"]},
            "mask=random",
            "inverted",
        ),
        (window(lambda x, y: (x and x + 1, y)), "window_left=2", "one key too wide on the left"),
        (window(lambda x, y: (y, x)), "window_left=2", "sides are swapped"),
    ],
)
def test_a_slip_is_named_and_no_declaration_excuses_it(change, case, says):
    text = explained(tiled_with(change), f"seq_q=9 head_dim=16 {case}")
    assert says in text
    assert text.count("The results") == 1
    assert "If that is meant" not in text


def test_a_convention_that_fits_only_by_chance_is_not_named():
    text = explained(
        faults.future_sink_tokens, "seq_q=2 seq_k=3 causal=true window_left=2 sink_tokens=3"
    )
    assert "The results" not in text  # on this case alone, it is as if causal were ignored
    assert "Query 0 sees key 2, which is a future sink token." in text


def test_the_keys_are_named_and_pictured():
    case = "seq_q=4 seq_k=5 causal=true window_left=2 sink_tokens=4 layout_q=sliced"
    text = explained(faults.future_sink_tokens, case)
    assert "Query 0 sees keys 2 and 3, which are future sink tokens." in text
    assert re.findall(r"query \d  (\S+)", text) == ["##++.", "###+.", "####.", "#####"]
    assert "It needs sink_tokens, window_left and causal:" in text
    assert "It does not need layout_q or" in text


@pytest.mark.parametrize(
    ("kernel", "case", "says"),
    [
        (faults.keys_past_the_end, "seq_q=1 seq_k=16", "as if 48 more keys with no value"),
        (
            faults.window_ends_early_in_dk,
            "seq_q=66 window_left=1",
            "in the pass for dK, query 64 misses key 63, which is the first of its window.",
        ),
        (
            faults.dropout_differs_in_backward,
            "seq_q=4 seq_k=7 dropout_p=0.5",
            "Backward does not drop what forward did.",
        ),
        (
            tiled_with(lambda x: {"seed": int(torch.randint(99999, ()))}),
            "seq_q=9 dropout_p=0.5",
            "The seed must fix them.",
        ),
    ],
)
def test_other_faults_get_their_sentence(kernel, case, says):
    assert says in explained(kernel, case)


@pytest.mark.parametrize(
    "kernel",
    [
        tiled_with(lambda x: {"v": x["v"].roll(1, 3)}),
        tiled_with(lambda x: {"q": x["q"].flip(3)}),
        tiled_with(finish=lambda out, lse: (out + 1, lse)),
    ],
)
def test_no_key_is_blamed_for_a_fault_that_is_not_the_masks(kernel):
    text = explained(kernel, "seq_q=9 head_dim=16 causal=true")
    assert not re.search("sees key|misses key|counts key|The results|more key", text)


def test_features_of_which_any_one_will_do_are_not_called_needless():
    kernel = tiled_with(lambda given: {"causal": False, "window": (None, None)})
    text = explained(kernel, "seq_q=9 causal=true window_left=3")
    assert "It fails without any one of window_left and causal, but not without all." in text
