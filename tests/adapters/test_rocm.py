"""What differs under torch for ROCm, which is pretended. Nothing here is measured on an AMD GPU."""

import dataclasses
import sys
import types

import pytest
import torch
from judging import CPU, judge
from test_flash_attention import Two
from test_torch_jax import load

from attncheck.kernels import libraries
from attncheck.kernels.adapters import library
from attncheck.kernels.adapters.pytorch import TORCH
from attncheck.reference.errors import Unavailable
from attncheck.suites.workers import devices

GPU = torch.device("cuda")


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")


def fresh(monkeypatch, name):
    adapter = libraries.ADAPTERS[name]
    module = f"attncheck.kernels.adapters.{adapter.place.partition(':')[0]}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    return adapter


def test_the_hint_for_flashinfer_is_amds(rocm, monkeypatch):
    monkeypatch.setattr(library, "_is_installed", lambda _: False)
    with pytest.raises(
        Unavailable, match=r"^needs amd-flashinfer, from github.com/ROCm/flashinfer$"
    ):
        libraries.ADAPTERS["flashinfer-paged"](GPU)


def test_flash_attentions_triton_build_counts_as_installed(rocm, monkeypatch, tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("raise ImportError('flash_attn_2_cuda')")
    (tmp_path / "flash_attn/flash_attn_interface.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    with pytest.raises(Unavailable, match="FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE"):
        fresh(monkeypatch, "flash-attn-2")(GPU)


@pytest.mark.parametrize(
    "backend", ["flash_attn.flash_attn_triton_amd.interface_fa", "aiter.ops.triton"]
)
def test_flash_attentions_triton_kernels_claim_less(backend):
    is_own = "aiter" not in backend

    def varlen(*given, **named):
        out, lse, _ = Two.flash_attn_varlen_func(*given, **named)
        return out, lse.T if is_own else lse, None

    interface = types.SimpleNamespace(
        USE_TRITON_ROCM=True, flash_attn_gpu=types.ModuleType(backend)
    )
    library = type("Library", (Two,), {"flash_attn_varlen_func": varlen})
    modules = {"flash_attn": library, "flash_attn.flash_attn_interface": interface}
    kernel = load("flash_attention/version_2", modules).attention
    assert judge(kernel, "heads_q=4 seq_q=1,3 seq_k=5,9 varlen=packed").status == "pass"
    assert kernel.versions["flash_attn_backend"] == "triton"
    assert kernel.choices.allows("window_left", 3) != is_own
    for field, value in (("softcap", 5.0), ("num_splits", 2), ("paging", "block_table")):
        assert not kernel.choices.allows(field, value)


def test_flex_says_which_torch_it_needs(monkeypatch):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    monkeypatch.delattr(flex, "AuxRequest", raising=False)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with pytest.raises(Unavailable, match=r"AuxRequest.*needs torch 2\.9"):
        fresh(monkeypatch, "flex")(GPU)


def test_one_function_of_an_adapter_may_be_unavailable(monkeypatch):
    module = types.SimpleNamespace(NEEDS={"paged": "another AITER"})
    monkeypatch.setitem(sys.modules, "attncheck.kernels.adapters.aiter.attention", module)
    with pytest.raises(Unavailable, match="needs another AITER"):
        dataclasses.replace(libraries.ADAPTERS["aiter-paged"], library=TORCH)(CPU)


@pytest.mark.parametrize("name", ["triton", "triton-rocm", "pytorch-triton-rocm"])
def test_tritons_version_is_recorded_under_any_of_its_names(name, monkeypatch, tmp_path):
    folder = tmp_path / f"{name.replace('-', '_')}-3.8.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 3.8.0+git3f6e4113\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert devices.versions(CPU)["triton"] == "3.8.0+git3f6e4113"
