"""The reference and its budget give the numbers that are stored, and each term shows in them."""

import inspect
import sys

import pytest
import stored_budget
import torch
from safetensors.torch import load_file

from attncheck.reference.budget import (
    backward,
    forward,
    operands,
    products,
    quantising,
    score_gradients,
    scores,
    totals,
)
from attncheck.reference.features import FEATURES
from attncheck.reference.features.feature import ScoreFunction, ScoreTerm
from attncheck.reference.features.results import output
from attncheck.reference.features.storage import rotary

STORED = load_file(stored_budget.FILE)
HOMES = [products, scores, forward, score_gradients, backward, totals]
HOMES += [
    inspect.getmodule(each) for each in FEATURES if isinstance(each, ScoreFunction | ScoreTerm)
]
HOMES += [operands, quantising, rotary, output]
NUMBERS = (torch.Tensor, float, torch.Tensor | float)


def terms():
    """A term is a public function of the budget that returns a number or a tensor."""
    for home in HOMES:
        for owner in (home, score_gradients.DsErrors, backward.BackwardBudget):
            for name, each in inspect.getmembers(owner, inspect.isfunction):
                is_public = each.__module__ == home.__name__ and not name.startswith("_")
                if is_public and each.__annotations__["return"] in NUMBERS:
                    yield pytest.param(owner, each, id=name)


@pytest.mark.parametrize("name", stored_budget.CASES)
def test_values_and_sigmas_are_as_stored(name):
    assert stored_budget.differences(name, STORED) == []


@pytest.mark.parametrize("factor", [0, 0.5], ids=["dropped", "halved"])
@pytest.mark.parametrize(("owner", "term"), [*terms()])
def test_a_smaller_term_changes_a_stored_sigma(owner, term, factor, monkeypatch):
    users = [each for name, each in sys.modules.items() if name.startswith("attncheck.reference")]
    for each in (owner, *users):
        if vars(each).get(term.__name__) is term:
            monkeypatch.setattr(each, term.__name__, lambda *given: term(*given) * factor)
    differing = (x for name in stored_budget.CASES for x in stored_budget.differences(name, STORED))
    assert next(differing, "nothing").endswith("/sigma")


def test_each_score_function_is_on_in_a_stored_case():
    fields = " ".join(text for text, _ in stored_budget.CASES.values())
    functions = [each.field for each in FEATURES if isinstance(each, ScoreFunction)]
    assert [name for name in functions if f"{name}=" not in fields] == []
