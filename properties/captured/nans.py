"""NaN and infinity in a user's inputs, which an unfilled cache has too."""

import dataclasses
from typing import Any

import torch

from attncheck.reference.attention.blocks import Block
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.errors import InputError
from attncheck.reference.problem import Problem

_BLOCK_ROWS = 64


def without_nans(problem: Problem) -> tuple[Problem, list[str]]:
    """Refuse them where they count, and zero them where the masks hide them. Name those inputs."""
    given = (name for name in ("q", "k", "v", "dout", "bias") if vars(problem)[name] is not None)
    bad = {name: ~problem[name].float().isfinite() for name in given}
    if problem.bias is not None:
        bad["bias"] &= ~problem.bias.isneginf()
    if not (bad := {name: where for name, where in bad.items() if where.any()}):
        return problem, []

    case, visibility = problem.case, Visibility(problem)
    for start in range(0, case.max_q, _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        visible = visibility.visible(rows).expand(case.batch, case.heads_q, -1, -1)
        for name, where in bad.items():
            if name in ("k", "v"):
                seen = visible.any(2).unflatten(1, (case.heads_kv, -1)).any(2)
                found, axes, first = where.any(3) & seen, ("batch", "KV head", "key"), 0
            else:
                here = visible if name == "bias" else visible.any(3, keepdim=True)
                found = (Block(rows).of(where) & here).any(3)
                axes, first = ("batch", "head", "row"), start
            if found.any():
                batch, head, position = found.nonzero()[0].tolist()
                raise InputError(
                    f"{name} has NaN or infinity at {axes[0]} {batch}, {axes[1]} {head}, "
                    f"{axes[2]} {first + position}, which is in use, so no result is the right one"
                )
    cleaned: dict[str, Any] = {}
    for name, where in bad.items():
        cleaned[name] = torch.where(where, 0, problem[name].float()).to(problem[name].dtype)
    return dataclasses.replace(problem, **cleaned), list(cleaned)
