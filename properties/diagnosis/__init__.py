"""Saying what is wrong with a case that failed, and only what further calls show."""

import dataclasses

import torch

from attncheck.properties import dropout, sight_words
from attncheck.properties.diagnosis import neighbours
from attncheck.properties.key_map import KeyMap
from attncheck.properties.memory import is_out_of_memory
from attncheck.properties.raised import is_from_a_call
from attncheck.properties.result import Result
from attncheck.properties.sight import Block, Sight
from attncheck.properties.subject import NotApplicable, Subject
from attncheck.properties.trials import readback
from attncheck.reference.wording import count

_PASS_OF = {"out": "out", "lse": "out", "dq": "dq", "dk": "dk", "dv": "dv"}
_MOST_COUNTED = 128  # keys in a row. With more, a rounding could pass for one key more


def diagnosed(subject: Subject, failure: Result) -> Result:
    """The other properties say what they found themselves."""
    if failure.trial or not failure.measurements or failure.tensor == "dropout":
        return failure
    sentences, picture = [], None
    try:
        if subject.case.dropout_p and (unsteady := _unsteady_dropout(subject)):
            return dataclasses.replace(failure, diagnosis=(unsteady,))
        sentences += neighbours.sentences(subject)
        if found := _keys(subject, failure):
            sentence, picture = found
            sentences.append(sentence)
    except (Exception, SystemExit) as error:  # a kernel that fails may fail in these calls too
        if not (is_from_a_call(error) or is_out_of_memory(error)):
            raise
    return dataclasses.replace(failure, diagnosis=tuple(sentences), key_map=picture)


def _unsteady_dropout(subject: Subject) -> str | None:
    assert subject.problem.keep is not None
    if torch.equal(dropout.recover_keep(subject.kernel, subject.problem), subject.problem.keep):
        return None
    return "Two calls with the same seed and shapes dropped other weights. The seed must fix them."


def _keys(subject: Subject, failure: Result) -> tuple[str, KeyMap | None] | None:
    failing = (name for name, each in failure.measurements.items() if not each.passed)
    passes = list(dict.fromkeys(_PASS_OF[name] for name in failing if name in _PASS_OF))
    if "out" in passes:  # the gradients then follow from it
        passes = ["out"]
    tries = [(name, False) for name in passes]
    if subject.case.dropout_p and "dv" in passes:
        tries.append(("dv", True))
    for name, with_dropout in tries:
        try:
            sight = Sight(subject, name, dropout=with_dropout)
            for _, block in readback.suspicions(sight):
                if block.wrong.any():
                    sentence = sight_words.sentence(sight, block)
                    if with_dropout:
                        sentence = f"Backward does not drop what forward did. {sentence}"
                    return sentence, sight_words.picture(sight, block)
                if name == "out" and (diluted := _diluted(sight, block)):
                    return diluted, None
        except NotApplicable:
            continue
    return None


def _diluted(sight: Sight, block: Block) -> str | None:
    """Elements past the end that are read as zeros have no value, but do take weight."""
    query, strength = int(block.queries[0]), float(block.strength[0])
    terms = float(sight.counts[block.batch, block.head, query])
    more = terms / strength - terms if strength > 0 else 0
    if more < 0.75 or terms + more > _MOST_COUNTED or abs(more - round(more)) > 0.25:
        return None
    return (
        f"With equal scores, the weights of query {query} are {strength:.3g} of what they should "
        f"be, as if {count(round(more), 'more key')} with no value had entered its softmax, or the "
        "output had been scaled."
    )
