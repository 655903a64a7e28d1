"""What a watch found, as plain text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attncheck import compare
from attncheck.properties.verdict.result import KINDS, Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.wording import count, for_a_log, listing, paragraph, printable, table
from attncheck.watching.places import Place
from attncheck.watching.record import PHASES, Record, Row, When

HEADS = ("layer", "backend", "pass", "checked", "step", "shape", "sigma", "error", "")
LEGEND = (
    "The step and shape are those of the first call that failed, or else of the nearest to that. "
    "Sigma is its worst element, where the limit is 5 by the backend's own arithmetic. "
    "Error is the largest in any checked call, over the tensor's largest value."
)


def shape(sizes: Mapping[str, Any]) -> str:
    return "{dtype} b{batch} h{heads_q}/{heads_kv} q{seq_q} k{seq_k} d{head_dim}".format(**sizes)


def failure(when: When, result: Result, arithmetic: Arithmetic, notes: Sequence[str]) -> str:
    headline = f"FAIL {when.place.path} at step {when.step:,}: {KINDS[str(result.kind)]}"
    lines = [
        f"{when.backend}, {when.phase}, {when.shape}"
        + f", in {when.place.model}" * bool(when.place.model)
    ]
    if math.isnan(
        result.measurements[str(result.worst_tensor)].expected
    ):  # no reference was needed
        lines += [result.message, *notes]
    else:
        lines += compare.explanation(result, arithmetic, compare.as_keyword, notes)
    return printable(paragraph(headline, lines))


def named(record: Record, place: Place) -> str:
    """Return a layer's path, with its model if the program has several."""
    is_alone = not {row.model for row in record.rows.values()} - {place.model, ""}
    name = (
        place.path
        if is_alone or place.model in ("", place.path)
        else f"{place.model}: {place.path}"
    )
    return " ".join(name.split())


def rows(record: Record) -> list[Row]:
    """Return the rows by phase, and within one in the order in which the layers first ran."""
    order = {place: n for n, place in enumerate(dict.fromkeys(key[0] for key in record.rows))}
    keys = sorted(record.rows, key=lambda key: (PHASES.index(key[2]), order[key[0]]))
    return [record.rows[key] for key in keys if record.rows[key].calls]


def cells(record: Record, row: Row) -> tuple[str, ...]:
    start = named(record, Place(row.model, row.layer)), row.backend, row.phase
    checked = f"{row.checked:,} of {row.calls:,}"
    if not row.checked:
        return *start, checked, "", row.shape, "", "", "not checked"
    figures = f"{row.sigma:,.1f}" if row.sigma < 1e4 else f"{row.sigma:.0e}", f"{row.error:.1e}"
    verdict = f"FAIL in {row.failed:,}: {row.label}" if row.failed else "ok"
    return *start, checked, f"{row.step:,}", row.shape, *figures, verdict


def warnings(record: Record, silent: Sequence[Place]) -> Iterator[str]:
    for sentence, notice in record.notices.items():
        first = f"{named(record, notice.first.place)} at step {notice.first.step:,}"
        backward = ", in backward" * (notice.first.phase == "backward")
        said, calls = sentence.format(notice.figure), count(notice.calls, "call")
        yield f"{said}: {calls}, first {first}{backward}."
    for (name, reason), number in record.not_judged.most_common():
        yield f"{count(number, 'call')} of {name} could not be judged: {reason.rstrip('.')}."
    if silent:
        some = listing([named(record, each) for each in silent], most=3)
        yield f"No call was seen in {some}. It did not run, or computes attention itself."


def _extent(record: Record) -> Iterator[str]:
    lacking = listing([*record.lacking])
    if record.sampled:
        without = f", and {max(record.lacking.values(), default=0):,} had no {lacking}" * bool(
            lacking
        )
        yield f"{count(record.sampled, 'check')} took only some sequences, heads or rows{without}."
    elif record.lacking:
        yield f"Some checks had no {lacking}, since a row without keys had a gradient."
    if record.left_out:
        yield f"{count(record.left_out, 'call')} came from layers that were not chosen."


def conclusion(record: Record, missing: Sequence[str]) -> str:
    passes = sum(row.calls for row in record.rows.values())
    layers = count(len({key[0] for key, row in record.rows.items() if row.checked}), "layer")
    checked = f"{count(record.checked, 'pass', 'passes')} checked, of {passes:,}, in {layers}"
    if record.failures:
        first = record.failures[0]
        where = f"{named(record, Place(first.model, first.layer))} at step {first.step:,}"
        return f"FAILED: The first bad call is in {where}. {checked}; {record.failed:,} failed."
    if missing:
        return f"NOT TESTED: the program imported no function {listing(missing)}."
    if not record.checked:
        was_seen = record.rows or record.not_judged or record.left_out
        why = "no call could be checked" if was_seen else "no call of attention was seen"
        return f"NOT TESTED: {why}." + " For a function of your own, use @attncheck.watched." * (
            not was_seen
        )
    load = max(row.load for row in record.rows.values() if row.checked)
    unjudged = record.not_judged.total()
    rest = f" {count(unjudged, 'call')} could not be judged." * bool(unjudged)
    return f"PASSED: {checked}; the closest used {load:.0%} of its limit.{rest}"


def summary(record: Record, silent: Sequence[Place], missing: Sequence[str]) -> str:
    lines = [table([HEADS, *(cells(record, row) for row in rows(record))]), ""] * bool(rows(record))
    lines += [f"{each.report.text}\n" for each in record.failures[:1]]
    for each in (x for x in record.failures[1:] if x.saved):
        lines.append(
            f"The call of {each.layer} at step {each.step:,} is saved too, as {each.saved}."
        )
    lines += [*_extent(record), *(f"Warning: {each}" for each in warnings(record, silent))]
    return for_a_log(printable("\n".join([*lines, conclusion(record, missing)])))
