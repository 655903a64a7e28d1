"""The SageAttention adapters, on a stand-in that rounds where release 1.0.6 does."""

import dataclasses
import importlib.util
import itertools
import math
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from judging import judge, tried

import attncheck
from attncheck import Case
from attncheck.kernels import adapters

pytest.importorskip("triton")
VARIABLE = "ATTNCHECK_SAGEATTENTION_SOURCE"


@dataclasses.dataclass
class StandIn:
    largest_code: int = 127
    keys_in_a_block: int = 64
    hides_the_tail: bool = True  # the release lets a partial tile's spare keys score 0
    weights: torch.dtype = torch.float16
    __file__ = __file__

    def rounded(self, x, tokens):
        blocks = []
        for block in x.split(tokens, -2):
            step = block.abs().amax((-2, -1), keepdim=True) / self.largest_code
            codes = (block / step).nan_to_num(0)
            blocks.append((codes + 0.5 * codes.sign()).trunc() * step)
        return torch.cat(blocks, -2)

    def attend(self, q, k, v, causal, scale):
        k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
        scores = self.rounded(q.float() * (scale / math.log(2)), 128)
        scores = scores @ self.rounded(k.float(), self.keys_in_a_block).mT
        if causal:
            assert q.shape[-2] == k.shape[-2]
            scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(1)
        elif not self.hides_the_tail:
            scores = torch.nn.functional.pad(scores, (0, -k.shape[-2] % 64))
        out, total, top = torch.zeros(q.shape), 0, torch.tensor(-math.inf)
        for tile, values in zip(scores.split(64, -1), v.half().split(64, -2), strict=True):
            before, top = top, tile.amax(-1, keepdim=True).maximum(top)
            weights, kept, summed = (tile - top).exp2(), (before - top).exp2(), 0
            steps = weights.to(self.weights).split(16, -1), values.split(16, -2)
            for some, theirs in zip(*steps, strict=False):
                summed = (summed + some[..., : theirs.shape[-2]].float() @ theirs.float()).half()
            out, total = out * kept + summed, total * kept + weights.sum(-1, keepdim=True)
        return (out / total).to(q.dtype)

    def sageattn(self, q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None):
        k -= k.mean(2, keepdim=True)
        return self.attend(q, k, v, is_causal, sm_scale)

    def sageattn_varlen(self, q, k, v, starts_q, starts_k, _q, _k, is_causal=False, sm_scale=None):
        k -= k.mean(0, keepdim=True)
        out = torch.zeros_like(q)
        for ours, theirs in zip(*map(itertools.pairwise, (starts_q, starts_k)), strict=True):
            own = q[slice(*ours)], k[slice(*theirs)], v[slice(*theirs)]
            if all(map(len, own)):
                found = self.attend(*(x.transpose(0, 1) for x in own), is_causal, sm_scale)
                out[slice(*ours)] = found.transpose(0, 1)
        return out


def module_on(core):
    path = Path(adapters.__file__).parent / "sageattention/version_1.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    modules = {"sageattention": types.ModuleType("sageattention"), "sageattention.core": core}
    with mock.patch.dict(sys.modules, modules), mock.patch.dict(os.environ, {VARIABLE: ""}):
        spec.loader.exec_module(module)
    return module


def load(name, **changes):
    return attncheck.kernel(getattr(module_on(StandIn(**changes)), name), devices="cpu")


PACKED = "varlen=packed heads_q=4 heads_kv=2"


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("dense", "batch=2 heads_q=4 heads_kv=2 seq_q=140 seq_k=70 scale=0.3 values=offset"),
        ("dense", "dtype=fp16 seq_q=130 head_dim=96 causal=true values=outliers"),
        ("dense", "dtype=fp32 seq_q=5 seq_k=200 head_dim=128 values=flat layout_k=transposed"),
        ("dense", "dtype=fp16 seq_q=20 seq_k=3 values=tiny"),
        ("dense", "dtype=fp32 batch=5 seq_q=1 values=first_key seed=654"),
        ("varlen", f"{PACKED} seq_q=3,0,130 seq_k=70,5,2"),
        ("varlen", f"{PACKED} dtype=fp16 seq_q=66,2 causal=true values=offset"),
    ],
)
def test_an_adapter_passes_with_every_trial(name, case):
    result = tried(load(name), case, "mask", "invariance", "memory", "spare-room")
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    ("name", "case", "changes"),
    [
        ("dense", "seq_q=64", {"largest_code": 15}),
        ("dense", "seq_q=64 seq_k=100", {"hides_the_tail": False}),
        ("dense", "seq_q=128 causal=true", {"keys_in_a_block": 128}),
        ("dense", "dtype=fp16 seq_q=64 values=flat", {"weights": torch.float8_e4m3fn}),
        ("varlen", f"{PACKED} seq_q=9,30 seq_k=100,64", {"hides_the_tail": False}),
        ("varlen", f"{PACKED} seq_q=9,30 causal=true", {"largest_code": 15}),
    ],
)
def test_more_error_than_it_declares_is_rejected(name, case, changes):
    result = tried(load(name, **changes), case, "other-sequences")
    assert result.failed
    assert result.kind != "error", result.message


def test_a_mean_over_all_sequences_must_be_declared():
    together, case = load("varlen"), f"{PACKED} seq_q=9,30 seq_k=64,64 values=offset"
    arithmetic = dataclasses.replace(together.arithmetic, smoothed_together=False)
    apart = attncheck.kernel(together, arithmetic=arithmetic)
    assert tried(together, case, "other-sequences").status == "pass"
    assert tried(apart, case, "other-sequences").failed


def test_causal_cases_need_equal_lengths():
    assert load("dense").choices.refusal(Case.parse("seq_q=2 seq_k=3 causal=true"))


def test_later_releases_are_unavailable():
    later = types.SimpleNamespace(__file__=__file__, sageattn_qk_int8_pv_fp16_triton=None)
    assert set(module_on(later).NEEDS) == {"dense", "varlen"}


@pytest.mark.skipif(
    not (os.environ.get(VARIABLE) and torch.cuda.is_available()), reason=f"needs {VARIABLE}, a GPU"
)
@pytest.mark.parametrize("name", ["sageattention", "sageattention-varlen"])
def test_the_real_kernels_pass_on_whole_tiles(name):
    result = judge(name, "heads_q=4 heads_kv=2 seq_q=256 causal=true", torch.device("cuda"))
    assert result.status == "pass", result.message
