"""Where a check gets its expectations: from which path, on which device, or from the cache."""

import importlib.util
import math
import time
from dataclasses import dataclass
from functools import cache, partial

import torch

from attncheck.properties.expectations import fused_path, memory
from attncheck.properties.expectations.cache import ExpectationCache
from attncheck.properties.observer import UNOBSERVED, Observer
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.heads import by_heads
from attncheck.reference.errors import Disagreement
from attncheck.reference.expected import Expectation, Expected, expect
from attncheck.reference.features import features_in
from attncheck.reference.problem import Problem

PATHS = ("auto", "plain", "fused")
# With fewer scores, the plain path is not worth the seconds that compiling takes.
LARGE = 2**28
# With fewer queries or keys, the work is in the operands, and the plain path is the quicker.
FEWEST_ROWS = 128
CPU = torch.device("cpu")
# The plain path mostly waits for memory, so a GPU that multiplies a little more slowly still wins.
_SLOWER = 4


@dataclass(frozen=True)
class ReferenceOptions:
    """What the user chose, and what the run adds to that."""

    path: str = "auto"
    device: torch.device | None = None  # None: the kernel's
    cache: ExpectationCache | None = None
    obstacle: str | None = None  # to the fused path, which an earlier process met


AUTO, PLAIN = ReferenceOptions(), ReferenceOptions("plain")


@dataclass
class ExpectationSource:
    """It gives one check its expectations. `fallback` says why it left its usual way."""

    options: ReferenceOptions = PLAIN
    observer: Observer = UNOBSERVED
    fallback: str | None = None

    def plain(self, problem: Problem, arithmetic: Arithmetic) -> Expectation:
        found = by_heads(partial(expect, arithmetic=arithmetic), self._moved(problem))
        return found.to(problem.q.device)

    def quickest(self, problem: Problem, arithmetic: Arithmetic) -> Expectation:
        case, device = problem.case, self._device(problem)
        pays = case.scores >= LARGE and min(case.max_q, case.max_k) >= FEWEST_ROWS
        path = self.options.path
        wanted = path == "fused" or (path == "auto" and device.type == "cuda" and pays)
        if not wanted or case.is_sampled or problem.dlse is not None:
            return self.plain(problem, arithmetic)
        lacking = (f"the fused path lacks {x.field}" for x in features_in(problem) if not x.fused)
        found, obstacle = None, self.options.obstacle or next(lacking, None) or _obstacle(device)
        if not obstacle:
            found = fused_path.expectation(self._moved(problem), arithmetic, self.observer)
        if found is None:
            why = obstacle or fused_path.DISTRUSTED[device]
            self.fallback = f"took the plain path, since {why}"
            return self.plain(problem, arithmetic)
        found = found.to(problem.q.device)
        found.recompute_plain = partial(self._confirmed, problem, arithmetic, found.tensors)
        return found

    def cached(self, problem: Problem, arithmetic: Arithmetic) -> Expectation | None:
        """Return any stored expectation. Its writer ran a kernel, which may have damaged it."""
        if self.options.cache and (found := self.options.cache.load(problem, arithmetic)):
            found.recompute_plain = partial(self.plain, problem, arithmetic)
            return found
        return None

    def _confirmed(
        self, problem: Problem, arithmetic: Arithmetic, fused: dict[str, Expected]
    ) -> Expectation:
        plain = self.plain(problem, arithmetic)
        try:
            fused_path.require_agreement(fused, plain.tensors)
        except Disagreement as error:
            fused_path.distrust(device := self._device(problem), error)
            self.fallback = f"took the plain path, since {fused_path.DISTRUSTED[device]}"
        return plain

    def _device(self, problem: Problem) -> torch.device:
        device = self.options.device or problem.q.device
        is_free = self.options.device is None and self.options.path == "auto"
        is_large = is_free and device != CPU and problem.case.scores >= LARGE
        if is_large and _is_slow(device) and not memory.shortage(problem.case, CPU):
            self.fallback = "ran on the CPU, since float64 is slower on the GPU, or missing"
            return CPU
        return device

    def _moved(self, problem: Problem) -> Problem:
        device = self._device(problem)
        return problem if device == problem.q.device else problem.mapped(lambda x: x.to(device))


def _obstacle(device: torch.device) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    import triton

    if device == CPU and not triton.knobs.runtime.interpret:
        return "the fused path needs a GPU"
    return None


@cache
def _is_slow(device: torch.device) -> bool:
    return _product_seconds(device) > _SLOWER * _product_seconds(CPU)


def _product_seconds(device: torch.device) -> float:
    times = [math.inf]
    try:
        square = torch.ones((1024, 1024), dtype=torch.float64, device=device)
        for _ in range(4):
            started = time.perf_counter()
            (square @ square)[0, 0].item()
            times.append(time.perf_counter() - started)
    except (RuntimeError, TypeError) as error:
        if memory.is_out_of_memory(error):
            raise
    return min(times)
