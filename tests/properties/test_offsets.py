"""Narrow integers in the offsets of masks, biases, tables and results."""

import contextlib
import gc

import pytest
import torch
from judging import CPU, scaled_gradient, tiled_with, tried
from test_properties import DENSE, TALL, doubled_when
from test_script import shows

import attncheck
from attncheck import Case
from attncheck.kernels import faults, registry
from attncheck.kernels.faults import integers, memory
from attncheck.kernels.sound import SOUND
from attncheck.properties import check
from attncheck.properties.calling import raised
from attncheck.properties.check import Setup
from attncheck.properties.checked_case import CheckedCase
from attncheck.properties.observer import UNOBSERVED
from attncheck.properties.selection import selection_of
from attncheck.properties.trials import address_space, result_offsets
from attncheck.properties.verdict.judge import Judge
from attncheck.reference.expected import Expectation
from attncheck.suites.workers import worker

NARROW = {16: integers._int16, 31: integers._int32, 32: integers._uint32}
WITH = {"mask": "mask=random", "bias": "bias=normal", "topk_indices": "mask=topk topk=4"}
WIDE = "heads_q=2 seq_q=70 seq_k=9 head_dim=64"


def wrapping(name, axis, bits):
    return tiled_with(lambda x: {name: integers._wrapped(x[name], axis, NARROW[bits])})


@pytest.mark.parametrize("bits", NARROW)
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("name", WITH)
def test_a_narrow_offset_is_found_along_each_axis(name, axis, bits):
    case = f"{DENSE} {WITH[name]} grad=false"
    failure = tried(wrapping(name, axis, bits), case, f"offsets:masks-{bits}")
    assert failure.broken == "offsets"
    assert f"pass 2^{bits} elements: {name}" in failure.message
    assert (failure.variant is not None) == (axis == 2 and bits > 16)


@pytest.mark.parametrize("bits", NARROW)
def test_a_narrow_offset_is_found_in_a_table(bits):
    case = "seq_q=1 seq_k=30,5,17,9 paging=block_table grad=false"
    failure = tried(wrapping("block_table", 0, bits), case, f"offsets:table-{bits}")
    assert f"pass 2^{bits} elements: block_table" in failure.message


@pytest.mark.parametrize("bits", NARROW)
def test_a_wrapped_offset_stays_inside_the_memory(bits):
    starts = []

    def change(given):
        bias = given["bias"]
        wrapped = (integers._narrowed(bias, axis, NARROW[min(bits, 31)]) for axis in range(3))
        starts.append(bias.storage_offset() + min(int(each.min()) for each in wrapped))
        return {}

    tried(tiled_with(change), f"{DENSE} bias=normal grad=false", f"offsets:masks-{bits}")
    assert len(starts) == 4
    assert min(starts) >= 0


def test_the_narrowest_cause_is_the_one_reported():
    case = f"{DENSE} bias=normal"
    assert "pass 2^16" in tried(wrapping("bias", 2, 16), case, "offsets:masks-32").message
    strides = tried(doubled_when(lambda x: not x["bias"].is_contiguous()), case, "offsets:masks-32")
    assert (strides.failed, strides.broken, strides.variant) == (True, None, None)


def test_32_bits_may_count_within_a_tile_and_a_result_may_have_the_strides_of_q():
    result = tried(SOUND["own_offsets"], f"{WIDE} mask=random bias=normal", "offsets")
    assert result.status == "pass", result.message
    assert {"offsets:heads-32", "offsets:masks-31", "offsets:masks-32"} <= {*result.trials}


def test_a_kernel_of_contiguous_tensors_gets_none_that_is_spread():
    kernel = attncheck.kernel(faults.mask_row_offset_int32, strides="contiguous")
    result = tried(kernel, f"{WIDE} mask=random", "offsets")
    assert (result.status, result.trials) == ("pass", ())


@pytest.mark.slow
def test_a_gradient_with_the_strides_of_its_input_is_reached():
    def change(given):
        k = given["k"].view_as(given["k"])

        def stored(gradient):
            dk = torch.empty_strided(k.shape, k.stride(), dtype=k.dtype).zero_()
            memory.write(dk, integers._narrowed(dk, 0, NARROW[32]), gradient)
            return dk

        k.register_hook(stored)
        return {"k": k}

    assert tried(tiled_with(change), TALL, "offsets:batch-31").trials == ("offsets:batch-31",)
    failure = tried(tiled_with(change), TALL, "offsets:batch-32")
    assert (failure.broken, failure.tensor) == ("offsets", "dk")


@pytest.mark.parametrize("name", ["k", "bias"])
def test_the_gradients_of_a_repeated_sequence_are_judged(name):
    kernel = tiled_with(lambda x: {name: scaled_gradient(x[name], 1 + (x["q"].numel() > 2**16))})
    failure = tried(kernel, f"{WIDE} bias=normal", "offsets:results-16")
    assert (failure.broken, failure.tensor) == ("offsets", f"d{name}")
    assert shows(kernel, failure) == [True, False]


def test_sums_over_the_copies_are_not_judged():
    case = f"{WIDE} bias=normal bias_dims=qk sink_logits=true"
    result = tried("tiled", case, "offsets:results-16")
    assert (result.status, result.trials) == ("pass", ("offsets:results-16",))


def test_a_fault_of_the_batch_is_not_laid_to_the_size_of_the_results():
    failure = tried(doubled_when(lambda x: len(x["q"]) > 1), WIDE, "offsets:results-16")
    assert (failure.failed, failure.broken) == (True, None)


@pytest.mark.parametrize("fault", ["an illegal memory access", None])
def test_a_gpu_fault_that_the_trials_own_work_meets_keeps_the_trial(fault, monkeypatch):
    def unchanged(*_):
        raise RuntimeError("met in our own work")

    monkeypatch.setattr(CheckedCase, "unchanged", unchanged)
    monkeypatch.setattr(raised, "device_fault", lambda device: fault)
    setup, trial = Setup(registry.resolve("tiled", CPU), CPU), "offsets:results-16"
    with contextlib.nullcontext() if fault else pytest.raises(RuntimeError, match="our own"):
        result = worker.check_with_faults(setup, Case.parse(WIDE), selection_of(trial))
        assert (result.kind, result.trial) == ("crash", trial)


def test_a_gpu_fault_keeps_its_trial_though_the_values_were_not_yet_read(monkeypatch):
    def faulted(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(CheckedCase, "unchanged", faulted)
    monkeypatch.setattr(Judge, "judging", lambda *_: faulted)
    monkeypatch.setattr(Expectation, "is_fused", property(lambda _: True, lambda *_: None))
    for module in (raised, check):
        monkeypatch.setattr(module, "device_fault", lambda device: "an illegal memory access")
    setup = Setup(registry.resolve("tiled", CPU), CPU, observer=UNOBSERVED._replace(waits=False))
    result = worker.check_with_faults(setup, Case.parse(WIDE), selection_of("offsets:results-16"))
    assert (result.kind, result.trial) == ("crash", "offsets:results-16")


def test_no_garbage_is_collected_while_a_rehearsals_memory_is_measured(monkeypatch):
    for name in ("synchronize", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 100)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 70 if gc.isenabled() else 130)
    assert result_offsets._cost(lambda: None, CPU)[1] == 30
    assert gc.isenabled()


def test_a_script_repeats_the_call_that_raised():
    def change(given):
        if given["mask"].stride(1) >= 2**20:
            raise OverflowError
        return {}

    kernel = tiled_with(change)
    failure = tried(kernel, f"{DENSE} mask=random", "offsets:masks-31")
    assert failure.kind == "error"
    with pytest.raises(OverflowError) as raised:
        shows(kernel, failure)
    assert "shows_the_failure" in [each.name for each in raised.traceback]


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [31, 32])
def test_huge_results_are_tried_on_a_quick_kernel_alone(bits, monkeypatch):
    case, trial = "heads_q=2 seq_q=1024 seq_k=128 head_dim=128", f"offsets:results-{bits}"
    device = torch.device("cuda:0")
    if torch.cuda.mem_get_info(device)[0] < 2**36:
        pytest.skip("it needs 64 GiB of free memory")
    monkeypatch.setattr(result_offsets, "_MOST_SECONDS", torch.inf)
    quick = tried("sdpa-flash", f"{case} grad=false", trial, device=device)
    assert (quick.status, quick.trials) == ("pass", (trial,))
    monkeypatch.setattr(result_offsets, "_MOST_SECONDS", 0)
    assert tried("sdpa-flash", case, trial, device=device).trials == ()


@pytest.mark.gpu
def test_a_write_that_wraps_lands_in_the_lead():
    device = torch.device("cuda:0")
    if torch.cuda.mem_get_info(device)[0] < 2**35:
        pytest.skip("it needs 32 GiB of free memory")
    with address_space.behind_a_lead(2**31, device) as is_written:
        scratch = torch.zeros(2**28, device=device)
        wrapped = scratch.data_ptr() - 4 * 2**31
        assert wrapped in [each["address"] for each in torch.cuda.memory_snapshot()]
        assert not is_written()
        first = torch._C._construct_storage_from_data_pointer(wrapped, device, 4)
        first.fill_(0)
        assert is_written()
        with pytest.raises(torch.OutOfMemoryError):  # it would have had no lead
            torch.empty(2**31, dtype=torch.uint8, device=device)
    assert len(torch.empty(2**34, dtype=torch.uint8, device=device)) == 2**34
