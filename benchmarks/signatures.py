"""How many signatures a search reaches in a given time, with steering and without.

    python benchmarks/signatures.py --kernel sdpa-flash --time 60

An unsteered run takes no signatures, so both runs' tested cases are watched again afterwards. On a
GPU a signature is then the set of kernels that were launched, and on a CPU the set of all paths.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from attncheck import Case
from attncheck.kernels import registry
from attncheck.properties.verdict.result import TESTED
from attncheck.suites.workers.runners import InProcess


def results_of(options: list[str]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "attncheck", "run", *options, "--out", folder]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        if ended.returncode not in (0, 1):
            sys.exit(ended.stdout + ended.stderr)
        return [*map(json.loads, Path(folder, "results.jsonl").read_text().splitlines())]


def signatures_of(runner: InProcess, cases: set[str]) -> set[frozenset[str]]:
    prefix = "launches " if runner.device.type == "cuda" else ""
    found = (runner.signature(Case.parse(each)) or {} for each in cases)
    return {frozenset(x for x in paths if x.startswith(prefix)) for paths in found} - {frozenset()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", default="sdpa-flash")
    parser.add_argument("--suite", default="stress")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--time", default="60")
    parser.add_argument("--workers", default="1")
    parser.add_argument("--seed", default="0")
    given = vars(parser.parse_args())
    suite, device = given.pop("suite"), torch.device(given["device"])
    options = [suite, *(f"--{name}={value}" for name, value in given.items())]
    runs = {"steered": results_of(options), "unsteered": results_of([*options, "--no-steer"])}
    runner = InProcess(registry.resolve(given["kernel"], device), device)
    for way, results in runs.items():
        # A case that failed may have crashed, and would do so here.
        cases = {x["case"] for x in results if x["status"] in TESTED and x["status"] != "fail"}
        declined = sum(x["status"] == "unsupported" for x in results) / len(results)
        found = signatures_of(runner, cases)
        print(
            f"{way}: {len(results)} cases, {declined:.1%} declined, "
            f"{len(found)} signatures, {len(frozenset().union(*found))} paths"
        )


if __name__ == "__main__":
    main()
