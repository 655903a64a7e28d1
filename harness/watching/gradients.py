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
from attncheck.properties.calling.raised import headline
from attncheck.watching.interception import Intercepted, computing

#: It gets dout and the gradients by their operands' names, or else why there are none.
Deliver = Callable[[dict[str, Tensor] | str], None]
_SHARED = "its q, k and v are one tensor, so only the sum of their gradients can be seen"
_OTHER_RESULT = "another of its results, such as LSE or the weights, has a gradient too"
_LOST = "its gradients did not all pass through its result, as after a change in place"


def wanting(operands: Mapping[str, Operand]) -> list[str]:
    """Return the inputs whose gradients the program may ask for."""
    inputs = [x for x, y in operands.items() if x != "out" and y.source.requires_grad]
    return inputs if torch.is_grad_enabled() else []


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
        self._zeros = {
            x: partial(torch.zeros, y.source.shape, dtype=y.source.dtype, device=y.source.device)
            for x, y in inputs.items()
        }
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
                node.register_hook(partial(self._guarded, self._after, leads))
        for number, other in enumerate(others):
            if other.grad_fn:
                other.grad_fn.register_prehook(
                    partial(self._guarded, self._before_another, number, other.output_nr)
                )
        assert out.grad_fn is not None
        out.grad_fn.register_prehook(partial(self._guarded, self._before_out, out.output_nr))
        self.unreached = [name for name in self._names if not self._owed[name]]

    def _guarded(self, hook: Callable[..., None], *given: Any) -> None:
        """Keep an error from the program's backward pass, as when its gradients are batched."""
        try:
            hook(*given)
        except Exception as error:
            deliver, self._deliver, self._found = self._deliver, None, {}
            if deliver:
                deliver(f"its gradients could not be read: {headline(error)}")

    def _start(self) -> None:
        if not self._is_started:  # the nodes that no wanted gradient depends on never run
            self._is_started = True
            torch.autograd.Variable._execution_engine.queue_callback(
                partial(self._guarded, self._finish)
            )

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
            gradient = leaving[place]
            if gradient is None and self._deliver and name in self._zeros and _is_wanted(place):
                with computing():  # autograd takes None for zeros
                    gradient = self._zeros[name]()
            self._take(name, gradient)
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
        if (deliver := self._deliver) is None:
            return
        found = self._found
        whole = [x for x in self._names if len(found.get(x, ())) == self._owed[x] > 0]
        if self._obstacle or "out" not in found or not self._names:
            deliver(self._obstacle or (_LOST if self._names else _SHARED))
        elif whole:
            with computing():
                sums = {x: self._views[x](sum(found[x][1:], found[x][0])) for x in ("out", *whole)}
            deliver(sums)
        self._deliver, self._found = None, {}


def _is_wanted(place: int) -> bool:
    """Return whether this backward pass uses that gradient of the node that is running."""
    node: Any = torch._C._current_autograd_node()
    try:
        return torch._C._will_engine_execute_node(node.next_functions[place][0])
    except RuntimeError:  # it refuses to say so of a leaf that `autograd.grad` was asked for
        return True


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
