"""The tables of `attncheck selftest`."""

import statistics
from collections.abc import Iterator, Sequence

from attncheck.kernels.faults import PLANTED
from attncheck.reference.wording import count, table
from attncheck.suites.selftest import OURS, Outcome, Selftest


def tables(test: Selftest) -> str:
    faults = [name for name in test.names if name in PLANTED]
    sound = [name for name in test.names if name not in PLANTED]
    parts = [_faults(test, faults)] * bool(faults) + [_sound(test, sound)] * bool(sound)
    return "\n\n".join([*parts, _totals(test), *_labels(test), _conclusion(test)])


def has_passed(test: Selftest) -> bool:
    return not (_missed(test) or _alarms(test) or _excused(test))


def _of(test: Selftest, names: Sequence[str], rule: str) -> list[Outcome]:
    return [each for each in test.outcomes if each.kernel in names and each.rule == rule]


def _missed(test: Selftest) -> list[Outcome]:
    return [each for each in _of(test, [*PLANTED], OURS) if not each.first]


def _alarms(test: Selftest) -> list[Outcome]:
    ours = _of(test, test.names, OURS)
    return [x for x in ours if x.kernel not in PLANTED and (x.failures or not x.tested)]


def _excused(test: Selftest) -> list[Outcome]:
    return [each for each in test.outcomes if each.grade and each.grade.is_excused]


def _labels(test: Selftest) -> Iterator[str]:
    grades = [(each, each.grade) for each in test.outcomes if each.grade]
    lines = []
    for part in ("label", "cause") if grades else ():
        wrong = [(each, why) for each, grade in grades if (why := getattr(grade, part))]
        right = len(grades) - len(wrong)
        lines.append(
            f"The {part} is right for {right} of {len(grades)} ({right / len(grades):.0%})."
        )
        lines += [f"  {each.kernel}, with seed {each.seed}: {why}" for each, why in wrong]
    if lines:
        yield "\n".join(
            [*lines, f"Wrong answers that were called imprecise: {len(_excused(test))}."]
        )


def _until_caught(outcomes: Sequence[Outcome]) -> str:
    if not (cases := [each.cases for each in outcomes if each.first]):
        return "missed"
    some = f" ({len(cases)} of {len(outcomes)})" * (len(cases) < len(outcomes))
    return f"{statistics.median_high(cases):,}{some}"


def _faults(test: Selftest, names: Sequence[str]) -> str:
    rows = [("fault", "class", *test.rules, "most seconds", "found by")]
    for name in names:
        ours = _of(test, [name], OURS)
        by = dict.fromkeys(each.first.broken or "values" for each in ours if each.first)
        cells = (_until_caught(_of(test, [name], rule)) for rule in test.rules)
        seconds = f"{max(each.seconds for each in ours):.1f}"
        rows.append((name, PLANTED[name].fault_class, *cells, seconds, ", ".join(by)))
    median = ", the median over the seeds" * (len(test.seeds) > 1)
    return f"Cases until each planted fault was caught{median}:\n{table(rows)}"


def _false_alarms(outcomes: Sequence[Outcome]) -> str:
    return f"{sum(x.failures for x in outcomes):,} of {sum(x.tested for x in outcomes):,}"


def _sound(test: Selftest, names: Sequence[str]) -> str:
    rows = [(x, *(_false_alarms(_of(test, [x], rule)) for rule in test.rules)) for x in names]
    return f"False alarms on each sound kernel:\n{table([('kernel', *test.rules), *rows])}"


def _totals(test: Selftest) -> str:
    rows = [("rule", "faults caught", "median cases until caught", "false alarms")]
    sound = [name for name in test.names if name not in PLANTED]
    for rule in test.rules:
        planted = _of(test, [*PLANTED], rule)
        cases = [each.cases for each in planted if each.first]
        median = f"{statistics.median_high(cases):,}" if cases else "-"
        alarms = _false_alarms(_of(test, sound, rule))
        rows.append((rule, f"{len(cases)} of {len(planted)}", median, alarms))
    each = ", where a fault counts once for each seed" * (len(test.seeds) > 1)
    most = count(test.cases, "case")
    return f"With at most {most} for each kernel and rule{each}:\n{table(rows)}"


def _conclusion(test: Selftest) -> str:
    lines = [f"Missed: {each.kernel}, with seed {each.seed}" for each in _missed(test)]
    lines += [f"Called imprecise: {x.kernel}, with seed {x.seed}" for x in _excused(test)]
    for each in _alarms(test):
        what = f"{each.first.title}, on {each.first.case}" if each.first else "nothing was tested"
        lines.append(f"Sound kernel {each.kernel}, with seed {each.seed}: {what}")
    if lines:
        return "\n".join([*lines, "FAILED."])
    return "PASSED: every fault that was run was caught, and no sound kernel failed."
