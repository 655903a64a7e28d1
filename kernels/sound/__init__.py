"""Sound kernels that round in different places, and declare it truthfully.

Each is `attncheck.kernels.sound:NAME`. None shares code with `tiled` or the reference, so they show
whether the budget and the checks fit more than the kernels that they were derived from.
"""

from attncheck.kernels.sound import (  # noqa: F401 - each lists its kernels
    addressing,
    operators,
    plain,
    roundings,
    storage,
)
from attncheck.kernels.sound.catalogue import SOUND
from attncheck.kernels.sound.serving import (  # noqa: F401 - likewise
    append,
    functions,
    invariance,
    masks,
    quantised,
    ranks,
    rejection,
    results,
)

__all__ = ["SOUND"]

# As real attributes, the names are among those that `--kernel` suggests after a typo.
globals().update(SOUND)
