"""Simpler cases and near ones, for any operator. They follow from its fields alone."""

from collections.abc import Iterator
from random import Random
from typing import Any

from attncheck.kernels.contract import Kernel
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase, Changes, features_of

# Sizes that a case may hold to another: the second is a multiple of the first, or equal to it.
_TIED = (("heads_kv", "heads_q"), ("heads_k", "heads_v"), ("head_dim", "value_dim"))
_SIZES = ("seq", "batch", "heads_kv", "heads_k", "head_dim", "dim")


def removals(case: Any) -> dict[str, Changes]:
    """Return the changes that take away each feature, and each value that is not the default."""
    schema, found = case.schema, {}
    traits = {
        "gqa": {many: getattr(case, few) for few, many in _TIED[:2] if few in schema.readers},
        "unequal_dims": {"value_dim": getattr(case, "head_dim", None)},
        "partial": {"rotary_dim": None},
        "varlen": {"varlen": "none", "seq": getattr(case, "longest", None)},
    }
    for name in sorted(features_of(case)):
        found[name] = traits.get(name) or {name: schema.defaults[name]}
    for name, value in case.written().items():
        if name not in (*found, *schema.always_written, "grad", "rotary_dim"):
            found[f"{name}={value}".lower()] = {name: schema.defaults[name]}
    return found


def axes(case: Any) -> list[Axis]:
    def axis(name: str) -> Axis:
        value = getattr(case, name)
        others = [(many, getattr(case, many, 0)) for few, many in _TIED if few == name]
        tied = [(x, y // value) for x, y in others if y and (x != "value_dim" or y == value)]

        def resized(size: int) -> Changes:
            if isinstance(value, tuple):
                return {name: tuple(size if x == max(value) else min(x, size) for x in value)}
            lengths = {"seq": (case.seq * size)[:size]} if name == "batch" and is_ragged else {}
            return {name: size, **{x: size * ratio for x, ratio in tied}, **lengths}

        size = max(value) if isinstance(value, tuple) else value
        return Axis(name, size, resized, (name, *dict(tied)), 19 if name == "seq" else 2)

    is_ragged = isinstance(getattr(case, "seq", None), tuple)
    names = [x for x in _SIZES if x in case.schema.readers]
    return [*map(axis, names + ["value_dim"] * getattr(case, "unequal_dims", False))]


def simpler(kernel: Kernel, case: Any) -> Iterator[Changes]:
    yield {"grad": False}
    yield from removals(case).values()
    if getattr(case, "pool", "none") != "none":  # it may need only some initial state
        yield {"pool": "none", "initial_state": True}
    for few, many in _TIED[:2]:
        if few in case.schema.readers and getattr(case, many) > 2 * getattr(case, few):
            yield {many: 2 * getattr(case, few)}
    if isinstance(case.seq, tuple):
        for n in range(case.batch):
            yield {"batch": case.batch - 1, "seq": case.seq[:n] + case.seq[n + 1 :]}
    for each in axes(case):
        allowed = kernel.choices.allowed.get(each.name)
        sizes = allowed if isinstance(allowed, tuple) else _smaller(each.size)
        yield from (each.resized(x) for x in sorted(sizes) if x < each.size)
    yield {"dtype": "bf16"}
    yield {"seed": 0}


def _smaller(size: int) -> set[int]:
    edges = (2**n + step for n in range(size.bit_length()) for step in (0, 1))
    return {*edges, size // 2, size - 1} - {0}


def probing(case: BaseCase, generator: Random) -> list[Changes]:
    some = generator.choice(axes(case))
    return [some.resized(2 * some.size), {"seed": generator.randrange(1000)}][
        :: generator.choice((1, -1))
    ]
