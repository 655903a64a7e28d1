"""How each family is checked. Workers, the search and shrinking reach a family only from here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from attncheck.kernels.contract import Kernel
from attncheck.properties.check import CheckCase, check_case
from attncheck.properties.triage import steps
from attncheck.reference.base_case import DEFAULT_OP, BaseCase, Changes
from attncheck.reference.features import drawing, sizes
from attncheck.reference.picker import Picker


class Checks(NamedTuple):
    """Where an argument is `Any`, it is a case of this family."""

    check_case: CheckCase
    draw: Callable[[Picker], BaseCase]
    #: Each yields changes that make the case simpler, the boldest first.
    shrink_steps: Sequence[Callable[[Kernel, Any], Iterator[Changes]]]
    #: By name, the changes that take from the case each thing that a failure may need.
    removals: Callable[[Any], dict[str, Changes]]
    #: Changes that may bring a case nearer to its limit.
    probe_steps: Callable[[Any, Random], list[Changes]]
    long_fields: Sequence[str] = ()  # a run makes each very long once; `draw` does so on request
    #: For each long axis, the longest first: the case with it halved, halved again, and so on.
    halvings: Callable[[Kernel, Any], Mapping[str, Sequence[BaseCase]]] = lambda kernel, case: {}


_ATTENTION = Checks(
    check_case,
    drawing.draw_case,
    steps.SHRINKING,
    steps.needs,
    steps.probing,
    sizes.LONG_FIELDS,
    steps.halvings,
)
CHECKS = {DEFAULT_OP: _ATTENTION}
