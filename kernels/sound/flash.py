"""FlashAttention's two passes, with each rounding left to a recipe."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Results = tuple[Tensor, Tensor]  # out and LSE
Product = Callable[[Tensor, Tensor], Tensor]


def nearest(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Where a kernel departs from FlashAttention's arithmetic."""

    narrow: Callable[[Tensor, torch.dtype], Tensor] = nearest  # on every load and store
    over_dim: Product = torch.matmul  # for the products that add along the head dim
    over_tokens: Product = torch.matmul
    rounded_sum: bool = False
    largest_weight: float = 1.0  # the running maximum moves only when a weight would exceed this
    tile: int = 128


@dataclass(frozen=True)
class _Problem:
    recipe: Recipe
    dtype: torch.dtype
    scale: float
    visible: Tensor
    softcap: float | None
    dropout: Tensor | None
    num_splits: int

    def rounded(self, values: Tensor) -> Tensor:
        return self.recipe.narrow(values, self.dtype).float()

    def load(self, operand: Tensor, heads: int) -> Tensor:
        return self.rounded(operand).repeat_interleave(heads // operand.shape[1], 1).contiguous()

    def scores(self, q: Tensor, k: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | float]:
        """Return the scores, -inf where hidden, and their derivative by `q·k`."""
        scores = self.recipe.over_dim(q, k.mT) * self.scale
        slope: Tensor | float = self.scale
        if self.softcap is not None:
            capped = (scores / self.softcap).tanh()
            scores, slope = capped * self.softcap, (1 - capped.square()) * self.scale
        if bias is not None:
            scores = scores + bias
        return scores.where(self.visible, -torch.inf), slope

    def dropped(self, weights: Tensor, keys: slice = slice(None)) -> Tensor:
        return weights if self.dropout is None else weights * self.dropout[..., keys]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    visible: Tensor,
    recipe: Recipe | None = None,
    *,
    softcap: float | None = None,
    bias: Tensor | None = None,
    dropout: Tensor | None = None,
    num_splits: int = 1,
) -> Results:
    """Return the output and LSE, with the roundings of the recipe.

    `dropout` is the mask divided by 1 - p. The results of splits wait in the input dtype.
    """
    problem = _Problem(recipe or Recipe(), q.dtype, scale, visible, softcap, dropout, num_splits)
    results: Results = _Passes.apply(q, k, v, bias, problem)  # type: ignore[no-untyped-call]
    return results


def _finite(top: Tensor) -> Tensor:
    """Return `top` with 0 for -inf, so that subtracting it gives an empty row weights of 0."""
    return top.where(top > -torch.inf, 0)


def _one_split(
    problem: _Problem, scores: Tensor, v: Tensor, keys: range
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalised output, the maximum, and the sum of weights relative to it."""
    recipe = problem.recipe
    top = torch.full_like(scores[..., :1], -torch.inf)
    total, out = torch.zeros_like(top), v.new_zeros((*scores.shape[:3], v.shape[3]))
    for start in keys[:: recipe.tile]:
        tile = slice(start, min(start + recipe.tile, keys.stop))
        highest = scores[..., tile].amax(3, keepdim=True)
        new_top = highest.where(highest - top > math.log(recipe.largest_weight), top)
        decay = (top - _finite(new_top)).exp()
        weights = (scores[..., tile] - _finite(new_top)).exp()
        rounded = problem.rounded(weights)
        total = total * decay + (rounded if recipe.rounded_sum else weights).sum(3, keepdim=True)
        out = out * decay + recipe.over_tokens(problem.dropped(rounded, tile), v[:, :, tile])
        top = new_top
    return out / total.where(total > 0, 1), top, total


def _forward(problem: _Problem, scores: Tensor, v: Tensor) -> Results:
    keys = range(v.shape[2])
    size = -(-len(keys) // problem.num_splits)
    splits = [_one_split(problem, scores, v, keys[start : start + size]) for start in keys[::size]]
    out, top, total = splits[0]
    if len(splits) > 1:
        outs, tops, totals = (torch.stack(each) for each in zip(*splits, strict=True))
        top = tops.amax(0)
        shares = totals * (tops - _finite(top)).exp()
        total = shares.sum(0)
        out = (problem.rounded(outs) * shares).sum(0) / total.where(total > 0, 1)
    return problem.recipe.narrow(out, problem.dtype), (top + total.log())[..., 0]


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, problem: _Problem
    ) -> Results:
        queries, keys, values = (problem.load(each, q.shape[1]) for each in (q, k, v))
        out, lse = _forward(problem, problem.scores(queries, keys, bias)[0], values)
        ctx.save_for_backward(q, k, v, bias, out, lse)
        ctx.problem = problem
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, _dlse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, out, lse = ctx.saved_tensors
        problem: _Problem = ctx.problem
        recipe, heads_kv = problem.recipe, k.shape[1]
        q, k, v, dout = (problem.load(each, out.shape[1]) for each in (q, k, v, dout))

        scores, slope = problem.scores(q, k, bias)
        weights = (scores - _finite(lse)[..., None]).exp()
        dweights = problem.dropped(recipe.over_dim(dout, v.mT))
        dscores = weights * (dweights - (dout * out.float()).sum(3, keepdim=True))
        dproducts = problem.rounded(dscores) * slope

        dq = recipe.over_tokens(dproducts, k)
        dk = recipe.over_tokens(dproducts.mT, q)
        dv = recipe.over_tokens(problem.dropped(problem.rounded(weights)).mT, dout)
        dk, dv = (each.unflatten(1, (heads_kv, -1)).sum(2) for each in (dk, dv))
        dbias = None
        if ctx.needs_input_grad[3]:
            dbias = recipe.narrow(dscores.sum_to_size(bias.shape), bias.dtype)
        return *(recipe.narrow(each, problem.dtype) for each in (dq, dk, dv)), dbias, None
