"""The part of a call that is checked, as dense copies: some sequences, heads and rows of it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncheck.kernels.adapters.entry_point import Reading
from attncheck.properties.captured.capture import (
    SETTINGS,
    Capture,
    capture,
    read_settings,
    require_shapes,
)
from attncheck.properties.captured.storage import locate
from attncheck.properties.captured.values import operand_formats
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.errors import Unsupported
from attncheck.reference.problem import Functions, Problem
from attncheck.reference.tensors import RESULTS
from attncheck.watching.options import Options

#: Of one check, by the measure of a suite's `max_elements`.
MOST_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}
_MOST_FOR_THE_CPU = 2**18
_FEW_ROWS = 64
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "block_table")


class Part(NamedTuple):
    sequences: slice
    heads_kv: slice
    rows: int | None = None  # if not all
    turn: int = 0  # it decides which rows


class Whole:
    """A call's tensors, where the program keeps them."""

    def __init__(self, reading: Reading, inner: Sequence[Reading] = ()) -> None:
        self.reading, self.inner = reading, inner
        self.operands = {x: y.view(y.source.detach()) for x, y in reading.operands.items()}
        given = {x: y.detach() for x, y in reading.tensors.items() if y is not None}
        self._tensors, self._settings = self.operands | given, read_settings(reading.settings)
        if not all(each.numel() for each in self.operands.values()):
            raise Unsupported("it had no queries or no keys")
        if self.operands["out"].element_size() == 1:
            raise Unsupported("its result is in FP8")
        self.queries, self.keys = (locate(x, self._tensors, self._settings["layout"]) for x in "qk")
        self._format = operand_formats(self._tensors)["dtype"]
        require_shapes(self._tensors, self.queries, self.keys)
        q, k = self.operands["q"], self.operands["k"]
        self.device, self.dtype, self.dim = q.device, q.dtype, q.shape[-1]
        self.batch, self.heads_kv = len(self.queries.lengths), self.keys.heads(k)
        self.group = self.queries.heads(q) // self.heads_kv

    @property
    def everything(self) -> Part:
        return Part(slice(0, self.batch), slice(0, self.heads_kv))

    @property
    def sizes(self) -> dict[str, Any]:
        """The call's sizes, by the names of a case's fields, with the longest lengths."""
        return {
            "dtype": self._format,
            "batch": self.batch,
            "heads_q": self.heads_kv * self.group,
            "heads_kv": self.heads_kv,
            "seq_q": max(self.queries.lengths),
            "seq_k": max(self.keys.lengths),
            "head_dim": self.dim,
        }

    def elements(self, part: Part) -> int:
        queries, keys = (max(x.lengths[part.sequences]) for x in (self.queries, self.keys))
        heads = len(range(self.batch)[part.sequences]) * len(range(self.heads_kv)[part.heads_kv])
        return heads * self.group * ((part.rows or queries) * keys + (queries + keys) * self.dim)

    def chosen(self, options: Options, turn: int, *, backward: bool) -> Part:
        """Return what fits a check. Other turns get other parts.

        A forward pass gives up rows first, and a backward one last, as dK and dV need them all.
        """
        part, most = self.everything._replace(turn=turn), MOST_ELEMENTS[self.device.type]
        longest = max(self.queries.lengths)
        if options.rows and options.rows < longest:
            part = part._replace(rows=options.rows)
        few = part.rows or (_FEW_ROWS if longest > _FEW_ROWS else None)
        if options.is_whole or self.elements(part) <= most:
            return part
        if not backward and self.elements(part := part._replace(rows=few)) <= most:
            return part
        in_use = [n for n in range(self.batch) if self.queries.lengths[n] and self.keys.lengths[n]]
        rounds, place = divmod(turn, len(in_use) or 1)
        first = in_use[place] if in_use else 0
        part = part._replace(sequences=slice(first, first + 1))
        for end in range(first + 2, self.batch + 1):
            if self.elements(more := part._replace(sequences=slice(first, end))) > most:
                break
            part = more
        heads = max(1, min(self.heads_kv, self.heads_kv * most // self.elements(part)))
        block = (rounds + place) % -(-self.heads_kv // heads)
        head = min(block * heads, self.heads_kv - heads)
        part = part._replace(heads_kv=slice(head, head + heads))
        return part if self.elements(part) <= 4 * most else part._replace(rows=few)

    def taker(self, part: Part) -> Callable[[str, Tensor], Tensor]:
        """Return what copies the part from an operand, or its gradient. It holds no operand."""
        heads = {"q": self._heads_q(part), "k": part.heads_kv}
        tokens = {"q": self.queries, "k": self.keys}

        def take(name: str, tensor: Tensor) -> Tensor:
            side = "k" if name in "kv" else "q"
            return tokens[side].take_some(tensor, part.sequences, heads[side])

        return take

    def sample(self, part: Part) -> "Sample":
        take, heads_q = self.taker(part), self._heads_q(part)
        tensors = {name: take(name, each) for name, each in self.operands.items()}
        for side, tokens in (("q", self.queries), ("k", self.keys)):
            if len({*tokens.lengths[part.sequences]}) > 1:
                tensors[f"seqlens_{side}"] = torch.tensor(tokens.lengths[part.sequences])
        settings = self._settings | {"layout": "bhsd"}
        for name, each in (self._tensors | self._details).items():
            if name in SETTINGS:
                settings[name] = each
            elif name in ("mask", "bias", "keep"):
                each = each.detach()[(None,) * (4 - each.ndim)]
                each = each[..., : tensors["q"].shape[2], : tensors["k"].shape[2]]
                tensors[name] = _cut(each, part.sequences, heads_q)
            elif name.endswith("_descale"):
                tensors[name] = each.expand(self.batch, self.heads_kv)[
                    part.sequences, part.heads_kv
                ]
            elif name not in (*self.operands, *_LENGTHS):
                tensors[name] = each[heads_q].clone()
        first = part.sequences.start, heads_q.start
        functions = Functions(*(x and partial(_moved, x, *first) for x in self.reading.functions))
        return Sample(tensors, settings, functions, part, self.everything)

    @cached_property
    def _details(self) -> dict[str, Any]:
        return {name: each for name, each in self.reading.details().items() if each is not None}

    def _heads_q(self, part: Part) -> slice:
        return slice(part.heads_kv.start * self.group, part.heads_kv.stop * self.group)


@dataclass(frozen=True)
class Sample:
    """Tensors and settings as `assert_attention_close` names them."""

    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]
    functions: Functions
    part: Part
    everything: Part  # of its call

    @property
    def is_whole(self) -> bool:
        return self.part[:3] == self.everything[:3]

    @property
    def device(self) -> torch.device:
        return self.tensors["q"].device

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Sample":
        return dataclasses.replace(self, tensors=tensors)

    def to(self, device: torch.device) -> "Sample":
        return self.with_tensors({name: each.to(device) for name, each in self.tensors.items()})

    def for_the_reference(self) -> "Sample":
        """Return it on the CPU if it is small, since a GPU's launches would take far longer."""
        q, k = self.tensors["q"], self.tensors["k"]
        elements = q.numel() + q.shape[0] * q.shape[1] * k.shape[2] * (q.shape[2] + q.shape[3])
        is_small = elements <= _MOST_FOR_THE_CPU and not any(self.functions)
        return self.to(torch.device("cpu")) if is_small else self

    def complete(self, problem: Problem) -> Problem:
        has = {name: each is not None for name, each in self.functions._asdict().items()}
        if not (self.part.rows or any(has.values())):
            return problem
        case = problem.case.replace(**has, sample_rows=self.part.rows, seed=self.part.turn)
        return dataclasses.replace(problem, case=case, functions=self.functions)

    def captured(self) -> Capture:
        taken = capture(self.tensors, self.settings, self.device)
        return dataclasses.replace(taken, problem=self.complete(taken.problem))

    def with_gradients(self, gradients: Mapping[str, Tensor]) -> "Sample":
        """Add dout and the gradients. A sample of rows has dQ alone, and 0 in the other rows."""
        found = {f"d{name}": each for name, each in gradients.items()}
        if self.part.rows:
            others = torch.ones(found["dout"].shape[2], 1, dtype=torch.bool, device=self.device)
            others[[*sampled_rows(self.captured().problem.case)]] = False
            found = {x: found[x].masked_fill(others, 0) for x in ("dout", "dq") if x in found}
        return self.with_tensors({**self.tensors, **found})

    def without_empty_rows(self, *, keeping_nan: bool) -> "Sample":
        """Put 0 in the rows that see no key. Those of padding hold whatever the backend left."""
        empty = Visibility(self.captured().problem).keys_seen() == 0
        tensors = dict(self.tensors)
        if "dout" in tensors and bool(tensors["dout"].masked_select(empty).any()):
            tensors = {x: y for x, y in tensors.items() if x not in ("dk", "dv")}
        for name in (x for x in ("out", "dq") if x in tensors):
            is_free = empty & tensors[name].isfinite() if keeping_nan else empty
            tensors[name] = tensors[name].masked_fill(is_free, 0)
        if not any(RESULTS[x].gradient_of for x in tensors if x in RESULTS):
            tensors.pop("dout", None)
        return self.with_tensors(tensors)

    def in_the_call(self, name: str, index: tuple[int, ...]) -> tuple[int, ...]:
        """Return where an element of a result lies in the whole call."""
        group = self.tensors["q"].shape[1] // self.tensors["k"].shape[1]
        head = self.part.heads_kv.start * (group if RESULTS[name].side == "q" else 1)
        return (index[0] + self.part.sequences.start, index[1] + head, *index[2:])


def _cut(pairwise: Tensor, sequences: slice, heads: slice) -> Tensor:
    """Copy part of a tensor of scores. An axis along which it is broadcast stays short."""
    once = pairwise[tuple(slice(None if stride else 1) for stride in pairwise.stride())]
    chosen = (
        x if size > 1 else slice(None)
        for x, size in zip((sequences, heads), once.shape, strict=False)
    )
    return once[tuple(chosen)].clone()


def _moved(function: Callable[..., Any], sequence: int, head: int, *given: Tensor) -> Any:
    *score, b, h, i, j = given
    return function(*score, b + sequence, h + head, i, j)
