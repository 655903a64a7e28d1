"""The shapes and features that a program used, as a suite that fuzzes around them."""

from typing import Any, cast

import tomlkit

from attncheck.properties.captured.again import plainly
from attncheck.reference.base_case import BaseCase
from attncheck.reference.case import Case
from attncheck.reference.fields import LAYOUT_FIELDS, MODEL_VALUES
from attncheck.watching.sample import Whole

_MOST_KINDS = 32
_MOST_INCLUDED = 2**26  # elements, as `max_elements` counts them
# Any kernel may store the same attention in its own way, and take its functions with it.
_FREE = (
    "varlen",
    "paging",
    "num_splits",
    "out_buffer",
    "mask_mod",
    "score_mod",
    "append",
    *LAYOUT_FIELDS,
)
_SIZES = ("dtype", "heads_q", "heads_kv", "head_dim", "value_dim")


class Workload:
    """It keeps the largest case of each kind."""

    def __init__(self) -> None:
        self._cases: dict[tuple[Case, int], Case] = {}
        self._has_gradients = False

    def add(self, checked: BaseCase, whole: Whole | None) -> None:
        """Note a checked case, with the sizes of its whole call. A backward pass has none."""
        if whole is None:
            self._has_gradients = True
            return
        given, schema = cast(Case, checked), Case.schema
        plain = {x: schema.defaults[x] for x in (*_FREE, "page_size", "sample_rows", "seed")}
        case = given.replace(
            **plain, **whole.sizes, grad=whole.reading.operands["out"].source.requires_grad
        )
        case = plainly(case, 1e-6)
        kind = case.replace(batch=1, seq_q=1, seq_k=1), case.max_q.bit_length()
        if kind in self._cases or len(self._cases) < _MOST_KINDS:
            self._cases[kind] = max(self._cases.get(kind, case), case, key=lambda each: each.scores)

    def suite(self) -> str | None:
        if not (cases := [*self._cases.values()]):
            return None
        schema = Case.schema

        def seen(field: str) -> list[Any]:
            values = dict.fromkeys(getattr(case, field) for case in cases)
            return ["none" if each is None else each for each in values]

        features = [x for x in schema.labels if x in schema.defaults and x not in _FREE]
        draw: dict[str, Any] = {field: seen(field) for field in (*_SIZES, *features)}
        for field in ("batch", "seq_q", "seq_k"):
            draw[field] = {
                "min": 1,
                "max": 2 * max(seen(field)) if max(seen(field)) > 1 or field == "batch" else 1,
            }
        draw |= {
            "grad": [False, True] if self._has_gradients else [False],
            "values": [*MODEL_VALUES],
        }
        room = max(case.size for case in cases)
        document: dict[str, Any] = {
            "version": 1,
            "description": "A watched program's shapes and features, and others near them",
            "max_elements": min(max(2 * room, 2**18), 2**22),
            "include": [
                *dict.fromkeys(
                    str(_affordable(x).replace(grad=x.grad and self._has_gradients)) for x in cases
                )
            ],
            "draw": draw,
            "gpu": {"max_elements": min(max(4 * room, 2**22), _MOST_INCLUDED)},
        }
        written = tomlkit.item(document)
        written["include"].multiline(True)
        return tomlkit.dumps(written)


def _affordable(case: Case) -> Case:
    """Keep the lengths, and give up sequences, then heads, then rows."""
    one_group = {"heads_q": case.heads_q // case.heads_kv, "heads_kv": 1}
    for less in ({"batch": 1}, one_group, {"sample_rows": 256}):
        case = case.replace(**less) if case.size > _MOST_INCLUDED else case
    return case
