import torch

import attncheck


@attncheck.kernel(align="top_left", gqa=False)
def attention(q, k, v, *, scale, causal):
    scores = q.float() @ k.float().mT * scale
    scores = scores + torch.full_like(scores, -torch.inf if causal else 0).triu(1)
    return scores.softmax(-1).to(q.dtype) @ v
