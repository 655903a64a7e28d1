"""The body of a reproducer, for a failure of an operator's values."""

from collections.abc import Iterator

from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.check import Setup
from attncheck.properties.operators.call import Call
from attncheck.properties.script.data import Data
from attncheck.properties.selection import TrialSelection
from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.properties.verdict.result import Result
from attncheck.reference.errors import InputError
from attncheck.reference.operators.operator import Operator
from attncheck.reference.operators.simulation import Problem, expect

_COMPARISON = """\
errors = (got.double() - expected).abs().masked_fill(allowed.isinf(), 0)
print("The largest error is", float((errors / allowed).max()), "times what rounding allows.")
return not bool((errors <= allowed).all())"""


def body(operator: Operator, setup: Setup, failure: Result, data: Data) -> Iterator[str]:
    """Yield the lines. The expected values are stored, in the kernel's own layout."""
    kernel, device, case, name = setup.kernel, setup.device, failure.case, str(failure.tensor)
    is_raised = failure.kind in ("error", "crash", "hang")
    is_plain = name in failure.measurements and failure.measurements[name].worst > WORST_LIMIT
    problem = Problem.of(operator, case, device)
    call = Call(kernel, problem, Tuners(setup.observer, device, TrialSelection()).observer)
    is_updated = any(call.arguments.get(x) is not None for x in operator.updated) and name != "out"
    if failure.trial or not (is_raised or (is_plain and not is_updated)):
        raise InputError(
            "for this family, a script shows only an error, or a wrong returned element"
        )
    yield "given = {"
    yield from (f"    {x!r}: {data.expression(x, y)}," for x, y in call.arguments.items())
    yield "}"
    leaves = [x for x in problem.gradients.values() if x in (kernel.gradients or [x])]
    leaves *= kernel.gradients != ()
    yield f"leaves = [given[name].requires_grad_() for name in {leaves}]"
    if call.works_in_place:
        yield f"given |= {{name: given[name].clone() for name in {leaves}}}"
    yield f"results = kernel(*[given.pop(name) for name in {call.operands}], **given)"
    yield "results = results if isinstance(results, (tuple, list)) else [results]"
    places = [*operator.shapes(case)]
    if not is_raised:
        call.run()
        problem = problem.through(call.upstream)
    if name in problem.gradients or (is_raised and leaves):
        upstream = [
            data.compact(f"d{x}", operator.stored(case, x, y)) for x, y in problem.upstream.items()
        ]
        yield f"outputs = [results[n] for n in {[*map(places.index, problem.upstream)]}]"
        yield f"upstream = [{', '.join(upstream)}]"
        yield "gradients = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)"
    if is_raised:
        yield "return False"
        return
    (expectation := expect(problem, kernel.arithmetic)).confirm()
    like, expected = problem.gradients.get(name, name), expectation.tensors[name]
    yield (
        f"got = gradients[{leaves.index(like)}]"
        if like != name
        else f"got = results[{places.index(name)}]"
    )
    for part, each in (("expected", expected.value), ("allowed", WORST_LIMIT * expected.sigma)):
        yield f"{part} = {data.compact(part, operator.stored(case, like, each))}"
    yield _COMPARISON
