"""Shapes that `max_elements` has no room for: long keys as servers send them, and long sums."""

from attncheck.reference.base_case import features_of
from attncheck.reference.case import Case
from attncheck.reference.features import FEATURES, drawing, sizes
from attncheck.reference.fields import LAYOUT_FIELDS
from attncheck.reference.picker import Picker

#: Kernels change their method at these numbers of keys, and their indices outgrow 16 bits.
RUNGS = tuple(2**bits for bits in range(13, 18))
_PARTITIONS = (256, 512, 1024, 2048, 4096)
_QUERIES = (1, 1, 1, 1, 1, 1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 65, 129, 257)
_BATCHES = (1, 2, 2, 2, 3, 4)
_DIMS = (32, 64, 64, 128, 128, 16)
# Under these, a key that is lost or misread still moves the result.
_TELLING_VALUES = ("normal", "normal", "peaked", "peaked", "outliers", "large_flat")
# In tiles of 128, a 16-bit accumulator shows from about 8,192 terms, and sooner in smaller ones.
_SUM_LENGTHS = {"seq_k": (16384, 20000), "seq_q": (8192,)}
_FEW, _EQUAL_LENGTH, _SHORTEST_SUM = 16, 4096, 1024
_MOST_FOR_A_SUM = {True: 6_000_000, False: 20_000_000}  # by whether its lengths are unequal
_LEVEL_VALUES = ("flat", "normal")  # under these, every term of a sum counts


def elements(case: Case) -> int:
    """Return what a suite's `max_elements` bounds."""
    tokens = case.batch * case.heads_q * (case.max_q + case.max_k)
    return case.scores + tokens * max(case.head_dim, case.value_dim)


def cost(case: Case) -> int:
    """Return about how much work and memory the case takes, also for a dense kernel.

    Such a kernel holds every score, and repeats K and V for each query head.
    """
    tokens = case.heads_q * case.max_q + (case.heads_kv + case.heads_q / 4) * case.max_k
    work = case.scores / 2 + case.batch * tokens * max(case.head_dim, case.value_dim)
    extras = sum(feature.elements(case) for feature in FEATURES if feature.is_on(case)) / 4
    return int(work * (2 if case.has_gradients else 1) + extras)


def draw_long_keys(pick: Picker) -> Case:
    """Draw a case with keys near one of the rungs or between two, and any other features."""
    rung, partition = pick.one_of((*RUNGS, *RUNGS[-2:], RUNGS[-1])), pick.one_of(_PARTITIONS)
    edge = rung + partition * pick.chance(35) * (1 + pick.below(rung // partition // 2))
    keys = edge + pick.one_of((-1, 0, 0, 1, 1, 1 + pick.below(partition)))
    draws = range(max(1, RUNGS.index(rung) - 1))  # the longest keys take the least of several
    is_square = not pick.may_be_on("unequal_lengths")
    queries = keys if is_square else min(pick.field("seq_q", _QUERIES) for _ in draws)
    pairs = sizes.head_pairs(pick, gqa=pick.wants("gqa", 70))
    heads_q, heads_kv = min((pick.one_of(pairs) for _ in draws), key=lambda x: x[0] + 4 * x[1])
    head_dim, value_dim, shared = min(sizes.draw_dims(pick, _DIMS) for _ in draws)
    case = Case(
        dtype=sizes.draw_dtype(pick),
        batch=pick.field("batch", _BATCHES),
        heads_q=heads_q,
        heads_kv=heads_kv,
        seq_q=queries,
        seq_k=keys,
        head_dim=head_dim,
        value_dim=value_dim,
        shared_kv=shared,
    )
    case = drawing.with_features(pick, case, only_forced=pick.chance(40))
    if isinstance(case.seq_k, tuple) and pick.chance(60):  # the others are mostly short
        case = case.replace(seq_k=[max(n, keys - n) if n else 0 for n in case.seq_k])
    is_forward = pick.chance(60) and pick.choices.allows("grad", False)
    case = case.replace(grad=False, layout_do="contiguous") if is_forward else case
    telling = pick.choices.among("values", _TELLING_VALUES)
    return case.replace(values=pick.one_of(telling)) if telling and pick.chance(80) else case


def long_traits(case: Case) -> tuple[list[str], list[str]]:
    """Return what its number of keys is, and what else about its shape a kernel may go by."""
    keys = case.max_k
    lengths = [f"keys past {rung}" for rung in RUNGS if keys > rung]
    lengths += [f"{keys} keys" for rung in RUNGS if abs(keys - rung) <= 1]
    lengths += [
        f"{name} partitions"
        for name, rest in (("whole", 0), ("just over", 1))
        if keys % 512 == rest
    ]
    # Features can hide most of the keys, and special paths often take no feature.
    is_cut = case.align == "top_left" and (case.causal or case.window_right is not None)
    is_cut |= case.window_left is not None or case.mask == "topk" or bool(case.attention_chunk)
    kinds = ["some hidden" if is_cut else "all seen"]
    kinds += ["plain"] * (len(features_of(case) - {*LAYOUT_FIELDS}) <= 3 and not is_cut)
    traits = {
        "a batch": case.batch > 1,
        "several KV heads": case.heads_kv > 1,
        "groups of 4": case.group >= 4,
        "groups of 8": case.group >= 8,
        "one query": case.max_q == 1,
        "a few queries": 1 < case.max_q <= 8,
        "many queries": case.max_q > 8,
        "batched decode in groups of 8": case.batch > 1 and case.max_q == 1 and case.group >= 8,
        "a batch of several groups": min(case.batch, case.heads_kv, case.group) > 1,
        "ragged keys": isinstance(case.seq_k, tuple),
        "gradients": case.has_gradients,
        f"dim {case.head_dim}": case.head_dim in (64, 128),
        case.dtype: True,
        case.values: case.values == "large_flat",
    }
    lengths += [f"{length}, {kind}" for length in lengths for kind in kinds]
    return lengths, [name for name, holds in traits.items() if holds]


def draw_long_sum(pick: Picker, number: int) -> Case:
    """Draw a small case with one long sum. Its number decides the dtype, and what is summed."""
    dtypes = pick.choices.among("dtype", ("fp16", "bf16")) or [sizes.draw_dtype(pick)]
    is_over_queries = number % 3 == 2  # as dK and dV are
    long, short = ("seq_q", "seq_k") if is_over_queries else ("seq_k", "seq_q")
    longest = max(pick.options(long, _SUM_LENGTHS[long]), default=1)
    lengths = {long: pick.field(long, _SUM_LENGTHS[long], lambda n: 2 * n > longest)}
    lengths[short] = min(pick.options(short, [_FEW]), key=lambda n: abs(n - _FEW), default=1)
    if not pick.may_be_on("unequal_lengths"):
        length = _EQUAL_LENGTH if number < len(dtypes) else _SHORTEST_SUM  # these are costly
        lengths = dict.fromkeys(lengths, min(lengths[long], length))
    heads_q, heads_kv = min(sizes.head_pairs(pick, gqa=False))
    head_dim, value_dim, shared = min(sizes.draw_dims(pick, (32, 64)) for _ in range(4))
    axes = {"heads_q": heads_q, "heads_kv": heads_kv, "batch": pick.field("batch", [1]), **lengths}
    case = Case(dtype=dtypes[number % len(dtypes)], head_dim=head_dim, value_dim=value_dim)
    case = drawing.with_features(pick, case.replace(shared_kv=shared, **axes), only_forced=True)
    most = max(_MOST_FOR_A_SUM[case.unequal_lengths], 8 * pick.max_elements)
    while cost(case) > most and lengths[long] > _SHORTEST_SUM:
        halved = (x for x in lengths if lengths[x] == lengths[long])
        lengths |= dict.fromkeys(halved, lengths[long] // 2)
        case = case.replace(**lengths)
    if cost(case) > most:
        raise pick.impossible(long)
    recipes = pick.choices.among("values", _LEVEL_VALUES)
    return case.replace(values=pick.one_of(recipes)) if recipes else case
