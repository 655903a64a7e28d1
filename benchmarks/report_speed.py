"""Time the gate and each report on 100,000 results, with and without a baseline of as many.

    python benchmarks/report_speed.py RUN [--results 100000]

RUN's results are repeated under new seeds. It may be a folder of runs on one architecture.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from attncheck.suites.runs.discovery import open_runs


def repeated(runs, count, folder):
    records = [record for run in runs for _, record in run.records() if not record.get("shrunk")]
    kernels = {name: about for run in runs for name, about in run.header["kernels"].items()}
    folder.mkdir()
    summary = {name: Counter() for name in kernels}
    with (folder / "results.jsonl").open("w") as file:
        for seed, record in zip(range(count), itertools.cycle(records)):
            case = re.sub(r"seed=\d+", f"seed={seed}", record["case"])
            file.write(json.dumps(record | {"case": case, "run": folder.name}) + "\n")
            summary[record["kernel"]][record["status"]] += 1
    header = runs[0].header | {"id": folder.name, "kernels": kernels, "summary": summary}
    (folder / "run.json").write_text(json.dumps(header))
    failing = sum(record["status"] in ("fail", "known") for record in records)
    print(f"{count:,} results of {len(kernels)} kernels, {failing / len(records):.0%} failing")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--results", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run, out = Path(scratch, "run"), Path(scratch, "out")
        for folder in (run, old := Path(scratch, "old")):
            repeated(open_runs([options.run]), options.results, folder)
        commands = [["gate", "--notes"]]
        commands += [["report", "--format", x, "--out"] for x in ("html", "md", "json", "junit")]
        for baseline, command in itertools.product(([], ["--baseline", old]), commands):
            started = time.monotonic()
            line = [sys.executable, "-m", "attncheck", *command, out, run, *baseline]
            _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
            assert os.waitstatus_to_exitcode(status) in (0, 1)
            print(
                f"{' '.join(command[:-1])}{', with a baseline' * bool(baseline)}: "
                f"{time.monotonic() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB, "
                f"{out.stat().st_size / 1e6:.2f} MB written"
            )


if __name__ == "__main__":
    main()
