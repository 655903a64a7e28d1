"""FlashInfer's two block-sparse wrappers, on its `fa3` backend.

Neither claims `causal`: the library applies that to the blocks which each row of blocks selects,
as if they were all its keys.
"""

import flashinfer
import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.flashinfer.hopper import FA3, fa3_workspace, hopper_needs

NEEDS = hopper_needs("block_sparse", "variable_blocks")

_SPARSE = {"block_mask": ["random", "sparse"]}
_MOST_HEADS = 16  # in the whole batch, since each takes a plan
_TENSOR_CORE_ROWS = range(4, 2**24)  # smaller blocks go to the decode kernel, whatever the backend


def _suits_the_wrapper(case: attncheck.Case) -> bool:
    """`BlockSparseAttentionWrapper.plan` documents that the keys must fill their blocks."""
    return case.max_k % case.block_keys == 0 and case.batch * case.heads_q <= _MOST_HEADS


@attncheck.kernel(
    **FA3,
    layout="bshd",
    accepts=[{**_SPARSE, "block_rows": _TENSOR_CORE_ROWS}, _suits_the_wrapper],
    compiles_with=["softcap"],
)
def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    softcap: float | None,
    block_mask: Tensor,
    block_shape: tuple[int, int],
) -> tuple[Tensor, Tensor]:
    """Call the wrapper for each head, since it has one mask for all the heads of a call."""
    (batch, rows, heads, dim), group = q.shape, q.shape[2] // k.shape[2]
    out, lse = q.new_empty(q.shape), q.new_empty(batch, heads, rows, dtype=torch.float32)
    sizes = rows, k.shape[1], *block_shape, 1, 1, dim
    dtypes = {"q_data_type": q.dtype, "o_data_type": q.dtype}
    for b, h in torch.ones(batch, heads).nonzero().tolist():
        shown = block_mask[b, h]
        ends = torch.nn.functional.pad(shown.sum(1).cumsum(0), (1, 0)).int()
        blocks = shown.nonzero()[:, 1].int()
        operands = q[b, :, h, None], k[b, :, h // group, None], v[b, :, h // group, None]
        with fa3_workspace(q) as workspace:
            wrapper = flashinfer.BlockSparseAttentionWrapper(workspace, backend="fa3")
            wrapper.plan(ends, blocks, *sizes, logits_soft_cap=softcap, sm_scale=scale, **dtypes)
            head_out, head_lse = wrapper.run(*(x.contiguous() for x in operands), return_lse=True)
        out[b, :, h], lse[b, h] = head_out[:, 0], head_lse[:, 0]
    return out, lse


# The wrapper has a mask for each KV head, where a case has one for each query head.
@attncheck.kernel(**FA3, gqa=False, accepts=_SPARSE, compiles_with=["softcap"])
def variable_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    softcap: float | None,
    block_mask: Tensor,
    block_shape: tuple[int, int],
) -> tuple[Tensor, Tensor]:
    """Give the wrapper the heads of all sequences as those of one."""
    batch, heads = q.shape[:2]
    q, k, v, block_mask = (each.flatten(0, 1) for each in (q, k, v, block_mask))
    sizes = _block_sizes(q, block_shape[0]), _block_sizes(k, block_shape[1])
    options = {"logits_soft_cap": softcap, "sm_scale": scale, "q_data_type": q.dtype}
    with fa3_workspace(q) as workspace:
        wrapper = flashinfer.VariableBlockSparseAttentionWrapper(workspace, backend="fa3")
        wrapper.plan(block_mask, *sizes, len(q), len(k), q.shape[2], **options)
        out, lse = wrapper.run(q, k, v, return_lse=True)
    return out.unflatten(0, (batch, heads)), lse.unflatten(0, (batch, heads))


def _block_sizes(operand: Tensor, size: int) -> Tensor:
    """Return the tokens in each block of each head. The last block may be short."""
    heads, tokens = operand.shape[:2]
    left = torch.arange(tokens, 0, -size, dtype=torch.int32, device=operand.device)
    return left.clamp(max=size).repeat(heads, 1)
