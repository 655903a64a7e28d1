"""The memory layout of each operand."""

from functools import partial

from attncheck.reference.case import Case
from attncheck.reference.features.feature import Form
from attncheck.reference.fields import LAYOUT_FIELDS, LAYOUTS
from attncheck.reference.picker import Picker
from attncheck.reference.rules import against_layout

_LAYOUTS = (*LAYOUTS, "transposed", "broadcast_heads")


class Layout(Form):
    """`draw_layouts` draws all four together."""


def draw_layouts(pick: Picker, case: Case, percent: int = 60) -> Case:
    """Draw a layout for each operand. K and V often share one, as they do in use."""
    chosen = {}
    for name in LAYOUT_FIELDS:
        options = pick.options(name, _LAYOUTS, partial(_is_possible, case, name))
        if not options:
            raise pick.impossible(name)
        if name in ("layout_k", "layout_v") and case.heads_kv > 1:  # GQA, as `expand` spells it
            options += [each for each in options if each == "broadcast_heads"]
        layout = pick.one_of(options)
        chosen[name] = layout if pick.wants(name, percent) else "contiguous"
    if not pick.chance(45) and pick.choices.allows("layout_v", chosen["layout_k"]):
        chosen["layout_v"] = chosen["layout_k"]
    if case.shared_kv:
        del chosen["layout_v"]
    if not case.has_gradients:
        del chosen["layout_do"]
    return case.replace(**chosen)


def _is_possible(case: Case, field: str, layout: str) -> bool:
    return not against_layout(case, field, layout)


def allow_no_batch_axis(pick: Picker) -> bool:
    """Return whether each operand is left with a layout when it is packed or paged."""
    return all(pick.options(x, _LAYOUTS, "broadcast_batch".__ne__) for x in LAYOUT_FIELDS)
