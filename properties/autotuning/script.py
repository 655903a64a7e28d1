"""A reproducer for an autotuned kernel, which pins the configuration that failed."""

import dataclasses
import inspect
import os
import textwrap
from contextlib import nullcontext

from attncheck.properties.autotuning import pins
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.check import Setup
from attncheck.properties.script import Writer
from attncheck.properties.selection import VALUES_ONLY, TrialSelection
from attncheck.properties.trials.autotune import POISONED
from attncheck.properties.verdict.result import Result
from attncheck.reference.case import Case

_MAIN = '\nif __name__ == "__main__":'
_UNTIMED = '''
def tune_without_a_gpu():
    """In Triton's interpreter, have the first configuration that runs win."""
    from triton.runtime.autotuner import Autotuner

    def do_bench(self, call, quantiles):
        try:
            call()
        except Exception:
            return [float("inf")] * 3
        return [0.0] * 3

    Autotuner.do_bench = do_bench

'''
_PINNING = '''
def pin_the_autotuner(pin):
    """Have that configuration win wherever the autotuner offers it."""
    import re, zlib

    from triton.runtime.autotuner import Autotuner

{pin_of}
    def run(self, *args, own=Autotuner.run, **kwargs):
        configs, self.nargs = self.configs, dict(zip(self.arg_names, args))
        offered = self.prune_configs(kwargs) if len(configs) > 1 else []
        same = [x for x in offered if pin_of(self.base_fn.__name__, x.all_kwargs()) == pin]
        self.configs = same[{start}:{end}] or configs
        try:
            return own(self, *args, **kwargs)
        finally:
            self.configs = configs

    Autotuner.run = run

'''
_POISON = "torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN"


@dataclasses.dataclass(frozen=True)
class AutotunedWriter:
    """It writes what `writer` does, with what an autotuner needs to show the failure again."""

    writer: Writer

    def check_case(self, setup: Setup, case: Case, selection: TrialSelection) -> Result:
        failure = self.writer.failure
        pin = failure.trial if pins.is_pin(failure.trial) else None
        tuners = Tuners(setup.observer, setup.device, VALUES_ONLY)
        setup = setup._replace(observer=tuners.observer)
        with tuners.pinned(pin) if pin else nullcontext():
            answer = self.writer.check_case(setup, case, selection)
        if answer.status != "pass":
            return answer
        before, _, after = answer.message.rpartition(_MAIN)
        lines = []
        if os.environ.get("TRITON_INTERPRET") == "1" and (pin or "triton.autotune" in before):
            before += _UNTIMED
            lines.append("tune_without_a_gpu()")
        if pin:
            name, _, number = pin.partition(pins.NUMBER)
            source, end = textwrap.indent(inspect.getsource(pins.pin_of), "    "), int(number or 1)
            before += _PINNING.format(pin_of=source, start=end - 1, end=end)
            lines.append(f"pin_the_autotuner({name!r})")
            lines += ["import torch", _POISON] * (POISONED in failure.message)
        return dataclasses.replace(answer, message="\n    ".join([before + _MAIN, *lines]) + after)
