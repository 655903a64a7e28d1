"""The base of the features that came with inference servers, and their way of being drawn."""

from collections.abc import Iterator
from contextlib import suppress

from attncheck.reference.base_case import Changes
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.errors import InputError
from attncheck.reference.features.feature import Feature, Limits, aligned
from attncheck.reference.picker import Picker


class Serving(Feature):
    """It does not go with every case, so `draw` may raise `InputError`."""

    needs_claim = True
    #: A kernel that names it without a default always gets it, in one of these forms.
    never_off: tuple[object, ...] = ()

    def claimed(self, named: frozenset[str]) -> Limits:
        is_named = not named.isdisjoint(self.keywords())
        return {self.field: self.never_off} if self.never_off and is_named else {}

    def drawn(self, pick: Picker, case: Case) -> Changes:
        """Draw its fields."""
        return {self.field: pick.on(self.field, self.favoured or [True])}

    def rooms(self, case: Case) -> Iterator[Changes]:
        """Yield changes to other fields that may make the case suit it, the best first."""
        yield {}

    def draw(self, pick: Picker, case: Case) -> Case:
        own, limits = self.drawn(pick, case), pick.choices.without()
        for room in self.rooms(case):
            with suppress(InputError):
                found = case.replace(**room | own)
                fields = (*room, "unequal_lengths", "unequal_dims", "ragged_q", "padded_slots")
                if not any(limits.refusal(found, each) for each in fields):
                    is_idle = found.align and not found.alignment_matters
                    return (
                        found.replace(align=DEFAULTS["align"]) if is_idle else aligned(pick, found)
                    )
        raise pick.impossible(self.field)


def with_keys_enough(case: Case) -> Iterator[Changes]:
    """Yield changes after which no sequence has fewer keys than queries."""
    pairs = [*zip(case.lengths_q, case.lengths_k, strict=True)]
    shorter, longer = (*map(min, pairs),), (*map(max, pairs),)
    yield {"seq_q": shorter, "seq_k": longer}
    yield {"seq_k": longer}
    yield {"seq_q": shorter}
