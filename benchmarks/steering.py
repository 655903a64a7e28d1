"""How many cases a search needs to find faults behind narrow dispatch, with steering and without.

    python benchmarks/steering.py --seeds 1 2 3

A search that finds nothing counts as needing as many cases as it had, so the ratio is a low one.
"""

import argparse
import dataclasses
import runpy
import statistics
import time
from pathlib import Path

import torch

from attncheck.kernels.contract import Function
from attncheck.running.plan import Request
from attncheck.running.run import Run


def first_failure(kernel: Function, request: Request) -> tuple[int, int, float, bool]:
    """Return the cases, scouting calls and seconds that it took, and whether one failed."""
    started, run = time.monotonic(), Run(dataclasses.replace(request, kernels=[kernel]))
    (part,), (tally,) = run.parts, run.tallies
    part.plan.suite = dataclasses.replace(part.plan.suite, shrink_time=0)
    run.search()
    return tally.counts.total(), tally.scouted, time.monotonic() - started, bool(tally.causes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", default=str(Path(__file__).with_name("narrow_faults.py")))
    parser.add_argument("--suite", default="stress")
    parser.add_argument("--properties", default="values")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", choices=("steered", "unsteered"))
    given = parser.parse_args()
    torch.set_num_threads(1)
    module = runpy.run_path(given.faults, run_name="faults")
    base = Request(suite=given.suite, cases=given.cases, properties=given.properties)
    base = dataclasses.replace(base, device="cpu", workers=0, fail_fast=True)
    ways = [given.only] if given.only else ["steered", "unsteered"]
    medians: dict[str, list[float]] = {way: [] for way in ways}
    for name in module["WITNESSES"]:
        for way in ways:
            requests = (
                dataclasses.replace(base, seed=x, steer=way == "steered") for x in given.seeds
            )
            runs = [first_failure(module[name], each) for each in requests]
            cases, scouted, seconds = (statistics.median(x[n] for x in runs) for n in range(3))
            each = " ".join(f"{x[0]}{'' if x[3] else '+'}" for x in runs)
            print(
                f"{name:26} {way:9} {each:24} {scouted:6.0f} scouted {seconds:6.1f} s", flush=True
            )
            medians[way].append(cases)
    for way, found in medians.items():
        print(f"{way}: a median of {statistics.median(found):.0f} cases")
    if len(ways) == 2:
        ratios = [b / a for a, b in zip(medians["steered"], medians["unsteered"], strict=True)]
        print(f"the median fault takes {statistics.median(ratios):.1f} times fewer cases")


if __name__ == "__main__":
    main()
