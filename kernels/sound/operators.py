"""Sound kernels of the other families, which compute in other ways than ours and the reference."""

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import EVERY_DTYPE, sound
from attncheck.reference.arithmetic import Arithmetic


@sound(
    op="delta_rule",
    dtypes=EVERY_DTYPE,
    accepts={"gate": ["head", "channel"], "seq": range(1, 300)},
    arithmetic=Arithmetic(weights="fp32"),
)
def recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float,
    initial_state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Token by token in float32, as decoding kernels do."""
    group, outs = v.shape[2] // k.shape[2], []
    queries, keys = (each.float().repeat_interleave(group, 2) for each in (q, k))
    state = queries.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    state = state if initial_state is None else initial_state
    tokens = (each.unbind(1) for each in (queries, keys, v.float(), g, beta.float()))
    for query, key, value, gate, share in zip(*tokens, strict=True):
        state = state * gate.exp().view(*gate.shape[:2], -1, 1)
        error = value - (key[..., None] * state).sum(2)
        state = state + key[..., None] * (share[..., None] * error)[:, :, None]
        outs.append(scale * (query[..., None] * state).sum(2))
    return torch.stack(outs, 1).to(v.dtype), state


@sound(op="delta_rule", gqa=False)
def narrow_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Chunks of 32 that it does not declare, with 16-bit products and autograd's backward pass."""
    dtype, outs = q.dtype, []

    def product(a: Tensor, b: Tensor) -> Tensor:
        return a.to(dtype).float() @ b.to(dtype).float()

    state = g.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    state = state if initial_state is None else initial_state
    operands = (q, k, v, g[..., None], beta[..., None])
    chunks = (each.float().transpose(1, 2).split(32, 2) for each in operands)
    for queries, keys, values, gates, shares in zip(*chunks, strict=True):
        logs, identity = gates.cumsum(2), torch.eye(gates.shape[2], device=g.device)
        decays = (logs - logs.mT).tril().exp().tril()
        inverse = (identity + (product(keys * shares, keys.mT) * decays).tril(-1)).inverse()
        recalled = product(product(inverse, keys * shares * logs.exp()), state)
        new = product(inverse, values * shares).to(dtype) - recalled
        local = product(product(queries, keys.mT) * decays, new)
        outs.append(product(queries, state) * logs.exp() + local)
        last = logs[:, :, -1:]
        state = state * last.exp() + product(keys.mT, new * (last - logs).exp())
    return (torch.cat(outs, 2).transpose(1, 2) * k.shape[3] ** -0.5).to(dtype), state


@sound(op="rope", dtypes=EVERY_DTYPE, arithmetic=Arithmetic(rotation="input"))
def narrow_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Every step is in the input dtype, as in Hugging Face's models."""
    cos, sin = (each.to(q.dtype).repeat(1, 1, 2)[:, None] for each in (cos, sin))

    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return turned(q), turned(k)


@sound(op="rms_norm", dtypes=EVERY_DTYPE, head_dims=None)
def narrow_rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    """The row is rounded before it is weighted, as in Llama."""
    rows = x.float()
    return weight * (rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)
