"""A kernel whose time grows with the case is slow. One that stops at some size is stuck."""

import contextlib
import math
import time

import pytest
from judging import CPU

from attncheck import Case
from attncheck.kernels import registry, tiled
from attncheck.properties.verdict.result import Result
from attncheck.suites.workers import slowness, timeouts
from attncheck.suites.workers.runners import Worker

HANG = Result(kernel="k", case=Case.parse("batch=65536 seq_q=1"), status="fail", kind="hang")


@pytest.mark.parametrize(
    ("seconds", "is_slow"),
    [
        (lambda n: 0.002 + n / 1000, True),
        (lambda n: 0.002 + (n / 5000) ** 2, True),
        (lambda n: 0.002, False),
        (lambda n: 0.002 + n / 1e6, False),
        (lambda n: math.inf if n > 100 else n / 1000, False),
    ],
    ids=["linear", "quadratic", "level", "linear but quick", "stuck from some size"],
)
def test_only_a_time_that_grows_to_the_timeout_is_slow(seconds, is_slow):
    def timer(case):
        return took if (took := seconds(case.batch)) < 30 else None

    result = slowness.as_slow(tiled.attention, HANG, timer, 30)
    assert (result.status, result.ran_out) == (("declined", "time") if is_slow else ("fail", None))


def looping(q, k, v):
    time.sleep(0.01 * len(q))
    return tiled.attention(q, k, v)


def stuck(q, k, v):
    time.sleep(100 * (len(q) > 1000))
    return tiled.attention(q, k, v)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "status"), [(looping, "declined"), (stuck, "fail")])
def test_a_worker_tells_them_apart(function, status, monkeypatch):
    monkeypatch.setattr(timeouts, "_LEAST_GRACE", 1.0)
    kernel = registry.resolve(f"{__file__}:{function.__name__}", CPU)
    with contextlib.closing(Worker(kernel, CPU, timeouts.TimeoutPolicy(4), 1)) as worker:
        case = Case.parse("batch=4096 seq_q=1 head_dim=32 grad=false")
        assert worker.check(case).status == status
