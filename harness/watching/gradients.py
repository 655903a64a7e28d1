"""Taking one call's gradients from the program's backward pass, with no change to its graph.

A hook on a tensor would give the sum over all its uses, and an alias of it could change the order
of that sum. So hooks go on the nodes that the call made, and read what they hand to its inputs.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from attncheck.kernels.adapters.entry_point import Operand
from attncheck.watching.interception import Intercepted, computing

#: It gets dout and the gradients by their operands' names, or else why there are none.
Deliver = Callable[[dict[str, Tensor] | str], None]
_SHARED = "its q, k and v are one tensor, so only the sum of their gradients can be seen"
_OTHER_RESULT = "another of its results, such as LSE or the weights, has a gradient too"
_LOST = "its gradients did not all pass through its result, as after a change in place"


class Tap:
    """It holds no node, so the graph frees it if there is no backward pass."""

    def __init__(self, call: Intercepted, operands: Mapping[str, Operand], deliver: Deliver):
        self._deliver: Deliver | None = deliver
        self._views = {name: each.view for name, each in operands.items()}
        self._found: dict[Any, list[Tensor]] = {}
        self._obstacle: str | None = None
        self._is_started = False
        out = operands["out"].source
        inputs = {x: y for x, y in operands.items() if x != "out" and y.source.requires_grad}
        uses = Counter(
            (id(each.source), each.view(each.source.detach()).storage_offset())
            for each in inputs.values()
        )
        shared = {source for (source, _), times in uses.items() if times > 1}
        edges = {x: _edge(y.source) for x, y in inputs.items() if id(y.source) not in shared}
        self._names = [*edges]
        others = [x for x in tree_leaves(call.result) if isinstance(x, Tensor) and x is not out]
        edges |= {n: _edge(x) for n, x in enumerate(others) if x.grad_fn}  # type: ignore[misc]

        self._owed: Counter[Any] = Counter()  # how many parts each gradient has
        self._waiting = 0
        for node in _made(out.grad_fn, call.first_node):
            leads = [
                (n, x) for n, y in enumerate(node.next_functions) for x in edges if edges[x] == y
            ]
            if leads:
                self._owed.update(name for _, name in leads)
                self._waiting += 1
                node.register_hook(partial(self._after, leads))
        for number, other in enumerate(others):
            if other.grad_fn:
                other.grad_fn.register_prehook(
                    partial(self._before_another, number, other.output_nr)
                )
        assert out.grad_fn is not None
        out.grad_fn.register_prehook(partial(self._before_out, out.output_nr))

    def _start(self) -> None:
        if not self._is_started:  # the nodes that no wanted gradient depends on never run
            self._is_started = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _before_out(self, place: int, arriving: Sequence[Tensor | None]) -> None:
        self._take("out", arriving[place])

    def _before_another(self, name: int, place: int, arriving: Sequence[Tensor | None]) -> None:
        if self._deliver and (whole := arriving[place]) is not None:
            with computing():
                own = sum(self._found.pop(name, []), torch.zeros_like(whole))
                self._obstacle = self._obstacle or (
                    None if torch.equal(whole, own) else _OTHER_RESULT
                )

    def _after(self, leads: Sequence[tuple[int, Any]], leaving: Sequence[Any], _: Any) -> None:
        for place, name in leads:
            self._take(name, leaving[place])
        self._waiting -= 1
        if not self._waiting:
            self._finish()

    def _take(self, name: Any, gradient: Tensor | None) -> None:
        if self._deliver and gradient is not None:
            self._start()
            with computing():  # a later node may change it in place
                self._found.setdefault(name, []).append(gradient.detach().clone())

    def _finish(self) -> None:
        """Deliver once. A second pass, as for a second derivative, brings other gradients."""
        deliver, self._deliver, found, self._found = self._deliver, None, self._found, {}
        if deliver is None:
            return
        whole = [x for x in self._names if len(found.get(x, ())) == self._owed[x] > 0]
        if self._obstacle or "out" not in found or not self._names:
            deliver(self._obstacle or (_LOST if self._names else _SHARED))
        elif whole:
            with computing():
                sums = {x: self._views[x](sum(found[x][1:], found[x][0])) for x in ("out", *whole)}
            deliver(sums)


def _edge(tensor: Tensor) -> tuple[Any, int]:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _made(last: Any, first_node: int) -> Iterator[Any]:
    """Yield the nodes that lead to `last`, and that were made from that number on."""
    seen, waiting = {last}, [last]
    while waiting:
        node = waiting.pop()
        if node.next_functions and node._sequence_nr() >= first_node:
            yield node
            new = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= new
            waiting += new
