"""The adapters for the Triton sources of AOTriton, AITER and FlashAttention's AMD backend."""

import importlib
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import rocm_triton_stand_ins as stand_ins
import torch

import attncheck
from attncheck.adiffs import folders
from attncheck.kernels import registry
from attncheck.reference.errors import Unavailable

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

CPU = torch.device("cpu")
AOTRITON, AITER = "ATTNCHECK_AOTRITON_SOURCE", "ATTNCHECK_AITER_SOURCE"
FLASH = "ATTNCHECK_FLASH_ATTN_SOURCE"
_LOADED = re.compile(
    r"(aiter|flash_attn_triton_amd)\b|attncheck\.kernels\.adapters\."
    r"(aotriton\.(launching|passes|source)|aiter\.triton_|flash_attention\.triton_amd)"
)
GROUPS = "dtype=fp16 heads_q=4 heads_kv=2 head_dim=24"
RAGGED = f"{GROUPS} seq_q=3,9 seq_k=7,20"
GROUPED_BIAS = f"{GROUPS} batch=2 seq_q=5 seq_k=9 bias=normal bias_dims=hk"
EVERY_AOTRITON = [
    f"{GROUPS} seq_q=5 seq_k=9 window_left=2 window_right=1 dropout_p=0.5 layout_k=sliced",
    f"{RAGGED} varlen=packed causal=true",
    f"{RAGGED} varlen=packed window_left=1 align=top_left",
    f"{GROUPS} seq_q=3,9 varlen=packed window_left=1",
]
LATER_AOTRITON = [
    GROUPED_BIAS,
    f"{RAGGED} varlen=strided causal=true value_dim=40",
    f"{RAGGED} varlen=padded causal=true align=top_left",
]
DECODE = f"{GROUPS} seq_q=1 seq_k=40,3 paging=block_table"
PAGED = f"{RAGGED} varlen=packed paging=block_table causal=true"
CASES = {
    "aiter-triton-mha": [
        f"{GROUPS} batch=2 seq_q=9 window_left=3 sink_logits=true dropout_p=0.5",
        f"{RAGGED} varlen=packed causal=true alibi=true",
    ],
    "aiter-triton-unified": [
        f"{PAGED} window_left=3 softcap=5 sink_logits=true out_buffer=sliced",
        f"{PAGED} alibi=true fp8=e4m3fn",
    ],
    "aiter-triton-decode": [
        f"{DECODE} alibi=true",
        f"{DECODE} fp8=e4m3fn",
        f"{DECODE} quantised=kv:e4m3fn:1xall",
    ],
    "flash-attn-triton-amd": [f"{GROUPS} seq_q=9", f"{RAGGED} varlen=packed causal=true"],
}
CHECKOUTS = dict.fromkeys(CASES, (AITER, stand_ins.aiter))
CHECKOUTS["flash-attn-triton-amd"] = FLASH, stand_ins.flash_attention


@pytest.fixture(autouse=True)
def _forget_checkouts(monkeypatch):
    monkeypatch.setattr(stand_ins, "FAULTS", set())
    monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_AUTOTUNE", "0")
    yield
    for name in [*filter(_LOADED.match, sys.modules)]:
        del sys.modules[name]


@pytest.fixture
def load(monkeypatch):
    def resolved(name, variable, folder):
        monkeypatch.setenv(variable, str(folder))
        return registry.resolve(name, CPU)

    return resolved


def check(kernel, *cases):
    for case in cases:
        attncheck.check_case(kernel, case, properties="values")


@pytest.mark.parametrize("name", ["aotriton-source", "aotriton-source-fused"])
@pytest.mark.parametrize("minor", [11, 12])
def test_aotriton_passes_and_is_rejected_for_a_groups_bias(name, minor, load, tmp_path):
    kernel = load(name, AOTRITON, stand_ins.aotriton(tmp_path, minor))
    check(kernel, *EVERY_AOTRITON, *(LATER_AOTRITON if minor > 11 else [GROUPED_BIAS]))
    attncheck.check_case(kernel, f"{RAGGED} varlen=packed", properties="spare-room:tokens")
    assert kernel.choices.allows("varlen", "strided") == (minor > 11)
    stand_ins.FAULTS.add("grouped bias")
    with pytest.raises(AssertionError, match=r"d[qkv] at"):
        check(kernel, GROUPED_BIAS)


def test_aotriton_is_found_in_its_later_folder_and_takes_no_plain_names(load, tmp_path):
    folder = stand_ins.aotriton(tmp_path, 14, "modules/flash/kernel")
    assert load("aotriton-source", AOTRITON, folder).versions["aotriton_source"] == "0.14b"
    assert not {"flash", "dropout", "fwd_kernel"} & sys.modules.keys()


def test_an_aotriton_whose_lse_is_in_base_2_is_refused(load, tmp_path):
    with pytest.raises(Unavailable, match=r"0\.11b or later"):
        load("aotriton-source", AOTRITON, stand_ins.aotriton(tmp_path, 10))


@pytest.mark.parametrize("minor", [11, 12])
def test_the_lists_for_amd_gpus_do_not_cover_the_source(minor, load, tmp_path):
    kernel = load("aotriton-source", AOTRITON, stand_ins.aotriton(tmp_path, minor))
    assert kernel.versions["triton_backend"] == "interpreter"
    architectures = [each.stem for each in Path(folders.__file__).parent.glob("gfx*.toml")]
    assert architectures
    for known in map(folders.Adiffs().of, architectures):
        assert not any(each.applies(kernel.identity, kernel.versions) for each in known.entries)
        assert not known.is_experimental(kernel.versions)


@pytest.mark.parametrize("name", CASES)
def test_each_passes_and_is_rejected_for_its_scale(name, load, tmp_path):
    variable, checkout = CHECKOUTS[name]
    kernel = load(name, variable, checkout(tmp_path))
    check(kernel, *CASES[name])
    stand_ins.FAULTS.add("scale")
    with pytest.raises(AssertionError, match="wrong result"):
        check(kernel, CASES[name][0])
    assert "flash_attn.layers.rotary" not in sys.modules


def test_aiters_backend_for_flash_attention_needs_a_gpu_and_has_its_own_lse(load, tmp_path):
    with pytest.raises(Unavailable, match="needs a GPU"):
        load("aiter-triton-flash", AITER, stand_ins.aiter(tmp_path))
    kernel = sys.modules["attncheck.kernels.adapters.aiter.triton_mha"].flash
    check(kernel, f"{RAGGED} varlen=packed window_left=2 window_right=1 alibi=true")


@pytest.mark.parametrize(
    ("major", "version", "is_faulty"), [(9, "12.8", True), (9, "13.4", False), (8, "12.8", False)]
)
def test_only_an_old_assembler_on_hopper_is_avoided(monkeypatch, major, version, is_faulty):
    ported = importlib.import_module("attncheck.kernels.adapters.rocm_triton")
    compiler = importlib.import_module("triton.backends.nvidia.compiler")
    monkeypatch.setattr(ported, "ON_NVIDIA", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    monkeypatch.setattr(compiler, "get_ptxas", lambda _: SimpleNamespace(version=version))
    assert ported.has_faulty_assembler.__wrapped__() is is_faulty


def test_only_nvidia_loses_amds_options_and_declines_for_its_own_limits(monkeypatch):
    porting = importlib.import_module("attncheck.kernels.adapters.rocm_triton")
    launches = []

    class Jitted:
        arg_names, params = ("x", "kpack"), ()

        def run(self, *arguments, grid, **options):
            if options.get("num_stages") == 9:
                raise triton.OutOfResources(2, 1, "shared memory")
            launches.append(options)

    monkeypatch.setattr(triton, "JITFunction", Jitted)
    module = SimpleNamespace(kernel=Jitted())
    for is_nvidia in (False, True):
        monkeypatch.setattr(porting, "ON_NVIDIA", is_nvidia)
        porting.port(module)
        module.kernel.run(1, grid=lambda given: (given["x"],), waves_per_eu=2, kpack=1)
    assert launches == [{"waves_per_eu": 2, "kpack": 1}, {"kpack": 1}]
    for options in ({"grid": (1, 65536)}, {"grid": (1,), "num_stages": 9}):
        with pytest.raises(attncheck.Unsupported):
            module.kernel.run(1, **options)


@pytest.mark.parametrize("name", ["aotriton-source", "aotriton-source-fused", *CASES])
def test_the_real_source(name):
    variable = CHECKOUTS.get(name, [AOTRITON])[0]
    if not os.environ.get(variable):
        pytest.skip(f"needs {variable}")
    kernel = registry.resolve(name, CPU)
    check(kernel, *CASES.get(name, EVERY_AOTRITON))
    if kernel.versions.get("aotriton_source", "").startswith("0.11"):
        with pytest.raises(AssertionError, match=r"d[kv] at"):
            check(kernel, GROUPED_BIAS)
    elif variable == AOTRITON:
        check(kernel, *LATER_AOTRITON)
