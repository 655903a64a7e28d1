"""A drawing step, as a Hypothesis strategy."""

from collections.abc import Callable

from hypothesis import assume
from hypothesis import strategies as st

from attncheck.kernels.contract import AnyCase
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError
from attncheck.reference.picker import Picker


@st.composite
def drawn(
    draw: st.DrawFn,
    step: Callable[[Picker], AnyCase],
    choices: Choices,
    max_elements: int,
    usual_elements: int | None = None,
) -> AnyCase:
    limits = choices, max_elements, (), usual_elements
    case = step(Picker(lambda count: draw(st.integers(0, count - 1)), *limits))
    if refusal := choices.without().refusal(case):
        raise InputError(f"the constraints cannot all be met: {refusal}")
    assume(not (choices.predicates and choices.refusal(case)))
    return case
