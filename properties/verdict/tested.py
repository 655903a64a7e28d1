"""What counts as tested. Runs, the pytest plugin and the gate all ask here."""

from collections import Counter

from attncheck.properties.verdict.result import TESTED, Result
from attncheck.reference.wording import count


def is_accurate(result: Result, *, under_defect: bool) -> bool:
    """Return whether the errors are roundings: it passed, or its own values were only imprecise."""
    is_slight = result.kind == "imprecise" and not result.trial and not under_defect
    return result.status == "pass" or is_slight


def why_untested(counts: Counter[str], accurate: int) -> str | None:
    """Return why these results, counted by status, say nothing of a kernel; or None if they do."""
    tested = sum(counts[status] for status in TESTED)
    if not tested:
        return "nothing was tested"
    if tested <= counts["oom"]:  # those that are left are the trivial ones
        return f"{count(counts['oom'], 'case')} did not fit in memory, and only {tested:,} did"
    if not accurate and not counts["fail"]:
        return "every case hit a known defect, so nothing was shown to work"
    return None
