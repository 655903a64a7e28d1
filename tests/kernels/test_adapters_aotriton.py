"""The AOTriton adapter, on stand-ins. Nothing here is a measurement of AMD's kernels."""

import tomllib
from pathlib import Path

import pytest
import torch
from amd_stand_ins import DENSE, PACKED, compute, loaded
from judging import judge

from attncheck import Case
from attncheck.adiffs.versions import Versions
from attncheck.kernels import adapters


def aotriton(function="attention", release="0.11b", architecture="gfx942"):
    environment = {"ATTNCHECK_AOTRITON_VERSION": release}
    return loaded(f"aotriton_sdpa:{function}", architecture, environment=environment)


needs_gqa = pytest.mark.skipif(torch.__version__ < "2.7", reason="the stand-in declines GQA")


@pytest.fixture
def preferences(monkeypatch):
    asked = []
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
        ("lib/libaotriton_v2.so.0.11.1", "", "0.11b"),
        (
            "include/aotriton/config.h",
            "#define AOTRITON_VERSION_MAJOR 0\n#define AOTRITON_VERSION_MINOR 12\n",
            "0.12b",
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
        kernel = kernels[entry["versions"]["aotriton"]]
        assert Versions.read(entry["versions"]).hold(kernel.versions)
        for example in entry["examples"]:
            assert kernel.choices.refusal(Case.parse(example)) is None


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
def test_only_gfx90a_flushes_subnormals(architecture):
    places = ("aiter_attention:dense", "aiter_prefill:prefill")
    for kernel in (aotriton(architecture=architecture), *(loaded(x, architecture) for x in places)):
        assert kernel.arithmetic.flush_subnormals == (architecture == "gfx90a")
