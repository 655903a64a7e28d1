"""What a watch says of sound and broken calls, and where."""

import math
import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from toys import Model, at, qkv, sdpa, sound, spoiling, tokens, totals, verdicts, watching

import attncheck
from attncheck.watching import sample

BACKENDS = {
    "sdpa-math": SDPBackend.MATH,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
}


@pytest.mark.parametrize("dropout_p", [0, 0.25])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_of_sdpa_is_named_and_passes(device, backend, dtype, dropout_p):
    q, k, v = qkv(40, 72, dim=32, dtype=dtype, device=device, grad=True)
    with sdpa_kernel(BACKENDS[backend]):
        try:
            with warnings.catch_warnings(action="ignore"):
                sdpa(q, k, v, dropout_p=dropout_p, is_causal=True)
        except RuntimeError:
            pytest.skip("the backend does not take this")
        with watching() as seen:
            out = sdpa(q, k, v, dropout_p=dropout_p, is_causal=True)
            out.backward(torch.randn_like(out))
    assert [(x.backend, x.phase, x.checked, x.failed) for x in seen.rows] == [
        (backend, "forward", 1, 0),
        (backend, "backward", 1, 0),
    ], seen


def test_masks_biases_and_other_numbers_of_axes_pass(device):
    q, k, v = qkv(9, 16, heads_kv=2, device=device)
    mask = torch.rand(2, 1, 9, 16, generator=torch.Generator().manual_seed(0)).to(device) > 0.5
    mask[0, 0, 3] = False
    fill = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, torch.finfo(q.dtype).min)
    with watching() as seen, torch.inference_mode():
        for given in (mask, fill, mask[0, 0], fill[:, :, :1].expand(2, 4, 9, 16)):
            sdpa(q, k, v, given, scale=0.4, enable_gqa=True)
        sdpa(q[0, 0], k[0, 0], v[0, 0])
        sdpa(q[0, :2], k[0], v[0], mask[0])
        sdpa(*(x[:, None, :2].expand(2, 3, -1, -1, -1) for x in (q, k, v)), mask[:, None])
    assert totals(seen) == (7, 0), seen


def test_a_fault_is_named_with_its_layer_and_the_others_pass(device):
    model = Model(layer_1=spoiling(lambda out: out * 1.02)).to(device)
    raising = pytest.raises(attncheck.CheckFailed, match=r"FAIL layers\.1 at step 0: wrong")
    with raising as caught, attncheck.watch() as seen:
        model(tokens(device=device)).sum().backward()
    assert verdicts(seen) == {
        **{(f"layers.{n}", phase): (1, 0) for n in (0, 2) for phase in ("forward", "backward")},
        ("layers.1", "forward"): (1, 1),
    }
    (failure,) = seen.failures
    assert (failure.model, failure.layer, failure.step) == ("Model", "layers.1", 0)
    assert caught.value.report.tensors["out"].label == "wrong"


@pytest.mark.parametrize("name", "qkv")
def test_a_wrong_gradient_is_told_from_the_others(device, name):
    model = Model(layer_2=spoiling(lambda x: x * 1.05, gradient_of=name)).to(device)
    with watching() as seen:
        model(tokens(device=device)).square().sum().backward()
    (failure,) = seen.failures
    assert (failure.layer, failure.phase) == ("layers.2", "backward")
    assert [x for x, y in failure.report.tensors.items() if y.verdict == "fail"] == [f"d{name}"]


def test_the_first_failure_is_diagnosed():
    forgets = attncheck.watched(lambda q, k, v, *, causal: sound(q, k, v))
    with watching() as seen:
        forgets(*qkv(), causal=True)
    assert "out would pass with causal=False." in str(seen)
    assert "sdpa-flash was right for what it was given" in str(seen)
    with watching() as seen:
        attncheck.watched(lambda q, k, v: spoiling(torch.neg)(q, k, v))(*qkv())
    assert (totals(seen), "was right" in str(seen)) == ((0, 1), False)


def test_a_function_is_held_to_the_arithmetic_that_it_declares():
    def plain(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    q, k, v = (3 * each for each in qkv(64))
    with watching() as seen:
        attncheck.watched(plain)(q, k, v)
    assert (seen.rows[0].label, 'Arithmetic(scores="input")' in str(seen)) == ("imprecise", True)
    with attncheck.watch() as seen:
        attncheck.watched(arithmetic=attncheck.Arithmetic(scores="input"))(plain)(q, k, v)
    assert seen.passed


def test_a_gradient_is_that_of_the_call_alone():
    q, k, v = qkv(grad=True)
    with watching() as seen:
        (sound(q, k, v).sum() + 7 * sound(q, k, 2 * v).sum() + (q * k * v).sum()).backward()
        torch.autograd.grad(sound(q, k, v).square().sum(), [k])
        with sdpa_kernel(SDPBackend.MATH):
            (dq,) = torch.autograd.grad(sound(q, k, v).square().sum(), [q], create_graph=True)
        dq.square().sum().backward()
    assert totals(seen) == (8, 0), seen


def test_gradients_that_cannot_be_told_apart_are_not_judged():
    @attncheck.watched
    def with_weights(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, weights

    q, k, v = qkv(dtype=torch.float32, grad=True)
    with watching() as seen:
        with_weights(q, k, v)[0].square().sum().backward()
        assert totals(seen) == (2, 0)
        sum(each.square().sum() for each in with_weights(q, k, v)).backward()
        sound(q, q, q).sum().backward()
    assert totals(seen) == (4, 0), seen
    assert "has a gradient too" in str(seen)
    assert "are one tensor" in str(seen)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_layer_is_judged_once_under_its_own_name(device, use_reentrant):
    class Checkpointed(Model):
        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=use_reentrant)
            return x

    model = Checkpointed(2).to(device)
    with watching() as seen:
        model(tokens(device=device).requires_grad_()).square().sum().backward()
    assert [(x.layer, x.phase, x.calls, x.checked, x.step) for x in seen.rows] == [
        (f"layers.{n}", phase, 1, 1, 0) for phase in ("forward", "backward") for n in (0, 1)
    ]


def test_nan_is_blamed_on_the_layer_that_made_it_in_a_step_that_was_not_due(device):
    steps = iter(range(10))
    nan = spoiling(lambda out: at((1, 0, 3), math.nan)(out) if next(steps) == 5 else out)
    model = Model(layer_1=nan).to(device)
    with watching(every=100) as seen, torch.no_grad():
        for _ in range(7):
            model(tokens(device=device))
    (failure,) = seen.failures
    assert (failure.layer, failure.step) == ("layers.1", 5)
    assert failure.report.tensors["out"].place == {"batch": 1, "head": 0, "row": 3, "dim": 0}
    assert "this call made it" in failure.report.text
    assert (
        "came in with q, k and v, so it was made earlier: 1 call, first layers.2 at step 5"
        in str(seen)
    )


def test_nan_that_came_in_fails_nothing():
    x = tokens()
    with warnings.catch_warnings(record=True, action="always") as caught, attncheck.watch() as seen:
        Model(1)(x).backward(torch.full_like(x, math.nan))
        Model(1)(at((0, 2), math.inf)(x))
    assert totals(seen) == (1, 0)
    assert {"dout", "q"} == {str(x.message).split()[6].strip(",") for x in caught[:2]}


def test_nan_from_an_unchecked_backward_pass_makes_the_next_one_due():
    steps = iter(range(10))
    nan = spoiling(lambda x: x * math.nan if next(steps) > 2 else x, gradient_of="k")
    with watching(every=100) as seen:
        model = Model(1, layer_0=nan)
        for _ in range(5):
            model(tokens()).sum().backward()
    assert "made NaN or infinity from a finite dout: 1 call, first layers.0 at step 3" in str(seen)
    assert [(x.step, x.report.tensors["dk"].label) for x in seen.failures] == [(4, "nan")]


def test_fp16_near_its_limit_draws_a_warning_and_a_loss_scale_no_failure(device):
    q, k, v = qkv(dtype=torch.float16, device=device, grad=True)
    with watching() as seen:
        sound(q, k, v)
    assert seen.warnings == []
    with watching() as seen:
        sound(q * 60, k * 60, v, scale=1e-4)
        out = sound(q * 4, k * 4, v * 50)
        out.backward(torch.full_like(out, 60000))
    assert seen.passed, seen
    assert "scores that are kept in fp16 overflow at 65,504: 1 call" in seen.warnings[0]
    assert "a gradient overflowed fp16" in seen.warnings[1]


def test_a_result_that_zeros_would_match_is_no_pass():
    q, k, v = qkv()
    with pytest.raises(attncheck.CheckFailed, match="zeros would have passed"), attncheck.watch():
        sound(q, k, 0 * v)


def test_a_block_without_attention_is_no_pass():
    with pytest.raises(attncheck.CheckFailed, match="NOT TESTED: no call"), attncheck.watch():
        torch.ones(3).sum()


def test_layers_and_every_choose_the_calls():
    model = Model(12)
    with watching(layers=["layers.1", "*.3"], every=4) as seen, torch.no_grad():
        for _ in range(12):
            model(tokens())
    # The first call of a layer is checked whether it has the turn or not.
    assert verdicts(seen) == {("layers.1", "forward"): (3, 0), ("layers.3", "forward"): (4, 0)}
    assert "120 calls came from layers that were not chosen" in str(seen)
    assert seen.warnings == []


def test_sampled_rows_pass_and_fail_in_out_and_dq():
    q, k, v = qkv(200, grad=True)
    broken = [spoiling(at((..., -1, 0), 3)), spoiling(at((..., -1, 0), 3), gradient_of="q")]
    for attend, failed in zip([sound, *broken], [[], ["out"], ["dq"]], strict=True):
        with watching(rows=16) as seen:
            attend(q, k, v, causal=True).square().sum().backward()
        assert [x for x, y in seen.report.tensors.items() if y.verdict == "fail"] == failed
        assert all(seen.report.tensors[name].place["row"] == 199 for name in failed)
    assert "2 checks took only some sequences, heads or rows, and 1 had no dk and dv" in str(seen)


@pytest.mark.parametrize("grad", [False, True])
def test_the_parts_of_a_large_call_take_turns_and_keep_their_places(monkeypatch, grad):
    monkeypatch.setitem(sample.MOST_ELEMENTS, "cpu", 3000)
    for sequence, head in [(0, 1), (0, 2), (1, 0), (1, 3)]:
        broken = spoiling(at((sequence, head, 5, 2), 9))
        with watching() as seen:
            for _ in range(4):
                broken(*qkv(heads_kv=2, grad=grad))
        assert totals(seen) == (3, 1)
        assert [*seen.report.tensors["out"].place.values()] == [sequence, head, 5, 2]
        assert f"batch {sequence}, head {head}, row 5, dim 2: got 9" in str(seen)
    with watching(rows="all") as seen:
        broken(*qkv(heads_kv=2))
    assert totals(seen) == (0, 1)


@pytest.mark.parametrize("head", range(4))
def test_every_head_of_a_lone_sequence_gets_its_turn(monkeypatch, head):
    monkeypatch.setitem(sample.MOST_ELEMENTS, "cpu", 1500)
    with watching() as seen:
        for _ in range(4):
            spoiling(at((0, head, 5, 2), 9))(*qkv(batch=1))
    assert totals(seen) == (3, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_neither_of_two_calls_that_alternate_is_always_missed(order):
    pair = [spoiling(lambda out: out), spoiling(torch.neg)][::order]
    with watching(every=4) as seen:
        for attend in pair * 20:
            attend(*qkv(4))
    assert min(totals(seen)) > 1


def test_a_gradient_that_is_none_counts_as_zeros_and_a_cut_graph_draws_a_warning():
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda context, k: k.clone())
        backward = staticmethod(lambda context, gradient: None)

    def seen_of(change, wanted):
        given = dict(zip("qkv", qkv(grad=True), strict=True))
        attend = attncheck.watched(lambda q, k, v: sound(q, change(k), v))
        with watching() as seen:
            loss = attend(*given.values()).square().sum()
            torch.autograd.grad(loss, [given[x] for x in wanted], allow_unused=True)
        return seen

    assert seen_of(Forgetful.apply, "qkv").report.tensors["dk"].verdict == "fail"
    assert totals(seen_of(Forgetful.apply, "qv")) == (2, 0)
    assert seen_of(torch.clone, "qkv").warnings == []
    assert seen_of(torch.detach, "qkv").warnings[0].startswith("no gradient can reach k through")


def test_a_function_whose_inputs_are_no_longer_there_is_not_blamed(device):
    @attncheck.watched
    def scaling(q, k, v):
        return sound(q.mul_(0.25), k, v, scale=1)

    with watching() as seen, torch.inference_mode():
        scaling(*qkv(device=device))
        with torch.autocast(device.type, torch.bfloat16):
            attncheck.watched(sound)(*qkv(dtype=torch.float32, device=device))
    assert totals(seen) == (0, 0)
    assert "it changed q, k or v in place" in str(seen)
    assert "cast q, k and v before the call" in str(seen)


def test_a_report_that_passed_has_its_tensors():
    with attncheck.watch() as seen:
        Model()(tokens()).square().sum().backward()
    tensors = seen.report.tensors
    assert {x: y.verdict for x, y in tensors.items()} == dict.fromkeys(
        ("out", "dq", "dk", "dv"), "pass"
    )
    assert max(each.load for each in tensors.values()) == max(row.load for row in seen.rows)


def test_layers_that_are_called_one_by_one_keep_their_paths():
    model, x = Model(20, layer_18=spoiling(torch.neg)), tokens()
    with watching() as seen, torch.no_grad():
        for layer in model.layers:
            x = layer(x)
    assert [(each.model, each.layer) for each in seen.failures] == [("Model", "layers.18")]


def test_two_models_are_told_apart_and_a_silent_module_is_named():
    first, second = Model(1), Model(2, layer_1=lambda q, k, v, causal: v)
    with watching() as seen:
        first(tokens()), second.forward(tokens())
    assert [(row.model, row.layer) for row in seen.rows] == [
        ("Model", "layers.0"),
        ("Model 2", "layers.0"),
    ]
    assert seen.warnings[0].startswith("No call was seen in Model 2: layers.1.")
