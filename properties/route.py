"""Where a check gets its expectations: from which path, on which device, or from the shelf."""

import functools
import importlib.util
import math
import time
from dataclasses import dataclass, field

import torch

from attncheck.properties import fast_path, memory
from attncheck.properties.shelf import Shelf
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Disagreement
from attncheck.reference.expected import Expectation, Expected, expect
from attncheck.reference.heads import by_heads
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
class Route:
    """What the user chose, and what the run adds to that."""

    path: str = "auto"
    device: torch.device | None = None  # None: the kernel's
    shelf: Shelf | None = None
    obstacle: str | None = None  # to the fused path, which an earlier process met


AUTO = Route()


@dataclass
class Reference:
    """For one check. `fallback` says why it did not go the way that it would have."""

    route: Route = field(default_factory=lambda: Route("plain"))
    fallback: str | None = None

    def plain(self, problem: Problem, arithmetic: Arithmetic) -> Expectation:
        found = by_heads(functools.partial(expect, arithmetic=arithmetic), self._moved(problem))
        return found.to(problem.q.device)

    def quickest(self, problem: Problem, arithmetic: Arithmetic) -> Expectation:
        case, device = problem.case, self._device(problem)
        pays = case.scores >= LARGE and min(case.max_q, case.max_k) >= FEWEST_ROWS
        wanted = self.route.path == "fused" or (
            self.route.path == "auto" and device.type == "cuda" and pays
        )
        if not wanted or case.is_sampled:
            return self.plain(problem, arithmetic)
        found = None
        if not (obstacle := self.route.obstacle or _obstacle(device)):
            found = fast_path.expectation(self._moved(problem), arithmetic)
        if found is None:
            self.fallback = f"took the plain path, since {obstacle or fast_path.DISTRUSTED[device]}"
            return self.plain(problem, arithmetic)
        found = found.to(problem.q.device)
        found.authority = functools.partial(self._confirmed, problem, arithmetic, found.tensors)
        return found

    def shelved(self, problem: Problem, arithmetic: Arithmetic) -> Expectation | None:
        """The process that wrote it ran another kernel, which may have damaged it."""
        if self.route.shelf and (found := self.route.shelf.take(problem, arithmetic)):
            found.authority = functools.partial(self.plain, problem, arithmetic)
            return found
        return None

    def _confirmed(
        self, problem: Problem, arithmetic: Arithmetic, fused: dict[str, Expected]
    ) -> Expectation:
        plain = self.plain(problem, arithmetic)
        try:
            fast_path.require_agreement(fused, plain.tensors)
        except Disagreement as error:
            fast_path.distrust(device := self._device(problem), error)
            self.fallback = f"took the plain path, since {fast_path.DISTRUSTED[device]}"
        return plain

    def _device(self, problem: Problem) -> torch.device:
        device = self.route.device or problem.q.device
        is_free = self.route.device is None and self.route.path == "auto"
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


@functools.cache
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
