"""The forward and backward passes. Both keep one tile of scores at a time, in float32."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.tiled.scores import Options, Scores, by_group, index, spans, times

# Weights lie in [0, 1]. Raising them before they are rounded uses more of FP8's range.
FP8_WEIGHT_SCALE = 128


class OnlineSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sink_logits: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return out, LSE and each row's largest score."""
        scores = Scores(q, k, bias, options)
        length_q, length_k = q.shape[2], k.shape[2]
        split = -(-length_k // options.num_splits)
        out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=options.out_dtype)
        lse, largest = q.new_empty((*q.shape[:3], 1)), q.new_full((*q.shape[:3], 1), -torch.inf)
        for rows in spans(0, length_q, 0 if options.batch_invariant else length_q):
            # The sink is a key with no value. It starts the merge, so it counts once.
            whole = Partial.empty(out[:, :, rows])
            if sink_logits is not None:
                whole.top = whole.top.maximum(sink_logits[:, None, None])
                whole.total = whole.total + 1
            for start in range(0, length_k, split):
                part = Partial.empty(out[:, :, rows])
                for keys in scores.key_tiles(rows, start, min(start + split, length_k)):
                    tile = scores.tile(rows, keys)
                    weights = (tile.scores - part.raise_top(tile.scores.amax(3, True))).exp()
                    part.total += options.total(weights)
                    weights = _round(weights, options.weights_dtype) * tile.dropout
                    part.values += options.times(weights, v[:, :, keys])
                largest[:, :, rows] = largest[:, :, rows].maximum(part.top)
                whole.merge(part)
            out[:, :, rows] = whole.values / whole.total.clamp_min(1)  # under 1 only when 0
            lse[:, :, rows] = whole.top + whole.total.log()
        # The options' tensors are saved too, so that autograd notices if one is changed.
        watched = (each for each in vars(options).values() if isinstance(each, Tensor))
        ctx.save_for_backward(q, k, v, bias, sink_logits, out, lse, *watched)
        ctx.options = options
        ctx.mark_non_differentiable(largest)
        return out, lse, largest

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sink_logits, out, lse, *_ = ctx.saved_tensors
        options: Options = ctx.options
        scores = Scores(q, k, bias, options)
        heads_kv, length_q = k.shape[1], q.shape[2]
        in_use = torch.arange(length_q, device=q.device) < options.lengths_q[:, None]
        dout = torch.where(in_use[:, None, :, None], dout.float(), 0)
        delta = (dout * out.float()).sum(3, keepdim=True)
        delta -= torch.where(in_use[:, None, :, None], dlse, 0)
        lse = lse.nan_to_num(neginf=0)  # an empty row's weights become exp(-inf - 0)

        dq, dk, dv = (torch.zeros_like(each) for each in (q, k, v))
        dbias = dsink = None
        if ctx.needs_input_grad[3]:
            dbias = q.new_zeros(bias.shape)
        if ctx.needs_input_grad[4]:
            dsink = -((sink_logits[:, None, None] - lse).exp() * delta).sum((0, 2, 3))
        for rows in spans(0, length_q, length_q):
            q_rows, dout_rows = q[:, :, rows], dout[:, :, rows]
            for keys in scores.key_tiles(rows, 0, k.shape[2]):
                tile = scores.tile(rows, keys, with_slopes=True)
                weights = (tile.scores - lse[:, :, rows]).exp()
                applied = _round(weights, options.weights_dtype) * tile.dropout
                dv[:, :, keys] += by_group(applied, heads_kv).mT @ by_group(dout_rows, heads_kv)
                dweights = times(dout_rows, v[:, :, keys].mT) * tile.dropout
                dscores = weights * (dweights - delta[:, :, rows])
                if dbias is not None:
                    _add(dbias, rows, scores.columns(keys), dscores * tile.last_slope)
                dproducts = _round_gradient(dscores, options.weights_dtype) * tile.slope
                dq[:, :, rows] += times(dproducts, k[:, :, keys])
                dk[:, :, keys] += by_group(dproducts, heads_kv).mT @ by_group(q_rows, heads_kv)
        return dq, dk, dv, dbias, dsink, None


class Partial:
    """A softmax over some of the keys: sums of `exp(score - top)`, alone and times the values."""

    def __init__(self, top: Tensor, total: Tensor, values: Tensor) -> None:
        self.top, self.total, self.values = top, total, values

    @classmethod
    def empty(cls, like: Tensor) -> "Partial":
        values = like.new_zeros(like.shape, dtype=torch.float32)
        total = values.new_zeros((*like.shape[:3], 1))
        return cls(total - torch.inf, total, values)

    def raise_top(self, candidate: Tensor) -> Tensor:
        """Rescale the sums to a new maximum. Return it, with 0 for rows that have none yet."""
        top = torch.maximum(self.top, candidate)
        finite = top.masked_fill(top == -torch.inf, 0)
        decay = (self.top - finite).exp()
        self.top, self.total, self.values = top, self.total * decay, self.values * decay
        return finite

    def merge(self, other: "Partial") -> None:
        share = (other.top - self.raise_top(other.top)).exp()
        self.total += other.total * share
        self.values += other.values * share


def _round(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Round the weights to `dtype`, since matrix units take their operands in the input format."""
    if dtype.itemsize == 1:
        return (weights * FP8_WEIGHT_SCALE).to(dtype).float() / FP8_WEIGHT_SCALE
    return weights.to(dtype).float()


def _round_gradient(dscores: Tensor, dtype: torch.dtype) -> Tensor:
    """Round dS as `_round` does the weights. For FP8, a tile is scaled by its largest."""
    if dtype.itemsize > 1:
        return dscores.to(dtype).float()
    scale = dscores.abs().amax((2, 3), keepdim=True).clamp_min(1e-30) / torch.finfo(dtype).max
    return (dscores / scale).to(dtype).float() * scale


def _add(dbias: Tensor, rows: slice, keys: slice | Tensor, term: Tensor) -> None:
    place = index(dbias, rows, keys)
    term = term.sum_to_size(dbias[place].shape)
    if isinstance(place[-1], slice):
        dbias[place] += term
    else:  # columns past the end repeat the last one
        dbias[(*place[:-1], slice(None))].index_add_(-1, place[-1], term)
