"""One line of AOTriton's lists: a pytest id, a tab, and `OOM`, `NAN` or the largest errors."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from attncheck.adiffs.versions import Versions
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, brief, unknown

TENSORS = ("out", "dq", "dk", "dv", "dbias")

_OPTIONS = ("flip", "scale", "dtype", "dropout", "causal")
_SIZES = ("seq_k", "seq_q", "hdim", "heads", "batch")
_COMMON = (*_OPTIONS, *_SIZES)
_FIELDS = {
    "test_regular_bwd": ("op", *_COMMON),
    "test_gqa": ("op", *_COMMON),
    "test_fast": ("op", *_COMMON),
    "test_irregulars": ("op", "bias", *_COMMON),
    "test_hdim_qk_ne_vo": ("op", "bias", *_COMMON),
    "test_op_bwd_with_matrix_bias": ("op", *(each for each in _COMMON if each != "causal")),
}
_WORDS: dict[str, dict[str, object]] = {
    "op": {each: each for each in ("V3", "Split", "Fused", "AITERASM")},
    "bias": {"BiasOff": "none", "BiasOn": "normal"},
    "flip": {"False": "contiguous", "True": "transposed"},
    "scale": {"l1": True, "l2": False},  # whether it is 1/D, and not 1/sqrt(D)
    "dtype": {"dtype0": "fp16", "dtype1": "bf16", "dtype2": "fp32"},
    "causal": {"CausalOff": False, "CausalOn": True},
}
_GROUPED_HEADS = {"N_HEADS0": (16, 8), "N_HEADS1": (10, 2)}
_LINE = re.compile(r"(?:\S*::)?(\w+)\[([^\]]*)\](?:\s*\(call\))?\s+(.+)", re.IGNORECASE)


@dataclass(frozen=True)
class Line:
    case: Case
    value: str | dict[str, float]  # OOM, NAN, or each tensor's largest absolute error

    @classmethod
    def parse(cls, text: str) -> "Line":
        if not (match := _LINE.fullmatch(text.strip())):
            raise InputError(f"expected a test id, a tab and a value, got {brief(text)}")
        return cls(_case(match[1].lower(), match[2].split("-")), _value(match[3]))

    def __str__(self) -> str:
        return self.written()[0]

    def written(self, release: str | None = None) -> list[str]:
        """Return it under each id that a default run may look up. AOTriton ignores any other."""
        value, test = self.value, str(identifier(self.case))
        has_moved = release and Versions.read({"x": ">=0.14a0"}).hold({"x": release})
        path = f"{'modules/flash/tests' if has_moved else 'test'}/test_backward.py"
        if not isinstance(value, str):
            out, *gradients = (value.get(name, 0.0) for name in TENSORS)
            value = json.dumps({"adiff": out, "grads_adiff": gradients})
        tests = (test, test.replace("[V3-", "[Split-"))
        return [f"{path}::{each} (call)\t{value}" for each in tests]


def identifier(case: Case) -> str | None:
    """Return the case's test id, or None if the format cannot say it. Values do not count."""
    heads, lengths = (case.heads_q, case.heads_kv), (case.max_q, case.max_k)
    regular = all(length.bit_count() == 1 for length in lengths)
    if case.gqa:
        function = "test_gqa" if heads in _GROUPED_HEADS.values() else "test_fast"
    elif case.unequal_dims:
        function = "test_hdim_qk_ne_vo"
    elif regular and case.bias == "none":
        function = "test_regular_bwd"
    elif regular and not case.causal:
        function = "test_op_bwd_with_matrix_bias"
    else:
        function = "test_irregulars"
    meant = {
        "op": "V3",
        "bias": case.bias,
        "flip": case.layout_q,
        "scale": case.scale is not None,
        "dtype": case.dtype,
        "causal": case.causal,
    }
    words = {key: text for key, x in meant.items() for text, y in _WORDS[key].items() if x == y}
    named_heads = {each: name for name, each in _GROUPED_HEADS.items()}
    words |= {
        "dropout": str(case.dropout_p),
        "seq_k": str(case.max_k),
        "seq_q": str(case.max_q),
        "hdim": "hdim" + _written(case.head_dim, case.value_dim),
        "heads": named_heads.get(heads) or _written(*heads),
        "batch": str(case.batch),
    }
    if not words.keys() >= {*_FIELDS[function]}:
        return None
    parts = [words[key] for key in _FIELDS[function]]
    aligned = case if case.alignment_matters else case.replace(align=None)
    try:
        same = _case(function, parts) == aligned.replace(values="uniform", seed=0)
    except InputError:
        return None
    return f"{function}[{'-'.join(parts)}]" if same else None


def _written(first: int, second: int) -> str:
    return str(first) if first == second else f"({first},{second})"


def _case(function: str, parts: list[str]) -> Case:
    if function not in _FIELDS:
        raise unknown("test", function, _FIELDS)
    if len(parts) != len(_FIELDS[function]):
        raise InputError(f"{function} has {len(_FIELDS[function])} parameters, got {len(parts)}")
    given = dict(zip(_FIELDS[function], parts, strict=True))
    bias = "normal" if "matrix_bias" in function else "none"
    meant: dict[str, Any] = {"bias": bias, "causal": False}
    for key in given.keys() & _WORDS.keys():
        meanings = {text.lower(): meaning for text, meaning in _WORDS[key].items()}
        if given[key].lower() not in meanings:
            raise unknown(key, given[key], _WORDS[key])
        meant[key] = meanings[given[key].lower()]
    head_dim, value_dim = _pair(given["hdim"].lower().removeprefix("hdim"))
    heads_q, heads_kv = _GROUPED_HEADS.get(given["heads"].upper()) or _pair(given["heads"])
    numbers: dict[str, Any] = {key: given[key] for key in ("batch", "seq_q", "seq_k")}
    numbers["dropout_p"] = given["dropout"]
    case = Case(
        dtype=meant["dtype"],
        heads_q=heads_q,
        heads_kv=heads_kv,
        head_dim=head_dim,
        value_dim=value_dim,
        scale=1 / head_dim if meant["scale"] else None,
        causal=meant["causal"],
        bias=meant["bias"],
        values="uniform",
        **numbers,
        **dict.fromkeys(("layout_q", "layout_k", "layout_v"), meant["flip"]),
    )
    return case.replace(align="top_left") if case.alignment_matters else case


def _pair(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,8})|\(([1-9]\d{0,8}), ?([1-9]\d{0,8})\)", text)):
        raise InputError(f"expected a size or a pair of sizes, got {brief(text)}")
    return int(match[1] or match[2]), int(match[1] or match[3])


def _value(text: str) -> str | dict[str, float]:
    if text.upper() in ("OOM", "NAN"):
        return text.upper()
    try:
        given = json.loads(text)
        numbers = map(float, [given["adiff"], *given["grads_adiff"]])
        errors = dict(zip(TENSORS, numbers, strict=True))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(
            f"expected OOM, NAN, or adiff and four grads_adiff, got {brief(text)}"
        ) from None
    if any(each < 0 for each in errors.values()):
        raise InputError("an error is negative")
    return errors if all(map(math.isfinite, errors.values())) else "NAN"
