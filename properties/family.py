"""How each family is checked. Workers, the search and shrinking reach a family only from here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

from attncheck.kernels.contract import Kernel
from attncheck.properties.check import CheckCase, Setup, check_case
from attncheck.properties.operators import delta_rule, script, trials
from attncheck.properties.operators import steps as operator_steps
from attncheck.properties.operators.check import Checker
from attncheck.properties.operators.trials import Trial
from attncheck.properties.script import Body
from attncheck.properties.signature import signature_of
from attncheck.properties.signature.path import Signature
from attncheck.properties.triage import steps
from attncheck.properties.triage.axes import Axis, axes_of
from attncheck.reference.base_case import DEFAULT_OP, BaseCase, Changes
from attncheck.reference.features import drawing, long_axes, sizes
from attncheck.reference.operators.delta_rule.operator import DeltaRule
from attncheck.reference.operators.operator import Operator
from attncheck.reference.operators.rms_norm.operator import RmsNorm
from attncheck.reference.operators.rope.operator import Rope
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
    #: It calls the kernel for its signature alone.
    signature: Callable[[Setup, Any], Signature | None] = lambda setup, case: {}
    axes: Callable[[Any], list[Axis]] = lambda case: []
    elements: Callable[[Any], int] = lambda case: case.size  # as `max_elements` counts them
    #: About how much work and memory a case takes. A suite's `max_cost` bounds it.
    cost: Callable[[Any], int] = lambda case: case.size
    #: It draws a case that only `max_cost` has room for.
    draw_long: Callable[[Picker], BaseCase] | None = None
    #: What kinds of length such a case has, and what else about its shape they should meet.
    long_traits: Callable[[Any], tuple[list[str], list[str]]] = lambda case: ([], [])
    is_longest: Callable[[Any], bool] = lambda case: False  # of those, which few cases can afford
    #: It draws the small case with a long sum that has this number.
    draw_long_sum: Callable[..., BaseCase] | None = None
    long_fields: Sequence[str] = ()  # a run makes each very long once; `draw` does so on request
    #: For each long axis, the longest first: the case with it halved, halved again, and so on.
    halvings: Callable[[Kernel, Any], Mapping[str, Sequence[BaseCase]]] = lambda kernel, case: {}
    script: Body | None = None  # it writes a reproducer's calls, if they are not attention's


def _of(operator: Operator, own_trials: Mapping[str, Trial]) -> Checks:
    checker = Checker(operator, {**own_trials, **trials.TRIALS})
    return Checks(
        checker.check_case,
        operator.draw,
        [operator_steps.simpler],
        operator_steps.removals,
        operator_steps.probing,
        signature=checker.signature,
        axes=operator_steps.axes,
        script=partial(script.body, operator),
    )


_ATTENTION = Checks(
    check_case,
    drawing.draw_case,
    steps.SHRINKING,
    steps.needs,
    steps.probing,
    signature=signature_of,
    axes=axes_of,
    elements=long_axes.elements,
    cost=long_axes.cost,
    draw_long=long_axes.draw_long_keys,
    long_traits=long_axes.long_traits,
    is_longest=lambda case: case.max_k > long_axes.RUNGS[-1],
    draw_long_sum=long_axes.draw_long_sum,
    long_fields=sizes.LONG_FIELDS,
    halvings=steps.halvings,
)
OPERATORS = {"delta_rule": DeltaRule(), "rope": Rope(), "rms_norm": RmsNorm()}
_OWN_TRIALS = {"delta_rule": delta_rule.TRIALS}
CHECKS = {DEFAULT_OP: _ATTENTION} | {
    op: _of(x, _OWN_TRIALS.get(op, {})) for op, x in OPERATORS.items()
}
