"""Faults that touch memory which is not theirs, or leave their own unwritten.

Most give the right values for as long as that memory holds finite numbers, or zeros.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.kernels.faults import dense, memory
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import TILE, Call, Results, Window, attend, band, round_up

CLASS = "unused memory read, output not written"


@planted(CLASS, gradients=[])
def page_tail_leaks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """V's last page is loaded whole, and its tail is multiplied by weights of 0."""
    table = block_table * memory.pages_in_use(k, block_table, seqlens_k)
    whole_pages = seqlens_k + -seqlens_k % k.shape[1]
    k = memory.up_to(memory.from_pages(k[table]), seqlens_k)
    v = memory.up_to(memory.from_pages(v[table]), whole_pages)
    return dense.forward(Call(q, k, v, scale, band(q, k, causal, window, seqlens_k)))


@planted(CLASS, gradients=[])
def unreferenced_page_leaks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """Past a sequence's last page, V is loaded from page 0 and multiplied by weights of 0."""
    in_use = memory.pages_in_use(k, block_table, seqlens_k)
    table, page = block_table * in_use, k.shape[1]
    k, v = memory.from_pages(k[table]), memory.from_pages(v[table])
    beyond = ~in_use.repeat_interleave(page, 1)[:, None, :, None]
    k, v = memory.up_to(k, seqlens_k), torch.where(beyond, v, memory.up_to(v, seqlens_k))
    return dense.forward(Call(q, k, v, scale, band(q, k, causal, window, seqlens_k)))


@planted(CLASS)
def padding_leaks_into_dq(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, seqlens_k: Tensor
) -> Results:
    """The pass for dQ loads K's last tile whole, and multiplies its padding by a dS of 0."""
    whole_tiles = memory.up_to(k.detach(), seqlens_k + -seqlens_k % TILE)
    visible = band(q, k, causal, lengths_k=seqlens_k)
    call = Call(q, memory.up_to(k, seqlens_k), memory.up_to(v, seqlens_k), scale, visible)
    return attend(call, backward=dense.with_dq_from(lambda call: call.replace(k=whole_tiles)))


@planted(CLASS, head_dims=dense.EVERY_EIGHTH_DIM)
def reads_past_row_end(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """The head dim is padded to a multiple of 32 with zeros in Q, but with what follows in K."""

    def forward(call: Call) -> Results:
        width = round_up(q.shape[3], 32)
        keys = memory.read(k, memory.offsets(k, (*k.shape[:3], width)))
        return dense.forward(call.replace(q=pad(q, (0, width - q.shape[3])), k=keys))

    return attend(Call(q, k, v, scale, band(q, k, causal)), forward=forward)


@planted(CLASS)
def reads_past_sink_logits(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, sink_logits: Tensor | None
) -> Results:
    """Sink logits are loaded four at a time, and a head picks its own with factors of 0 and 1."""
    if sink_logits is not None:
        heads = len(sink_logits)
        loaded = memory.read(sink_logits, memory.offsets(sink_logits, (round_up(heads, 4),)))
        sink_logits = sink_logits + (loaded.view(-1, 4) * 0).sum(1).repeat_interleave(4)[:heads]
    return dense.attend_tiled(q, k, v, scale=scale, causal=causal, sink_logits=sink_logits)


@planted(CLASS, "Composable Kernel", gradients=[])
def varlen_sink_logits_out_of_bounds(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    sink_logits: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
) -> Results:
    """Sink logits are indexed by sequence and head, so later sequences read past their end."""
    packed = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    attention = partial(dense.attend_tiled, q, k, v, scale=scale, causal=causal, **packed)
    out, lse = attention()
    if sink_logits is None:
        return out, lse
    tokens = torch.arange(len(q), device=q.device)
    sequence = torch.bucketize(tokens, cu_seqlens_q[1:], right=True)
    sinks = memory.read(sink_logits, memory.offsets(sink_logits)[:, None] + sequence * q.shape[1])
    first = attention(sink_logits=sink_logits)
    later = (out * (lse - sinks).sigmoid().T[..., None]).to(q.dtype), lse.logaddexp(sinks)
    is_first = sequence == 0
    return first[0].where(is_first[:, None, None], later[0]), first[1].where(is_first, later[1])


def _stored(values: Tensor, written: Tensor, dtype: torch.dtype) -> Tensor:
    """Return new memory in which only the rows that are `written` get their values."""
    result = torch.empty(values.shape, dtype=dtype, device=values.device)
    result[:, :, written] = values[:, :, written].to(dtype)
    return result


def _by_tile(flags: Tensor) -> Tensor:
    """Return flags that are True throughout each tile in which any given flag is."""
    tiles = pad(flags, (0, -len(flags) % TILE)).view(-1, TILE)
    return tiles.any(1).repeat_interleave(TILE)[: len(flags)]


@planted(CLASS)
def empty_rows_unwritten(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """A tile of queries that sees no key returns before it stores its zeros."""

    def forward(call: Call) -> Results:
        out, lse = dense.forward(call)
        return _stored(out, _by_tile(call.visible.any(1)), q.dtype), lse

    return attend(Call(q, k, v, scale, band(q, k, causal, window)), forward=forward)


@planted(CLASS)
def unseen_keys_unwritten(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """A tile of keys that no query sees returns before it stores its zeros in dK and dV."""

    def backward(call: Call, saved: dense.Saved) -> dense.Gradients:
        dq, dk, dv = dense.backward(call, saved)
        seen = _by_tile(call.visible.any(0))
        return dq, _stored(dk, seen, k.dtype), _stored(dv, seen, v.dtype)

    return attend(Call(q, k, v, scale, band(q, k, causal, window)), backward=backward)


@planted(CLASS, "FlashInfer on ROCm", gradients=[])
def lse_not_written_back(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """With GQA, the LSE of a last, partial tile of queries is stored only if it is the first."""
    out, lse = dense.forward(Call(q, k, v, scale, band(q, k, causal, window)))
    if q.shape[1] > k.shape[1]:
        written = torch.arange(q.shape[2], device=q.device) < max(q.shape[2] // TILE, 1) * TILE
        lse = _stored(lse, written, lse.dtype)
    return out, lse


@planted(CLASS)
def masks_bias_in_place(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    softcap: float | None,
    bias: Tensor | None,
) -> Results:
    """A bias of full size has the causal mask written into it."""
    if causal and bias is not None and bias.shape[2:] == (q.shape[2], k.shape[2]):
        hidden = ~band(q, k, causal).expand_as(bias)
        if 0 not in bias.stride()[2:]:
            memory.write(bias, memory.offsets(bias)[hidden], -torch.inf)
    return dense.attend_tiled(q, k, v, scale=scale, causal=causal, softcap=softcap, bias=bias)


@planted(CLASS, gradients=[])
def clears_page_tails(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """The tail of V's last page is cleared in the pool, where another request may be writing."""
    results = dense.attend_tiled(
        q, k, v, scale=scale, causal=causal, block_table=block_table, seqlens_k=seqlens_k
    )
    page = v.shape[1]
    slots = torch.arange(block_table.shape[1] * page, device=v.device).view(-1, page)
    in_use = memory.pages_in_use(v, block_table, seqlens_k)
    batch, entry, row = (in_use[..., None] & (slots >= seqlens_k[:, None, None])).nonzero().T
    starts = block_table[batch, entry].long() * v.stride(0) + row * v.stride(1)
    memory.write(v, starts[:, None, None] + memory.offsets(v[0, 0]), 0)
    return results


@planted(CLASS)
def writes_beside_query(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """To fill a tile of 16, a short Q's last head is padded in place with rows of zeros."""
    results = attend(Call(q, k, v, scale, band(q, k, causal, window)))
    if q.shape[2] < 16:
        last_head = q[-1, -1]
        at = memory.offsets(last_head, (16, q.shape[3]))[q.shape[2] :]
        memory.write(last_head, at[at > memory.offsets(last_head).max()], 0)
    return results


@planted(CLASS)
def writes_past_output(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """Rows are stored in pairs, so an odd Sq puts one row past the end of the output."""

    def forward(call: Call) -> Results:
        values, lse = dense.forward(call)
        out = torch.empty(values.shape, dtype=q.dtype, device=q.device).copy_(values)
        if q.shape[2] % 2:  # the spare row of every other head is overwritten by the next head
            memory.write(out, out.numel() + torch.arange(out.shape[3], device=q.device), 0)
        return out, lse

    return attend(Call(q, k, v, scale, band(q, k, causal, window)), forward=forward)
