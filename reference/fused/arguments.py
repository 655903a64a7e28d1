"""What the fused kernels are given.

Every number comes through a pointer. So it keeps its 64 bits, and Triton compiles nothing new for
a size that happens to be 1 or a multiple of 16.
"""

from typing import Any, NamedTuple


class Form(NamedTuple):
    """What is compiled in. A program owns a tile of queries or keys, and walks along the others."""

    result: str  # out, dq, dk, dv or dbias; or dkv for dK and dV together
    by_keys: bool
    own: int
    other: int
    depth: int  # of one step of a product over the head dim
    columns: int  # of the result, in one program
    wide: bool  # such a product takes several steps
    extras: bool  # a mask, bias, ALiBi, soft cap or dropout
    warps: int
    stages: int
    budget: bool = False
    rounded_operands: bool = False  # by prescaling or TF32
    fp32: bool = False  # results are so exact that the mass of their terms counts
    exact: bool = True  # in the screen: it gives values in float64, and with `budget` sigmas too


class Sizes(NamedTuple):
    batch: Any
    heads: Any
    group: Any
    padded_q: Any
    padded_k: Any
    steps: Any  # all operands are `steps * depth` wide
    left: Any
    right: Any
    sinks: Any
    bottom_right: Any
    mask_group: Any  # query heads for each head of the mask, or 0 if there is none
    has_bias: Any
    has_cap: Any
    has_dropout: Any


class Scales(NamedTuple):
    softmax: Any
    cap: Any
    dropout: Any  # 1 / (1 - p)


class Matrix(NamedTuple):
    """An element for each query and key. Its four strides are 0 where it is broadcast."""

    pointer: Any
    strides: Any


class Job(NamedTuple):
    """Operands are contiguous, and padded with zeros to whole tiles."""

    q: Any
    k: Any
    v: Any
    dout: Any
    lengths_q: Any
    lengths_k: Any
    slopes: Any
    mask: Matrix
    bias: Matrix
    keep: Matrix
    sizes: Sizes
    scales: Scales


class Softmax(NamedTuple):
    """The numbers of each query from which a weight follows, as exp(score - top - log_total)."""

    top: Any
    log_total: Any
    delta: Any


class Costs(NamedTuple):
    """The constants of `Roundings` that the budget's kernels need."""

    score_steps: Any  # for the sum of the magnitudes of q.k's terms
    score_squares: Any  # for the sum of their squares
    score_value: Any  # for the square of the score
    dp_steps: Any
    own_steps: Any  # like these, for the fused kernel's own products
    operand_unit: Any
    score_unit: Any
    narrow_unit: Any  # of scores, or 0 if they are fp32
    tanh_unit: Any
    exp_unit: Any
    weight_unit: Any
    weight_normal: Any
    weight_tiny: Any
    later_scale: Any
    result_normal: Any
    result_tiny: Any


class Errors(NamedTuple):
    """What the budget's kernels read for each query, or each key."""

    log_gain: Any  # for the program's own rows: it lifts their weights into float32's range
    squares: Any  # for them too: `SumFactors.squares`
    key_copies: Any
    query_copies: Any
    lse: Any
    log_lift: Any  # of a recomputed weight, by the errors that its whole row shares
    delta: Any
    agreement: Any


class Narrow(NamedTuple):
    """The operands in bf16, for the screen's sigmas: the square of each, and K itself."""

    q_squared: Any
    k_squared: Any
    v_squared: Any
    dout_squared: Any
    k: Any


class ScreenCosts(NamedTuple):
    """The constants of `Roundings` that the screen's kernels need. Most are squared."""

    weight_unit: Any
    value_unit: Any  # of a result's own rounding
    dropout_unit: Any  # what dropout adds for a weight in dV
    result_floor: Any
    scaled_floor: Any  # what dQ and dK add to that
    weight_tiny: Any
    ds_tiny: Any
    exp_unit: Any  # it and the rest are not squared
    merge_unit: Any
    largest_top: Any


class Results(NamedTuple):
    """Where the screen's kernels store a result, laid out as a padded operand is."""

    value: Any
    sigma: Any


class ByQuery(NamedTuple):
    """What the screen's kernels store for each query, for those that follow."""

    sink_logits: Any  # for each head, and only read
    lse: Results
    is_empty: Any
    delta: Any
    delta_variance: Any
