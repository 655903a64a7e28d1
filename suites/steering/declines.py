"""Learning which cases a kernel declines, so that a run need not keep offering them."""

import operator
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.reference.choices import Choices
from attncheck.reference.fields import write_value

PROBED = 12  # one in so many of the cases under a rule is offered all the same
_LEAST_SUPPORT = 8  # declines for one reason, with no case beside them that ran
_MOST_CONDITIONS = 3
_MOST_KEPT = 1500  # cases of each outcome. Past that, only those that break a rule are
_NEVER_A_REASON = ("seed", "values")
_TESTS: dict[str, Any] = {
    "is": operator.eq,
    "is not": operator.ne,
    "over": operator.gt,
    "at most": operator.le,
    "no multiple of": operator.mod,
}


class Condition(NamedTuple):
    fact: str
    test: str
    value: Any

    def holds(self, case: BaseCase) -> bool:
        found = _fact(case, self.fact)
        is_comparable = self.test.startswith("is") or type(found) is int
        return is_comparable and bool(_TESTS[self.test](found, self.value))

    def __str__(self) -> str:
        return f"{self.fact} {self.test} {write_value(self.value)}"


@dataclass
class Rule:
    conditions: tuple[Condition, ...]
    matched: int = 0  # drawn cases

    def holds(self, case: BaseCase) -> bool:
        return all(each.holds(case) for each in self.conditions)

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions))


class Declines:
    """Sets of cases are whole numbers here, with a bit for each case that is kept."""

    def __init__(self, claimed: Choices) -> None:
        # A field with one value, such as the alignment, would only stand in for the true reason.
        self._idle = {*_NEVER_A_REASON, *(x for x, y in claimed.allowed.items() if len(y) == 1)}
        self._rules: list[Rule] = []
        self._meeting: defaultdict[Condition, int] = defaultdict(int)
        self._declined: defaultdict[str, int] = defaultdict(int)  # by reason
        self._ran = self._kept = 0
        self._unread: list[BaseCase] = []  # that ran before any was declined

    def leaves_out(self, case: BaseCase) -> Rule | None:
        """Return the rule by which the case would be declined, unless it is due to be tried."""
        if rule := next((each for each in self._rules if each.holds(case)), None):
            rule.matched += 1
        return rule if rule and rule.matched % PROBED else None

    def foresees(self, case: BaseCase) -> bool:
        return any(each.holds(case) for each in self._rules)

    def add(self, result: Result) -> None:
        case, ran = result.case, self._ran.bit_count() + len(self._unread)
        covering = [each for each in self._rules if each.holds(case)]
        if result.status == "declined":
            if self._kept - self._ran.bit_count() < _MOST_KEPT:
                self._declined[result.gist] |= self._keep(case)
                if not covering and (rule := self._learnt(case, self._declined[result.gist])):
                    self._rules.append(rule)
        elif result.status != "oom" and (covering or ran < _MOST_KEPT):
            self._unread.append(case)
            self._rules = [each for each in self._rules if each not in covering]

    def _keep(self, case: BaseCase) -> int:
        bit, self._kept = 1 << self._kept, self._kept + 1
        for condition in _conditions(case, self._idle):
            self._meeting[condition] |= bit
        return bit

    def _learnt(self, case: BaseCase, alike: int) -> Rule | None:
        """Add the condition that best parts these declines from what ran, until nothing did."""
        while self._unread:
            self._ran |= self._keep(self._unread.pop())
        chosen: list[Condition] = []
        ran, options = self._ran, [*_conditions(case, self._idle)]

        def worth(condition: Condition) -> tuple[float, int]:
            declined, others = ((x & self._meeting[condition]).bit_count() for x in (alike, ran))
            return declined**3 / (declined + others), -others

        while ran and len(chosen) < _MOST_CONDITIONS:
            if not (useful := [x for x in options if ran & ~self._meeting[x]]):
                break
            chosen.append(best := max(useful, key=worth))
            alike, ran = alike & self._meeting[best], ran & self._meeting[best]
        is_sure = chosen and not ran and alike.bit_count() >= _LEAST_SUPPORT
        return Rule((*chosen,)) if is_sure else None


def _fact(case: BaseCase, name: str) -> Any:
    value = getattr(case, name)
    return max(value) if isinstance(value, tuple) else value


def _conditions(case: BaseCase, idle: Container[str]) -> Iterator[Condition]:
    """Yield what is true of the case, the plainest first."""
    schema, numbers = case.schema, []
    for name in (x for x in schema.facts if x not in idle):
        value = _fact(case, name)
        if name in schema.off and value != schema.off[name] and value is not True:
            yield Condition(name, "is not", schema.off[name])
        yield Condition(name, "is", value)
        numbers += [(name, value)] * (type(value) is int)
    for name, value in numbers:
        for edge in (1 << bits for bits in range(17)):
            yield Condition(name, "over" if value > edge else "at most", edge)
            if 1 < edge <= 256 and value % edge:
                yield Condition(name, "no multiple of", edge)
