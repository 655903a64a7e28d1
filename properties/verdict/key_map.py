"""A picture of the keys that some queries saw, beside those that they should have."""

from dataclasses import dataclass

HIDDEN, SEEN, EXTRA, MISSED, TWICE = ".#+-2"
LEGEND = {
    SEEN: "seen",
    HIDDEN: "hidden",
    EXTRA: "wrongly seen",
    MISSED: "missed",
    TWICE: "counted twice",
}


@dataclass(frozen=True, kw_only=True)
class KeyMap:
    place: str  # which pass and head
    first_query: int
    first_key: int
    cells: str  # a key of LEGEND for each key, with a space between queries

    def lines(self) -> list[str]:
        rows = self.cells.split()
        width = len(str(self.first_query + len(rows) - 1))
        keys = f"keys {self.first_key} to {self.first_key + len(rows[0]) - 1}"
        legend = ", ".join(f"{mark} {text}" for mark, text in LEGEND.items() if mark in self.cells)
        return [
            f"{self.place}, {keys} ({legend}):",
            *(f"  query {n:>{width}}  {row}" for n, row in enumerate(rows, self.first_query)),
        ]
