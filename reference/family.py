"""Families of operators, as far as runs, adiffs and reports know them. None of it needs torch."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from attncheck.reference.base_case import DEFAULT_OP, BaseCase
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, unknown
from attncheck.reference.fields import EXTREME_VALUES, MODEL_VALUES, word
from attncheck.reference.operators.contract import Contract
from attncheck.reference.operators.delta_rule import case as delta
from attncheck.reference.operators.rms_norm import case as rms_norm
from attncheck.reference.operators.rope import case as rope
from attncheck.reference.tensors import RESULTS, ROW_STATISTICS, TensorSpec


class Family(NamedTuple):
    case: type[BaseCase]
    results: Mapping[str, TensorSpec]
    recipes: tuple[str, ...]  # what a case's `values` may be
    #: From a case, a result's name, its live rows and its columns: a low estimate of how many of
    #: its errors are independent. The limits on their RMS and mean follow from that.
    independent_errors: Callable[[Any, str, int, int], int] = lambda case, name, *sizes: max(
        1, min(sizes)
    )
    contract: Contract | None = None  # attention's follows from its features


def _independent_errors(case: Case, name: str, rows: int, columns: int) -> int:
    """In attention, one weight's error moves a whole row, and one key's a whole column."""
    if name in ROW_STATISTICS:  # a key that dominates every row gives them all one error
        columns = case.batch * case.heads_kv
    return max(1, min(rows, columns, case.max_q, case.max_k))


FAMILIES = {
    DEFAULT_OP: Family(Case, RESULTS, (*MODEL_VALUES, *EXTREME_VALUES), _independent_errors),
    "delta_rule": Family(
        delta.DeltaCase, delta.RESULTS, delta.VALUES, delta.independent_errors, delta.CONTRACT
    ),
    "rope": Family(rope.RopeCase, rope.RESULTS, rope.VALUES, contract=rope.CONTRACT),
    "rms_norm": Family(
        rms_norm.RmsNormCase, rms_norm.RESULTS, rms_norm.VALUES, contract=rms_norm.CONTRACT
    ),
}
SCHEMAS = [family.case.schema for family in FAMILIES.values()]
TENSORS = tuple(dict.fromkeys(name for family in FAMILIES.values() for name in family.results))


def read_op(value: object) -> str:
    if word(value) not in FAMILIES:
        raise unknown("op", value, FAMILIES)
    return word(value)


def op_of(text: str) -> str:
    """Return the family that a case's text names."""
    match = re.search(r"(?i)\bop\s*=\s*[\"']?([\w-]+)", text)
    return read_op(word(match[1])) if match else DEFAULT_OP


def parse_case(text: str) -> BaseCase:
    """Read a case of the family that its `op=` names."""
    op = op_of(text)
    require_own_fields(re.findall(r"([\w-]+)\s*=", text[:1000]), op)
    return FAMILIES[op].case.parse(text)


def require_own_fields(names: Iterable[object], op: str) -> None:
    """Raise `InputError` if one is a field of other families alone."""
    for name in (x for x in map(word, names) if x not in FAMILIES[op].case.schema.facts):
        if owners := [x for x, each in FAMILIES.items() if name in each.case.schema.facts]:
            raise InputError(
                f"{name} is a case field of op={' and op='.join(owners)}, and not of op={op}. "
                f"A case or suite is attention's unless it says otherwise, as in op={owners[0]}"
            )


def stored_case(text: str) -> BaseCase:
    """Read a case of any family quickly, from text that `str` wrote."""
    family = FAMILIES.get(text[3:].partition(" ")[0] if text.startswith("op=") else DEFAULT_OP)
    return family.case.stored(text) if family else parse_case(text)
