"""Running a script that compiles Triton kernels, which a test's own process only interprets."""

import os
import subprocess
import sys
from pathlib import Path


def compiling(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    folder = Path(__file__).parents[1] / "benchmarks"
    line = [sys.executable, *arguments]
    done = subprocess.run(line, env=environment, cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout
