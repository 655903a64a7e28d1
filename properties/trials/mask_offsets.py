"""Integer width in the tensors beside the operands: masks, biases, top-k lists and block tables."""

from contextlib import suppress
from functools import partial

from attncheck.properties.calling.call import Call
from attncheck.properties.checked_case import CheckedCase, NotApplicable, require
from attncheck.properties.trials import lengths, spreading
from attncheck.properties.trials.views import BY_ROW
from attncheck.properties.verdict.result import Result
from attncheck.reference.problem import Problem

_AXES = ("batch", "head", "row")
_FEWER_BITS = (0, 16)


def _least(along: str, bits: int) -> int:
    return spreading.least_tokens(bits) if along == "row" and bits >= 31 else 2


def _stretch(along: str, bits: int, checked: CheckedCase, call: Call) -> str:
    axis, sizes = _AXES.index(along), range(_least(along, bits), spreading.MOST_STEPS + 1)
    given = {name: x for name, x in call.tensors().items() if name in BY_ROW}
    axes = {name: axis for name, each in given.items() if each.shape[axis] in sizes}
    return spreading.stretch(call, axes, along, bits)


def _with_rows(checked: CheckedCase, rows: int) -> Problem:
    """Return a problem like the case's with that many queries: of one head, if that is allowed."""
    require(not checked.is_random)
    case, more = checked.case, rows - checked.case.max_q
    single = {"batch": 1, "heads_q": 1, "heads_kv": 1, "seq_q": rows}
    both = [single | {"seq_k": rows}, lengths.lengthened(case, more, more)]
    queries = [single | {"seq_k": case.max_k}, lengths.lengthened(case, more, 0)]
    # More queries than keys may leave rows empty.
    options = queries + both if checked.kernel.empty_rows else both + queries
    return checked.built(lengths.affordable(checked, *options))


def _masks(bits: int, checked: CheckedCase) -> Result | None:
    """Make a call for each axis. The rows come last, since they may need another case."""
    require(checked.kernel.choices.allows("layout_q", "sliced"))  # its strides are free
    require(checked.case.mask != "none" or checked.case.bias != "none")
    shapes = [x.shape for name, x in checked.call().tensors().items() if name in BY_ROW]
    is_made = False
    for axis, along in enumerate(_AXES):
        with suppress(NotApplicable):
            size, least = max(shape[axis] for shape in shapes), _least(along, bits)
            require(size > 1)
            problem, move = (
                _with_rows(checked, least) if size < least else None,
                partial(_stretch, along),
            )
            if failure := spreading.spread(
                move, bits, checked, fewer_bits=_FEWER_BITS, problem=problem
            ):
                return failure
            is_made = True
    require(is_made)
    return None


def _stretch_table(bits: int, checked: CheckedCase, call: Call) -> str:
    # Between the rows lies page 0, so that a misread entry stays inside the pool.
    return spreading.stretch(call, {"block_table": 0}, "batch", bits, filler=0)


def _table(bits: int, checked: CheckedCase) -> Result | None:
    require(checked.case.paging == "block_table")
    require(checked.kernel.choices.allows("layout_q", "sliced"))
    least = spreading.least_blocks(bits) if bits >= 31 else 2
    require(least <= checked.case.batch <= spreading.MOST_STEPS)
    return spreading.spread(_stretch_table, bits, checked, fewer_bits=_FEWER_BITS)


# An offset past 2^32 shows every narrower integer too, so that trial is the likeliest.
TRIALS = {
    f"offsets:{name}-{bits}": spreading.trial(partial(make, bits), weight, bits)
    for name, make, weights in (("masks", _masks, (1, 1, 4)), ("table", _table, (0.5, 0.5, 2)))
    for bits, weight in zip((16, 31, 32), weights, strict=True)
}
