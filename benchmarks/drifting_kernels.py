"""One kernel, the same with its sums reordered, and two forms of it with larger errors."""

import torch

import attncheck
from attncheck.kernels import tiled

declared = attncheck.kernel(dtypes=["bf16", "fp16", "fp32"], head_dims=[16, 32, 64, 128])


def visible(q, k, causal):
    everything = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    return everything.tril(k.shape[2] - q.shape[2]) if causal else everything


@declared
def plain(q, k, v, *, scale, causal):
    return tiled.attention(q, k, v, scale=scale, mask=visible(q, k, causal))


@declared
def reordered(q, k, v, *, scale, causal):
    """It adds over dims, keys and queries backwards, and splits the keys in three."""
    mask = visible(q, k, causal).flip(0, 1)
    q, k, v = (each.flip(2, 3) for each in (q, k, v))
    out, lse = tiled.attention(q, k, v, scale=scale, mask=mask, num_splits=3)
    return out.flip(2, 3), lse.flip(2)


@declared
def noisier(q, k, v, *, scale, causal):
    """A random share of its outputs is one step further from the truth: 25% more RMS error."""
    out, lse = plain(q, k, v, scale=scale, causal=causal)
    with torch.no_grad():
        k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = (q.double() @ k.mT * scale).masked_fill(~visible(q, k, causal), -torch.inf)
        exact = scores.softmax(-1).nan_to_num() @ v
        error = out - exact
        moved = torch.nextafter(out, torch.where(error < 0, -torch.inf, torch.inf).to(out.dtype))
        gain = ((moved - exact).square() - error.square()).flatten()
        order = torch.randperm(len(gain), generator=torch.Generator().manual_seed(0)).to(q.device)
        chosen = torch.empty_like(gain, dtype=torch.bool)
        chosen[order] = gain[order].cumsum(0) <= (1.25**2 - 1) * error.square().sum()
        step = torch.where(chosen.view_as(out) & (error != 0), moved - out, 0)
    return out + step, lse


@declared
def coarser(q, k, v, *, scale, causal):
    """In an eighth of the shapes it rounds the scaled Q to 16 bits, and declares that it may."""
    if k.shape[2] % 8 != 3:
        return plain(q, k, v, scale=scale, causal=causal)
    return plain(q * (scale * 0.7), k, v, scale=1 / 0.7, causal=causal)


coarser = attncheck.kernel(coarser, arithmetic={"prescaled": True})
