"""How often the gate blocks for drift, on samples from a baseline and a run that is `--like` it.

    python benchmarks/gate_rates.py BASELINE CANDIDATE [--cases 200] [--samples 1000]

Either may be a folder of runs. The disjoint samples are consecutive cases, as a run draws them.
The random samples overlap, so they are not independent trials.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.gate.verdict import Gate
from attncheck.suites.runs.discovery import open_runs


def read(path):
    runs = open_runs([path])
    records = (record for run in runs for _, record in run.records())
    lines = {each["case"]: json.dumps(each) for each in records if each["status"] == "pass"}
    return runs[0].header | {"summary": {}}, lines


def gate(sides, cases, adiffs):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("baseline", "candidate")]
        for folder, (header, lines) in zip(folders, sides, strict=True):
            folder.mkdir()
            (folder / "run.json").write_text(json.dumps(header))
            (folder / "results.jsonl").write_text("".join(f"{lines[each]}\n" for each in cases))
        return Gate(folders[1:], folders[:1], adiffs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2, type=Path)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--samples", type=int, default=1000)
    options, adiffs, generator = parser.parse_args(), Adiffs(), random.Random(0)
    sides, size = [read(path) for path in options.runs], options.cases
    pool = [case for case in sides[0][1] if case in sides[1][1]]
    whole = gate(sides, pool, adiffs)
    print(f"all {len(pool):,} pairs: {[str(drift) for _, drift in whole.drifts] or 'no drift'}")
    for pairs in whole.pairs:
        for dtype, rows in pairs.comparison.candidate.dtypes.items():
            groups = [x for name, x in pairs.groups.items() if name.startswith(dtype)]
            if ratios := [pairs.ratio(each) for each in groups]:
                ratio = pairs.ratio(rows[pairs.rows])
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(f"  {dtype} {pairs.tensor}: {ratio:.2f}, groups {spread}")
    samples = {
        "disjoint": [pool[start : start + size] for start in range(0, len(pool) - size + 1, size)],
        "random": [generator.sample(pool, size) for _ in range(options.samples)],
    }
    for name, each in samples.items():
        blocked = sum(bool(gate(sides, cases, adiffs).drifts) for cases in each)
        print(f"{name} samples of {size}: {blocked} of {len(each)} blocked")


if __name__ == "__main__":
    main()
