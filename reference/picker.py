"""Drawing one field: from the values we favour, as far as the constraints allow them."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar

from attncheck.reference.choices import Choices, describe
from attncheck.reference.errors import InputError

T = TypeVar("T")

DEFAULT_MAX_ELEMENTS = 2**18
# Into a wider draw, Hypothesis mixes the numbers that it finds in the user's source files. Then
# an edit to a kernel would change the cases of a seed.
_BASE = 100


class Picker:
    """Every draw shrinks toward the first of its options.

    Hypothesis also shrinks toward fewer draws, so a plain case must never take more draws than a
    fancy one. That is why some draws are made before it is known whether they are needed.
    """

    def __init__(
        self,
        source: Callable[[int], int],
        choices: Choices,
        max_elements: int = DEFAULT_MAX_ELEMENTS,
        wanted: Container[str] = (),
        usual_elements: int | None = None,
    ) -> None:
        """`source(n)` draws a number below n. The `wanted` features are on wherever they can be."""
        self._source, self.choices, self.max_elements = source, choices, max_elements
        self.wanted, self.usual_elements = wanted, usual_elements or max_elements

    def one_of(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def below(self, count: int) -> int:
        if count <= _BASE:
            return self._source(count)
        fraction, scale = 0, 1
        while scale < 10 * count:  # enough digits for every result to be about as likely
            fraction, scale = fraction * _BASE + self.below(_BASE), scale * _BASE
        return fraction * count // scale

    def chance(self, percent: int) -> bool:
        return self.below(100) >= 100 - percent

    def field(
        self, name: str, favoured: Iterable[Any], where: Callable[[Any], Any] = lambda _: True
    ) -> Any:
        """Draw a value that is allowed and meets `where`. Repeat a favoured one to weight it."""
        options = self.options(name, favoured, where)
        if not options:
            raise self.impossible(name)
        return self.one_of(options)

    def options(
        self, name: str, favoured: Iterable[Any], where: Callable[[Any], Any] = lambda _: True
    ) -> list[Any]:
        options = [each for each in self.choices.among(name, favoured) if where(each)]
        allowed = self.choices.allowed.get(name, ())
        if not isinstance(allowed, range):  # whatever was listed is wanted, favoured or not
            others = [each for each in allowed if each not in options and where(each)]
            # However long the list is, favoured values keep about two draws in three.
            return options * max(1, 2 * len(others) // max(len(options), 8)) + others
        spread = (*allowed[:: max(1, len(allowed) // 16)], *allowed[-1:])
        return options or [each for each in spread if where(each)]

    def impossible(self, name: str) -> InputError:
        allowed = self.choices.allowed.get(name)
        among = "" if allowed is None else f" among {describe(allowed)}"
        return InputError(f"no value of {name}{among} goes with the other constraints")

    def _off(self, name: str) -> Any:
        return self.choices.schema.defaults.get(name, False)

    def may_be_on(self, name: str) -> bool:
        allowed = self.choices.allowed.get(name)
        return allowed is None or any(each != self._off(name) for each in allowed[:2])

    def must_be_on(self, name: str) -> bool:
        return not self.choices.allows(name, self._off(name))

    def wants(self, name: str, percent: int) -> bool:
        """Draw whether to switch a feature on."""
        if self.must_be_on(name):
            return True
        return self.may_be_on(name) and (name in self.wanted or self.chance(percent))

    def on(self, name: str, favoured: Iterable[Any]) -> Any:
        """Draw a value other than "off"."""
        return self.field(name, favoured, lambda value: value != self._off(name))
