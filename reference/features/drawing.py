"""Drawing a whole case: a shape, a mix of features, layouts and values."""

from contextlib import suppress

from attncheck.reference.case import Case
from attncheck.reference.errors import InputError
from attncheck.reference.features import BY_FIELD, removals, sizes
from attncheck.reference.features.feature import Feature
from attncheck.reference.features.serving import Serving
from attncheck.reference.features.storage.layouts import draw_layouts
from attncheck.reference.fields import EXTREME_VALUES, MODEL_VALUES
from attncheck.reference.picker import Picker

# Faults often need three features at once, so no feature's `percent` is small.
_MIX = sorted((x for x in BY_FIELD.values() if x.percent), key=lambda x: not x.drawn_first)
# In this percentage of cases, what moves the edges of the mask is far more likely. That is where
# kernels skip tiles, and where most faults that need several features lie.
_CROWDED = 30
# A kernel's serving features share this percentage, so that each comes often if it has few.
_SERVING, _SERVING_SHARE = [x.field for x in _MIX if x.needs_claim], 90


def draw_case(pick: Picker) -> Case:
    return with_features(pick, sizes.draw_shape(pick))


def with_features(pick: Picker, case: Case, *, only_forced: bool = False) -> Case:
    """Return the plain case with a mix of features, or those that cannot be off, and values."""
    is_crowded = pick.chance(_CROWDED)
    optional = sum(pick.may_be_on(x) and not pick.must_be_on(x) for x in _SERVING)
    for feature in _MIX:
        percent = (feature.crowded_percent if is_crowded else None) or feature.percent
        if feature.needs_claim:
            percent = max(percent, _SERVING_SHARE // max(optional, 2))
        if feature.is_wanted(pick, case, 0 if only_forced else percent):
            case = _with(pick, case, feature)
    grad = pick.field("grad", (False, True, True, True)) or case.fp8_backward
    case = case.replace(grad=grad or (only_forced and pick.choices.allows("grad", True)))
    if "sample_rows" in pick.choices.allowed:
        case = case.replace(sample_rows=pick.field("sample_rows", (None, 256)))
    return draw_values(pick, draw_layouts(pick, case))


def _with(pick: Picker, case: Case, feature: Feature) -> Case:
    """Draw a feature. A serving one gives way if it does not fit, or else the others give way."""
    if not isinstance(feature, Serving):
        return feature.draw(pick, case)
    with suppress(InputError):
        return feature.draw(pick, case)
    if not pick.must_be_on(feature.field):
        return case
    for name, changes in removals(case).items():
        if not pick.must_be_on(name):
            with suppress(InputError):
                return feature.draw(pick, case.replace(**changes))
    raise pick.impossible(feature.field)


def draw_values(pick: Picker, case: Case) -> Case:
    seed = pick.field("seed", [pick.below(1000)])
    return case.replace(values=pick.field("values", (*MODEL_VALUES, *EXTREME_VALUES)), seed=seed)
