"""The AOTriton adapter, on stand-ins. Nothing here is a measurement of AMD's kernels."""

import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
from amd_stand_ins import DENSE, PACKED, compute, loaded
from judging import CPU, judge

import attncheck
from attncheck import Case
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.versions import Versions
from attncheck.kernels import adapters, faults, registry, sdpa


def aotriton(function="attention", release="0.11b", architecture="gfx942"):
    environment = {"ATTNCHECK_AOTRITON_VERSION": release}
    return loaded(f"aotriton/sdpa:{function}", architecture, environment=environment)


needs_gqa = pytest.mark.skipif(torch.__version__ < "2.7", reason="the stand-in declines GQA")


@pytest.fixture
def preferences(monkeypatch):
    asked = []
    monkeypatch.setenv("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    monkeypatch.setattr(torch.backends.cuda, "preferred_rocm_fa_library", asked.append, False)
    return asked


def flash_operator(monkeypatch, *, padded_lse, align="bottom_right"):
    """A stand-in for the varlen operator, whose calls must also suit the real one's schema."""
    schema = torch.ops.aten._flash_attention_forward.default._schema

    def operator(*given, **named):
        bound = dict(zip((each.name for each in schema.arguments), given, strict=False)) | named
        assert {x.name for x in schema.arguments if not x.has_default_value()} <= bound.keys()
        assert bound.keys() <= {each.name for each in schema.arguments}
        starts = bound["cum_seq_q"]
        out, lse = compute(
            *given[:3],
            bound["scale"],
            bound["is_causal"],
            (-1, -1),
            dropout_p=bound["dropout_p"],
            cu_seqlens_q=starts,
            cu_seqlens_k=bound["cum_seq_k"],
            align=align,
        )
        if padded_lse:
            rows = lse.T.split(starts.diff().tolist())
            lse = torch.nn.utils.rnn.pad_sequence(rows, True, torch.nan).mT
        return out, lse, None, None, None

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", operator)


@pytest.mark.parametrize(
    "case",
    [f"{DENSE} causal=true", f"{DENSE} dtype=fp32 scale=0.3", f"{DENSE} bias=normal grad=false"],
)
@needs_gqa
def test_aotriton_passes_with_the_cpu_flash_kernel_in_its_place(preferences, case):
    result = judge(aotriton(), case)
    assert result.status == "pass", result.message
    assert not result.unchecked
    assert {*preferences} == {"aotriton"}


@pytest.mark.parametrize("more", ["dropout_p=0.5", "bias=normal causal=true grad=false"])
def test_aotriton_declines_and_never_falls_back_to_the_unfused_backend(preferences, more):
    assert judge(aotriton(), f"{DENSE} {more}").status == "declined"


@pytest.mark.parametrize("padded_lse", [False, True])
def test_aotriton_varlen_reads_both_forms_of_lse(monkeypatch, preferences, padded_lse):
    flash_operator(monkeypatch, padded_lse=padded_lse)
    result = judge(aotriton("varlen"), f"{PACKED} dropout_p=0.5")
    assert result.status == "pass", result.message
    assert {*preferences} == {"aotriton"}


@needs_gqa
def test_another_convention_of_aotriton_is_rejected(monkeypatch, preferences):
    flash_operator(monkeypatch, padded_lse=False, align="top_left")
    assert judge(aotriton("varlen"), PACKED).tensor == "out"
    assert judge(aotriton(release="0.10b"), DENSE).tensor == "lse"  # which is in base 2


@pytest.mark.parametrize(
    ("file", "text", "release"),
    [
        ("lib/libaotriton_v2.so.0.11.1", "", "0.11.1b"),
        ("lib/libaotriton_v2.so.0.10.0", "", "0.10b"),
        (
            "include/aotriton/config.h",
            "#define AOTRITON_VERSION_MAJOR 0u\n#define AOTRITON_VERSION_MINOR 11u\n"
            "#define AOTRITON_VERSION_PATCH 2u\n",
            "0.11.2b",
        ),
        ("lib/libaotriton_v2.so", "", None),
    ],
)
@pytest.mark.skipif(bool(torch.version.hip), reason="the AOTriton that is loaded comes first")
def test_the_release_of_aotriton_is_found_or_not_guessed(
    tmp_path, monkeypatch, file, text, release
):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    if release is None:
        with pytest.raises(ImportError, match="ATTNCHECK_AOTRITON_VERSION"):
            aotriton(release="")
    else:
        assert aotriton(release="").versions == {"aotriton": release}


def test_the_shipped_entries_are_about_cases_and_versions_that_aotriton_claims():
    kernels = {release: aotriton(release=release) for release in ("0.11b", "0.12b")}
    files = [*(Path(adapters.__file__).parents[2] / "adiffs").glob("gfx*.toml")]
    assert files
    for entry in (x for file in files for x in tomllib.loads(file.read_text())["entry"]):
        kernel = kernels[entry["name"].split("-")[1]]
        assert Versions.read(entry["versions"]).hold(kernel.versions)
        for example in entry["examples"]:
            assert kernel.choices.refusal(Case.parse(example)) is None


@pytest.mark.parametrize(
    ("architecture", "release", "entries", "is_experimental"),
    [
        ("gfx1100", "0.11b", 32, True),
        ("gfx1100", "0.11.2b", 0, False),
        ("gfx942", "0.11.2b", 1, False),
        ("gfx950", "0.12.1b", 6, False),
        ("gfx950", "0.13b", 6, False),
        ("gfx950", "0.14b", 0, False),
    ],
)
def test_a_release_gets_the_entries_of_its_own_lists(
    architecture, release, entries, is_experimental
):
    versions, known = aotriton(release=release).versions, Adiffs().of(architecture)
    assert versions == {"aotriton": release}
    assert sum(each.versions.hold(versions) for each in known.entries) == entries
    assert known.is_experimental(versions) == is_experimental


def test_varlen_was_top_left_before_0_11(monkeypatch, preferences):
    kernel = attncheck.kernel(aotriton("varlen", "0.10b"), lse_base="e")
    flash_operator(monkeypatch, padded_lse=True, align="top_left")
    assert judge(kernel, PACKED).status == "pass"
    assert judge(kernel, "seq_q=1,1 seq_k=4,1 varlen=packed causal=true").status == "declined"


@needs_gqa
def test_torch_2_6_has_no_preference_to_set(monkeypatch, preferences):
    monkeypatch.delattr(torch.backends.cuda, "preferred_rocm_fa_library")
    assert judge(aotriton(), DENSE).status == "pass"


@pytest.mark.parametrize(("release", "base"), [("0.10b", "2"), ("0.11b", "e"), (None, "e")])
def test_sdpa_on_rocm_takes_the_base_of_aotritons_lse(monkeypatch, release, base):
    module = release and types.SimpleNamespace(attention=aotriton(release=release))
    monkeypatch.setitem(sys.modules, "attncheck.kernels.adapters.aotriton.sdpa", module)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    kernel = sdpa.flash(torch.device("cuda"))
    assert (kernel.lse_base, sdpa.flash(CPU).lse_base) == (base, "e")
    monkeypatch.undo()
    assert ("lse" in judge(kernel, "seq_q=4").unchecked) == (release is None)


@pytest.mark.parametrize(("architecture", "fails"), [("gfx90a", False), ("gfx942", True)])
def test_gfx90a_flushes_subnormals_under_every_kernel(monkeypatch, architecture, fails):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.0")
        patch.setattr(registry, "architecture", lambda _: architecture)
        kernel = registry.resolve(faults.undeclared_flushing, CPU)
    assert judge(kernel, "dtype=fp16 seq_k=4 values=tiny grad=false").failed == fails
