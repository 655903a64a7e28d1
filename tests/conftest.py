import hypothesis
import pytest
import torch

from attncheck.suites import devices

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # xdist supplies the parallelism


@pytest.fixture(params=devices.available(), ids=str)
def device(request):
    return request.param
