"""Number formats against ml_dtypes, the bytes that kernels get, and the record's text form."""

import pickle
import struct

import ml_dtypes
import numpy as np
import pytest
import torch
from judging import CPU

from attncheck import Arithmetic, Case, InputError, Quantised
from attncheck.properties import inputs
from attncheck.reference.features.storage.quantised import USUAL
from attncheck.reference.quantisation import codes, packing

ONE = torch.ones(1, 1, 1, 1)
THEIRS = {
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "int4": ml_dtypes.int4,
    "int8": np.int8,
}


def every_number(name):
    bits = Quantised(name).bits
    numbers = np.arange(2**bits, dtype=np.uint8).view(THEIRS[name]).astype(np.float64)
    return np.sort(numbers[np.isfinite(numbers)])


@pytest.mark.parametrize("name", THEIRS)
def test_rounding_and_bits_are_those_of_ml_dtypes(name):
    record, grid = Quantised(name), every_number(name)
    assert codes.code_range(record) == (grid[0], grid[-1])
    between = [grid[:-1] + share * np.diff(grid) for share in (0.25, 0.5, 0.75)]  # with the ties
    values = np.concatenate([grid, *between]).repeat(2)
    theirs = (np.rint(values) if "int" in name else values).astype(np.float32).astype(THEIRS[name])
    ours = torch.from_numpy(values).view(1, 1, 1, -1)
    assert codes.nearest(record, ours).flatten().tolist() == theirs.astype(np.float64).tolist()

    stored = packing.packed(record, ours, ONE, None)
    bits = theirs.view(np.uint8) % np.uint16(2**record.bits)
    wanted = bits[::2] * 17 if record.bits == 4 else bits
    assert stored.view(torch.uint8).flatten().tolist() == wanted.tolist()
    back = packing.unpacked(record, stored, len(values), ONE, None)
    assert back.flatten().tolist() == theirs.astype(np.float64).tolist()


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        ("e8m0", ml_dtypes.float8_e8m0fnu),
        ("e4m3fn", ml_dtypes.float8_e4m3fn),
        ("bf16", ml_dtypes.bfloat16),
        ("fp16", np.float16),
    ],
)
@pytest.mark.parametrize("values", ["normal", "tiny", "spikes"])
def test_scales_fit_their_format_exactly(scale, dtype, values):
    case = Case(
        seq_q=9, values=values, quantised={"k": Quantised("e2m1", tokens=1, dims=16, scale=scale)}
    )
    scales = inputs.build(case, CPU).k_scales.numpy()
    assert (scales > 0).all()
    assert (scales.astype(dtype).astype(np.float32) == scales).all()


def test_the_even_channel_is_the_low_nibble():
    values = torch.tensor([1.0, -2.0, 7.0, 0.0]).double().view(1, 1, 1, 4)
    assert packing.packed(Quantised("int4"), values, ONE, None).flatten().tolist() == [0xE1, 0x07]
    biased = Quantised("int4", zero_point=8)
    assert packing.packed(biased, values, ONE, None).flatten().tolist() == [0x69, 0x8F]


def test_a_latent_record_has_656_bytes_in_three_parts():
    case = Case(seq_q=2, head_dim=576, value_dim=512, shared_kv=True, quantised="kv:mla656")
    problem = inputs.build(case, CPU)
    row = packing.packed(case.records["k"], problem.k.double(), *problem.blocks_of("k"))[0, 0, 1]
    data = row.numpy().tobytes()
    assert len(data) == 656
    numbers = np.frombuffer(data[:512], ml_dtypes.float8_e4m3fn).astype(np.float64)
    scales = np.repeat(struct.unpack("<4f", data[512:528]), 128)
    turned = np.frombuffer(data[528:], ml_dtypes.bfloat16).astype(np.float64)
    assert problem.real("k")[0, 0, 1].tolist() == [*(numbers * scales), *turned]
    assert problem.real("v")[0, 0, 1].tolist() == [*(numbers * scales)]


def test_a_record_holds_scales_that_are_powers_of_two_as_float32():
    case = Case(seq_q=3, head_dim=576, quantised={"k": Quantised("mla656", scale="e8m0")})
    problem = inputs.build(case, CPU)
    stored = packing.packed(case.records["k"], problem.k.double(), *problem.blocks_of("k"))
    assert stored.shape[3] == 656
    scales = stored[..., 512:528].contiguous().view(torch.float32)
    assert (scales.frexp().mantissa == 0.5).all()


def test_generated_codes_reach_both_ends_and_scales_differ():
    case = Case(seq_q=200, quantised="k:int8:1x32")
    problem = inputs.build(case, CPU)
    stored = packing.packed(case.records["k"], problem.k.double(), *problem.blocks_of("k"))
    assert (stored.min(), stored.max()) == (-128, 127)
    assert len(problem.k_scales.unique()) == 400


@pytest.mark.parametrize("text", USUAL)
def test_a_case_reads_back_from_its_text(text):
    case = Case(head_dim=128, quantised=text)
    assert Case.parse(str(case).upper()) == Case.stored(str(case)) == case
    assert Case(head_dim=128, quantised=dict(case.records)) == case
    for record in case.records.values():
        assert eval(repr(record)) == pickle.loads(pickle.dumps(record)) == record


def test_named_formats_stand_for_records_and_may_be_changed():
    assert Quantised("MXFP4") == Quantised("fp4", tokens=1, dims=32, scale="float8_e8m0fnu")
    assert str(Quantised("mxfp4", dims=16)) == "e2m1:1x16:e8m0"
    assert str(Quantised("nvfp4")) == "e2m1:1x16:e4m3fn:descale"
    assert Quantised(torch.int8) == Quantised("int8")
    assert Quantised(torch.float8_e5m2).format == "e5m2"
    arithmetic = Arithmetic(quantises=dict.fromkeys("kq", Quantised("int8", tokens=64)))
    assert arithmetic.quantises == "qk:int8:64xall"
    assert eval(repr(arithmetic)) == arithmetic


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantised("int7"), "unknown format 'int7'; did you mean int"),
        (lambda: Quantised("int8", tokens=0), "tokens: expected a whole number from 1"),
        (lambda: Quantised("e2m1", zero_point=True), "only integers have a zero point"),
        (lambda: Quantised("int4", zero_point=16), "has no code 16"),
        (lambda: Quantised("int8", tail=64), "a tail needs tokens=1"),
        (lambda: Case(quantised="int8"), "expected text such as kv:int8"),
        (lambda: Case(quantised="k:int8+kv:int4"), "k is given twice"),
        (lambda: Case(quantised="k:int8:1x32:zeroes"), "did you mean zero"),
        (lambda: Case(quantised=Quantised("int8")), "name its operands"),
        (lambda: Case(quantised={"x": Quantised("int8")}), "expected letters from 'qkv'"),
        (lambda: Case(quantised="k:int4", head_dim=7), "head_dim must be even"),
        (lambda: Case(quantised="k:int8:32x8", paging="csr"), "whole blocks of 32 tokens"),
        (lambda: Case(quantised="k:int8", fp8="e4m3fn"), "give one"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()
