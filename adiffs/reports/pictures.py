"""The geometry of the page's charts, and its maps as images."""

import base64
import math
import struct
import zlib
from collections.abc import Mapping, Sequence

from attncheck.adiffs.reports.statistics import Data
from attncheck.properties.verdict.key_map import EXTRA, HIDDEN, MISSED, SEEN, TWICE

# One for each digit of a heat map: blues within the limit, reds beyond it, and black for NaN.
HEAT_COLOURS = (
    *("f4f7fb", "d5e3f3", "a9c6e8", "6f9fd4"),
    *("fdc374", "f98e45", "e5502c", "b3171b", "6d0a2a", "111111"),
)
KEY_COLOURS = {HIDDEN: "f4f7fb", SEEN: "a9c6e8", EXTRA: "b3171b", MISSED: "f98e45", TWICE: "111111"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 350, 10, 150


def heat_map_image(cells: str) -> str:
    return _image([bytes(map(int, row)) for row in cells.split()], HEAT_COLOURS)


def key_map_image(cells: str) -> str:
    rows = [bytes(map([*KEY_COLOURS].index, row)) for row in cells.split()]
    return _image(rows, [*KEY_COLOURS.values()])


def _image(rows: Sequence[bytes], colours: Sequence[str]) -> str:
    """Return a data URI of a PNG with a pixel for each cell."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),
        b"PLTE": bytes.fromhex("".join(colours)),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    image = b"\x89PNG\r\n\x1a\n"
    for kind, data in chunks.items():
        image += len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def chart(series: Mapping[str, Sequence[Data]], figure: str) -> Data | None:
    """Lay out lines of a figure against size. Sizes are on a log scale; the figure starts at 0."""
    points = [point for each in series.values() for point in each]
    if not points:
        return None
    powers = [point["size"].bit_length() - 1 for point in points]
    low, high = min(powers), max(powers)
    largest = max(point[figure] for point in points) or 1.0
    decade = 10.0 ** math.floor(math.log10(largest / 4))
    step = next(decade * each for each in (1, 2, 5, 10) if decade * each * 4 >= largest)
    steps = math.ceil(largest / step)

    def x(power: int) -> float:
        share = (power - low) / (high - low) if high > low else 0.5
        return round(_LEFT + 8 + share * (_RIGHT - _LEFT - 16), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - value / (step * steps) * (_BOTTOM - _TOP), 1)

    return {
        "box": {"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM},
        "x_ticks": [
            (x(power), f"{2**power}" if power < 10 else f"{2 ** (power - 10)}k")
            for power in range(low, high + 1, (high - low) // 9 + 1)
        ],
        "y_ticks": [(y(step * n), f"{step * n:g}") for n in range(steps + 1)],
        "lines": {
            name: " ".join(
                f"{x(p['size'].bit_length() - 1)},{y(p[figure])}" for p in (each[0], *each)
            )
            for name, each in series.items()
            if each
        },
    }
