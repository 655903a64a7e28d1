import os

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
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
torch.set_num_threads(1)  # xdist supplies the parallelism


@pytest.fixture(params=devices.available(), ids=str)
def device(request):
    return request.param
