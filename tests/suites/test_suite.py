import pytest

import attncheck
from attncheck import Case, InputError
from attncheck.suites import suite

TEXT = """version = 1
description = "Décode"
cases = 7
include = ["seq_q=3 causal=true"]

[draw]
dtype = ["bf16"]
seq_q = 1
seq_k = { min = 16, max = 64, step = 16 }

[gpu]
cases = 70

[gpu.draw]
seq_k = [4096]
"""


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("bf16", "torch.BFloat16")
        .replace("[draw]", "[Draw]")
        .replace("seq_k", "SEQ-K"),
    ],
    ids=["clean", "bom and crlf", "utf-16", "cp1252", "spelling"],
)
def test_a_file_reads_alike_however_it_was_saved(saved, content):
    loaded = suite.load(saved(content))
    assert (loaded.description, loaded.cases) == ("Décode", 7)
    assert loaded.include == (Case(seq_q=3, causal=True),)
    assert loaded.draw.allowed == {"dtype": ("bf16",), "seq_q": (1,), "seq_k": range(16, 65, 16)}


def test_gpu_settings_replace_only_what_they_name(saved):
    loaded = suite.load(saved(TEXT), gpu=True)
    assert loaded.cases == 70
    assert loaded.draw.allowed == {"dtype": ("bf16",), "seq_q": (1,), "seq_k": (4096,)}


def test_fixed_cases_run_beside_the_drawn_ones(saved):
    assert sum(attncheck.check("tiled", saved(TEXT), device="cpu").counts.values()) == 8


def test_a_suite_with_no_case_for_the_kernel_says_why(saved):
    with pytest.raises(attncheck.CheckFailed, match=r"suite draws softcap from \[30.0\]"):
        attncheck.check("sdpa-math", saved("[draw]\nsoftcap = 30"), device="cpu")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("cases = ", "Invalid value"),
        ("cases = " + "9" * 5000, "too many digits"),
        ("time = 0x" + "f" * 5000, "too many digits"),
        ("least_tested = 0", "least_tested: expected a whole number"),
        ("version = 2", "suite version 2"),
        ("case = 3", "did you mean cases"),
        ("cases = 3\nCases = 4", "cases is given twice"),
        ("causal = true", r"belongs under \[draw\]"),
        ("time = -1", "time: expected a number of seconds"),
        ("draw = 3", "expected a table"),
        ("[draw]\nwindow_lft = 3", "did you mean window_left"),
        ("[draw]\ndtype = []", "no value to choose from"),
        ("[draw]\nseq_q = { min = 9, max = 3 }", "no value to choose from"),
        ("[draw]\nseq_q = { min = 9 }", "needs both min and max"),
        ("[draw]\nscale = { min = 0.1, max = 1 }", "list the values instead"),
        ("[draw]\nheads_q = 3\nheads_kv = 2", "no value of heads_q"),
        ("[gpu.draw]\nmask = 'sparse'", "mask: unknown value"),
        ("include = ['seq_q=1', 'seq_q=x']", "include: case 2: seq_q"),
        ("include = ['seq_q=16000000 batch=9999']", "too large for memory"),
        ("#" * (2**22 + 1), "at most 4 MiB"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_file_is_named_with_its_cause(saved, content, message):
    with pytest.raises(InputError, match=f"mine.toml: .*{message}"):
        attncheck.check("tiled", saved(content), device="cpu")
