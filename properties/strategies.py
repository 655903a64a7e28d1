"""The drawing steps, as strategies that take constraints."""

from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st

from attncheck.kernels.contract import Function, kernel
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError
from attncheck.reference.features import drawing, sizes
from attncheck.reference.picker import DEFAULT_MAX_ELEMENTS, Picker

Cases = st.SearchStrategy[Case]


@st.composite
def drawn(
    draw: st.DrawFn,
    step: Callable[[Picker], Case],
    choices: Choices,
    max_elements: int,
    usual_elements: int | None = None,
) -> Case:
    case = step(
        Picker(
            lambda count: draw(st.integers(0, count - 1)), choices, max_elements, (), usual_elements
        )
    )
    if refusal := choices.refusal(case):
        raise InputError(f"the constraints cannot all be met: {refusal}")
    return case


def cases(
    *, claimed_by: Function | None = None, max_elements: int = DEFAULT_MAX_ELEMENTS, **allowed: Any
) -> Cases:
    """Cases with any mix of features, or only those that the kernel `claimed_by` claims.

    `max_elements` bounds batch x heads_q x (seq_q x seq_k + (seq_q + seq_k) x dim), unless the
    constraints ask for more.
    """
    choices = Choices(allowed)
    if claimed_by is not None:
        choices &= kernel(claimed_by).choices
    return drawn(drawing.draw_case, choices, max_elements)


def shapes(*, max_elements: int = DEFAULT_MAX_ELEMENTS, **allowed: Any) -> Cases:
    """Plain cases: a dtype, head dims, lengths, heads (MHA, GQA or MQA) and a batch."""
    return drawn(sizes.draw_shape, Choices(allowed), max_elements)


def _adding(step: Callable[[Picker, Case], Case], case: Case, allowed: dict[str, Any]) -> Cases:
    return drawn(lambda pick: step(pick, case), Choices(allowed), DEFAULT_MAX_ELEMENTS)


def causal_masks(case: Case, **allowed: Any) -> Cases:
    """The case with a causal mask, in either alignment."""
    return _adding(drawing.causal, case, allowed)


def windows(case: Case, **allowed: Any) -> Cases:
    """The case with a left window, a right one or both: zero, asymmetric or oversized too."""
    return _adding(drawing.window, case, allowed)


def sink_tokens(case: Case, **allowed: Any) -> Cases:
    """The case with sink tokens, and a left window if it had none."""
    return _adding(drawing.sink_tokens, case, allowed)


def sink_logits(case: Case, **allowed: Any) -> Cases:
    """The case with a sink logit for each head."""
    return _adding(drawing.sink_logits, case, allowed)


def masks(case: Case, **allowed: Any) -> Cases:
    """The case with a random, document, block-sparse or top-k mask."""
    return _adding(drawing.mask, case, allowed)


def biases(case: Case, **allowed: Any) -> Cases:
    """The case with a bias, of any recipe, broadcast and dtype."""
    return _adding(drawing.bias, case, allowed)


def alibis(case: Case, **allowed: Any) -> Cases:
    """The case with ALiBi slopes."""
    return _adding(drawing.alibi, case, allowed)


def softcaps(case: Case, **allowed: Any) -> Cases:
    """The case with a soft cap."""
    return _adding(drawing.softcap, case, allowed)


def scales(case: Case, **allowed: Any) -> Cases:
    """The case with a scale of its own."""
    return _adding(drawing.scale, case, allowed)


def dropouts(case: Case, **allowed: Any) -> Cases:
    """The case with dropout."""
    return _adding(drawing.dropout, case, allowed)


def splits(case: Case, **allowed: Any) -> Cases:
    """The case with its keys split into parts."""
    return _adding(drawing.split, case, allowed)


def varlens(case: Case, **allowed: Any) -> Cases:
    """The case in packed, padded or strided form, with shorter and empty sequences."""
    return _adding(drawing.varlen, _unbroadcast(case), allowed)


def paged_caches(case: Case, **allowed: Any) -> Cases:
    """The case with K and V in pages, under a block table or a CSR list."""
    return _adding(drawing.paging, _unbroadcast(case), allowed)


def fp8_caches(case: Case, **allowed: Any) -> Cases:
    """The case with K and V in FP8, or Q too, which makes the dtype bf16."""
    return _adding(drawing.fp8, case, allowed)


def layouts(case: Case, **allowed: Any) -> Cases:
    """The case with a memory layout for each of Q, K, V and dO."""
    return _adding(lambda pick, case: drawing.layouts(pick, case, 100), case, allowed)


def values(case: Case, **allowed: Any) -> Cases:
    """The case with a value recipe and a seed."""
    return _adding(drawing.values, case, allowed)


def _unbroadcast(case: Case) -> Case:
    """Varlen and paged storage have no batch axis to broadcast along."""
    written = case.written().items()
    return case.replace(
        **{name: "contiguous" for name, each in written if each == "broadcast_batch"}
    )
