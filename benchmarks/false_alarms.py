"""What runs on sound kernels tested, and each failure in them that still has to be traced.

    python benchmarks/false_alarms.py RUN...

A case counts once for each kernel, however many of the runs drew it. A known failure is one that an
adiffs entry covered during its run. Any other is a false alarm or a new fault of the library.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from attncheck.properties.verdict.result import TESTED
from attncheck.suites.runs.discovery import open_runs


def first_results(paths):
    """Yield each kernel's first result on each case that it tested, with the device's name."""
    seen = set()
    for run in open_runs(paths):
        for _, record in run.records():
            key = record["kernel"], record["case"]
            if record["status"] in TESTED and not record.get("shrunk") and key not in seen:
                seen.add(key)
                yield run.header["device_name"], record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    counts, worst = defaultdict(Counter), defaultdict(float)
    for device, record in first_results(parser.parse_args().runs):
        key, status = (record["kernel"], device), record["status"]
        counts[key].update({"tested": 1, status: 1, "trials": len(record.get("trials", ()))})
        if status == "pass":
            sigmas = (float(each["worst"]) for each in record["measurements"].values())
            worst[key] = max(worst[key], *sigmas)
        elif status == "fail":
            trial = f" --property {record['trial']}" if "trial" in record else ""
            print(f"{record['kind']}: replay '{record['case']}' --kernel {key[0]}{trial}")
    print("\n| Kernel | Device | Tested | Trials | Worst, in sigmas | Known | Other failures |")
    print("|---" * 7 + "|")
    for key, each in counts.items():
        figures = f"{each['tested']:,} | {each['trials']:,} | {worst[key]:.1f}"
        print(f"| `{key[0]}` | {key[1]} | {figures} | {each['known']:,} | {each['fail']:,} |")


if __name__ == "__main__":
    main()
