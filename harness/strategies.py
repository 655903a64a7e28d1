"""Hypothesis strategies for cases.

`cases()` draws whole cases. `shapes()` draws plain ones, and each of the others takes a case and
switches one feature on, so they compose with `flatmap`:

    shapes(dtype="bf16").flatmap(windows).flatmap(sink_tokens)

All of them take case fields as keywords: one value, a list or a range. Constraints that no case
can meet raise `InputError`.
"""

from collections.abc import Callable
from typing import Any

from hypothesis.strategies import SearchStrategy

from attncheck.kernels.contract import Function, kernel
from attncheck.properties.strategies import drawn
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.choices import Choices
from attncheck.reference.features import BY_FIELD, FEATURES, drawing, sizes
from attncheck.reference.features.storage.layouts import draw_layouts
from attncheck.reference.picker import DEFAULT_MAX_ELEMENTS, Picker

__all__ = ["cases", "shapes"]
__all__ += ["causal_masks", "masks", "sink_tokens", "windows"]
__all__ += ["alibis", "biases", "dropouts", "scales", "sink_logits", "softcaps"]
__all__ += ["fp8_caches", "layouts", "paged_caches", "splits", "values", "varlens"]

Cases = SearchStrategy[Case]


def cases(
    *, claimed_by: Function | None = None, max_elements: int = DEFAULT_MAX_ELEMENTS, **allowed: Any
) -> Cases:
    """Draw cases with any mix of features, or only those that the kernel `claimed_by` claims.

    Without such a kernel, a serving feature is drawn only if a keyword names one of its fields.
    `max_elements` bounds batch x heads_q x (seq_q x seq_k + (seq_q + seq_k) x dim), unless the
    constraints ask for more.
    """
    choices = Choices(allowed)
    if claimed_by is not None:
        choices &= kernel(claimed_by).choices
    else:
        asked = {Case.schema.qualifiers.get(x, (x,))[0] for x in choices.allowed} | {
            *choices.allowed
        }
        unasked = (x.field for x in FEATURES if x.needs_claim and x.field not in asked)
        choices &= Choices({name: [DEFAULTS[name]] for name in unasked})
    return drawn(drawing.draw_case, choices, max_elements)


def shapes(*, max_elements: int = DEFAULT_MAX_ELEMENTS, **allowed: Any) -> Cases:
    """Draw plain cases: a dtype, head dims, lengths, heads (MHA, GQA or MQA) and a batch."""
    return drawn(sizes.draw_shape, Choices(allowed), max_elements)


def _adding(step: Callable[[Picker, Case], Case], case: Case, allowed: dict[str, Any]) -> Cases:
    return drawn(lambda pick: step(pick, case), Choices(allowed), DEFAULT_MAX_ELEMENTS)


def causal_masks(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a causal mask, in either alignment."""
    return _adding(BY_FIELD["causal"].draw, case, allowed)


def windows(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a left window, a right one or both: zero, asymmetric or oversized too."""
    return _adding(BY_FIELD["window_left"].draw, case, allowed)


def sink_tokens(case: Case, **allowed: Any) -> Cases:
    """Draw the case with sink tokens, and a left window if it had none."""
    return _adding(BY_FIELD["sink_tokens"].draw, case, allowed)


def sink_logits(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a sink logit for each head."""
    return _adding(BY_FIELD["sink_logits"].draw, case, allowed)


def masks(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a random, document, block-sparse or top-k mask."""
    return _adding(BY_FIELD["mask"].draw, case, allowed)


def biases(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a bias, of any recipe, broadcast and dtype."""
    return _adding(BY_FIELD["bias"].draw, case, allowed)


def alibis(case: Case, **allowed: Any) -> Cases:
    """Draw the case with ALiBi slopes."""
    return _adding(BY_FIELD["alibi"].draw, case, allowed)


def softcaps(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a soft cap."""
    return _adding(BY_FIELD["softcap"].draw, case, allowed)


def scales(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a scale of its own."""
    return _adding(BY_FIELD["scale"].draw, case, allowed)


def dropouts(case: Case, **allowed: Any) -> Cases:
    """Draw the case with dropout."""
    return _adding(BY_FIELD["dropout_p"].draw, case, allowed)


def splits(case: Case, **allowed: Any) -> Cases:
    """Draw the case with its keys split into parts."""
    return _adding(BY_FIELD["num_splits"].draw, case, allowed)


def varlens(case: Case, **allowed: Any) -> Cases:
    """Draw the case in packed, padded or strided form, with shorter and empty sequences."""
    return _adding(BY_FIELD["varlen"].draw, _unbroadcast(case), allowed)


def paged_caches(case: Case, **allowed: Any) -> Cases:
    """Draw the case with K and V in pages, under a block table or a CSR list."""
    return _adding(BY_FIELD["paging"].draw, _unbroadcast(case), allowed)


def fp8_caches(case: Case, **allowed: Any) -> Cases:
    """Draw the case with K and V in FP8, or Q too, which makes the dtype bf16."""
    return _adding(BY_FIELD["fp8"].draw, case, allowed)


def layouts(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a memory layout for each of Q, K, V and dO."""
    return _adding(lambda pick, case: draw_layouts(pick, case, 100), case, allowed)


def values(case: Case, **allowed: Any) -> Cases:
    """Draw the case with a value recipe and a seed."""
    return _adding(drawing.draw_values, case, allowed)


def _unbroadcast(case: Case) -> Case:
    """Return the case without `broadcast_batch`, since varlen and paging have no batch axis."""
    broadcast = [name for name, each in case.written().items() if each == "broadcast_batch"]
    return case.replace(**dict.fromkeys(broadcast, "contiguous"))
