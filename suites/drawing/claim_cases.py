"""Drawing cases for the claims that an earlier run could not test."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from attncheck.kernels.contract import Kernel
from attncheck.reference.base_case import BaseCase
from attncheck.reference.choices import Choices
from attncheck.suites.claims import Claim
from attncheck.suites.drawing.stream import Stream
from attncheck.suites.suite import Suite, load

_FOR_A_FIELD, _FOR_A_VALUE = 24, 4
_SAMPLE = 120  # cases that a predicate is tried on
_LARGER = 32  # times the suite's size, for a claim that only a larger case can show


def cases_for(
    claims: Sequence[Claim], kernel: Kernel, suite: Suite, seed: int
) -> dict[Claim, list[BaseCase]]:
    """Return cases for each claim, like those of the suite. There may be none that has it."""
    suite, shares, found = suite.of(kernel.op), Counter(each.field for each in claims), {}
    larger = replace(suite, max_elements=_LARGER * suite.max_elements)
    for claim in claims:
        count = max(_FOR_A_VALUE, _FOR_A_FIELD // shares[claim.field])
        found[claim] = [*_drawn(claim, kernel, suite, seed, count)]
        found[claim] = found[claim] or [*_drawn(claim, kernel, larger, seed, _FOR_A_VALUE)]
    return found


def refused_by_predicates(kernel: Kernel) -> list[BaseCase]:
    """Return some cases that only a predicate refuses. A later release may come to claim them."""
    if not kernel.choices.predicates:
        return []
    stream = Stream(load("smoke"), replace(kernel, choices=kernel.choices.without()), 0)
    sample = itertools.islice(stream.aimed("refused", (), bool), _SAMPLE)
    return [case for case in sample if kernel.choices.refusal(case)]


def _drawn(claim: Claim, kernel: Kernel, suite: Suite, seed: int, count: int) -> Iterator[BaseCase]:
    """Yield cases with the suite's own values of the field, and with values at the claim's ends."""
    both, schema = (suite.draw & kernel.choices).allowed, kernel.choices.schema
    usual = {field: allowed for field, allowed in suite.draw.allowed.items() if both[field]}
    draws = [] if isinstance(claim.allowed, tuple) else [usual]
    if values := tuple(dict.fromkeys(filter(claim.has, _landmarks(claim)))):
        # Another size may have to follow this one out of the suite's range.
        is_size = isinstance(usual.get(claim.field), range)
        kept = {x: y for x, y in usual.items() if not (is_size and isinstance(y, range))}
        draws.append(kept | {claim.field: values})
    mark = schema.qualifiers.get(claim.field)
    for allowed in draws:
        draw = Choices(schema=schema)
        draw.allowed = allowed
        stream = Stream(replace(suite, draw=draw), kernel, seed)
        cases = stream.aimed(str(claim), [mark.parent if mark else claim.field], claim.holds)
        yield from itertools.islice(cases, count // len(draws))


def _landmarks(claim: Claim) -> Iterator[object]:
    allowed = claim.allowed or ()
    yield from (*allowed[:: len(allowed) // 16 + 1], *allowed[-1:])
    ends = [x for x in (*claim.excluded[:1], *claim.excluded[-1:]) if type(x) is int and x > 1]
    yield from (near for end in ends for near in (end // 2, end - 1, end + 1, 2 * end, 2 * end + 1))
