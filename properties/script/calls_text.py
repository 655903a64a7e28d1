"""The calls that a reproducer makes, and how it tells that they went wrong."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.written import Written, bits_dtype
from attncheck.properties.readback.equal_scores import is_nonzero
from attncheck.properties.script import reference_text
from attncheck.properties.script.data import Data
from attncheck.properties.script.recording import Pass, Wrong
from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.reference.errors import InputError
from attncheck.reference.tensors import GRADIENT_NAMES, RESULTS

_MOST_SCORES = 2**28  # in one sequence, which the script's reference holds whole

PASSES = """\
def forward(given, needs_grad=()):
    leaves = {{name: given[name].detach().requires_grad_() for name in needs_grad}}
    keywords = {{**given, **leaves}}
    q, k, v, dout = (keywords.pop(name, None) for name in ("q", "k", "v", "dout"))
    dlse = keywords.pop("dlse", None)
    results = kernel(q, k, {v}, **keywords)
    out, lse = results if isinstance(results, (tuple, list)) else (results, None)
    return {{"out": out, "lse": lse, "leaves": leaves, "dout": dout, "dlse": dlse}}
"""
# For a kernel that writes into `out`, takes dO with its inputs, or returns further results.
SERVING_PASSES = """\
def forward(given, needs_grad=()):
    leaves = {{name: given[name].detach().requires_grad_() for name in needs_grad}}
    keywords = {{**given, **leaves}}
    q, k, v, dout = (keywords.pop(name, None) for name in ("q", "k", "v", "dout"))
    dlse = keywords.pop("dlse", None)
    results = kernel(q, k, {v}, {dout}**keywords)
    if not isinstance(results, dict):
        results = results if isinstance(results, (tuple, list)) else [results]
        results = dict(zip(("out", "lse", "max_logit"), results))
    if given.get("out") is not None:
        results["out"] = given["out"]
    return {{"lse": None, **results, "leaves": leaves, "dout": dout, "dlse": dlse}}
"""
BACKWARD = """\
def backward(results):
    leaves, names = results["leaves"], ["out"] if results["dlse"] is None else ["out", "lse"]
    outputs, given = [results[x] for x in names], [results["d" + x] for x in names]
    found = torch.autograd.grad(outputs, [*leaves.values()], given, materialize_grads=True)
    results.update({"d" + name.removesuffix("_logits"): x for name, x in zip(leaves, found)})
"""
_DIRTY = {
    "cpu": "torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN",
    "cuda": (
        "# Leave NaN in the memory that is allocated next.\n"
        "junk = [torch.full((2**n,), torch.nan, device=device) for n in [*range(7, 24)] * 8]\n"
        "del junk"
    ),
}
_REFILL = """\
for name, each in given.items():
    if torch.is_tensor(each):  # the same tensors, with new contents
        earlier[name].untyped_storage().copy_(each.untyped_storage())
        given[name] = earlier[name]"""


def described(step: Pass, data: Data) -> Pass:
    """Return the pass with expressions for its arguments, as the functions below take it."""
    keys = step.call.translation.keys
    pages = keys.page_count if keys.paged else None
    used = {x: y for x, y in step.arguments.items() if y is not None or x not in ("v", "dout")}
    pools = [
        x for x, placed in step.call.translation.operands.placed.items() if placed.storage.paged
    ]
    texts = {x: data.expression(x, y, pages if x in pools else None) for x, y in used.items()}
    return dataclasses.replace(step, arguments=texts)


def given(step: Pass, name: str = "given") -> str:
    lines = (f"    {x}={y}," for x, y in step.arguments.items())
    return "\n".join([f"{name} = dict(", *lines, ")"])


def running(step: Pass, arguments: str, results: str) -> str:
    if step.direction == "backward":
        return f"backward({results})"
    return f"{results} = forward({arguments}{f', {[*step.leaves]}' * bool(step.leaves)})"


def making(steps: Sequence[Pass], judged: Call, trial: str | None, device: str) -> Iterator[str]:
    """Yield the calls. The judged one has `given` and `results`; another may come between."""
    names = {x.call: ("earlier", "other") for x in steps} | {judged: ("given", "results")}
    if trial == "graphs":
        yield from _in_a_graph(steps, judged)
        return
    for step in steps:
        if step.direction == "forward":
            yield given(step, names[step.call][0])
            if step.call is judged and trial == "stale:contents":
                yield _REFILL
        if trial == "freed":
            yield _DIRTY[device]
        if step.direction == "backward" and (fitted := _fitted_dout(step.call)):
            yield fitted
        yield running(step, *names[step.call])


def refusable(lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines, of which the last is a call that the kernel may refuse."""
    *before, call = lines
    yield from before
    yield f"try:\n    {call}\nexcept Exception as error:"
    yield '    print("The kernel refused, as it may:", repr(error))\n    return False'


def _fitted_dout(call: Call) -> str | None:
    """Return the line that gives dO the shape of out, if the kernel left out some spare rows."""
    if call.parts is None:
        return None
    return 'results["dout"] = given["dout"][tuple(map(slice, results["out"].shape))]'


def _part(call: Call, tensor: str) -> str:
    """Return the index that takes the case's own part out of a larger result."""
    if call.parts is None or tensor not in call.parts:
        return ""
    return f"[{', '.join(f'{x.start or 0}:{x.stop}' for x in call.parts[tensor])}]"


def _in_a_graph(steps: Sequence[Pass], judged: Call) -> Iterator[str]:
    first = [each for each in steps if each.call is steps[0].call]
    passes = {x.direction: running(x, "earlier", "results") for x in first}.values()
    yield given(steps[0], "earlier")
    yield "stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()\ntorch.cuda.synchronize()"
    for context in ("torch.cuda.stream(stream)", "torch.cuda.graph(graph, stream=stream)"):
        yield "\n    ".join([f"with {context}:", *passes])
    yield given(next(each for each in steps if each.call is judged))
    yield _REFILL
    yield "graph.replay()"


def comparing(kernel: Kernel, wrong: Wrong, data: Data, *, computes: bool) -> Iterator[str]:
    """Yield the comparison with the float64 reference, by the one rule that the tensor broke.

    Unless the script `computes` that reference, it holds its results.
    """
    (call, tensor, measured, expected), case = wrong, wrong.call.problem.case
    if case.scores // case.batch > _MOST_SCORES:
        raise InputError("the case is too large for a script's plain reference; use a smaller one")

    def as_given(values: Tensor, scale: float) -> Tensor:
        values = call.translation.regrouped(tensor, values) if kernel.interleaved else values
        values = values / (math.log(2) if tensor == "lse" and kernel.lse_base == "2" else 1)
        return values * (scale if tensor == "dsink" and kernel.scaled_sinks else 1)

    wanted = None if computes else as_given(expected.value, case.softmax_scale)
    yield reference_text.reference(kernel, call, tensor, data, wanted) + "\n"
    sigma = as_given(expected.sigma, abs(case.softmax_scale))
    is_local, result = measured.worst > WORST_LIMIT, f'results["{tensor}"]{_part(call, tensor)}'
    if not RESULTS[tensor].side:
        yield f"got, wanted = {result}.double(), sum(map(expected, range({case.batch})))"
        yield from ["wanted = wanted[: len(got)]"] * (call.parts is not None)
    else:
        lengths = case.lengths_k if RESULTS[tensor].side == "k" else case.lengths_q
        chosen = [measured.index[0]] if is_local else [*range(case.batch)]
        sigma = torch.cat([sigma[b, :, : lengths[b]] for b in chosen], 1)
        sequences = f"{chosen}" if is_local else f"range({case.batch})"
        taken = reference_text.taken(call, tensor, result)
        yield f"got = torch.cat([{taken} for b in {sequences}], 1)"
        yield f"wanted = torch.cat([expected(b) for b in {sequences}], 1)"
    yield "# For each element, the error that the roundings of a sound kernel can bring."
    yield f"sigma = {data.compact('sigma', sigma.float().clamp_min(2.0**-126))}"
    yield "errors = torch.where((got == wanted) | sigma.isinf(), 0, (got - wanted) / sigma)"
    yield "errors = errors.detach().nan_to_num(torch.inf, torch.inf, torch.inf)"
    yield "place = tuple(map(int, torch.unravel_index(errors.abs().argmax(), errors.shape)))"
    yield "found, right = got[place].item(), wanted[place].item()"
    yield f'print(f"{tensor}{{list(place)}}: got {{found:.7g}}, expected {{right:.7g}}")'
    live = "errors[((got != 0) | (wanted != 0)) & sigma.isfinite()]"
    name, figure, limit = "largest", "errors.abs().max()", WORST_LIMIT
    if not is_local and measured.rms > measured.rms_limit:
        name, figure, limit = "RMS", f"{live}.square().mean().sqrt()", measured.rms_limit
    elif not is_local:
        signed = "(errors * wanted.sign())" if measured.mean == measured.bias else "errors"
        name, figure, limit = "mean", f"{signed}{live[6:]}.mean().abs()", measured.mean_limit
    yield f"error = {figure}.item()"
    yield f'print(f"The {name} error is {{error:,.1f}} sigma, where {limit:.2g} is allowed.")'
    yield f"return error > {limit:.4g}"


def checking_form(call: Call) -> Iterator[str]:
    for name, (shape, dtype) in call.forms().items():
        yield f'each, form = results["{name}"], ({shape}, {dtype})'
        yield "if each is not None and (each.shape, each.dtype) != form:"
        yield f'    print("{name} is", (tuple(each.shape), each.dtype), "and should be", form)'
        yield "    return True"
    yield "return False"


def checking_memory(steps: Sequence[Pass], data: Data) -> Iterator[str]:
    call = steps[0].call
    writable = Written(call.problem, call.translation, call.tensors()).writable()
    yield given(steps[0])
    for name in writable:
        yield f'old_{name} = given["{name}"].clone()'
    yield "memory = {name: x.untyped_storage() for name, x in given.items() if torch.is_tensor(x)}"
    yield "before = {name: each.tolist() for name, each in memory.items()}"
    yield from (running(step, "given", "results") for step in steps)
    for name, (part, slots) in writable.items():
        index = ", ".join(f"{x.start or 0}:{x.stop}" for x in part)
        view = f"[{index}].view({bits_dtype(call.arguments[name])})"
        yield f'now, old = given["{name}"]{view}, old_{name}{view}  # it may write the new slots'
        yield f"now.copy_(torch.where({data.compact('new', slots)}, old, now))"
    yield "changed = [name for name, each in memory.items() if each.tolist() != before[name]]"
    yield 'print("The memory of these inputs changed:", changed)'
    yield "return bool(changed)"


def checking_bits(steps: Sequence[Pass], deterministic: str) -> Iterator[str]:
    gradients = [GRADIENT_NAMES[name] for name in steps[-1].leaves if len(steps) > 1]
    names = ["out", "lse", *gradients * (deterministic == "both")]
    yield given(steps[0])
    yield "runs = []\nfor _ in range(20):"
    yield from (f"    {running(step, 'given', 'results')}" for step in steps)
    yield f"    names = [x for x in {names} if results[x] is not None]"
    yield "    runs.append({x: results[x].detach().nan_to_num() for x in names})"
    yield "differ = {x for run in runs for x in run if not run[x].equal(runs[0][x])}"
    yield 'print("Not the same in every call:", sorted(differ))'
    yield "return bool(differ)"


def comparing_bits(ours: Pass, theirs: Pass) -> Iterator[str]:
    """Yield two calls, and the comparison of the rows that they have in common."""
    assert theirs.call.counterpart is not None
    sequence, first, place = theirs.call.counterpart
    rows = theirs.call.problem.case.lengths_q[place]
    for step, name, start in ((ours, "ours", (sequence, first)), (theirs, "theirs", (place, 0))):
        yield given(step)
        yield running(step, "given", "results")
        storage, begin = step.call.translation.outputs, start[1]
        if storage.flat:
            begin += int(storage.starts[start[0]])
        tokens, outer = f"{begin}:{begin + rows}", f"{start[0]}, " * (not storage.flat)
        out = f"{outer}{':, ' * (storage.token_axis == 2)}{tokens}"
        yield f'{name} = [results["out"][{out}].float()]'
        yield 'if results["lse"] is not None:'
        yield f'    {name}.append(results["lse"][{outer}:, {tokens}].clone())'
    yield "differ = sum(int(((x < y) | (x > y)).sum()) for x, y in zip(ours, theirs))"
    yield 'print(differ, "elements of the same rows differ between the two calls")'
    yield "return differ > 0"


def showing_dropout(steps: Sequence[Pass], data: Data) -> Iterator[str]:
    yield "# Q is 0 and V is one-hot, so an element of out is 0 where its weight is dropped."
    yield "same = True"
    for step in steps:
        kept = is_nonzero(step.call.given["out"].detach())
        yield given(step)
        yield running(step, "given", "results")
        yield 'print((results["out"] != 0).int())'
        yield f'same &= (results["out"] != 0).equal({data.compact("kept", kept)})'
    yield 'print("These are the masks that the comment above describes:", same)'
    yield "return same"
