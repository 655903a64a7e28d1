"""Causality, alignment, windows and sink tokens. `Band` says what they hide together."""

from typing import Any

from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Feature, Keywords, Limits, aligned
from attncheck.reference.fields import ALIGNMENTS
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem


class Causal(Feature):
    field, percent, crowded_percent, toggled, fused = "causal", 50, 70, (True, False), True


class Align(Feature):
    """It is no switch. A kernel that does not name it declares which alignment it has."""

    field, toggled = "align", ALIGNMENTS

    def expressible(self, named: frozenset[str]) -> Limits:
        return {}


class RightWindow(Feature):
    """`LeftWindow` draws both sides."""

    field, when_on, least, roomy, fused = "window_right", range(2**31), 0, 3, True
    toggled = (1, 0, None)

    def keywords(self) -> Keywords:
        return {"window": []}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {"window": (problem.case.window_left, problem.case.window_right)}

    def toggles(self, case: Case) -> list[Changes]:
        return [{self.field: case.max_k // 3}, *super().toggles(case)]


class LeftWindow(RightWindow):
    field, percent, crowded_percent, roomy = "window_left", 35, 85, 7

    def is_wanted(self, pick: Picker, case: Case, percent: int) -> bool:
        right = pick.must_be_on("window_right") or "window_right" in pick.wanted
        by_right = right or not pick.may_be_on("window_left")
        return pick.wants("window_right" if by_right else "window_left", percent)

    def draw(self, pick: Picker, case: Case) -> Case:
        longest = max(case.max_q, case.max_k)
        sides = [name for name in ("window_left", "window_right") if pick.may_be_on(name)]
        if not sides:
            raise pick.impossible("window_left")
        wanted = pick.one_of([sides[:1], sides, sides[:1], sides, sides[-1:]])
        widths = {}
        for name in sides:
            if name in wanted or name in pick.wanted or pick.must_be_on(name):
                edges = [
                    each for each in (15, 16, 31, 32, 63, 64, 127, 128, 1023) if each < longest
                ]
                edges += [_grazing(pick, case, name)] * 12
                any_width = pick.below(longest)
                oversized = (longest - 1, longest, 2 * longest + 7)
                favoured = (0, 1, 2, 3, *edges, *[any_width] * 5, longest // 2, *oversized)
                widths[name] = pick.on(name, favoured)
        return aligned(pick, case.replace(**widths))


def _grazing(pick: Picker, case: Case, side: str) -> int:
    """Draw a width at which a tile of queries only just reaches, or misses, a tile of keys.

    What grazes a large tile grazes the smaller ones too, so the largest that the case holds leads.
    """
    shift = (case.max_k - case.max_q) * pick.choices.allows("align", "bottom_right")

    def gap(tile: int) -> int | None:
        """Return the least distance from the edge of a tile of queries to a tile of keys."""
        last_rows, last_keys = ((each - 1) // tile * tile for each in (case.max_q, case.max_k))
        if side == "window_left":
            return shift % tile if last_keys and last_rows + shift >= tile else None
        return -shift % tile if case.max_q >= tile and last_keys >= tile + shift else None

    gaps = [each for each in map(gap, (128, 64, 32, 16)) if each is not None] or [0]
    return pick.one_of([gaps[0], gaps[0], *gaps[:3]]) + pick.one_of((1, 0, 1, 2, 1))


class SinkTokens(Feature):
    field, percent, crowded_percent, when_on = "sink_tokens", 20, 35, range(1, 2**31)
    toggled, least, roomy, fused = (4, 0), 1, 2, True

    def keywords(self) -> Keywords:
        return {"sink_tokens": [("window",)]}

    def toggles(self, case: Case) -> list[Changes]:
        return super().toggles(case) * (case.window_left is not None)

    def draw(self, pick: Picker, case: Case) -> Case:
        """Sink tokens matter only beside a left window, so the case gets one."""
        if case.window_left is None and pick.may_be_on("window_left"):
            width = pick.on("window_left", (0, 1, 3, 16, pick.below(case.max_k)))
            case = aligned(pick, case.replace(window_left=width))
        favoured = (1, 2, 4, 4, 16, 17, 65, 1 + pick.below(case.max_k), case.max_k + 3)
        return case.replace(sink_tokens=pick.on("sink_tokens", favoured))
