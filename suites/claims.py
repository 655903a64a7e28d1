"""What a kernel claims, as a run records it, and what it claims beyond an earlier kernel."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from attncheck.properties.selection import members, property_of
from attncheck.reference.base_case import DEFAULT_OP, BaseCase, Schema
from attncheck.reference.choices import Allowed, Choices, describe
from attncheck.reference.family import FAMILIES
from attncheck.reference.fields import write_value
from attncheck.suites.combinations import possible_labels

if TYPE_CHECKING:  # the gate must not need torch
    from attncheck.kernels.contract import Kernel

About = Mapping[str, Any]  # a kernel's table in `run.json`

#: The declarations that each switch a property on.
PROMISES = {
    "cuda_graphs": "graphs",
    "lse_gradient": "lse-gradient",
    "rejects_bad_metadata": "reject-or-be-right",
}
_DECLARED = (
    *("deterministic", "cuda_graphs", "empty_rows", "empty_lse", "gradients", "lse_gradient"),
    *("layout", "align", "lse_base", "interleaved", "exclusive_window", "scaled_sinks"),
    *("batch_invariant", "out_layout", "rejects_bad_metadata"),
)
_OF_TOKENS = [f"batch-invariance:{each}" for each in ("decode", "last-chunk", "first-chunk")]
_MOST_LISTED = 12  # new values of one field that are each a claim


@dataclass(frozen=True)
class Claim:
    """Some values of one field: those that are `allowed`, or any, but for those `excluded`."""

    field: str
    allowed: Allowed | None
    excluded: Allowed = ()

    def has(self, value: Any) -> bool:
        return (self.allowed is None or _is_in(value, self.allowed)) and not _is_in(
            value, self.excluded
        )

    def holds(self, case: BaseCase) -> bool:
        if not case.depends_on(self.field):
            return False
        value = getattr(case, self.field)
        return any(map(self.has, value if isinstance(value, tuple) else (value,)))

    def __str__(self) -> str:
        if self.allowed and not self.excluded:
            return f"{self.field}={write_value(self.allowed[0])}"
        return f"{self.field} other than {describe(self.excluded)}"


def claims_of(about: About) -> Choices | None:
    """Return the recorded claims. A feature that did not exist then was not claimed."""
    if (written := about.get("claims")) is None:
        return None
    schema = schema_of(about)
    off = {name: [value] for name, value in schema.off.items()}
    known = {name: x for name, x in (off | written).items() if name in schema.facts}
    return Choices({name: x for name, x in known.items() if x}, schema)


def schema_of(about: About) -> Schema:
    return FAMILIES[about.get("op", DEFAULT_OP)].case.schema


def with_only(labels: Collection[str], schema: Schema) -> Choices:
    """Return the cases that have no feature but these."""
    off = {name: [schema.off[name]] for name, x in schema.labels.items() if x not in labels}
    return Choices(off, schema)


def shown_by(cases: Collection[BaseCase], claims: Choices) -> Choices:
    """Return the part of the claims that the cases reach, as far as it can be listed."""
    shown, schema = Choices(schema=claims.schema), claims.schema
    for field in {*claims.allowed, *schema.off}:
        seen = (*{getattr(case, field) for case in cases if case.depends_on(field)},)
        is_listed = isinstance(claims.allowed.get(field), tuple)
        if is_listed or (field in schema.off and {*seen} <= {schema.off[field]}):
            shown.allowed[field] = (*seen, *([schema.off[field]] if field in schema.off else []))
    return shown


def new_claims(old: Choices, new: Choices) -> Iterator[Claim]:
    """Yield what `new` allows and `old` does not."""
    for field in (each for each in new.schema.facts if each in old.allowed):
        before, now = old.allowed[field], new.allowed.get(field)
        if mark := new.schema.qualifiers.get(field):
            parents = new.allowed.get(mark.parent)
            if parents is not None and not any(map(mark.when, parents)):
                continue
        if isinstance(now, tuple):
            added = [each for each in now if not _is_in(each, before)]
            if len(added) <= _MOST_LISTED:
                yield from (Claim(field, (each,)) for each in added)
                continue
        if now is None or not _is_within(now, before):
            yield Claim(field, now, before)


def declarations(kernel: "Kernel") -> dict[str, str]:
    """Return those that limit no case, as a run records them."""
    declared = {name: write_value(getattr(kernel, name)) for name in _DECLARED}
    return declared | ({"gradients": "any"} if kernel.gradients is None else {})


def new_properties(old: About, new: About) -> frozenset[str]:
    """Return the properties that ask more of the kernel than they did of the earlier one."""
    before, now = old.get("declared", {}), new.get("declared", {})
    names = members(old.get("exempt", ())) - members(new.get("exempt", ()))
    for declaration, name in PROMISES.items():
        if now.get(declaration) == "true" != before.get(declaration):
            names |= {name}
    if determinism(now) > determinism(before):
        names |= {"repeat"}
    if invariance(now) > invariance(before):
        names |= {"batch-invariance"}
    return names - members(new.get("exempt", ()))


def determinism(declared: Mapping[str, str]) -> int:
    """Return the number of passes that are declared to give the same bits each time."""
    return {"forward": 1, "both": 2}.get(declared.get("deterministic", "none"), 0)


def invariance(declared: Mapping[str, str]) -> int:
    """Return how much a result's bits are declared not to depend on."""
    return {"sequences": 1, "tokens": 2}.get(declared.get("batch_invariant", "none"), 0)


def untried_promises(
    declared: Mapping[str, str], exempt: Iterable[str], trials: Collection[str]
) -> list[str]:
    """Return the declarations that only a trial can test, where none of these trials did."""
    owed = {
        "batch_invariant": (invariance(declared) > 0, ["batch-invariance"]),
        'batch_invariant="tokens"': (invariance(declared) > 1, _OF_TOKENS),
        "rejects_bad_metadata": (
            declared.get("rejects_bad_metadata") == "true",
            ["reject-or-be-right"],
        ),
    }
    met = {*trials, *map(property_of, trials), *members(exempt)}
    return [
        declaration
        for declaration, (is_made, names) in owed.items()
        if is_made and met.isdisjoint(names) and property_of(names[0]) not in members(exempt)
    ]


def unreached(claims: Choices, kinds: Iterable[str]) -> list[str]:
    """Return the claimed features and dtypes that are not among those that cases had."""
    seen = {*kinds}
    return [
        x for x in (*possible_labels(claims), *claims.allowed.get("dtype", ())) if x not in seen
    ]


def _is_in(value: Any, allowed: Allowed) -> bool:
    return (isinstance(value, int) or not isinstance(allowed, range)) and value in allowed


def _is_within(some: Allowed, others: Allowed) -> bool:
    if isinstance(some, range) and isinstance(others, range):
        some = (*some[:2], *some[-1:])
    return all(_is_in(each, others) for each in some)
