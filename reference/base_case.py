"""What the cases of every family share: declared fields, and the text form that follows from them.

A field is `Annotated` with its reader, and perhaps with `Switch` or `Qualifies`.
"""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, get_args

from attncheck.reference.errors import InputError, brief, unknown
from attncheck.reference.fields import Reader, integer, require_version, word, write_value

# The version of the text form and of the inputs that a case gives. Text without `version=` is
# version 1 for good, as text without `op=` is attention.
CASE_VERSION = 1
DEFAULT_OP = "attention"
MOST_CHARACTERS = 500_000  # twice what 65,536 short sequences of unequal lengths take

Changes = dict[str, Any]  # other values for some fields


class Switch(NamedTuple):
    """Marks a field that switches an optional feature on when it leaves its default."""

    label: str | None = None  # under which coverage lists it, if not its own name


class Qualifies(NamedTuple):
    """Marks a field that means nothing unless `when` holds of its parent's value."""

    parent: str
    when: Callable[[Any], bool] = lambda value: value != "none"


@dataclass(eq=False)
class Schema:
    """The fields of one family's cases, as tables by name."""

    case: type
    op: str
    always_written: frozenset[str]
    #: Properties that kernels and suites may restrict like fields, each with its reader.
    traits: Mapping[str, Reader] = field(default_factory=dict)
    trait_switches: tuple[str, ...] = ()  # those that count as features
    counts: tuple[str, ...] = ()  # whole-number properties that adiffs entries may test
    exclusive: tuple[tuple[str, str], ...] = ()  # pairs of features that no case has both of

    def __post_init__(self) -> None:
        hints = {name: get_args(each) for name, each in inspect.get_annotations(self.case).items()}
        marks = [(name, mark) for name, hint in hints.items() for mark in hint[2:]]
        self.readers: dict[str, Reader] = {name: hint[1] for name, hint in hints.items()}
        self.defaults = {name: getattr(self.case, name) for name in hints}
        self.qualifiers = {name: mark for name, mark in marks if isinstance(mark, Qualifies)}
        self.labels = {name: x.label or name for name, x in marks if isinstance(x, Switch)}
        self.labels |= {name: name for name in self.trait_switches}
        self.off = {name: self.defaults.get(name, False) for name in self.labels}
        counts = dict.fromkeys(self.counts, integer(0, 2**48))
        self.facts: dict[str, Reader] = {**self.readers, **self.traits, **counts}
        kinds = {name: {hint[0], *get_args(hint[0])} for name, hint in hints.items()}
        self.numeric = {name for name in hints if kinds[name] & {int, float}} | {*counts}
        self.prefix = "" if self.op == DEFAULT_OP else f"op={self.op} "

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.case, "schema")  # a worker finds its own, since readers are closures

    def read(self, name: str, value: object) -> Any:
        """Return the canonical value of a field or trait, from text, Python or TOML."""
        try:
            return (self.readers.get(name) or self.traits[name])(value)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def uses(self, state: Mapping[str, Any], name: str) -> bool:
        mark = self.qualifiers.get(name)
        return mark is None or mark.when(state[mark.parent])


class BaseCase:
    """The base of a frozen dataclass of fields. Workers, runs and adiffs need no more than this."""

    schema: ClassVar[Schema]
    values: str  # the recipe for its inputs
    seed: int

    def __post_init__(self) -> None:
        state, schema = vars(self), self.schema
        for name, value in state.items():
            if value is not schema.defaults[name]:
                state[name] = schema.read(name, value)
        for name, (parent, _) in schema.qualifiers.items():
            if state[name] != schema.defaults[name] and not self.uses(name):
                raise InputError(f"{name} means nothing with {parent}={state[parent]}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the text form. Letter case, spacing, a BOM and enclosing quotes do not matter."""
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"a case may have {MOST_CHARACTERS:,} characters, got {len(text):,}")
        text = re.sub(r"[\\`^](?=\s|$)", "", text)  # how shells continue a line
        text = text.replace("\ufeff", "").strip().strip("\"'\u201c\u201d\u2018\u2019")
        text = " ".join(text.split())
        text = re.sub(r" ?[,;] ?(?=[A-Za-z]|$)", " ", text)  # commas between fields
        text = re.sub(r" ?([=,]) ?", r"\1", text)
        given: dict[str, Any] = {}
        for item in text.split():
            key, equals, value = item.partition("=")
            name = word(key)
            if not equals or not value:
                raise InputError(f"expected field=value in the case, got {brief(item)}")
            if name not in cls.schema.readers and name not in ("version", "op"):
                raise unknown("case field", key, cls.schema.readers)
            if name in given:
                raise InputError(f"the case gives {name} twice")
            given[name] = value.strip("\"'")
        if not given:
            raise InputError("the case is empty; write fields such as 'seq_q=128 causal=true'")
        require_version("case", given.pop("version", 1), CASE_VERSION)
        if word(op := given.pop("op", cls.schema.op)) != cls.schema.op:
            raise unknown("op", op, [cls.schema.op])
        return cls(**given)

    @classmethod
    def stored(cls, text: str) -> Self:
        """Read text that `str` wrote, ten times as fast as `parse`. It trusts the combination."""
        schema = cls.schema
        try:
            given = dict(map(_item_reader(schema), text.removeprefix(schema.prefix).split()))
        except (InputError, KeyError):
            return cls.parse(text)
        if not given.keys() >= schema.always_written:
            return cls.parse(text)
        case = object.__new__(cls)
        object.__setattr__(case, "__dict__", cls._unwritten(given) | given)
        return case

    @classmethod
    def _unwritten(cls, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the value that each field has when the text form leaves it out."""
        return cls.schema.defaults

    def written(self) -> dict[str, Any]:
        """Return the fields of the text form: the sizes, the seed, and all that is not default."""
        defaults, always = self._unwritten(vars(self)), self.schema.always_written
        return {x: each for x, each in vars(self).items() if x in always or each != defaults[x]}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values. Switching a feature off resets its qualifiers."""
        schema = self.schema
        for name in changes.keys() - schema.readers.keys():
            raise unknown("case field", name, schema.readers)
        state = vars(self) | {name: schema.read(name, value) for name, value in changes.items()}
        idle = [name for name in schema.qualifiers if not schema.uses(state, name)]
        kept = {name: value for name, value in self.written().items() if name not in idle}
        return type(self)(**kept | changes)

    def __str__(self) -> str:
        fields = (f"{name}={write_value(value)}" for name, value in self.written().items())
        return self.schema.prefix + " ".join(fields)

    def __repr__(self) -> str:
        return f"{self.schema.case.__name__}.parse({str(self)!r})"

    def uses(self, field: str) -> bool:
        """Return False for a field that qualifies a feature that is off."""
        return self.schema.uses(vars(self), field)

    def depends_on(self, field: str) -> bool:
        """Return whether the field makes a difference here, so that a limit on it applies."""
        return field in self.schema.facts and self.uses(field)

    @property
    def size(self) -> int:
        """A measure of the work in the case, by which the smaller of two is chosen."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """Its main sizes. Two cases that share them count as near copies."""
        return (self.size,)


def features_of(case: BaseCase) -> frozenset[str]:
    """Return the switches that are on in the case."""
    return frozenset(name for name, off in case.schema.off.items() if getattr(case, name) != off)


@functools.cache
def _item_reader(schema: Schema) -> Callable[[str], tuple[str, Any]]:
    def read(item: str) -> tuple[str, Any]:
        name, _, value = item.partition("=")
        return name, schema.readers[name](value)

    return functools.lru_cache(2**16)(read)
