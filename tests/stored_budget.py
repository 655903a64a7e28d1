"""Cases that between them use every term of the budget, and their stored values and sigmas.

`python tests/stored_budget.py` stores the cases that the file lacks. A stored value never changes.
When the budget is changed on purpose, `--sigmas` stores the sigmas again.
"""

import dataclasses
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from attncheck import Arithmetic, Case
from attncheck.properties import inputs
from attncheck.reference.budget import earlier_budgets
from attncheck.reference.expected import expect
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Functions

FILE = Path(__file__).with_suffix(".safetensors")
CPU = torch.device("cpu")
SIZES = {"seq_q": 18, "seq_k": 35, "head_dim": 4}

# By name: the case's fields beside `SIZES`, and the arithmetic's beside those of budget version 1.
CASES = {
    "bf16": ("causal=true", {}),
    "fp32": ("dtype=fp32 values=offset sink_logits=true", {}),
    "tf32": ("dtype=fp32 head_dim=12", {"matmul": "tf32"}),
    "tf32x3": ("dtype=fp32", {"matmul": "tf32x3"}),
    "one sign": ("dtype=fp16 seq_q=3 seq_k=200 values=uniform", {"weights": "fp32"}),
    "band": ("seq_q=40 seq_k=70 window_left=5 window_right=2 sink_tokens=3 seed=1", {}),
    "top left": ("seq_q=35 seq_k=18 align=top_left window_left=4 alibi=true dtype=fp32", {}),
    "sampled": ("seq_q=40 causal=true sample_rows=16", {}),
    "packed": ("seq_q=5,0,9 seq_k=20,3,4 varlen=packed causal=true mask=random", {}),
    "top-k": ("heads_q=2 heads_kv=1 mask=topk topk=5", {}),
    "cap": ("dtype=fp32 softcap=1.0 values=peaked", {}),
    "exact cap": ("dtype=fp32 softcap=5.0 bias=normal alibi=true", {"fast_tanh": False}),
    "narrow cap": ("softcap=5.0 values=sharp", {"scores": "input"}),
    "bias": ("dtype=fp16 heads_q=2 bias=large bias_dims=qk values=sharp", {}),
    "row bias": ("dtype=fp32 bias=normal bias_dims=q values=ties", {}),
    "hiding bias": ("bias=neg_inf bias_dims=k bias_dtype=fp32", {}),
    "lost rows": ("dtype=fp32 seq_k=2 bias=lowest", {}),
    "sinks": ("batch=2 heads_q=2 sink_logits=true layout_q=broadcast_batch", {}),
    "grouped": ("dtype=fp16 heads_q=3 heads_kv=1 values=tiny layout_do=broadcast_heads", {}),
    "equal rows": (
        "heads_q=2 heads_kv=1 layout_q=broadcast_heads layout_do=broadcast_heads bias=normal "
        "sink_logits=true values=ties head_dim=2",
        {},
    ),
    "shared": ("head_dim=6 value_dim=4 shared_kv=true", {}),
    "subnormal weights": ("dtype=fp16 values=sharp", {}),
    "equal keys": ("dtype=fp16 values=ties scale=3.0", {}),
    "dropout": ("dropout_p=0.5 values=ties", {}),
    "faint dropout": ("dtype=fp16 dropout_p=0.17 scale=0.0001", {}),
    "prescaled": ("values=ties", {"prescaled": True}),
    "prescaled subnormals": ("dtype=fp16 scale=0.001 values=tiny", {"prescaled": True}),
    "prescaled to nothing": (
        "dtype=fp16 scale=0.00001 values=negative grad=false",
        {"prescaled": True, "fast_exp": False},
    ),
    "truncating": ("", {"prescaled": True, "rounding": "truncate", "rounded_sum": True}),
    "rounded sum": ("dtype=fp16 values=sharp softcap=9.0", {"rounded_sum": True}),
    "narrow scores": ("dtype=fp16 bias=normal sink_logits=true", {"scores": "input"}),
    "overflowing scores": ("dtype=fp16 values=abyss grad=false", {"scores": "input"}),
    "accumulators": (
        "dtype=fp16 values=tiny",
        {"accumulator": "input", "gradient_accumulator": "input"},
    ),
    "partials": ("num_splits=3", {"partials": "input"}),
    "flushing": ("dtype=fp16 values=flat scale=8.0 seed=3", {"flush_subnormals": True}),
    "flushed values": ("dtype=fp16 values=tiny", {"flush_subnormals": True}),
    "flushed and prescaled": (
        "dtype=fp16 values=tiny seq_k=200 seq_q=2",
        {"flush_subnormals": True, "prescaled": True},
    ),
    "merged splits": ("values=abyss sink_logits=true sink_dtype=input", {"merged_splits": True}),
    "unnormalised": ("dtype=fp16 values=sharp", {"normalised_weights": False}),
    "rounded bias": ("dtype=fp16 bias=large bias_dtype=fp32", {"rounded_bias": True}),
    "tiled sums": (
        "dtype=fp32 seq_q=2 seq_k=1100 head_dim=2 values=offset grad=false",
        {"drifting_sums": False},
    ),
    "differentiated maximum": ("dtype=fp32 values=uniform", {"differentiated_maximum": True}),
    "level weights": (
        "seq_q=2 seq_k=200 shared_kv=true scale=0.001 grad=false",
        {"level_weights": True},
    ),
    "late sink": ("dtype=fp32 sink_logits=true values=negative", {"late_sink": True}),
    "fp8": ("fp8=e4m3fn fp8_operands=qkv fp8_scale=head values=peaked", {}),
    "dequantised": (
        "dtype=fp16 fp8=e5m2 paging=block_table page_size=8 fp8_scale=page values=tiny",
        {"dequantised": True},
    ),
    "turned": ("append=true rotary=half rotary_dim=2", {"rotation": "input"}),
    "requantised": ("append=true rotary=interleaved quantised=kv:int8:1xall", {}),
    "scaled weights": ("dtype=fp16 quantised=v:int8:1xall values=tiny", {}),
    "late zero points": ("quantised=kv:int4:1xall:zero", {"late_zero_points": True}),
    "quantised inside": ("values=ties", {"quantises": "qk:int8:16xall+v:int4", "smoothed": "k"}),
    "fp8 output": ("out_dtype=e4m3fn max_logit=true", {}),
    "fp32 output": ("out_dtype=fp32", {"weights": "fp32"}),
    "fp8 backward": ("fp8=e4m3fn fp8_operands=qkv fp8_backward=true", {}),
    "score_mod": ("dtype=fp32 score_mod=true bias=normal", {}),
}


def squashed(score, b, h, i, j):
    return 3 * torch.tanh(score / 3) + (i - j) / 8


def computed(name):
    """Return the case's values and sigmas, under their keys in the file."""
    text, declared = CASES[name]
    case = Case(**SIZES | dict(each.split("=") for each in text.split()))
    keep = Noise(0, CPU).chance("keep", case.shape_of("bhqk"), 1 - case.dropout_p)
    problem = dataclasses.replace(inputs.build(case, CPU), keep=keep if case.dropout_p else None)
    problem = dataclasses.replace(problem, functions=Functions(score_mod=squashed))
    arithmetic = dataclasses.replace(earlier_budgets(Arithmetic())[1], **declared)
    return {
        f"{name}/{tensor}/{part}": numbers.contiguous()
        for tensor, each in expect(problem, arithmetic, block_rows=16).tensors.items()
        for part, numbers in (("value", each.value), ("sigma", each.sigma))
    }


def differences(name, stored):
    """Return the keys whose numbers differ by more than another CPU's float64 sums would."""
    found = computed(name)
    keys = {key for key in stored if key.startswith(f"{name}/")}
    differing = keys ^ found.keys()
    for key in keys & found.keys():
        cancelled = 0 if key.endswith("sigma") else 1e-7 * stored[key.replace("/value", "/sigma")]
        near = (found[key] - stored[key]).abs() <= 1e-8 * stored[key].abs() + cancelled
        if not ((near & stored[key].isfinite()) | (found[key] == stored[key])).all():
            differing.add(key)
    return sorted(differing)


if __name__ == "__main__":
    kept = load_file(FILE) if FILE.exists() else {}
    kept = {x: y.clone() for x, y in kept.items() if not ("--sigmas" in sys.argv and "/sigma" in x)}
    save_file({key: x for name in CASES for key, x in computed(name).items()} | kept, FILE)
