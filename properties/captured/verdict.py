"""The verdict on captured tensors, and the other readings of them that would explain a failure."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.properties.captured import values
from attncheck.properties.captured.capture import Capture, capture
from attncheck.properties.captured.evidence import NoFurtherCalls
from attncheck.properties.verdict.judge import Judge
from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.properties.verdict.result import Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import InputError
from attncheck.reference.expected import Expectation
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem, in_use
from attncheck.reference.tensors import GRADIENTS
from attncheck.reference.wording import count

_PAIRS = (("bhsd", "bshd"), ("bottom_right", "top_left"), ("e", "2"))
_OTHER = dict(_PAIRS) | {second: first for first, second in _PAIRS}


@dataclass(frozen=True)
class Comparison:
    """Tensors named as in `TENSOR_NAMES`, with all of `SETTINGS`."""

    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]
    arithmetic: Arithmetic
    device: torch.device
    spell: Callable[[str, Any], str]  # how the user would write a setting
    #: It gives the problem what tensors cannot hold: a kernel's functions, or a sample of rows.
    complete: Callable[[Problem], Problem] = lambda problem: problem

    def verdict(self) -> Result:
        """Return the result, whose message says all. A pass needs all tensors informative."""
        taken, judge = self._capture(), Judge("tensors", self.arithmetic)
        expectation = judge.expect(taken.problem)
        result = judge.verdict(taken.problem, taken.got, expectation)
        notes = [*taken.notes, *_blind_spots(result, taken, expectation)]
        lines = [result.message]
        if result.failed:
            hints = list(self._lse_base(result, taken, judge, expectation))
            del expectation  # each other reading makes another
            if result.tensor == "out":
                hints += self._other_reading(taken, judge)
            if not hints:
                evidence = NoFurtherCalls(judge, taken.problem, result)
                result = judge.as_imprecise(result, taken.problem, taken.got, evidence)
            lines += hints or _circumstances(result, taken)
        elif idle := [name for name, each in result.measurements.items() if not each.informative]:
            result = dataclasses.replace(result, status="uninformative")
            names = " and ".join(idle)
            lines = [f"Zeros in {names} would have passed too, so this proves nothing."]
            if "out" not in idle:
                lines.append(f"Leave out {names} to judge the rest.")
        return dataclasses.replace(result, message="\n".join([*filter(None, lines), *notes]))

    def _read(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Capture:
        taken = capture(tensors, settings, self.device)
        return dataclasses.replace(taken, problem=self.complete(taken.problem))

    def _capture(self) -> Capture:
        try:
            return self._read(self.tensors, self.settings)
        except InputError as error:
            other = _OTHER[self.settings["layout"]]
            try:
                capture(self.tensors, {**self.settings, "layout": other}, self.device)
            except InputError:
                raise error from None
            raise InputError(f"{error}. The shapes fit {self.spell('layout', other)}") from None

    def _lse_base(
        self, failure: Result, taken: Capture, judge: Judge, expectation: Expectation
    ) -> Iterator[str]:
        if "lse" in taken.got and not failure.measurements["lse"].passed:
            other = _OTHER[self.settings["lse_base"]]
            lse = taken.got["lse"] * math.log(2) ** (1 if other == "2" else -1)
            if not judge.verdict(taken.problem, {"lse": lse}, expectation).failed:
                yield f"lse would pass with {self.spell('lse_base', other)}."

    def _other_reading(self, taken: Capture, judge: Judge) -> Iterator[str]:
        """Yield the first reading under which `out` passes. The gradients would only cost time."""
        left_out = ("dout", "lse", *GRADIENTS)
        forward = {name: each for name, each in self.tensors.items() if name not in left_out}
        for words, tensors, settings in self._readings(taken):
            with suppress(InputError):
                other = self._read(forward | tensors, {**self.settings, **settings})
                result = judge.verdict(other.problem, other.got, judge.expect(other.problem))
                if result.status == "pass":
                    spelled = [self.spell(*each) for each in settings.items()]
                    yield f"out would pass with {words or ' and '.join(spelled)}."
                    return

    def _readings(self, taken: Capture) -> Iterator[tuple[str, dict[str, Tensor], dict[str, Any]]]:
        """Yield mistakes that are easily made in describing a call: words, tensors and settings."""
        case = taken.problem.case
        if case.dtype == "fp32":
            for name in ("bf16", "fp16"):
                if narrowed := self._narrowed(name):
                    yield f"q, k and v as {name}, whose values they hold", narrowed, {}
        align = {"align": _OTHER[case.align or "bottom_right"]}
        if case.alignment_matters:
            yield "", {}, align
        yield "", {}, {"causal": not case.causal}
        if case.unequal_lengths and not case.causal:
            yield "", {}, {"causal": True, **align}
        if self.tensors["q"].ndim == 4:
            yield "", {}, {"layout": _OTHER[self.settings["layout"]]}
        if "mask" in self.tensors:
            yield "the mask inverted: True is visible", {"mask": self.tensors["mask"] == 0}, {}
        for name in ("mask", "bias"):  # as a tokenizer's (batch, keys) is
            given = self.tensors.get(name)
            if given is not None and given.ndim in (2, 3) and len(given) == case.batch > 1:
                widened = given.reshape(case.batch, 1, -1, given.shape[-1])
                words = f"{name} shaped {tuple(widened.shape)}, so that it starts with the batch"
                yield words, {name: widened}, {}
        if case.softmax_scale != 1:
            yield "", {}, {"scale": 1.0}

    def _narrowed(self, format_name: str) -> dict[str, Tensor]:
        narrowed, dtype = {}, FORMATS[format_name].dtype
        for name in ("q", "k", "v", "out"):
            if self.tensors[name].element_size() > 2:
                if (exact := values.exactly(self.tensors[name], dtype)) is None:
                    return {}
                narrowed[name] = exact
        return narrowed


def _circumstances(failure: Result, taken: Capture) -> Iterator[str]:
    if failure.in_empty_row and failure.tensor != "lse":
        yield (
            "That row sees no key, so it should be 0. If the kernel leaves such rows undefined, "
            "zero them first."
        )
    if failure.kind == "nan" and taken.hidden_nans:
        yield (
            f"There is NaN or infinity in {' and '.join(taken.hidden_nans)} where it is masked. "
            "Many kernels spread that, since 0 times NaN is NaN."
        )


def _blind_spots(result: Result, taken: Capture, expectation: Expectation) -> Iterator[str]:
    """Yield a sentence for each part of an informative result where any answer would have done."""
    case, lse = taken.problem.case, expectation.tensors["lse"]
    rows = sum(case.lengths_q) * case.heads_q
    used = in_use(case.lengths_q, lse.value.device) & ~expectation.empty_rows
    if lost := int((used & ~lse.sigma.isfinite()).sum()):
        yield (
            f"In {lost:,} of {count(rows, 'row')}, rounding leaves nothing of the scores, as when "
            "a huge negative bias covers every key. Such rows are hardly checked."
        )
    for name in ("out", "dq", "dk", "dv"):
        if name in result.measurements and result.measurements[name].informative:
            expected = expectation.tensors[name]
            size = expected.value.abs().flatten(2)
            tested = (size > WORST_LIMIT * expected.sigma.flatten(2)).any(2)
            if blind := int((size.any(2) & ~tested).sum()):
                heads = count(tested.numel(), "head")
                yield f"Zeros in {name} would have passed in {blind:,} of the batch's {heads}."
