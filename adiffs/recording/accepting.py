"""`adiffs record --baseline`: accepting a candidate's drift and its weaker declarations."""

import glob
from collections.abc import Iterator, Mapping

from attncheck.adiffs.acceptance import Acceptance, Growth
from attncheck.adiffs.entry import rounded_up
from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.recording.editing import Draft
from attncheck.reference.wording import paragraph


def accept(gate: Gate, drafts: Mapping[str, Draft], reason: str) -> Iterator[tuple[str, bool]]:
    """Yield a paragraph for each kernel that has changed so, and whether that was recorded."""
    for changes in (each for each in gate.changes if each.weakenings or each.growth):
        candidate = changes.comparison.candidate
        acceptance = Acceptance(
            kernel=(glob.escape(candidate.identity.shortest(x.identity for x in gate.results)),),
            baseline=changes.comparison.baseline_id,
            declares=tuple(each.declares for each in changes.weakenings),
            drift={name: Growth(*map(rounded_up, x)) for name, x in changes.growth.items()},
            reason=reason,
        )
        lines = [f"It declares {each}." for each in changes.weakenings]
        lines += [
            f"The error of {name} is {x.mean:g} times the baseline's, and in part {x.largest:g}."
            for name, x in acceptance.drift.items()
        ]
        if reason:
            drafts[candidate.architecture].append("accepted", acceptance.written())
        else:
            lines.append("Fix it, or pass --reason to ship with it.")
        verb = "RECORDED" if reason else "NOT RECORDED"
        yield paragraph(f"{verb} change from the baseline, {candidate.title}", lines), bool(reason)
