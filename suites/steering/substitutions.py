"""What a change of one field has done to each GPU kernel, so that its effect can be foreseen."""

import re
from collections.abc import Hashable

_MOST_KNOWN = 200_000


class Substitutions:
    """A change such as another dtype puts another instance of the same template in each place."""

    def __init__(self) -> None:
        self._known: dict[tuple[Hashable, str], frozenset[str]] = {}

    def learn(self, change: Hashable, before: frozenset[str], after: frozenset[str]) -> None:
        templates = {*map(_template, before)}
        added = {x for x in after if _template(x) not in templates}
        for name in before if len(self._known) < _MOST_KNOWN else ():
            alike = {x for x in after if _template(x) == _template(name)}
            self._known[change, name] = frozenset(alike | added)

    def foreseen(self, change: Hashable, before: frozenset[str]) -> frozenset[str] | None:
        """Return the set that the change should give, if each of its kernels has met it."""
        if not all((change, name) in self._known for name in before):
            return None
        return frozenset().union(*(self._known[change, name] for name in before))


def _template(name: str) -> str:
    return re.split("[<(]", name, maxsplit=1)[0]
