"""The trials of serving features. They are listed last, so that they move no other trial's draw."""

from functools import partial

from attncheck.properties.checked_case import Trial
from attncheck.properties.trials import state
from attncheck.properties.trials.serving import batch_invariance, blocks, ranks, rejection
from attncheck.reference.features import BY_FIELD

_TOGGLES = state.toggles_of(each for each in BY_FIELD.values() if each.needs_claim)
TRIALS = {
    **{f"stale:{name}": Trial(partial(state.sibling, x), 0.15) for name, x in _TOGGLES.items()},
    **ranks.TRIALS,
    **blocks.TRIALS,
    **batch_invariance.TRIALS,
    **rejection.TRIALS,
    "merge:empty": ranks.EMPTY_ROWS,
}
