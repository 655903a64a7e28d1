"""`adiffs import`: AOTriton's lists, condensed into entries, with their cases as a suite.

The lists do not say what passed. So an entry is the bounding box of some lines, and boxes merge
where that adds the least.
"""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attncheck.adiffs.aotriton import severity
from attncheck.adiffs.aotriton.lines import TENSORS, Line
from attncheck.adiffs.entry import Entry, rounded_up
from attncheck.adiffs.folders import Adiffs, architecture_name
from attncheck.adiffs.predicate import Condition, Predicate
from attncheck.adiffs.recording.editing import Draft
from attncheck.adiffs.versions import Versions
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, about
from attncheck.reference.wording import count, paragraph
from attncheck.suites import files
from attncheck.suites.suite import SUITE_VERSION, load

MOST_ENTRIES = 32
_LISTED = ("dtype", "head_dim", "causal", "bias", "dropout_p")
_CREDIT = "AOTriton's figures, not measured here"
_HEADING = f"""\
# {_CREDIT}. They are condensed from the adiffs lists of ROCm/aotriton,
# copyright Advanced Micro Devices, Inc., MIT licence.
"""
_WHAT = {
    "nan": "NaN results, without saying in which tensor",
    "wrong": "errors too large to be rounding",
    "gap": "errors somewhat over its own limit",
}
_LABELS = {"nan": "NaN defects", "wrong": "wrong answers", "gap": "accuracy gaps"}


@dataclass(frozen=True)
class _Box:
    what: str  # a key of _WHAT
    lines: tuple[Line, ...]
    values: tuple[frozenset[Any], ...]  # of each field in _LISTED
    lengths: tuple[tuple[int, int], ...]  # the ranges of seq_q and seq_k

    @classmethod
    def of(cls, what: str, lines: Sequence[Line]) -> "_Box":
        cases = [line.case for line in lines]
        values = tuple(frozenset(getattr(case, name) for case in cases) for name in _LISTED)
        lengths = ([case.max_q for case in cases], [case.max_k for case in cases])
        return cls(what, tuple(lines), values, tuple((min(x), max(x)) for x in lengths))

    def __or__(self, other: "_Box") -> "_Box":
        values = tuple(a | b for a, b in zip(self.values, other.values, strict=True))
        ranges = zip(self.lengths, other.lengths, strict=True)
        lengths = tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in ranges)
        return _Box(self.what, self.lines + other.lines, values, lengths)

    @property
    def volume(self) -> float:
        octaves = (1 + math.log2(high / low) for low, high in self.lengths)
        return math.prod(map(len, self.values)) * math.prod(octaves)


@dataclass(frozen=True, kw_only=True)
class Import:
    folder: Path
    release: str | None = None  # by default, the name of each file's folder if that is a version
    architecture: str | None = None  # by default, each file's name
    experimental: bool = False

    def run(self, paths: Sequence[Path]) -> list[str]:
        """Import the lists, and return what to print. Write nothing unless every line reads."""
        adiffs, said = Adiffs(self.folder, may_be_new=True), []
        drafts: dict[str, Draft] = {}
        cases: dict[str, list[Case]] = {}
        for (name, release), (lines, names) in self._read(paths).items():
            if name not in drafts:
                drafts[name] = Draft(adiffs, name, heading=_HEADING)
                earlier = suite_path(self.folder, name)
                cases[name] = load(earlier).of_attention if earlier.exists() else []
            versions = Versions.read({"aotriton": release} if release else {})
            boxes = _condensed(lines)
            prefix = f"aotriton-{release}-" if release else "aotriton-any-"
            entries = [_entry(f"{prefix}{n}", x, versions, names) for n, x in enumerate(boxes, 1)]
            _add(drafts[name], entries, prefix)
            if self.experimental:
                if not release:
                    raise InputError("--experimental needs the release; pass --release")
                drafts[name].mark_experimental(versions)
            cases[name] += [line.case for line in lines]
            said.append(_account(f"{names} ({name}, {release or 'any release'})", lines, boxes))
        for name, draft in drafts.items():
            draft.save()
            suite = suite_path(self.folder, name)
            files.save(suite, _suite(name, cases[name]))
            said.append(f"Wrote {draft.path}, and its {len({*cases[name]}):,} cases to {suite}")
        return said

    def _read(self, paths: Sequence[Path]) -> dict[tuple[str, str], tuple[list[Line], str]]:
        found: dict[tuple[str, str], tuple[list[Line], str]] = {}
        for path in dict.fromkeys(paths):
            text, lines = files.read_text(path, "AOTriton list"), []
            with about(f"{path}: rename it or pass --arch"):
                name = architecture_name(self.architecture or path.stem)
            for number, line in enumerate(text.split("\n"), 1):
                if line.strip() and not line.lstrip().startswith("#"):
                    with about(f"{path}: line {number}"):
                        lines.append(Line.parse(line))
            if not lines:
                raise InputError(f"{path} has no lines")
            key = name, self._release_of(path)
            earlier, names = found.get(key, ([], ""))
            found[key] = earlier + lines, " and ".join(filter(None, [names, path.name]))
        return found

    def _release_of(self, path: Path) -> str:
        release = (self.release or path.resolve().parent.name).strip().lower()
        is_version = re.fullmatch(r"\d+(\.\d+)+[a-z]*\d*", release)
        if self.release and not is_version:
            raise InputError(f"--release: expected a version such as 0.11b, got {release!r}")
        return release if is_version else ""


def suite_path(folder: Path, architecture: str) -> Path:
    return folder / "suites" / f"{architecture}.toml"


def _add(draft: Draft, entries: list[Entry], prefix: str) -> None:
    """Add the entries, unless the list was imported before: what a user added to them stays."""
    earlier = {x.name: x for x in draft.known.entries if x.name.startswith(prefix)}
    if earlier and [x.when for x in earlier.values()] != [x.when for x in entries]:
        raise InputError(f"{draft.path} has other entries named {prefix}N; delete them first")
    for entry in entries if not earlier else ():
        draft.put(entry)


def _what(line: Line) -> str:
    if isinstance(line.value, str):
        return line.value.lower()
    return "wrong" if severity.is_wrong(line.case, line.value) else "gap"


def _condensed(lines: Sequence[Line]) -> list[_Box]:
    groups: dict[tuple[Any, ...], list[Line]] = {}
    for line in lines:
        if (what := _what(line)) != "oom":
            case = line.case
            groups.setdefault((what, case.dtype, case.head_dim, case.dropout_p), []).append(line)
    boxes = dict(enumerate(_Box.of(key[0], each) for key, each in groups.items()))
    costs: dict[tuple[int, int], float] = {}

    def price(i: int, j: int) -> None:
        one, other = boxes[i], boxes[j]
        if one.what == other.what and one.values[0] == other.values[0]:
            costs[i, j] = (one | other).volume - one.volume - other.volume

    for i, j in itertools.combinations(boxes, 2):
        price(i, j)
    while costs:
        i, j = min(costs, key=costs.__getitem__)
        if costs[i, j] > 1e-9 and len(boxes) <= MOST_ENTRIES:
            break
        boxes[i] |= boxes.pop(j)
        costs = {pair: cost for pair, cost in costs.items() if not {i, j} & {*pair}}
        for other in boxes.keys() - {i}:
            price(min(i, other), max(i, other))
    return sorted(boxes.values(), key=lambda box: (list(_WHAT).index(box.what), -len(box.lines)))


def _entry(name: str, box: _Box, versions: Versions, file: str) -> Entry:
    conditions = {}
    for field, values in zip(_LISTED, box.values, strict=True):
        if field in ("causal", "bias") and len(values) == 2:
            continue
        if field == "dropout_p" and any(values):  # 0.5 is the only rate that they try
            if 0 not in values:
                conditions[field] = Condition(excluded=Condition(values=(0.0,)))
        else:
            conditions[field] = Condition(values=tuple(sorted(values)))
    for field, (low, high) in zip(("seq_q", "seq_k"), box.lengths, strict=True):
        conditions[field] = (
            Condition(values=(low,)) if low == high else Condition(low=low, high=high)
        )
    if box.what == "gap":  # an absolute error means nothing on other inputs
        conditions["values"] = Condition(values=("uniform",))
    largest: dict[str, float] = {}
    for line in box.lines:
        if not isinstance(line.value, str):
            for tensor in severity.affected(line.case, line.value):
                largest[tensor] = max(largest.get(tensor, 0), line.value[tensor])
    error = {x: {"absolute": rounded_up(largest[x])} for x in TENSORS if x in largest}
    return Entry(
        name=name,
        kind="gap" if box.what == "gap" else "defect",
        kernel=("aotriton*",),
        versions=versions,
        when=Predicate(conditions),
        symptoms=() if box.what == "gap" else (box.what,),
        tensors=tuple(error) or ("out", "lse", *TENSORS[1:]),
        error=error,
        reason=f"AOTriton lists {_WHAT[box.what]}. It gives no cause.",
        source=f"{_CREDIT}: {count(len(box.lines), 'line')} of its {file}.",
        examples=(str(min((line.case for line in box.lines), key=_work)),),
    )


def _work(case: Case) -> int:
    return case.scores * case.head_dim


def _account(title: str, lines: Sequence[Line], boxes: Sequence[_Box]) -> str:
    kinds, entries = Counter(map(_what, lines)), Counter(box.what for box in boxes)
    parts = [
        f"{kinds[what]:,} {label}, in {count(entries[what], 'entry', 'entries')}"
        for what, label in _LABELS.items()
        if kinds[what]
    ]
    if kinds["oom"]:
        parts.append(
            f"{kinds['oom']:,} out of memory, which is neither gap nor defect: in the suite only"
        )
    if repeated := len(lines) - len({line.case for line in lines}):
        parts.append(f"{repeated:,} of these repeat a case, as under another backward kernel")
    return paragraph(f"{title}: {count(len(lines), 'line')}", parts)


def _suite(architecture: str, cases: Sequence[Case]) -> str:
    ordered = sorted(dict.fromkeys(cases), key=_work)
    lines = [
        f"version = {SUITE_VERSION}",
        f'description = "The cases that AOTriton lists for {architecture}, smallest first"',
        "cases = 0",
        "timeout = 3600  # the largest take minutes on a CPU",
        "include = [",
        *(f"    {json.dumps(str(case))}," for case in ordered),
        "]\n",
    ]
    return "\n".join(lines)
