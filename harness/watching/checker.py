"""What happens to each call that a watch sees."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from attncheck.kernels.adapters.entry_point import Reading
from attncheck.properties.calling.raised import headline
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.verdict.result import Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import InputError, Unsupported
from attncheck.reference.wording import listing
from attncheck.running.report import Report
from attncheck.watching import judging, limits, places, text
from attncheck.watching.gradients import Tap, wanting
from attncheck.watching.interception import Intercepted, computing, unobserved
from attncheck.watching.judging import CameIn, Judged
from attncheck.watching.options import Options
from attncheck.watching.record import Failure, Record, When
from attncheck.watching.sample import Sample, Whole
from attncheck.watching.saving import evidence
from attncheck.watching.saving.folder import Folder
from attncheck.watching.saving.workload import Workload
from attncheck.watching.schedule import Schedule

_MOST_DIAGNOSED = 3  # failures, which are also those that are saved
_MADE_HERE = "Its inputs were finite, so this call made it."
_CPU = torch.device("cpu")


class Checker:
    """Nothing that goes wrong in here reaches the program. The call is counted as not judged."""

    def __init__(
        self, options: Options, folder: Folder | None, announce: Callable[[Failure], None]
    ):
        self.record, self.places, self.workload = Record(), places.Places(), Workload()
        self.is_on = False  # a backward pass may come after the watch has ended
        self._options, self._folder, self._announce = options, folder, announce
        self._schedule, self._lock = Schedule(options), threading.RLock()

    def on_unseen(self, name: str, reason: str) -> None:
        with self._lock:
            self.record.skip(name, reason)

    def on_call(self, call: Intercepted) -> None:
        with self._judging(call.entry.name), unobserved():
            place, is_again = self.places.here(), places.is_recomputed()
            if not self._options.chooses(place.path):
                self.record.left_out += not is_again
                return
            step = self._schedule.next_step(place, is_recomputed=is_again)
            reading, inner = call.read(), [each.read() for each in call.inner]
            with computing():
                whole = Whole(reading, inner)
            out, sizes = reading.operands["out"].source, whole.sizes
            phase = "decode" if sizes["seq_q"] == 1 else "forward"
            when = When(place, step, reading.backend, phase, text.shape(sizes))
            kind = reading.backend, whole.dtype, out.requires_grad, sizes["seq_q"].bit_length()
            turn = self._schedule.turn(place, kind, is_recomputed=is_again)
            self.record.row(when).calls += not is_again
            cut_off = wanting(reading.operands)
            with self._judging(when), computing():
                backward = self._forward(when, whole, turn, is_again=is_again)
                if out.grad_fn is not None:
                    cut_off = Tap(call, reading.operands, backward).unreached if backward else []
                if cut_off and not is_again:
                    sentence = f"no gradient can reach {listing(cut_off)} through its result"
                    self.record.notice(when, sentence)

    def _forward(
        self, when: When, whole: Whole, turn: int | None, *, is_again: bool
    ) -> Callable[[dict[str, Tensor] | str], None] | None:
        """Judge the forward pass. Return what takes the gradients, if they can show more."""
        reading, later = whole.reading, when._replace(phase="backward")
        if not judging.is_finite(whole.operands["out"]) and (
            is_again or self._has_nan(when, whole)
        ):
            return None
        if reading.obstacle and not is_again:
            self.record.skip(reading.backend, reading.obstacle)
        if reading.obstacle or turn is None:
            return functools.partial(self._unchecked_backward, later)
        needs_all = reading.operands["out"].source.requires_grad
        part = whole.chosen(self._options, turn, backward=needs_all)
        sample = whole.sample(part)
        if not is_again:
            self._warn(when, sample, reading)
            found = judging.judged(
                sample, reading.arithmetic, defines_empty_rows=reading.defines_empty_rows
            )
            self._store(when, found, reading.arithmetic, whole)
            if found.result.failed:
                return None
        if not needs_all:
            return None
        kept = sample.to(_CPU), whole.taker(part), reading.arithmetic
        return functools.partial(self._backward, later, *kept)

    def _has_nan(self, when: When, whole: Whole) -> bool:
        """Say where NaN or infinity in out came from, if any lies where out is in use."""
        part = judging.around_a_nan(whole, whole.chosen(self._options, 0, backward=True))
        if part is None:
            return False
        reading, sample = whole.reading, whole.sample(part)
        judging.require_finite_inputs(sample.tensors)
        if not reading.defines_empty_rows:
            sample = sample.without_empty_rows(keeping_nan=False)
        if failure := judging.made_nan(sample):
            self._warn(when, sample, reading)
            self._store(when, Judged(failure, sample), reading.arithmetic, whole)
        return failure is not None

    def _backward(
        self,
        when: When,
        sample: Sample,
        take: Callable[[str, Tensor], Tensor],
        arithmetic: Arithmetic,
        gradients: Mapping[str, Tensor] | str,
    ) -> None:
        if not self.is_on:
            return
        is_cast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        with self._judging(when), computing():
            self.record.row(when).calls += 1
            if isinstance(gradients, str):
                raise Unsupported(gradients)
            arithmetic = judging.under_autocast(arithmetic, sample) if is_cast else arithmetic
            forward = sample.to(gradients["out"].device)
            judge = functools.partial(
                judging.judged, arithmetic=arithmetic, defines_empty_rows=True
            )
            if any(sample.functions) and judge(forward).result.failed:
                raise Unsupported("its mask_mod or score_mod had changed by the backward pass")
            sample = forward.with_gradients({x: take(x, y) for x, y in gradients.items()})
            judging.require_finite_inputs({"dout": sample.tensors["dout"]})
            for sentence, figure in limits.of_gradients(sample):
                self.record.notice(when, sentence, figure)
            found = judge(sample)
            largest = max(each.max_abs_value for each in found.result.measurements.values())
            if found.result.kind == "nan" and limits.may_overflow(sample, largest):
                self.record.notice(
                    when, "a gradient overflowed fp16, as a high loss scale makes it"
                )
                raise Unsupported("a gradient overflowed fp16")
            wanted = (f"d{name}" for name in gradients if name != "out")
            self.record.lacking.update(x for x in wanted if x not in found.result.measurements)
            self._store(when, found, arithmetic)

    def _unchecked_backward(self, when: When, gradients: dict[str, Tensor] | str) -> None:
        """Look only for NaN. Its inputs were not kept, so the layer's next call is checked."""
        if not self.is_on:
            return
        with self._judging(when), computing():
            self.record.row(when).calls += 1
            if isinstance(gradients, dict) and not judging.is_finite(*gradients.values()):
                judging.require_finite_inputs({"dout": gradients["out"]})
                sentence = (
                    "a backward pass that went unchecked made NaN or infinity from a finite dout"
                )
                self.record.notice(when, sentence)
                self._schedule.make_due(when.place)

    def _warn(self, when: When, sample: Sample, reading: Reading) -> None:
        for sentence, figure in limits.of_inputs(sample, reading.arithmetic):
            self.record.notice(when, sentence, figure)
        if reading.warning:
            self.record.notice(when, reading.warning)

    def _store(
        self,
        when: When,
        found: Judged,
        arithmetic: Arithmetic,
        whole: Whole | None = None,
    ) -> None:
        result, record = found.result, self.record
        if result.status == "uninformative":
            raise Unsupported("zeros would have passed too")
        is_first = result.failed and not record.row(when).failed
        is_diagnosed = is_first and bool(result.failing) and len(record.failures) < _MOST_DIAGNOSED
        if is_diagnosed and result.kind != "nan":
            result = judging.diagnosed(found, arithmetic)
        placed = judging.in_the_call(result, found.sample)
        record.add(when, placed)
        record.sampled += not found.sample.is_whole
        if is_first:
            saving = found._replace(result=result) if is_diagnosed else None
            self._fail(when, placed, arithmetic, saving, whole)
        if self._folder:
            self.workload.add(result.case, whole)
            self._folder.log(when, placed)

    def _fail(
        self,
        when: When,
        result: Result,
        arithmetic: Arithmetic,
        saving: Judged | None,
        whole: Whole | None,
    ) -> None:
        if result.kind == "nan":
            result = dataclasses.replace(result, message=f"{result.message}\n{_MADE_HERE}")
        saved, notes = None, list[str]()
        if (
            saving
            and whole
            and len(whole.inner) == 1
            and judging.is_right(whole.inner[0], self._options)
        ):
            around = f"{whole.inner[0].backend} was right for what it was given inside this call"
            result = dataclasses.replace(
                result, message=f"{result.message}\n{around}, so look around it."
            )
        if saving and self._folder:
            saved, notes = evidence.save(self._folder, when, saving, arithmetic, whole)
        if whole and whole.reading.advice and result.kind != "nan":
            notes.insert(0, whole.reading.advice)
        failure = Failure(
            model=when.place.model,
            layer=when.place.path,
            backend=when.backend,
            phase=when.phase,
            step=when.step,
            report=Report.of(result, text.failure(when, result, arithmetic, notes)),
            saved=saved,
            heat_map=result.heat_map,
        )
        self.record.failures.append(failure)
        self._announce(failure)

    @contextmanager
    def _judging(self, subject: When | str) -> Iterator[None]:
        name = subject if isinstance(subject, str) else subject.backend
        if isinstance(subject, When) and subject.phase == "backward":
            name += " backward"
        with self._lock:
            try:
                yield
            except CameIn as error:
                assert isinstance(subject, When)
                self.record.notice(
                    subject, f"NaN or infinity came in with {error}, so it was made earlier"
                )
                self.record.skip(name, "NaN or infinity came in")
            except (Unsupported, InputError) as error:
                self.record.skip(name, str(error).partition("\n")[0][:300])
            except Exception as error:
                said = f"attncheck raised {headline(error)}"[:300]
                self.record.skip(
                    name, "there was too little memory" if is_out_of_memory(error) else said
                )
