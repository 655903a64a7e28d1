"""The pytest plugin's hooks. pytest loads this in every project, so it imports nothing heavy."""

import functools
import json
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, cast

import pytest

from attncheck.pytest_plugin import keywords
from attncheck.pytest_plugin.machines import Machines
from attncheck.pytest_plugin.results import RunWriter
from attncheck.reference.fields import write_value

if TYPE_CHECKING:
    from attncheck.pytest_plugin.items import Items

_ITEMS: "pytest.StashKey[Items]" = pytest.StashKey()
_SENT: pytest.StashKey[dict[str, Any]] = pytest.StashKey()

_OPTIONS: dict[str, tuple[type, str]] = {
    "out": (str, "the run folder; by default a new one in attncheck-runs/"),
    "device": (str, "cpu, cuda:N or a list; by default the GPUs are dealt out to xdist's workers"),
    "cases": (int, "cases to draw for each kernel"),
    "seed": (int, "another seed draws other cases"),
    "timeout": (float, "seconds for one call of the kernel"),
    "properties": (str, "only these, with commas between them"),
    "shard": (str, "run part I of N, as I/N"),
    "like": (str, "repeat that run's cases"),
    "adiffs": (str, "your known problems; by default ./adiffs"),
    "reference": (str, "auto, plain or fused"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attncheck")
    for name, (kind, text) in _OPTIONS.items():
        group.addoption(f"--attncheck-{name}", type=kind, help=text)
    group.addoption("--attncheck-in-process", action="store_true", help="use no worker process")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their results to this one
        config.pluginmanager.register(RunWriter(config.getoption("attncheck_out")))
        config.pluginmanager.register(Machines(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if arguments := vars(metafunc.function).get("attncheck"):
        from attncheck.pytest_plugin.items import Items

        config = metafunc.config
        if _ITEMS not in config.stash:
            config.stash[_ITEMS] = Items(config)
            config.add_cleanup(config.stash[_ITEMS].close)
        work = config.stash[_ITEMS].collect(metafunc.definition.nodeid, arguments)
        metafunc.parametrize("attncheck_unit", list(work.values()), ids=list(work), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if _ITEMS in config.stash:
        config.option.keyword = keywords.respelled(config.option.keyword)
        for item in (x for x in items if "attncheck_unit" in getattr(x, "fixturenames", ())):
            item.extra_keyword_matches |= keywords.keywords_of(item.name)
            _, unit = cast(Any, item).callspec.params["attncheck_unit"]
            if unit and ":" in config.option.keyword:
                fields = {x: write_value(y) for x, y in vars(unit.case).items()}
                item.extra_keyword_matches |= keywords.defaults_of(fields, config.option.keyword)


@pytest.fixture
def attncheck_unit(request: pytest.FixtureRequest) -> Callable[[], None]:
    """Return what a test made by `attncheck.as_tests` calls."""
    sent: dict[str, Any] = request.node.stash.setdefault(_SENT, {})
    test, unit = request.param
    return functools.partial(request.config.stash[_ITEMS].run, test, unit, sent)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.when == "call" and item.stash.get(_SENT, None):
        report.attncheck = json.dumps(item.stash[_SENT])  # xdist carries a report's attributes
        del item.stash[_SENT]
    elif report.skipped and "attncheck_unit" in getattr(item, "fixturenames", ()):
        test = f"{item.parent and item.parent.nodeid}::{getattr(item, 'originalname', '')}"
        report.attncheck = json.dumps({"test": test, "skipped": item.nodeid})
    return report
