"""The locks of AITER's builds, which outlive a killed builder and stall every later one."""

import contextlib
from pathlib import Path

import psutil

_removed: list[Path] = []


def held_by(pid: int) -> list[Path]:
    """Return those that the process has open. Another's lock may belong to a live build."""
    with contextlib.suppress(psutil.Error):
        return [x for each in psutil.Process(pid).open_files() if _is_lock(x := Path(each.path))]
    return []


def remove(locks: list[Path]) -> None:
    for lock in locks:
        _removed.append(lock)
        lock.unlink(missing_ok=True)


def removals() -> int:
    """Return how many were removed so far. Before 0.1.18, a waiter takes that for a build's end."""
    return len(_removed)


def _is_lock(path: Path) -> bool:
    """They are `build/lock_MODULE` and `build/MODULE/build/lock`."""
    is_inner = path.name == "lock" and path.parent.parent.parent.name == "build"
    return path.parent.name == "build" and (is_inner or path.name.startswith("lock_"))
