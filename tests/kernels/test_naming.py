"""One kernel has many names, and two kernels may share one."""

import pytest

from attncheck.kernels.naming import Identity, pairs

UNDER_PYTEST = Identity("f", "pkg.impl:f", ("/w/src/pkg/impl.py:f", "/w/mine.py:g"), "/w")


@pytest.mark.parametrize(
    ("olds", "news", "expected"),
    [
        ("/old/k.py:f", "new/k.py:f", [(0, 0)]),
        ("pkg.k:f", "src/pkg/k.py:f", [(0, 0)]),
        ("k.py:f", "k.py:g j.py:f", []),
        ("a/k.py:f b/k.py:f", "a/k.py:f", [(0, 0)]),
        ("a/k.py:f b/k.py:f", "c/k.py:f a/k.py:f", [(0, 1)]),
        ("a/k.py:f b/k.py:f", "k.py:f", []),
        ("/1/a/k.py:f /1/b/k.py:f", "/2/b/k.py:f", [(1, 0)]),
        ("/1/k.py:f /1/x/k.py:f", "/2/k.py:f /2/x/k.py:f", [(0, 0), (1, 1)]),
        ("/1/k.py:f /1/x/k.py:f", "/2/x/k.py:f", [(1, 0)]),
        ("tiled sdpa-math", "sdpa-math", [(1, 0)]),
    ],
)
def test_kernels_are_paired_one_to_one(olds, news, expected):
    sides = ([Identity(x, x) for x in each.split()] for each in (olds, news))
    assert list(pairs(*sides)) == expected


def test_two_functions_of_one_name_are_told_apart_by_their_files():
    olds = [
        Identity("f", "/1/a.py:f", folder="/1"),
        Identity("f in test_b", "/1/b.py:f", folder="/1"),
    ]
    assert list(pairs(olds, [Identity("f", "/2/b.py:f", folder="/2")])) == [(1, 0)]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        *((x, True) for x in ("f", "impl.py:f", "src/pkg/impl.py:f", "./mine.py:g", "pkg.impl:f")),
        *((x, False) for x in ("g", "other/impl.py:f", "impl.py:g", "*src*", "mine.py:f")),
    ],
)
def test_an_entry_may_name_a_function_by_any_place_that_holds_it(pattern, matches):
    assert UNDER_PYTEST.is_named_by(pattern) == matches


def test_a_new_entry_keeps_only_the_folders_that_matter():
    one, other = (Identity(x, x) for x in ("/w/cuda/k.py:f", "/w/rocm/k.py:f"))
    assert (one.shortest([one]), one.shortest([one, other])) == ("k.py:f", "cuda/k.py:f")
    assert not other.is_named_by("cuda/k.py:f")


def test_a_declared_name_is_shown_beside_the_one_that_was_asked_for(command, tmp_path):
    (tmp_path / "named.py").write_text(
        "import attncheck\n"
        "from attncheck.kernels import tiled\n"
        "@attncheck.kernel(name='Fast v7')\n"
        "def right(q, k, v): return tiled.attention(q, k, v)\n"
        "@attncheck.kernel(name='Fast v8')\n"
        "def wrong(q, k, v): return tiled.attention(q, k, -v)\n"
    )
    options = "--in-process --property values"
    assert (
        "PASS named.py:right (Fast v7)"
        in command(f"replay seq_q=2 --kernel named.py:right {options}")[1]
    )
    shown = command(f"run --kernel named.py:wrong --cases 1 --out run {options}")[1]
    assert "FAIL named.py:wrong (Fast v8): wrong result" in shown
    assert "\nnamed.py:wrong (Fast v8)  " in shown
    assert '"kernel": "named.py:wrong"' in (tmp_path / "run/results.jsonl").read_text()
