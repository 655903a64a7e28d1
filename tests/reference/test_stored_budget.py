"""The reference and its budget give the numbers that are stored."""

import pytest
import stored_budget
from safetensors.torch import load_file

STORED = load_file(stored_budget.FILE)


@pytest.mark.parametrize("name", stored_budget.CASES)
def test_values_and_sigmas_are_as_stored(name):
    assert stored_budget.differences(name, STORED) == []
