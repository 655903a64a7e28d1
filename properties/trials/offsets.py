"""Integer width in q, k, v and dO: a small problem, over more memory than 32 bits can count."""

from functools import partial

import torch

from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import placed
from attncheck.properties.checked_case import CheckedCase, require
from attncheck.properties.trials import address_space, spreading
from attncheck.properties.trials.spreading import ALIGNMENT, rounded_up

_LAYOUT_FIELDS = {x: f"layout_{x[:2]}" for x in ("q", "k", "v", "dout")} | {"out": "out_buffer"}


def _stretch(along: str, bits: int, checked: CheckedCase, call: Call) -> str:
    """Stretch each operand that has that axis, and whose strides are free."""
    axes: dict[str, int] = {}
    tensors = call.tensors()
    for name, (storage, _) in call.translation.operands.placed.items():
        if name not in _LAYOUT_FIELDS:
            continue
        axis = {"batch": 0, "heads": storage.head_axis, "tokens": storage.token_axis}[along]
        least = 2
        if axis == storage.token_axis:
            least = spreading.least_tokens(bits)
        elif storage.paged and not axis:
            least = spreading.least_blocks(bits)
        is_free = checked.kernel.choices.allows(_LAYOUT_FIELDS[name], "sliced")
        exists = not (along == "batch" and storage.flat)
        if exists and is_free and least <= tensors[name].shape[axis] <= spreading.MOST_STEPS:
            axes[name] = axis
    return spreading.stretch(call, axes, along, bits)


def _raise_pages(bits: int, checked: CheckedCase, call: Call) -> str:
    """Put the pages at the end of a contiguous pool."""
    tensors = call.tensors()
    require(checked.case.paging != "none")
    require(checked.kernel.choices.allows("layout_k", "contiguous"))
    pools = {x: tensors[x] for x, y in call.translation.operands.placed.items() if y.storage.paged}
    shift = rounded_up(2**bits // max(x[0].numel() for x in pools.values()) + 1, ALIGNMENT)
    by_page = [name for name in tensors if name.endswith("_page_descale")]
    require(shift < 2**30 and not (by_page and shift * checked.case.heads_kv > 2**24))

    start = max(address_space.LEAD * x.element_size() + shift * x[0].nbytes for x in pools.values())
    sizes = [rounded_up(pool.nbytes, ALIGNMENT) for pool in pools.values()]
    arena = address_space.reserve(start + sum(sizes), checked.device)
    for (name, pool), size in zip(pools.items(), sizes, strict=True):
        strides = torch.empty(pool.shape, device="meta").stride()
        used = placed(pool, arena, start, strides)
        shape, first = (shift + len(pool), *pool.shape[1:]), used.storage_offset()
        call.arguments[name] = used.as_strided(shape, strides, first - shift * strides[0])
        start += size
    for name in by_page:
        call.arguments[name] = torch.nn.functional.pad(tensors[name], (0, 0, shift, 0))
    for name in tensors.keys() & {"block_table", "kv_indices"}:
        call.arguments[name] = tensors[name] + shift
    return f"with page numbers from {shift:,}, at which offsets pass 2^{bits} elements"


TRIALS = {
    f"offsets:{name}-{bits}": spreading.trial(
        partial(spreading.spread, move, bits, fewer_bits=fewer_bits), weight, bits
    )
    for name, move, fewer_bits, weight in (
        ("batch", partial(_stretch, "batch"), (0,), 0.3),
        ("heads", partial(_stretch, "heads"), (0,), 0.25),
        ("tokens", partial(_stretch, "tokens"), (0,), 1.0),
        ("pages", _raise_pages, (), 0.5),
    )
    for bits in (31, 32)
}
