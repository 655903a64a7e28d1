"""What a release stored must open in every later one. The files in `version_1` never change."""

from pathlib import Path

from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.reports.formats import WRITERS
from attncheck.suites.runs.repeat import Earlier
from attncheck.suites.suite import load

FOLDER = Path(__file__).parents[1] / "version_1"


def test_a_run_folder_an_adiffs_file_and_a_suite_of_version_1():
    gate = Gate([FOLDER / "run"], [FOLDER / "run"], Adiffs(FOLDER / "adiffs"))
    (results,) = gate.results
    assert results.status.tolist() == ["pass", "known", "known", "declined"]
    assert [(x.kind, x.shipped) for x in results.entries] == [("defect", False), ("gap", False)]
    assert gate.passed
    assert all("sdpa-flash" in write(gate) for write in WRITERS.values())
    stored = Earlier(FOLDER / "run", "cpu-avx2").cases("sdpa-flash")
    assert tuple(stored) == load(FOLDER / "suite.toml").include
