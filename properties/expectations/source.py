"""Where a check gets its expectations: from which path, on which device, or from the cache."""

import importlib.util
import math
import sys
import time
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from attncheck.properties import inputs
from attncheck.properties.expectations import fused_path, fused_screen, memory
from attncheck.properties.expectations.cache import ExpectationCache
from attncheck.properties.observer import UNOBSERVED, Observer
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.heads import by_heads
from attncheck.reference.attention.values import computed_rows
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.budget.screen import is_screenable, may_have_faint_weights, screen
from attncheck.reference.case import Case
from attncheck.reference.errors import Disagreement
from attncheck.reference.expected import Expectation, Expected, expect
from attncheck.reference.features import features_in
from attncheck.reference.problem import Problem

PATHS = ("auto", "plain", "fused")
# With fewer scores, the plain path is not worth the seconds that compiling takes.
LARGE = 2**28
# With fewer queries or keys, the work is in the operands, and the plain path is the quicker.
FEWEST_ROWS = 128
# A single case is shown with the sigmas of the whole budget, unless that would take seconds.
LONG_WAIT = 2**24
FUSED_DEVICES = ("cuda",)  # on which the screen and the inputs may come from fused kernels
CPU = torch.device("cpu")
# The plain path mostly waits for memory, so a GPU that multiplies a little more slowly still wins.
_SLOWER = 4


@dataclass(frozen=True)
class ReferenceOptions:
    """What the user chose, and what the run adds to that."""

    path: str = "auto"
    device: torch.device | None = None  # None: the kernel's
    cache: ExpectationCache | None = None
    screens_from: float = LONG_WAIT  # scores. Under auto, such a case meets the screen first
    # Small cases take the fused screen once a process has had so many, which repays its compiling.
    fuses_after: int = 40
    obstacle: str | None = None  # to the fused path, which an earlier process met


AUTO, PLAIN = ReferenceOptions(), ReferenceOptions("plain")
SEARCHING = ReferenceOptions(screens_from=0)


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
        """Return the cheapest expectation that may pass a result. It knows the surer ones."""
        if not self._screens(problem, arithmetic):
            return self._whole(problem, arithmetic)
        whole = partial(self._whole, problem, arithmetic)
        plain_screen = partial(self._plain_screen, problem, arithmetic)
        # The whole fused budget is quicker than the plain screen.
        surer = whole if self._wants_fused(problem) else plain_screen
        if found := self._fused_screen(problem, arithmetic):
            found.recompute = surer if may_have_faint_weights(problem.case) else whole
        return found or surer()

    def _plain_screen(self, problem: Problem, arithmetic: Arithmetic) -> Expectation:
        compute = partial(screen, arithmetic=arithmetic, rows=computed_rows(problem))
        found = by_heads(compute, self._moved(problem)).to(problem.q.device)
        whole = partial(self._whole, problem, arithmetic)
        return replace(found, recompute=whole, way="screened", is_screen=True)

    def built(self, case: Case, device: torch.device) -> Problem:
        """Return the case's inputs, from fused kernels if those are in use or will be."""
        is_due = fused_screen.SCREENED[device] >= self.options.fuses_after or _is_large(case)
        if is_due and self.options.path != "plain" and self._may_fuse(device):

            def build() -> Problem:
                return inputs.build(case, device, fused_screen.noise_type(device))

            if problem := fused_path.guarded(build, device, self.observer):
                return problem
        return inputs.build(case, device)

    def _may_fuse(self, device: torch.device) -> bool:
        if device.type not in FUSED_DEVICES or self.options.obstacle or _obstacle(device):
            return False
        return device == CPU or not sys.modules["triton"].knobs.runtime.interpret

    def _fused_screen(self, problem: Problem, arithmetic: Arithmetic) -> Expectation | None:
        case, device = problem.case, self._device(problem)
        if self.options.obstacle and device.type in FUSED_DEVICES:
            self.fallback = f"took the plain path, since {self.options.obstacle}"
        if not (device == problem.q.device and self._may_fuse(device)):
            return None
        if not fused_screen.computes(problem, Roundings(arithmetic, case)):
            return None
        if _is_large(case) and problem.descales:  # its second sweep takes operands of 16 bits
            return None
        if not _is_large(case) and not fused_screen.is_due(case, device, self.options.fuses_after):
            return None
        compute = fused_screen.large if _is_large(case) else fused_screen.small
        found = fused_path.guarded(partial(compute, problem, arithmetic), device, self.observer)
        if found is None:
            self.fallback = f"took the plain path, since {fused_path.DISTRUSTED[device]}"
            return None
        return replace(found, way="screened", is_screen=True, is_fused=True)

    def _wants_fused(self, problem: Problem) -> bool:
        case, path = problem.case, self.options.path
        pays = self._device(problem).type == "cuda" and _is_large(case)
        is_wanted = path == "fused" or (path == "auto" and pays)
        return is_wanted and not case.is_sampled and problem.dlse is None

    def _screens(self, problem: Problem, arithmetic: Arithmetic) -> bool:
        is_wanted = self.options.path == "auto" and problem.case.scores >= self.options.screens_from
        roundings = Roundings(arithmetic, problem.case)
        return is_wanted and problem.dlse is None and is_screenable(roundings)

    def _whole(self, problem: Problem, arithmetic: Arithmetic) -> Expectation:
        if not self._wants_fused(problem):
            return self.plain(problem, arithmetic)
        device = self._device(problem)
        lacking = (f"the fused path lacks {x.field}" for x in features_in(problem) if not x.fused)
        found, obstacle = None, self.options.obstacle or next(lacking, None) or _obstacle(device)
        if not obstacle:
            found = fused_path.expectation(self._moved(problem), arithmetic, self.observer)
        if found is None:
            why = obstacle or fused_path.DISTRUSTED[device]
            self.fallback = f"took the plain path, since {why}"
            return self.plain(problem, arithmetic)
        found = found.to(problem.q.device)
        found.recompute = partial(self._confirmed, problem, arithmetic, found.tensors)
        found.way = "fused"
        return found

    def cached(self, problem: Problem, arithmetic: Arithmetic) -> Expectation | None:
        """Return any stored expectation. Its writer ran a kernel, which may have damaged it."""
        if self.options.cache and (found := self.options.cache.load(problem, arithmetic)):
            surer = self._whole if found.is_screen else self.plain
            found.recompute, found.way = partial(surer, problem, arithmetic), "shared"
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


def _is_large(case: Case) -> bool:
    return case.scores >= LARGE and min(case.max_q, case.max_k) >= FEWEST_ROWS


def _obstacle(device: torch.device) -> str | None:
    if "triton" not in sys.modules and not importlib.util.find_spec("triton"):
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
