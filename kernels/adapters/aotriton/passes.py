"""The forward and backward passes, with the arguments and grids of AOTriton's `v3src/flash/`."""

from typing import Any

import torch
import triton
from torch import Tensor

from attncheck.kernels.adapters.aotriton.launching import KERNELS, launch
from attncheck.kernels.adapters.checkout import INTERPRETED
from attncheck.kernels.adapters.rocm_triton import ARCHITECTURE, multiprocessors

# From 0.12b there are value dims, padded and strided sequences, and a packed LSE for packed ones.
HAS_STRIDED = "seq_strides_q" in KERNELS.attn_fwd.arg_names
_HAS_DIES = "NUM_XCDS" in KERNELS.attn_fwd.arg_names and ARCHITECTURE in ("gfx942", "gfx950")
_BUILT_DIMS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 512)
_SAVED = ("q", "k", "v", "b", "out", "l")
_NEVER_BUILT = (
    *("q_descale", "k_descale", "p_scale", "p_descale", "v_descale", "encoded_softmax"),
    *("return_encoded_softmax", "use_alibi", "int8", "int8_kv", "use_p_scale"),
)


class Passes(torch.autograd.Function):
    """Tensors are (batch, heads, tokens, dim), with a batch of 1 if the sequences are packed."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, given: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        values = ctx.values = _settings(q, k, v, bias, given["seed"]) | given
        rows = (
            (*q.shape[:3],) if HAS_STRIDED else (given["batch"], q.shape[1], given["max_seqlen_q"])
        )
        out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(rows, dtype=torch.float32)
        if given["num_seqlens"] > 0:  # tokens come first in memory
            out = out.view(1, q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        b = q.new_empty(0) if bias is None else bias
        tiles = triton.cdiv(values["max_seqlen_q"], values["block_m"])
        grid = _grid(tiles, q.shape[1], values["batch"])
        if values["causal_type"] and not values["num_seqlens"]:  # a persistent kernel
            grid = min(2 * values["num_cu"], tiles * q.shape[1] * values["batch"]), 1, 1
        own = {
            "persistent_type": 2 * bool(values["causal_type"]),
            "persistent_atomic_counter": q.new_zeros(1, dtype=torch.int32),
        }
        tensors = q, k, v, b, out, lse
        launch(KERNELS.attn_fwd, grid, values | own | dict(zip(_SAVED, tensors, strict=True)))
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, b, _out, lse = saved = ctx.saved_tensors
        dq, dk, dv = (each.new_empty(each.shape) for each in (q, k, v))
        db = b.new_empty(b.shape if ctx.needs_input_grad[3] else 0)
        values = ctx.values | dict(zip(_SAVED, saved, strict=True))
        values |= {"dq": dq, "dk": dk, "dv": dv, "db": db}
        values["do"] = dout if dout.stride(3) == 1 else dout.contiguous()
        queries, keys, batch = (values[x] for x in ("max_seqlen_q", "max_seqlen_k", "batch"))
        key_tiles = triton.cdiv(keys, values["block_n"])
        if values["is_fused"]:
            tiles = key_tiles + triton.cdiv(queries, values["block_n"]) * (q.shape[1] // k.shape[1])
            launch(KERNELS.bwd_kernel_fuse, (tiles, k.shape[1], batch), values)
        else:
            values["d"] = values["delta"] = torch.empty_like(lse)
            tiles = triton.cdiv(queries, values["block_m"])
            is_packed = values["num_seqlens"] > 0
            first = KERNELS.bwd_preprocess_varlen if is_packed else KERNELS.bwd_preprocess
            launch(first, (tiles, q.shape[1], batch), values | {"seqlen_q": queries})
            launch(KERNELS.bwd_kernel_dk_dv, _grid(key_tiles, k.shape[1], batch), values)
            launch(KERNELS.bwd_kernel_dq, _grid(tiles, q.shape[1], batch), values)
        return dq, dk, dv, db if ctx.needs_input_grad[3] else None, None


def _grid(tiles: int, heads: int, batch: int) -> tuple[int, int, int]:
    return (heads, tiles, batch) if _HAS_DIES else (tiles, heads, batch)


def _settings(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, seed: int) -> dict[str, Any]:
    dims = q.shape[3], v.shape[3]
    width = next(each for each in _BUILT_DIMS if each >= max(dims))
    # The library takes tiles from its tuning database. These are among those that it tunes over.
    tile = (32, 16) if width > 128 or q.dtype == torch.float32 else (64, 32)
    tile = (128, 64) if INTERPRETED else tile  # whose time goes by the number of tiles
    tables = ("cu_seqlens_q", "cu_seqlens_k", "seq_strides_q", "seq_strides_k")
    generator = torch.tensor([[seed, 0], [0, 0]], dtype=torch.uint64, device=q.device)
    return {
        **dict.fromkeys(_NEVER_BUILT),
        **dict.fromkeys(tables, q.new_empty(0, dtype=torch.int32)),
        **dict.fromkeys(("philox_seed_output", "philox_offset_output"), generator.new_empty(0)),
        **dict.fromkeys(("head_dim", "hdim_qk"), dims[0]),
        **dict.fromkeys(("block_dmodel", "d_head"), width),
        "hdim_vo": dims[1],
        "padded_head": dims != (width, width),
        "num_head_q": q.shape[1],
        "num_head_k": k.shape[1],
        "a": q.new_empty(0),
        "bias_type": int(bias is not None),
        "philox_seed_ptr": generator[0],
        "philox_offset1": generator[1],
        "philox_offset2": 0,
        "num_cu": multiprocessors(),
        "num_xcds": 8 if _HAS_DIES else 1,
        "grid_cu_multip": 2,
        "block_m": tile[0],
        "block_n": tile[1],
        "pre_load_v": False,
    }
