"""What the readers of serving libraries share: lists of pages, flat masks and scales."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.adapters.entry_point import Arguments, Operand
from attncheck.reference.errors import Unsupported

TOP_K = "its keys are chosen by top-k indices"
DELTA_RULE = "it computes the delta rule, and only softmax attention is judged"
TOKEN_SCALES = "its cache has a scale for each token"


def operands(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> dict[str, Operand]:
    """For a function that has no backward pass."""
    return {x: Operand(y.detach()) for x, y in {"q": q, "k": k, "v": v, "out": out}.items()}


def is_8_bit(tensor: Tensor) -> bool:
    return tensor.element_size() == 1


def unknown_in_fp8(q: Tensor) -> None:
    if is_8_bit(q):
        raise Unsupported("its arithmetic for an 8-bit Q is not known")


def unknown_in_fp32(q: Tensor) -> None:
    if q.dtype == torch.float32:
        raise Unsupported("its arithmetic in fp32 is not known")


def bound(width: int | None) -> int | None:
    """Return one side of a window, which any negative number leaves open."""
    return None if width is None or width < 0 else width


def both_ways(width: int | None, *, causal: bool) -> dict[str, Any]:
    """Return the settings of a kernel whose one width bounds both sides."""
    return {"causal": causal, "window": (bound(width), None if causal else bound(width))}


def descales(
    found: Mapping[str, Operand], *, are_always_applied: bool, **scales: Tensor | float | None
) -> dict[str, Tensor | None]:
    """Return the descales of the FP8 operands, for a kernel that reads one number of each.

    Servers pass them beside 16-bit operands too.
    """
    tensors: dict[str, Tensor | None] = {}
    for name, scale in scales.items():
        first = scale[(0,) * scale.ndim] if isinstance(scale, Tensor) else scale
        if first is not None and is_8_bit(found[name].source):
            device = found[name].source.device
            tensors[f"{name}_descale"] = torch.as_tensor(first, dtype=torch.float32, device=device)
        elif first is not None and are_always_applied and first != 1:
            raise Unsupported(f"it has a descale for {name}, which is not in FP8")
    return tensors


def table_of(starts: Tensor, counts: Tensor, pages: Tensor) -> Tensor:
    """Return a block table whose rows are runs of `pages`. Their spare entries are not read."""
    longest = max(1, int(counts.max()))
    padded = torch.nn.functional.pad(pages, (0, longest))
    return padded.unfold(0, longest, 1)[starts.to(pages.device).long()]


def unflattened(
    flat: Tensor,
    lengths_q: Tensor,
    lengths_k: Tensor,
    starts: Tensor | None = None,
    unused_keys: Tensor | None = None,
) -> Tensor:
    """Return the mask whose sequences lie end to end. Rows may begin with unused keys."""
    sizes = [*zip(lengths_q.tolist(), lengths_k.tolist(), strict=True)]
    longest = map(max, zip(*sizes, strict=True))
    mask, start = flat.new_zeros(len(sizes), 1, *longest, dtype=torch.bool), 0
    for n, (rows, keys) in enumerate(sizes):
        start = start if starts is None else int(starts[n])
        width = keys + (0 if unused_keys is None else int(unused_keys[n]))
        own = flat.flatten()[start : start + rows * width].view(rows, width)
        mask[n, 0, :rows, :keys], start = own[:, width - keys :] != 0, start + rows * width
    return mask


def unified(given: Arguments) -> tuple[dict[str, Operand], dict[str, Any], dict[str, Any]]:
    """Return the operands, tensors and settings of vLLM's `unified_attention`, or of AITER's."""
    given.ignore("max_seqlen_q", "max_seqlen_k")
    causal, slopes, lengths = map(given.get, ("causal", "alibi_slopes", "seqused_k"))
    if isinstance(causal, Tensor):
        raise Unsupported("each sequence says whether it is causal")
    if slopes is not None and not causal:
        raise Unsupported("its ALiBi has a sign, which shows without a causal mask")
    tensors = {
        "cu_seqlens_q": given.get("cu_seqlens_q")[: len(lengths) + 1],
        "block_table": given.get("block_table")[: len(lengths)],
        "seqlens_k": lengths,
        "alibi_slopes": slopes,
        "sink_logits": given.get("sinks"),
    }
    settings = {"scale": given.get("softmax_scale"), "softcap": given.get("softcap")}
    settings |= both_ways(given.get("window_size")[0], causal=bool(causal))
    return operands(*map(given.get, ("q", "k", "v", "out"))), tensors, settings
