"""Forward and backward over the chunks of (batch, heads, tokens, dim).

It computes in float32, and rounds to the input dtype what a GPU would feed to a matrix unit. The
backward pass keeps only the state at each chunk's start, and computes the rest again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Chunk:
    def __init__(self, operands: list[Tensor], state: Tensor, scale: float) -> None:
        self._dtype, self.scale = operands[0].dtype, scale
        self.q, self.k, v, g, self.beta = (each.float() for each in operands)
        logs = g.cumsum(2)
        is_earlier = torch.ones(len(logs[0, 0]), len(logs[0, 0]), device=g.device).tril()[..., None]
        self._between = ((logs[:, :, :, None] - logs[:, :, None]) * is_earlier).exp() * is_earlier
        self.so_far, self.to_the_end = logs.exp(), (logs[:, :, -1:] - logs).exp()
        self.whole = self.so_far[:, :, -1:].mT

        self.overlaps = self._pairs(self.k).tril(-1)
        identity = torch.eye(logs.shape[2], device=g.device)
        lower = self.beta * self.overlaps
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
        self.inverse, self.scores = self.narrow(inverse), self.narrow(scale * self._pairs(self.q))
        self.state, self.held = state, self.narrow(state)
        self.reading, self.asking = (self.narrow(x * self.so_far) for x in (self.k, scale * self.q))
        self.writing = self.narrow(self.k * self.to_the_end)
        self.residual = v - self.reading @ self.held
        self.new = self.narrow(self.inverse @ self.narrow(self.beta * self.residual))

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).float()

    def _pairs(self, x: Tensor) -> Tensor:
        if self._between.shape[-1] == 1:
            return (x @ self.k.mT) * self._between[..., 0]
        return (x[:, :, :, None] * self.k[:, :, None] * self._between).sum(-1)

    def _sums(self, weights: Tensor, x: Tensor, *, transposed: bool = False) -> Tensor:
        """Return `weights @ x`, with the decay between each two tokens."""
        decayed = self.narrow(weights)[..., None] * self._between
        decayed = decayed.transpose(2, 3) if transposed else decayed
        return decayed[..., 0] @ x if decayed.shape[-1] == 1 else (decayed * x[:, :, None]).sum(3)

    def forward(self) -> tuple[Tensor, Tensor]:
        out = self.asking @ self.held + self.scores @ self.new
        return out, self.whole * self.state + self.writing.mT @ self.new

    def backward(self, dout: Tensor, dnext: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the gradients of the operands, and that of the entering state."""
        q, k, dheld = self.q, self.k, self.narrow(dnext)
        dnew = self.narrow(self.scores.mT @ dout + self.writing @ dheld)
        dweighted = self.narrow(self.inverse.mT @ dnew)
        dscores, dlower = self.scale * dout @ self.new.mT, -(dweighted @ self.new.mT).tril(-1)
        dv, doverlaps = self.narrow(self.beta * dweighted), self.beta * dlower
        dbeta = (dweighted * self.residual).sum(3, True) + (dlower * self.overlaps).sum(3, True)

        dq = self.scale * self.so_far * (dout @ self.held.mT) + self._sums(dscores, k)
        as_later = self._sums(doverlaps, k) - self.so_far * (dv @ self.held.mT)
        as_written = self.to_the_end * (self.new @ dheld.mT)
        as_earlier = as_written + self._sums(dscores, q, transposed=True)
        as_earlier += self._sums(doverlaps, k, transposed=True)
        dlogs = q * dq + k * (as_later - as_earlier)
        dlogs[:, :, -1] += (k * as_written).sum(2) + (self.whole * self.state * dnext).sum(3)
        dg = dlogs.flip(2).cumsum(2).flip(2).sum_to_size(self.so_far.shape)
        dstate = self.whole * dnext + self.asking.mT @ dout - self.reading.mT @ dv
        return [dq, as_later + as_earlier, dv, dg, dbeta], dstate


class _Chunked(torch.autograd.Function):
    """It takes q, k, v, g, beta, the initial state, the scale and the size of a chunk."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, Tensor]:
        *operands, state, ctx.scale, ctx.size = given
        out, states = torch.empty_like(operands[2]), []
        for tokens in _chunks(out, ctx.size):
            states.append(state)
            chunk = _Chunk([each[:, :, tokens] for each in operands], state, ctx.scale)
            out[:, :, tokens], state = chunk.forward()
        ctx.save_for_backward(*operands, *states)
        return out, state.clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dstate: Tensor) -> tuple[Tensor | None, ...]:
        operands, states = ctx.saved_tensors[:5], ctx.saved_tensors[5:]
        gradients = [torch.empty_like(each) for each in operands]
        for tokens, state in reversed([*zip(_chunks(dout, ctx.size), states, strict=True)]):
            chunk = _Chunk([each[:, :, tokens] for each in operands], state, ctx.scale)
            found, dstate = chunk.backward(dout[:, :, tokens].float(), dstate)
            for whole, part in zip(gradients, found, strict=True):
                whole[:, :, tokens] = part
        return *gradients, dstate, None, None


by_chunks: Callable[..., tuple[Tensor, Tensor]] = _Chunked.apply


def _chunks(x: Tensor, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, x.shape[2], size)]
