"""The memory of a run's processes as its results grow.

python benchmarks/run_memory.py [arguments of `attncheck run`]
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import psutil


def main():
    with tempfile.TemporaryDirectory() as scratch:
        results, counted, reported = Path(scratch, "results.jsonl"), 0, 0
        run = psutil.Popen(
            [sys.executable, "-m", "attncheck", "run", *sys.argv[1:], "--out", scratch]
        )
        while run.poll() is None and not results.exists():
            time.sleep(0.1)
        with results.open("rb") as file:
            while run.poll() is None:
                time.sleep(0.5)
                counted += file.read().count(b"\n")
                with contextlib.suppress(psutil.Error, ValueError):
                    largest = max(x.memory_info().rss for x in run.children(recursive=True)) >> 20
                    if counted >= reported + 4900:
                        own, reported = run.memory_info().rss >> 20, counted
                        print(
                            f"{counted:,} results: {own} MiB, and {largest} in the largest worker"
                        )
        sys.exit(run.returncode)


if __name__ == "__main__":
    main()
