"""The cases that a suite gives one kernel, in an order fixed by the seed."""

import itertools
from collections.abc import Iterator

import hypothesis

from attncheck.kernels.contract import Kernel
from attncheck.properties.strategies.features import draw_case
from attncheck.properties.strategies.public import Cases, drawn
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices, describe
from attncheck.reference.errors import InputError, Unavailable, about
from attncheck.reference.fields import EXTREME_VALUES, MODEL_VALUES
from attncheck.suites.suite import Suite

_BATCH = 60  # small, so that the first case starts at once


def drawn_cases(suite: Suite, kernel: Kernel, seed: int) -> Iterator[Case]:
    """Distinct cases that the suite allows and the kernel claims, until no new ones come."""
    choices = suite.draw & kernel.choices
    strategy = drawn(draw_case, choices, suite.max_elements)
    seen: set[Case] = set()
    for number in itertools.count():
        try:
            batch = _batch(strategy, f"{seed} {number}")
        except InputError as error:
            raise Unavailable(_mismatch(suite, kernel, choices) or str(error)) from None
        before = len(seen)
        for case in _varied(batch):
            for variant in _variants(case, kernel.cases_per_shape, choices):
                if variant not in seen:
                    seen.add(variant)
                    yield variant
        if len(seen) == before:
            return


def require_possible(suite: Suite) -> None:
    """Raise `InputError` if the suite's own constraints contradict each other."""
    with about(f"{suite.name}: draw"):
        _batch(drawn(draw_case, suite.draw, suite.max_elements), "0", size=10)


def _mismatch(suite: Suite, kernel: Kernel, both: Choices) -> str | None:
    for field, allowed in both.allowed.items():
        if not allowed:
            drawn_, taken = (describe(each.allowed[field]) for each in (suite.draw, kernel.choices))
            return f"the suite draws {field} from {drawn_}, and the kernel takes {taken}"
    return None


def _batch(strategy: Cases, seed: str, size: int = _BATCH) -> list[Case]:
    """Hypothesis only draws here. The search must outlive a failure, and a test would not."""
    cases: list[Case] = []
    errors: list[InputError] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=size,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(hypothesis.strategies.data())
    def collect(data: hypothesis.strategies.DataObject) -> None:
        try:
            cases.append(data.draw(strategy))
        except InputError as error:  # this draw's earlier choices left a later field no value
            errors.append(error)

    collect()
    if not cases:
        raise InputError(str(errors[0]))
    return cases


def _varied(batch: list[Case]) -> list[Case]:
    """Hypothesis follows a case with near copies of it. Where sizes vary, keep one of each."""
    by_sizes: dict[object, Case] = {}
    for case in batch:
        by_sizes.setdefault((case.batch, case.heads_q, case.max_q, case.max_k, case.head_dim), case)
    return list(by_sizes.values()) if 4 * len(by_sizes) > len(batch) else batch


def _variants(case: Case, count: int, choices: Choices) -> Iterator[Case]:
    """The case, then the same shapes and features with other values."""
    yield case
    recipes = choices.among("values", (*MODEL_VALUES, *EXTREME_VALUES))
    for step in range(1, count):
        recipe = recipes[(recipes.index(case.values) + step) % len(recipes)]
        seed = case.seed + step if choices.allows("seed", case.seed + step) else case.seed
        yield case.replace(values=recipe, seed=seed)
