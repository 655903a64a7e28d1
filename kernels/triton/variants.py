"""The compiled variants, and which one a call gets. Nothing is tuned at run time.

A variant depends on the dtypes, on the head dim rounded up to 64, 128, 256 or MLA's 576, and on
one of six forms: prefill or decode, each dense or paged, general, or structured. The general form
has other features behind run-time switches. The structured form is the general one with switches
for chunks, ranges, trees and block masks too.
"""

import functools
from typing import NamedTuple

MAX_LENGTH = 2**29  # positions are int32, and a window this wide is unbounded
MAX_BACKWARD_DIM = 256
MAX_VALUE_DIM = 512
MAX_HEAD_DIM = 576
DECODE_ROWS = 16  # the smallest tile that matrix units take


class Variant(NamedTuple):
    """In a kernel, each field is a compile-time constant."""

    rows: int  # of a tile: queries
    keys: int
    warps: int
    stages: int
    dim: int  # the width of Q, K and V in registers
    tail: int = 0  # further columns of Q and K, which is how 576 becomes two powers of 2
    copy_engine: bool = False  # tiles come through tensor descriptors
    general: bool = False
    paged: bool = False  # the general form decides this at run time
    shared_kv: bool = False  # V is the tile of K that is already loaded
    structured: bool = False  # it is general too
    token_scales: bool = False  # each token of K and V has a scale


Shape = tuple[int, int, int, int]  # rows, keys, warps, stages

# Shapes that fit 64 KiB of shared memory, by pass and width.
PORTABLE: dict[str, dict[int, Shape]] = {
    "prefill": {64: (128, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 32, 4, 1)},
    "prefill fp8": {64: (64, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 32, 4, 1)},
    "decode": {64: (16, 64, 4, 2), 128: (16, 64, 4, 2), 256: (16, 32, 4, 2), 512: (16, 32, 4, 1)},
    "dq": {64: (64, 64, 4, 2), 128: (64, 32, 4, 1), 256: (32, 16, 4, 1)},
    "dkdv": {64: (32, 64, 4, 2), 128: (32, 64, 4, 1), 256: (16, 32, 4, 1)},
    "general": {64: (64, 32, 4, 1), 128: (64, 32, 4, 1), 256: (32, 32, 4, 1), 512: (16, 32, 4, 1)},
    "general dq": {64: (32, 32, 4, 1), 128: (32, 32, 4, 1), 256: (32, 16, 4, 1)},
    "general dkdv": {64: (32, 32, 4, 1), 128: (32, 32, 4, 1), 256: (16, 32, 4, 1)},
    "fp32": {64: (16, 16, 4, 1), 128: (16, 16, 4, 1), 256: (16, 16, 8, 1)},
}
# For widths 64 and 128, the fastest of those that `benchmarks/triton_tune.py` tries on an H200.
HOPPER: dict[str, dict[int, Shape]] = {
    "prefill": {64: (64, 64, 4, 3), 128: (64, 64, 4, 3), 256: (128, 64, 8, 2)},
    "decode": {64: (16, 64, 2, 5), 128: (16, 64, 2, 3)},
    "dq": {64: (64, 128, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 2)},
    "dkdv": {64: (64, 64, 4, 3), 128: (64, 64, 4, 2)},
}


class Needs(NamedTuple):
    """What a call asks of its variants."""

    architecture: str
    head_dim: int
    value_dim: int
    rows: int  # queries times the heads of a group, in the longest sequence
    fp32: bool
    eight_bits: bool  # K and V are FP8 or INT8
    token_scales: bool
    general: bool
    structured: bool
    paged: bool
    shared_kv: bool

    @property
    def width(self) -> int:
        widest = max(self.head_dim, self.value_dim)
        return next((each for each in (64, 128, 256) if widest <= each), MAX_VALUE_DIM)


@functools.lru_cache(1024)
def choose(needs: Needs, step: str) -> Variant:
    """Return the variant for a step, which is `forward`, `dq` or `dkdv`."""
    wide = needs.width == MAX_VALUE_DIM
    # Scales by token have three forms: paged prefill, paged decode, and structured for the rest.
    structured = needs.structured or (needs.token_scales and (needs.general or not needs.paged))
    general = structured or needs.general or needs.fp32 or (wide and not needs.paged)
    if needs.fp32:
        form = "fp32"
    elif step != "forward":
        form = f"general {step}" if general else step
    elif general:
        form = "general"
    elif wide or needs.rows <= DECODE_ROWS:
        form = "decode"
    else:
        form = "prefill fp8" if needs.eight_bits else "prefill"
    tuned = HOPPER.get(form, {}) if needs.architecture == "sm90" else {}
    shape = tuned.get(needs.width) or PORTABLE[form][needs.width]
    return Variant(
        *shape,
        dim=needs.width,
        tail=MAX_HEAD_DIM - MAX_VALUE_DIM if wide else 0,
        copy_engine=needs.width in tuned and form != "decode" and not needs.paged,
        general=general,
        paged=needs.paged and not general,
        shared_kv=wide and needs.shared_kv,
        structured=structured,
        token_scales=needs.token_scales,
    )
