"""How many signatures a search reaches in a given time, with steering and without.

    python benchmarks/signatures.py --kernel sdpa-flash --time 60

The two runs go side by side. An unsteered run takes no signatures, so its tested cases are watched
afterwards. On a GPU a signature is the set of kernels launched, and on a CPU that of all paths.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from attncheck import Case
from attncheck.kernels import registry
from attncheck.properties.signature.path import launches_of
from attncheck.properties.verdict.result import TESTED
from attncheck.suites.runs.paths import PathNumbers
from attncheck.suites.workers.runners import InProcess


def results_of(options: list[str], folder: Path) -> list[dict]:
    command = [sys.executable, "-m", "attncheck", "run", *options, "--out", str(folder)]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode not in (0, 1):
        sys.exit(ended.stdout + ended.stderr)
    return [*map(json.loads, (folder / "results.jsonl").read_text().splitlines())]


def signatures_of(runner: InProcess, results: list[dict]) -> set[frozenset[str]]:
    counted = launches_of if runner.device.type == "cuda" else frozenset
    numbers, found = PathNumbers(), set()
    for each in results:
        paths = numbers.read(each)
        # A case that failed may have crashed, and would do so here.
        if each["status"] in TESTED and each["status"] != "fail":
            paths = paths or runner.signature(Case.parse(each["case"])) or ()
            found.add(counted(paths))
    return found - {frozenset()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", default="sdpa-flash")
    parser.add_argument("--suite", default="stress")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--time", default="60")
    parser.add_argument("--workers", default="1")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--out", help="a folder in which to keep the two runs")
    given = vars(parser.parse_args())
    out = given.pop("out")
    suite, device = given.pop("suite"), torch.device(given["device"])
    options = [suite, *(f"--{name}={value}" for name, value in given.items())]
    ways = {"steered": options, "unsteered": [*options, "--no-steer"]}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as side_by_side:
        both = side_by_side.map(results_of, ways.values(), (Path(out or scratch, x) for x in ways))
        runs = dict(zip(ways, both, strict=True))
    runner = InProcess(registry.resolve(given["kernel"], device), device)
    for way, results in runs.items():
        declined = sum(x["status"] == "declined" for x in results) / len(results)
        found = signatures_of(runner, results)
        print(
            f"{way}: {len(results)} cases, {declined:.1%} declined, "
            f"{len(found)} signatures, {len(frozenset().union(*found))} paths"
        )


if __name__ == "__main__":
    main()
