"""What a watch sees, what it only counts, and that the program cannot tell that it is there."""

import gc
import random
import sys
import threading
import types
import weakref

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode
from toys import Model, at, qkv, sdpa, sound, spoiling, tokens, totals, watching

import attncheck
from attncheck.kernels import tiled
from attncheck.watching import judging

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def training(device):
    """Return every number that a few steps leave behind."""

    def dropping(q, k, v, causal):
        return sdpa(q, k, v, dropout_p=0.2, is_causal=causal)

    def on_itself(q, k, v, causal):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(q, q, q) + q

    random.seed(0)
    model = Model(layer_0=dropping, layer_1=on_itself, layer_2=spoiling(lambda x: x * 2)).to(device)
    native = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).to(device).eval()
    optimiser, found = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        with torch.autocast(device.type, torch.bfloat16):
            found.append(
                model(tokens(device=device) + torch.randn(32, device=device)).square().mean()
            )
        found[-1].backward()
        optimiser.step()
    with torch.no_grad():
        found.append(native(tokens(device=device)))
    found += [x for each in model.parameters() for x in (each, each.grad)]
    return [*found, torch.rand(3), torch.rand(3, device=device), torch.tensor(random.random())]


def test_results_gradients_and_random_streams_keep_their_bits(device, tmp_path):
    plain = training(device)
    with watching(tmp_path) as seen:
        watched = training(device)
    assert all(map(torch.equal, plain, watched))
    assert totals(seen)[0] >= 9
    assert [each.layer for each in seen.failures] == ["layers.2"]


def test_the_programs_modes_see_none_of_the_reference():
    def flops():
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            Model()(tokens()).sum().backward()
        return counter.get_total_flops()

    with watching() as seen, torch.device("cpu"):
        watched = flops()
    assert (watched, totals(seen)) == (flops(), (6, 0))


def test_a_subclass_that_looks_for_sdpa_still_finds_it():
    q, k, v = qkv(5, 9)
    with watching() as seen:
        watched = sdpa(q, k, v, causal_lower_right(5, 9))
    assert torch.equal(watched, sdpa(q, k, v, causal_lower_right(5, 9)))
    assert seen.passed


def test_everything_is_put_back_and_an_error_of_the_program_stands():
    before = torch.compile, flex.flex_attention, flex_attention

    def failing():
        assert flex_attention is flex.flex_attention is not before[1]
        return spoiling(torch.neg)(*qkv()), 1 / 0

    with pytest.raises(ZeroDivisionError) as caught, attncheck.watch() as seen:
        failing()
    assert "wrong result" in caught.value.__notes__[0]
    assert (torch.compile, flex.flex_attention, flex_attention) == before
    sound(*qkv())
    assert totals(seen) == (0, 1)
    assert "watching" not in torch._C._dispatch_dump_table("aten::scaled_dot_product_attention")


def test_a_fault_of_the_harness_does_not_reach_the_program(monkeypatch):
    monkeypatch.setattr(judging, "judged", lambda *_, **__: [][0])
    with watching() as seen:
        sound(*qkv())
    assert not seen.passed
    assert "attncheck raised IndexError" in str(seen)


def test_watches_nest_are_entered_again_and_see_other_threads():
    outer = watching()
    for _ in range(2):
        with outer:
            with watching() as inner:
                thread = threading.Thread(target=sound, args=qkv())
                thread.start(), thread.join()
            sound(*qkv())
    assert (totals(inner), totals(outer)) == ((1, 0), (4, 0))


def test_nothing_is_kept_for_each_call():
    model, alive = Model(1), []

    def objects(calls):
        for _ in range(calls):
            x = tokens()
            alive.append(weakref.ref(x.untyped_storage()))
            model(x), model(x).sum().backward()
        del x
        assert not any(each() for each in alive)
        alive.clear(), gc.collect()
        return len(gc.get_objects())

    with watching(every=2) as seen:
        before = objects(5)
        assert objects(60) - before < 30
    assert totals(seen)[0] > 60


def test_what_a_method_of_the_program_drops_is_freed():
    class Trainer:
        def fit(self):
            teacher = torch.nn.Linear(8, 8)
            alive = weakref.ref(teacher)
            Model(1)(tokens())
            del teacher
            return alive()

    with attncheck.watch():
        assert Trainer().fit() is None


def test_batched_gradients_come_through_and_are_counted():
    q, k, v = qkv(3, batch=1, heads=1, dim=4, dtype=torch.float32)

    def jacobian():
        return torch.autograd.functional.jacobian(lambda q: sound(q, k, v), q, vectorize=True)

    with watching() as seen:
        watched = jacobian()
    assert torch.equal(watched, jacobian())
    assert "its gradients could not be read" in str(seen)


def test_the_fast_path_of_multihead_attention_is_counted_with_its_remedy():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    with watching() as seen, torch.no_grad():
        layer(tokens())
        assert (totals(seen), "set_fastpath_enabled(False)" in str(seen)) == ((0, 0), True)
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            layer(tokens())
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
    assert totals(seen) == (1, 0)


def test_calls_without_values_are_counted_with_the_reason():
    q, k, v = qkv(dtype=torch.float32)
    with watching() as seen, sdpa_kernel(SDPBackend.MATH):
        torch.func.grad(lambda q: sound(q, k, v).sum())(q)
        sound(q.double(), k.double(), v.double())
        sound(q, k[:1], v[:1])
    assert totals(seen) == (0, 0)
    for reason in ("under vmap", "dtype float64", "broadcast along the batch", "NOT TESTED"):
        assert reason in str(seen)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_runs_whole_and_its_calls_are_counted(device, mode):
    torch.compiler.reset()
    model = Model(2, layer_1=attncheck.watched(sound)).to(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

    def results():
        with mode():
            out = compiled(tokens(device=device))
            return out, *(
                torch.autograd.grad(out.square().sum(), [*model.parameters()])
                if out.requires_grad
                else ()
            )

    with watching() as seen:
        watched = [results() for _ in range(3)]
    assert totals(seen) == (0, 0)
    assert "1 call of sound could not be judged: traced by torch.compile" in str(seen)
    assert any(x.startswith("6 calls of sdpa-") and "compiled code" in x for x in seen.warnings)
    torch.compiler.reset()
    assert all(map(torch.equal, watched[0], results()))


@pytest.mark.slow
@pytest.mark.parametrize("table", [None, {}])
def test_an_export_gives_the_same_graph(table):
    def exported():
        return (
            torch.export.export(Model(1), (tokens(),)).run_decompositions(table).graph_module.code
        )

    with watching():
        watched = exported()
    assert watched == exported()


@pytest.mark.gpu
def test_a_cuda_graph_is_captured_and_counted():
    q, k, v = qkv(device="cuda")
    expected, graph = sound(q, k, v), torch.cuda.CUDAGraph()
    with watching() as seen:
        with torch.cuda.graph(graph):
            out, _ = sound(q, k, v), sdpa(q, k, v, dropout_p=0.5)
        graph.replay()
    assert torch.equal(out, expected)
    assert "2 calls of sdpa could not be judged: captured in a CUDA graph" in str(seen)
    assert "1 call of CUDAGraph.replay could not be judged" in str(seen)


def flex_arguments(device):
    slopes = torch.tensor([0.5, 0.25, 0.1, 0.0], device=device)
    mask = flex.create_block_mask(
        lambda b, h, i, j: j <= i + 100 * b, 2, None, 200, 300, device=device
    )
    return {
        "score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i).abs().neg(),
        "block_mask": mask,
    }


@pytest.mark.slow
def test_flex_attention_is_judged_with_its_functions(device, monkeypatch):
    q, k, v = qkv(200, 300, device=device, grad=device.type == "cuda")
    with watching() as seen:
        out = flex_attention(q, k, v, **flex_arguments(device))
        out.requires_grad and out.square().sum().backward()
    assert (seen.rows[0].backend, totals(seen)) == ("flex-eager", (1 + out.requires_grad, 0)), seen

    def forgetful(query, key, value, score_mod=None, block_mask=None):
        return sound(query, key, value)

    monkeypatch.setattr(flex, "flex_attention", forgetful)
    with watching() as seen:
        flex.flex_attention(q, k, v, **flex_arguments(device))
    assert totals(seen) == (0, 1)


@pytest.mark.slow
def test_compiled_flex_attention_is_judged_whenever_it_was_compiled(device, monkeypatch):
    q, k, v = qkv(200, 300, dtype=torch.float32, device=device, grad=device.type == "cuda")
    options = {"backend": "inductor" if device.type == "cuda" else "eager"}
    monkeypatch.setitem(globals(), "earlier", torch.compile(flex_attention, **options))
    with watching() as seen:
        for compiled in (globals()["earlier"], torch.compile(flex_attention, **options)):
            out = compiled(q, k, v, **flex_arguments(device))
            out.requires_grad and out.square().sum().backward()
    assert (seen.rows[0].backend, totals(seen)) == ("flex", (2 + 2 * out.requires_grad, 0)), seen
    assert seen.warnings == []


def test_a_library_is_seen_whether_it_is_imported_before_or_after(tmp_path, monkeypatch):
    source = """
import torch
def flash_attn_qkvpacked_func(qkv, softmax_scale=None, causal=False, sm_margin=0, strange=0):
    q, k, v = qkv.permute(2, 0, 3, 1, 4).float()
    scores = q @ k.mT * (softmax_scale + FAULT)
    return (scores.softmax(-1) @ v).transpose(1, 2).to(qkv.dtype)
FAULT = 0
"""
    (tmp_path / "flash_attn_interface.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    del sys.modules["flash_attn_interface"]
    packed = torch.stack(qkv()).permute(1, 3, 0, 2, 4).requires_grad_()
    with watching() as seen:
        exec("from flash_attn_interface import flash_attn_qkvpacked_func as attend", vars(mine))
        mine.attend(packed, 0.3, sm_margin=4).square().sum().backward()
        mine.attend(packed, 0.3, strange=1)
    assert (seen.rows[0].backend, totals(seen)) == ("flash-attn-3", (2, 0)), seen
    assert "its argument strange is not read" in str(seen)
    assert not hasattr(mine.attend, "__wrapped__")
    sys.modules["flash_attn_interface"].FAULT = 0.02
    with watching() as seen:
        mine.attend(packed, 0.3)
    assert totals(seen) == (0, 1)


@pytest.mark.parametrize(
    "case",
    [
        "heads_q=4 heads_kv=2 seq_q=3,9 seq_k=7,20 varlen=packed causal=true window_left=4",
        "heads_q=2 seq_q=1 seq_k=30,5 paging=block_table sink_logits=true alibi=true softcap=5",
        "heads_q=2 seq_q=4,6 seq_k=9,2 varlen=padded causal=true bias=normal mask=random",
        "heads_q=2 batch=2 seq_q=4 seq_k=9 fp8=e4m3fn fp8_scale=head",
    ],
)
def test_a_kernels_keywords_are_read(case):
    def broken(*tensors, **keywords):
        out, lse = tiled.attention(*tensors, **keywords)
        return at((-1, 0, 0), 5)(out), lse

    broken.__wrapped__ = tiled.attention
    for function, failed in ((tiled.attention, 0), (broken, 1)):
        with watching() as seen:
            attncheck.check_case(
                attncheck.watched(function), case, device="cpu", properties="values", raises=False
            )
        assert (seen.rows[0].checked > 0, min(seen.rows[0].failed, 1)) == (True, failed), seen


def test_a_function_declares_what_it_has_built_in_and_what_does_not_matter():
    def mine(self, query, key, value, block=64):
        return sound(*(x.transpose(1, 2) for x in (query, key, value)), causal=True).transpose(1, 2)

    def checked(**declarations):
        with watching() as seen:
            attncheck.watched(mine, **declarations)(object(), *qkv(), block=32)
        return totals(seen)

    assert checked(causal=True, layout="bshd") == (0, 0)
    assert checked(causal=True, layout="bshd", ignore="block") == (1, 0)
    assert checked(layout="bshd", ignore="block") == (0, 1)


@pytest.mark.parametrize("name", ["static", "of_the_class", "inherited"])
def test_any_method_can_be_named_with_its_declarations(monkeypatch, name):
    def local(q, k, v):
        return sdpa(q, k, v, torch.ones(24, 24, dtype=torch.bool).tril().triu(-3), scale=0.5)

    class Base:
        def inherited(self, q, k, v):
            return local(q, k, v)

    class Mine(Base):
        static = staticmethod(local)
        of_the_class = classmethod(lambda cls, q, k, v: local(q, k, v))

    monkeypatch.setattr(sys.modules["toys"], "Mine", Mine, raising=False)
    before = dict(vars(Mine))
    for words, expected in (
        ("causal=true window=3,none scale=0.5 scores=input", (1, 0)),
        ("", (0, 1)),
    ):
        with watching(functions=f"toys:Mine.{name} {words}") as seen:
            getattr(Mine(), name)(*qkv())
        assert (totals(seen), dict(vars(Mine))) == (expected, before), seen
    assert "Declare any setting" in str(seen)


def test_a_function_that_is_named_must_exist():
    with watching(functions="toys:sound") as seen:
        sys.modules["toys"].sound(*qkv())
    assert (seen.passed, seen.rows[0].backend) == (True, "sound")
    with watching(functions="toys:snd") as seen:
        sound(*qkv())
    assert (seen.passed, "imported no function toys:snd" in str(seen)) == (False, True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: attncheck.watch(every=0), "every: "),
        (lambda: attncheck.watch(rows="some"), "rows: "),
        (lambda: attncheck.watch(max_disk=-1), "max_disk: "),
        (lambda: attncheck.watch(functions="mine.py:attention"), "as it is imported"),
        (lambda: attncheck.watch(functions="toys:sound causal"), "as in causal=true"),
        (lambda: attncheck.watch(functions="toys:sound causal=maybe"), "causal: "),
        (lambda: attncheck.watch(functions="toys:sound casual=true"), "did you mean causal"),
        (lambda: attncheck.watch(functions=sound), "functions: expected text"),
        (lambda: attncheck.watch(layers=7), "layers: expected text"),
        (lambda: attncheck.watch(Model(1)), "needs no model"),
        (lambda: attncheck.watched(sound, casual=True), "did you mean causal"),
        (lambda: attncheck.watched(sound, layout="hsd"), "layout: "),
        (lambda: attncheck.watched(sound, arithmetic="eager"), "must be an attncheck.Arithmetic"),
    ],
)
def test_a_wrong_option_says_why(make, message):
    with pytest.raises(attncheck.InputError, match=message):
        make()
