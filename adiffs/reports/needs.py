"""Which features each stored failure needs, as far as shrunk cases and entries show it."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.results import Failure, ResultTable, Rows
from attncheck.properties.triage.symptoms import Symptom, symptom
from attncheck.properties.verdict.result import UNREPEATED, Result
from attncheck.reference.base_case import BaseCase, features_of

# One fault may show as any of these, and the search then shrinks it only once.
_MISCALCULATED = {"wrong", "nan", "imprecise"}
# Shrinking may put the first in place of the second.
_STANDS_FOR = {"causal": "window_right"}
_CHANCE = 0.01  # below which it is no accident that failures share a dtype


class _Example(NamedTuple):
    """What a shrunk case says about its fault."""

    symptom: Symptom
    features: frozenset[str]
    dtype: str | None
    is_default_dtype: bool  # which shrinking moves to if it can


def marks(results: ResultTable) -> tuple[dict[str, Rows], Rows]:
    """Return the failing rows that need each feature and dtype, and those with no evidence."""
    unsure = np.zeros(len(results.cases), bool)
    needing = {name: unsure.copy() for name in results.dtypes | results.features}
    shown_by: dict[_Example, list[int]] = {}
    for failure, example in _with_examples(results.failures):
        assert failure.row is not None
        case, entries = failure.result.case, failure.ruling.entries + failure.ruling.outgrown
        if example:
            shown_by.setdefault(example, []).append(failure.row)
            replaced = example.features - features_of(case)
            names = example.features | {_STANDS_FOR.get(name, name) for name in replaced}
        elif entries and failure.ruling.outcome != "new":
            names = frozenset(name for entry in entries for name in _required(entry, case))
        else:
            unsure[failure.row] = True
            continue
        for name in names:
            label = getattr(case, name) if name == "dtype" else case.schema.labels[name]
            if label in needing:  # the table has only attention's dtypes
                needing[label][failure.row] = True
    for example, rows in shown_by.items():
        if dtype := _needed_dtype(results, example, rows):
            needing[dtype][rows] = True
    return needing, unsure


def _example(shrunk: Result) -> _Example:
    case = shrunk.case
    dtype = getattr(case, "dtype", None)
    is_default = dtype == case.schema.defaults.get("dtype")
    return _Example(symptom(shrunk), features_of(case), dtype, is_default)


def _with_examples(failures: Sequence[Failure]) -> Iterator[tuple[Failure, _Example | None]]:
    """Yield each failure with the shrunk case that stands for it. Its own is stored next."""
    shrunk = dict.fromkeys(_example(each.result) for each in failures if each.row is None)

    @cache
    def likeliest(seen: Symptom, features: frozenset[str], is_new: bool) -> _Example | None:
        within = [each for each in shrunk if each.features <= features]
        alike = [each for each in within if each.symptom == seen]
        if not alike and is_new and seen[0] in _MISCALCULATED:
            alike = [each for each in within if each.symptom[0] in _MISCALCULATED]
        return max(alike, key=lambda each: len(each.features), default=None)

    for failure, after in itertools.zip_longest(failures, failures[1:]):
        result = failure.result
        if failure.row is None:
            continue
        if after and after.row is None and after.run is failure.run:
            yield failure, _example(after.result)
        elif result.repeats in UNREPEATED or not shrunk:
            yield failure, None
        else:
            case = result.variant if result.alone and result.variant else result.case
            yield failure, likeliest(symptom(result), features_of(case), not failure.was_known)


def _required(entry: Entry, case: BaseCase) -> Iterator[str]:
    """Yield the switches that the entry's conditions want on, and `dtype` if they name that."""
    schema = case.schema
    for name, condition in entry.when.conditions.items():
        if name == "dtype" or (name in schema.off and not condition.holds(schema.off[name])):
            yield name
        elif name in schema.qualifiers and schema.qualifiers[name].parent in schema.off:
            yield schema.qualifiers[name].parent


def _needed_dtype(results: ResultTable, example: _Example, rows: list[int]) -> str | None:
    """Return the dtype that all these failures have, if the kernel had a choice and it matters."""
    has = results.dtypes.get(str(example.dtype))
    if has is None or not has[rows].all():
        return None
    share = float(has[results.tested].mean())
    is_kept = share < 1 and not example.is_default_dtype
    return example.dtype if is_kept or share ** len(rows) < _CHANCE else None
