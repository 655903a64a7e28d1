import json
import re
from importlib import resources
from pathlib import Path

import pytest
import torch
from stored import failing, not_run, passing, store

from attncheck import Arithmetic, Case
from attncheck.adiffs.aotriton import severity
from attncheck.adiffs.aotriton.lines import Line, identifier
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.predicate import facts_of
from attncheck.kernels.naming import Identity
from attncheck.properties import inputs
from attncheck.reference.expected import expect
from attncheck.suites.suite import load

LISTS = Path(__file__).parents[3] / "shared" / "aotriton-adiffs"
needs_lists = pytest.mark.skipif(not LISTS.is_dir(), reason="AOTriton's lists are not here")

IDS = {
    "test_irregulars[V3-BiasOn-True-l1-dtype0-0.5-CausalOn-7-3-hdim8-5-3]": (
        "dtype=fp16 batch=3 heads_q=5 seq_q=3 seq_k=7 head_dim=8 scale=0.125 causal=true "
        "bias=normal align=top_left dropout_p=0.5 "
        "layout_q=transposed layout_k=transposed layout_v=transposed"
    ),
    "test_gqa[V3-False-l2-dtype1-0.0-CausalOff-8-4-hdim16-N_HEADS1-3]": (
        "batch=3 heads_q=10 heads_kv=2 seq_q=4 seq_k=8 head_dim=16"
    ),
    "test_op_bwd_with_matrix_bias[V3-False-l2-dtype2-0.0-4-16-hdim8-5-3]": (
        "dtype=fp32 batch=3 heads_q=5 seq_q=16 seq_k=4 head_dim=8 bias=normal"
    ),
    "test_hdim_qk_ne_vo[V3-BiasOff-False-l2-dtype1-0.0-CausalOff-9-9-hdim(16,8)-5-3]": (
        "batch=3 heads_q=5 seq_q=9 head_dim=16 value_dim=8"
    ),
}
VALUES = [
    "NAN",
    json.dumps({"adiff": 271.0, "grads_adiff": [0, 0, 0, 0]}),
    json.dumps({"adiff": 1e-4, "grads_adiff": [0, 0, 0, 0]}),
    "OOM",
]
TEXT = "".join(
    f"test/test_backward.py::{x} (call)\t{y}\n" for x, y in zip(IDS, VALUES, strict=True)
)


@pytest.mark.parametrize(("test", "case"), IDS.items())
def test_ids_are_read_and_written(test, case):
    line = Line.parse(f"test/test_backward.py::{test} (call)\tOOM")
    assert line.case == Case.parse(f"{case} values=uniform")
    assert identifier(Case.parse(f"{case} seed=9")) == test


@pytest.mark.parametrize(
    "case",
    [
        "window_left=3",
        "seq_k=9 causal=true align=bottom_right",
        "scale=0.3",
        "layout_q=transposed",
        "grad=false",
    ],
)
def test_other_cases_have_no_id(case):
    assert identifier(Case.parse(case)) is None


@pytest.mark.parametrize(
    "text", ["seq_q=200 seq_k=20", "seq_q=20 seq_k=200", "seq_q=99 causal=true"]
)
def test_the_closed_form_sizes_follow_the_reference(text):
    case = Case.parse(f"{text} heads_q=2 heads_kv=1 values=uniform")
    tensors = expect(inputs.build(case, torch.device("cpu")), Arithmetic()).tensors
    for name in ("out", "dq", "dk", "dv"):  # so nothing that the budget allows is called wrong
        assert not severity.is_wrong(case, {name: float(5 * tensors[name].sigma.max())})
        assert tensors[name].value.abs().max() < 2.5 * severity.size(case, name)


@pytest.mark.slow
def test_import_accounts_for_every_line_and_its_suite_runs(command, tmp_path):
    saved = "\ufeff" + TEXT.replace("\n", "\r\n\r\n").replace("CausalOn", "causalon").replace(
        "\t", "  "
    )
    (tmp_path / "GFX942.txt").write_text(saved, newline="")
    code, out, _ = command("adiffs import GFX942.txt --out mine --release 9.9b")
    assert code == 0
    assert re.findall(r"(?m)^  (\d) (\w+)", out) == [
        ("1", "NaN"),
        ("1", "wrong"),
        ("1", "accuracy"),
        ("1", "out"),
    ]
    nan, wrong, gap = Adiffs(tmp_path / "mine").own["gfx942"].entries
    assert (nan.blocks, wrong.blocks, gap.is_gap) == (True, True, True)
    assert wrong.error == {"out": {"absolute": 271}}
    assert not gap.applies(Identity("aotriton"), {"aotriton": "0.12b"})
    before = (tmp_path / "mine/gfx942.toml").read_text()
    assert command("adiffs import GFX942.txt --out mine --release 9.9b")[0] == 0
    assert (tmp_path / "mine/gfx942.toml").read_text() == before

    assert "PASSED: 4 cases" in command("run mine/suites/gfx942.toml --kernel tiled")[1]
    assert "PASSED: 2 cases" in command("run mine/suites/gfx942.toml --kernel tiled --cases 2")[1]
    lines = [
        Line.parse(each) for each in command("adiffs export mine/gfx942.toml")[1].splitlines()
    ][::2]
    assert [identifier(each.case) for each in lines] == [*IDS][:3]
    assert [lines[0].value, lines[1].value, lines[2].value["out"]] == ["NAN", "NAN", 1e-4]


def test_a_bad_line_stops_the_import(command, tmp_path):
    (tmp_path / "gfx942.txt").write_text(TEXT.replace("dtype2", "dtype7"))
    code, _, error = command("adiffs import gfx942.txt --out mine")
    assert (code, "gfx942.txt: line 3: unknown dtype" in error) == (2, True)
    assert not (tmp_path / "mine").exists()


def test_export_of_a_run(command, tmp_path):
    first, second, third, fourth = map(Case.parse, IDS.values())
    results = [failing(first), failing(second, "imprecise"), not_run(third, "oom"), passing(fourth)]
    store(tmp_path / "run", [*results, failing(Case(alibi=True))])
    _, out, note = command("adiffs export run")
    wrong, gap, oom = (Line.parse(each).value for each in out.splitlines()[::2])
    assert (wrong, gap["dq"], gap["out"], oom) == ("NAN", 0.03, 0.003, "OOM")
    assert "1 case cannot be written" in note
    assert out.splitlines()[1::2] == [x.replace("[V3-", "[Split-") for x in out.splitlines()[::2]]
    for release, folder in (("0.13b", "test"), ("0.14b", "modules/flash/tests")):
        out = command(f"adiffs export run --release {release}")[1]
        assert {x.partition("::")[0] for x in out.splitlines()} == {f"{folder}/test_backward.py"}


@needs_lists
def test_the_shipped_files_are_the_real_lists_condensed(command, tmp_path):
    early = LISTS / "0.11b/gfx1100.txt"
    assert "2,792 lines" in command(f"adiffs import {early} --out amd --experimental")[1]
    assert len(Adiffs(tmp_path / "amd").own["gfx1100"].entries) <= 40
    assert len(load(tmp_path / "amd/suites/gfx1100.toml").include) > 2600
    lists = sorted(LISTS.glob("*/*.txt"))
    assert command(f"adiffs import {' '.join(map(str, lists))} --out amd")[0] == 0
    for file in (tmp_path / "amd").glob("*.toml"):
        # Later releases have the same lists, but for that of gfx1100 after 0.11b.
        text = file.read_text().replace('= "0.12b"', '= ">=0.12b0,<0.14a0"')
        text = text if file.stem == "gfx1100" else text.replace('= "0.11b"', '= "0.11"')
        assert text == (resources.files("attncheck.adiffs") / file.name).read_text()
    adiffs = Adiffs(tmp_path / "amd")
    for path in lists:
        entries = adiffs.of(path.stem).entries
        entries = [
            x for x in entries if x.applies(Identity("aotriton"), {"aotriton": path.parent.name})
        ]
        for line in map(Line.parse, path.read_text().splitlines()):
            assert identifier(line.case)
            covered = any(each.when.holds(facts_of(line.case, False)) for each in entries)
            assert covered or line.value == "OOM"
