"""The trials that every operator gets, on a case whose values passed."""

import dataclasses
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from attncheck.kernels.contract import Kernel
from attncheck.properties.autotuning import pins
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.checked_case import require
from attncheck.properties.operators.call import Call
from attncheck.properties.operators.verdict import labelled, verdict
from attncheck.properties.trials import allocations
from attncheck.properties.verdict.result import Result
from attncheck.reference.expected import Expectation
from attncheck.reference.operators.operator import Tensors
from attncheck.reference.operators.simulation import Problem, expect


@dataclass(frozen=True)
class Checked:
    kernel: Kernel
    tuners: Tuners
    problem: Problem
    got: Tensors
    expectation: Expectation

    @property
    def random(self) -> random.Random:
        return random.Random(str(self.problem.case))

    def call(self, problem: Problem | None = None) -> Call:
        return Call(self.kernel, problem or self.problem, self.tuners.observer)

    def unchanged(
        self, got: Tensors, when: str, expectation: Expectation | None = None
    ) -> Result | None:
        """Return the failure, unless these are right results for the case."""
        got = {name: each for name, each in got.items() if name in self.got}
        return _said(
            verdict(self.kernel, self.problem.case, got, expectation or self.expectation), when
        )

    def right_for(self, problem: Problem, got: Tensors, when: str) -> Result | None:
        """Return the failure, unless these are right results for another problem."""
        result = verdict(self.kernel, problem.case, got, expect(problem, self.kernel.arithmetic))
        return _said(labelled(self.kernel, result, problem, got), when)


Trial = Callable[[Checked], Result | None]


def _said(result: Result, when: str) -> Result | None:
    message = f"{result.message}\nThat was {when}."
    return dataclasses.replace(result, message=message) if result.failed else None


def _repeat(checked: Checked) -> Result | None:
    got, promised = checked.call().run(), checked.kernel.deterministic
    for name in (x for x in got if x in checked.got and promised != "none"):
        is_owed = promised == "both" or name not in checked.problem.gradients
        is_defined = checked.expectation.tensors[name].sigma.isfinite()
        if is_owed and bool(((got[name] != checked.got[name]) & is_defined).any()):
            return Result(
                kernel=checked.kernel.name,
                case=checked.problem.case,
                status="fail",
                kind="nondeterministic",
                tensor=name,
                message=f"{name} has other bits when the same call is repeated",
            )
    return checked.unchanged(got, "when the same call was repeated")


def _in_fresh_memory(checked: Checked, byte: int = 0xFF) -> Tensors:
    call = checked.call()
    call.around = partial(allocations.filled, checked.problem.device, byte)
    return call.run()


def _freed(checked: Checked) -> Result | None:
    when = "with NaN in newly allocated memory, so some of it is used without being written"
    if failure := checked.unchanged(_in_fresh_memory(checked), when):
        # A kernel that fails with zeros there too has not survived the watch itself.
        require(not checked.unchanged(_in_fresh_memory(checked, 0), when))
    return failure


def _inference(checked: Checked) -> Result | None:
    require(len(checked.got) > len(checked.problem.operator.shapes(checked.problem.case)))
    return checked.unchanged(checked.call().run(()), "with no gradient asked for")


def _one_gradient(checked: Checked) -> Result | None:
    given = [y for x, y in checked.problem.gradients.items() if x in checked.got]
    require(len(given) > 1)
    name = checked.random.choice(given)
    got = checked.call().run((name,))
    return checked.unchanged(got, f"with only the gradient of {name} asked for")


def _stale(checked: Checked) -> Result | None:
    """A cache that is keyed by shapes or addresses would give the first call's results again."""
    case = checked.problem.case
    other = Problem.of(
        checked.problem.operator, case.replace(seed=case.seed ^ 2), checked.problem.device
    )
    other = other.through(checked.problem.upstream)
    when = "in a further call with the same shapes and other values"
    return checked.right_for(other, checked.call(other).run(), when)


def pinned(pin: str, checked: Checked) -> Result | None:
    """Run with an autotuner held to one configuration."""
    with checked.tuners.pinned(pin) as pinning:
        is_poisoned = not checked.tuners.exempt.has("freed")
        got = _in_fresh_memory(checked) if is_poisoned else checked.call().run()
        require(pinning.is_used and not pinning.refusal)
    return checked.unchanged(got, f"with {pins.described(pin)}")


TRIALS: dict[str, Trial] = {
    "repeat": _repeat,
    "freed": _freed,
    "inference": _inference,
    "one-gradient": _one_gradient,
    "stale:contents": _stale,
}
