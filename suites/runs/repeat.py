"""`run --like`: the kernels and cases of an earlier run, and cases for what is new since."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from attncheck.kernels import naming
from attncheck.kernels.contract import Kernel
from attncheck.properties.autotuning import pins
from attncheck.reference.base_case import BaseCase
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError
from attncheck.reference.family import parse_case
from attncheck.suites import claims, files
from attncheck.suites.combinations import possible_labels
from attncheck.suites.drawing.claim_cases import cases_for
from attncheck.suites.runs import checkouts
from attncheck.suites.runs.discovery import open_runs
from attncheck.suites.runs.stored_run import Record, StoredRun
from attncheck.suites.suite import load
from attncheck.suites.workers.timeouts import DEFAULT_TIMEOUT

Trials = tuple[str, ...] | None  # None leaves them to the suite


@dataclass
class EarlierKernel:
    run: StoredRun  # the first that has it
    name: str
    cases: dict[BaseCase, Trials] = field(default_factory=dict)

    @property
    def about(self) -> claims.About:
        return self.run.about(self.name)

    @property
    def op(self) -> str:
        return claims.schema_of(self.about).op

    @property
    def identity(self) -> naming.Identity:
        return self.run.identity(self.name)

    def claimed(self, kernel: Kernel, about: claims.About) -> Choices:
        """Return what it claimed. If its run does not say, return what it is known to have."""
        if recorded := claims.claims_of(self.about):
            return recorded
        is_ours = ":" not in kernel.identity.place and not kernel.source
        if not is_ours and self.about.get("source_digest") != about["source_digest"]:
            return claims.shown_by(self.cases, kernel.choices)
        labels, every = {*self.about.get("features", ())}, {*possible_labels(kernel.choices)}
        drawable = set() if is_ours else every
        with contextlib.suppress(InputError):  # what its suite left out says nothing of claims
            drawable = {*possible_labels(load(self.run.header.get("suite", "")).of(kernel.op).draw)}
        return claims.with_only(labels | (every - drawable), kernel.choices.schema)


@dataclass(frozen=True)
class Repetition:
    """What one kernel is given."""

    follows: EarlierKernel | None
    cases: dict[BaseCase, Trials]
    new_claims: list[str]
    undrawn: list[str]  # new claims that no case could be drawn for


class Earlier:
    def __init__(self, path: Path, architecture: str) -> None:
        """Read the runs. Of runs on several architectures, take this one's if there are any."""
        runs = open_runs([path])
        runs = [run for run in runs if run.architecture == architecture] or runs
        self.timeout = max(run.header.get("timeout") or DEFAULT_TIMEOUT for run in runs)
        found: dict[object, EarlierKernel] = {}
        for run in runs:
            keys = {name: run.identity(name).key for name in run.header["kernels"]}
            for line, record in run.records():
                if not record.get("shrunk"):
                    name = record["kernel"]
                    earlier = found.setdefault(keys[name], EarlierKernel(run, name))
                    try:
                        earlier.cases[parse_case(record["case"])] = _trials(record)
                    except (InputError, TypeError) as error:
                        raise run.damaged(line, error) from None
        if not found:
            raise InputError(f"{path} has no case to repeat")
        self._kernels = list(found.values())
        self.digest = files.digest(repr({each.name: each.cases for each in self._kernels}))

    def addresses(self) -> list[str]:
        """Return the `--kernel` values that find the earlier kernels in this checkout."""
        return [checkouts.address_here(each.run, each.name) for each in self._kernels]

    def require_this_checkout(self, kernels: Sequence[Kernel]) -> None:
        """Raise `InputError` if some kernel comes from the earlier run's checkout."""
        for kernel in kernels:
            if earlier := self._counterpart(kernel, kernels):
                checkouts.require_this_checkout(earlier.run, earlier.name, kernel)

    def repetition(
        self, kernel: Kernel, about: claims.About, among: Sequence[Kernel], seed: int, *, gpu: bool
    ) -> Repetition:
        """Return its counterpart's cases, or all if it has none, and cases for its new claims."""
        follows = self._counterpart(kernel, among)
        chosen = [follows] if follows else [x for x in self._kernels if x.op == kernel.op]
        kernel.require_family((chosen or self._kernels)[0].op, "the run that --like names")
        cases = {case: trials for each in chosen for case, trials in each.cases.items()}
        before = (
            follows.claimed(kernel, about) if follows else claims.shown_by(cases, kernel.choices)
        )
        new = [*claims.new_claims(before, kernel.choices)]
        drawn = cases_for(new, kernel, load("smoke", gpu=gpu), seed) if new else {}
        if more := sorted(claims.new_properties(follows.about if follows else {}, about)):
            cases = {
                x: y if y is None else (*dict.fromkeys([*y, *more]),) for x, y in cases.items()
            }
        cases |= {case: None for each in drawn.values() for case in each if case not in cases}
        refused = map(parse_case, follows.about.get("refused", ()) if follows else ())
        admitted = [x for x in refused if x not in cases and not kernel.choices.refusal(x)]
        cases |= dict.fromkeys(admitted)
        names = [*map(str, new), *["what its predicate refused"] * bool(admitted)]
        undrawn = [str(claim) for claim, each in drawn.items() if not each]
        return Repetition(follows, cases, names, undrawn)

    def _counterpart(self, kernel: Kernel, among: Sequence[Kernel]) -> EarlierKernel | None:
        """Return the earlier kernel that this one follows: the same one, or else the only one."""
        olds, news = [x.identity for x in self._kernels], [x.identity for x in among]
        same = [self._kernels[i] for i, j in naming.pairs(olds, news) if among[j] is kernel]
        return same[0] if same else self._kernels[0] if len(olds) == 1 else None


def _trials(record: Record) -> Trials:
    """Return the trials to repeat, or None if the case stopped early and may now go further."""
    is_whole = record["status"] == "pass" or "trial" in record
    trials = tuple(map(str, record.get("trials", ())))
    # The candidate may have configurations that the earlier kernel lacked.
    return trials + (pins.PROPERTY,) * any(map(pins.is_pin, trials)) if is_whole else None
