"""The ONNX Runtime adapters, on the library itself."""

import importlib.util
import os
import subprocess
import sys

import pytest
from judging import CPU, judge, tried

import attncheck
from attncheck.kernels import registry

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))),
    reason="needs onnx and onnxruntime",
)

GQA, MHA = "onnxruntime-gqa", "onnxruntime-mha"
STEP = "dtype=fp32 heads_q=4 heads_kv=2 head_dim=32 seq_q=5 seq_k=40 causal=true"
DECODE = "dtype=fp16 heads_q=4 heads_kv=2 head_dim=32 seq_q=1 seq_k=40,1,17 varlen=padded"
CROSS = "dtype=fp32 batch=2 heads_q=2 head_dim=16 seq_q=5 seq_k=40"
# Each case, with a change to the operator's inputs or attributes that it must show.
FEATURES = [
    (GQA, f"{STEP} scale=0.3", {"scale": 0.31}),
    (GQA, "dtype=fp32 seq_q=5 seq_k=40", {"causal": 1}),
    (GQA, f"{STEP} window_left=3", {"local_window_size": 3}),
    (GQA, f"{STEP} window_left=0", {"local_window_size": -1}),
    (GQA, f"{DECODE} softcap=2", {"softcap": 0.0}),
    (GQA, f"{DECODE} sink_logits=true", {"head_sink": None}),
    (GQA, f"{DECODE} bias=normal bias_dims=hk", {"attention_bias": None}),
    (GQA, f"{DECODE} rotary=half", {"rotary_interleaved": 1}),
    (GQA, f"{STEP} rotary=interleaved rotary_dim=16", {"do_rotary": 0}),
    (GQA, f"{STEP} quantised=kv:int8", {"v_scale": lambda x: x.flip(1)}),
    (GQA, f"{STEP} quantised=kv:int4:allx1:zero8", {"k_scale": lambda x: x.flip(3)}),
    (GQA, "dtype=fp16 seq_q=9 quantised=kv:int8", {"k_scale": lambda x: x * 1.1}),
    (GQA, DECODE, {"seqlens_k": lambda x: (x - 1).clamp(min=0)}),
    (MHA, f"{CROSS} value_dim=24 scale=0.3", {"scale": 0.31}),
    (MHA, f"{CROSS} causal=true", {"unidirectional": 0}),
    (MHA, f"{CROSS} bias=normal bias_dims=hk", {"attention_bias": None}),
    (MHA, f"{CROSS} mask=random mask_dims=k", {"key_padding_mask": None}),
    (MHA, f"{CROSS} mask=random mask_dims=bqk", {"mask_filter_value": -5.0}),
    (MHA, "dtype=fp32 seq_q=5 seq_k=40,7 varlen=padded", {"key_padding_mask": lambda x: x - 1}),
]


def module_of(kernel):
    return sys.modules[registry.resolve(kernel, CPU).function.__module__]


@pytest.mark.parametrize(("kernel", "case", "changes"), FEATURES)
def test_each_feature_passes_and_fails_once_it_is_changed(kernel, case, changes, monkeypatch):
    result = judge(kernel, case)
    assert result.status == "pass", result.message

    sound = module_of(kernel).run_node

    def changed(operator, inputs, outputs, **attributes):
        for name, change in changes.items():
            where = inputs if name in inputs else attributes
            where[name] = change(where[name]) if callable(change) else change
        sound(operator, inputs, outputs, **attributes)

    monkeypatch.setattr(module_of(kernel), "run_node", changed)
    result = judge(kernel, case)
    assert result.status == "fail"
    assert "RuntimeError" not in result.message


def test_a_cache_that_is_not_written_in_place_is_rejected(monkeypatch):
    sound = module_of(GQA).run_node

    def elsewhere(operator, inputs, outputs, **attributes):
        inputs["past_key"] = outputs["present_key"] = inputs["past_key"].clone()
        sound(operator, inputs, outputs, **attributes)

    monkeypatch.setattr(module_of(GQA), "run_node", elsewhere)
    assert "k_cache" in judge(GQA, STEP).message


def test_chunks_of_several_lengths_pass_where_the_release_takes_them():
    case = "dtype=fp32 seq_q=5,0,3 seq_k=40,9,3 varlen=padded causal=true rotary=half"
    expected = (
        "pass"
        if module_of(GQA).operator_takes("GroupQueryAttention", "query_seqlens")
        else "declined"
    )
    result = tried(GQA, case, "memory")
    assert result.status == expected, result.message


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (GQA, "dtype=fp32 window_left=3"),
        (GQA, "dtype=fp32 batch=2 seq_q=5 seq_k=40"),
        (GQA, f"{STEP} rotary=half rotary_dim=8"),
        (GQA, f"{STEP} batch=2 quantised=kv:int8"),
        (MHA, f"{CROSS} causal=true value_dim=24"),
        (MHA, "dtype=fp32 seq_q=9 seq_k=8 causal=true"),
    ],
)
def test_what_the_operator_lacks_is_declined(kernel, case):
    assert judge(kernel, case).status == "declined"


@pytest.mark.filterwarnings("ignore:onnxruntime-")
@pytest.mark.parametrize("kernel", [GQA, MHA])
def test_drawn_cases_pass(kernel):
    attncheck.check(kernel, cases=20, steer=False)


@pytest.mark.slow
def test_telemetry_is_off_before_the_library_loads():
    code = """
import os, sys
class Watching:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY") != "1")
sys.meta_path.insert(0, Watching())
import attncheck.kernels.adapters.onnxruntime.node
sys.exit(2)
"""
    environment = {x: y for x, y in os.environ.items() if x != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
