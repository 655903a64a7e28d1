"""Failures, verdicts and summaries as plain text."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping, Sequence

import torch

from attncheck.adiffs.entry import Entry
from attncheck.kernels.contract import Kernel
from attncheck.kernels.keywords import CLAIMABLE, KEYWORDS
from attncheck.properties.autotuning import pins
from attncheck.properties.selection import PROPERTIES, members, property_of
from attncheck.properties.triage.causes import Cause
from attncheck.properties.trials import exemptions
from attncheck.properties.verdict import precision
from attncheck.properties.verdict.measurement import WORST_LIMIT, Measurement
from attncheck.properties.verdict.result import LSE_GRADIENT, UNREPEATED, Result, replay_command
from attncheck.properties.verdict.tested import reserved
from attncheck.reference.family import TENSORS
from attncheck.reference.wording import count, for_a_log, listing, paragraph, table
from attncheck.running.plan import Plan
from attncheck.suites.search.tally import Tally

_BUILT_IN = ("mask_mod", "score_mod", "batch_invariant")  # declarations, and options of `tiled`


def _titled(kernel: Kernel) -> str:
    """Return the name that it was asked for by, with the one that it declares if that says more."""
    declared = str(kernel.declarations.get("name", kernel.name))
    is_new = ":" in kernel.name and declared not in (kernel.name, kernel.name.rpartition(":")[2])
    return for_a_log(f"{kernel.name} ({' '.join(declared.split())})") if is_new else kernel.name


def opening(plan: Plan) -> str:
    header = plan.header()
    where = f"{', '.join(header['devices'])} ({header['device_name']}, {header['architecture']})"
    shard = f", shard {plan.shard}" if header["shard"] else ""
    lines = [f"Suite {plan.suite.name} on {where}, seed {plan.seed}{shard}"]
    for kernel in plan.kernels:
        if (repetition := plan.repetition(kernel)) and repetition.new_claims:
            claims = listing(repetition.new_claims)
            lines.append(f"{kernel.name}: adding cases for what that run did not test: {claims}")
    return "\n".join(lines)


def failure(kernel: Kernel, cause: Cause, device: torch.device) -> str:
    example = cause.example
    lines = [example.message, *diagnosis(example)]
    if cause.fits:
        lines.append(precision.advice(kernel.arithmetic, cause.fits))
    if example.repeats in UNREPEATED:
        lines.append(UNREPEATED[example.repeats])
        lines += [f"Case: {example.case}", *(f"Before it: {each}" for each in example.before[-8:])]
    elif example.kind == "leak":
        lines.append(f"Case: {example.case}")
    else:
        label = "Smallest case" if cause.minimal else "Case (not fully shrunk)"
        lines.append(f"{label}: {example.case}")
    lines.append(f"Replay: {replay_command(example, kernel.address, str(device))}")
    return paragraph(f"FAIL {_titled(kernel)}: {example.title}", lines)


def diagnosis(failure: Result) -> list[str]:
    return [*failure.diagnosis, *(failure.key_map.lines() if failure.key_map else ())]


def untried(kernel: Kernel, name: str) -> str:
    """Say why a property that was asked for was not tried."""
    if members([name]) <= exemptions(kernel):
        return f"{name} was not tried, since the kernel is declared exempt"
    if name == "graphs":
        return "graphs was not tried: it needs a GPU, and @attncheck.kernel(cuda_graphs=True)"
    if name == "lse-gradient":
        return "lse-gradient was not tried: it needs gradients, and an LSE whose gradient is used"
    return f"{name} was not tried, since it applied to no case that passed"


def known(tally: Tally, entry: Entry) -> str:
    cases, smallest = tally.known[entry.name]
    headline = (
        f"KNOWN {_titled(tally.kernel)}: {entry.label} {entry.name}, in {count(cases, 'case')}"
    )
    lines = [f"{entry.reason} {entry.link}".strip(), entry.effect(), *filter(None, [entry.source])]
    return paragraph(headline, [*lines, f"Case: {smallest}"])


def progress(tally: Tally) -> str:
    line = f"{tally.kernel.name}: {tally.tested:,} tested, {tally.counts['fail']:,} failed"
    return f"{line}, shrinking" if tally.shrinking else line


def verdict(kernel: Kernel, result: Result, entries: Sequence[Entry]) -> str:
    """Describe one case's result in full."""
    headline = f"{result.status.upper()} {_titled(kernel)}"
    if result.kind:
        headline += f": {result.title}"
    lines = [f"Case: {result.case}", *filter(None, [result.message]), *diagnosis(result)]
    if result.trials and not result.kind:
        held = dict.fromkeys(map(property_of, result.trials))
        lines.append(f"Properties that hold: {', '.join(held)}.")
    lines += [f"Not checked: {name}; {reason}." for name, reason in result.unchecked.items()]
    if result.fits_tighter:
        lines.append(f"In this case {_tighter(kernel)}.")
    if result.reference:
        bounds = ", so these sigmas are upper bounds" * (result.reference == "screened")
        lines.append(f"The reference was {result.reference}{bounds}.")
    if result.fallback:
        lines.append(f"The reference {result.fallback}.")
    lines += [f"Known as {x.label} {x.name}: {x.reason} {x.source}".strip() for x in entries]
    if result.fits:
        lines.append(precision.advice(kernel.arithmetic, result.fits))
    if result.measurements:
        lines += ["", errors_table(result.measurements)]
    return paragraph(headline, lines)


def first_verdict(result: Result) -> str:
    """Describe the values of a case whose trials are still to come."""
    headline = f"The values pass for {result.kernel}. The trials follow; --time bounds them."
    return paragraph(headline, [errors_table(result.measurements)])


def _tighter(kernel: Kernel) -> str:
    tighter = dataclasses.replace(kernel.arithmetic, normalised_weights=False)
    return (
        "it needs none of the room for weights that are normalised before they are rounded. For a "
        f"sharper check, declare @attncheck.kernel(arithmetic=attncheck.{tighter!r})"
    )


def errors_table(measurements: Mapping[str, Measurement]) -> str:
    rows = [("tensor", "worst (limit)", "RMS (limit)", "mean (limit)", "largest error", "")]
    for name, each in measurements.items():
        worst = f"{each.worst:.3g} ({WORST_LIMIT:g})"
        rms = f"{each.rms:.3g} ({each.rms_limit:.2f})"
        mean = f"{each.mean:+.2g} ({each.mean_limit:.2f})"
        mark = "FAIL" if not each.passed else "ok" if each.informative else "uninformative"
        rows.append((name, worst, rms, mean, f"{each.max_abs_error:.2e}", mark))
    return f"Errors in sigmas, and the largest as a plain number:\n{table(rows)}"


def summary(tallies: Sequence[Tally], unaccepted: int) -> str:
    rows = [["kernel", "tested", "failed", "known", "declined", "uninformative", "checked"]]
    notes = []
    for tally in tallies:
        others = (tally.counts[x] for x in ("fail", "known", "declined", "uninformative"))
        numbers = (f"{number:,}" for number in (tally.tested, *others))
        checked = " ".join(name for name in TENSORS if tally.tensors[name])
        rows.append([_titled(tally.kernel), *numbers, checked or "nothing"])
        notes += [f"{tally.kernel.name}: {each}" for each in _coverage(tally)] + caveats(tally)
    return "\n".join([table(rows), *notes, _conclusion(tallies, unaccepted)])


def _coverage(tally: Tally) -> Iterator[str]:
    if tally.tested:
        yield f"tested with {', '.join(sorted(tally.features)) or 'no optional feature'}"
        if len(tally.combinations.labels) > 1:
            yield f"reached {tally.combinations}"
    if tally.paths.cases:
        yield for_a_log(f"reached {tally.paths}")
    if tally.steered:
        yield f"steered {count(tally.steered, 'more case')} to its rare paths and their boundaries"
    if tally.avoided:
        rules = "; ".join(rule for rule, _ in tally.avoided.most_common(3))
        others = "; and others" * (len(tally.avoided) > 3)
        avoided = count(tally.avoided.total(), "case")
        yield f"drew others in place of {avoided} like those that it declined: {rules}{others}"
    if tally.properties:
        tried = (f"{x} {tally.properties[x]:,}" for x in PROPERTIES if tally.properties[x])
        yield f"cases for each property: {', '.join(tried)}"
    if configurations := pins.summary(tally.trials):
        yield for_a_log(f"tried {configurations}")
    for way, cases in tally.references.items():
        yield f"the reference was {way} in {count(cases, 'case')}"
    for (name, reason), cases in tally.unchecked.most_common():
        if name == LSE_GRADIENT:
            yield f"{name} not checked in {count(cases, 'case')}: {reason}"
    if tally.tighter[True] and not tally.tighter[False]:
        yield f"in {count(tally.tighter[True], 'long case')} {_tighter(tally.kernel)}"
    if tally.probes:
        yield f"tried {count(tally.probes, 'more case')} near those that were close to a limit"


def caveats(tally: Tally) -> list[str]:
    """Return what a reader should know before trusting a pass."""
    notes = [tally.note] if tally.note else []
    if tally.tested and not tally.counts["fail"] and tally.why_untested:
        notes.append(tally.why_untested)
    if tally.sound:
        notes += [untried(tally.kernel, name) for name in tally.untried]
    if tally.kernel.exempt:
        notes.append(f"declared exempt from {', '.join(tally.kernel.exempt)}")
    for who, cases in tally.ran_out.most_common():
        what = (
            "the kernel was too slow for the timeout"
            if who == "time"
            else f"the {who} ran out of memory"
        )
        notes.append(f"{what} in {count(cases, 'case')}")
    for why, cases in tally.retried.most_common():
        notes.append(f"ran {count(cases, 'case')} again in a fresh process, since {why}")
    notes += [
        f"it failed in a further call that was watched for its paths, and not before, on {case}"
        for case in tally.mishaps[:2]
    ]
    for fallback, cases in tally.fallbacks.most_common():
        notes.append(f"in {count(cases, 'case')} the reference {fallback}")
    if tally.reasons and tally.reasons.total() >= tally.tested:
        chief, _ = tally.reasons.most_common()[0]
        notes.append(f"most cases were not run, chiefly because: {chief}")
    for (name, reason), cases in tally.unchecked.most_common():
        # It is ordinary to have no LSE at all, or none with a gradient.
        if name != LSE_GRADIENT and (name != "lse" or tally.tensors["lse"]):
            notes.append(f"{name} not checked in {count(cases, 'case')}: {reason}")
    for name in (x for x in tally.kernel.unused_parameters if x not in _BUILT_IN):
        nearest = difflib.get_close_matches(name, KEYWORDS, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        note = f"{name} is not a keyword of the contract, so it kept its default{hint}"
        unclaimed = f'{name} has a default, which it kept; to test it, declare claims=["{name}"]'
        notes.append(unclaimed if name in CLAIMABLE else note)
    return [paragraph(f"{tally.kernel.name}: {note}", ()) for note in notes]


def _conclusion(tallies: Sequence[Tally], unaccepted: int) -> str:
    tested = sum(tally.tested for tally in tallies)
    if failed := sum(tally.counts["fail"] for tally in tallies):
        causes = sum(len(tally.causes) for tally in tallies)
        return f"FAILED: {failed:,} of {count(tested, 'case')}, from {count(causes, 'cause')}."
    if unaccepted:
        return f"FAILED: {count(unaccepted, 'known defect')} not accepted."
    if not all(tally.done and not tally.cut_short for tally in tallies):
        return f"UNFINISHED: no failure in {count(tested, 'case')}."
    if untested := [tally for tally in tallies if not tally.counts_as_tested]:
        names = (
            x.kernel.name + f" ({x.why_untested})" * bool(x.tested and x.why_untested)
            for x in untested
        )
        return f"NOT TESTED: {', '.join(names)}."
    load = max(tally.load for tally in tallies)
    known = sum(tally.counts["known"] for tally in tallies)
    beside = f", beside {count(known, 'known failure')}" if known else ""
    cases = count(tested - known, "case") + beside
    warnings = reserved((x.kernel.name, each) for x in tallies for each in x.extent.reservations())
    return f"PASSED: {cases}; the closest used {load:.0%} of its limit.{warnings}"
