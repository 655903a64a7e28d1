"""Judging a user's own tensors, from Python and from files."""

import inspect
import math
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from attncheck import Arithmetic, CheckFailed, InputError, assert_attention_close
from attncheck.kernels import tiled
from attncheck.properties.captured.capture import SETTINGS, TENSOR_NAMES
from attncheck.properties.expectations import memory

NAN, BF16, FP8 = math.nan, torch.bfloat16, torch.float8_e4m3fn
GRADIENTS = {"q": "dq", "k": "dk", "v": "dv", "bias": "dbias", "sink_logits": "dsink"}


def normal(*shape, seed=0, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def inputs(q=(2, 4, 12, 16), k=(2, 2, 20, 16), dtype=BF16, **more):
    shapes = {"q": q, "k": k, "v": k}
    return {x: normal(*shapes[x], seed=n, dtype=dtype) for n, x in enumerate(shapes)} | more


def run(given, grad=False):
    """The inputs, with what the tiled kernel makes of them."""
    leaves = {x: given[x].clone().requires_grad_() for x in GRADIENTS if grad and x in given}
    called = given | leaves
    for name in {"mask", "bias"} & called.keys():
        called[name] = called[name][(None,) * (4 - called[name].ndim)]
    out, lse = tiled.attention(**called)
    results = {"out": out.detach(), "lse": lse}
    if grad:
        results["dout"] = normal(*out.shape, seed=9, dtype=out.dtype)
        found = torch.autograd.grad(out, list(leaves.values()), results["dout"])
        results |= {GRADIENTS[name]: each for name, each in zip(leaves, found, strict=True)}
    return given | results


def failure(tensors, **changes):
    with pytest.raises(CheckFailed) as caught:
        assert_attention_close(**tensors | changes)
    assert not caught.value.report.passed
    return str(caught.value)


def fp8(operands):
    given = inputs()
    for n, name in enumerate(operands):
        given[name] = given[name].to(FP8)
        given[f"{name}_descale"] = normal(2, 2, seed=n).float().abs() / 4 + 0.5
    return given


PACKED = inputs(
    (30, 4, 16), (40, 2, 16), cu_seqlens_q=ints(0, 9, 9, 30), cu_seqlens_k=ints(0, 15, 18, 40)
)
PADDED = inputs(seqlens_q=ints(10, 5), seqlens_k=ints(7, 18))
PAGED = inputs(k=(7, 8, 2, 16), block_table=ints([5, 2, 4], [3, 1, -1]), seqlens_k=ints(20, 11))
LOWEST = torch.where(normal(2, 1, 12, 20) > -0.5, 0, torch.finfo(BF16).min).to(BF16)
# For each form: its inputs, and what a broken kernel takes them to be.
FORMS = {
    "fp32": (inputs(dtype=torch.float32, scale=0.3), {"scale": 0.3001}),
    "fp16": (inputs(dtype=torch.float16, causal=True), {"align": "top_left"}),
    "window": (inputs(window=(4, 1), align="top_left"), {"window": (5, 1)}),
    "sink tokens": (inputs(window=(4, 0), sink_tokens=2), {"sink_tokens": 1}),
    "sink logits": (inputs(sink_logits=normal(4).float()), {"sink_logits": torch.zeros(4)}),
    "softcap": (inputs(softcap=2.0), {"softcap": 3.0}),
    "alibi": (inputs(alibi_slopes=torch.full((4,), 0.2)), {"alibi_slopes": torch.zeros(4)}),
    "3-D bias": (inputs(bias=normal(4, 12, 20)), {"bias": normal(4, 12, 20).roll(1, 0)}),
    "lowest bias": (inputs(bias=LOWEST), {"bias": LOWEST.roll(1, 0)}),
    "1-D mask": (inputs(mask=normal(20) > 0), {"mask": normal(20) > 0.5}),
    "packed": (PACKED | {"causal": True}, {"cu_seqlens_k": ints(0, 15, 19, 40)}),
    "padded": (PADDED | {"causal": True}, {"seqlens_k": ints(8, 18)}),
    "paged": (PAGED | {"causal": True}, {"block_table": ints([5, 2, 4], [3, 0, -1])}),
    "fp8 cache": (fp8("kv"), {"v_descale": torch.ones(2, 2)}),
    "fp8": (fp8("qkv"), {"q_descale": torch.full((2, 2), 2.0)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_accepts_a_sound_result_and_rejects_a_broken_one(form, device):
    given, mistake = FORMS[form]
    sound = run(given, grad="fp8" not in form) | {"device": device}
    assert assert_attention_close(**sound).passed
    assert failure(sound, out=run(given | mistake)["out"]).startswith("FAIL out")


@pytest.mark.parametrize("name", ["lse", *GRADIENTS.values()])
def test_every_result_is_judged(name):
    sound = run(inputs(bias=normal(12, 20), sink_logits=normal(4).float() + 3), grad=True)
    assert failure(sound, **{name: -sound[name]}).startswith(f"FAIL {name}: wrong result")


def test_a_failure_says_where_and_how_far():
    sound = run(inputs())
    sound["out"][1, 3, 7, 5] += 1
    text = failure(sound)
    assert "out at batch 1, head 3, row 7, dim 5: got" in text
    assert "worst (limit)" in text


def test_dropout_is_judged_with_its_mask():
    given, keep = inputs(k=(2, 4, 20, 16)), normal(2, 4, 12, 20) > -0.67
    weights = (given["q"].float() @ given["k"].float().mT / 4).softmax(-1) * keep
    out = weights @ given["v"].float()
    given |= {"dropout_p": 0.25, "keep": keep}
    assert_attention_close((out / 0.75).to(BF16), **given)
    failure(given, out=out.to(BF16))


@pytest.mark.parametrize("given", [PADDED, PAGED, inputs(mask=torch.arange(20) < 17)])
def test_nan_where_nothing_is_read_does_not_matter_and_stays(given):
    sound = {name: each.clone() for name, each in run(given, grad=True).items()}
    if "block_table" in given:
        sound["k"][0] = sound["v"][4, 4:] = sound["dk"][6] = NAN
    else:
        sound["k"][0, :, 17:] = sound["v"][0, :, 17:] = NAN
    if "seqlens_q" in given:
        for name in ("q", "out", "lse", "dout", "dq"):
            sound[name][1, :, 5:] = NAN
    before = {name: each.clone() for name, each in sound.items()}
    assert_attention_close(**sound)
    torch.testing.assert_close(sound, before, rtol=0, atol=0, equal_nan=True)


def test_a_mask_may_cover_the_padding_or_not():
    mask = normal(12, 20) > -1
    sound = run(PADDED | {"mask": mask})
    for each in (mask.long(), mask[:10, :18]):
        assert_attention_close(**sound | {"mask": each})


def test_views_leaves_and_arrays_are_taken_as_they_are():
    sound = run(inputs(dtype=torch.float16, causal=True), grad=True)
    for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv"):
        sound[name] = sound[name].transpose(1, 2)
    sound["q"].requires_grad_()
    sound["k"] = sound["k"].numpy().astype(">f2")
    sound["v"] = sound["v"].flip(1).numpy()[:, ::-1]
    sound |= {"layout": "bshd", "window": (-1, -1), "softcap": 0.0, "scale": torch.tensor(0.25)}
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_attention_close(**sound)


def test_a_wide_output_is_held_to_the_budget_of_the_inputs():
    sound = run(inputs())
    report = assert_attention_close(**sound | {"out": sound["out"].float()})
    assert "held to the budget of bf16" in report.text


def test_rows_under_a_lowest_bias_are_counted_as_unchecked():
    bias = LOWEST.clone()
    bias[0, :, :3] = torch.finfo(BF16).min
    sound = run(inputs(bias=bias), grad=True)
    sound["out"][0, :, :3] = 0
    text = assert_attention_close(**sound).text
    assert "In 12 of 96 rows" in text
    assert "Zeros in dv would have passed in 2 of the batch's 4 heads" in text
    sound["out"][0, :, 3] = 0
    failure(sound)


def test_other_readings_that_fit_are_named():
    sound = run(inputs(causal=True))
    assert 'out would pass with align="top_left"' in failure(
        run(inputs(causal=True, align="top_left")), align="bottom_right"
    )
    assert "with causal=True." in failure(sound, causal=False)
    assert "with causal=False." in failure(run(inputs()), causal=True)
    assert 'with lse_base="2"' in failure(sound, lse=sound["lse"] / math.log(2))
    assert_attention_close(**sound | {"lse": sound["lse"] / math.log(2), "lse_base": 2})
    assert "as bf16" in failure(sound, **{x: sound[x].float() for x in ("q", "k", "v", "out")})
    assert "would pass" not in failure(sound, out=sound["out"].flip(0))
    square = run(inputs(k=(2, 4, 12, 16)))
    swapped = {x: square[x].transpose(1, 2) for x in ("q", "k", "v", "out")}
    assert 'with layout="bshd"' in failure(swapped)
    mask = normal(2, 1, 12, 20) > 0
    masked = run(inputs((2, 2, 12, 16), mask=mask))
    assert "inverted" in failure(masked, mask=~mask)
    assert "mask shaped (2, 1, 12, 20)" in failure(masked, mask=mask[:, 0])


def eager():
    given = inputs(k=(2, 4, 20, 16))
    given["q"] *= 8
    return given | {"out": (given["q"] @ given["k"].mT / 4).softmax(-1) @ given["v"]}


def test_an_imprecise_result_gets_the_declaration_that_fits():
    assert '  arithmetic=attncheck.Arithmetic(scores="input")' in failure(eager())
    assert_attention_close(**eager(), arithmetic=Arithmetic(scores="input"))


def test_what_zeros_would_pass_is_no_pass():
    assert failure(run(inputs(v=torch.zeros(2, 2, 20, 16, dtype=BF16)))).startswith("UNINFORMATIVE")
    assert "Zeros in dq and dk" in failure(run(inputs(k=(2, 2, 1, 16)), grad=True))


def poked(tensor, index):
    tensor = tensor.clone()
    tensor[index] = NAN
    return tensor


@pytest.mark.parametrize(
    ("given", "changes", "message"),
    [
        (inputs(), {"out": None}, "out must be a tensor"),
        (inputs(), {"out": normal(2, 12, 4, 16)}, r"out has shape \(2, 12, 4, 16\)"),
        (inputs(), {"layout": "bshd"}, 'The shapes fit layout="bhsd"'),
        (inputs(), {"q": inputs()["q"].double()}, "q has dtype float64"),
        (inputs(), {"q": inputs()["q"].half()}, "q is fp16, k is bf16"),
        (inputs(dtype=torch.float32), {"out": inputs()["q"]}, "autocast"),
        (inputs(), {"k": poked(inputs()["k"], (1, 0, 3))}, "k has NaN .* KV head 0, key 3"),
        (inputs(), {"bias": poked(normal(12, 20), (4, 3))}, "bias has NaN .* row 4"),
        (inputs(), {"dq": inputs()["q"]}, "dq cannot be checked without dout"),
        (inputs(), {"dout": inputs()["q"]}, "no gradient to check"),
        (inputs(), {"dout": normal(2, 4, 12, 16, dtype=float), "dq": inputs()["q"]}, "dout has"),
        (inputs(), {"mask": LOWEST}, "an additive mask goes in bias"),
        (inputs(), {"bias": LOWEST == 0}, "a boolean one goes in mask"),
        (inputs(), {"mask": normal(2, 20) > 0}, r"mask has shape \(2, 20\)"),
        (inputs(), {"lse": normal(2, 4, 12)}, "lse has dtype bfloat16"),
        (inputs(), {"dropout_p": 0.1}, "needs keep"),
        (inputs(), {"window": 4}, "window: .* got 4"),
        (inputs(), {"scale": NAN}, "scale: .* got nan"),
        (inputs(), {"k_descale": 2.0}, "k_descale goes with an FP8 k"),
        (PACKED, {"cu_seqlens_q": [0, 9, 5, 30]}, "cu_seqlens_q falls from 9 to 5"),
        (PACKED, {"cu_seqlens_k": [0, 9, 9, 41]}, "cu_seqlens_k ends at 41"),
        (PADDED, {"seqlens_k": [7, 21]}, r"seqlens_k\[1\] is 21"),
        (PAGED, {"seqlens_k": [20, 17]}, r"block_table\[1, 2\] is -1"),
        (PAGED, {"block_table": [[5, 7, 4], [3, 1, 0]]}, r"block_table\[0, 1\] is 7"),
    ],
)
def test_bad_input_is_named(given, changes, message):
    with pytest.raises(InputError, match=message):
        assert_attention_close(**run(given) | changes)


def test_too_much_for_memory_is_refused_before_it_is_copied(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**33)
    huge = torch.zeros((), dtype=BF16).expand(64, 64, 2**20, 128)
    with pytest.raises(InputError, match="too large for memory"):
        assert_attention_close(huge, huge, huge, huge)


def test_files_and_the_manual_have_the_function_s_names():
    names = set(inspect.signature(assert_attention_close).parameters)
    assert names == {*TENSOR_NAMES, *SETTINGS, "arithmetic", "device", "raises"}
    page = (Path(__file__).parents[2] / "docs/tensors.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []


def save(path, tensors, **metadata):
    kept = {x: each.contiguous() for x, each in tensors.items() if isinstance(each, torch.Tensor)}
    save_file(kept, path, metadata)


def bits(tensor):
    return tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.uint16).numpy()


def test_compare_reads_several_files_with_other_names(command):
    sound = run(PACKED | {"causal": True, "window": (5, None)}, grad=True)
    results = {"Attn_Output": sound.pop("out"), "dQ": sound.pop("dq"), "q": sound["q"]}
    save("in.safetensors", sound, Causal="True", window="(5, None)")
    save("out.safetensors", results)
    line = "compare in.safetensors out.safetensors"
    code, _, error = command(line)
    assert (code, "have no out" in error, "'Attn_Output'" in error) == (2, True, True)
    line += " --name out=attn_output"
    code, text, _ = command(line)
    assert (code, text.split(":")[0]) == (0, "PASS out, lse, dq, dk, dv")
    code, text, _ = command(f"{line} --no-causal")
    assert (code, "would pass with --causal." in text) == (1, True)
    save("out.safetensors", results | {"q": -sound["q"]})
    assert "differ" in command(line)[2]


@pytest.mark.parametrize(
    "encode", [bits, lambda x: bits(x).view(f"V{x.element_size()}"), lambda x: x.float().numpy()]
)
def test_compare_reads_narrow_formats_from_npz(command, encode):
    sound = run(fp8("kv") | {"scale": 0.2})
    arrays = {x: encode(sound[x]) if x in ("q", "k", "v", "out") else sound[x] for x in sound}
    np.savez_compressed("call.npz", **arrays, layout="BHSD", window=[-1, -1])
    code, _, error = command("compare call.npz")
    assert (code, "--dtype" in error) == (2, True)
    assert command("compare call.npz --dtype bf16 --dtype e4m3")[0] == 0
    assert command("compare call.npz --dtype bf16 --dtype e4m3 --scale 0.25")[0] == 1


def test_compare_never_rounds_the_inputs(command):
    for name, each in run(inputs(dtype=torch.float32)).items():
        np.save(name, each.double().numpy())
    line = "compare q.npy k.npy v.npy out.npy --dtype"
    assert command(f"{line} fp32")[0] == 0
    assert "values that bf16 cannot hold" in command(f"{line} bf16")[2]


def test_compare_mentions_what_it_did_not_use(command):
    odd = {"attn_mask": normal(20) > 0, "[red]\x1b[2J": normal(1)}
    save("call.safetensors", run(inputs()) | odd, casual="true")
    code, text, _ = command("compare call.safetensors")
    assert code == 0
    assert "--name mask=attn_mask" in text
    assert "--name causal=casual" in text
    assert r"'[red]\x1b[2J'" in text
    assert command("compare call.safetensors --name mask=attn_mask")[0] == 1


def test_compare_advises_in_options_and_has_a_code_for_nothing_tested(command):
    save("eager.safetensors", eager())
    assert "  --arithmetic scores=input" in command("compare eager.safetensors")[1]
    assert command("compare eager.safetensors --arithmetic scores=input")[0] == 0
    save("one.safetensors", run(inputs(k=(2, 2, 1, 16)), grad=True))
    assert command("compare one.safetensors")[0] == 125
    assert command("compare one.safetensors --ignore dq --ignore dk")[0] == 0


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(command):
    torch.save(Trap(), "a.pt")
    Path("b.npz").write_bytes(pickle.dumps(Trap()))
    np.savez("c.npz", **dict.fromkeys(("q", "k", "v", "out"), np.array(Trap())))
    for name in ("a.pt", "b.npz", "c.npz"):
        code, _, error = command(f"compare {name}")
        assert (code, "pickl" in error, "save" in error) == (2, True, True)
    assert not Path("unpickled").exists()


def test_damaged_files_are_bad_input(command, monkeypatch):
    sound = run(inputs(dtype=torch.float32))
    save("a.safetensors", sound)
    np.savez("b.npz", **sound)
    whole, zipped = Path("a.safetensors").read_bytes(), Path("b.npz").read_bytes()
    flipped = zipped[:999] + bytes([zipped[999] ^ 1]) + zipped[1000:]
    for content in (b"", b"q,k,v\n", whole[:40], whole[:-1], zipped[:-50], flipped):
        Path("damaged").write_bytes(content)
        code, _, error = command("compare damaged")
        assert (code, "damaged" in error) == (2, True)
    monkeypatch.setattr("attncheck.cli.tensor_files._SMALL", 2**20)
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mask.npy", bytes(2**21))
    assert "zip bomb" in command("compare b.npz bomb.npz")[2]


def test_the_command_s_help_needs_no_torch():
    code = "import sys, attncheck.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
