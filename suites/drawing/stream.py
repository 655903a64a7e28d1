"""The cases that a suite gives one kernel, in an order fixed by the seed."""

import itertools
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import hypothesis
from hypothesis.strategies import SearchStrategy

from attncheck.kernels import configuration
from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.strategies import drawn
from attncheck.reference.base_case import DEFAULT_OP, BaseCase
from attncheck.reference.choices import Choices, describe
from attncheck.reference.errors import InputError, Unavailable, about
from attncheck.reference.fields import EXTREME_VALUES, MODEL_VALUES
from attncheck.reference.picker import Picker
from attncheck.suites.combinations import Combinations, labels_of, possible_labels
from attncheck.suites.drawing.configurations import Configurations
from attncheck.suites.drawing.long_cases import LongCases
from attncheck.suites.suite import Suite

_BATCH = 60  # small, so that the first case starts at once
PAGE = 30  # shapes. Each comes with the kernel's `cases_per_shape` value recipes
# The first pages are drawn in turn, each steered to what those before it missed. Later pages
# depend on their number alone, so that a shard or a resumed run need not draw those that it skips.
STEERED_PAGES = 30
_STEERED_IN_A_PAGE = 6
# Hypothesis begins with the simplest cases and favours small ones, which suits the start of a run.
# It is too slow to feed many workers, so later pages take the same steps with plain random numbers.
_HYPOTHESIS_PAGES = 10
_TRIES = 50 * PAGE  # draws to fill a page
# Cases with long keys on each steered page but the first, and the later pages that share one.
_LONG_AT_FIRST, _PAGES_FOR_A_LONG_ONE = 3, 4
_AIMED_LONG_FROM = (
    8  # the page from which they favour the features that the longest keys still lack
)
_CANDIDATES = 24  # from which a long case or a configuration is chosen
_MOST_MISSES = 50  # draws in a row that a predicate refuses, before they keep near its cases
_CHOSEN_CONFIGURATIONS = 20  # later ones are left to chance
_HYPOTHESIS = threading.Lock()


class Stream:
    """Distinct cases that the suite allows and the kernel claims, as numbered pages."""

    def __init__(self, suite: Suite, kernel: Kernel, seed: int) -> None:
        suite = suite.of(kernel.op)
        self._suite, self._kernel, self._seed = suite, kernel, seed
        self._checks = CHECKS[kernel.op]
        self.choices = suite.draw & kernel.choices
        self._seen: set[BaseCase] = set()  # in the steered pages
        self._combinations = Combinations(possible_labels(self.choices))
        self._long = LongCases(self._checks)
        self._configurations = Configurations(kernel, self.choices)
        self._accepted: list[BaseCase] = []  # by the predicates, in the steered pages
        self._tries = _TRIES * (10 if self.choices.predicates else 1)

    def page(self, number: int) -> list[BaseCase]:
        """Ask for the steered pages in order. A page is short only if the cases have run out."""
        size = PAGE * self._kernel.cases_per_shape
        page: dict[BaseCase, None] = {}
        for case in self._shapes(number):
            if len(page) >= size:
                break
            for variant in _variants(case, self._kernel.cases_per_shape, self.choices):
                is_claimed = variant is case or not self._kernel.choices.refusal(variant)
                if variant not in self._seen and is_claimed:
                    page[variant] = None
            self._combinations.add(labels_of(case))
        cases = list(page)[:size]
        if not (cases or number) and self.choices.predicates:
            raise Unavailable(f"its predicate in accepts is false of {self._tries:,} drawn cases")
        if number < STEERED_PAGES:
            self._seen.update(cases)
        return cases

    def aimed(
        self, name: str, wanted: Sequence[str], test: Callable[[BaseCase], bool]
    ) -> Iterator[BaseCase]:
        """Yield cases that pass the test, with the wanted features on, for one compilation."""
        generator, choices = random.Random(f"{self._seed} {name}"), self.choices
        for _ in range(_TRIES):
            for case in filter(test, self._plain(generator, choices, wanted)):
                choices = self.choices & self._kernel.configuration(case)
                yield case

    def _shapes(self, number: int) -> Iterator[BaseCase]:
        generator, choices = random.Random(f"{self._seed} {number}"), self._choices_for(number)
        plain = partial(self._plain, generator, choices)
        for _ in range(_STEERED_IN_A_PAGE if 0 < number < STEERED_PAGES else 0):
            if missing := sorted(self._combinations.missing):  # two at once, as far as they can be
                wanted = {*generator.choice(missing), *generator.choice(missing)}
                labels = choices.schema.labels
                yield from plain([name for name in labels if labels[name] in wanted])
        long = self._checks.long_fields  # these are too costly to be drawn often by chance
        if number % 2 and number < 2 * len(long):
            yield from plain([long[number // 2]])
        yield from self._long_sums(generator, choices, number)
        yield from self._long_keys(generator, choices, number)
        if number < _HYPOTHESIS_PAGES:
            try:
                with _HYPOTHESIS:
                    limits = self._suite.max_elements, self._suite.usual_elements
                    strategy = drawn(self._checks.draw, choices.without(), *limits)
                    batch = _batch(strategy, f"{self._seed} {number}")
            except InputError as error:
                raise Unavailable(mismatch(self._suite, self._kernel) or str(error)) from None
            yield from (each for each in _varied(batch) if not choices.refusal(each))
        if choices.predicates:
            yield from self._accepted_cases(generator, choices, number)
        else:
            yield from itertools.chain.from_iterable(plain() for _ in range(self._tries))

    def _accepted_cases(
        self, generator: random.Random, choices: Choices, page: int
    ) -> Iterator[BaseCase]:
        """Yield cases that the predicates accept. If few are, also draw near those that were."""
        found, misses = self._accepted if page < STEERED_PAGES else [*self._accepted], 0
        for _ in range(self._tries):
            near, misses = choices, misses + 1
            if found and misses > _MOST_MISSES:
                share = generator.uniform(0.5, 0.95)
                kept = (x for x in choices.schema.readers if generator.random() < share)
                fields = [x for x in kept if x not in ("seed", "values")]
                near = choices & configuration.like(generator.choice(found), fields, ())
            for case in self._plain(generator, near):
                is_a_copy = near is not choices and any(x.shape == case.shape for x in found)
                if not is_a_copy or misses > 3 * _MOST_MISSES:
                    found.append(case)
                    misses = 0
                    yield case

    def _long_sums(
        self, generator: random.Random, choices: Choices, page: int
    ) -> Iterator[BaseCase]:
        """Yield two for each page after the first, until the suite has as many as it asks for."""
        if draw := self._checks.draw_long_sum:
            lifted = self._suite.draw.without(self._checks.long_fields) & self._kernel.choices
            choices = choices.without(self._checks.long_fields) & lifted
            for number in range(self._suite.long_sums)[2 * page - 2 : 2 * page]:
                step = partial(draw, number=number)
                tries = (self._plain(generator, choices, (), step) for _ in range(_CANDIDATES))
                yield from itertools.islice(itertools.chain.from_iterable(tries), 1)

    def _long_keys(
        self, generator: random.Random, choices: Choices, page: int
    ) -> Iterator[BaseCase]:
        draw, most = self._checks.draw_long, self._suite.max_cost
        if not (draw and most and page):
            return

        is_aimed = _AIMED_LONG_FROM <= page < STEERED_PAGES
        rare = self._long.rarest(possible_labels(choices)) * is_aimed
        parents = choices.schema.qualifiers
        rare += [parents[name].parent for name in rare if name in parents]

        def candidates() -> Iterator[BaseCase]:
            for _ in range(5 * _CANDIDATES):
                shares = ((x, 0.6 if x in rare else 0.1) for x in choices.schema.labels)
                wanted = [x for x, share in shares if generator.random() < share]
                cases = self._plain(generator, choices, wanted, draw)
                yield from (each for each in cases if self._checks.cost(each) <= most)

        if page >= STEERED_PAGES:
            yield from itertools.islice(candidates(), page % _PAGES_FOR_A_LONG_ONE == 0)
            return
        for _ in range(_LONG_AT_FIRST):
            if best := self._long.best_of(itertools.islice(candidates(), _CANDIDATES), rare):
                yield best

    def _choices_for(self, page: int) -> Choices:
        """Return the page's choices. A kernel that compiles keeps one configuration for several."""
        kernel = self._kernel
        if not (kernel.compiles_for or kernel.compiles_with):
            return self.choices
        pages = -(-kernel.cases_per_configuration // (PAGE * kernel.cases_per_shape))
        if (number := page // pages) >= _CHOSEN_CONFIGURATIONS:
            first = next(self._to_configure(number), None)
            return self.choices & kernel.configuration(first) if first else self.choices
        while (known := len(self._configurations.chosen)) <= number:
            cases = itertools.islice(self._to_configure(known), 2 * _CANDIDATES)
            self._configurations.add_best_of(cases)
        return self._configurations.chosen[number]

    def _to_configure(self, number: int) -> Iterator[BaseCase]:
        """Yield cases that the configuration of that number may come from."""
        generator = random.Random(f"{self._seed} configuration {number}")
        for _ in range(self._tries):
            share = generator.choice((0, 0.5, 1)) * (number < _CHOSEN_CONFIGURATIONS)
            wanted = [x for x in self.choices.schema.labels if generator.random() < share]
            yield from self._plain(generator, self.choices, wanted)

    def _plain(
        self,
        generator: random.Random,
        choices: Choices,
        wanted: Sequence[str] = (),
        draw: Callable[[Picker], BaseCase] | None = None,
    ) -> Iterator[BaseCase]:
        """Yield one case, unless its early choices leave a later field no value."""
        most, usual = self._suite.max_elements, self._suite.usual_elements
        pick = Picker(generator.randrange, choices, most, wanted, usual)
        try:
            case = (draw or self._checks.draw)(pick)
        except InputError:
            return
        if not choices.refusal(case):
            yield case


def require_possible(suite: Suite) -> None:
    """Raise `InputError` if the suite's own constraints contradict each other."""
    with about(f"{suite.name}: draw"):
        draw = CHECKS[suite.draw.schema.op].draw
        _batch(drawn(draw, suite.draw, suite.max_elements), "0", size=10)


def mismatch(suite: Suite, kernel: Kernel) -> str | None:
    """Return why the suite can draw no case for the kernel, if one field shows it."""
    suite = suite.of(kernel.op)
    for field, allowed in (suite.draw & kernel.choices).allowed.items():
        if not allowed:
            drawn_, taken = (describe(each.allowed[field]) for each in (suite.draw, kernel.choices))
            return f"the suite draws {field} from {drawn_}, and the kernel takes {taken}"
    return None


def _batch(strategy: SearchStrategy[BaseCase], seed: str, size: int = _BATCH) -> list[BaseCase]:
    """Draw cases. Hypothesis judges none, since the search must outlive a failure."""
    cases: list[BaseCase] = []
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


def _varied(batch: list[BaseCase]) -> list[BaseCase]:
    """Keep one case of each shape, if shapes vary. Hypothesis follows a case with near copies."""
    by_sizes: dict[object, BaseCase] = {}
    for case in batch:
        by_sizes.setdefault(case.shape, case)
    return list(by_sizes.values()) if 4 * len(by_sizes) > len(batch) else batch


def _variants(case: BaseCase, count: int, choices: Choices) -> Iterator[BaseCase]:
    """Yield the case, and then the same shapes and features with other values."""
    yield case
    recipes = choices.among("values", (*MODEL_VALUES, *EXTREME_VALUES))
    recipes = recipes if case.schema.op == DEFAULT_OP else [case.values]
    for step in range(1, count):
        recipe = recipes[(recipes.index(case.values) + step) % len(recipes)]
        seed = case.seed + step if choices.allows("seed", case.seed + step) else case.seed
        yield case.replace(values=recipe, seed=seed)
