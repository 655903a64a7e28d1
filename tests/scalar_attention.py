"""Attention one number at a time, in mpmath, written from `docs/cases.md`."""

import itertools

import mpmath
import torch
from mpmath import mpf

mpmath.mp.dps = 60


def at(tensor, *index):
    """An element of a tensor that may be broadcast."""
    return tensor[tuple(n if size > 1 else 0 for n, size in zip(index, tensor.shape, strict=True))]


def diagonal(case, b, i):
    return i if case.align == "top_left" else i + case.lengths_k[b] - case.lengths_q[b]


def ranges(problem, b):
    return problem.bidirectional_ranges[b, 0].tolist()


def seen_keys(problem, b, h, i):
    case = problem.case
    everything, here = range(case.lengths_k[b]), diagonal(case, b, i)
    keys = set(everything)
    if case.window_left is not None:
        keys -= set(range(case.sink_tokens, here - case.window_left))
    if case.causal:
        keys &= set(range(here + 1))
    elif case.window_right is not None:
        keys &= set(range(here + case.window_right + 1))
    for first, last in [] if case.bidirectional_ranges == "none" else ranges(problem, b):
        if first <= here <= last:
            keys |= set(range(first, last + 1)) & set(everything)
    if size := case.attention_chunk:
        keys &= set(range(here // size * size, here // size * size + size))
    if problem.tree_mask is not None:
        prefix = case.lengths_k[b] - case.lengths_q[b]
        keys -= {prefix + n for n in range(case.lengths_q[b]) if not problem.tree_mask[b, 0, i, n]}
    if problem.block_mask is not None:
        blocks = problem.block_mask[b, h, i // case.block_rows]
        keys &= {j for j in everything if blocks[j // case.block_keys]}
    keys &= {j for j in everything if j // case.cp_interleave % case.cp_world_size == case.cp_rank}
    if problem.mask is not None:
        keys &= {j for j in everything if at(problem.mask, b, h, i, j)}
    if problem.topk_indices is not None:
        keys &= set(problem.topk_indices[b, h // case.group, i].tolist())
    if problem.bias is not None:
        keys -= {j for j in everything if at(problem.bias, b, h, i, j) == -torch.inf}
    return sorted(keys)


def numbers(problem):
    """The real value of every differentiable input, by (name, index)."""
    case, found = problem.case, {}
    for name in ("q", "k", "v", "bias", "sink_logits"):
        if (tensor := getattr(problem, name)) is None:
            continue
        tensor = tensor.float()
        for index in itertools.product(*map(range, tensor.shape)):
            value = mpf(tensor[index].item())
            if name in problem.descales:
                b, h, token, _ = index
                h //= case.group if name == "q" else 1
                value *= at(problem.descales[name], b, h, token // case.page_size).item()
            found[name, index] = value
    return found


def rows(case):
    heads = range(case.heads_q)
    return [(b, h, i) for b, n in enumerate(case.lengths_q) for h in heads for i in range(n)]


def row(problem, x, b, h, i, score_mod=lambda score, *indices: score):
    """One query's output and LSE."""
    case = problem.case
    g, logits = h // case.group, {}
    for j in seen_keys(problem, b, h, i):
        dot = sum(x["q", (b, h, i, d)] * x["k", (b, g, j, d)] for d in range(case.head_dim))
        logit = dot * case.softmax_scale
        if case.softcap:
            logit = case.softcap * mpmath.tanh(logit / case.softcap)
        if problem.bias is not None:
            sizes = zip((b, h, i, j), problem.bias.shape, strict=True)
            logit += x["bias", tuple(n % size for n, size in sizes)]
        if case.alibi:
            logit -= mpf(problem.alibi_slopes[h].item()) * abs(j - diagonal(case, b, i))
        logits[j] = score_mod(logit, b, h, i, j)
    total = sum(map(mpmath.exp, logits.values()))
    if case.sink_logits:
        total += mpmath.exp(x["sink_logits", (h,)])
    weights = {j: mpmath.exp(logit) / total for j, logit in logits.items()}
    if case.dropout_p:
        kept = problem.keep[b, h, i]
        weights = {j: w / (1 - mpf(case.dropout_p)) for j, w in weights.items() if kept[j]}
    source = "k" if case.shared_kv else "v"
    dims = range(case.value_dim)
    out = [sum(w * x[source, (b, g, j, d)] for j, w in weights.items()) for d in dims]
    return out, mpmath.log(total)


def loss(problem, x, *score_mod):
    return sum(
        value * problem.dout[(*index, d)].item()
        for index in rows(problem.case)
        for d, value in enumerate(row(problem, x, *index, *score_mod)[0])
    )
