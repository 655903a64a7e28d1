"""A gate's report in each format."""

import json
from collections.abc import Callable
from importlib import resources

import jinja2

from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.reports import junit, markdown, pictures
from attncheck.adiffs.reports.summary import summarise
from attncheck.properties.verdict.key_map import LEGEND
from attncheck.properties.verdict.measurement import HEAT_LEVELS
from attncheck.reference.wording import count, printable

MOST_PAGE_BYTES = 4_500_000
_MOST_FAILURES_ON_A_PAGE = 1500


def template(source: str) -> jinja2.Template:
    """Return a page's template, which escapes what it is given, and has `style` and the filters."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "count": count,
        "heat_map_image": pictures.heat_map_image,
        "key_map_image": pictures.key_map_image,
    }
    return environment.from_string(source, {"style": _text_of("page.css")})


def _text_of(name: str) -> str:
    return resources.files("attncheck.adiffs.reports").joinpath(name).read_text("utf-8")


def page(gate: Gate) -> str:
    """Return the report as one HTML file, with no script and nothing to fetch."""
    blank = template(_text_of("page.html"))
    summary = summarise(gate, _MOST_FAILURES_ON_A_PAGE)
    while True:
        text = blank.render(
            summary,
            chart=pictures.chart,
            heat_colours=pictures.HEAT_COLOURS,
            heat_levels=HEAT_LEVELS,
            key_colours=pictures.KEY_COLOURS,
            key_legend=LEGEND,
        )
        shown = [group for group in summary["failures"] if group["examples"]]
        if len(text.encode(errors="replace")) <= MOST_PAGE_BYTES or not shown:
            return printable(text)
        for group in shown:
            kept = len(group["examples"]) * 2 // 3
            group["omitted"] += len(group["examples"]) - kept
            del group["examples"][kept:]


WRITERS: dict[str, Callable[[Gate], str]] = {
    "html": page,
    "md": lambda gate: markdown.report(summarise(gate, 0)),
    "json": lambda gate: json.dumps(summarise(gate), allow_nan=False) + "\n",
    "junit": junit.report,
}
