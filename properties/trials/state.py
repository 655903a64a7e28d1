"""State: what a kernel keeps from one call to the next."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from torch import Tensor

from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import bytes_of
from attncheck.properties.calling.raised import headline
from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.verdict.judge import Got, copied
from attncheck.properties.verdict.result import Result
from attncheck.properties.verdict.waiting import read_later
from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features import BY_FIELD
from attncheck.reference.features.feature import Feature
from attncheck.reference.fields import LAYOUT_FIELDS, write_value
from attncheck.reference.formats import DTYPES
from attncheck.reference.tensors import GRADIENTS, RESULTS
from attncheck.reference.wording import count

_FORWARD = [name for name in RESULTS if name not in GRADIENTS]
_REPEATS = 3  # of a kernel that declares that it is deterministic


def _repeat(checked: CheckedCase) -> Result | None:
    promised = {"none": (), "forward": _FORWARD, "both": checked.got}
    names = [x for x in promised[checked.kernel.deterministic] if x in checked.got]
    for _ in range(_REPEATS if names else 1):
        got = checked.call().run()
        again = checked.kept({name: got[name] for name in names if name in got})
        flags = [(_bits(checked.got[name]) != _bits(each)).any() for name, each in again.items()]
        differs = read_later(torch.stack(flags)) if flags else None
        if differs and (failure := checked.later(partial(_other_bits, checked, again, differs))):
            return failure
    return checked.unchanged(got, "in a second call with the same inputs")


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _other_bits(checked: CheckedCase, got: Got, differs: Callable[[], Tensor]) -> Result | None:
    """Return a failure if a result has other bits than at first, in an element that is checked."""
    for name in itertools.compress(got, differs().tolist()):
        first, again = checked.got[name], got[name]
        same = (_bits(first) == _bits(again)) | (first.isnan() & again.isnan())
        if same.all():
            continue
        checked.expectation.confirm()
        same |= ~checked.expectation.tensors[name].sigma.isfinite()
        if differing := int((~same).sum()):
            largest = float((first.double() - again.double())[~same].abs().max())
            extent = f"{count(differing, 'element')} differed, by up to {largest:.2g}"
            message = f"The same call gave other bits in {name}.\n{extent}."
            return checked.failure("nondeterministic", message)
    return None


def _lengths(case: Case) -> list[Changes]:
    """Return changes to other lengths that fit tensors of the same shapes."""
    queries, keys = case.lengths_q, case.lengths_k
    options: list[Changes] = [{"seq_q": queries[::-1], "seq_k": keys[::-1]}]
    if case.varlen == "packed" and case.batch > 1 and queries[0] and keys[0]:
        moved = [(each[0] - 1, each[1] + 1, *each[2:]) for each in (queries, keys)]
        options.append({"seq_q": moved[0], "seq_k": moved[1]})
    if case.paging != "none" and keys[-1] and (keys[-1] - 1) % case.page_size:
        options.append({"seq_k": (*keys[:-1], keys[-1] - 1)})
    return options


def _layouts(field: str, case: Case) -> list[Changes]:
    is_used = case.has_gradients or field != "layout_do"
    return [{field: each} for each in ("contiguous", "transposed") if is_used]


def toggles_of(features: Iterable[Feature]) -> dict[str, Callable[[Case], list[Changes]]]:
    return {x.name or x.field.replace("_", "-"): x.toggles for x in features if x.toggled}


_ATTRIBUTES: dict[str, Callable[[Case], list[Changes]]] = {
    **toggles_of(x for x in BY_FIELD.values() if not x.needs_claim),
    "dtype": lambda x: [{"dtype": each} for each in DTYPES],
    "lengths": _lengths,
    # One size is another, though the number of tiles mostly stays.
    "keys": lambda x: [{"seq_k": x.max_k + 1}, dict.fromkeys(("seq_q", "seq_k"), x.max_k + 1)],
    "kv-heads": lambda x: [{"heads_kv": each} for each in (x.heads_q, 1)],
    "seed": lambda x: [{"seed": x.seed ^ 1}],
    **{field.replace("_", "-"): partial(_layouts, field) for field in LAYOUT_FIELDS},
}


def _difference(first: Case, second: Case) -> str:
    ours = vars(first)
    return " ".join(f"{x}={write_value(v)}" for x, v in vars(second).items() if v != ours[x])


def _has_the_same_inputs(first: Case, second: Case) -> bool:
    changed = [name for name, value in vars(first).items() if value != getattr(second, name)]
    layouts = (getattr(case, name) for case in (first, second) for name in changed)
    return {*changed} <= {*LAYOUT_FIELDS} and not any("broadcast" in each for each in layouts)


def sibling(options: Callable[[Case], list[Changes]], checked: CheckedCase) -> Result | None:
    """Make another call between the two passes of this one, as another layer would."""
    case = checked.varied(*options(checked.case))
    is_laid_out_anew = not checked.is_random and _has_the_same_inputs(checked.case, case)
    problem = (
        dataclasses.replace(checked.problem, case=case) if is_laid_out_anew else checked.built(case)
    )
    first, second = checked.call(), checked.call(problem)
    first.forward()
    got = copied(second.run())
    first.backward()
    own = copied(first.results())
    other = f"a call that differs only in {_difference(checked.case, problem.case)}"
    judge = checked.unchanged if is_laid_out_anew else partial(checked.right_for, problem)
    if failure := judge(got, f"in {other}, made right after this case"):
        return failure
    checked.variant = None
    return checked.unchanged(own, f"when {other} came between this call and the use of its results")


def _renewed(checked: CheckedCase) -> tuple[Call, Call]:
    """Return this case's call, and one whose tensors differ from its only in their contents."""
    case = checked.case
    reseeded = {"seed": case.seed ^ 1}
    other = checked.varied(reseeded | _lengths(case)[0], reseeded)
    problem = checked.built(other)
    if problem.alibi_slopes is not None:  # they do not follow the seed
        problem = dataclasses.replace(problem, alibi_slopes=problem.alibi_slopes * 2)
    first, second = checked.call(), checked.call(problem)
    theirs = second.tensors()
    require(all(each.shape == theirs[name].shape for name, each in first.tensors().items()))
    return first, second


def _refill(first: Call, second: Call) -> None:
    """Give the second call the first one's tensors, with its own contents in them."""
    for name, tensor in first.tensors().items():
        bytes_of(tensor).copy_(bytes_of(second.arguments[name]))
        torch.autograd.graph.increment_version(tensor)
        second.arguments[name] = tensor


def _contents(checked: CheckedCase) -> Result | None:
    first, second = _renewed(checked)
    first.run()
    _refill(first, second)
    got = copied(second.run())
    return checked.right_for(second.problem, got, "in a second call on the same tensors, refilled")


def _graph(checked: CheckedCase) -> Result | None:
    require(checked.kernel.cuda_graphs and checked.device.type == "cuda")
    require(not checked.is_random)  # a graph keeps the seed, or moves on, as its library likes
    first, second = _renewed(checked)
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream(checked.device)
    stream.wait_stream(main := torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first.run()  # libraries set themselves up for a stream in their first call on it
        first.given = {}
        main.wait_stream(stream)  # or the refill and the replay could overtake that call
        graph.capture_begin()
        try:
            try:
                first.forward()
                first.backward()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            cause = error.__context__ or error
            return checked.failure("error", f"{headline(cause)}\nThat was in a graph's capture.")
    _refill(first, second)
    second.watch_writes()
    checked.observer.on_pass(second, "replay")
    with checked.observer.around_pass():
        graph.replay()
        torch.cuda.synchronize()  # the graph's memory goes with it
    second.given = first.given
    when = "in the replay of a CUDA graph, after its tensors were refilled"
    return checked.right_for(second.problem, second.results(), when)


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream for all captures, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


TRIALS = {
    "repeat": Trial(_repeat, lambda checked: 0.5 if checked.kernel.deterministic == "none" else 1),
    **{
        f"stale:{name}": Trial(partial(sibling, options), 1 if name == "lengths" else 0.25)
        for name, options in _ATTRIBUTES.items()
    },
    "stale:contents": Trial(_contents, 0.7),
    "graphs": Trial(_graph, 0.5),
}
