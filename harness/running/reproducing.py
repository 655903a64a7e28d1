"""`replay --script`: writing a reproducer, and running it to see that it reproduces."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties import script
from attncheck.properties.autotuning.script import AutotunedWriter
from attncheck.properties.check import CheckCase, Setup
from attncheck.properties.family import CHECKS
from attncheck.properties.script.kernel_text import text_of
from attncheck.properties.selection import VALUES_ONLY
from attncheck.properties.verdict.result import FATAL, Result
from attncheck.reference.errors import InputError
from attncheck.running.text import diagnosis
from attncheck.suites import files
from attncheck.suites.workers import devices, processes
from attncheck.suites.workers.runners import Worker
from attncheck.suites.workers.timeouts import TimeoutPolicy

_LONGEST_RUN = 600  # seconds, which may include compiling
_WITHOUT_ATTNCHECK = (
    "import runpy, sys; sys.modules['attncheck'] = None; "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def require_free(path: Path) -> None:
    """Raise unless the path is free or holds a reproducer, so that a slip costs no source."""
    if path.is_dir():
        raise InputError(f"--script: {path} is a folder")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(100).startswith(script.FIRST_LINE.encode()):
                raise InputError(f"--script: {path} exists and is no reproducer; choose another")


def write(
    path: Path, kernel: Kernel, failure: Result, device: torch.device, timeout: float | None
) -> str:
    """Write the reproducer and run it. Return what came of that, as a sentence."""
    answer = _written(kernel, failure, device, timeout)
    if answer.status != "pass":
        return f"No script was written: {answer.message}"
    files.save(path, answer.message)
    if failure.kind == "hang":
        return f"Wrote {path}. It was not run, since it should hang."
    is_ours = text_of(kernel).needs_attncheck
    flags = () if is_ours else ("-c", _WITHOUT_ATTNCHECK)
    command = [sys.executable, *flags, str(path.resolve())]
    try:
        ran = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_LONGEST_RUN
        )
    except subprocess.TimeoutExpired:
        return f"Wrote {path}, but it did not end in {_LONGEST_RUN} s."
    if _has_reproduced(ran, failure):
        return f"Wrote {path}. Run {'alone' if is_ours else 'without attncheck'}, it fails too."
    last = (ran.stderr.strip() or ran.stdout.strip()).rpartition("\n")[2][:200]
    return f"Wrote {path}, but run alone it does not show the failure. It ends with: {last}"


def _written(
    kernel: Kernel, failure: Result, device: torch.device, timeout: float | None
) -> Result:
    versions = {**devices.versions(device), **kernel.versions}
    libraries = [f"{x} {y}" for x, y in versions.items() if x not in ("attncheck", "hypothesis")]
    notes = [
        f"{failure.title[0].upper()}{failure.title[1:]}: {failure.message}",
        *diagnosis(failure),
        f"Case: {failure.case}",
        f"Seen on {devices.name(device)}, with {', '.join(libraries)}.",
    ]
    check_case: CheckCase = AutotunedWriter(
        script.Writer(failure, notes, CHECKS[kernel.op].script)
    ).check_case
    if timeout is None or not processes.AVAILABLE:
        return check_case(Setup(kernel, device), failure.case, VALUES_ONLY)
    worker = Worker(kernel, device, TimeoutPolicy(timeout), torch.get_num_threads(), check_case)
    with closing(worker):
        return worker.check(failure.case)


def _has_reproduced(ran: subprocess.CompletedProcess[str], failure: Result) -> bool:
    if not ran.returncode:
        return False
    if failure.kind == "error":
        return failure.message.partition(":")[0].partition("\n")[0] in ran.stderr
    if failure.kind in FATAL:
        is_device_error = "CUDA error" in ran.stderr or "HIP error" in ran.stderr
        return is_device_error or "Traceback" not in ran.stderr
    return script.REPRODUCED in ran.stderr
