"""Small models for the tests of `watch`."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attncheck


def qkv(
    queries=24,
    keys=None,
    *,
    batch=2,
    heads=4,
    heads_kv=None,
    dim=16,
    dtype=torch.bfloat16,
    device="cpu",
    grad=False,
):
    generator = torch.Generator().manual_seed(0)
    shapes = (heads, queries), *[(heads_kv or heads, keys or queries)] * 2
    made = (torch.randn(batch, *each, dim, generator=generator) for each in shapes)
    return [each.to(device, dtype).requires_grad_(grad) for each in made]


def sound(q, k, v, *, causal=False, scale=None):
    return sdpa(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def spoiling(change, *, gradient_of=None):
    """Return a watched function whose result, or one of whose gradients, is changed."""

    def attention(q, k, v, *, causal=False):
        given = {"q": q, "k": k, "v": v}
        if gradient_of:
            given[gradient_of] = given[gradient_of].clone()
            given[gradient_of].register_hook(change)
        out = sound(**given, causal=causal)
        return out if gradient_of else change(out)

    return attncheck.watched(attention)


def at(index, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[index] = value
        return tensor

    return change


class Attention(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.project, self.attend = torch.nn.Linear(32, 96), attend

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v, causal=True).transpose(1, 2).flatten(2)


class Model(torch.nn.Module):
    def __init__(self, layers=3, **replaced):
        super().__init__()
        torch.manual_seed(0)
        attends = (replaced.get(f"layer_{n}", sound) for n in range(layers))
        self.layers = torch.nn.Sequential(*map(Attention, attends))

    def forward(self, x):
        return self.layers(x)


def tokens(count=20, device="cpu"):
    return torch.randn(2, count, 32, generator=torch.Generator().manual_seed(1)).to(device)


def watching(out=None, **options):
    return attncheck.watch(out, raises=False, **options)


def verdicts(seen):
    """Return how many were checked, and how many failed, by layer and phase."""
    return {(row.layer, row.phase): (row.checked, row.failed) for row in seen.rows}


def totals(seen):
    return seen.report.counts["pass"], seen.report.counts["fail"]
