import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from stored import DEFECT, GAP, adiffs_file, failing, measured, not_run, passing, some_cases, store

from attncheck import Case
from attncheck.adiffs.reports import formats

CASES = some_cases(120)
HOSTILE = (
    "</pre><script>document.title='x'</script><img src=x> ]]> | `a` **b** [c](http://d) @e \x1b\x00"
)


def result(case):
    if case.causal and case.head_dim == 64:
        return failing(case, "imprecise" if case.dtype == "bf16" else "wrong", HOSTILE)
    return not_run(case, "declined") if case.seed == 1 else passing(case, out=measured(error=2e-3))


@pytest.fixture
def report(command, tmp_path):
    kernel = f"k{HOSTILE}"
    store(tmp_path / "base", map(passing, CASES), kernel=kernel)
    store(tmp_path / "run", map(result, CASES), kernel=kernel, torch=HOSTILE)
    text = GAP.replace('"k"', '"k*"').replace('"dQ is summed in bf16"', json.dumps(HOSTILE))
    adiffs_file(tmp_path / "adiffs", text + """link = 'https://example.com/"><b>'""")

    def write(name):
        assert command(f"report run --baseline base --out {name}")[0] == 0
        return (tmp_path / name).read_text()

    return write


def test_json_has_the_figures(report):
    summary = json.loads(report("r.json"))
    assert summary["passed"] is False
    assert {each["kind"] for each in summary["findings"]} == {
        "new failure",
        "drift",
        "lost coverage",
    }
    (kernel,) = summary["kernels"]
    wrong = sum(result(case).kind == "wrong" for case in CASES)
    assert (
        kernel["features"]["causal"]["failed"] == kernel["features"]["fp16"]["failed"] == wrong > 0
    )
    assert kernel["features"]["alibi"]["tested"] == 0
    out = kernel["errors"][0]
    assert (out["absolute"]["median"], out["relative"]["median"], out["bias"]) == (
        6e-3,
        3e-3,
        -0.01,
    )
    assert kernel["baseline"][0]["ratio"]["median"] == pytest.approx(2)
    assert [each["size"] for each in kernel["trends"]["head_dim"]["out"]] == [32, 64, 128]
    assert summary["known"][0]["reason"] == HOSTILE


def test_junit_counts_and_keeps_text(report):
    root = ElementTree.fromstring(report("r.xml"))
    gate, cases = root
    assert (len(gate.findall("*/failure")), int(cases.get("tests"))) == (3, len(CASES))
    assert int(cases.get("failures")) == sum(result(case).kind == "wrong" for case in CASES)
    assert "<script>" in cases.find("*/failure").text
    assert any(each.get("message").startswith("known") for each in cases.iter("skipped"))


def test_markdown_keeps_text(report, command, tmp_path):
    command("gate run --notes notes.md")
    for text in (report("r.md"), (tmp_path / "notes.md").read_text()):
        html = MarkdownIt("commonmark").enable("table").render(text)
        html = re.sub(r"(?s)<pre>.*?</pre>", "", html)
        assert "&lt;script&gt;" in html
        assert not re.search(r"<(script|img|code|b)\b|<strong>b|http://d|@e|\x1b", html)
        assert re.findall(r'href="([^"]*)"', html) == ["https://example.com/%22%3E%3Cb%3E"]
        assert "Known problems" in html


@pytest.mark.slow
def test_the_page_in_a_browser(report, tmp_path):
    text = report("r.html")
    assert not re.search(r"<script|<link|src=\"(?!data:)|url\(|\x00", text)
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("Chromium is not installed")
    # The page forbids scripts, so a copy without that rule carries the probe.
    probe = """<script>onload = () => { document.body.textContent = JSON.stringify({
        title: document.title, first: document.body.innerText.trim().split("\\n")[0],
        images: [...document.images].map(x => [x.naturalWidth, x.naturalHeight]),
        lines: [...document.querySelectorAll("polyline")].filter(x => x.getBBox().width).length,
        dead: [...document.querySelectorAll("nav a")]
            .filter(x => !document.querySelector(x.hash)).length,
        shown: document.body.innerText.includes("</pre>"),
        wide: document.documentElement.scrollWidth > innerWidth}) }</script>"""
    (tmp_path / "probe.html").write_text(re.sub("<meta http-equiv.*", lambda _: probe, text))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=600,800"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    line = [browser, *flags, (tmp_path / "probe.html").as_uri()]
    page = subprocess.run(line, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", page, re.S)[1])
    failures = sum(result(case).failed for case in CASES)
    assert seen == {
        "title": "attncheck: blocked",
        "first": "BLOCKED",
        "images": [[3, 2]] * failures,
        "lines": 12,
        "dead": 0,
        "shown": True,
        "wide": False,
    }


def test_a_page_with_too_many_failures_says_what_it_left_out(command, tmp_path, monkeypatch):
    store(tmp_path / "run", map(failing, some_cases(400)))
    monkeypatch.setattr(formats, "MOST_PAGE_BYTES", 100_000)
    command("report run")
    text = (tmp_path / "report.html").read_text()
    assert len(text) < 100_000
    assert text.count("<img") + int(re.search(r"(\d+) more are left out", text)[1]) == 400


@pytest.mark.parametrize("form", formats.WRITERS)
def test_a_run_with_no_result_has_a_report(form, command, tmp_path):
    store(tmp_path / "run", [], finished=False)
    assert command(f"report run --format {form} --out report")[0] == 0
    assert "nothing was tested" in (tmp_path / "report").read_text()


@pytest.mark.slow
def test_aotritons_figures_are_marked(command, tmp_path):
    store(
        tmp_path / "run",
        [passing(Case())],
        architecture="gfx942",
        kernel="aotriton",
        aotriton="0.11b",
    )
    for form in ("html", "md", "json"):
        command(f"report run --out r.{form}")
        assert "figures, not measured here" in (tmp_path / f"r.{form}").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report nowhere", "there is no run folder nowhere"),
        ("gate run --baseline old/a old/b", "--baseline takes one path"),
        ("gate adiffs", "is not a run folder"),
        ("gate run --adiffs nowhere", "there is no adiffs folder"),
        ("gate run --require h100", "names no architecture"),
        ("report run --format pdf", "choose from html, md, json, junit"),
        ("report run --out run/run.json", "choose another"),
        ("report run --out run", "cannot write run"),
        ("run smoke --like run", "leave out the suite"),
    ],
)
def test_bad_input(line, message, command, tmp_path):
    store(tmp_path / "run", [passing(Case())])
    adiffs_file(tmp_path / "adiffs", DEFECT)
    code, _, error = command(line)
    assert (code, message in error) == (2, True)
