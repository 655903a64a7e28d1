"""When a format gets a new version, the earlier ones still read, and later ones are refused."""

import json
from pathlib import Path

import public_surface
import pytest

from attncheck import Case, InputError
from attncheck.adiffs import folders
from attncheck.suites import suite
from attncheck.suites.runs.stored_run import StoredRun

STORED = Path(__file__).parents[1] / "version_1"


def read_case(version, folder):
    return Case.parse(f"version={version} seq_q=7")


def read_suite(version, folder):
    text = (STORED / "suite.toml").read_text().replace("version = 1", f"version = {version}")
    (folder / "suite.toml").write_text(text)
    return suite.load(folder / "suite.toml").digest


def read_adiffs(version, folder):
    text = (STORED / "adiffs/cpu-avx2.toml").read_text()
    known = folders.parse(text.replace("version = 1", f"version = {version}"), "cpu-avx2")
    return [entry.name for entry in known.entries]


def read_run(version, folder):
    header = json.loads((STORED / "run/run.json").read_text()) | {"version": version}
    (folder / "run.json").write_text(json.dumps(header))
    return StoredRun.open(folder).header["kernels"]


@pytest.mark.parametrize(
    ("constant", "read"),
    [
        ("attncheck.reference.base_case.CASE_VERSION", read_case),
        ("attncheck.suites.suite.SUITE_VERSION", read_suite),
        ("attncheck.adiffs.folders.ADIFFS_VERSION", read_adiffs),
        ("attncheck.suites.runs.stored_run.RUN_VERSION", read_run),
    ],
)
def test_a_later_release_reads_every_earlier_version(constant, read, monkeypatch, tmp_path):
    today = read(1, tmp_path)
    monkeypatch.setattr(constant, 3)
    assert [read(version, tmp_path) for version in (1, 2, 3)] == [today] * 3
    with pytest.raises(InputError, match=r"version 4 .* needs a newer attncheck"):
        read(4, tmp_path)
    with pytest.raises(InputError, match="version: expected a whole number"):
        read(0, tmp_path)


def test_every_released_name_argument_and_flag_is_still_there():
    released = public_surface.FILE.read_text().splitlines()
    assert sorted({*released} - {*public_surface.surface()}) == []
