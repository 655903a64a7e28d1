"""Holding a stand-in to a library's real signature, which is read without importing the library."""

import ast
import importlib.machinery
import inspect
from pathlib import Path

import pytest


def source_of(module):
    """Skips the test where the package is not installed."""
    spec = None
    for name in module.split("."):
        places = None if spec is None else list(spec.submodule_search_locations or ())
        if (spec := importlib.machinery.PathFinder.find_spec(name, places)) is None:
            pytest.skip(f"{module} is not installed")
    return Path(spec.origin).read_text()


def real_parameters(module, name):
    """Those that can be given by position, and those that cannot; each with whether it must be."""
    node = ast.parse(source_of(module))
    for part in name.split("."):  # the last definition is the one after any overloads
        node = [each for each in node.body if getattr(each, "name", None) == part][-1]
    given = node.args
    positional = [each.arg for each in (*given.posonlyargs, *given.args)]
    needed = len(positional) - len(given.defaults)
    return (
        {each: number < needed for number, each in enumerate(positional)},
        {x.arg: y is None for x, y in zip(given.kwonlyargs, given.kw_defaults, strict=True)},
    )


def require_same(stand_in, module, name):
    """Every call that the stand-in takes must bind to the real function.

    So the stand-in lists the real one's first parameters in their order, and any others of them
    after a `*`.
    """
    positional, named = real_parameters(module, name)
    ours = inspect.signature(stand_in).parameters.values()
    first = [each.name for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert first == [*positional][: len(first)]
    names = {each.name for each in ours if each.kind is each.KEYWORD_ONLY} | {*first}
    assert names <= {*positional, *named}
    needed = {each.name for each in ours if each.default is each.empty}
    assert {each for each, must in (positional | named).items() if must} <= needed
