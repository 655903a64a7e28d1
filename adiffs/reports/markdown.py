"""Markdown: the report for a pull request, and the "Known problems" of release notes."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote

from attncheck.adiffs.reports.statistics import Data
from attncheck.reference.wording import count, printable
from attncheck.suites.runs.paths import named

# GitHub takes 65,536 characters in a comment.
MOST_CHARACTERS = 60_000


def report(summary: Data) -> str:
    blocks = [f"## attncheck: {_text(summary['conclusion'])}", *map(_text, summary["caveats"])]
    tiers = {each["name"]: each["tier"] for each in summary["architectures"]}
    rows = [
        (
            *(each["architecture"], tiers[each["architecture"]], each["kernel"]),
            *(f"{each['features']['all'][key]:,}" for key in ("tested", "failed", "known")),
        )
        for each in summary["kernels"]
    ]
    blocks.append(_table(("Architecture", "Tier", "Kernel", "Tested", "Failed", "Known"), rows))
    for finding in summary["findings"]:
        start = "Blocks" if finding["blocks"] else "Experimental"
        blocks.append(f"### {start}: {_text(finding['title'])}")
        points = (finding["headline"], *finding["details"])
        blocks.append("\n".join(f"- {_text(point)}" for point in points))
        blocks += [_code(finding["replay"])] if finding["replay"] else []
    if summary["known"]:
        blocks += ["### Known problems", *_known(summary["known"], "####")]
    blocks += _accepted(summary["accepted"])
    blocks += [block for each in summary["kernels"] for block in (*_errors(each), *_paths(each))]
    kept: list[str] = []
    room = MOST_CHARACTERS
    for block in blocks:
        if (room := room - len(block) - 2) < 0:
            kept.append("The rest is left out, for length. The HTML report has it.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def release_notes(
    known: Sequence[Data], accepted: Sequence[Data], architectures: Sequence[Data], passed: bool
) -> str:
    """Return the "Known problems" section, without the entries that the runs show to be fixed."""
    blocks = ["## Known problems"]
    if not passed:
        blocks.append("**The gate blocks this release, so this list may be incomplete.**")
    for each in architectures:
        if each["tier"] == "experimental":
            further = " It has further problems." if each["verdict"] != "passes" else ""
            blocks.append(f"{_text(each['name'])} is experimental.{further}")
    if standing := [each for each in known if each["state"] != "fixed"]:
        blocks += _known(standing, "###")
    else:
        blocks.append("None is recorded for the kernels and architectures that were tested.")
    return "\n\n".join([*blocks, *_accepted(accepted)]) + "\n"


def _accepted(changes: Sequence[Data]) -> list[str]:
    lines = [
        f"- **{_text(x['kernel'])} on {_text(x['architecture'])}**: {_text(x['change'])}. "
        + _text(x["reason"])
        for x in changes
    ]
    return ["### Accepted changes", "\n".join(lines)] if lines else []


def _known(entries: Sequence[Data], level: str) -> Iterator[str]:
    for name in dict.fromkeys(each["architecture"] for each in entries):
        yield f"{level} {_text(name)}"
        for entry in (each for each in entries if each["architecture"] == name):
            subject = f"{entry['kernel']}, {entry['versions']}".removesuffix(", ")
            link = f" <{quote(entry['link'], safe=':/?#@!$&+,;=%~')}>" if entry["link"] else ""
            size = f", off by up to {entry['largest_error']:.3g}" if entry["largest_error"] else ""
            seen = {
                "seen": f"Now in {entry['failing']:,} of {count(entry['cases'], 'case')}{size}.",
                "not seen": f"Not seen in {count(entry['cases'], 'such case')}.",
                "not tested": "No such case was tested.",
                "fixed": "It is fixed: its example passes.",
                "grew": "It has grown since.",
            }[entry["state"]]
            lines = (
                f"- **{_text(subject)}**: {_text(entry['reason'])}{link}",
                f"  - {_text(entry['kind'].capitalize())}: {_text(entry['effect'])}.",
                f"  - When {_text(entry['when'])}. {seen}",
                f"  - {_text(entry['source'])}",
            )
            yield "\n".join(lines)


def _errors(kernel: Data) -> Iterator[str]:
    ratios = {
        (x["dtype"], x["tensor"]): f"{x['ratio']['median'] - 1:+.0%}" for x in kernel["baseline"]
    }
    heads = ("Dtype", "Tensor", "Cases", "Absolute", "Relative", "Worst sigma", "RMS", "Bias")
    rows = [
        (
            *(each["dtype"], each["tensor"], f"{each['cases']:,}"),
            *(f"{each[key]['median']:.1e}" for key in ("absolute", "relative")),
            *(f"{each['worst']['largest']:.2f}", f"{each['rms']['median']:.2f}"),
            f"{each['bias']:+.3f}",
            *[ratios.get((each["dtype"], each["tensor"]), "")] * bool(ratios),
        )
        for each in kernel["errors"]
    ]
    if rows:
        title = f"### Errors of {_text(kernel['kernel'])} on {_text(kernel['architecture'])}"
        note = "Medians over the cases, but for the worst sigma. RMS and bias are in sigmas, "
        note += "which a screen may overstate."
        yield f"{title}\n\n{note}\n\n{_table((*heads, *['Against baseline'] * bool(ratios)), rows)}"


def _paths(kernel: Data) -> Iterator[str]:
    if (paths := kernel["coverage"]["paths"])["reached"]:
        once = named(each["path"] for each in paths["once"])
        reached = f"{kernel['kernel']} reached {count(paths['reached'], 'path')} of its dispatch"
        yield _text(f"{reached}; only once {once}." if once else f"{reached}.")


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *([*map(_text, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """Return the text on one line, with no markup, mention or link to an issue left active."""
    text = printable(" ".join(text.split()))
    text = re.sub(
        r"[\\`*\[\]|~$]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|^[-+](?=[ -])", r"\\\g<0>", text
    )
    text = html.escape(text, quote=False).replace("#", "\\#\u2060")
    text = re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)
    return re.sub(r"(?i)@|:(?=//|[a-z_]+:)|www(?=\.)|GH(?=-\d)", "\\g<0>\u2060", text)


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}sh\n{printable(text)}\n{fence}"
