"""Launching the kernels, as one differentiable torch function."""

import contextvars
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.kernels.triton import backward, forward
from attncheck.kernels.triton.arguments import (
    Call,
    Matrix,
    Sizes,
    matrix,
    operand,
    seal,
    vector_length,
    vectorised,
)
from attncheck.kernels.triton.checks import require
from attncheck.kernels.triton.variants import MAX_BACKWARD_DIM, MAX_LENGTH, Needs, Variant, choose
from attncheck.reference.errors import Unsupported

# Left to itself, a call is split until it has this many programs for each multiprocessor, as
# long as each split keeps this many keys.
_PROGRAMS_PER_PROCESSOR = 2
_LEAST_KEYS_IN_A_SPLIT = 512

# Triton's own lookup inspects every argument, which takes as long as a short kernel runs. Ours
# are sealed and aligned, so nothing but this key can tell two compilations apart.
_COMPILED: dict[tuple[Any, ...], Any] = {}


class Plan(NamedTuple):
    """A checked call."""

    call: Call
    sizes: Sizes  # not yet sealed; `splits` is 0 if it is left to us
    needs: Needs
    batch: int
    processors: int
    has_gaps: bool  # some rows of the results may belong to no sequence
    has_written: bool  # Q was turned, or tokens were appended


class Attention(torch.autograd.Function):
    """The tensors are those in the plan. They are passed beside it for autograd to see."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sink_logits: Tensor | None,
        plan: Plan,
    ) -> tuple[Tensor, Tensor]:
        out, lse = _forward(plan, q)
        ctx.set_materialize_grads(False)
        if any(ctx.needs_input_grad):
            # Autograd holds every tensor, so that it can free them and notice if one is changed.
            tensors = plan.call.tensors()
            ctx.save_for_backward(bias, sink_logits, out, lse, *tensors.values())
            ctx.plan = plan._replace(call=plan.call.with_tensors(dict.fromkeys(tensors)))
            ctx.fields = tuple(tensors)
        return _trimmed(out, plan.needs.value_dim), lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if dout is None and dlse is None:
            return (None,) * 6
        bias, sink_logits, out, lse, *saved = ctx.saved_tensors
        plan: Plan = ctx.plan
        needs, sizes = plan.needs, plan.sizes
        if plan.has_written or needs.token_scales:
            raise Unsupported("append, RoPE and scales by token are forward only")
        if needs.paged or needs.eight_bits or sizes.topk or needs.width > MAX_BACKWARD_DIM:
            raise Unsupported("paging, FP8, top-k and dims over 256 are forward only")
        call = plan.call.with_tensors(dict(zip(ctx.fields, saved, strict=True)))
        q, k, v = call.q.pointer, call.k.pointer, call.v.pointer
        new = torch.zeros if plan.has_gaps else torch.empty
        dq, dk, dv = (new(each.shape, dtype=q.dtype, device=q.device) for each in (q, k, v))
        padded = sizes.max_q + -sizes.max_q % backward.STATISTICS_TILE.value
        dscores = statistics = lse.new_zeros(plan.batch, q.shape[1], 2, padded)
        if wants_dbias := ctx.needs_input_grad[3]:
            dscores = lse.new_zeros(plan.batch, q.shape[1], sizes.max_q, sizes.max_k)
        gradients = backward.Gradients(
            out=operand(out),
            dout=operand(torch.zeros_like(out) if dout is None else vectorised(dout)),
            lse=_per_query(lse),
            dlse=_per_query(
                lse if dlse is None else dlse.clone(memory_format=torch.contiguous_format)
            ),
            has_dlse=float(dlse is not None),
            statistics=statistics,
            dq=operand(dq),
            dk=operand(dk),
            dv=operand(dv),
            dscores=matrix(dscores),
            wants_dscores=float(wants_dbias),
        )
        heads = plan.batch * sizes.heads_kv
        arguments = (call, sealed(sizes._replace(splits=1)), gradients)
        variant = choose(needs, "dq")
        run(backward.along_keys, heads * -(-needs.rows // variant.rows), arguments, variant)
        variant = choose(needs, "dkdv")
        run(backward.along_queries, heads * -(-sizes.max_k // variant.keys), arguments, variant)

        dbias = dscores.sum_to_size(bias.shape) if wants_dbias else None
        dsink = None
        if ctx.needs_input_grad[4]:
            # LSE is at least the sink logit, except in padding, where delta is 0.
            weights = (sink_logits[:, None] - statistics[:, :, 0]).clamp_max(0).exp()
            dsink = -(weights * statistics[:, :, 1]).sum((0, 2))
        return dq, dk, dv, dbias, dsink, None


def _forward(plan: Plan, q: Tensor) -> tuple[Tensor, Tensor]:
    needs, sizes = plan.needs, plan.sizes
    new = torch.zeros if plan.has_gaps else torch.empty
    like = q.new_empty(0, dtype=torch.bfloat16) if q.element_size() == 1 else q
    padded_dim = needs.value_dim + -needs.value_dim % vector_length(like)
    out = new((*q.shape[:-1], padded_dim), dtype=like.dtype, device=q.device)
    per_query = q.shape[:-1] if q.dim() == 4 else (q.shape[1], q.shape[0])
    lse = new(per_query, dtype=torch.float32, device=q.device)

    variant = choose(needs, "forward")
    if sizes.topk:
        sizes = sizes._replace(rows_per_token=sizes.group + -sizes.group % variant.rows)
    rows = sizes.max_q * sizes.rows_per_token
    require(max(rows, sizes.max_k) < MAX_LENGTH, "a sequence is too long")
    programs = plan.batch * sizes.heads_kv * -(-rows // variant.rows)
    keys = sizes.topk or sizes.max_k
    wanted = _PROGRAMS_PER_PROCESSOR * plan.processors // max(programs, 1)
    splits = sizes.splits or min(wanted, keys // _LEAST_KEYS_IN_A_SPLIT)
    splits = max(1, min(splits, -(-keys // variant.keys)))
    partials = lse
    if splits > 1:
        partials = lse.new_empty(programs * splits, variant.rows, variant.dim + 2)
    results = (sealed(sizes._replace(splits=splits)), operand(out), _per_query(lse), partials)
    run(forward.attend, programs * splits, (plan.call, *results), variant)
    if splits > 1:
        # Merging reads neither Q, K nor V, nor has it a form, so one variant serves them all.
        call = plan.call.with_tensors(dict.fromkeys("qkv", out))
        plain = Variant(rows=variant.rows, keys=0, warps=8, stages=1, dim=variant.dim)
        run(forward.merge_splits, programs, (call, *results), plain)
    return out, lse


def run(kernel: Any, programs: int, arguments: tuple[Any, ...], variant: Variant) -> None:
    """Launch the programs on a grid of one axis, because the other two axes end at 65,535."""
    if programs:  # a context of its own leaves the caller's allocator as it was
        contextvars.copy_context().run(_launch, kernel, (programs, 1, 1), arguments, variant)


def _launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], variant: Variant
) -> None:
    triton.set_allocator(_scratch)  # tensor descriptors are built in global memory
    key = key_of(kernel, arguments, variant)
    if compiled := _COMPILED.get(key):
        compiled[grid](*arguments, constants(variant))
    else:
        options = {"num_warps": variant.warps, "num_stages": variant.stages}
        compiled = kernel[grid](*arguments, constants(variant), **options)
        if not torch.version.hip:  # there, Triton also tells tensors under 2 GiB from the rest
            _COMPILED[key] = compiled


def key_of(kernel: Any, arguments: tuple[Any, ...], variant: Variant) -> tuple[Any, ...]:
    """Return all that a launch's compilation depends on."""
    return kernel.__name__, variant, arguments[0].dtypes(), arguments[0].pages.device


@functools.cache
def constants(variant: Variant) -> Variant:
    return Variant(*map(tl.constexpr, variant))


def _scratch(size: int, alignment: int, stream: int | None) -> Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


@functools.lru_cache(1024)
def sealed(sizes: Sizes) -> Sizes:
    return Sizes(*(seal(int(each)) for each in sizes))


def _per_query(tensor: Tensor) -> Matrix:
    """Describe LSE, whose rows are contiguous, as a `Matrix`. The packed form has no batch axis."""
    return matrix(tensor if tensor.dim() == 3 else tensor[None])


def _trimmed(out: Tensor, dim: int) -> Tensor:
    return out if out.shape[-1] == dim else out[..., :dim].contiguous()
