"""Drawing cases of the gated delta rule."""

from attncheck.reference.operators.delta_rule.case import BETAS, CHUNKS, DECAYS, VALUES, DeltaCase
from attncheck.reference.operators.drawing import Drawing, around
from attncheck.reference.picker import Picker

_DIMS = (32, 64, 16, 128, 64, 32, 8, 48, 96, 100, 256)


def draw_case(pick: Picker) -> DeltaCase:
    drawing = Drawing(pick, DeltaCase(seq=1, head_dim=1))
    # A kernel that has nothing but a pool must get one, whatever else is wanted.
    apart = ("initial_state", "varlen", "final_grad")
    if any(map(pick.must_be_on, apart)) or not drawing.feature("pool", 20, ("fp32", "input")):
        drawing.feature("initial_state", 60)
        drawing.feature("varlen", 35, ["packed"])
        drawing.field("grad", (True,) if "final_grad" in pick.wanted else (True, True, False))
        if drawing.case.grad:
            drawing.feature("final_grad", 50)
    drawing.feature("gate", 40, ["channel"])
    drawing.feature("normalise", 30)
    drawing.feature("state_layout", 40, ["vk"])
    drawing.feature("scale", 25, (1.0, 0.3, 0.02, -0.5))
    drawing.field("chunk", (64, *CHUNKS[:3]))
    _draw_shape(drawing)
    drawing.field("decay", ("usual", "usual", "weak", *DECAYS))
    drawing.field("beta", ("usual", "usual", "usual", *BETAS))
    drawing.field("values", ("normal", "normal", "normal", *VALUES))
    return drawing.finished()


def _draw_shape(drawing: Drawing[DeltaCase]) -> None:
    """The length is drawn before the heads and the batch, so that they leave it room."""
    pick, chunk, has_pool = drawing.pick, drawing.case.chunk_size, drawing.case.pool != "none"
    groups = drawing.groups("heads_v")
    if pick.wants("unequal_dims", 30):
        drawing.size("head_dim", _DIMS)
        drawing.size("value_dim", [each for each in _DIMS if each != drawing.case.head_dim])
    else:
        both = pick.choices.among("value_dim", pick.options("head_dim", _DIMS))
        drawing.size("head_dim", both, lambda dim: {"head_dim": dim, "value_dim": dim})
    edges = around(16, chunk, chunk, 2 * chunk, 3 * chunk, 4 * chunk, 512, 1024, 4096, 32768)
    lengths = (1, 2, 1 + pick.below(chunk), 1 + pick.below(5 * chunk), *edges)
    drawing.size("seq", (1, 1, 1, 2, 4) if has_pool else lengths)
    drawing.heads("heads_k", "heads_v", groups)
    is_packed = drawing.case.varlen != "none"
    drawing.size("batch", (2, 3, 5, 1, 9) if has_pool or is_packed else (1, 2, 1, 3))
    if has_pool and drawing.case.batch > 1:
        drawing.feature("padded_slots", 50)
    if is_packed:
        longest, batch = drawing.case.longest, drawing.case.batch
        shorter = [x for x in (0, 0, *lengths) if x <= longest and pick.choices.allows("seq", x)]
        drawn = [pick.one_of(shorter or [longest]) for _ in range(batch)]
        drawn[pick.below(batch)] = longest
        drawing.set(seq=(*drawn,))
