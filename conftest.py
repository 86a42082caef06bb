import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device on which fits run")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))
