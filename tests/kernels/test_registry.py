"""Names that stand for other packages' kernels, and drawing for kernels that compile."""

import ast
import dataclasses
import itertools
from pathlib import Path

import pytest
from judging import drawn

import attncheck
from attncheck.kernels import adapters, libraries, tiled
from attncheck.kernels.adapters.library import Adapter, Library
from attncheck.kernels.adapters.moved import MOVED
from attncheck.kernels.libraries import ADAPTERS
from attncheck.properties.script import kernel_text


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_name_leads_to_a_function_in_a_file_that_a_reproducer_can_hold(name):
    file, _, function = ADAPTERS[name].place.partition(":")
    path = Path(adapters.__file__).parent / f"{file.replace('.', '/')}.py"
    kernel = dataclasses.replace(tiled.attention, address=name, source=f"{path}:{function}")
    text = kernel_text.text_of(kernel)
    body = ast.parse(text.code).body
    defined = [each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    assert function in defined or f"\n{function} = " in text.code
    assert len(defined) == len(set(defined)), "two of its files define one name"
    assert "from attncheck" not in text.code
    assert text.needs_attncheck == ("merge_kernel" in text.code)  # whose parts come from `tiled`


def test_an_adapter_is_found_under_its_released_module_name(command):
    from attncheck.kernels.adapters.pytorch import lower_right
    from attncheck.kernels.adapters.sdpa_lower_right import attention

    assert attention is lower_right.attention
    assert {*MOVED.values()} <= {each.place.partition(":")[0] for each in ADAPTERS.values()}
    address = "attncheck.kernels.adapters.sdpa_lower_right:attention"
    line = f"replay 'seq_q=2 causal=true' --kernel {address} --property values --in-process"
    assert command(line)[0] == 0


def test_a_missing_library_is_listed_with_its_remedy_and_exits_125(command, monkeypatch):
    absent = Library("absent_library.ops", "pip install absent", None, has_run=False)
    adapter = Adapter("Not here", absent, "pytorch.flex:dynamic")
    monkeypatch.setitem(libraries.ADAPTERS, "absent", adapter)
    monkeypatch.setitem(attncheck.kernels.registry.REGISTERED, "absent", ("Not here", adapter))
    assert "needs pip install absent (adapter not yet run on hardware)" in command("list")[1]
    code, _, error = command("run --kernel absent")
    assert (code, error) == (125, "NOT TESTED: absent needs pip install absent\n")


def test_a_package_adds_a_name_through_an_entry_point(command, tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text("from attncheck.kernels.tiled import attention\n")
    (info := tmp_path / "plugged-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugged\nVersion: 1\n")
    points = ["Plugged_In = plugged:attention", "broken = nowhere:f", "tiled = nowhere:f"]
    (info / "entry_points.txt").write_text("\n".join(["[attncheck.kernels]", *points]))
    monkeypatch.syspath_prepend(tmp_path)
    for name, code in (("plugged-in", 0), ("broken", 125), ("tiled", 0)):
        assert command(f"replay seq_q=2 --kernel {name} --property values --in-process")[0] == code
    assert "From plugged" in command("list")[1]


@pytest.mark.slow
def test_a_kernel_that_compiles_gets_many_cases_on_few_configurations():
    kernel = attncheck.kernel(
        tiled.attention,
        compiles_for=["dtype", "head_dim", "group"],
        compiles_with=["window_left"],
        cases_per_configuration=30,
    )
    cases = list(itertools.islice(drawn(kernel), 90))
    keys = [(x.dtype, x.head_dim, x.group, x.window_left is None) for x in cases]
    assert [len(list(each)) for _, each in itertools.groupby(keys)] == [30] * 3
    assert len({case.max_k for case in cases}) > 15
