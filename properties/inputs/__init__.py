"""From a case to its tensors. A stored case keeps these bits, so nothing here may change."""

import torch
from torch import Tensor

from attncheck.properties.inputs import recipes
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.case import Case
from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem, in_use, per_token


def build(case: Case, device: torch.device) -> Problem:
    """Every input but the dropout mask, which is the kernel's to choose."""
    noise = Noise(case.seed, device)
    stored: dict[str, Tensor] = {}
    descales: dict[str, Tensor] = {}
    for name, values in zip("qkv", recipes.operands(case, noise), strict=True):
        if name == "v" and case.shared_kv:
            stored["v"] = stored["k"][..., : case.value_dim]
            if "k" in descales:
                descales["v"] = descales["k"]
            continue
        layout = getattr(case, f"layout_{name}")
        values, number_format = _broadcast(values, layout), case.format_of(name)
        if number_format != case.dtype:
            descales[name] = _descale(case, name, values, noise)
            # The stored numbers of a broadcast operand are equal, though its descales differ.
            scale = per_token(descales[name], values, case.page_size).double()
            values = _broadcast(values / scale, layout)
        stored[name] = _round(values, number_format)

    dout = None
    if case.has_gradients:
        values = noise.normal("dout", (case.batch, case.heads_q, case.max_q, case.value_dim))
        values = _broadcast(values, case.layout_do) * in_use(case.lengths_q, device)
        dout = _round(values, case.dtype)
        if case.is_sampled:
            is_checked = torch.zeros((case.max_q, 1), dtype=torch.bool, device=device)
            is_checked[sampled_rows(case), :] = True
            dout = torch.where(is_checked, dout, 0)
    return Problem(
        case=case,
        q=stored["q"],
        k=stored["k"],
        v=stored["v"],
        dout=dout,
        descales=descales,
        mask=None if case.mask in ("none", "topk") else _mask(case, noise),
        topk_indices=_topk_indices(case, noise) if case.mask == "topk" else None,
        bias=None if case.bias == "none" else _bias(case, noise),
        alibi_slopes=_alibi_slopes(case.heads_q).to(device) if case.alibi else None,
        sink_logits=_sink_logits(case, noise) if case.sink_logits else None,
    )


def _round(values: Tensor, number_format: str) -> Tensor:
    """By way of float32, as some devices go anyway, and never past the largest number."""
    target = FORMATS[number_format]
    return values.clamp(-target.largest, target.largest).float().to(target.dtype)


def _broadcast(values: Tensor, layout: str) -> Tensor:
    axis = {"broadcast_batch": 0, "broadcast_heads": 1}.get(layout)
    return values if axis is None else values.narrow(axis, 0, 1).expand_as(values)


def _descale(case: Case, name: str, values: Tensor, noise: Noise) -> Tensor:
    """Near the usual amax / largest, and distinct: a wrong or missing descale must show."""
    peaks = values.abs().amax(3).reshape(case.batch, case.heads_kv, -1)
    if case.fp8_scale == "page" and name != "q":
        peaks = torch.nn.functional.pad(peaks, (0, -case.max_k % case.page_size))
        peaks = peaks.view(case.batch, case.heads_kv, -1, case.page_size).amax(3)
    elif case.fp8_scale == "tensor":
        peaks = peaks.amax().view(1, 1, 1)
    else:
        peaks = peaks.amax(2, keepdim=True)
    headroom = 1 + 3 * noise.uniform(f"{name} descale", peaks.shape)
    descale = torch.where(peaks > 0, peaks, 1) * headroom * (1 / FORMATS[case.fp8].largest)
    return descale.float().expand(case.batch, case.heads_kv, -1).contiguous()


def _mask(case: Case, noise: Noise) -> Tensor:
    batch, heads, rows, keys = shape = case.shape_of(case.mask_dims)
    i, j = noise.positions(rows), noise.positions(keys)
    if case.mask == "random":
        return noise.chance("mask", shape, (0.5, 0.9, 0.1)[noise.pick("density", 3)])
    if case.mask == "block":
        size = (16, 32, 64, 128)[noise.pick("block", 4)]
        while size > 1 and 2 * size > max(rows, keys):
            size //= 2
        blocks = noise.chance("mask", (batch, heads, -(-rows // size), -(-keys // size)), 0.6)
        return blocks[:, :, i // size][:, :, :, j // size]
    length = max(rows, keys)
    documents = noise.chance("mask", (batch, heads, length), min(0.5, 3 / length)).cumsum(2)
    return documents[:, :, i * length // rows, None] == documents[:, :, None, j * length // keys]


def _topk_indices(case: Case, noise: Noise) -> Tensor:
    """One key from each of `topk` stretches, so that none repeats, starting from any stretch."""
    shape = (case.batch, case.heads_kv, case.max_q, case.topk)
    lengths = torch.tensor(case.lengths_k, device=noise.device).view(-1, 1, 1, 1)
    turn = noise.integers("topk order", (*shape[:3], 1))
    stretch = (noise.positions(case.topk) + turn) % case.topk
    start = stretch * lengths // case.topk
    width = (stretch + 1) * lengths // case.topk - start
    chosen = start + noise.integers("topk", shape) % width.clamp_min(1)
    return torch.where(width > 0, chosen, -1).int()


def _bias(case: Case, noise: Noise) -> Tensor:
    shape, number_format = case.shape_of(case.bias_dims), case.format_of("bias")
    bias = _round(noise.normal("bias", shape) * (16 if case.bias == "large" else 1), number_format)
    fills = {"fill": -1e4, "lowest": -FORMATS[number_format].largest, "neg_inf": -torch.inf}
    if case.bias in fills:
        bias = bias.masked_fill(noise.chance("fill", shape, 0.3), fills[case.bias])
    return bias


def _alibi_slopes(heads: int) -> Tensor:
    """From 1/2 down to 1/256 as in the ALiBi paper, with straight lines between powers of 2."""
    steps = (divmod(8 * (head + 1), heads) for head in range(heads))
    slopes = [(1 - part / heads / 2) / (1 << whole) for whole, part in steps]
    return torch.tensor(slopes, dtype=torch.float32)


def _sink_logits(case: Case, noise: Noise) -> Tensor:
    """Large enough to take real weight from the keys."""
    return (2 + 2 * noise.normal("sink logits", (case.heads_q,))).float()
