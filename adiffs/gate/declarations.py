"""What a candidate promises less than its baseline did. Each makes our checks easier to pass."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

from attncheck.adiffs.results import ResultTable
from attncheck.properties.selection import members, property_of
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.choices import describe
from attncheck.reference.family import stored_case
from attncheck.reference.tensors import GRADIENT_NAMES
from attncheck.reference.wording import count
from attncheck.suites import files
from attncheck.suites.claims import PROMISES, About, claims_of, determinism, invariance


@dataclass(frozen=True)
class Weakening:
    declares: str  # as an acceptance names it
    was: str
    #: What the baseline tested, and the candidate gives up by it.
    cases: Collection[str] = ()
    tensors: Collection[str] = ()
    properties: Collection[str] = ()

    def __str__(self) -> str:
        return f"{self.declares} (was {self.was})"


def weakenings(old: ResultTable, new: ResultTable) -> list[Weakening]:
    """Return what some run of the candidate declares that is weaker than every baseline run's."""
    found: dict[str, Weakening] = {}
    for now in _distinct(new.abouts):
        against = [{x.declares: x for x in _weaker(y, now, old)} for y in _distinct(old.abouts)]
        found |= {key: x for key, x in against[0].items() if all(key in each for each in against)}
        found |= {each.declares: each for each in _narrower(old, new, now)}
    if refused := new.refused & {*itertools.compress(old.cases, old.tested)}:
        # An acceptance must not cover a predicate that is narrowed again.
        declares = f"accepts=predicate {files.digest(str(sorted(refused)))[:8]}"
        found[declares] = Weakening(
            declares, f"true of {count(len(refused), 'more case')}", refused
        )
    return list(found.values())


def _weaker(before: About, now: About, old: ResultTable) -> Iterator[Weakening]:
    arithmetics = [Arithmetic(**each.get("arithmetic", {})) for each in (before, now)]
    for name, value in arithmetics[1].looser_than(arithmetics[0]).items():
        yield Weakening(
            f"arithmetic.{name}={value}".lower(), str(vars(arithmetics[0])[name]).lower()
        )
    exempt = members(before.get("exempt", ()))
    for name in now.get("exempt", ()):
        if added := {x for x in members([name]) - exempt if property_of(x) not in exempt}:
            yield Weakening(f"exempt={name}", "not", properties={*map(property_of, added)})
    # An earlier release did not record the rest, but its results show some.
    shown = {
        "cuda_graphs": "graphs" in old.properties,
        "empty_rows": old.where("empty_rows", bool).any(),
    }
    was = before.get("declared") or {name: str(each).lower() for name, each in shown.items()}
    if not (declared := now.get("declared")):
        return

    def weakened(name: str) -> partial[Weakening]:
        return partial(Weakening, f"{name}={declared.get(name) or 'none'}", was.get(name, "more"))

    if determinism(declared) < determinism(was):
        yield weakened("deterministic")()
    if invariance(declared) < invariance(was):
        yield weakened("batch_invariant")(properties=["batch-invariance"])
    for name, promised in PROMISES.items():
        if was.get(name) == "true" != declared.get(name):
            yield weakened(name)(properties=[promised])
    if was.get("empty_rows") == "true" != declared.get("empty_rows"):
        rows = old.where("empty_rows", bool)
        yield weakened("empty_rows")(cases={*itertools.compress(old.cases, rows)})
    if declared.get("empty_lse") == "none" != was.get("empty_lse", "none"):
        yield weakened("empty_lse")()
    if (gradients := declared.get("gradients", "any")) not in ("any", was.get("gradients")):
        kept = {*map(GRADIENT_NAMES.get, gradients.split(","))}
        if lost := [x for x in old.tensors if x in GRADIENT_NAMES.values() and x not in kept]:
            yield weakened("gradients")(tensors=lost)


def _narrower(old: ResultTable, new: ResultTable, now: About) -> Iterator[Weakening]:
    """Yield each claim that no longer takes in some case that the baseline tested."""
    lost = {*itertools.compress(old.cases, old.tested)} - {
        *itertools.compress(new.cases, new.tested)
    }
    claims = claims_of(now)
    if claims is None or all(each.get("claims") == now["claims"] for each in old.abouts):
        return
    cases = {text: case for text in lost if claims.refusal(case := stored_case(text))}
    for field, allowed in claims.allowed.items():
        if refused := {text for text, case in cases.items() if claims.refusal(case, field)}:
            yield Weakening(f"accepts.{field}={describe(allowed)}", "wider", cases=refused)


def _distinct(abouts: list[dict[str, object]]) -> list[dict[str, object]]:
    return list({str(each): each for each in abouts}.values())
