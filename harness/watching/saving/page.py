"""A watch's report as one HTML file, with each layer's error in a chart."""

import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from attncheck.adiffs.reports import formats
from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.reference.wording import printable
from attncheck.watching import text
from attncheck.watching.places import Place
from attncheck.watching.record import Record, Row

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 550, 10, 190
_COLOURS = ("0072b2", "009e73", "cc79a7", "b58900", "56b4e9", "7a7a7a")
_MOST_ROWS, _MOST_FAILURES = 3000, 20


def page(record: Record, conclusion: str, warnings: Sequence[str]) -> str:
    rows = text.rows(record)[:_MOST_ROWS]
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    series = [*dict.fromkeys(f"{row.backend}, {row.phase}" for row in rows if row.checked)]
    colours = {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(series)}
    charts = {
        "Largest error, over the tensor's largest value": _chart(record, rows, lambda x: x.error),
        "Worst element, in sigmas": _chart(record, rows, lambda x: x.sigma, WORST_LIMIT),
    }
    return printable(
        formats.template(source).render(
            conclusion=conclusion,
            warnings=warnings,
            charts=charts if series else {},
            colours=colours,
            heads=text.HEADS,
            legend=text.LEGEND,
            rows=[(row, text.cells(record, row)) for row in rows],
            failures=record.failures[:_MOST_FAILURES],
        )
    )


def _chart(
    record: Record, rows: Sequence[Row], figure: Callable[[Row], float], limit: float | None = None
) -> dict[str, Any]:
    """Lay out a figure by layer, on a log scale. What is not finite lies at the top."""
    layers = {x: n for n, x in enumerate(dict.fromkeys(key[0] for key in record.rows))}
    checked = [row for row in rows if row.checked]
    values = [x for x in (*map(figure, checked), limit or 0) if 0 < x < math.inf] or [1.0]
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1

    def x(layer: int) -> float:
        return round(_LEFT + (layer + 0.5) / len(layers) * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        power = max(low, math.log10(value or 1e-300)) if value < math.inf else high
        return round(_BOTTOM - (power - low) / (high - low) * (_BOTTOM - _TOP), 1)

    lines: dict[str, list[dict[str, Any]]] = {}
    for row in checked:
        place = Place(row.model, row.layer)
        title = f"{text.named(record, place)}: {figure(row):.2g}"
        point = {"x": x(layers[place]), "y": y(figure(row)), "title": title, "failed": row.failed}
        lines.setdefault(f"{row.backend}, {row.phase}", []).append(point)
    powers = range(low, high + 1, (high - low) // 8 + 1)
    return {
        "box": {"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM},
        "x_ticks": [(x(n), n) for n in range(0, len(layers), len(layers) // 16 + 1)],
        "y_ticks": [(y(10.0**power), f"{10.0**power:g}") for power in powers],
        "limit": limit and y(limit),
        "lines": lines,
    }
