"""The paths that a call takes: branches in Python, and what Triton specialises on."""

import sys

import pytest
import torch
import unruly

import attncheck
from attncheck import Case
from attncheck.properties.check import Setup
from attncheck.properties.signature import branches, signature_of

PARTITION = 256
CPU = torch.device("cpu")


def paths(function, text, device=CPU):
    kernel = attncheck.kernel(function, gqa=False)
    return signature_of(Setup(kernel, device), Case.parse(f"seq_q=4 seq_k=9 {text}"))


def taken(function, *arguments):
    with branches.watched(found := {}):
        function(*arguments)
    return {name.partition(": ")[2]: path for name, path in found.items() if ": " in name}


def test_each_part_of_a_condition_is_a_path_with_its_numbers():
    def choose(rows, keys, mask):
        if rows == 1 and keys > 2 * PARTITION and mask is None:
            return 77
        return 3 if 8 < rows <= 16 else 0

    assert [*taken(choose, 1, 600, None)] == ["rows == 1", "keys > 2 * PARTITION", "mask is None"]
    found = taken(choose, 1, 5, None)
    assert [*found] == ["rows == 1", "not (keys > 2 * PARTITION)", "not (8 < rows <= 16)"]
    path = found["not (keys > 2 * PARTITION)"]
    assert path.other_side.endswith("choose: keys > 2 * PARTITION")
    assert (path.numbers, 77 in path.near) == ((2, 256), True)
    assert "not (8 < rows <= 16) #2" in taken(choose, 20, 5, None)


def test_a_long_jump_is_seen_and_a_long_loop_is_not_watched_to_its_end():
    source = (
        "def f(x):\n if x:\n"
        + "  x += 1\n" * 200
        + " for n in range(10**5):\n  if n == 99999: x = 0"
    )
    exec(source, scope := {"__name__": "mine"})
    assert [*taken(scope["f"], 0)] == [
        "not (the condition in line 2)",
        "not (the condition in line 204)",
    ]
    assert "the condition in line 2" in taken(scope["f"], 1)


def test_a_debugger_keeps_its_trace():
    def debugger(*_):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        assert not taken(lambda x: 1 if x else 2, 1)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)


def test_backward_has_paths_and_neither_torch_nor_the_harness_has(device):
    class Passes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            return q.clone()

        @staticmethod
        def backward(ctx, dout):
            return dout if dout.shape[2] > 2 else -dout

    def attention(q, k, v):
        return unruly.sound(Passes.apply(q), k, v)

    found = [x for x in paths(attention, "", device) if not x.startswith("launches ")]
    assert len(found) == 5
    assert found[-1].endswith("Passes.backward: dout.shape[2] > 2")
    assert len(paths(attention, "grad=false")) == 3


def test_a_decline_has_an_empty_signature_and_an_error_has_none():
    def attention(q, k, v):
        raise attncheck.Unsupported if q.shape[3] == 32 else ValueError

    assert (paths(attention, "head_dim=32"), paths(attention, "head_dim=64")) == ({}, None)
    assert sys.gettrace() is None


@pytest.mark.slow
def test_a_compiled_kernel_is_not_disturbed():
    compiled = torch.compile(unruly.sound, backend="eager", fullgraph=True)

    def attention(q, k, v):
        return compiled(q, k, v) if q.shape[2] > 1 else unruly.sound(q, k, v)

    assert any(x.endswith("attention: q.shape[2] > 1") for x in paths(attention, ""))
    assert attncheck.check_case(attention, "seq_q=4 seq_k=9", properties="values").passed


@pytest.mark.slow
def test_triton_gives_its_constexprs_and_the_integers_that_it_specialises_on(device):
    triton = pytest.importorskip("triton")
    globals()["tl"] = triton.language

    @triton.jit(do_not_specialize=["rows"])
    def fill(x, rows, keys, WIDE: tl.constexpr):  # noqa: F821
        tl.store(x, 0.0)  # noqa: F821

    def attention(q, k, v):
        fill[(1,)](q.new_empty(1), q.shape[2], k.shape[2], WIDE=q.shape[3] > 64)
        return unruly.sound(q, k, v)

    def of_fill(text):
        kernel = attncheck.kernel(attention, gqa=False)
        found = signature_of(Setup(kernel, device), Case.parse(f"dtype=fp16 {text}"))
        return [x.removeprefix("fill: ") for x in found if x.startswith("fill: ")]

    assert of_fill("seq_q=1 seq_k=32") == ["keys is a multiple of 16", "WIDE is False"]
    assert of_fill("seq_q=3 seq_k=1 head_dim=128") == ["keys is 1", "WIDE is True"]


@pytest.mark.gpu
def test_a_gpu_names_the_kernels_that_were_launched():
    from attncheck.kernels import registry

    gpu = torch.device("cuda", 0)
    setup = Setup(registry.resolve("sdpa-flash", gpu), gpu)
    found = [signature_of(setup, Case(head_dim=dim)) for dim in (64, 64, 128)]
    launched = [{x for x in each if x.startswith("launches ") and "flash" in x} for each in found]
    assert set() != launched[0] == launched[1] != launched[2]
