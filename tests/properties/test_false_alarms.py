"""Sound kernels that are easily misjudged pass, and their broken neighbours do not."""

import dataclasses
import functools
import shutil
import subprocess

import pytest
import torch
from judging import judge, scaled_gradient, tiled_with, tried
from torch.utils import cpp_extension
from torch.utils._python_dispatch import _get_current_dispatch_mode

import attncheck
from attncheck import Arithmetic, Case
from attncheck.kernels import faults, sound, tiled

ABYSS = "dtype=fp16 batch=2 heads_q=2 seq_q=511 scale=1.0 values=abyss seed=443 grad=false"
EMPTY = "heads_q=2 seq_q=17 seq_k=12 causal=true"
OPERATOR = """
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

std::vector<at::Tensor> copy(const at::Tensor& given, int64_t rows) {
    auto out = at::empty_like(given);
    out.narrow(2, 0, rows).copy_(given.narrow(2, 0, rows));
    return {out, at::Tensor()};
}
TORCH_LIBRARY(listing, m) { m.def("copy(Tensor given, int rows) -> Tensor[]"); }
TORCH_LIBRARY_IMPL(listing, CPU, m) { m.impl("copy", copy); }
"""


def test_splits_that_are_merged_by_lse_pass_unless_they_are_ruled_out():
    assert not judge(sound.splits_unasked, ABYSS).failed
    strict = dataclasses.replace(sound.splits_unasked, arithmetic=Arithmetic(merged_splits=False))
    assert judge(strict, ABYSS).fits == (Arithmetic(),)


@pytest.mark.parametrize(
    "case",
    [
        "seq_q=4 seq_k=820 head_dim=8 fp8=e5m2 fp8_operands=qkv values=flat seed=610",
        "seq_q=16 seq_k=32768 head_dim=64 scale=0.0001",
    ],
)
def test_level_weights_may_err_with_a_v_that_follows_the_scores(case):
    case += " shared_kv=true grad=false"
    assert judge("tiled", case).status == "pass"
    strict = dataclasses.replace(tiled.attention.arithmetic, level_weights=False)
    assert judge(dataclasses.replace(tiled.attention, arithmetic=strict), case).failed
    assert judge(tiled_with(lambda given: {"scale": 40 * given["scale"]}), case).failed


def with_a_sink(*, starts_at_it, factor=1.0):
    """The sink is in the maximum from the start, or joins at the end by an exp that flushes."""

    def attention(q, k, v, *, scale, sink_logits):
        scores, sink = q.float() @ k.float().mT * scale, sink_logits.float()[:, None, None]
        highest = scores.amax(-1, keepdim=True)
        top = highest.maximum(sink)
        early = top if starts_at_it else highest
        weights, decay = (scores - early).exp(), (early - top).exp()
        decay = decay * (decay >= 2.0**-126)
        total = weights.sum(-1, keepdim=True) * decay + (sink - top).exp() * factor
        return (weights.to(q.dtype).float() @ v.float() * decay / total).to(q.dtype)

    return attncheck.kernel(attention, gradients=[], arithmetic={"normalised_weights": False})


@pytest.mark.parametrize(
    ("starts_at_it", "inputs"), [(True, "dtype=fp16 scale=1"), (False, "dtype=bf16 scale=8")]
)
def test_weights_may_underflow_beside_a_sink(starts_at_it, inputs):
    case = f"{inputs} seq_q=500 seq_k=1 sink_logits=true values=large grad=false"
    assert judge(with_a_sink(starts_at_it=starts_at_it), case).status == "pass"
    assert judge(with_a_sink(starts_at_it=starts_at_it, factor=1.05), case).failed


def test_a_sink_may_be_measured_from_the_largest_score_of_the_keys():
    def attention(q, k, v, *, softcap, sink_logits, factor=1.0):
        scores = softcap * (q.float() @ k.float().mT / (8 * softcap)).tanh()
        top = scores.amax(-1, keepdim=True)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True) + (sink_logits[:, None, None] - top).exp() * factor
        return (weights @ v.float() / total).to(q.dtype), (total.log() + top)[..., 0]

    case = "heads_q=64 seq_q=7 softcap=80 sink_logits=true values=negative grad=false"
    assert judge(attention, case).status == "pass"
    assert judge(attncheck.kernel(attention, arithmetic={"late_sink": False}), case).failed
    assert judge(functools.partial(attention, factor=1.001), case).failed


LONG_ABYSS = "dtype=fp16 seq_q=16 seq_k=8192 head_dim=32 values=abyss grad=false"


def merged_in_a_chain(parts):
    """Each part is merged into a running result by a float32 LSE, as in ring attention."""

    def attention(q, k, v):
        chunks = zip(k.float().chunk(parts, 2), v.float().chunk(parts, 2), strict=True)
        out, lse = 0, torch.tensor(-torch.inf)
        for keys, values in chunks:
            scores = q.float() @ keys.mT / q.shape[3] ** 0.5
            own = scores.logsumexp(-1, keepdim=True)
            both = torch.logaddexp(lse, own)
            out = out * (lse - both).exp() + scores.softmax(-1) @ values * (own - both).exp()
            lse = both
        return out.to(q.dtype)

    return attncheck.kernel(attention, gradients=[])


@pytest.mark.parametrize(("parts", "status"), [(8, "pass"), (64, "pass"), (1024, "fail")])
def test_a_chain_of_merges_passes_until_its_lse_stalls(parts, status):
    assert judge(merged_in_a_chain(parts), LONG_ABYSS).status == status


def test_a_narrow_accumulator_passes_on_long_rows_of_huge_logits():
    case = "dtype=fp16 batch=5 seq_q=74 seq_k=8193 head_dim=16 scale=1.0 values=abyss seed=212"
    assert judge(sound.narrow_accumulator, case).status == "pass"


def test_sinks_come_in_the_dtype_that_is_declared():
    seen = []

    def attention(q, k, v, *, sink_logits):
        seen.append(sink_logits.dtype)
        return tiled.attention(q, k, v, sink_logits=sink_logits.to(q.dtype).float())

    case = "heads_q=8 seq_q=2 sink_logits=true"
    assert judge(attncheck.kernel(attention, sink_dtype="input"), case).status == "pass"
    undeclared = judge(attention, case)
    assert (undeclared.kind, 'sink_dtype="input"' in undeclared.message) == ("imprecise", True)
    assert seen[:2] == [torch.bfloat16, torch.float32]
    assert "sink_dtype" not in str(Case.parse(case))


def test_only_the_empty_rows_go_unchecked():
    result = tried(sound.fp32_softmax, EMPTY)
    assert (result.status, "empty rows" in result.unchecked) == ("pass", True)
    assert result.measurements["dq"].informative
    assert judge(faults.diagonal_off_beside_empty_rows, EMPTY).kind == "wrong"


def test_an_error_beside_undefined_rows_declines_the_case():
    def attention(q, k, v, *, causal):
        raise ValueError("a row has no key")

    kernel = attncheck.kernel(attention, empty_rows=False)
    assert judge(kernel, EMPTY).status == "declined"
    assert judge(kernel, "seq_q=12 causal=true").kind == "error"


def ignoring(q, k, v):
    out, lse = tiled.attention(q, k, v)
    return out, lse.detach() + 0 * lse


def detached(q, k, v):
    out, lse = tiled.attention(q, k, v)
    return out, lse.detach()


@pytest.mark.parametrize("function", [ignoring, detached])
def test_a_gradient_of_lse_may_be_left_out_unless_it_is_declared(function):
    result = tried(function, "seq_q=20", "lse-gradient")
    assert (result.status, result.trials) == ("pass", ())
    assert "LSE's gradient" in result.unchecked
    assert tried(attncheck.kernel(function, lse_gradient=True), "seq_q=20", "lse-gradient").failed


@pytest.mark.parametrize("kernel", [tiled.attention, sound.fp32_softmax, sound.online])
@pytest.mark.parametrize("case", ["softcap=5", "bias=normal causal=true heads_q=4 heads_kv=2"])
def test_a_right_gradient_of_lse_passes(kernel, case):
    result = tried(kernel, f"seq_q=20 seq_k=70 {case}", "lse-gradient")
    assert (result.status, result.trials) == ("pass", ("lse-gradient",))


@pytest.mark.parametrize("name", ["guards", "freed"])
def test_an_error_that_needs_our_watch_is_not_the_kernels(name):
    def shy(q, k, v):
        assert _get_current_dispatch_mode() is None
        return tiled.attention(q, k, v)

    result = tried(shy, "seq_q=5", name)
    assert (result.status, "its own allocations" in result.unchecked) == ("pass", True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_watch_sees_inside_an_operator_that_returns_an_undefined_tensor(tmp_path):
    (tmp_path / "copy.cpp").write_text(OPERATOR)
    paths = [f"-I{x}" for x in cpp_extension.include_paths()]
    paths += [f"-L{x}" for x in cpp_extension.library_paths()]
    paths += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "copy.cpp", *paths, "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, "-o", "copy.so"], cwd=tmp_path, check=True)
    torch.ops.load_library(tmp_path / "copy.so")

    def copying(rows):
        def attention(q, k, v):
            return torch.ops.listing.copy(tiled.attention(q, k, v)[0], rows)[0]

        return attention

    result = tried(copying(5), "seq_q=5 grad=false", "guards", "freed")
    assert (result.status, {*result.trials}) == ("pass", {"guards", "freed"})
    assert "its own allocations" not in result.unchecked
    assert tried(copying(4), "seq_q=5 grad=false", "freed").failed


@pytest.mark.parametrize(
    "case", ["seq_q=30 seq_k=20 causal=true", "batch=2 seq_q=9,20 seq_k=30,11 varlen=padded"]
)
def test_a_wrong_gradient_of_lse_fails_beside_idle_rows_too(case):
    flipped = tiled_with(
        finish=lambda out, lse: (out, scaled_gradient(lse, -1).where(lse.isfinite(), lse.detach()))
    )
    sound = dataclasses.replace(tiled.attention, lse_gradient=False)
    assert tried(sound, case, "lse-gradient").trials == ("lse-gradient",)
    result = tried(dataclasses.replace(flipped, lse_gradient=False), case, "lse-gradient")
    assert (result.status, result.trial) == ("fail", "lse-gradient")


@pytest.mark.parametrize(("longest", "fails"), [(0, False), (32, True)])
def test_an_lse_that_is_detached_on_some_paths_only_fails(longest, fails):
    def attention(q, k, v, *, scale):
        out, lse = tiled.attention(q, k, v, scale=scale)
        return out, lse if k.shape[2] <= longest else lse.detach()

    result = tried(attention, "seq_q=20 seq_k=70", "lse-gradient")
    assert (result.failed, bool(result.unchecked)) == (fails, not fails)
