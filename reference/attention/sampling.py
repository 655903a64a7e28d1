"""The queries that a case with `sample_rows` checks. They decide its dO, so they never change."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

from attncheck.reference.band import Band
from attncheck.reference.case import Case


def sampled_rows(case: Case) -> Sequence[int]:
    """Return the rows to check, in rising order. They serve every sequence and head."""
    if case.sample_rows is None or case.sample_rows >= case.max_q:
        return range(case.max_q)
    # Each kind has its most telling rows first, and they take turns.
    kinds = (_ends(case), _mask_edges(case), _tile_edges(case), _split_edges(case))
    planned = (row for turn in itertools.zip_longest(*kinds) for row in turn if row is not None)
    chosen: set[int] = set()
    for rows, count in ((planned, case.sample_rows * 2 // 3), (_random(case), case.sample_rows)):
        for row in rows:
            if len(chosen) >= count:
                break
            if 0 <= row < case.max_q:
                chosen.add(row)
    return sorted(chosen)


def _ends(case: Case) -> Iterator[int]:
    for length in sorted(set(case.lengths_q), reverse=True):
        yield from (length - 1, 0, length - 2, 1)


def _diagonals(case: Case) -> list[tuple[int, int]]:
    """Return, for each kind of sequence, the key where query 0 stands and the number of keys."""
    kinds = {*zip(case.lengths_q, case.lengths_k, Band.of(case).shifts, strict=True)}
    return [(shift, keys) for _, keys, shift in sorted(kinds, reverse=True)]


def _mask_edges(case: Case) -> Iterator[int]:
    """Yield the rows where a window's side meets the first key, the last sink or the last key."""
    band = Band.of(case)
    sides = [sign * x for sign, x in ((-1, band.left), (1, band.right)) if x is not None]
    for (shift, keys), side in itertools.product(_diagonals(case), sides):
        for key in (0, case.sink_tokens, keys - 1):
            yield from (key - side - shift + nudge for nudge in (0, -1, 1))


def _tile_edges(case: Case) -> Iterator[int]:
    """Yield both sides of the first and the last boundary of tiles of each size."""
    powers = range(4, case.max_q.bit_length())
    for size in (2**bit for bit in sorted(powers, key=lambda bit: abs(bit - 7))):
        for edge in ((case.max_q - 1) // size * size, size):
            yield from (edge, edge - 1)


def _split_edges(case: Case) -> Iterator[int]:
    """Yield the rows where the diagonal enters the next split of the keys, or the next eighth."""
    splits = case.num_splits if case.num_splits > 1 else 8
    for (shift, keys), split in itertools.product(_diagonals(case), range(1, splits)):
        edge = split * -(-keys // splits) - shift
        yield from (edge, edge - 1)


def _random(case: Case) -> Iterator[int]:
    for number in itertools.count():
        digest = hashlib.sha256(f"rows {case.seed} {number}".encode()).digest()
        yield int.from_bytes(digest[:8], "big") % case.max_q
