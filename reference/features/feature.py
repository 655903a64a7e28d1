"""What a feature tells the rest of attncheck. `docs/adding-a-feature.md` shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.base_case import Changes
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.case import DEFAULTS, OFF, Case
from attncheck.reference.fields import ALIGNMENTS
from attncheck.reference.noise import Noise
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem

if TYPE_CHECKING:
    from attncheck.reference.attention.values import Rows

Limits = dict[str, Any]  # the entries of a `Choices`
Keywords = dict[str, list[tuple[str, ...]]]  # each needs one keyword from each of its groups
Tensors = dict[str, Tensor]
READABLE_CODE = 64.0  # what a read-back puts in V


class Slip(NamedTuple):
    """A mistake with a feature, which a diagnosis names if the results fit it."""

    fit: str  # what the results then fit
    remedy: str
    instead: Callable[[Problem], Problem]  # what the kernel computes when it is given a problem


class Script(NamedTuple):
    """Pieces of a reproducer's reference. It has `scores`, `given`, and the positions i and j."""

    tensors: Collection[str]  # the names of those in `given`
    part: str  # after a tensor with a score's axes, it takes this sequence's part
    each_head: str  # after a tensor of KV heads, it repeats them for the query heads


class Feature:
    """The defaults suit one field that reaches the kernel as one keyword of the same name."""

    field: str
    name = ""  # in the name of its `stale` trial, if the field's would not do
    tensor: str | None = None  # the field of `Problem` that it builds, which is then its keyword
    percent = 0  # of drawn cases that have it, among kernels that claim it
    crowded_percent: int | None = None  # the same, among the cases that crowd the mask's edges
    drawn_first = False  # it changes the lengths or the dtype, on which other draws depend
    favoured: Sequence[Any] = ()  # the values to draw; a flag needs none
    when_on: Sequence[Any] = ()  # its values while `compiles_with` holds it on
    toggled: Sequence[Any] = ()  # the `stale` trial takes the first of these that is a change
    least: int | None = None  # shrinking lowers a whole number to this ...
    plainest: str | None = None  # ... and turns a recipe into this one
    roomy: Any = None  # a value at which diagnosis sees its effect on some 40 keys
    shortcut: str | None = None  # a field of `Arithmetic` that matters only while it is on
    fused = False  # the fused reference computes it; otherwise its cases take the plain path
    miniature: Any = None  # its value in the small case that tests the fused reference
    screened = True  # the screen's sigmas are lower bounds under it, and not far too low
    needs_claim = False  # a parameter of its name that has a default is not enough to claim it
    #: How a read-back ends "key 3, which ..." for a key that it hides or reveals, and for several.
    reason: tuple[str, str] | None = None

    def __init__(self, field: str | None = None) -> None:
        self.field = field or self.field

    def is_on(self, case: Case) -> bool:
        return self.field in OFF and getattr(case, self.field) != OFF[self.field]

    def value(self, case: Case) -> float:
        """Return its number, in a case that has it on."""
        return float(getattr(case, self.field))

    def keywords(self) -> Keywords:
        """Return its keywords in the kernel contract. A kernel claims it by naming the first."""
        return {self.tensor or self.field: []}

    def expressible(self, named: frozenset[str]) -> Limits:
        """Return the limits on the cases that can be told to a kernel with these keywords."""
        return {} if next(iter(self.keywords())) in named else {self.field: [DEFAULTS[self.field]]}

    def claimed(self, named: frozenset[str]) -> Limits:
        """Return the further limits that hold unless the kernel's `accepts` lifts them."""
        return {}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        """Return the values of its keywords, whether it is on or off."""
        name = self.tensor or self.field
        return {name: getattr(problem if self.tensor else problem.case, name)}

    def is_wanted(self, pick: Picker, case: Case, percent: int) -> bool:
        """Draw whether to switch it on."""
        forced = pick.must_be_on(self.field)
        return forced or (self.suits(pick, case) and pick.wants(self.field, percent))

    def suits(self, pick: Picker, case: Case) -> bool:
        """Return whether it can be drawn beside what the case has so far."""
        return True

    def draw(self, pick: Picker, case: Case) -> Case:
        """Return the case with it switched on."""
        value = pick.on(self.field, self.favoured) if self.favoured else True
        return aligned(pick, case.replace(**{self.field: value}))

    def without(self, case: Case) -> Changes:
        """Return the changes that switch it off."""
        return {self.field: DEFAULTS[self.field]}

    def toggles(self, case: Case) -> list[Changes]:
        """Return the changes from which the `stale` trial makes its other call."""
        return [{self.field: each} for each in self.toggled]

    def build(self, case: Case, noise: Noise) -> Tensor:
        """Return its `tensor`. A stored case keeps its inputs, so these bits may never change."""
        raise NotImplementedError

    def tensors(self, case: Case, noise: Noise, so_far: Callable[[], Problem]) -> Tensors:
        """Return all that it adds to the problem, if that is more than its `tensor`."""
        return {self.tensor: self.build(case, noise)} if self.tensor else {}

    def cuts(self, case: Case) -> str:
        """Return the axes of "bqk" along which a part of the problem is a problem like it.

        A capital allows only a part from the axis's start, in which each query keeps its diagonal.
        """
        return "bqk"

    def slips(self, case: Case) -> Iterator[Slip]:
        yield from ()

    def score_axes(self, case: Case) -> dict[str, str]:
        """Return, for each keyword that may carry its tensor, the axes of "bhqk" that it spans."""
        return {}

    def elements(self, case: Case) -> int:
        """Return about how many float64 numbers it adds to the memory of a check."""
        return 0

    def with_equal_scores(self, tensor: Tensor) -> Tensor:
        """Return its tensor as the read-back needs it: hiding the same keys, and adding nothing."""
        return tensor

    def visible(self, problem: Problem, block: Block) -> Tensor | None:
        """Return bools that broadcast to the block's scores and are False where it hides a key."""
        return None

    def revealed(self, problem: Problem, block: Block) -> Tensor | None:
        """Return bools that are True where a key is visible though it lies outside the band."""
        return None

    def operand_errors(self, problem: Problem, roundings: Roundings) -> Tensors:
        """Return the variance that it gives each element of `q`, `k` or `v` before the products."""
        return {}

    def row_results(self, block: "Rows", score_sigmas: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return any further results that these rows have, each with its variance."""
        return {}

    def finish(
        self, problem: Problem, roundings: Roundings, values: Tensors, variances: Tensors
    ) -> None:
        """Change or add to the results and their variances, once all the rows are done."""

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        """Yield the lines of plain torch by which a reproducer applies it to `scores`."""
        yield from ()


class Form(Feature):
    """A feature of the operands' shapes or storage, for which the reference needs no step."""

    fused = True

    def keywords(self) -> Keywords:
        return {}

    def expressible(self, named: frozenset[str]) -> Limits:
        return {}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {}  # `Translation` gives them, since they follow from where it puts the tokens


class ScoreTerm(Feature, ABC):
    """A feature that is added to the scores, after any `ScoreFunction`."""

    @abstractmethod
    def term(self, problem: Problem, block: Block, offsets: Tensor) -> Tensor:
        """Return what is added, in float64. `offsets` is each key's distance from the diagonal."""

    def errors(self, roundings: Roundings, term: Tensor) -> Tensor | float:
        """Return the variance that the term has before it is added."""
        return 0.0


class ScoreFunction(Feature, ABC):
    """A feature that passes each scaled product through a function."""

    @abstractmethod
    def apply(self, case: Case, scores: Tensor) -> Tensor:
        """Return the new scores, in the same dtype, by steps that autograd can follow."""

    @abstractmethod
    def slope(self, case: Case, before: Tensor, after: Tensor) -> Tensor:
        """Return the function's derivative, from the scores before it and after it."""

    @abstractmethod
    def errors(
        self, roundings: Roundings, before: Tensor, after: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From the variance of `before`, return the variance of `after` and the slope's sigma."""

    @abstractmethod
    def script(self, case: Case, pieces: Script) -> Iterator[str]: ...


def aligned(pick: Picker, case: Case) -> Case:
    """Return the case with an alignment drawn, if that has come to matter."""
    if case.align is not None or not case.alignment_matters:
        return case
    return case.replace(align=pick.field("align", ALIGNMENTS))
