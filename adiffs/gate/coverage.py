"""Whether the candidate was tested: at all, as far as its baseline, and in what it newly claims."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.gate.finding import Finding, finding
from attncheck.adiffs.gate.regressions import OlderEntries, can_tell
from attncheck.adiffs.results import ResultTable, Rows
from attncheck.properties.verdict.tested import Extent, why_untested
from attncheck.reference.choices import Choices
from attncheck.reference.family import stored_case
from attncheck.reference.wording import count, listing
from attncheck.suites import claims
from attncheck.suites.runs.paths import named

LOST, UNTESTED_CLAIM = "lost coverage", "untested claim"
# Two runs with one seed and a time limit end at different cases, so a few may go unrepeated.
LEAST_SHARE_REPEATED = 0.9
# With these, the features that a run could draw are those that its kernel claimed.
_WHOLE_SUITES = ("smoke", "stress", "nightly", "release", "like")


def findings(
    candidates: Sequence[ResultTable],
    baselines: Sequence[ResultTable],
    comparisons: Sequence[Comparison],
    least: int | None,
) -> Iterator[Finding]:
    for each in candidates:
        if why := _why_untested(each, least):
            yield finding(each, LOST, why)
    for comparison in (each for each in comparisons if each.candidate.tested.any()):
        old, new = comparison.baseline, comparison.candidate
        if losses := list(_losses(comparison)):
            yield finding(new, LOST, losses[0], losses[1:])
        if untested := _untested_claims(comparison)[0]:
            headline = f"it newly claims {listing(untested)}, and no case showed that to work"
            hint = f"Run it with --like {old.runs[0].path}, and claim no more than it takes."
            yield finding(new, UNTESTED_CLAIM, headline, [hint])
    for each in baselines:
        here = [x for x in baselines if x.architecture == each.architecture]
        followers = [x.candidate for x in comparisons if x.baseline is each]
        if not each.tested.any():
            if any(x.tested.any() for x in followers) or not any(x.tested.any() for x in here):
                headline = f"{each.runs[0].path} tested no case of it, so nothing was compared"
                yield finding(each, "empty baseline", headline)
        elif not followers and any(x.architecture == each.architecture for x in candidates):
            hint = "To compare a kernel of another name with it, run that one with --like."
            where = f" ({each.identity.place})" * (each.identity.place != each.kernel)
            yield finding(each, LOST, f"the baseline has it{where}, and no run does", [hint])


def reservations(results: ResultTable, comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Yield a phrase for each way in which the kernel's runs were thin, though none blocks."""
    about = results.abouts[0]
    claimed = claims.claims_of(about) or Choices({}, claims.schema_of(about))
    unreached = claims.unreached(claimed, results.kinds)
    if "claims" not in about:
        unreached = [each for each in unreached if each in about.get("features", ())]
    summaries = [run.summary(results.kernel) for run in results.runs]
    asked = [run.header.get("properties", ["all"]) for run in results.runs]
    yield from Extent(
        counts=_counts(results),
        tensors=results.tensors,
        op=claims.schema_of(about).op,
        unreached=unreached,
        exempt=about.get("exempt", ()),
        properties=() if ["all"] in asked else [*dict.fromkeys(itertools.chain(*asked))],
        untried=sorted(set.intersection(*({*each.get("untried", ())} for each in summaries))),
        untried_promises=claims.untried_promises(
            about.get("declared", {}), about.get("exempt", ()), results.trials
        ),
        left_out=min(each.get("left_out", 0) for each in summaries),
        retried=sum(each.get("retried", 0) for each in summaries),
        mishaps=sum(each.get("mishaps", 0) for each in summaries),
        timed_out=any(each.get("timed_out") for each in summaries),
    ).reservations()
    if skipped := sum(each.get("skipped", 0) for each in summaries):
        yield f"{count(skipped, 'case')} marked as skipped"
    for comparison in comparisons:
        if excused := _untested_claims(comparison)[1]:
            yield f"no case could test its new claim of {listing(excused)}"


def lost_paths(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence if the baseline reached paths of its dispatch that the candidate did not."""
    old, new = comparison.baseline.paths, comparison.candidate.paths
    if new.cases and (lost := [name for name in old.cases if name not in new.cases]):
        lost.sort(key=old.cases.__getitem__)
        yield (
            f"{comparison.candidate.title} did not reach {count(len(lost), 'path')} that the "
            f"baseline did: {named(lost)}. The baseline took the first on {old.examples[lost[0]]}"
        )


def _counts(results: ResultTable) -> Counter[str]:
    """Return the number of cases by status. One that several runs had counts once."""
    order = np.lexsort([results.status == "fail", results.tested]).tolist()  # the last one wins
    statuses = results.status.tolist()
    return Counter({results.cases[row]: statuses[row] for row in order}.values())


def _why_untested(results: ResultTable, least: int | None) -> str | None:
    least = max(least or 0, *(each.get("least_tested", 0) for each in results.abouts))
    why = why_untested(_counts(results), int(results.accurate.sum()), least)
    if not why or (results.tested.any() and not results.reasons):
        return why
    notes = [note for run in results.runs if (note := run.summary(results.kernel).get("note"))]
    notes += [reason for (_, reason), _ in results.reasons.most_common(1)]
    return ": ".join([why, *notes[:1]])


def _losses(comparison: Comparison) -> Iterator[str]:
    """Yield a phrase for each thing that the baseline tested and the candidate did not."""
    old, new = comparison.baseline, comparison.candidate
    before, after = comparison.before, comparison.after
    accepted = [each for each, acceptance in comparison.weakenings if acceptance]
    given_up = {case for each in accepted for case in each.cases}
    owed = old.tested & np.array([case not in given_up for case in old.cases], bool)
    if is_recast := len({*comparison.budgets}) > 1:  # then a check may be too blunt by that alone
        owed[before[new.status[after] == "uninformative"]] = False
    if (lost := after[owed[before] & ~new.tested[after]]).size:
        statuses = Counter(new.status[lost].tolist())
        became = " and ".join(f"{n:,} {status}" for status, n in statuses.most_common())
        why = next(key[1] for key, _ in new.reasons.most_common() if key[0] in statuses)
        yield f"{count(lost.size, 'case')} no longer tested ({became}): {why}"
    # A call that fails has no tensors, and is reported for its failure.
    ran = new.status[after] == "pass"
    for tensor in (x for x in old.tensors if not any(x in each.tensors for each in accepted)):
        had = (old.checked(tensor) & old.accurate & owed)[before]
        # Near the limit of what is informative, a small change of budget tips a case over.
        gone = had & ran & np.isnan(new.number(tensor, "worst"))[after]
        blunt = had & ran & ~new.checked(tensor)[after]
        is_blunt = not is_recast and blunt.sum() > (1 - LEAST_SHARE_REPEATED) * had.sum()
        if gone.any() or is_blunt:
            yield f"{tensor} is no longer checked in {count(int(blunt.sum()), 'case')}"
    excused = {*new.properties, *(name for each in accepted for name in each.properties)}
    if any(each.tensors for each in accepted):
        excused |= {"one-gradient", "inference", "lse-gradient"}
    for name in (each for each in old.properties if each not in excused):
        if ((old.tried([name]) & owed)[before] & ran).any():
            yield f"the {name} property is no longer tried"
    listed = owed & old.listed
    total = len({*itertools.compress(old.cases, listed)})
    repeated = len({old.cases[row] for row in before[listed[before]].tolist()})
    if repeated < LEAST_SHARE_REPEATED * total:
        yield (
            f"only {repeated:,} of the baseline's {count(total, 'case')} were repeated; "
            f"run the candidate with --like {old.runs[0].path}"
        )
    kinds = (name for name, rows in (old.features | old.dtypes).items() if (rows & listed).any())
    if names := [name for name in kinds if name not in new.kinds]:
        yield f"no case has {', '.join(names)} any more"


def _untested_claims(comparison: Comparison) -> tuple[list[str], list[str]]:
    """Return the new claims that no case tested: those that one could have, and the others."""
    old, new = comparison.baseline, comparison.candidate
    before, now = old.abouts[0], new.abouts[0]
    claimed = [_claimed(each) for each in (old, new)]
    left = [*claims.new_claims(claimed[0], claimed[1])] if claimed[0] and claimed[1] else []
    excused = {name for each in new.abouts for name in each.get("undrawn", ())}
    telling = _telling(comparison) if left else new.tested
    for row in np.flatnonzero(telling | (new.status == "uninformative"))[::-1] if left else ():
        case = stored_case(new.cases[row])
        if telling[row]:
            left = [each for each in left if not each.holds(case)]
        else:
            excused.update(str(each) for each in left if each.holds(case))
        if not left:
            break
    untested = [*map(str, left)]
    if "declared" in before and (new.status == "pass").any():
        promised = claims.new_properties(before | {"exempt": []}, now)
        can = {"repeat", "lse-gradient"} | (
            {"graphs"} if new.runs[0].header["device"] != "cpu" else set()
        )
        untested += [f"the {x} property" for x in sorted(promised & can - {*new.properties})]
    return [x for x in untested if x not in excused], [x for x in untested if x in excused]


def _telling(comparison: Comparison) -> Rows:
    """Mark the tested cases, but for those that are wrong under an entry from before the claim."""
    new, older = comparison.candidate, OlderEntries(comparison)
    rows = new.tested.copy()
    for failure in (each for each in new.failures if each.row is not None and each.ruling.covered):
        rows[failure.row] = new.accurate[failure.row] or not older.only_cover(failure, new.entries)
    return rows if can_tell(comparison) else new.tested


def _claimed(results: ResultTable) -> Choices | None:
    about, suite = results.abouts[0], results.runs[0].header.get("suite", "")
    if "claims" in about or "features" not in about or suite.split(" ")[0] not in _WHOLE_SUITES:
        return claims.claims_of(about)
    return claims.with_only(about["features"], claims.schema_of(about))
