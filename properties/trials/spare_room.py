"""Spare room: buffers, batches, tables and bounds that are larger than the sequences need."""

from collections.abc import Callable
from functools import partial

from attncheck.properties.calling.call import Malformed
from attncheck.properties.calling.padded import PaddedCall
from attncheck.properties.calling.raised import device_fault, is_from_a_call
from attncheck.properties.checked_case import CheckedCase, NotApplicable, Trial, require
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.selection import members, read_names
from attncheck.properties.trials import lengths
from attncheck.properties.verdict.result import Result
from attncheck.reference.case import Case
from attncheck.reference.features import spanning
from attncheck.reference.noise import Noise
from attncheck.reference.wording import count

# It adds the room to a call, and says what it added.
_Pad = Callable[[CheckedCase, PaddedCall], str]

_TOKENS = (1, 5, 19, 70, 131)  # within the last tile, and beyond it
_BOUNDS = (1, 70, 300, 1100)  # the last leave whole tiles and whole splits without a token
_EXEMPT = 'If its callers never pad, declare @attncheck.kernel(exempt=["spare-room"]).'
_FINITE = 'If its callers must keep them finite, declare @attncheck.kernel(exempt=["padding"]).'


def _drawn(checked: CheckedCase, label: str, options: tuple[int, ...]) -> int:
    return options[Noise(checked.case.seed, checked.device).pick(f"spare {label}", len(options))]


def _room(checked: CheckedCase, sides: str, amounts: tuple[int, ...]) -> dict[str, int]:
    """Return how much to add on each side, such that the kernel claims sequences of that length."""
    require(sides)
    case, drawn = checked.case, [_drawn(checked, side, amounts) for side in "qk"]
    pairs = [drawn, *([n, n] for n in (min(drawn), 64, 128, 1))]
    options = (lengths.lengthened(case, q * ("q" in sides), k * ("k" in sides)) for q, k in pairs)
    longer = lengths.affordable(checked, *options)
    added = {"q": longer.max_q - case.max_q, "k": longer.max_k - case.max_k}
    return {side: added[side] for side in sides}


def _masked_sides(case: Case) -> str:
    """Return the sides whose longest length is also the size of a mask, a bias or a top-k list.

    A kernel may take that size from a bound or a buffer, so these must stay as they are.
    """
    return "".join(side for side in "qk" if spanning(case, side))


def _more_tokens(checked: CheckedCase, call: PaddedCall) -> str:
    case, sides = checked.case, "q" if checked.case.paging != "none" else "qk"
    if case.varlen == "padded":
        told = (x for x in sides if f"seqlens_{x}" in checked.kernel.keywords)
        room = _room(checked, "".join(x for x in told if x not in _masked_sides(case)), _TOKENS)
        for side, more in room.items():
            call.raise_longest(side, more)  # in this form it may stand for the buffer's length
    else:
        room = {x: _drawn(checked, x if case.unequal_lengths else "q", _TOKENS) for x in sides}
        require(max(room.values()) * case.heads_q * case.head_dim < 2**24)
    for side, more in room.items():
        call.add_tokens(side, more)
    where = (
        f"{count(n, 'spare token')} in {'q' if x == 'q' else 'k and v'}" for x, n in room.items()
    )
    return " and ".join(where)


def _more_sequences(checked: CheckedCase, call: PaddedCall) -> str:
    case, more = checked.case, _drawn(checked, "sequences", (1, 2, 5))
    has_lengths = call.translation.queries.flat or "seqlens_q" in call.tensors()
    queries, keys = 0 if has_lengths else case.max_q, [0]
    if not has_lengths:  # so they have queries. Some servers give them no key, and others one
        keys = [0, 1] if checked.kernel.empty_rows else [1]
    seq_q, batch = case.lengths_q + (queries,) * more, case.batch + more
    options = (
        {"batch": batch, "seq_q": seq_q, "seq_k": case.lengths_k + (n,) * more} for n in keys
    )
    length = lengths.affordable(checked, *options).lengths_k[-1]
    require(
        not length or not (case.append or case.cp_world_size > 1)
    )  # that key is in a spare page
    call.add_sequences(more, length)
    return f"{count(more, 'spare sequence')} of {count(length, 'key')}"


def _more_pages(checked: CheckedCase, call: PaddedCall) -> str:
    case = checked.case
    require(case.paging == "csr" or (case.paging != "none" and "k" not in _masked_sides(case)))
    more = -(-_room(checked, "k", _BOUNDS)["k"] // case.page_size)
    call.add_pages(more)
    where = "kv_indices" if case.paging == "csr" else "each row of block_table"
    return f"{count(more, 'spare page')} at the end of {where}"


def _higher_bounds(checked: CheckedCase, call: PaddedCall) -> str:
    case, storages = checked.case, {"q": call.translation.queries, "k": call.translation.keys}
    free = (x for x, y in storages.items() if (y.flat or y.paged) and x not in _masked_sides(case))
    room = _room(checked, "".join(x for x in free if f"max_seqlen_{x}" in call.arguments), _BOUNDS)
    for side, more in room.items():
        call.raise_longest(side, more)
    if "k" in room and case.paging == "block_table":  # the table must reach as far as the bound
        pages = -(-call.arguments["max_seqlen_k"] // case.page_size)
        call.add_pages(pages - call.arguments["block_table"].shape[1])
    return " and ".join(f"max_seqlen_{side} too high by {more:,}" for side, more in room.items())


def _padded(pad: _Pad, what: str, checked: CheckedCase, *, poisoned: bool = False) -> Result | None:
    """Return the failure of the real rows. An error from the kernel declines the trial."""
    case = checked.case
    require(case.varlen != "none" or (case.paging != "none" and pad is not _more_tokens))
    require(not checked.is_random)  # other shapes may draw another dropout mask
    require(not case.has_functions)  # their tables may end where the sequences do
    checked.require_time()
    call = PaddedCall(checked.kernel, checked.problem, checked.observer, poisoned=poisoned)
    when = f"with {'NaN in ' * poisoned}{pad(checked, call)}"
    advice = _FINITE if poisoned else _EXEMPT
    try:
        return checked.unchanged(call.run(), when, advice)
    except (Exception, SystemExit) as error:
        is_refusal = not (isinstance(error, Malformed) or is_out_of_memory(error))
        if not (is_refusal and is_from_a_call(error)) or device_fault(checked.device):
            raise
        checked.unchecked[what] = f"the kernel raised {type(error).__name__}"
    if call.in_backward:  # the forward pass took the padding, so its results count
        call.unchecked["gradients"] = checked.unchecked[what]  # so a script stops before them
        if failure := checked.unchanged(call.results(), when, advice):
            return failure
    raise NotApplicable


_tokens = partial(_padded, _more_tokens, "spare tokens")


def _nan_tokens(checked: CheckedCase) -> Result | None:
    """Only packed storage needs this. In the other forms, `padding` puts NaN after a sequence."""
    exempt = checked.kernel.exempt
    require(checked.case.varlen == "packed")
    require(not exempt or "padding" not in members(read_names(exempt)))
    pending, checked.pending = checked.pending, None  # the second call depends on the verdict
    try:
        failure = _tokens(checked, poisoned=True)
        return failure and (_tokens(checked) or failure)
    finally:
        checked.pending = pending


TRIALS = {
    "spare-room:tokens": Trial(_tokens, 1.5),
    "spare-room:nan": Trial(_nan_tokens, 1),
    "spare-room:sequences": Trial(partial(_padded, _more_sequences, "spare sequences"), 1),
    "spare-room:pages": Trial(partial(_padded, _more_pages, "spare pages"), 0.8),
    "spare-room:max-seqlen": Trial(partial(_padded, _higher_bounds, "a high max_seqlen"), 1.5),
}
