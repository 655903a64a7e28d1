"""An exact reading of the keys that queries saw, as a sentence and a picture."""

import itertools

from attncheck.properties.readback.reader import MaskReader, MaskReading
from attncheck.properties.verdict import key_map
from attncheck.reference.band import Band
from attncheck.reference.wording import count

_PASSES = {"out": "", "dq": "the pass for dQ", "dk": "the pass for dK", "dv": "the pass for dV"}
_VERBS = {key_map.EXTRA: "sees {}", key_map.MISSED: "misses {}", key_map.TWICE: "counts {} twice"}
_MOST_RUNS = 4


def picture(reader: MaskReader, reading: MaskReading) -> key_map.KeyMap:
    marks = list(key_map.LEGEND)
    place = f"batch {reading.batch}, head {reading.head}"
    return key_map.KeyMap(
        place=f"In {_PASSES[reader.tensor] or 'the forward pass'}, {place}",
        first_query=int(reading.queries[0]),
        first_key=int(reading.keys[0]),
        cells=" ".join("".join(marks[x] for x in row) for row in reading.marks.tolist()),
    )


def sentence(reader: MaskReader, reading: MaskReading) -> str:
    """Say which keys the first wrong query sees, misses or counts twice."""
    rows = reading.wrong.any(1).nonzero()[:, 0].tolist()
    query, parts = int(reading.queries[rows[0]]), []
    for mark, verb in _VERBS.items():
        if keys := reading.keys[reading.where(mark)[rows[0]]].tolist():
            parts.append(verb.format(_listed(keys)) + _which(reader, reading, query, keys, mark))
    text = f"query {query} {', and '.join(parts)}"
    if reader.tensor != "out":
        text = f"in {_PASSES[reader.tensor]}, {text}"
    if len(reading.keys) < reader.case.max_k:
        text = f"among keys {int(reading.keys[0])} to {int(reading.keys[-1])}, {text}"
    more = f" {count(len(rows) - 1, 'more query', 'more queries')} in the picture went wrong too."
    return f"{text[0].upper()}{text[1:]}.{more if rows[1:] else ''}"


def _listed(keys: list[int]) -> str:
    names: list[str] = []
    for _, numbered in itertools.groupby(enumerate(keys), lambda each: each[1] - each[0]):
        run = [key for _, key in numbered]
        names += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run)
    if len(names) > _MOST_RUNS:
        names[_MOST_RUNS:] = ["others"]
    joined = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return f"key{'s' * (len(keys) > 1)} {joined}"


def _which(reader: MaskReader, reading: MaskReading, query: int, keys: list[int], mark: str) -> str:
    """Say what all of those keys are to the query, if they are one thing."""
    case, length = reader.case, reader.case.lengths_k[reading.batch]
    shifts, left, right, *_ = Band.of(case)
    diagonal = query + shifts[reading.batch]

    def by_a_feature(key: int, *, revealing: bool) -> tuple[str, str] | None:
        return reader.visibility.reason(
            reading.batch, reading.head, query, key, revealing=revealing
        )

    def extra(key: int) -> tuple[str, str]:
        if key >= length:
            return "is padding", "are padding"
        if reason := by_a_feature(key, revealing=False):
            return reason
        if right is not None and key > diagonal + right:
            if key < case.sink_tokens:
                return "is a future sink token", "are future sink tokens"
            where = "in its future" if case.causal else "right of its window"
            return f"lies {where}", f"lie {where}"
        if left is not None and case.sink_tokens <= key < diagonal - left:
            return "lies left of its window", "lie left of its window"
        if reader.dropout:
            return ("the forward pass dropped or hid",) * 2
        return (f"the {'bias' if case.mask == 'none' else 'mask'} hides",) * 2

    def visible(key: int) -> tuple[str, str] | None:
        if reason := by_a_feature(key, revealing=True):
            return reason
        if case.attention_chunk and not key % case.attention_chunk:
            return "is the first of its chunk", ""
        if case.tree_mask != "none" and key >= length - case.lengths_q[reading.batch]:
            return "is a draft on its branch", "are drafts on its branch"
        if left is not None and key < min(case.sink_tokens, diagonal - left):
            return "is a sink token", "are sink tokens"
        if key == length - 1:
            return "is the last key", ""
        if left is not None and key == diagonal - left:
            return "is the first of its window", ""
        if right is not None and key == diagonal + right:
            return "is on its diagonal" if not right else "is the last of its window", ""
        return None

    kinds = {extra(key) if mark == key_map.EXTRA else visible(key) for key in keys}
    kind = kinds.pop()
    return "" if kinds or kind is None else f", which {kind[len(keys) > 1]}"
