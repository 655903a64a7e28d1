"""The manual's examples run, and its tables name what the code has."""

import ast
import dataclasses
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from attncheck import Arithmetic, Case, cli, strategies
from attncheck.adiffs import entry, folders, predicate
from attncheck.kernels import contract, keywords, libraries, registry
from attncheck.kernels.naming import Identity
from attncheck.properties import selection
from attncheck.reference import fields
from attncheck.reference.case import READERS, TRAITS
from attncheck.reference.family import FAMILIES, parse_case

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(language):
    pattern = rf"```{language}\n(.*?)```"
    return [each for path in PAGES.values() for each in re.findall(pattern, path.read_text(), re.S)]


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"), ids=range(len(blocks("python"))))
def test_python_examples_run(code):
    if "triton" in code:
        pytest.importorskip("triton")
    exec(code, {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.parametrize("line", [each for each in blocks("sh") if each.startswith("attncheck")])
def test_commands_pass(line, monkeypatch, tmp_path):
    words = shlex.split(line)
    brief = ["--cases", "20", "--out", str(tmp_path)] if words[1] == "run" else []
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", words + brief)
    monkeypatch.setattr("hypothesis.configuration.set_hypothesis_home_dir", lambda path: None)
    with pytest.raises(SystemExit) as caught:
        cli.main()
    assert caught.value.code == 0


def test_the_example_files_are_the_ones_shown():
    assert (ROOT / "examples/my_kernel.py").read_text() in blocks("python")
    assert (ROOT / "examples/decode.toml").read_text() in blocks("toml")


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("cases.md features.md serving.md", READERS),
        ("features.md serving.md", keywords.KEYWORDS),
        ("cases.md", [*TRAITS, *fields.LAYOUTS, *fields.EXTREME_VALUES]),
        ("cases.md", [*fields.MODEL_VALUES, *strategies.__all__]),
        ("kernels.md serving.md", contract._DEFAULTS),
        ("kernels.md", registry.REGISTERED.keys() - libraries.ADAPTERS.keys()),
        ("libraries.md", libraries.ADAPTERS),
        (
            "adiffs.md",
            [
                *entry._READERS,
                *entry.SYMPTOMS,
                *entry.FIGURES,
                *[*Case.schema.facts][-3:],
                "empty_rows",
            ],
        ),
        *(
            (
                "delta-rule.md adding-an-operator.md",
                [*x.case.schema.facts, *x.results, *x.contract.keywords],
            )
            for x in FAMILIES.values()
            if x.contract
        ),
        (
            "properties.md delta-rule.md",
            [*selection.PROPERTIES, *(x for x in selection.GROUPS if x != "all")],
        ),
        ("verdict.md", [field.name for field in dataclasses.fields(Arithmetic)]),
    ],
)
def test_every_name_is_documented(page, names):
    text = "".join(PAGES[each].read_text() for each in page.split())
    assert [name for name in names if not re.search(f"`{name}[`(]", text)] == []


def test_the_adiffs_example_reads():
    (text,) = (each for each in blocks("toml") if "[[entry]]" in each)
    assert [each.kind for each in folders.parse(text, "sm90").entries] == ["gap", "defect"]


def test_links_lead_somewhere():
    for path in PAGES.values():
        for target in re.findall(r"\]\(([^)#]+)", path.read_text()):
            assert (path.parent / target).exists(), f"{path.name}: {target}"


def test_the_files_that_pages_name_exist():
    for path in PAGES.values():
        folders = "reference|kernels|properties|suites|adiffs|harness|tests|benchmarks"
        for name in re.findall(rf"`((?:{folders})/[\w/]+(?:\.py|/))`", path.read_text()):
            assert (ROOT / name).exists(), f"{path.name}: {name}"


def test_a_wheel_gets_every_package():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((name, *file.parent.relative_to(ROOT / folder).parts))
        for name, folder in setup["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert found == set(setup["packages"])


def test_the_page_of_faults_and_the_scripts_name_the_same_functions():
    listed = set()
    for section in PAGES["library-faults.md"].read_text().split("\n## ")[1:]:
        script = re.search(r"`(\w+_faults\.py)`", section)[1]
        for cell in re.findall(r"^\| `.*\|([^|]*)\|$", section, re.M):
            listed |= {(script, name) for name in re.findall(r"`(\w+)`", cell) or [cell]}
    shown = {
        (file.name, node.name)
        for file in (ROOT / "benchmarks/faults").glob("*_faults.py")
        for node in ast.parse(file.read_text()).body
        if any(ast.unparse(x).startswith("fault") for x in getattr(node, "decorator_list", ()))
    }
    assert listed == shown


def test_each_listed_fault_has_a_case_that_a_shipped_entry_is_about():
    entries = folders.parse((ROOT / "adiffs/sm90.toml").read_text(), "sm90").entries
    page = PAGES["library-faults.md"].read_text().partition("## PyTorch 2.11: SDPA")[0]
    rows = re.findall(r"^\| `([\w-]+)`.*\| `([^`]+)`[^|]*\|[^|]*\|$", page, re.M)
    assert len(rows) > 40
    for kernel, text in rows:
        facts = [predicate.facts_of(parse_case(text), empty) for empty in (False, True)]
        names = [Identity(library + kernel) for library in ("", "flashinfer-", "tilegym-")]
        assert any(any(map(x.names, names)) and any(map(x.when.holds, facts)) for x in entries)
