import os
import shlex
import sys

import hypothesis
import project
import pytest
import torch

from attncheck import cli
from attncheck.suites.workers import devices

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
torch.set_num_threads(1)  # xdist supplies the parallelism


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _forget_compiling():
    """Once torch.compile has run in a process, the trials there stop watching allocations."""
    yield
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.counters.clear()


@pytest.fixture(
    params=[
        pytest.param(x, marks=[pytest.mark.gpu] * (x.type == "cuda")) for x in devices.available()
    ],
    ids=str,
)
def device(request):
    return request.param


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hypothesis.configuration.set_hypothesis_home_dir", lambda path: None)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["attncheck", *shlex.split(line)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def fresh(command):
    """As `command`, for a kernel that `project.write` may have changed. A run uses no worker."""

    def run(line):
        with project.as_a_new_process():
            return command(line + " --device cpu --in-process" * line.startswith("run "))

    return run
