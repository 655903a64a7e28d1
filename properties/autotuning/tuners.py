"""The autotuners that one case's calls go through: what they offer and choose, and pinning one."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from attncheck.properties.autotuning import pins
from attncheck.properties.autotuning.interception import Launch, intercepted, is_refusal, replaced
from attncheck.properties.calling.raised import headline
from attncheck.properties.observer import Observer
from attncheck.properties.selection import TrialSelection
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import Unsupported


@dataclass
class Pinning:
    pin: str
    holds_all: bool  # the other autotuners, too, are left as they were
    is_used: bool = False  # some launch had the configuration
    refusal: str | None = None  # why it could not be built or launched
    states: dict[Any, dict[str, Any]] = field(default_factory=dict)  # of autotuners, as they were


class _Chosen(dict[Any, Any]):
    """An autotuner's cache, in which one configuration has won for every key."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: object) -> Any:
        self[key] = self._config
        return self._config


class Tuners:
    """It sees the passes that are made with its `observer`, and so never the reference's."""

    def __init__(self, observer: Observer, device: torch.device, exempt: TrialSelection) -> None:
        self._outer, self.device, self.exempt = observer, device, exempt
        self.observer = observer._replace(around_pass=self._around_pass, on_trial=self._on_trial)
        #: The pins that are open to the case's own call, in the order of its launches.
        self.offered: dict[str, None] = {}
        #: Those that won or raised an error, each with the trial that first met it, if any.
        self.chosen: dict[str, str | None] = {}
        self.raised_in: str | None = None  # the pin of a launch of the case's own call
        self._trial: str | None = None
        self._pinning: Pinning | None = None

    @contextmanager
    def pinned(self, pin: str, *, holds_all: bool = True) -> Iterator[Pinning]:
        """Have that configuration win wherever it is offered, and then undo all trace of it."""
        if self._pinning:  # the whole check has this pin
            yield self._pinning
            return
        self._pinning = pinning = Pinning(pin, holds_all)
        try:
            yield pinning
        finally:
            self._pinning = None
            for tuner, state in pinning.states.items():
                vars(tuner).clear()
                vars(tuner).update(state)

    @contextmanager
    def _around_pass(self) -> Iterator[None]:
        with self._outer.around_pass(), intercepted(self._launch):
            yield

    def _on_trial(self, trial: str | None, variant: BaseCase | None) -> None:
        self._trial = trial
        self._outer.on_trial(trial, variant)

    def _launch(self, launch: Launch) -> Any:
        tuner, pinning = launch.tuner, self._pinning
        is_own = self._trial is None and not self.exempt.has(pins.PROPERTY)
        is_named = pinning is not None and pins.kernel_of(pinning.pin) == launch.kernel
        offers = launch.offers() if is_own or is_named else {}
        if is_own:
            self.offered |= dict.fromkeys(offers)
        if pinning and (is_named or pinning.holds_all):
            # The cache and `best_config` stay until the end, since the kernel's code may read them.
            tuner.cache = dict(pinning.states.setdefault(tuner, dict(vars(tuner)))["cache"])
        if not (pinning and pinning.pin in offers):
            return self._watched(launch, offers, is_own=is_own)
        tuner.cache, pinning.is_used = _Chosen(offers[pinning.pin]), True
        if is_own:
            self._announce(pinning.pin)  # its `pre_hook` comes before the launch
        try:
            return self._watched(launch, offers, is_own=is_own)
        except Exception as error:
            if not is_refusal(error):
                raise
            pinning.refusal = headline(error)
            raise Unsupported(pinning.refusal) from None

    def _watched(self, launch: Launch, offers: dict[str, Any], *, is_own: bool) -> Any:
        """Make the launch. In the case's own call, say beforehand which configuration will run."""
        tuner, cannot_be_timed = launch.tuner, launch.cannot_be_timed
        bench, run = tuner._bench, tuner.fn.run
        current: str | None = None
        is_timing = has_winner = False

        def begin(config: Any) -> None:
            nonlocal current
            current = next((pin for pin, each in offers.items() if each == config), None)
            if is_own:
                self._announce(current)
            else:
                current = current or pins.pin_of(launch.kernel, config.all_kwargs())

        def timed(*args: Any, config: Any, **kwargs: Any) -> Any:
            nonlocal is_timing, has_winner
            if has_winner and cannot_be_timed:  # the first that runs is taken as the fastest
                return [1.0] * 3
            begin(config)
            is_timing = True
            try:
                times = bench(*args, config=config, **kwargs)
            except Exception as error:
                if not is_refusal(error):
                    raise
                return [math.inf] * 3
            finally:
                is_timing = False
            has_winner = has_winner or (cannot_be_timed and not times[0])
            return times

        def launched(*args: Any, **kwargs: Any) -> Any:
            if not is_timing:
                begin(tuner.best_config)
            return run(*args, **kwargs)

        try:
            with ExitStack() as stack:
                stack.enter_context(replaced(tuner, "_bench", timed))
                stack.enter_context(replaced(tuner.fn, "run", launched))
                if cannot_be_timed:
                    stack.enter_context(replaced(tuner, "do_bench", _untimed))
                result = launch.make()
            if is_own:
                self._wait()
            return result
        except Exception:
            if current is None and hasattr(tuner, "best_config"):  # the winner's `pre_hook`
                begin(tuner.best_config)
            self.raised_in = current if is_own else self.raised_in
            raise
        finally:
            if current:
                self.chosen.setdefault(current, self._trial)
            if is_own:
                self._announce(None)

    def _announce(self, pin: str | None) -> None:
        """Tell the worker's parent what a crash or a hang is to be laid to from now on."""
        pinning = self._pinning
        self._outer.on_trial(pin or (pinning.pin if pinning and pinning.is_used else None), None)

    def _wait(self) -> None:
        """Wait for the launch, so that a fault or a hang comes while its pin is announced."""
        waits = self.device.type == "cuda" and self._outer.waits
        if waits and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self.device).synchronize()


def _untimed(call: Callable[[], object], **_: object) -> list[float]:
    call()
    return [0.0] * 3
