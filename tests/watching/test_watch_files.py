"""The command, and what a watch writes: saved calls, their reproducer, the suite and the page."""

import json
import math
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from toys import Model, at, qkv, sdpa, sound, spoiling, tokens, totals, watching

import attncheck
from attncheck.kernels import tiled
from attncheck.watching import sample
from attncheck.watching.saving import reproduce, workload


def saved_from(attend, *tensors, out="seen", **keywords):
    with watching(out) as seen:
        result = attend(*tensors, **keywords)
        result = result[0] if isinstance(result, tuple) else result
        result.requires_grad and result.square().sum().backward()
    return str(seen.failures[0].saved)


@pytest.mark.parametrize("name", [None, "q", "k", "v"])
@pytest.mark.parametrize("value", [9, math.nan])
def test_a_saved_call_fails_as_it_did_and_passes_on_another_kernel(command, name, value):
    broken = spoiling(at((1, 1, 5, 2), value), gradient_of=name)
    file = saved_from(broken, *qkv(heads_kv=2, grad=bool(name)), causal=True)
    code, out, _ = command(f"compare {file} --device cpu")
    assert (code, "Not used" in out) == (1, False)
    assert f"{f'd{name}' if name else 'out'} at batch 1, " in out
    for kernel in ("sdpa-math", "tiled"):
        assert command(f"compare {file} --kernel {kernel} --device cpu")[0] == 0
    assert (reproduce.main(file), reproduce.main(file, "math")) == (1, 0)
    assert "recovered" in Path("seen/README.txt").read_text()


def test_another_kernel_is_diagnosed_or_declines(command):
    file = saved_from(spoiling(torch.neg), *qkv(dim=32), causal=True)
    Path("mine.py").write_text(
        "import torch\n"
        "def late(q, k, v, *, causal):\n"
        "    shown = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2] + 1) > 0\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v, shown)\n"
        "def plain(q, k, v):\n    return v\n"
    )
    code, out, _ = command(f"compare {file} --kernel mine.py:late --device cpu")
    assert (code, "Query 0 sees key 1" in out) == (1, True), out
    code, out, _ = command(f"compare {file} --kernel mine.py:plain --device cpu")
    assert (code, "causal=true" in out) == (125, True), out


@pytest.mark.parametrize(
    "case",
    [
        "heads_q=4 heads_kv=2 seq_q=3,9 seq_k=7,20 varlen=packed causal=true window_left=4",
        "heads_q=2 seq_q=1 seq_k=30,5 paging=block_table sink_logits=true alibi=true softcap=5",
        "batch=2 seq_q=6 window_left=1 window_right=2 sink_tokens=1 bias=normal mask=random",
        "heads_q=2 batch=2 seq_q=4 seq_k=9 fp8=e4m3fn fp8_scale=head scale=0.3",
    ],
)
def test_the_reproducer_computes_what_the_reference_does(command, case):
    def broken(*tensors, **keywords):
        return 1.5 * tiled.attention(*tensors, **keywords)[0]

    broken.__wrapped__ = tiled.attention
    with watching("seen") as seen:
        attncheck.check_case(
            attncheck.watched(broken), case, device="cpu", properties="values", raises=False
        )
    first = seen.failures[0]
    exact = reproduce.Call(str(first.saved)).exact()
    assert exact == pytest.approx(first.report.tensors["out"].expected, rel=1e-9)
    assert command(f"compare {first.saved} --kernel tiled --device cpu")[0] == 0


def test_a_saved_call_keeps_its_backends_arithmetic(command):
    @attncheck.watched(arithmetic=attncheck.Arithmetic(scores="input"))
    def plain(q, k, v):
        return at((0, 0, 0, 0), 99)((q @ k.mT / 4).softmax(-1) @ v)

    file = saved_from(plain, *(3 * each for each in qkv(64)))
    tensors, metadata = safetensors.torch.load_file(file), reproduce.Call(file).settings
    tensors["out"][0, 0, 0, 0] = reproduce.Call(file).exact()
    safetensors.torch.save_file(tensors, "mended.safetensors", metadata)
    assert command("compare mended.safetensors --device cpu")[0] == 0
    assert command("compare mended.safetensors --device cpu --arithmetic scores=fp32")[0] == 1
    for text, message in (('{"version": 2}', "newer attncheck"), ("[", "not as attncheck watch")):
        safetensors.torch.save_file(tensors, "odd.safetensors", metadata | {"attncheck": text})
        code, _, error = command("compare odd.safetensors")
        assert (code, message in error) == (2, True)


def test_functions_are_saved_as_tensors_where_they_can_be(command):
    def saved(out, score_mod):
        functions = {"mask_mod": lambda b, h, i, j: j <= i + b, "score_mod": score_mod}
        kernel = attncheck.kernel(lambda q, k, v: sound(q, k, v), **functions)
        with watching(out) as seen:
            attncheck.watched(kernel)(*qkv())
        return seen

    file = saved("adds", lambda s, b, h, i, j: s + h * j / 8).failures[0].saved
    assert command(f"compare {file} --kernel tiled --device cpu")[0] == 0
    assert (reproduce.main(str(file)), reproduce.main(str(file), "math")) == (1, 0)
    assert "not saved, since its score_mod does more" in str(saved("bends", lambda s, *_: s.tanh()))


def test_the_disk_stays_under_its_cap(command, monkeypatch):
    monkeypatch.setitem(sample.MOST_ELEMENTS, "cpu", 200_000)
    q, k, v = qkv(256, batch=4, heads=8, dim=64)
    broken = spoiling(torch.neg)
    with watching("seen", max_disk=1) as seen:
        broken(q, k, v)
    assert "with sequences 0 to 0 and KV heads 0 to 3 only" in str(seen)
    assert sum(each.stat().st_size for each in Path("seen").iterdir()) < 2**20
    assert reproduce.main(str(seen.failures[0].saved)) == 1
    with watching("none", max_disk=0) as seen:
        broken(q, k, v)
    assert ("would pass the cap" in str(seen), "ends early" in str(seen)) == (True, True)
    assert (totals(seen), Path("none/calls.jsonl").read_text()) == ((0, 1), "")


def test_a_folder_in_use_is_refused_and_one_that_fails_costs_only_its_files(command):
    watching("seen")
    with pytest.raises(attncheck.InputError, match="already holds calls"):
        watching("seen")
    with watching("lost") as seen:
        Path("lost").rename("elsewhere"), Path("lost").touch()
        spoiling(torch.neg)(*qkv())
    assert (totals(seen), "Could not write report.html" in str(seen)) == ((0, 1), True)


def test_the_suite_draws_around_what_the_program_did(command):
    with watching("seen"):
        sound(
            *qkv(30, heads=6, heads_kv=2, dim=32, grad=True), causal=True
        ).square().sum().backward()
        sdpa(*qkv(1, 31, heads=6, heads_kv=2, dim=32), torch.arange(31)[None] > 2, enable_gqa=True)
    code, out, _ = command(
        "run seen/suite.toml --kernel tiled --cases 25 --in-process --device cpu --out r"
    )
    assert code == 0, out
    cases = [
        attncheck.Case.parse(json.loads(x)["case"])
        for x in Path("r/results.jsonl").read_text().splitlines()
    ]
    assert [(x.seq_q, x.seq_k, x.causal, x.grad) for x in cases[:2]] == [
        (30, 30, True, True),
        (1, 31, False, False),
    ]
    assert {(x.dtype, x.heads_q, x.heads_kv, x.head_dim, x.softcap, x.bias) for x in cases} == {
        ("bf16", 6, 2, 32, None, "none")
    }
    assert 31 < max(x.max_k for x in cases) <= 62


def test_the_suite_keeps_the_lengths_of_a_call_that_is_too_large(command, monkeypatch):
    monkeypatch.setattr(workload, "_MOST_INCLUDED", 20_000)
    with watching("seen"):
        sound(*qkv(100, heads=6, heads_kv=3)), sound(*qkv(300))
    included = map(
        attncheck.Case.parse, tomllib.loads(Path("seen/suite.toml").read_text())["include"]
    )
    assert [(x.batch, x.heads_q, x.seq_k, x.sample_rows) for x in included] == [
        (1, 2, 100, None),
        (1, 1, 300, 256),
    ]


def test_a_layers_name_stays_text(command):
    name = "<img src=x>\x1b[2J $(rm)/\n::error::x"
    model = torch.nn.Sequential()
    model.add_module(name, Model(2, layer_1=spoiling(lambda out: out * math.inf)))
    with watching("seen") as seen:
        model(tokens())
    page = Path("seen/report.html").read_text()
    assert ("<img src=x>" in page, "\x1b" in page + str(seen)) == (False, False)
    assert not any(line.lstrip().startswith("::") for line in str(seen).splitlines())
    assert (page.count("<circle"), page.count('fill="#b3171b"')) == (4, 2)
    assert seen.failures[0].saved.parent == Path("seen").absolute()
    logged = [json.loads(each) for each in Path("seen/calls.jsonl").read_text().splitlines()]
    assert [(x["layer"], x["kind"]) for x in logged] == [
        (f"{name}.layers.0", None),
        (f"{name}.layers.1", "nan"),
    ]


PROGRAM = """
import os, sys
assert "torch" not in sys.modules and __name__ == "__main__"
import beside, toys
print(sys.argv[1:], toys.Model(layer_1=beside.attend)(toys.tokens()).sum().item())
os.chdir("/")
"""


def python(*words):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent),
        "CUDA_VISIBLE_DEVICES": "",
    }
    return subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, env=environment, timeout=300
    )


@pytest.fixture
def program(command):
    def write(attend="toys.sound(q, k, v, causal=causal)", ending=""):
        Path("app").mkdir()
        Path("app/beside.py").write_text(
            f"import toys\ndef attend(q, k, v, causal):\n    return {attend}\n"
        )
        Path("app/main.py").write_text(PROGRAM + ending)

    return write


@pytest.mark.slow
def test_the_command_passes_on_arguments_and_output(program):
    program()
    words = ["app/main.py", "--out", "x", "--help", "--script", "a b"]
    plain, watched = python(*words), python("-m", "attncheck", "watch", "--out", "seen", *words)
    assert (watched.returncode, watched.stdout) == (0, plain.stdout), watched.stderr
    assert "PASSED: 3 passes checked, of 3, in 3 layers" in watched.stderr
    assert {x.name for x in Path("seen").iterdir()} == {"calls.jsonl", "report.html", "suite.toml"}


@pytest.mark.slow
def test_the_command_exits_1_and_its_printed_commands_work(program, command):
    program("toys.sound(q, k, v)")
    done = python(
        "-m", "attncheck", "watch", "--function", "beside:attend", "--out", "a b", "app/main.py"
    )
    assert (done.returncode, "attncheck: FAIL layers.1 at step 0" in done.stderr) == (1, True)
    lines = [x.strip() for x in done.stderr.splitlines() if ".safetensors" in x]
    assert command(lines[0].removeprefix("attncheck") + " --device cpu")[0] == 0
    done = python(*shlex.split(lines[1])[1:])
    assert "import attncheck" not in (text := Path("a b/reproduce.py").read_text())
    assert "from attncheck" not in text
    assert (done.returncode, "WRONG" in done.stdout, done.stderr) == (1, True, "")


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("sys.exit(7)", 7), ("open('absent')", 1)])
def test_the_programs_own_failure_stands(program, ending, code):
    program(ending=ending)
    done = python("-m", "attncheck", "watch", "app/main.py")
    assert (done.returncode, "PASSED" in done.stderr) == (code, True)
    assert ("FileNotFoundError" in done.stderr, "runpy" in done.stderr) == (code == 1, False)
    assert f"The program failed, with exit code {code}." in done.stderr


LATE = """
import atexit, pickle, threading, torch
class Mine: pass
def late():
    threading.main_thread().join()
    toys.spoiling(torch.neg)(*toys.qkv())
threading.Thread(target=late).start()
atexit.register(lambda: print(os.getcwd(), os.path.exists(__file__), bool(pickle.dumps(Mine()))))
"""


@pytest.mark.slow
def test_the_program_is_watched_until_its_threads_and_exit_functions_are_done(program):
    program(ending=LATE)
    done = python("-m", "attncheck", "watch", "app/main.py")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "/ True True"), done.stderr
    assert "4 passes checked" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code"), [("os._exit(0)", 1), ("os.kill(os.getpid(), 15)", -15)]
)
def test_a_program_that_ends_abruptly_keeps_its_failure(program, ending, code):
    program("toys.sound(q, k, v)", ending)
    words = "--function", "beside:attend", "--out", "seen", "app/main.py"
    assert python("-m", "attncheck", "watch", *words).returncode == code
    assert "FAIL layers.1" in Path("seen/report.html").read_text()


@pytest.mark.slow
def test_a_wrong_declaration_is_not_the_programs_failure(program):
    program()
    words = "--function", "beside:attend casual=true", "--out", "seen", "app/main.py"
    done = python("-m", "attncheck", "watch", *words)
    assert (done.returncode, "did you mean causal" in done.stderr) == (2, True)
    assert not any(Path("seen").iterdir())


@pytest.mark.slow
def test_a_program_without_attention_exits_125(command):
    Path("idle.py").write_text("print(1)")
    done = python("-m", "attncheck", "watch", "-m", "idle")
    assert (done.returncode, done.stdout, "did not import torch" in done.stderr) == (
        125,
        "1\n",
        True,
    )
    code, _, error = command("watch python idle.py")
    assert (code, "leave out the word python" in error) == (2, True)
