"""The sizes of an attention case that a kernel may dispatch on, and how to set each alone."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any, NamedTuple

from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features import FEATURES


class Axis(NamedTuple):
    name: str
    size: int
    resized: Callable[[int], Changes]
    fields: tuple[str, ...]  # those that hold it
    several: int = 2  # a small size at which a wrong index shows
    most: int = 2**24


def axes_of(case: Case) -> list[Axis]:
    queries, keys = case.lengths_q, case.lengths_k

    def longest(lengths: tuple[int, ...], size: int) -> tuple[int, ...]:
        most = max(lengths)
        return tuple(size if n == most else min(n, size) for n in lengths)

    def batch(size: int) -> Changes:
        lists = {
            x: (*islice(cycle(y), size),) for x, y in vars(case).items() if isinstance(y, tuple)
        }
        return {"batch": size, **lists}

    def both(size: int) -> Changes:
        return {"seq_q": longest(queries, size), "seq_k": longest(keys, size)}

    def only(*fields: str, value: Callable[[int], Any] = int) -> Callable[[int], Changes]:
        return lambda size: dict.fromkeys(fields, value(size))

    dims = ("head_dim",) if case.unequal_dims else ("head_dim", "value_dim")
    heads = ("heads_q", "heads_kv")
    found = [
        Axis(
            "seq_q", case.max_q, only("seq_q", value=lambda n: longest(queries, n)), ("seq_q",), 19
        ),
        Axis("seq_k", case.max_k, only("seq_k", value=lambda n: longest(keys, n)), ("seq_k",), 37),
        Axis("batch", case.batch, batch, ("batch",), most=2**17),
        Axis(
            "heads_kv", case.heads_kv, lambda n: {"heads_kv": n, "heads_q": n * case.group}, heads
        ),
        Axis("group", case.group, lambda n: {"heads_q": n * case.heads_kv}, heads),
        Axis("head_dim", case.head_dim, only(*dims), dims),
    ]
    if case.max_q == case.max_k:
        found.append(Axis("both lengths", case.max_q, both, ("seq_q", "seq_k"), 19))
    numbers = [x.field for x in FEATURES if x.least is not None and x.is_on(case)]
    numbers += ["page_size"] * case.uses("page_size") + ["value_dim"] * case.unequal_dims
    return found + [Axis(x, getattr(case, x), only(x), (x,)) for x in numbers]
