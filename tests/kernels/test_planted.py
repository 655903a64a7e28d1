"""The planted faults cover the known classes, and each kernel is sound away from its trigger."""

from collections import Counter

import pytest
import torch
from judging import CPU, judge

from attncheck import Case, InputError
from attncheck.kernels import registry
from attncheck.kernels.faults import PLANTED, memory
from attncheck.kernels.sound import SOUND
from attncheck.reference.family import parse_case
from attncheck.suites.fitting import fitted

CLASSES = {
    "mask geometry",
    "partial tiles, pages, padded head dims",
    "unused memory read, output not written",
    "integer width, launch limits",
    "strides and views",
    "mixed types, fp8",
    "empty rows, sequences, splits",
    "extreme values",
    "stale plans, graphs",
    "sink logits, dropout",
    "hangs, races",
    "gradient of lse",
    "undeclared roundings",
    "faint wrong answers",
    "spare room in buffers",
    *("structured masks", "users' functions", "append, rope, output buffers", "quantisation"),
    *("other results", "ranks and merges", "batch invariance", "inconsistent metadata"),
    *("gated delta rule", "rope, rms norm"),
}
FAULTS_OF_LIBRARIES = {
    "Composable Kernel": 3,
    "AOTriton": 4,
    "AOTriton on gfx1100": 2,
    "FlashInfer on ROCm": 3,
    "TileGym": 2,
}
# One whole tile of keys. No other test has this shape, so no stale plan is waiting for it.
PLAIN = "dtype=bf16 heads_q=4 seq_q=46 seq_k=64 head_dim=64 causal=true seed=5"


def test_every_class_has_three_faults():
    counts = Counter(each.fault_class for each in PLANTED.values())
    assert counts.keys() == CLASSES
    assert min(counts.values()) >= 3


def test_every_fault_of_a_library_is_planted():
    assert Counter(each.library for each in PLANTED.values() if each.library) == FAULTS_OF_LIBRARIES


@pytest.mark.parametrize(
    ("package", "kernels"),
    [("faults", {name: each.kernel for name, each in PLANTED.items()}), ("sound", SOUND)],
)
def test_kernels_are_found_by_name_and_describe_themselves(package, kernels):
    for name, kernel in kernels.items():
        assert (kernel.name, kernel.address) == (name, f"attncheck.kernels.{package}:{name}")
        assert registry.resolve(kernel.address, CPU).function is kernel.function
        assert kernel.function.__doc__.splitlines()[0].endswith(".")


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match="page_tail_leaks"):
        registry.resolve("attncheck.kernels.faults:page_tail_leak", CPU)


def as_claimed(kernel, text):
    """The case, without the masks that the kernel does not have, and in a form that it takes."""
    if kernel.op != "attention":
        return parse_case(f"op={kernel.op} seq=2")
    return fitted(kernel, Case.parse(text))


NO_TRIGGER = (
    *("epsilon_in_denominator", "merge_multiplies_nan_by_0", "rope_backward_turns_forward"),
    "state_comes_from_the_last_call",
)


@pytest.mark.parametrize("name", [x for x in PLANTED if x not in NO_TRIGGER])
def test_a_fault_is_sound_away_from_its_trigger(name):
    result = judge(PLANTED[name].kernel, as_claimed(PLANTED[name].kernel, PLAIN))
    assert result.status == "pass", result.message


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_passes(name):
    case = "dtype=fp16 batch=2 heads_q=4 heads_kv=2 seq_q=37 seq_k=150 causal=true window_left=99"
    result = judge(SOUND[name], as_claimed(SOUND[name], case))
    assert result.status == "pass", result.message


def test_stray_accesses_stay_inside_the_storage():
    storage = torch.arange(1.0, 7.0)
    at = torch.tensor([-(2**31), -3, -2, 0, 3, 4, 2**32])
    assert memory.read(storage[2:4], at).tolist() == [0, 0, 1, 3, 6, 0, 0]
    memory.write(storage[2:4], at, -1)
    assert storage.tolist() == [-1, 2, -1, 4, 5, -1]
