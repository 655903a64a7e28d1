"""Telling a wrong answer from an accuracy gap, given only a largest absolute error.

AOTriton's inputs are uniform on [0, 1), so the size of what each tensor adds up is known in
closed form. An error is judged as a share of that size.
"""

import math

from attncheck.reference.case import Case
from attncheck.reference.formats import FORMATS

# Sound kernels stay within a few roundings of the size. In float32 the long sums take more.
_SOUND_ROUNDINGS = {"bf16": 4, "fp16": 4, "fp32": 64}
_WRONG_SHARE = {"bf16": 2.0**-4, "fp16": 2.0**-6, "fp32": 2.0**-6}


def size(case: Case, tensor: str) -> float:
    """Estimate the largest sum of the magnitudes of an element's terms."""
    queries, keys = case.max_q, case.max_k
    # The weight that the first key gets from all queries.
    weight = case.group * queries / keys
    if case.causal:
        weight = case.group * (1 + math.log(min(queries, keys)) + max(queries - keys, 0) / keys)
    dweight = case.value_dim / 4
    dq = case.softmax_scale * dweight / 2
    sizes = {
        "out": 0.5,
        "dq": dq,
        "dk": dq * weight,
        "dv": weight / 2,
        "dbias": dweight if case.causal else dweight / keys,
    }
    return sizes[tensor] / case.keep_p


def sound_error(case: Case, tensor: str) -> float:
    return _SOUND_ROUNDINGS[case.dtype] * FORMATS[case.dtype].unit * size(case, tensor)


def affected(case: Case, errors: dict[str, float]) -> list[str]:
    """Return the tensors at fault. A line gives all five errors, so others may be healthy."""
    excess = {name: error / sound_error(case, name) for name, error in errors.items()}
    return [name for name in excess if excess[name] > 1] or [max(excess, key=excess.__getitem__)]


def is_wrong(case: Case, errors: dict[str, float]) -> bool:
    return any(x > _WRONG_SHARE[case.dtype] * size(case, name) for name, x in errors.items())
