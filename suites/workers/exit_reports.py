"""How a worker ended: its exit status and last output in words, and whether memory ran out."""

import re
import signal
from pathlib import Path

ABORTED = "\n  Fatal Python error: Aborted"  # in last words, where we asked for the stack
_MOST_LINES = 12
_OURS = r"(?:kernels/contract|properties/calling/call|suites/workers/worker)"
_OUR_FRAME = re.compile(rf'\n  File "[^"\n]*{_OURS}\.py", line \d+ in')
_OUR_THREAD = re.compile(r'workers/worker\.py", line \d+ in (_watch_for_compilers|watch)\n')


def last_words(output: str) -> list[str]:
    """Return the last lines. Of a stack dump keep the frames above ours, which are the kernel's."""
    text = output.partition("\nExtension modules: ")[0]
    threads = re.split(r"\n(?=(?:Current t|T)hread 0x)", text)
    kept = [_OUR_FRAME.split(each)[0] for each in threads if not _OUR_THREAD.search(each)]
    lines = [line for line in "\n".join(kept).splitlines() if line.strip()]
    tail = [f"  {line[:300]}" for line in lines if "hread 0x" not in line][-_MOST_LINES:]
    return ["Its last output:", *tail] if tail else []


def described(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def kills_for_memory() -> int:
    """Return how many processes Linux has killed for want of memory."""
    try:
        match = re.search(rb"oom_kill (\d+)", Path("/proc/vmstat").read_bytes())
    except OSError:
        return 0
    return int(match[1]) if match else 0
