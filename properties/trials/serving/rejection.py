"""Reject or be right: metadata that contradicts the tensors must not give a wrong answer silently.

Each change is to what a forward pass reads, and all that a kernel could then read is real memory.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from attncheck.properties.calling.call import Call, Malformed
from attncheck.properties.calling.layouts import bytes_of, nan_byte
from attncheck.properties.calling.raised import device_fault, is_from_a_call
from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.verdict.result import Result

# It changes a call's arguments, and says how.
_Change = Callable[[Call], str]

_OF_KEYS = ("cu_seqlens_k", "seqlens_k", "block_table", "kv_indices", "kv_last_page_len")
_ADVICE = "The kernel must raise an error on that, or give the right answer."


def _given(call: Call, name: str) -> Tensor:
    require(name in call.tensors())
    return call.tensors()[name]


def _low_bound(side: str, call: Call) -> str:
    """A kernel may size what it writes by `max_seqlen_q`, so only a CPU is given too low a one."""
    name, storage = f"max_seqlen_{side}", call.translation.keys
    storage = storage if side == "k" else call.translation.queries
    require(call.arguments.get(name, 0) > 1 and (storage.flat or storage.paged))
    require(side == "k" or call.problem.q.is_cpu)
    true = call.arguments[name]
    call.arguments[name] = true // 2 if side == "k" else true - 1
    return f"with {name}={call.arguments[name]}, where the longest sequence has {true}"


def _int64(call: Call) -> str:
    require(names := [name for name in _OF_KEYS if name in call.tensors()])
    call.arguments |= {name: call.arguments[name].long() for name in names}
    return f"with {' and '.join(names)} in int64"


def _strided(call: Call) -> str:
    require(names := [name for name in _OF_KEYS if name in call.tensors()])
    for name in names:
        tensor = call.arguments[name]
        call.arguments[name] = torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]
    return f"with a stride of 2 in {' and '.join(names)}"


def _short(name: str, call: Call) -> str:
    """Hand over all but the end of the last axis, which stays behind it in memory."""
    require((tensor := _given(call, name)).shape[-1] > 1)
    call.arguments[name] = tensor[..., :-1]
    return f"with {name} one page too short for its lengths"


def _flat_table(call: Call) -> str:
    require(len(table := _given(call, "block_table")) > 1)
    call.arguments["block_table"] = table.flatten()
    return "with a block_table of one dimension"


def _unordered(call: Call) -> str:
    ends = _given(call, "cu_seqlens_k")
    require(call.translation.keys.flat and len(ends) > 3 and ends[1] != ends[2])
    ends[1:3] = ends[1:3].flip(0)
    return "with two entries of cu_seqlens_k swapped"


def _past_the_end(call: Call) -> str:
    ends = _given(call, "cu_seqlens_k")
    require(call.translation.keys.flat and not call.problem.case.records)
    for name in call.tensors().keys() & {"k", "v"}:
        tensor = call.arguments[name]
        longer = tensor.new_empty((len(tensor) + 1, *tensor.shape[1:]))
        bytes_of(longer).fill_(nan_byte(tensor.dtype))
        call.arguments[name] = longer[:-1].copy_(tensor)
    ends[-1] += 1
    if "max_seqlen_k" in call.arguments:
        call.arguments["max_seqlen_k"] += 1
    return "with a cu_seqlens_k that ends one past the last key"


def _short_v(call: Call) -> str:
    v, storage = _given(call, "v"), call.translation.keys
    require(not storage.paged and (tokens := v.shape[storage.token_axis]) > 2)
    call.arguments["v"] = v.narrow(storage.token_axis, 0, tokens - 1)
    return "with one token fewer in V than in K"


def _trial(change: _Change, checked: CheckedCase) -> Result | None:
    require(not (checked.is_random or checked.case.append))
    call = checked.call()
    call.arguments["dout"] = None
    when = change(call)
    try:
        got = call.run(backward=False)
    except Exception as error:
        is_refusal = is_from_a_call(error) and not isinstance(error, Malformed)
        if not is_refusal or is_out_of_memory(error) or device_fault(checked.device):
            raise
        return None
    return checked.unchanged(got, when, _ADVICE)


_CHANGES: dict[str, _Change] = {
    "max-seqlen-q": partial(_low_bound, "q"),
    "max-seqlen-k": partial(_low_bound, "k"),
    "int64": _int64,
    "strided": _strided,
    "narrow-table": partial(_short, "block_table"),
    "flat-table": _flat_table,
    "few-pages": partial(_short, "kv_indices"),
    "unordered": _unordered,
    "past-the-end": _past_the_end,
    "short-v": _short_v,
}
TRIALS = {f"reject-or-be-right:{x}": Trial(partial(_trial, y), 2) for x, y in _CHANGES.items()}
