"""Each term of the budget against a Monte Carlo of its roundings, and against docs/budget.md.

`python -m pytest tests/reference/test_budget_terms.py -s` prints the figures of that page.
"""

import inspect
import re
from pathlib import Path

import pytest
import torch
from simulated import gradients, operands, scores, softmax, sums, totals
from test_stored_budget import terms

from attncheck.properties.verdict.measurement import RMS_LIMIT, WORST_LIMIT

PAGE = Path(__file__).parents[2] / "docs/budget.md"
TERMS = {each.id: each.values[1] for each in terms()}
SIMULATIONS = {
    name: each
    for home in (scores, softmax, sums, gradients, totals, operands)
    for name, each in inspect.getmembers(home, inspect.isgeneratorfunction)
}
LEAST_RMS, LEAST_WORST = 1 / 7, 1 / 3


def in_sigmas(errors, sigma):
    """Return the RMS and the worst. An element with neither an error nor a sigma is left out."""
    sigma = torch.as_tensor(sigma).expand_as(errors)
    z = (errors / sigma)[(errors != 0) | (sigma != 0)].abs()
    return z.square().mean().sqrt().item(), z.max().item()


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def test_every_term_has_a_simulation():
    assert sorted(SIMULATIONS) == sorted(each.id for each in terms())


def test_every_term_has_a_row_in_the_page():
    rows = re.findall(r"^\| `(\w+)` \|.+\|.+\| [\d.]+ \|$", PAGE.read_text(), re.M)
    assert sorted(rows) == sorted(TERMS)


@pytest.mark.parametrize("name", TERMS)
def test_a_term_is_never_exceeded_and_is_tight_in_its_own_regime(name):
    found = [in_sigmas(*each) for each in SIMULATIONS[name](TERMS[name])]
    print(name, *(f"{rms:.2f}/{worst:.2f}" for rms, worst in found))
    # What a flush takes is the term itself, and float64 may put that just over the limit.
    assert all(rms <= RMS_LIMIT + 1e-9 and worst <= WORST_LIMIT for rms, worst in found), found
    rms, worst = found[0]
    assert rms >= LEAST_RMS
    assert worst >= LEAST_WORST


@pytest.mark.parametrize("simulation", sums.BEYOND_THE_BUDGET, ids=lambda each: each.__name__)
def test_the_sums_that_the_page_leaves_out_do_exceed_the_budget(simulation):
    rms, worst = in_sigmas(*simulation())
    print(simulation.__name__, f"{rms:.2f}/{worst:.2f}")
    assert rms > RMS_LIMIT
