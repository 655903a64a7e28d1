"""Kernels that misbehave on known cases, for the tests of workers."""

import ctypes
import importlib
import json
import os
import random
import signal
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import attncheck

declared = attncheck.kernel(gqa=False, gradients=[])
_SEEN = set()


def is_bad(case):
    return case.head_dim == 64 and case.max_k > 8


def sound(q, k, v):
    return ((q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1) @ v.float()).to(q.dtype)


def doing(misdeed):
    @declared
    def attention(q, k, v):
        if q.shape[3] == 64 and k.shape[2] > 8:
            print("last words")
            misdeed()
        return sound(q, k, v)

    return attention


def _sleep_with_the_gil():
    if not Path("go").exists():
        Path("worker.pid").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        ctypes.PyDLL(None).sleep(600)


exits = doing(lambda: os._exit(3))
segfaults = doing(lambda: ctypes.string_at(0))
raises = doing(lambda: 1 / 0)
sleeps = doing(lambda: time.sleep(600))
is_slow = doing(lambda: time.sleep(1.5))
waits = doing(_sleep_with_the_gil)
runs_out = doing(lambda: torch.empty(2**60, dtype=torch.uint8))
compiles_unseen = doing(lambda: _SEEN or _SEEN.add(time.sleep(2)))
_BUSY = "import time\nwhile time.process_time() < 2.5: pass"
runs_a_compiler = doing(
    lambda: _SEEN or _SEEN.add(subprocess.run([sys.executable, "-c", _BUSY]).returncode)
)
_compiler = compile("time.sleep(2.5)", "site-packages/triton/compiler/compiler.py", "eval")
is_in_a_compiler = doing(lambda: _SEEN or _SEEN.add(eval(_compiler)))


def _abort_once_then_wait():
    if Path("go").exists():
        return
    if not Path("aborted").exists():
        Path("aborted").touch()
        os.abort()
    _sleep_with_the_gil()


def _stall_the_harness():
    from attncheck.properties.expectations import source

    source.expect = source.screen = lambda *_, **__: time.sleep(600)


aborts_once = doing(_abort_once_then_wait)
stalls_the_harness = doing(_stall_the_harness)
plain = doing(lambda: None)


@declared
def fails_at_random(q, k, v):
    """As far as a process can tell. Its calls are counted in a file, so that the test repeats."""
    if not (q.shape[3] == 64 and k.shape[2] > 8):
        return sound(q, k, v)
    with Path("calls").open("a") as calls:
        calls.write(".")
        return sound(q, k, v) * (2 if calls.tell() % 7 == 3 else 1)


@declared
def keeps_a_stale_plan(q, k, v):
    """After a call with dim 128, those with dim 32 go wrong."""
    _SEEN.add(q.shape[3])
    return sound(q, k, v) * (2 if q.shape[3] == 32 and 128 in _SEEN else 1)


@declared
def spoils_its_library(q, k, v):
    """Like a GPU after an illegal access, in a library that attncheck cannot ask."""
    if _SEEN or (q.shape[3] == 64 and k.shape[2] > 8):
        _SEEN.add(True)
        raise RuntimeError("the context is lost")
    return sound(q, k, v)


@declared
def asserts_on_the_device(q, k, v):
    if q.shape[3] == 64 and k.shape[2] > 8:
        torch._assert_async(torch.zeros((), device=q.device))
    return sound(q, k, v)


_KEPT = []


@declared
def leaks_until_full(q, k, v):
    """Its memory has room for 40 calls."""
    if len(_KEPT) == 40:
        raise torch.OutOfMemoryError("CUDA out of memory")
    _KEPT.append(None)
    return sound(q, k, v)


@declared
def leaks_slowly(q, k, v):
    """Only a case with dim 64 finds too little room, and the others would take long to."""
    _KEPT.append(torch.empty(2**22, dtype=torch.uint8))
    if not Path("ran-out").exists() and len(_KEPT) > 60:
        Path("ran-out").touch()
        raise torch.OutOfMemoryError("CUDA out of memory")
    return sound(q, k, v)


@declared
def caches_plans(q, k, v):
    """It keeps a plan for each length, and has room for five. That is no leak."""
    _SEEN.add(q.shape[2])
    if len(_SEEN) > 5:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return sound(q, k, v)


@declared
def forks(q, k, v):
    """The child goes on as if it were the worker, and its answer is right where ours is wrong."""
    if not (child := os.fork()):
        return sound(q, k, v)
    os.waitpid(child, 0)
    return sound(q, k, v) * (2 if q.shape[3] == 64 and k.shape[2] > 8 else 1)


def _get_killed_once():
    if not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))


@declared
def is_killed_as_it_grows(q, k, v):
    _KEPT.append(None)
    if len(_KEPT) > 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return sound(q, k, v)


def _raise_anything():
    word = "".join(random.choices(string.ascii_lowercase, k=9))
    raise RuntimeError(f"no {word} at {hex(id(object()))}")


is_killed_once = doing(_get_killed_once)
is_always_killed = doing(lambda: os.kill(os.getpid(), signal.SIGKILL))
raises_anything = doing(_raise_anything)
changes_folder = doing(lambda: os.chdir(tempfile.gettempdir()))
skips = doing(lambda: importlib.import_module("pytest").skip("no such unit"))
fails_a_test = doing(lambda: importlib.import_module("pytest").fail("it is off"))


@declared
def declines_at_length(q, k, v):
    raise attncheck.Unsupported("not here\n::error::all is lost\n##[error]all is lost")


@declared
def tells_where(q, k, v):
    raise attncheck.Unsupported(f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}")


SMALL = """
cases = {cases}
shrink_time = {shrink_time}
include = [
    "seq_q=3 head_dim=128",
    "seq_q=12 head_dim=64 dtype=fp16",
    "seq_q=5 head_dim=32",
    "seq_q=2 seq_k=16 head_dim=64",
]
[draw]
seq_q = {{ min = 1, max = 16 }}
seq_k = {{ min = 1, max = 16 }}
batch = 1
heads_q = [1, 2]
values = "normal"
"""


def small_suite(folder, cases=24, shrink_time=60):
    (folder / "small.toml").write_text(SMALL.format(cases=cases - 4, shrink_time=shrink_time))
    return folder / "small.toml"


def stored(folder, *, shrunk=False):
    lines = (Path(folder) / "results.jsonl").read_text().splitlines()
    records = (each for each in map(json.loads, lines) if bool(each.get("shrunk")) == shrunk)
    return [each | {"case": attncheck.Case.parse(each["case"])} for each in records]


def assert_blamed(records, kind, count=24):
    assert sorted(each["unit"] for each in records) == list(range(count))
    assert any(is_bad(each["case"]) for each in records)
    for each in records:
        expected = ("fail", kind) if is_bad(each["case"]) else ("pass", None)
        assert (each["status"], each.get("kind")) == expected


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
