"""A failure as a script that needs only torch and the kernel's library."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from attncheck.kernels.contract import Kernel
from attncheck.kernels.keywords import CLAIMABLE
from attncheck.properties.calling.arguments import v_width
from attncheck.properties.calling.call import Call
from attncheck.properties.check import Setup
from attncheck.properties.script import calls_text, kernel_text
from attncheck.properties.script.data import Data
from attncheck.properties.script.recording import Pass, Recording
from attncheck.properties.selection import TrialSelection
from attncheck.properties.verdict.result import Result
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError
from attncheck.reference.tensors import GRADIENTS
from attncheck.reference.wording import printable

FIRST_LINE = "# An attention kernel's failure, as attncheck found it."
REPRODUCED = "REPRODUCED"

Body = Callable[[Setup, Result, Data], Iterator[str]]


@dataclasses.dataclass(frozen=True)
class Writer:
    """Its `check_case` runs where the kernel does, and answers with the script as the message."""

    failure: Result
    notes: Sequence[str]
    body: Body | None = None  # for a family other than attention

    def check_case(self, setup: Setup, case: Case, selection: TrialSelection) -> Result:
        result = partial(Result, kernel=setup.kernel.name, case=case)
        try:
            return result(status="pass", message=self._script(setup, case))
        except InputError as error:
            return result(status="declined", message=str(error))

    def _script(self, setup: Setup, case: Case) -> str:
        source, data, device = kernel_text.text_of(setup.kernel), Data(), setup.device
        body = "\n".join(
            self.body(setup, self.failure, data)
            if self.body
            else _body(setup, case, self.failure, data)
        )
        passes = (
            []
            if self.body
            else [_forward(setup.kernel, case), *[calls_text.BACKWARD] * ("backward(" in body)]
        )
        function = "\n".join([data.helpers(), *passes, body])
        lines = [
            FIRST_LINE,
            *(f"# {x}".rstrip() for x in printable("\n".join(["", *self.notes])).splitlines()),
            "",
            source.code,
            "",
            f"def shows_the_failure(kernel, DATA, device={device.type!r}):",
            "    import base64, zlib\n\n    import torch\n",
            textwrap.indent(function, "    "),
            "\n",
            data.table().replace("DATA", "EXACT_INPUTS", 1),
            '\nif __name__ == "__main__":',
            f"    if shows_the_failure({source.name}, EXACT_INPUTS):",
            f"        raise SystemExit({REPRODUCED!r})",
            '    print("It did not fail.")\n',
        ]
        return "\n".join(lines)


def _forward(kernel: Kernel, case: Case) -> str:
    v = f"k[..., : {v_width(case)}]" if case.shared_kv else "v"
    if kernel.keywords.isdisjoint(CLAIMABLE) and not case.max_logit:
        return calls_text.PASSES.format(v=v)
    dout = f"dout={'dout' if case.fp8_backward else None}, " * ("dout" in kernel.keywords)
    return calls_text.SERVING_PASSES.format(v=v, dout=dout)


def _body(setup: Setup, case: Case, failure: Result, data: Data) -> Iterator[str]:
    kernel, device, recording = setup.kernel, setup.device, Recording(setup, case, failure)

    def steps(*chosen: Call) -> list[Pass]:
        return [calls_text.described(x, data) for x in recording.passes if x.call in chosen]

    calls = list(dict.fromkeys(each.call for each in recording.passes))
    if failure.tensor == "dropout":
        yield from calls_text.showing_dropout(steps(*(x for x in calls if x.reads_dropout)), data)
        return
    base, *further = (each for each in calls if not each.reads_dropout)
    last, company = (further or [base])[-1], further * (failure.broken in ("stale", "graphs"))
    if failure.broken == "offsets" and not failure.measurements:
        last = next(
            (x for x in further[::-1] if x.has_raised), last
        )  # a plain call follows that one
    company += [base] * (failure.broken == "stale")  # which may be what made the stale plan
    if failure.kind == "overwrite":
        yield from calls_text.checking_memory(steps(last), data)
    elif failure.broken == "batch-invariance" and failure.kind == "nondeterministic":
        yield from calls_text.comparing_bits(steps(base)[0], steps(last)[0])
    elif failure.kind == "nondeterministic":
        yield from calls_text.checking_bits(steps(base), kernel.deterministic)
    elif not failure.measurements:
        yield from calls_text.making(steps(last, *company), last, failure.trial, device.type)
        yield from ["torch.cuda.synchronize()"] * (device.type == "cuda")
        yield from calls_text.checking_form(last)
    else:
        # The last calls of a mask's reading are the plainest, and of a blamed `freed` the first.
        order = (
            further[::-1]
            if failure.broken in ("mask", "stale", "graphs", "lse-gradient")
            else further
        )
        wrong = recording.first_wrong(order or [base])
        passes = steps(wrong.call, *company)
        if not company and wrong.tensor not in GRADIENTS:
            passes = passes[:1]
        making = calls_text.making(passes, wrong.call, failure.trial, device.type)
        yield from (
            calls_text.refusable(making) if failure.broken == "reject-or-be-right" else making
        )
        yield ""
        computes = not case.score_mod and failure.broken != "reject-or-be-right"
        yield from calls_text.comparing(kernel, wrong, data, computes=computes)
