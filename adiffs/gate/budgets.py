"""What the gate makes of runs and gaps whose sigmas are in different versions of the budget."""

from collections.abc import Iterator, Sequence

from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.results import Failure, ResultTable, counted
from attncheck.adiffs.ruling import under_budget
from attncheck.reference.wording import count, listing


def fails_by_the_budget_alone(failure: Failure, comparisons: Sequence[Comparison]) -> bool:
    """Return whether it would pass under the version that its baseline was measured in.

    Its errors are still compared with the baseline's as plain numbers, for drift.
    """
    result, versions = failure.result, {x.budgets[0] for x in comparisons} - {failure.run.budget}
    return result.kind == "imprecise" and any(
        all(under_budget(result, name, version).passed for name in result.failing)
        for version in versions
    )


def reservations(results: ResultTable, comparisons: Sequence[Comparison]) -> Iterator[str]:
    for old, new in {each.budgets for each in comparisons if len({*each.budgets}) > 1}:
        yield f"its budget is version {new}, and the baseline's version {old}"
    uncovered = (x for x in counted(results.failures) if x.ruling.left)
    if cases := sum(fails_by_the_budget_alone(each, comparisons) for each in uncovered):
        yield f"{count(cases, 'case')} outside this budget, though inside the baseline's"
    gaps = {
        (gap.name, gap.budget, gap.budget in failure.result.earlier): None
        for failure in results.failures
        for gap in (*failure.ruling.entries, *failure.ruling.outgrown)
        if gap.is_gap and gap.budget != failure.run.budget
    }
    for version, is_converted in sorted({(version, is_so) for _, version, is_so in gaps}):
        names = listing([name for name, *rest in gaps if rest == [version, is_converted]], most=4)
        how = "so it was judged in those sigmas" if is_converted else "whose sigmas may differ"
        yield f"{names} measured under budget version {version}, {how}"
