"""Saying what is wrong with a case that failed, and only what further calls show."""

import dataclasses

import torch

from attncheck.properties.calling.raised import is_from_a_call
from attncheck.properties.checked_case import CheckedCase, NotApplicable
from attncheck.properties.diagnosis import neighbours
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.readback import dropout, wording
from attncheck.properties.readback.reader import MaskReader, MaskReading
from attncheck.properties.trials import readback
from attncheck.properties.verdict.key_map import KeyMap
from attncheck.properties.verdict.result import Result
from attncheck.reference.wording import count

_PASS_OF = {"out": "out", "lse": "out", "max_logit": "out", "dq": "dq", "dk": "dk", "dv": "dv"}
_MOST_COUNTED = 128  # keys in a row. With more, a rounding could pass for one key more


def diagnosed(checked: CheckedCase, failure: Result) -> Result:
    """Return the failure with its diagnosis. One that a trial found has said all already."""
    if failure.trial or not failure.measurements or failure.tensor == "dropout":
        return failure
    sentences, picture = [], None
    try:
        if checked.is_random and (unsteady := _unsteady_dropout(checked)):
            return dataclasses.replace(failure, diagnosis=(unsteady,))
        sentences += neighbours.sentences(checked)
        if found := _keys(checked, failure):
            sentence, picture = found
            sentences.append(sentence)
    except (Exception, SystemExit) as error:  # a kernel that fails may fail in these calls too
        if not (is_from_a_call(error) or is_out_of_memory(error)):
            raise
    return dataclasses.replace(failure, diagnosis=tuple(sentences), key_map=picture)


def _unsteady_dropout(checked: CheckedCase) -> str | None:
    again = dropout.recover_keep(checked.kernel, checked.problem, checked.observer)
    if torch.equal(again, checked.problem["keep"]):
        return None
    return "Two calls with the same seed and shapes dropped other weights. The seed must fix them."


def _keys(checked: CheckedCase, failure: Result) -> tuple[str, KeyMap | None] | None:
    failing = (name for name, each in failure.measurements.items() if not each.passed)
    passes = list(dict.fromkeys(_PASS_OF[name] for name in failing if name in _PASS_OF))
    if "out" in passes:  # the gradients then follow from it
        passes = ["out"]
    tries = [(name, False) for name in passes]
    if checked.is_random and "dv" in passes:
        tries.append(("dv", True))
    for name, with_dropout in tries:
        try:
            reader = MaskReader(checked, name, dropout=with_dropout)
            for _, reading in readback.suspicions(reader):
                if reading.wrong.any():
                    sentence = wording.sentence(reader, reading)
                    if with_dropout:
                        sentence = f"Backward does not drop what forward did. {sentence}"
                    return sentence, wording.picture(reader, reading)
                if name == "out" and (diluted := _diluted(reader, reading)):
                    return diluted, None
        except NotApplicable:
            continue
    return None


def _diluted(reader: MaskReader, reading: MaskReading) -> str | None:
    """Say so if the weights are diluted, as by zeros past the end that have no value."""
    query, strength = int(reading.queries[0]), float(reading.strength[0])
    terms = float(reader.counts[reading.batch, reading.head, query])
    more = terms / strength - terms if strength > 0 else 0
    if more < 0.75 or terms + more > _MOST_COUNTED or abs(more - round(more)) > 0.25:
        return None
    return (
        f"With equal scores, the weights of query {query} are {strength:.3g} of what they should "
        f"be, as if {count(round(more), 'more key')} with no value had entered its softmax, or the "
        "output had been scaled."
    )
