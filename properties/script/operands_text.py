"""The lines by which a reproducer gets from stored operands to the numbers that they stand for."""

from collections.abc import Iterator

from attncheck.properties.calling.call import Call
from attncheck.reference.quantisation import packing
from attncheck.reference.quantisation.record import Quantised
from attncheck.reference.rotation import pairs


def pages(call: Call) -> str:
    """Return an expression for the pages of sequence `b`."""
    case = call.problem.case
    if case.paging == "csr":
        return 'given["kv_indices"][given["kv_indptr"][b] : given["kv_indptr"][b + 1]].tolist()'
    return f'given["block_table"][b, : -(-{key_lengths(call)}[b] // {case.page_size})].tolist()'


def key_lengths(call: Call) -> str:
    return "lengths_k" if call.problem.case.cp_world_size == 1 else "own_lengths"


def stored(call: Call, name: str, each_head: str) -> Iterator[str]:
    """Yield the lines that make sequence `b` of q, k or v, as float64 (heads, length, dim)."""
    case, tensors, take = call.problem.case, call.tensors(), _taker(name)
    if record := case.records.get(name):
        yield from _decoded(call, name, record)
    else:
        yield f'{name} = {take}(given["{name}"], b)'
    if f"{name}_descale" in tensors:
        scales = f'given["{name}_descale"][b, :, None, None]{each_head * (name == "q")}'
        yield f"{name} = {name} * {scales}"
    if f"{name}_page_descale" in tensors:
        yield f'scales = given["{name}_page_descale"][{pages(call)}]'
        each_key = f"repeat_interleave({case.page_size}, 1)[:, : lengths_k[b], None]"
        yield f"{name} = {name} * scales.T.{each_key}"


def _taker(name: str) -> str:
    return "queries" if name == "q" else "keys"


def _decoded(call: Call, name: str, record: Quantised) -> Iterator[str]:
    take, dim = _taker(name), call.problem[name].shape[3]
    width, scaled = packing.code_bytes(record, dim - record.tail), dim - record.tail
    if record.tail:
        yield f'rows = given["{name}"]'
        for target, part, dtype in (
            (name, f":{width}", packing.code_dtype(record)),
            ("scales", f"{width}:{-2 * record.tail}", "torch.float32"),
            ("tail", f"{-2 * record.tail}:", "torch.bfloat16"),
        ):
            yield f"{target} = {take}(rows[..., {part}].contiguous().view({dtype}), b)"
    else:
        yield f'{name} = {take}(given["{name}"], b)'
        yield f"scales = {_blocks(call, name, 'scales', record)}"
    if record.bits == 4:
        yield f"{name} = torch.stack([{name} % 16, {name} // 16], 3).flatten(2)"
        if not record.zero_point:
            yield f"{name} = {name}.new_tensor({[*packing.NIBBLES[record.format]]})[{name}.long()]"
    each_channel = f".repeat_interleave({record.dims}, 2)[..., :{scaled}]" * bool(record.dims)
    if record.has_zero_points:
        yield f"{name} = {name} - {_blocks(call, name, 'zero_points', record)}{each_channel}"
    elif record.zero_point:
        yield f"{name} = {name} - {record.zero_point}"
    yield f"{name} = {name} * scales{each_channel}"
    if record.tail:
        yield f"{name} = torch.cat([{name}, tail], 2)"


def _blocks(call: Call, name: str, kind: str, record: Quantised) -> str:
    """Return an expression for each token's scales or zero points."""
    keyword, tokens = f"{name}_{kind}", record.tokens or 1
    if placed := call.translation.operands.placed.get(keyword):
        each = f".repeat_interleave({tokens}, {placed.storage.token_axis})" * (tokens > 1)
        return f'{_taker(name)}(given["{keyword}"]{each}, b)'
    if record.tokens is None:
        return f'given["{keyword}"][b].double()'
    each, length = f".repeat_interleave({tokens}, 1)" * (tokens > 1), f"lengths_{name[0]}[b]"
    if name != "q" and call.problem.case.cp_world_size > 1:
        return f'among_all(given["{keyword}"][b, :, : own_lengths[b]].double(), b)'
    return f'given["{keyword}"][b].double(){each}[:, : {length.replace("_v", "_k")}]'


def served(call: Call) -> Iterator[str]:
    """Yield the lines that turn Q and the new keys, and that put the new tokens in their slots."""
    case = call.problem.case
    if case.rotary != "none":
        first, second = (_text(x) for x in pairs(case.rotary, case.turned_dim // 2))
        yield "def turned(x, first):"
        yield "    at = (first + torch.arange(x.shape[1], device=device)).clamp_min(0)"
        yield '    cos, sin, y = given["rotary_cos"][at], given["rotary_sin"][at], x.clone()'
        yield f"    y[..., {first}] = x[..., {first}] * cos - x[..., {second}] * sin"
        yield f"    y[..., {second}] = x[..., {second}] * cos + x[..., {first}] * sin"
        yield "    return y"
        yield f"q = turned(q, {0 if case.align == 'top_left' else 'lengths_k[b] - lengths_q[b]'})"
    if case.append:
        yield "old = lengths_k[b] - lengths_q[b]"
        for name in "kv"[: 2 - case.shared_kv]:
            new = f'queries(given["{name}_new"], b)'
            new = f"turned({new}, old)" if name == "k" and case.rotary != "none" else new
            yield f"{name} = torch.cat([{name}[:, : max(old, 0)], {new}[:, max(-old, 0) :]], 1)"


def _text(part: slice) -> str:
    return f"{part.start or ''}:{part.stop}" + f":{part.step}" * bool(part.step)
