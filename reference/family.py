"""Families of operators, as far as runs, adiffs and reports know them. None of it needs torch."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from attncheck.reference.base_case import DEFAULT_OP, BaseCase
from attncheck.reference.case import Case
from attncheck.reference.errors import unknown
from attncheck.reference.fields import word
from attncheck.reference.tensors import RESULTS, ROW_STATISTICS, TensorSpec


class Family(NamedTuple):
    case: type[BaseCase]
    results: Mapping[str, TensorSpec]
    #: From a case, a result's name, its live rows and its columns: a low estimate of how many of
    #: its errors are independent. The limits on their RMS and mean follow from that.
    independent_errors: Callable[[Any, str, int, int], int]


def _independent_errors(case: Case, name: str, rows: int, columns: int) -> int:
    """In attention, one weight's error moves a whole row, and one key's a whole column."""
    if name in ROW_STATISTICS:  # a key that dominates every row gives them all one error
        columns = case.batch * case.heads_kv
    return max(1, min(rows, columns, case.max_q, case.max_k))


FAMILIES = {DEFAULT_OP: Family(Case, RESULTS, _independent_errors)}
SCHEMAS = [family.case.schema for family in FAMILIES.values()]
TENSORS = tuple(dict.fromkeys(name for family in FAMILIES.values() for name in family.results))


def parse_case(text: str) -> BaseCase:
    """Read a case of the family that its `op=` names."""
    match = re.search(r"(?i)\bop\s*=\s*[\"']?([\w-]+)", text)
    if (op := word(match[1]) if match else DEFAULT_OP) not in FAMILIES:
        raise unknown("op", op, FAMILIES)
    return FAMILIES[op].case.parse(text)


def stored_case(text: str) -> BaseCase:
    """Read a case of any family quickly, from text that `str` wrote."""
    family = FAMILIES.get(text[3:].partition(" ")[0] if text.startswith("op=") else DEFAULT_OP)
    return family.case.stored(text) if family else parse_case(text)
