"""The adapters for fla and for TileGym's operators, on stand-ins with their conventions."""

import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
from test_operator_checks import tried

from attncheck.kernels import adapters, elementwise
from attncheck.kernels.delta_rule import chunked


def load(monkeypatch, file, modules):
    for name, attributes in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**attributes))
    spec = importlib.util.spec_from_file_location("adapter", Path(adapters.__file__).parent / file)
    with mock.patch.dict(os.environ):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def fla(monkeypatch, factor=1.0, **facts):
    def recurrent(*, g, output_final_state, use_qk_l2norm_in_kernel, state_v_first, **same):
        layout = "vk" if state_v_first else "kv"
        dtype, same = same["v"].dtype, same | {x: same[x].float() for x in "qkv"}
        out, state = chunked(
            g=g * factor, normalise=use_qk_l2norm_in_kernel, state_layout=layout, **same
        )
        return out.to(dtype), state if output_final_state else None

    def step(*, initial_state, ssm_state_indices, inplace_final_state, **same):
        assert inplace_final_state
        return recurrent(state_pool=initial_state, state_indices=ssm_state_indices, **same)

    def both(name):
        return dict.fromkeys((f"chunk_{name}", f"fused_recurrent_{name}"), recurrent)

    modules = {
        "fla": {"__version__": "0", "utils": types.SimpleNamespace(**facts)},
        "fla.ops.gated_delta_rule": both("gated_delta_rule"),
        "fla.ops.kda": both("kda"),
        "fla.ops.kda.fused_recurrent": {"fused_recurrent_kda_fwd": step},
    }
    return load(monkeypatch, "fla/delta_rule.py", modules)


def tilegym(monkeypatch, factor=1.0):
    def delta(q, k, v, g, beta, *, initial_state, use_qk_l2norm_in_kernel, chunk_size=64, **_):
        options = {"initial_state": initial_state, "normalise": use_qk_l2norm_in_kernel}
        out, state = chunked(q.float(), k.float(), v.float(), g * factor, beta, **options)
        return out.to(v.dtype), state

    def rope(q, k, cos, sin, *, partial_rotary_factor, backend):
        assert cos.shape[-1] == int(q.shape[-1] * partial_rotary_factor)
        return elementwise.rope(q, k, cos.chunk(2, -1)[0] * factor, sin.chunk(2, -1)[0])

    def rms_norm(x, normalized_shape, weight, eps, *, offset, backend):
        return elementwise.rms_norm(x, weight, eps=eps, offset=offset * factor)

    ops = types.SimpleNamespace(
        chunk_gated_delta_rule=delta,
        recurrent_gated_delta_rule=delta,
        apply_rope_base=rope,
        rms_norm=rms_norm,
    )
    return load(monkeypatch, "tilegym/operators.py", {"tilegym": {"__version__": "0", "ops": ops}})


EVERYTHING = (
    "seq=9,0,3 varlen=packed initial_state=true normalise=true state_layout=vk heads_v=2 scale=0.3"
)
DELTA = "op=delta_rule head_dim=16"


@pytest.mark.parametrize(
    ("library", "name", "case"),
    [
        (fla, "gdn", f"{DELTA} {EVERYTHING} chunk=16"),
        (fla, "kda", f"{DELTA} {EVERYTHING} chunk=32"),
        (fla, "gdn_recurrent", f"{DELTA} {EVERYTHING} grad=false"),
        (fla, "kda_recurrent", f"{DELTA} {EVERYTHING} grad=false"),
        (fla, "kda_decode", f"{DELTA} batch=2 seq=1 state_layout=vk"),
        (tilegym, "gdn", f"{DELTA} seq=9 initial_state=true normalise=true grad=false"),
        (tilegym, "gdn_recurrent", f"{DELTA} seq=9 heads_v=2 grad=false"),
        (tilegym, "rope", "op=rope head_dim=98 rotary_dim=2 batch=2 batched_tables=true"),
        (tilegym, "rms_norm", "op=rms_norm offset=1 grad=false"),
    ],
)
def test_an_adapter_passes_a_sound_library_and_fails_a_broken_one(monkeypatch, library, name, case):
    result = tried(getattr(library(monkeypatch), name), case)
    assert result.status == "pass", result.message
    assert tried(getattr(library(monkeypatch, 1.5), name), case).kind == "wrong"


def test_no_backward_pass_is_asked_for_where_fla_refuses_it(monkeypatch):
    facts = {"IS_NVIDIA_HOPPER": True, "TRITON_ABOVE_3_4_0": True, "TRITON_ABOVE_3_7_1": False}
    assert tried(fla(monkeypatch, **facts).gdn, f"{DELTA} seq=3").status == "declined"
    assert tried(fla(monkeypatch, **facts).gdn, f"{DELTA} seq=3 grad=false").status == "pass"
