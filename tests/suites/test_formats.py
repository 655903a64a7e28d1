"""What a release stored must open in every later one. The files in `version_1` never change."""

import shutil
from pathlib import Path

import pytest
from unruly import stored

from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.reports.formats import WRITERS
from attncheck.suites.suite import load

FOLDER = Path(__file__).parents[1] / "version_1"


def test_a_run_folder_an_adiffs_file_and_a_suite_of_version_1():
    gate = Gate([FOLDER / "again"], [FOLDER / "run"], Adiffs(FOLDER / "adiffs"))
    (results,) = gate.results
    assert results.status.tolist() == ["pass", "known", "known", "declined"]
    assert [(x.kind, x.shipped) for x in results.entries] == [("defect", False), ("gap", False)]
    assert gate.passed
    assert all("sdpa-flash" in write(gate) for write in WRITERS.values())


def test_a_copy_of_a_baseline_of_version_1_is_no_candidate(tmp_path):
    copy = shutil.copytree(FOLDER / "run", tmp_path / "copy")
    (copy / "results.jsonl").write_bytes(
        (copy / "results.jsonl").read_bytes().replace(b"\n", b"\r\n")
    )
    gate = Gate([copy], [FOLDER / "run"], Adiffs(FOLDER / "adiffs"))
    assert [each.kind for each in gate.findings] == ["no candidate"]


@pytest.mark.slow
def test_a_run_of_version_1_is_repeated_with_its_own_cases(command):
    command(f"run --like {FOLDER / 'run'} --device cpu --in-process --out r")
    assert tuple(each["case"] for each in stored("r")) == load(FOLDER / "suite.toml").include
